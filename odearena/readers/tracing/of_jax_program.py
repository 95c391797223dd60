"""Follows a jaxpr on traced values: its calls, branches and loops.

A value is traced, or a constant NumPy array, or the UntraceableError that says why it is neither.
That error counts only if a result needs the value, so code for checks and logs does no harm.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from odearena.model import xp
from odearena.model.xp import Traced
from odearena.readers.tracing import operations as ops
from odearena.readers.tracing.errors import UntraceableError, is_users_file, users_place
from odearena.readers.tracing.of_jax_rules import applied, by_jax, kind_of, selected, whole

_CALLS = (
    *("jit", "closed_call", "core_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
_MOST_PASSES = 10_000  # of one loop


class _Origin(NamedTuple):
    """Where an operation comes from.

    Attributes:
        call: The outermost equation that calls a library's function around it, if there is one.
            JAX traces such a function once, so the lines inside it may be those of another call.
        is_check: Whether it is part of Equinox's `error_if`.
    """

    call: Any = None
    is_check: bool = False


def evaluated(program: Any, arguments: Sequence[Any], origin: _Origin | None = None) -> list[Any]:
    """The values of the program's results."""
    jaxpr = getattr(program, "jaxpr", program)
    given = [*map(_constant, getattr(program, "consts", ())), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def value(variable: Any) -> Any:
        if not hasattr(variable, "val"):
            return values[variable]
        return _constant(variable.val, variable.aval.dtype)

    for equation in jaxpr.eqns:
        results = _results(equation, [*map(value, equation.invars)], origin or _Origin())
        for variable, result in zip(equation.outvars, results, strict=True):
            if isinstance(result, Traced):
                result = ops.typed(result, kind_of(variable.aval.dtype))
            values[variable] = result
    return [*map(value, jaxpr.outvars)]


def _constant(value: Any, dtype: Any = None) -> Any:
    if str(getattr(value, "dtype", "")).startswith("key"):
        return UntraceableError.of("a random key")
    return np.asarray(value, dtype)


def _results(equation: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    name = equation.primitive.name
    try:
        if name.startswith(("random", "threefry")):
            raise NotImplementedError(name)
        if name in _CALLS:
            return _call(equation, operands, origin)
        if name == "cond":
            return _cond(equation, operands, origin)
        if name == "scan":
            return _scan(equation.params, operands, origin)
        if name == "while":
            return _while(equation.params, operands, origin)
        if name == "custom_linear_solve":
            return _linear_solve(equation.params, operands, origin)
        _require_known(operands)
        if not equation.outvars:  # it only prints or calls back
            return []
        if any(np.dtype(x.aval.dtype).kind == "c" for x in equation.outvars) and _vary(operands):
            raise NotImplementedError("complex numbers")
        return applied(equation, operands) if _vary(operands) else by_jax(equation, operands)
    except UntraceableError as error:
        refusal = error
    except NotImplementedError as error:
        refusal = UntraceableError.of(*_described(str(error), origin.call or equation))
    except (TypeError, ValueError) as error:
        refusal = UntraceableError.of(*_described(name, origin.call or equation), reason=error)
    return [refusal] * len(equation.outvars)


def _vary(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Traced) for value in values)


def _require_known(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, UntraceableError):
            raise value.with_traceback(None)


def _frames(equation: Any) -> list[Any]:
    """The Python calls that were running when JAX wrote it down, from the innermost on."""
    traceback = equation.source_info.traceback
    return list(traceback.frames) if traceback else []


def _described(operation: str, equation: Any) -> tuple[str, str]:
    """The operation, with the function that the user called if that has another name; its place."""
    frames = _frames(equation)
    place = users_place((frame.file_name, frame.line_num) for frame in frames)
    inside = [*itertools.takewhile(lambda frame: not is_users_file(frame.file_name), frames)]
    called = inside[-1].function_name if inside else ""
    if equation.primitive.name == "jit":
        called = equation.params["name"].lstrip("_")
    if operation == "conv_general_dilated":
        return "convolution", place
    is_telling = called.isidentifier() and not called.startswith(("_", "reraise", "cache_miss"))
    if is_telling and called not in operation:
        operation = f"{operation} (in {called})"
    return operation, place


def _call(equation: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    params = equation.params
    program = params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    if _vary(operands) and (rule := whole(equation)):
        _require_known(operands)
        return [rule(*operands)]
    source = getattr(program, "jaxpr", program).debug_info.func_src_info.partition(" at ")[2]
    is_users = bool(source) and is_users_file(source.rpartition(":")[0])
    call = None if is_users else origin.call or equation
    origin = _Origin(call, origin.is_check or "error_if" in str(params.get("name")))
    return evaluated(program, operands, origin)


def _cond(equation: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    index, *arguments = operands
    branches = equation.params["branches"]
    files = (frame.file_name.replace("\\", "/") for frame in _frames(equation))
    if origin.is_check or any(file.endswith("equinox/_errors.py") for file in files):
        index = 0  # the branch that raises nothing
    _require_known([index])
    if not isinstance(index, Traced):
        return evaluated(branches[int(index)], arguments, origin)
    outcomes = [evaluated(branch, arguments, origin) for branch in branches]
    return [_merged(index, options) for options in zip(*outcomes, strict=True)]


def _merged(index: Traced, options: Sequence[Any]) -> Any:
    refusals = [option for option in options if isinstance(option, UntraceableError)]
    return refusals[0] if refusals else selected(index, *options)


def _split(values: Sequence[Any], *counts: int) -> Iterator[list[Any]]:
    """Lists of those lengths, and then the rest."""
    remaining = iter(values)
    for count in (*counts, None):
        yield list(itertools.islice(remaining, count))


def _scan(params: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    constants, carry, sequences = _split(operands, params["num_consts"], params["num_carry"])
    length = params["length"]
    if length > _MOST_PASSES:
        raise NotImplementedError(f"a loop of more than {_MOST_PASSES:,} passes")
    _require_known(sequences)
    program = params["jaxpr"]
    rows: list[list[Any]] = [[]] * length
    for k in reversed(range(length)) if params["reverse"] else range(length):
        entries = [sequence[k] for sequence in sequences]
        results = evaluated(program, [*constants, *carry, *entries], origin)
        carry, rows[k] = _split(results, len(carry))
    if not length:
        return [*carry, *(np.zeros((0, *aval.shape)) for aval in program.out_avals[len(carry) :])]
    return [*carry, *map(_stacked, zip(*rows, strict=True))]


def _stacked(values: Sequence[Any]) -> Any:
    refusals = [value for value in values if isinstance(value, UntraceableError)]
    return refusals[0] if refusals else xp.stack(values)


def _while(params: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    of_test, of_body, carry = _split(operands, params["cond_nconsts"], params["body_nconsts"])
    for _ in range(_MOST_PASSES + 1):
        (goes_on,) = evaluated(params["cond_jaxpr"], [*of_test, *carry], origin)
        _require_known([goes_on])
        if isinstance(goes_on, Traced) or np.shape(goes_on):
            raise NotImplementedError("a while_loop whose length varies")
        if not goes_on:
            return carry
        carry = evaluated(params["body_jaxpr"], [*of_body, *carry], origin)
    raise NotImplementedError(f"a loop of more than {_MOST_PASSES:,} passes")


def _linear_solve(params: Any, operands: list[Any], origin: _Origin) -> list[Any]:
    """The matrix is found column by column, so the pivots of JAX's own solver are not needed."""
    of_product, _, _, _, sides = _split(operands, *params["const_lengths"])
    _require_known([*of_product, *sides])
    if len(sides) != 1:
        raise NotImplementedError("custom_linear_solve")
    (side,) = sides
    count = int(np.prod(side.shape))
    columns = []
    for unit in np.eye(count):
        arguments = [*of_product, unit.reshape(side.shape)]
        (column,) = evaluated(params["jaxprs"].matvec, arguments, origin)
        _require_known([column])
        columns.append(column.reshape(-1))
    return [np.linalg.solve(xp.stack(columns, 1), side.reshape(-1)).reshape(side.shape)]
