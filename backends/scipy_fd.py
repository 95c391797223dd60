"""SciPy's solvers, differentiated by central differences."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from odearena import Array, Backend, Experiment, Model, Settings, Solver, SolverError

Field = Callable[[float, Array], Array]
# From a segment's times and its first state to the states at the others. One serves a whole solve.
Method = Callable[[Array, Array], Array]

_CALLS_PER_STEP = 6  # RK45's


def _rk45(field: Field, settings: Settings) -> Method:
    from scipy.integrate import solve_ivp

    calls_left, easy_span = _CALLS_PER_STEP * settings.max_steps, 0.0

    def limited(t: float, y: Array) -> Array:
        nonlocal calls_left  # solve_ivp has no step limit, and can loop for ever on a NaN
        calls_left -= 1
        if calls_left < 0:
            raise SolverError.step_limit(settings.max_steps)
        return field(t, y)

    def through(ts: Array, y0: Array) -> Array:
        nonlocal easy_span
        inside, span = len(ts) > 2, ts[-1] - ts[0]
        solution = solve_ivp(
            limited,
            (ts[0], ts[-1]),
            y0,
            method="RK45",
            t_eval=ts[1:] if inside else None,  # with no reading inside, nothing to interpolate
            rtol=settings.rtol,
            atol=settings.atol,
            first_step=span if span < easy_span else None,
        )
        if not solution.success:
            raise SolverError(f"solve_ivp gave up before t = {ts[-1]:.6g}: {solution.message}")
        # After a segment of two steps at most, one as long is tried in one.
        easy_span = 1.01 * span * (solution.nfev < 3 * _CALLS_PER_STEP)
        return solution.y.T if inside else solution.y.T[-1:]

    return through


def _lsoda(field: Field, settings: Settings) -> Method:
    """Through odeint, whose loop is compiled. solve_ivp would take each step from Python."""
    from scipy.integrate import odeint

    rtol, atol, steps = settings.rtol, settings.atol, settings.max_steps
    return lambda ts, y0: odeint(field, y0, ts, rtol=rtol, atol=atol, mxstep=steps, tfirst=True)[1:]


def build(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    method: Callable[[Field, Settings], Method],
    step: float,
) -> Solver:
    """A difference is taken over `step` × tol^(1/3), relative to the parameter."""
    from scipy.integrate import ODEintWarning

    functions = model.functions("numpy")
    rate = functions.rate
    times, inputs, rows = experiment.times, experiment.inputs, experiment.rows
    segments = [(*segment, bool(segment.slope.any())) for segment in experiment.segments]
    step *= settings.rtol ** (1 / 3)

    def at_rows(p: Array) -> tuple[Array, Array, Array, Array]:
        def field(t: float, y: Array) -> Array:
            y_dot: Array = rate(t, y, level + slope * (t - ts[0]) if ramps else level, p)
            return y_dot

        through = method(field, settings)
        states = [functions.initial(times[0], inputs[0], p)[None]]
        with warnings.catch_warnings(action="error", category=ODEintWarning):  # its only status
            for ts, level, slope, ramps in segments:  # noqa: B007 (field reads them)
                if not math.isfinite(sum((y0 := states[-1][-1]).tolist())):
                    raise SolverError(f"the state is not finite at t = {ts[0]:.6g}")
                try:
                    states.append(through(ts, y0))
                except ODEintWarning as warning:
                    if "Excess work" in str(warning):
                        raise SolverError.step_limit(settings.max_steps) from None
                    cause = str(warning).partition(" Run with")[0]
                    raise SolverError(f"LSODA gave up before t = {ts[-1]:.6g}: {cause}") from None
        return times[rows], np.concatenate(states)[rows], inputs[rows], p

    def outputs(p: Array) -> Array:
        return np.asarray(functions.outputs(*at_rows(p)))

    def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        def residuals(p: Array) -> Array:
            return np.asarray(functions.residuals(*at_rows(p), readings, weights))

        centre = residuals(p)
        slopes = [_difference(residuals, p, centre, k, model, step) for k in range(len(p))]
        return centre, np.stack(slopes, axis=-1)

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        # Differences of the residuals, not of the loss, vanish with them at an exact fit.
        residuals, jacobian = residuals_and_jacobian(p, readings, weights)
        return np.sum(weights * residuals**2), 2 * np.tensordot(weights * residuals, jacobian)

    return Solver(
        outputs=outputs,
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=residuals_and_jacobian,
    )


def _difference(
    f: Callable[[Array], Array], p: Array, centre: Array, k: int, model: Model, step: float
) -> Array:
    """∂f/∂p[k] to second order, from points within the parameter's bounds."""
    parameter = model.parameters[k]
    size = p[k] if parameter.log else max(abs(p[k]), parameter.size / 100 if parameter.guess else 1)
    h = min(step * size, (parameter.upper - parameter.lower) / 4)

    def shifted(by: float) -> Array:
        return f(p + by * (np.arange(len(p)) == k))

    if parameter.lower <= p[k] - h and p[k] + h <= parameter.upper:
        return (shifted(h) - shifted(-h)) / (2 * h)
    h = h if p[k] - h < parameter.lower else -h
    return (4 * shifted(h) - shifted(2 * h) - 3 * centre) / (2 * h)


_variant = partial(
    Backend,
    requires=("scipy.integrate",),
    caveat="differences magnify the solver's error; a tighter --tol helps",
)

BACKENDS = [
    _variant(
        name="scipy-fd",
        description="scipy.integrate.solve_ivp: Dormand-Prince 5(4), central differences",
        # The textbook step takes the solver's error for noise. Nearby solves make nearly the same
        # error, so a hundredth of that step is far more accurate.
        build=partial(build, method=_rk45, step=0.01),
    ),
    _variant(
        name="scipy-lsoda-fd",
        description="scipy.integrate.odeint: LSODA (Adams or BDF), central differences",
        # Its changes of order make that error less smooth.
        build=partial(build, method=_lsoda, step=0.3),
        stiff=True,
    ),
]
