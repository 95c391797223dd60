"""What rewritten code calls, to take both sides of a simple branch within one path.

A loop with an `if` for each of n entries has 2ⁿ paths. But if a branch only computes a number or
assigns one, its sides can be merged on the spot. `rewriting.py` says which branches those are.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from odearena.model.xp import Traced, as_operand, node_of, stand_in_of
from odearena.readers.tracing.branches import choose, every_path, merged

_NUMBERS = (Traced, int, float, np.number, np.bool_, np.ndarray)


def value(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a function that changes nothing, with its own paths merged."""
    paths = every_path(lambda: function(*args))
    results = [path.result for path in paths]
    if len(paths) == 1:
        return results[0]
    if all(map(_is_single, results)):
        return merged(paths, choose)
    lengths = {len(result) if type(result) is tuple else None for result in results}
    are_tuples = len(lengths) == 1 and None not in lengths
    if are_tuples and all(_is_single(entry) for result in results for entry in result):
        return merged(paths, _choose_entries)
    # An array has views and other names, which a merged one would lose. So the caller's path picks.
    return merged(paths, lambda condition, if_true, if_false: if_true if condition else if_false)


def _choose_entries(condition: Traced, if_true: Any, if_false: Any) -> tuple[Any, ...]:
    return tuple(choose(condition, *pair) for pair in zip(if_true, if_false, strict=True))


def _is_single(entry: Any) -> bool:
    return isinstance(entry, _NUMBERS) and not np.shape(entry)


class Side(NamedTuple):
    """One side of a branch. It is false if no state gets there, so that it can be skipped.

    Attributes:
        conditions: Those of the branches around it, from the outermost, and whether each holds.
        is_possible: Whether any state may get there.
    """

    conditions: tuple[tuple[Traced, bool], ...] = ()
    is_possible: bool = True

    def __bool__(self) -> bool:
        return self.is_possible

    def sides(self, test: Callable[[], Any]) -> tuple["Side", "Side"]:
        """The sides of a branch within this one, where its test holds and where it fails."""
        holds = merged(every_path(lambda: bool(test())), _choose_truth)
        if not isinstance(holds, Traced):
            return Side(self.conditions, holds), Side(self.conditions, not holds)
        return Side((*self.conditions, (holds, True))), Side((*self.conditions, (holds, False)))

    def assigned(self, new: Any, target: Callable[[], Any], *, is_entry: bool) -> Any:
        """What an assignment on this side leaves in its target."""
        if not self.conditions:
            return new
        try:
            old = target()
        except (NameError, KeyError):  # it has no value yet, which the other side cannot use
            return new
        if old is None:
            return new
        if _can_merge(new, old, is_entry=is_entry):
            return _under(self.conditions, new, old)
        return new if self._is_taken() else old

    def updated(self, name: str, old: Any, change: Any, *, is_entry: bool) -> Any:
        """What an assignment such as `+=` leaves. `name` is its operator's, such as "add"."""
        if self.conditions and _can_merge(change, old, is_entry=is_entry):
            return _under(self.conditions, getattr(operator, name)(old, change), old)
        in_place = getattr(operator, f"i{name}")
        return in_place(old, change) if self._is_taken() else old

    def _is_taken(self) -> bool:
        """This leaves the answer to the caller's path."""
        return all(bool(condition) == holds for condition, holds in self.conditions)


EVERYWHERE = Side()


def _choose_truth(condition: Traced, if_true: Any, if_false: Any) -> Any:
    if isinstance(if_true, bool) and if_true is if_false:
        return if_true
    return (condition & if_true) | (~condition & if_false)


def _can_merge(new: Any, old: Any, *, is_entry: bool) -> bool:
    """An array can be merged into part of another, but not under a name that it would share."""
    if is_entry and isinstance(old, Traced) and old.shape and isinstance(new, _NUMBERS):
        return np.shape(new) in ((), old.shape)
    return _is_single(new) and _is_single(old)


def _under(conditions: tuple[tuple[Traced, bool], ...], new: Any, old: Any) -> Any:
    """It is `new` where all the conditions are as wanted, and else `old`.

    If the other side has just assigned, `old` is a branch on the same condition. That is taken
    apart, so that the result does not depend on what was there before both.
    """
    if not conditions:
        return new + np.zeros(np.shape(old), bool) if np.shape(old) else new
    condition, holds = conditions[0]
    if_true, if_false = _parts(condition, old)
    if holds:
        return choose(condition, _under(conditions[1:], new, if_true), if_false)
    return choose(condition, if_true, _under(conditions[1:], new, if_false))


def _parts(condition: Traced, branch: Any) -> tuple[Any, Any]:
    graph = condition.graph
    op, args, *_ = graph.nodes[node_of(graph, branch)]
    if op != "where" or args[0] != condition.node or np.shape(branch):
        return branch, branch
    dtype = np.asarray(stand_in_of(as_operand(branch))).dtype
    if_true, if_false = (Traced(graph, arg, np.zeros((), dtype)[()]) for arg in args[1:])
    return if_true, if_false
