"""Tells whether two rows of one name were measured and scored in the same way."""

import numpy as np

from odearena.store.measurement import MEASURED, Measurement


def timed_as(row: Measurement) -> tuple[str, int]:
    """The row's cores and its number of points. Times that differ in either are not comparable."""
    return _cores(row), _point_count(row)


def scoring_difference(base: Measurement, head: Measurement) -> str:
    """Says why nothing in the two rows can be gated. It is empty if they are scored alike."""
    if _definition(base) != _definition(head):
        return f"definition {_definition(base)} → {_definition(head)}"
    old_target, new_target = (row.identity.get("target_error") for row in (base, head))
    if old_target != new_target:
        return "another --target-error"
    if base.worst.status not in MEASURED or head.worst.status not in MEASURED:
        return ""
    if _point_count(base) != _point_count(head):
        return f"{_point_count(base)} → {_point_count(head)} points"
    if _points_have_moved(base, head):
        return "other points"
    # A row that says nothing of this gave every entry of a gradient its parameter's size.
    if {row.worst.details.get("balanced") for row in (base, head)} == {True, None}:
        return "a gradient's entries balanced on one side only"
    both_had_closer_look = all("judging" in row.worst.details for row in (base, head))
    if not both_had_closer_look and (_fails_closer_look(base) or _fails_closer_look(head)):
        return "a closer look on one side only"
    return ""


def timing_difference(base: Measurement, head: Measurement) -> str:
    """Says why the two rows' times and memory cannot be gated. It is empty if they can."""
    reasons = []
    if _cores(base) != _cores(head):
        reasons.append(f"{_cores(base)} → {_cores(head)}")
    old_size = base.worst.values.get("minibatch")
    new_size = head.worst.values.get("minibatch")
    if old_size and new_size and old_size != new_size:
        reasons.append(f"minibatches of {old_size} → {new_size}")
    return ", ".join(reasons)


def training_difference(base: Measurement, head: Measurement) -> str:
    """Says why the two rows' held-out losses cannot be gated. It is empty if they can."""
    if base.worst.values.get("iterations") != head.worst.values.get("iterations"):
        return "after different numbers of steps"
    is_same_training = base.identity.get("training") == head.identity.get("training")
    is_same_size = base.worst.values.get("minibatch") == head.worst.values.get("minibatch")
    if not (is_same_training and is_same_size):
        return "with another --lr or --minibatch"
    return ""


def signature(row: Measurement) -> str:
    """A text that two rows share only if their errors and counts can be compared.

    Tracked records store it, so the text of a row must stay as it is.
    """
    values = row.worst.values
    counting = max(int(outcome.details.get("counting", 1)) for outcome in row.outcomes)
    parts = [
        row.identity.get("definition", 1),
        _point_count(row),
        counting,
        values.get("minibatch"),
    ]
    if "training" in row.identity:
        parts += [row.identity["training"], values.get("iterations")]
    if _fails_closer_look(row):
        parts.append("closer look")
    if row.worst.details.get("balanced"):
        parts.append("balanced")
    return " ".join(str(part) for part in parts if part is not None)


def _definition(row: Measurement) -> int:
    stored = int(row.identity.get("definition", 1))
    # A row of a problem with one experiment is stored as 2, and for it 3 means the same.
    return 3 if stored == 2 else stored


def _cores(row: Measurement) -> str:
    return row.cores or "all cores"


def _point_count(row: Measurement) -> int:
    return int(row.worst.values.get("points") or 1)


def _fails_closer_look(row: Measurement) -> bool:
    return row.worst.status == "inaccurate" and "passed_second_look" in row.worst.details


def _points_have_moved(base: Measurement, head: Measurement) -> bool:
    """Whether the reference chose other points for the same problem.

    If the problem itself has changed, its points move with it, and that change is what is judged.
    """
    if base.identity.get("problem_digest") != head.identity.get("problem_digest"):
        return False
    old_points = base.worst.details.get("points", [])
    new_points = head.worst.details.get("points", [])
    return not np.allclose(old_points, new_points, rtol=0.01, atol=0)
