"""From what size a GPU pays: each backend on it, against the CPU of the same machine.

Where the CPU was measured on several numbers of cores, the fastest of them is the GPU's rival.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from odearena.report.document import Answer, AnswerLine, Pick
from odearena.report.evidence import Row, distinct, grouped, having
from odearena.report.ranking import unbeaten
from odearena.report.tables.cells import times
from odearena.report.tables.sweeps import ALONG, AXES

_SIZES = {axis: "a batch of {:,}" if axis == "batch" else f"{{:,}} {axis}" for axis in AXES}


class _Pair(NamedTuple):
    size: int
    gpu: Row
    cpu: Row

    @property
    def is_tied(self) -> bool:
        return len(unbeaten([self.gpu, self.cpu])) > 1

    @property
    def pays(self) -> bool:
        return not self.is_tied and self.gpu["median_s"] < self.cpu["median_s"]

    def __str__(self) -> str:
        cores = self.cpu["cores"]  # The first runs did not record them.
        if self.is_tied:
            return f"tied with {cores}" if cores else "tied"
        ratio = self.cpu["median_s"] / self.gpu["median_s"]
        speed = f"{times(ratio)}× as fast" if self.pays else f"{times(1 / ratio)}× as slow"
        return f"{speed} as {cores}" if cores else speed


def gpu_answers(rows: list[Row]) -> Iterator[Answer]:
    """One for each sweep of sizes on each card."""
    rows = [row for row in having(rows, kind="solver") if row["measure"] != "fit"]
    tried = [row for row in rows if row["status"] not in ("unavailable", "unsupported")]
    for axis in ("batch", "parameters", "experiments", "states"):
        subject, *others = ALONG[axis]
        for own in grouped((row for row in tried if row[axis]), subject, *others[1:], "hardware"):
            for on_card in grouped(having(own, device="gpu"), "setup"):
                if verdicts := list(_verdicts(on_card, having(own, device="cpu"), axis)):
                    where = f"when the GPU pays, on {on_card[0]['setup']}"
                    yield Answer(own[0][subject], where, verdicts)


def _verdicts(on_card: list[Row], on_cpu: list[Row], axis: str) -> Iterator[AnswerLine]:
    shared = ["measure", "dtype", "accuracy", *["batch"] * (axis != "batch")]
    for gpu in grouped(on_card, *shared):
        first = gpu[0]
        cpu = having(on_cpu, **{name: first[name] for name in shared})
        if not cpu or not _is_sweep([*gpu, *cpu], axis):
            continue
        setting = f"{first['measure']}, {first['dtype']}, {first['accuracy']}"
        setting += f", batch {first['batch']:,}" * (axis != "batch" and first["batch"] > 1)
        backends = {own[0]["backend"]: own for own in grouped(gpu, "backend")}
        picks = [
            Pick(name, _finding(own, having(cpu, backend=name), axis))
            for name, own in backends.items()
        ]
        yield AnswerLine(
            f"By {AXES[axis]}, {first['dtype']}",
            f"Each backend is compared with itself on the CPU ({setting}).",
            picks,
            is_brief=True,
        )
        if baseline := having(cpu, is_baseline=True, status="ok"):
            picks = [Pick(name, _finding(own, baseline, axis)) for name, own in backends.items()]
            yield AnswerLine(
                "Against the baseline", f"The baseline runs on the CPU ({setting}).", picks
            )


def _is_sweep(rows: list[Row], axis: str) -> bool:
    """One size is enough if it was chosen, since a run that is cut short may hold no other."""
    first, sizes = rows[0], grouped(rows, axis)
    chosen = first["batch"] > 1 if axis == "batch" else first["problem"] != first["family"]
    chosen &= axis in ("batch", "parameters")  # an option does not say which size it sets
    # Two problems of one size, as with a second option, would be no points of one curve.
    is_one_curve = all(len(distinct(own, "problem_digest")) == 1 for own in sizes)
    return is_one_curve and (chosen or len(sizes) > 1)


def _finding(gpu: list[Row], cpu: list[Row], axis: str) -> str:
    """It pays from the size at which it is faster beyond the noise, and stays so."""
    pairs = [
        _Pair(row[axis], row, min(rivals, key=lambda each: each["median_s"]))
        for row in sorted(having(gpu, status="ok"), key=lambda row: row[axis])
        if (rivals := having(cpu, status="ok", **{axis: row[axis]}))
    ]
    if not pairs:
        return "no size has a right answer on both devices"
    sized, largest = _SIZES[axis].format, pairs[-1]
    paying = list(takewhile(lambda pair: pair.pays, reversed(pairs)))[::-1]
    if not paying:
        if won := [pair for pair in pairs if pair.pays]:
            places = " and ".join(sized(pair.size) for pair in won)
            return f"pays only at {places}, and is {largest} at {largest.size:,}"
        reach = "up to" if len(pairs) > 1 else "at"
        return f"does not pay {reach} {sized(largest.size)}, where it is {largest}"
    gains = f"{paying[0]} there" + f", and {largest} at {largest.size:,}" * (len(paying) > 1)
    if below := pairs[: -len(paying)]:
        return f"pays from {sized(paying[0].size)}: {gains}; {below[-1]} at {below[-1].size:,}"
    return f"pays already at {sized(paying[0].size)}, the smallest compared: {gains}"
