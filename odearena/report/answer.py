"""Which backend to adopt for a problem, computed from its rows. docs/method.md gives the rules."""

import shlex
from collections.abc import Iterator

from odearena.report.advice import advice
from odearena.report.document import Answer, AnswerLine, Interval, Number, Pick, Table
from odearena.report.evidence import Evidence, Row, having, measured
from odearena.report.faults import faults
from odearena.report.ranking import fastest_first, ratio, shown_error
from odearena.report.recommendation import TOTAL
from odearena.report.rivals import Rivals, rivals_in
from odearena.report.tables import cells as text
from odearena.stats.ratios import Ratio

_FRAMEWORKS = {"jax": "Within JAX", "torch": "Within PyTorch", "numpy": "Outside JAX and PyTorch"}
_MOST_NAMED = 3
_MOST_IN_TABLE = 6
# Setups take no turns with each other, so a later one must lead by this factor to be the answer.
_CLEARLY = 1.3


def answers(evidence: Evidence) -> Iterator[Answer]:
    """Yields one for each problem and setup. On each machine, all but the best are asides."""
    for of_machine in _by_machine(evidence):
        leading = _leading_setup(of_machine)
        yield _answer(leading, is_aside=False)
        for rivals in of_machine:
            if rivals is not leading:
                yield _answer(rivals, is_aside=True)


def _by_machine(evidence: Evidence) -> list[list[Rivals]]:
    groups: dict[tuple[str, str], list[Rivals]] = {}
    for rivals in rivals_in(evidence):
        first = rivals.rows[0]
        groups.setdefault((first["problem"], first["hardware"]), []).append(rivals)
    return list(groups.values())


def _leading_setup(of_machine: list[Rivals]) -> Rivals:
    """The first setup, such as one core, unless another is clearly done sooner with that work."""
    with_choice = [rivals for rivals in of_machine if rivals.recommendation.choice]
    if not with_choice:
        return of_machine[0]
    first = with_choice[0]

    def total_s(rivals: Rivals) -> float:
        return float(rivals.recommendation.rows[0][TOTAL])

    def work(rivals: Rivals) -> tuple[object, ...]:
        return rivals.measure, rivals.dtype, rivals.batches[0]

    best = min((rivals for rivals in with_choice if work(rivals) == work(first)), key=total_s)
    return best if _CLEARLY * total_s(best) < total_s(first) else first


def _answer(rivals: Rivals, *, is_aside: bool) -> Answer:
    first = rivals.rows[0]
    recommendation = rivals.recommendation
    choice = recommendation.choice
    ranked = recommendation.rows if len(recommendation.rows) > 1 else []
    return Answer(
        first["problem"],
        first["on_setup"].removeprefix(", "),
        [*_to_take_away(rivals), *_about_baseline(rivals), *faults(rivals.rows), *_details(rivals)],
        advice(rivals),
        rivals.work,
        [interval_of(row["backend"], row["versus"]) for row in ranked],
        choice=choice["backend"] if choice else "",
        table=_table(rivals) if rivals.main.rows else None,
        aside=_aside(rivals) if is_aside else "",
    )


def interval_of(backend: str, found: Ratio) -> Interval:
    return Interval(backend, *found.values, text.with_interval(found, "×"))


def _aside(rivals: Rivals) -> str:
    where = rivals.rows[0]["on_setup"].removeprefix(", on ")
    choice = rivals.recommendation.choice
    if not choice:
        return f"On {where}, no library can be recommended."
    total = text.duration(choice[TOTAL])
    return f"On {where}, {choice['backend']} leads, with {total} for {rivals.work}."


def _table(rivals: Rivals) -> Table:
    """The leaders in the order of the recommendation, and then the baseline as a yardstick."""
    recommendation = rivals.recommendation
    total = f"for {recommendation.calls:,}"

    def cells(row: Row, name: str) -> dict[str, str]:
        return {
            "backend": name,
            "tol": text.tolerance(row),
            "error": text.main_error(row),
            f"per {rivals.subject}": text.seconds(row["median_s"]),
        }

    lines = [
        cells(row, row["backend"])
        | {
            "compiling": _building(row),
            total: text.duration(row[TOTAL]),
            "ratio": text.over_the_fastest(row),
        }
        for row in recommendation.rows[:_MOST_IN_TABLE]
    ]
    if baseline := rivals.main.baseline:
        lines.append(cells(baseline, f"baseline ({baseline['backend']})"))
    for network in fastest_first(having(rivals.main.rows, kind="network")):
        lines.append(cells(network, network["backend"]))
    return Table(lines, left=["backend"], optional=["tol"])


def _building(row: Row) -> str:
    """It is the first call less a warm one, so a small figure would be noise."""
    building_s = row["building_s"]
    is_noise = building_s < max(row["median_s"], 1e-3)
    return Number("next to none", 0, "s") if is_noise else text.seconds(building_s)


def _to_take_away(rivals: Rivals) -> Iterator[AnswerLine]:
    """The command that writes the recommended backend's program, or else the call in Python."""
    row = rivals.recommendation.choice
    if not row or not row["exports"] or "source" not in row["about"]:
        return
    options = _export_options(row, rivals.tolerance_for(row))
    if source := row["about"]["source"]:
        words = ["odearena", "export", source, "-b", row["backend"]]
        for name, value in options.items():
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(f"{value:g}" if name == "tol" else str(value))
        code = shlex.join(words)
    else:  # the problem was made in Python, so no command can load it
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        code = f"odearena.export(problem, {row['backend']!r}, {keywords})"
    yield AnswerLine("Code to take away", code, is_brief=True)


def _export_options(row: Row, tol: float) -> dict[str, object]:
    """The keywords with which `export` writes the call that this row has timed."""
    options: dict[str, object] = {"tol": tol}
    if row["dtype"] == "float32":
        options["dtype"] = "float32"
    if row["device"] == "gpu":
        options["device"] = "gpu"
    if row["options"].get("stock"):
        options["stock"] = True
    if limit := row["options"].get("max_steps"):
        options["max_steps"] = limit
    if row["device"] == "cpu" and (row["threads"] or 1) > 1:
        options["threads"] = row["threads"]
    return options | {"out": "fit.py"}


def _about_baseline(rivals: Rivals) -> Iterator[AnswerLine]:
    """A reader of the table would wonder why its last row is not the answer."""
    if rivals.main.baseline:
        remark = "This is odearena's own compiled code. It is a yardstick, and no library to adopt."
        yield AnswerLine("Baseline", remark, is_brief=True)


def _details(rivals: Rivals) -> Iterator[AnswerLine]:
    """What else was measured. These lines give warm times, and recommend nothing."""
    libraries = fastest_first(rivals.main.libraries)
    yield from _leaders(f"Fastest warm {rivals.subject}", libraries)
    entered = measured(having(rivals.plain, measure=rivals.measure, is_baseline=False))
    for framework, label in _FRAMEWORKS.items() if libraries else ():
        own = having(libraries, framework=framework)
        if own and framework != libraries[0]["framework"]:
            yield AnswerLine(label, "", [_pick(own[0], against=libraries[0])])
        elif not own and having(entered, framework=framework):
            yield AnswerLine(label, "None was accurate enough.")
    if rivals.measure != "fit":
        yield from _leaders("Fastest warm fit", rivals.fits.libraries)
    if rivals.measure != "train":
        yield from _leaders("Fastest training step", rivals.training.libraries)
    yield from _to_target_loss(rivals.training.libraries, is_brief=rivals.measure == "train")
    yield from _leaders(f"With a batch of {rivals.batches[-1]:,}", rivals.wide.libraries)


def _leaders(label: str, rows: list[Row]) -> Iterator[AnswerLine]:
    if not rows:
        return
    first, *others = fastest_first(rows)
    picks = [_pick(first, against=first)]
    for row in others[: _MOST_NAMED - 1]:
        found = ratio(row, first)
        role = "then" if found.is_slower else "as fast:" if found.is_equal else "too close to call:"
        picks.append(_pick(row, against=first)._replace(role=role))
        if found.is_slower:
            break
    yield AnswerLine(label, "", picks)


def _pick(row: Row, against: Row) -> Pick:
    facts = [text.seconds(row["median_s"])]
    if (found := ratio(row, against)).margin:
        facts.append(f"{text.with_interval(found, '×')} as long")
    error = f"{shown_error(row):.0e}"
    facts.append(f"{error} from the optimum" if row["measure"] == "fit" else f"error {error}")
    return Pick(row["backend"], ", ".join(facts))


def _to_target_loss(rows: list[Row], *, is_brief: bool) -> Iterator[AnswerLine]:
    targets = [row["target_loss"] for row in rows if row["target_loss"]]
    if not targets:
        return
    reached = [row for row in rows if row["time_to_target_s"] is not None]
    reached.sort(key=lambda row: row["time_to_target_s"])
    picks = [
        Pick(
            row["backend"],
            f"{text.seconds(row['time_to_target_s'])}, {row['steps_to_target']} steps",
        )
        for row in reached[:_MOST_NAMED]
    ]
    remark = "Compiling is included." if picks else "No training reached it. Try more --steps."
    yield AnswerLine(f"To a held-out loss of {targets[0]:.2g}", remark, picks, is_brief)
