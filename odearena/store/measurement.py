"""What is known of one row: what was asked, and what each process found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from odearena.stats.noise import FIRST_CALL, IN_ONE_GO, ONE_ROUND
from odearena.stats.ratios import Timing
from odearena.store.columns import ERROR_OF, TIMING, YOURS
from odearena.store.imports import Fingerprint, stored_fingerprints

Status = Literal[
    "ok", "inaccurate", "unscored", "dropped", "failed", "timeout", "unsupported", "unavailable"
]

MEASURED: tuple[Status, ...] = ("ok", "inaccurate")  # timed and scored
TIMED: tuple[Status, ...] = (*MEASURED, "unscored")
CURVE_POINTS = 600
# These words in a reason say that a time limit has kept a row from its second look.
NO_TIME_TO_TRY = "there was no time to try"
_WORST_FIRST = (
    "failed",
    "timeout",
    "unavailable",
    "unsupported",
    "dropped",
    "inaccurate",
    "unscored",
    "ok",
)
_KEPT = 256  # numbers of an answer


def rounded(columns: Any) -> list[list[float]]:
    """Curves to store: six digits are enough to draw."""
    return [[float(f"{value:.6g}") for value in column] for column in columns]


def on_cores(threads: int | None) -> str:
    """In words. None stands for all."""
    return f"{threads or 'all'} core{'s' * (threads != 1)}"


class RowKey(NamedTuple):
    """What makes a row of one run the same row in another, whatever else has changed."""

    problem: str
    backend: str
    measure: str
    device: str
    dtype: str
    tol: float
    batch: int
    variant: str = ""  # its cores, if the run measures the same on another number first

    @classmethod
    def of(cls, identity: dict[str, Any]) -> "RowKey":
        """A tuned row, or a script's own call, stays the same row when its tolerance changes.

        The key of either has a tolerance of 0.
        """
        key = cls(**{name: identity[name] for name in cls._fields if name in identity})
        is_own_call = identity.get("is_script") and key.backend == YOURS
        return key._replace(tol=0.0) if is_own_call or identity["tol"] is None else key

    @property
    def process(self) -> tuple[Any, ...]:
        return self.problem, self.backend, self.device, self.dtype, self.batch, self.variant

    @property
    def setting(self) -> str:
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        cores = f", {self.variant}" if self.variant else ""
        tol = f"tol {self.tol:g}" if self.tol else "its own tolerance"
        return f"{self.device}, {self.dtype}, {tol}{batch}{cores}"

    def __str__(self) -> str:
        return f"{self.problem} {self.backend} {self.measure} ({self.setting})"


@dataclass
class Outcome:
    """One measure in one process. Only a timed one has samples."""

    status: Status
    reason: str = ""
    samples: list[float] = field(default_factory=list)  # warm, in seconds
    first_call_s: float | None = None
    values: dict[str, Any] = field(default_factory=dict)  # further columns of the row
    details: dict[str, Any] = field(default_factory=dict)  # all that is not a column

    @classmethod
    def lost(cls, status: Status, reason: str) -> "Outcome":
        """Of a process that crashed or was stopped."""
        return cls(status, reason, details={"lost": True})

    @property
    def may_go_better(self) -> bool:
        """At another try. What a backend answers or raises, it would do again."""
        return self.status in ("timeout", "unavailable", "unscored") or "lost" in self.details

    @property
    def is_further(self) -> bool:
        """It is beyond the plan: of a further set, or of the backend that groups have in common."""
        return "further" in self.details


@dataclass
class Measurement:
    order: int
    identity: dict[str, Any]  # the first columns of the row
    outcomes: list[Outcome] = field(default_factory=list)
    work: str = ""  # a digest of all that decides the outcomes: the key, the code and the versions

    @property
    def worst(self) -> Outcome:
        """The outcome that speaks for the row: a fault in any process is the row's fault."""
        error = ERROR_OF[self.identity["measure"]]
        return min(
            self.outcomes,
            key=lambda each: (_WORST_FIRST.index(each.status), -(each.values.get(error) or 0)),
        )

    @property
    def row_key(self) -> "RowKey":
        return RowKey.of(self.identity)

    @property
    def is_tuned(self) -> bool:
        """Its tolerance was found for a target error, and so is among its outcomes' values."""
        return self.identity["tol"] is None

    @property
    def planned(self) -> list[Outcome]:
        return [each for each in self.outcomes if not each.is_further]

    @property
    def code(self) -> set[Fingerprint]:
        """The packages that its processes imported, as they were then."""
        return set().union(*(stored_fingerprints(each.details) for each in self.outcomes))

    @property
    def cores(self) -> str:
        """Those that were asked for, in words. Empty where a worker took what it found."""
        return on_cores(self.identity["threads"]) if "threads" in self.identity else ""

    @property
    def question(self) -> tuple[Any, ...]:
        """The rows of a run that share it are ranked together."""
        values = self.worst.values
        return self.contest, self.stands_apart, values.get("hardware"), values.get("device_name")

    @property
    def contest(self) -> RowKey:
        """Its key without what sets its rivals apart. All ways to make a script's call compete."""
        key = self.row_key._replace(backend="")
        return key._replace(dtype="", tol=0.0) if self.identity.get("is_script") else key

    @property
    def stands_apart(self) -> bool:
        """A network's gradient is of another loss, so only its fit competes with the solvers'."""
        return self.identity.get("kind") == "network" and self.identity["measure"] != "fit"

    @property
    def alike(self) -> list[Outcome]:
        """Those on the hardware of the worst. Times from another kind would not be repeats."""
        worst, names = self.worst.values, ("hardware", "device_name")
        return [o for o in self.outcomes if all(o.values.get(n) == worst.get(n) for n in names)]

    @property
    def samples(self) -> list[float]:
        return [sample for outcome in self.alike for sample in outcome.samples]

    def row(self) -> dict[str, Any]:
        worst = self.worst
        row: dict[str, Any] = (
            self.identity | {"status": worst.status, "reason": worst.reason} | worst.values
        )
        if worst.status not in TIMED:
            return row
        outcomes = self.alike
        # A further process counts no memory or work, and takes no second look at its error.
        row = outcomes[0].values | row | {"reason": worst.reason or outcomes[0].reason}
        first_calls = [each.first_call_s for each in outcomes if each.first_call_s]
        medians = [median(outcome.samples) for outcome in outcomes]
        if "alone" in row:
            row["alone"] = all(each.values["alone"] for each in outcomes)
            row["other_load"] = max(each.values["other_load"] for each in outcomes)
            row["host"] = ", ".join(dict.fromkeys(each.values["host"] for each in outcomes))
        lower, upper = np.percentile(self.samples, [25, 75])
        if row.get("kind") == "network" and row["measure"] == "fit":
            row["epoch_s"] = float(median(medians)) / row["evaluations"]
        return row | {
            "median_s": float(median(medians)),
            "iqr_s": float(upper - lower),
            "process_spread": float(np.std(np.log(medians), ddof=1)) if len(medians) > 1 else None,
            "rounds": len(self.samples),
            "processes": len(medians),
            "first_call_s": float(median(first_calls or [0])),
        }

    def noise_of_one_sample(self, *, is_first_call: bool) -> float:
        """The prior for a ratio of single samples, which depends on how they were timed."""
        if not all(outcome.details.get("timing") == TIMING for outcome in self.alike):
            return IN_ONE_GO
        return FIRST_CALL if is_first_call else ONE_ROUND

    def timings(self) -> dict[str, Timing]:
        """The row's warm time and first call, by their columns. Only a timed row has any."""
        row = self.row()
        if row["status"] not in TIMED:
            return {}
        outcomes = self.alike
        in_turns = {
            (outcome.details["set"], outcome.details["stage"]): outcome
            for outcome in outcomes
            if "set" in outcome.details
        }
        warm = Timing(
            row["median_s"],
            [median(outcome.samples) for outcome in outcomes],
            {occasion: outcome.samples for occasion, outcome in in_turns.items()},
            self.noise_of_one_sample(is_first_call=False),
        )
        if not row["first_call_s"] or row.get("cold") is False:
            return {"median_s": warm}
        first_call = Timing(
            row["first_call_s"],
            [outcome.first_call_s for outcome in outcomes if outcome.first_call_s],
            {
                occasion: [outcome.first_call_s]
                for occasion, outcome in in_turns.items()
                if outcome.first_call_s
            },
            self.noise_of_one_sample(is_first_call=True),
        )
        return {"median_s": warm, "first_call_s": first_call}


def sketch(answer: ArrayLike) -> list[float]:
    """A short answer itself. Of a long one, signed sums that keep distances within about 10%."""
    values = np.ravel(np.asarray(answer, dtype=float))
    if len(values) > _KEPT:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(values))
        values = np.bincount(np.arange(len(values)) % _KEPT, signs * values)
    return [*map(float, values)]


def disagreements(measurements: Iterable[Measurement]) -> dict[str, dict[str, Any]]:
    """By key, the `disagreement` and the whole `reason` of each row that has rivals."""
    groups: dict[object, list[Measurement]] = {}
    for each in measurements:
        if each.worst.status == "unscored":
            groups.setdefault(each.contest._replace(device=""), []).append(each)
    found = {}
    for group in (each for each in groups.values() if len(each) > 1):
        answers = np.array([each.worst.details["answer"] for each in group], dtype=float)
        apart = np.array([_distances(answer, answers) for answer in answers])
        remark = f"the {len(group)} answers differ from each other by up to {apart.max():.0e}"
        for k, each in enumerate(group):
            found[each.identity["key"]] = {
                "disagreement": float(np.median(np.delete(apart[k], k))),
                "reason": f"{each.worst.reason} ({remark})",
            }
    return found


def _distances(answer: Any, others: Any) -> Any:
    """Each is relative to the larger of the two."""
    sizes = np.maximum(
        np.hypot.reduce(others, axis=1, initial=0.0), np.hypot.reduce(answer, initial=0.0)
    )
    return np.hypot.reduce(others - answer, axis=1, initial=0.0) / np.where(sizes > 0, sizes, 1)
