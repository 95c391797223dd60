"""Traces a function that is written in NumPy, `math` and plain Python.

It is traced in the plainest way that works. Its arrays become traced constants only if it fails
with NumPy's own, and its source is rewritten only if it has many paths.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.base.errors import one_line
from odearena.model.graph import Graph
from odearena.model.masked import NoRuleError
from odearena.model.xp import Traced, as_operand, graph_in, is_mask, node_of
from odearena.readers.bounded_graph import TooLargeError
from odearena.readers.tracing.branches import MOST_PATHS, TooManyPathsError, every_branch
from odearena.readers.tracing.copies import Copier
from odearena.readers.tracing.errors import UntraceableError
from odearena.readers.tracing.user_code import place_of_error

_FEW_PATHS = 32


class FunctionFailedError(UntraceableError):
    """The function has raised `error`, which is no refusal of odearena's."""

    def __init__(self, message: str, error: BaseException) -> None:
        super().__init__(message)
        self.error = error


class PlainTrace(NamedTuple):
    """A function's result, and what was seen on the way.

    Attributes:
        result: What it returns, as one traced array.
        has_branches: Whether it has more than one path.
        stores: Whether it changes anything that outlives the call.
    """

    result: Traced
    has_branches: bool
    stores: bool


def trace_plain(function: Callable[..., Any], arguments: Sequence[Any]) -> Traced:
    """What `function(*arguments)` returns, with all its branches merged.

    Args:
        function: Any callable. A copy of it is called, so it keeps no traced value.
        arguments: Traced values, of which there must be one, and anything else.

    Raises:
        UntraceableError: If it fails, or uses something that the graph cannot hold.
    """
    graph = graph_in(list(arguments))
    if graph is None:
        raise ValueError("at least one argument must be traced")
    return trace_call(graph, function, arguments, {}).result


def trace_call(
    graph: Graph, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> PlainTrace:
    """Traces `function(*args, **kwargs)` into the graph, as `trace_plain` does."""

    def attempt(limit: int, *, merges_branches: bool) -> PlainTrace:
        call = _Call(graph, function, args, kwargs, limit, merges_branches)
        try:
            return call.traced(holds_arrays=False)
        except (TooLargeError, TooManyPathsError):
            raise
        except (Exception, SystemExit):
            pass  # the next error says more, if there is one
        return call.traced(holds_arrays=True)

    try:
        try:
            return attempt(_FEW_PATHS, merges_branches=False)
        except TooManyPathsError:
            pass
        try:
            return attempt(MOST_PATHS, merges_branches=True)
        except (TooLargeError, TooManyPathsError):
            raise
        except Exception:  # a merged number cannot do all that a plain one can
            pass
        return attempt(MOST_PATHS, merges_branches=False)
    except (TooLargeError, UntraceableError):
        raise
    except (Exception, SystemExit) as error:  # whatever the user's code raises
        raise _refusal(error) from error


class _Call(NamedTuple):
    graph: Graph
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    limit: int
    merges_branches: bool

    def traced(self, *, holds_arrays: bool) -> PlainTrace:
        graph = self.graph
        stores: list[bool] = []  # for each path

        def one_path() -> list[Traced]:
            copier = Copier(graph, holds_arrays=holds_arrays, merges_branches=self.merges_branches)
            function = copier.copy(self.function)
            args = [copier.copy(arg) for arg in self.args]
            kwargs = {name: copier.copy(arg) for name, arg in self.kwargs.items()}
            result = as_operand(function(*args, **kwargs))
            stores.append(copier.has_changes())
            node = node_of(graph, result)
            stand_in = np.zeros(graph.shape(node), bool if is_mask(result) else float)
            return [Traced(graph, node, stand_in[()])]

        (result,) = every_branch(one_path, self.limit)
        return PlainTrace(result, len(stores) > 1 or self.merges_branches, any(stores))


def _refusal(error: BaseException) -> UntraceableError:
    """NumPy may raise an error of its own in place of a refusal, so their chain is searched."""
    place = place_of_error(error)
    where = f" on {place}" if place else ""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, NoRuleError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return FunctionFailedError(f"fails{where} with {one_line(error)}", error)
    call = f"`{place.text:.70}`" if place and place.text else "something"
    reason = f"; {cause}" if str(cause) else ""
    return UntraceableError(f"uses {call}{where}, which odearena cannot trace{reason}")
