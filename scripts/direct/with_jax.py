"""odeint and diffrax."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from direct.cases import Builder, Calls, Case, layers, loss_and_gradient, network


def _rate(case: Case, y: Any, args: Any, u: Any) -> Any:
    import jax.numpy as jnp

    return jnp.array(case.rate(jnp, y, args, u)) if case.rate else network(jnp, y, args)


def _across_jumps(case: Case, t: Any, y: Any, p: Any) -> Any:
    import jax.numpy as jnp

    if case.inputs is None:
        return _rate(case, y, p, None)
    interval = jnp.searchsorted(jnp.asarray(case.ts[1:-1]), t, "right")
    return _rate(case, y, p, jnp.asarray(case.inputs)[interval])


def _jitted(case: Case, solve: Callable[[Any], Any], *, forward: bool = False) -> Calls:
    """`solve` gives the states, and whether it succeeded if it knows."""
    import jax

    def observed(p: Any) -> Any:
        ys, ok = solve(p if case.rate else layers(p))
        return case.observed(ys), ok

    def loss(p: Any) -> Any:
        ys, ok = observed(p)
        value = ((ys - case.data) ** 2).mean()
        return value, (value, ok)

    differentiate: Any = jax.jacfwd if forward else jax.grad
    jit_outputs, jit_gradient = jax.jit(observed), jax.jit(differentiate(loss, has_aux=True))

    def outputs(p: Any) -> Any:
        ys, ok = jit_outputs(p)
        assert ok is None or np.asarray(ok)
        return np.asarray(ys)

    def with_gradient(p: Any) -> Any:
        gradient, (value, ok) = jit_gradient(p)
        assert ok is None or np.asarray(ok)
        return np.asarray(value), np.asarray(gradient)

    return outputs, with_gradient


def odeint_solve(case: Case, tol: float) -> Calls:
    import jax
    import jax.numpy as jnp
    from jax.experimental import ode

    odeint: Any = ode.odeint

    def field(y: Any, t: Any, p: Any, u: Any = None) -> Any:
        return _rate(case, y, p, u)

    def solve(p: Any) -> Any:
        if case.inputs is None:
            return odeint(field, case.y0, case.ts, p, rtol=tol, atol=tol), None

        def interval(y: Any, piece: Any) -> tuple[Any, Any]:
            y = odeint(field, y, piece[0], p, piece[1], rtol=tol, atol=tol)[1]
            return y, y

        spans = np.column_stack([case.ts[:-1], case.ts[1:]])
        return jnp.vstack([case.y0, jax.lax.scan(interval, case.y0, (spans, case.inputs))[1]]), None

    return _jitted(case, solve)


def diffrax_solve(case: Case, tol: float, *, method: str, adjoint: str) -> Calls:
    import diffrax
    import jax
    import jax.numpy as jnp
    import optimistix

    jumps = None if case.inputs is None else jnp.asarray(case.ts[1:-1])
    adjoints = {
        "default": diffrax.RecursiveCheckpointAdjoint(),
        "forward": diffrax.ForwardMode(),
        "back": cast("Any", diffrax).BacksolveAdjoint(throw=True),
    }

    solver = getattr(diffrax, method)()
    if method == "Kvaerno5":
        newton = diffrax.with_stepsize_controller_tols(optimistix.Newton)()
        solver = diffrax.Kvaerno5(root_finder=newton)

    field = partial(_across_jumps, case)

    def solve(p: Any) -> Any:
        controller: Any = diffrax.PIDController(rtol=tol, atol=tol)
        if jumps is not None:
            controller = diffrax.ClipStepSizeController(controller, jump_ts=jumps)
        elif method == "Kvaerno5":
            controller = diffrax.ClipStepSizeController(controller, step_ts=case.ts[1:-1])
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            *(case.ts[0], case.ts[-1], None, case.y0, p),
            saveat=diffrax.SaveAt(ts=case.ts),
            stepsize_controller=controller,
            adjoint=adjoints[adjoint],
            throw=False,
        )
        return solution.ys, solution.result == diffrax.RESULTS.successful

    def restarted(p: Any) -> Any:
        def interval(y: Any, piece: Any) -> tuple[Any, Any]:
            (t0, t1), u = piece
            solution = diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, args: _rate(case, y, *args)),
                solver,
                *(t0, t1, None, y, (p, u)),
                stepsize_controller=diffrax.PIDController(rtol=tol, atol=tol),
                adjoint=adjoints[adjoint],
                throw=False,
            )
            (y,) = cast("Any", solution.ys)
            return y, (y, solution.result == diffrax.RESULTS.successful)

        spans = np.column_stack([case.ts[:-1], case.ts[1:]])
        ys, ok = jax.lax.scan(interval, case.y0, (spans, case.inputs))[1]
        return jnp.vstack([case.y0, ys]), ok.all()

    must_restart = method == "Kvaerno5" and jumps is not None
    return _jitted(case, restarted if must_restart else solve, forward=adjoint == "forward")


def diffrax_sensitivities(case: Case, tol: float) -> Calls:
    """The sensitivities to each parameter, in units of its size, are rows of further states."""
    import diffrax
    import jax
    import jax.numpy as jnp

    sizes = np.where(case.guess == 0, 1, abs(case.guess))
    cut = (lambda p: p) if case.rate else layers

    def field(t: Any, joint: Any, args: Any) -> Any:
        y, rows = joint
        p, directions = args
        rate, slope = jax.linearize(partial(_across_jumps, case, t), y, p)
        return rate, jax.vmap(slope)(rows, directions)

    def norm(errors: Any) -> Any:
        of_state, of_rows = (jnp.sqrt((error**2).mean(-1)) for error in errors)
        return jnp.maximum(of_state, of_rows.max())

    @jax.jit
    def with_gradient(p: Any) -> Any:
        controller: Any = diffrax.PIDController(rtol=tol, atol=tol, norm=norm)
        if case.inputs is not None:
            controller = diffrax.ClipStepSizeController(controller, jump_ts=case.ts[1:-1])
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            *(case.ts[0], case.ts[-1], None),
            y0=(case.y0, jnp.zeros((len(p), len(case.y0)))),
            args=(cut(p), jax.vmap(cut)(jnp.diag(sizes))),
            saveat=diffrax.SaveAt(ts=case.ts),
            stepsize_controller=controller,
            adjoint=diffrax.ForwardMode(),
            throw=False,
        )
        ys, rows = cast("Any", solution.ys)
        value, gradient = loss_and_gradient(case, ys, rows.swapaxes(1, 2))
        return value, gradient / sizes, solution.result == diffrax.RESULTS.successful

    def checked(p: Any) -> Any:
        value, gradient, ok = map(np.asarray, with_gradient(p))
        assert ok
        return value, gradient

    outputs, _ = diffrax_solve(case, tol, method="Tsit5", adjoint="forward")
    return outputs, checked


def diffrax_fixed(case: Case, tol: float) -> Calls:
    import diffrax
    import jax
    import jax.numpy as jnp

    def between(y0: Any, ts: Any, u: Any, p: Any, count: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: _rate(case, y, *args)),
            diffrax.Dopri8(),
            *(ts[0], ts[-1], (ts[-1] - ts[0]) / count, y0, (p, u)),
            saveat=diffrax.SaveAt(ts=ts) if len(ts) > 2 else diffrax.SaveAt(t1=True),
            throw=False,
        )

    def solve(p: Any, count: Any) -> Any:
        if case.inputs is None:
            solution = between(case.y0, case.ts, None, p, count)
            return solution.ys, solution.result == diffrax.RESULTS.successful

        def interval(y: Any, piece: Any) -> tuple[Any, Any]:
            ts, u = piece
            solution = between(y, ts, u, p, count)
            return solution.ys[0], (solution.ys[0], solution.result == diffrax.RESULTS.successful)

        spans = np.column_stack([case.ts[:-1], case.ts[1:]])
        ys, ok = jax.lax.scan(interval, case.y0, (spans, case.inputs))[1]
        return jnp.vstack([case.y0, ys]), ok.all()

    span = case.ts[-1 if case.inputs is None else 1] - case.ts[0]
    return _jitted(case, partial(solve, count=int(np.ceil(span / case.step))))


BUILDERS: dict[str, Builder] = {
    "diffrax-tsit5": partial(diffrax_solve, method="Tsit5", adjoint="default"),
    "diffrax-tsit5-forward": partial(diffrax_solve, method="Tsit5", adjoint="forward"),
    "diffrax-tsit5-sensitivities": diffrax_sensitivities,
    "diffrax-dopri8-fixed": diffrax_fixed,
    "diffrax-dopri5-backsolve": partial(diffrax_solve, method="Dopri5", adjoint="back"),
    "diffrax-kvaerno5": partial(diffrax_solve, method="Kvaerno5", adjoint="default"),
    "diffrax-kvaerno5-forward": partial(diffrax_solve, method="Kvaerno5", adjoint="forward"),
    "jax-odeint": odeint_solve,
}
