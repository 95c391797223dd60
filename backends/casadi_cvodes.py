"""CasADi with SUNDIALS' CVODES: its forward sensitivities or its adjoint, under error control."""

import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache, partial
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
    UnsupportedError,
    casadi_functions,
    timed_switches,
)

_APART = 1e-8  # of a segment
_CAUSES = {
    "CV_ERR_FAILURE": "its steps shrank to nothing; the solution may blow up there",
    "CV_CONV_FAILURE": "Newton's iteration did not converge; the solution may blow up there",
    "RHSFUNC": "the rate or its derivative is not finite",
}


def _options(settings: Settings, method: str) -> dict[str, Any]:
    """Its linear solver is sparse as it stands, and finds the Jacobian's pattern itself."""
    return {
        "reltol": settings.rtol,
        "abstol": settings.atol,
        "max_num_steps": settings.max_steps,
        "linear_multistep_method": method,
        "second_order_correction": False,  # Newton's iteration converges without, and sooner
        "quad_err_con": True,  # or the adjoint's gradient is wrong at any tolerance
        "steps_per_checkpoint": 500,  # so that the adjoint seldom solves forwards again
        "disable_internal_warnings": True,
        "show_eval_warnings": False,
    }


def _grids(experiment: Experiment) -> list[tuple[float, float, tuple[float, ...]]]:
    """Each segment's start, its unit of time, and its later times in that unit."""
    found = []
    for ts, _, _ in experiment.segments:
        unit = min(ts[-1] - ts[0], 1e6 * np.diff(ts).min())  # it skips an advance of under 1e-9
        found.append((float(ts[0]), float(unit), tuple(((ts[1:] - ts[0]) / unit).tolist())))
    return found


def _integrator(
    rate: Any, when: Any, settings: Settings, method: str, grid: tuple[float, ...]
) -> Any:
    """In a segment's own time and unit. A switch at a fitted time is a state that an event sets."""
    import casadi

    kind: Any = casadi.SX if rate.is_a("SXFunction") else casadi.MX
    timed = when.numel_out(0) if when else 0
    states, inputs, count = rate.numel_in(1), rate.numel_in(2) - timed, rate.numel_in(3)
    sizes = (1, states, timed, count, 1, 1, inputs, inputs, 1)
    x, y, past, p, start, unit, level, slope, index = (kind.sym("v", size) for size in sizes)
    z, given = casadi.vertcat(y, past), casadi.vertcat(p, start, unit, level, slope)
    at = (start + unit * x, y, casadi.vertcat(level + slope * unit * x, past), p)
    equations = {"t": x, "x": z, "p": given, "ode": casadi.vertcat(unit * rate(*at), 0 * past)}
    options = _options(settings, method)
    if when:
        # It misses an event at the start or at another's time, so that one is put off a little.
        due = casadi.vertsplit((when(*at) - start) / unit)
        for k in range(timed):
            for other in [0, *due[:k]]:
                due[k] += 2 * _APART * (casadi.fabs(due[k] - other) < _APART)
        equations["zero"] = (1 - 2 * past) * (casadi.vertcat(*due) - x)
        after, none = casadi.vertcat(y, past + (index == casadi.DM(range(timed)))), kind(0, 1)
        transition = [index, x, z, none, given, none], [after, none]
        names = casadi.event_in(), casadi.event_out()
        options["transition"] = casadi.Function("transition", *transition, *names)
        options |= {"max_events": 20 + timed, "event_tol": _APART / 100}
    return casadi.integrator("solve", "cvodes", equations, 0, grid, options)


def _states(
    model: Model, experiment: Experiment, settings: Settings, method: str, p: Any, tables: Any
) -> Any:
    """A column for each time. It restarts at each switch, since controls would not make it."""
    import casadi

    functions, switches = casadi_functions(model), timed_switches(model, experiment)
    rate, when = (
        (casadi_functions(m).rate for m in switches[:2]) if switches else (functions.rate, None)
    )
    jump: Any = model.events and casadi_functions(model.events).rate
    integrator = cache(partial(_integrator, rate, when, settings, method))
    inputs, levels, slopes = tables
    states = [functions.initial(experiment.times[0], inputs[:, 0], p)]
    for k, (start, unit, grid) in enumerate(_grids(experiment)):
        level, y = levels[:, k], states[-1][:, -1]
        y = jump(start, y, level, p) if model.events else y
        if switches and when:
            padded = casadi.vertcat(level, np.zeros(switches.number))
            y = casadi.vertcat(y, when(start, y, padded, p) < start)
        found = integrator(grid)(x0=y, p=casadi.vertcat(p, start, unit, level, slopes[:, k]))["xf"]
        states.append(found[: len(model.states), :])
    return casadi.horzcat(*states)


def _cores() -> int:
    """Those that the process is held to. More threads than that would only take turns."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _called(function: Any, max_steps: int) -> Callable[..., Array]:
    """Through its buffer, which spares converting each array to CasADi's own type and back."""
    buffer, evaluate = function.buffer()
    size, quiet = function.numel_out(0), redirect_stderr(io.StringIO())  # it prints all its inputs

    def call(*arrays: Array) -> Array:
        out, kept = np.empty(size), [np.ascontiguousarray(array, float) for array in arrays]
        for k, array in enumerate(kept):
            if array.size:
                buffer.set_arg(k, array.data)
        buffer.set_res(0, out.data)
        try:
            with quiet:
                evaluate()
        except RuntimeError as error:
            if "CV_TOO_MUCH_WORK" in str(error):
                raise SolverError.step_limit(max_steps) from None
            code = "".join(re.findall(r"CV_[A-Z_]+", str(error))[:1])
            cause = next((f": {text}" for key, text in _CAUSES.items() if key in code), "")
            raise SolverError(
                f"CVODES gave up ({code or str(error).splitlines()[-1][-120:]}){cause}"
            ) from None
        if buffer.ret():
            raise SolverError("CVODES gave up in a member of the batch")
        return out

    return call


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, adjoint: bool = False
) -> Solver:
    import casadi

    _require_aligned(experiment)
    functions: Any = casadi_functions(model)
    times, rows, count, columns = experiment.times, experiment.rows, *_size(experiment)
    p = casadi.MX.sym("p", len(model.parameters))
    readings, weights = (casadi.MX.sym(name, columns, count) for name in ("readings", "weights"))
    # A stack maps one member's function, so what differs between them is an argument.
    if is_stack := isinstance(experiment, Stack):
        tables = [casadi.MX.sym("u", x.shape[-1], len(x)) for x in _tables(experiment)]
    else:
        tables = [casadi.DM(x.T).reshape(x.T.shape) for x in _tables(experiment)]
    given = tables * is_stack
    with redirect_stderr(io.StringIO()):  # it warns that events are experimental
        ys = _states(model, experiment, settings, method, p, tables)[:, rows.tolist()]
    # Along changes of the parameters' own sizes, or atol would be far off for the sensitivities.
    sizes = np.array([each.size for each in model.parameters])
    at_rows = (times[rows][None], ys, tables[0][:, rows.tolist()], p)

    def forwards(values: Any, places: Any = slice(None)) -> Any:
        along, back = casadi.diag(sizes)[:, places], casadi.diag(1 / sizes)[places, :]
        return casadi.jtimes(values, p, along) @ back

    @cache
    def function_for(what: str) -> Any:
        if what == "outputs":
            outputs = functions.outputs.map(count)(*at_rows)
            return casadi.Function(what, [p, *given], [casadi.densify(outputs)])
        y = casadi.MX.sym("y", *ys.shape)
        at = (at_rows[0], y, *at_rows[2:], readings, weights)
        values = casadi.vec(functions.residuals.map(count)(*at))
        if what == "jacobian":
            values = casadi.substitute(values, y, ys)
            slopes = forwards(values)
        else:  # the loss's own slopes take one reverse sweep, however many parameters there are
            loss = casadi.dot(casadi.vec(weights), values**2)
            parts = [loss, casadi.vec(casadi.gradient(loss, y)), casadi.gradient(loss, p)]
            values, by_y, by_p = casadi.substitute(parts, [y], [ys])
            flat = casadi.vec(ys)
            if adjoint:
                _require_right_adjoint(model, experiment)
                slopes = casadi.jtimes(flat, p, by_y, True).T
            else:
                slopes = by_y.T @ forwards(flat, model.dynamic or [0])
            slopes += by_p.T
        both = casadi.densify(casadi.horzcat(values, slopes).T)
        return casadi.Function(what, [p, readings, weights, *given], [both])

    @cache
    def caller(what: str, batch: tuple[int, ...]) -> Callable[..., Array]:
        with redirect_stderr(io.StringIO()):
            function = function_for(what)
            if batch:
                function = mapped = function.map(*batch, "thread", _cores())
                if not is_stack:  # then only p differs between the members
                    own = [casadi.MX.sym("p", p.numel(), *batch), *function_for(what).mx_in()[1:]]
                    function = casadi.Function(what, own, [mapped(*own)])
        return _called(function, settings.max_steps)

    if isinstance(experiment, Stack):
        return _of_stack(caller, experiment)

    def run(what: str, p: Array, *data: Array) -> Array:
        return caller(what, p.shape[:-1])(p, *data)

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[Any, Array]:
        out = run("gradient", p, readings, weights).reshape(*p.shape[:-1], -1)
        return out[..., 0], out[..., 1:]

    def jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        out = run("jacobian", p, readings, weights).reshape(count, columns, -1)
        return out[..., 0], out[..., 1:]

    def outputs(p: Array) -> Array:
        return run("outputs", p).reshape(*p.shape[:-1], count, columns)

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=jacobian,
        batch_outputs=outputs,
        batch_loss_and_gradient=loss_and_gradient,
    )


def _require_aligned(experiment: Experiment) -> None:
    if isinstance(experiment, Stack) and not experiment.is_aligned:
        raise UnsupportedError("an integrator is made for one set of times")


def _require_right_adjoint(model: Model, experiment: Experiment) -> None:
    """An old release may be installed whatever the extra asks for, and it reports no error."""
    import casadi

    release = [int(number) for number in casadi.__version__.split(".")[:2]]
    if release < [3, 8] and timed_switches(model, experiment):
        raise UnsupportedError(
            f"the adjoint of CasADi {casadi.__version__} is wrong at a switch whose time is "
            "fitted; upgrade to 3.8 or newer, or use casadi-cvodes"
        )


def _size(experiment: Experiment) -> tuple[int, int]:
    return len(experiment.readings), experiment.readings.shape[-1]


def _tables(experiment: Experiment) -> tuple[Array, ...]:
    return experiment.inputs, experiment.levels, experiment.slopes


def _of_stack(caller: Callable[..., Any], stack: Any) -> Solver:
    """CasADi takes the members one after another, where a stack has them on its second axis."""
    size, tables = stack.size, [x.swapaxes(0, 1).copy() for x in _tables(stack)]

    def run(what: str, shape: tuple[int, ...], p: Array, *data: Array) -> Any:
        arrays = np.broadcast_to(p, (size, p.shape[-1])), *(x.swapaxes(0, 1) for x in data)
        return caller(what, (size,))(*arrays, *tables).reshape(size, *shape)

    def loss_and_gradient(p: Array, *data: Array) -> tuple[float, Array]:
        out = run("gradient", (-1,), p, *data)
        return out[:, 0].sum(), out[:, 1:] if p.ndim == 2 else out[:, 1:].sum(axis=0)

    def jacobian(p: Array, *data: Array) -> tuple[Array, Array]:
        out = run("jacobian", (*_size(stack), -1), p, *data).swapaxes(0, 1)
        return out[..., 0], out[..., 1:]

    return Solver(
        outputs=lambda p: run("outputs", _size(stack), p).swapaxes(0, 1),
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=jacobian,
        with_experiment=partial(_of_stack, caller),
        batching="map",
    )


def program(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, adjoint: bool = False
) -> dict[str, Any]:
    _require_aligned(experiment)
    return {
        "template": "casadi",
        "tables": lambda each: (_grids(each), each.levels, each.slopes),
        "options": _options(settings, method),
        "adjoint": adjoint,
        "dynamic": model.dynamic if 0 < len(model.dynamic) < len(model.parameters) else None,
    }


def _variant(name: str, description: str, *, stiff: bool, **call: Any) -> Backend:
    return Backend(
        name=name,
        description=f"CasADi: CVODES {description}",
        requires=("casadi",),
        build=partial(build, **call),
        program=partial(program, **call),
        stiff=stiff,
        events=True,
        fitted_switches=True,
        stacks=True,
    )


BACKENDS = [
    _variant(
        "casadi-cvodes",
        "(BDF), forward sensitivities under error control",
        method="bdf",
        stiff=True,
    ),
    _variant(
        "casadi-cvodes-adams",
        "(Adams, for what is not stiff), forward sensitivities",
        method="adams",
        stiff=False,
    ),
    _variant(
        "casadi-cvodes-adjoint",
        "(BDF), continuous adjoint on the stored forward solve",
        method="bdf",
        adjoint=True,
        stiff=True,
    ),
]
