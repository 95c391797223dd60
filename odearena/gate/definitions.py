"""Rows of two runs that have one name and were not measured in the same way."""

from dataclasses import replace
from typing import Any

import numpy as np

from odearena.store.measurement import MEASURED, Measurement, Outcome


def timed_as(row: Measurement) -> tuple[str, int]:
    """Its cores and its number of points. Times that differ in either are not of the same thing."""
    return row.cores or "all cores", row.worst.values.get("points") or 1


def difference(base: Measurement, head: Measurement) -> str:
    """In words. Empty if they mean the same."""
    old, new = (timed_as(each)[0] for each in (base, head))
    sizes = [each.worst.values.get("minibatch") for each in (base, head)]
    minibatch = "minibatches of {} → {}".format(*sizes) * (all(sizes) and sizes[0] != sizes[1])
    found = [f"{old} → {new}" * (old != new), _other_points(base, head), minibatch]
    return ", ".join(filter(None, found))


def other_training(base: Measurement, head: Measurement) -> str:
    """Why their held-out losses cannot be compared, if they cannot."""
    if base.worst.values.get("iterations") != head.worst.values.get("iterations"):
        return "after different numbers of steps"
    old, new = ((e.identity.get("training"), e.worst.values.get("minibatch")) for e in (base, head))
    return "with another --lr or --minibatch" * (old != new)


def signature(row: Measurement) -> str:
    """Errors and counts that differ in it are not of the same thing."""
    values = row.worst.values
    steps = values.get("iterations") if "training" in row.identity else None
    parts = [row.identity.get("definition", 1), timed_as(row)[1], counting(row)]
    parts += [values.get("minibatch"), row.identity.get("training"), steps]
    if fails_closer_look(row):  # an earlier release would have called it ok
        parts.append("closer look")
    return " ".join(str(each) for each in parts if each is not None)


def counting(row: Measurement) -> int:
    return max(int(each.details.get("counting", 1)) for each in row.outcomes)


def fails_closer_look(row: Measurement) -> bool:
    return row.worst.status == "inaccurate" and "passed_second_look" in row.worst.details


def is_judged_alike(base: Measurement, head: Measurement) -> bool:
    """They are not if a closer look has failed one, and the other's release takes none."""
    both = (base, head)
    is_earlier = any(
        each.worst.status in MEASURED and "judging" not in each.worst.details for each in both
    )
    return not (is_earlier and any(map(fails_closer_look, both)))


def without_closer_look(row: Measurement) -> Measurement:
    outcomes = [
        replace(each, status="ok") if "passed_second_look" in each.details else each
        for each in row.outcomes
    ]
    return replace(row, outcomes=outcomes)


def _other_points(base: Measurement, head: Measurement) -> str:
    if not all(each.worst.status in MEASURED for each in (base, head)):
        return ""
    old, new = (timed_as(each)[1] for each in (base, head))
    return f"{old} → {new} points" if old != new else "other points" * _have_moved(base, head)


def is_scored_alike(base: Measurement, head: Measurement) -> bool:
    definitions = {each.identity.get("definition", 1) for each in (base, head)}
    return len(definitions) == 1 and not _other_points(base, head)


def at_guess(row: Measurement) -> Measurement:
    """With the statuses and errors of the first definition, which every release has."""

    def plain(outcome: Outcome) -> Outcome:
        found: dict[str, Any] = dict(outcome.details.get("at_guess", {}))
        status = found.pop("status", outcome.status)
        return replace(outcome, status=status, values=outcome.values | found)

    return replace(row, outcomes=[*map(plain, row.outcomes)])


def _have_moved(base: Measurement, head: Measurement) -> bool:
    """With the reference's search. If the problem has changed, that is what is being compared."""
    old, new = (each.worst.details.get("points", []) for each in (base, head))
    is_same_problem = base.identity.get("problem_digest") == head.identity.get("problem_digest")
    return is_same_problem and not np.allclose(old, new, rtol=0.01, atol=0)
