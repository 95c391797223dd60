"""Traces code in JAX: `jax.make_jaxpr` writes it down in float64, and the graph follows that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from odearena.model.xp import Traced
from odearena.readers.tracing.branches import every_branch
from odearena.readers.tracing.errors import UntraceableError, as_untraceable
from odearena.readers.tracing.lean import lean
from odearena.readers.tracing.of_jax_program import evaluated

Function = Callable[..., Sequence[Any]]


class _Undecided(BaseException):
    """Stops the user's code at an `if` whose way is not yet known. It passes `except Exception`."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition


def trace_jax(function: Function, arguments: Sequence[Traced]) -> list[Any]:
    """The results of `function(*arrays)`, each as a traced value or a constant NumPy array."""
    with as_untraceable():
        return lean(trace_jax_as_written(function, arguments), arguments)


def trace_jax_as_written(function: Function, arguments: Sequence[Traced]) -> list[Any]:
    """As `trace_jax`, but it tidies nothing, and lets the function's own errors through."""
    import jax

    with jax.enable_x64(True), jax.core.eval_context():
        return every_branch(lambda: _one_path(function, arguments))


def _one_path(function: Function, arguments: Sequence[Traced]) -> list[Any]:
    """At an `if`, the code so far is traced to get its condition, and is then run again."""
    import jax

    decisions: list[bool] = []
    is_complete = False

    def up_to_the_next_if(*arrays: Any) -> list[Any]:
        nonlocal is_complete
        try:
            with _deciding(arrays, decisions):
                results = [jax.numpy.asarray(result) for result in function(*arrays)]
        except _Undecided as stop:
            return [stop.condition]
        except jax.errors.TracerBoolConversionError as error:
            raise UntraceableError.at(
                error, "branches on a value under jit, grad or vmap"
            ) from None
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            deed = "takes a plain number or a NumPy array from a JAX array that varies"
            raise UntraceableError.at(error, deed) from None
        is_complete = True
        return results

    examples = [np.ones(argument.shape, argument.dtype) for argument in arguments]
    while True:
        # A new function each time, since JAX keeps the trace of one that it has seen.
        program = jax.make_jaxpr(lambda *arrays: up_to_the_next_if(*arrays))(*examples)
        results = evaluated(program, arguments)
        for result in results:
            if isinstance(result, UntraceableError):
                raise result
        if is_complete:
            return results
        decisions.append(bool(results[0].reshape(())))


@contextmanager
def _deciding(arrays: Sequence[Any], decisions: Sequence[bool]) -> Iterator[None]:
    """Lets `if` work on what is computed from these tracers, and take those ways in turn."""
    if not arrays:
        yield
        return
    tracer_type = type(arrays[0])
    refuse = tracer_type.__bool__
    is_inherited = "__bool__" not in vars(tracer_type)
    remaining = list(decisions)

    def decide(tracer: Any) -> Any:
        if tracer._trace is not arrays[0]._trace or tracer.size != 1:
            return refuse(tracer)
        if not remaining:
            raise _Undecided(tracer)
        return remaining.pop(0)

    tracer_type.__bool__ = decide
    try:
        yield
    finally:
        if is_inherited:
            del tracer_type.__bool__
        else:
            tracer_type.__bool__ = refuse
