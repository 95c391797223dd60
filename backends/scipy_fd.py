"""SciPy's solve_ivp, differentiated by central differences."""

from collections.abc import Callable

import numpy as np

from odearena import Array, Backend, Experiment, Model, Settings, Solver, SolverError

_CALLS_PER_STEP = 6  # RK45's


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    from scipy.integrate import solve_ivp

    functions = model.functions("numpy")
    rate = functions.rate
    times, inputs, rows = experiment.times, experiment.inputs, experiment.rows
    segments = [(*segment, bool(segment.slope.any())) for segment in experiment.segments]

    def at_rows(p: Array) -> tuple[Array, Array, Array, Array]:
        calls_left = _CALLS_PER_STEP * settings.max_steps

        def field(t: float, y: Array) -> Array:
            nonlocal calls_left  # solve_ivp has no step limit, and can loop for ever on a NaN
            calls_left -= 1
            if calls_left < 0:
                raise SolverError.step_limit(settings.max_steps)
            y_dot: Array = rate(t, y, level + slope * (t - ts[0]) if ramps else level, p)
            return y_dot

        states = [functions.initial(times[0], inputs[0], p)[None]]
        for ts, level, slope, ramps in segments:  # noqa: B007 (field reads them)
            if not np.isfinite(states[-1][-1]).all():
                raise SolverError(f"the state is not finite at t = {ts[0]:.6g}")
            inside = len(ts) > 2  # with no reading inside, there is nothing to interpolate
            solution = solve_ivp(
                field,
                (ts[0], ts[-1]),
                states[-1][-1],
                method="RK45",
                t_eval=ts[1:] if inside else None,
                rtol=settings.rtol,
                atol=settings.atol,
            )
            if not solution.success:
                raise SolverError(f"solve_ivp gave up before t = {ts[-1]:.6g}: {solution.message}")
            states.append(solution.y.T if inside else solution.y.T[-1:])
        return times[rows], np.concatenate(states)[rows], inputs[rows], p

    def outputs(p: Array) -> Array:
        return np.asarray(functions.outputs(*at_rows(p)))

    def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        def residuals(p: Array) -> Array:
            return np.asarray(functions.residuals(*at_rows(p), readings, weights))

        centre = residuals(p)
        slopes = [_difference(residuals, p, centre, k, model, settings) for k in range(len(p))]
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
    f: Callable[[Array], Array], p: Array, centre: Array, k: int, model: Model, settings: Settings
) -> Array:
    """∂f/∂p[k] to second order, from points within the parameter's bounds."""
    parameter = model.parameters[k]
    # The textbook step, tol^(1/3), takes the solver's error for noise. Nearby solves make nearly
    # the same error, so a hundredth of that step is far more accurate.
    size = p[k] if parameter.log else max(abs(p[k]), parameter.size / 100 if parameter.guess else 1)
    h = min(settings.rtol ** (1 / 3) / 100 * size, (parameter.upper - parameter.lower) / 4)

    def shifted(by: float) -> Array:
        return f(p + by * (np.arange(len(p)) == k))

    if parameter.lower <= p[k] - h and p[k] + h <= parameter.upper:
        return (shifted(h) - shifted(-h)) / (2 * h)
    h = h if p[k] - h < parameter.lower else -h
    return (4 * shifted(h) - shifted(2 * h) - 3 * centre) / (2 * h)


BACKENDS = [
    Backend(
        name="scipy-fd",
        description="scipy.integrate.solve_ivp: Dormand-Prince 5(4), central differences",
        requires=("scipy.integrate",),
        build=build,
        caveat="differences magnify the solver's error; a tighter --tol helps",
    )
]
