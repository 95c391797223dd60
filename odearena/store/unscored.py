"""How far the answers of backends lie apart, where there is no reference to score them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from odearena.store.measurement import Measurement

_KEPT = 256  # numbers of an answer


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
            groups.setdefault(each.row_key._replace(backend="", device=""), []).append(each)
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
