"""SciPy's solvers, differentiated by central differences."""

import math
import warnings
from collections.abc import Callable
from functools import partial, wraps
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
    timed_switches,
)

# From rate(t, y, *args), a segment's times, its first state and args, to the states at those times.
Method = Callable[[Callable[..., Any], Array, Array, tuple[Any, ...]], Array]

_CALLS_PER_STEP = 6  # RK45's
_MANY = 10  # segments; the first of so many is short, and is tried in one step
_AT_ONCE = 64  # parameters whose residuals are computed together
_FEWEST_STACKED = 8  # members of a model in single numbers, for NumPy to beat a loop over floats


def _rk45(settings: Settings, segments: int, _: Any) -> Callable[[], Method]:
    from scipy.integrate import solve_ivp

    def for_one_solve() -> Method:
        calls_left = _CALLS_PER_STEP * settings.max_steps
        easy_span = math.inf if segments > _MANY else 0.0

        def through(rate: Any, ts: Array, y0: Array, args: tuple[Any, ...]) -> Array:
            nonlocal easy_span
            if not math.isfinite(sum(y0.tolist())):
                raise SolverError(f"the state is not finite at t = {ts[0]:.6g}")
            start, end, inside, (u, p) = ts.item(0), ts.item(-1), len(ts) > 2, args
            span = end - start

            def limited(t: float, y: Array) -> Any:
                nonlocal calls_left  # solve_ivp has no step limit, and can loop for ever on a NaN
                calls_left -= 1
                if calls_left < 0:
                    raise SolverError.step_limit(settings.max_steps)
                return rate(t, y, u, p)

            solution = solve_ivp(
                limited,
                (start, end),
                y0,
                method="RK45",
                t_eval=ts if inside else None,  # with no reading inside, nothing to interpolate
                rtol=settings.rtol,
                atol=settings.atol,
                first_step=span if span < easy_span else None,
            )
            if not solution.success:
                raise SolverError(f"solve_ivp gave up before t = {end:.6g}: {solution.message}")
            # After a segment of two steps at most, one as long is tried in one.
            easy_span = 1.01 * span * (solution.nfev < 3 * _CALLS_PER_STEP)
            return solution.y.T if inside else solution.y.T[:: len(solution.t) - 1]

        return through

    return for_one_solve


def _lsoda(settings: Settings, segments: int, band: Any) -> Callable[[], Method]:
    """Through odeint, whose loop is compiled. solve_ivp would take each step from Python."""
    from scipy.integrate import odeint

    rtol, atol, steps = settings.rtol, settings.atol, settings.max_steps
    ml, mu = band or (None, None)

    def through(rate: Any, ts: Array, y0: Array, args: tuple[Any, ...]) -> Array:
        return odeint(
            rate, y0, ts, args, ml=ml, mu=mu, rtol=rtol, atol=atol, mxstep=steps, tfirst=True
        )

    return lambda: through


def program(
    model: Model, experiment: Experiment, settings: Settings, *, method: Any, step: float
) -> dict[str, Any]:
    """A stack is one long state, whose Jacobian has a block on its diagonal for each member."""
    band = model.band
    if isinstance(experiment, Stack):
        is_few = model.is_scalar and experiment.size < _FEWEST_STACKED
        has_own = experiment.places is not None or timed_switches(model, experiment)
        if is_few or has_own or not experiment.is_aligned:
            raise UnsupportedError("a loop over these experiments is the better call")
        band = band or (len(model.states) - 1,) * 2
    return {
        "template": "scipy",
        "tables": lambda each: [*map(tuple, each.segments)],
        "lsoda": method is _lsoda,
        "band": band,
        "step": step * settings.rtol ** (1 / 3),
        "many": _MANY,
        "static": sorted(set(range(len(model.parameters))) - set(model.dynamic)),
    }


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: Any, step: float
) -> Solver:
    """A difference is taken over `step` × tol^(1/3), relative to the parameter."""
    from scipy.integrate import ODEintWarning

    call = program(model, experiment, settings, method=method, step=step)
    initial, functions = model.functions("numpy").initial, model.functions("numpy", batched=True)
    timed, h = timed_switches(model, experiment), call["step"]
    for_one_solve = method(settings, len(experiment.levels), call["band"])
    split, rate = (timed.smooth if timed else model).split_rate("numpy")
    when = timed and timed.times.functions("numpy").rate
    jump = model.events and model.events.functions("numpy").rate
    t0, u0, rows = experiment.times[0], experiment.inputs[0], experiment.rows
    times, inputs = experiment.times[rows], experiment.inputs[rows]
    picked = slice(None) if np.array_equal(rows, range(len(experiment.times))) else rows
    shape = (*inputs.shape[:-1], len(model.states))
    if is_stack := isinstance(experiment, Stack):
        (split, stacked), times = model.stacked_rate("numpy"), times[:, None]
        rate = _on_one_vector(stacked, shape[1:])
        jump = model.events and _on_one_vector(
            model.events.functions("numpy", batched=True).rate, shape[1:]
        )

        def initial(t: float, u: Array, p: Array) -> Any:
            return functions.initial(t, u, np.broadcast_to(p, (len(u), len(p)))).ravel()

    def ramped(t: float, y: Array, ramp: Any, p: Any) -> Any:
        ts, level, slope = ramp
        return rate(t, y, level + slope * (t - ts[0]), p)

    ready: Any = np.ndarray.tolist if model.is_scalar and not is_stack else np.asarray
    pieces = [
        (ramped, each, *each[:2]) if each.slope.any() else (rate, ready(each.level), *each[:2])
        for each in experiment.segments
    ]

    def across_switches(p: Array) -> Array:
        """It restarts at each fitted switch, or its steps there would make differences noisy."""
        assert timed and when
        through, parts, y = for_one_solve(), split(p), initial(t0, u0, p)
        found = [y]
        for segment in experiment.segments:
            y = jump(segment.times[0], y, segment.level, p) if jump else y
            switch_times = when(segment.times[0], y, timed.padded(segment.level), p)
            for piece, kept, *_ in timed.pieces(segment, switch_times):
                field, u = (ramped, piece) if piece.slope.any() else (rate, piece.level)
                ys = through(field, piece.times, y, (u, parts)) if len(piece.times) > 1 else y[None]
                found.extend(ys[1 : 1 + kept])
                y = ys[-1]
        return np.array(found)[picked]

    def states(p: Array) -> Array:
        if timed:
            return across_switches(p)
        through, parts, y = for_one_solve(), split(p), initial(t0, u0, p)
        found = [y[None]] if jump else []
        for field, u, ts, level in pieces:
            ys = through(field, ts, jump(ts[0], y, level, p) if jump else y, (u, parts))
            found.append(ys[1:] if found else ys)
            y = ys[-1]
        ys = (found[0] if len(found) == 1 else np.concatenate(found))[picked]
        return ys.reshape(shape) if is_stack else ys

    strict, dynamic = ("error", None, ODEintWarning, None, 0), set(model.dynamic)

    def watched(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any) -> Any:
            # It is odeint's only status. catch_warnings would add a tenth to a small solve.
            if not warnings.filters or warnings.filters[0] != strict:
                warnings.simplefilter("error", ODEintWarning)
            with np.errstate(all="ignore"):  # a solver steps back from a NaN
                try:
                    return function(*args)
                except ODEintWarning as warning:
                    if "Excess work" in str(warning):
                        raise SolverError.step_limit(settings.max_steps) from None
                    cause = str(warning).partition(" Run with")[0]
                    raise SolverError(f"LSODA gave up: {cause}") from None

        return call

    @watched
    def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> tuple[Array, Array]:
        jacobian, centre = np.empty((len(p), readings.size)), states(p)
        for first in range(0, len(p), _AT_ONCE):
            ks = range(first, min(first + _AT_ONCE, len(p)))
            points, mixing = np.empty((1 + 2 * len(ks), len(p))), np.zeros((len(ks), 2 * len(ks)))
            points[:] = p
            for j, k in enumerate(ks):
                for row, (shift, factor) in enumerate(_difference(model, k, p.item(k), h), 2 * j):
                    points[1 + row, k] += shift
                    mixing[j, row] = factor
            moved = (
                states(q) if ks[j // 2] in dynamic else centre for j, q in enumerate(points[1:])
            )
            ys = np.array([centre, *moved])
            at = points[:, None, None] if is_stack else points[:, None]
            found = functions.residuals(times, ys, inputs, at, readings, weights)
            jacobian[first : ks.stop] = mixing @ (found[1:] - found[0]).reshape(2 * len(ks), -1)
        return found[0], jacobian.T.reshape(*readings.shape, -1)

    def loss_and_gradient(p: Array, readings: Array, weights: Array) -> tuple[float, Array]:
        # Differences of the residuals, not of the loss, vanish with them at an exact fit.
        residuals, jacobian = residuals_and_jacobian(p, readings, weights)
        weighted = (weights * residuals).ravel()
        return weighted @ residuals.ravel(), 2 * weighted @ jacobian.reshape(-1, len(p))

    again = partial(build, model, settings=settings, method=method, step=step)
    return Solver(
        outputs=watched(lambda p: functions.outputs(times, states(p), inputs, p)),
        loss_and_gradient=loss_and_gradient,
        residuals_and_jacobian=residuals_and_jacobian,
        with_experiment=again if is_stack else None,
        batching="one batched state",
    )


def _on_one_vector(function: Callable[..., Any], shape: tuple[int, ...]) -> Callable[..., Any]:
    return lambda t, y, u, p: function(t, y.reshape(shape), u, p).ravel()


def _difference(model: Model, k: int, x: float, step: float) -> list[tuple[float, float]]:
    """Two shifts of the k-th parameter within its bounds, each with the factor of its change in f.

    Their sum is ∂f/∂p to second order: central, or one-sided at a bound.
    """
    each = model.parameters[k]
    least = 1e-300 if each.log else each.size / 100 if each.guess else each.size
    h = min(step * max(abs(x), least), (each.upper - each.lower) / 4)
    if each.lower <= x - h and x + h <= each.upper:
        return [(h, 0.5 / h), (-h, -0.5 / h)]
    h = h if x - h < each.lower else -h
    return [(h, 2 / h), (2 * h, -0.5 / h)]


def _variant(name: str, description: str, *, stiff: bool = False, **call: Any) -> Backend:
    return Backend(
        name=name,
        description=description,
        requires=("scipy.integrate",),
        build=partial(build, **call),
        program=partial(program, **call),
        stiff=stiff,
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat="differences magnify the solver's error; a tighter --tol helps",
    )


BACKENDS = [
    _variant(
        "scipy-fd",
        "scipy.integrate.solve_ivp: Dormand-Prince 5(4), central differences",
        method=_rk45,
        # The textbook step takes the solver's error for noise. Nearby solves make nearly the same
        # error, so a hundredth of that step is far more accurate.
        step=0.01,
    ),
    _variant(
        "scipy-lsoda-fd",
        "scipy.integrate.odeint: LSODA (Adams or BDF), central differences",
        method=_lsoda,
        step=0.3,  # its changes of order make that error less smooth
        stiff=True,
    ),
]
