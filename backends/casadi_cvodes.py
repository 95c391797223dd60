"""CasADi with SUNDIALS' CVODES, and its forward sensitivities under error control."""

import io
import os
import re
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
    casadi_functions,
    remember_last,
)


def _integrator(rate: Any, settings: Settings, method: str, grid: tuple[float, ...]) -> Any:
    """Over a segment's own time. A grid that ends at 1 is scaled by the span, and can be shared."""
    import casadi

    kind: Any = casadi.SX if rate.is_a("SXFunction") else casadi.MX
    states, inputs, count = (rate.numel_in(k) for k in (1, 2, 3))
    sizes = (1, states, count, 1, 1, inputs, inputs)
    x, y, p, start, span, level, slope = (kind.sym("v", size) for size in sizes)
    equations = {"t": x, "x": y, "p": casadi.vertcat(p, start, span, level, slope)}
    span = span if grid[-1] == 1 else 1
    equations["ode"] = span * rate(start + span * x, y, level + slope * span * x, p)
    options = {
        "reltol": settings.rtol,
        "abstol": settings.atol,
        "max_num_steps": settings.max_steps,
        "linear_multistep_method": method,
        "second_order_correction": False,  # Newton's iteration converges without, and sooner
        "disable_internal_warnings": True,
        "show_eval_warnings": False,
    }
    return casadi.integrator("solve", "cvodes", equations, 0, grid, options)


def build(model: Model, experiment: Experiment, settings: Settings, *, method: str) -> Solver:
    import casadi

    functions: Any = casadi_functions(model)
    jump: Any = model.events and casadi_functions(model.events).rate
    times, rows, (count, columns) = experiment.times, experiment.rows, experiment.readings.shape
    p = casadi.MX.sym("p", len(model.parameters))
    readings, weights = (casadi.MX.sym(name, columns, count) for name in ("readings", "weights"))
    integrator = cache(partial(_integrator, functions.rate, settings, method))
    # Its controls would carry CVODES' history across a switch, so it is restarted at each.
    states = [functions.initial(times[0], experiment.inputs[0], p)]
    for ts, level, slope in experiment.segments:
        span = ts[-1] - ts[0] if len(experiment.levels) > 1 else 1.0
        solve = integrator(tuple((ts[1:] - ts[0]) / span))
        y = jump(ts[0], states[-1][:, -1], level, p) if model.events else states[-1][:, -1]
        states.append(solve(x0=y, p=casadi.vertcat(p, ts[0], span, level, slope))["xf"])
    ys = casadi.horzcat(*states)[:, rows.tolist()]
    # Along changes of the parameters' own sizes, or atol would be far off for the sensitivities.
    sizes = np.array([each.size for each in model.parameters])
    at_rows = (times[rows][None], ys, experiment.inputs[rows].T, p)

    @cache
    def program(what: str, members: int) -> Any:
        if members:
            return program(what, 0).map(members, "thread", os.cpu_count() or 1)
        if what == "outputs":
            return casadi.Function(what, [p], [casadi.vec(functions.outputs.map(count)(*at_rows))])
        residuals = casadi.vec(functions.residuals.map(count)(*at_rows, readings, weights))
        values = casadi.dot(casadi.vec(weights), residuals**2) if what == "gradient" else residuals
        slopes = casadi.jtimes(values, p, casadi.diag(sizes)) @ casadi.diag(1 / sizes)
        both = casadi.horzcat(values, slopes)
        return casadi.Function(what, [p, readings, weights], [casadi.vec(both.T)])

    placers = [remember_last(lambda array: casadi.DM(array.T)) for _ in ("readings", "weights")]

    def run(what: str, p: Array, *data: Array) -> Array:
        function = program(what, len(p) if p.ndim == 2 else 0)
        try:
            with redirect_stderr(io.StringIO()):  # on a failure, it prints all its inputs
                return np.asarray(
                    function(
                        p.T, *(place(a) for place, a in zip(placers, data, strict=False))
                    ).full()
                ).T
        except RuntimeError as error:
            if "CV_TOO_MUCH_WORK" in str(error):
                raise SolverError.step_limit(settings.max_steps) from None
            cause = (
                " ".join(re.findall(r"CV_[A-Z_]+", str(error))[:1]) or "in a member of the batch"
            )
            raise SolverError(f"CVODES gave up ({cause}); the solution may blow up") from None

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


BACKENDS = [
    Backend(
        name="casadi-cvodes",
        description="CasADi: CVODES (BDF), forward sensitivities under error control",
        requires=("casadi",),
        build=partial(build, method="bdf"),
        events=True,
        stiff=True,
    ),
    Backend(
        name="casadi-cvodes-adams",
        description="CasADi: CVODES (Adams, for what is not stiff), forward sensitivities",
        requires=("casadi",),
        build=partial(build, method="adams"),
        events=True,
    ),
]
