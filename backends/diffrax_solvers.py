"""diffrax: Runge-Kutta methods. The method and the gradient are separate choices.

`Diffrax` is the one call of the library. `build` hands it to `jax_solver`, either as it is, to be
restarted at each switch of an input, or inside `AcrossJumps`, which tells diffrax of the switches.
`Sensitivities` and `structured` give it derivatives that it has no option for, by its public API.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from odearena import (
    Backend,
    Experiment,
    FunctionSolver,
    Model,
    Settings,
    Solver,
    Stack,
    jax_solver,
    longest_step,
    timed_switches,
)

Gradient = Literal["checkpoints", "backsolve", "forward", "sensitivities"]

_FORWARDS = ("forward", "sensitivities")
_MOST_STOPS = 200
_STATE_ONLY = "its steps control the state's error, not the sensitivity's"
_BACKWARD_FAILURE = (
    "diffrax gave up in its backward solve; solving the state backwards is unstable under "
    "strong damping, so try diffrax-tsit5"
)


@dataclass(frozen=True)
class Diffrax:
    """Calls diffrax on one initial value problem."""

    method: Callable[[], Any]  # makes its solver
    adjoint: Callable[[], Any]  # makes its way to differentiate
    most_stops: int = 0  # a solve with at most this many times ends a step at each

    def __call__(
        self,
        rate: Callable[..., Any],
        y0: Any,
        times: Any,
        u: Any,
        p: Any,
        settings: Settings,
        **control: Any,
    ) -> tuple[Any, Any, Any]:
        import diffrax
        import jax
        import jax.numpy as jnp

        only_ends = len(times) == 2  # then there is nothing to interpolate
        solution = diffrax.diffeqsolve(
            self.term(rate),
            self.method(),
            t0=times[0],
            t1=times[-1],
            y0=y0,
            args=(u, p),
            saveat=diffrax.SaveAt(t1=True) if only_ends else diffrax.SaveAt(ts=jnp.asarray(times)),
            adjoint=self.adjoint(),
            max_steps=settings.max_steps,
            throw=False,  # raising needs a call back to the host; any other failure gives inf
            **self.stepping(times, settings, control),
        )
        ys = solution.ys
        if only_ends:
            ys = jax.tree.map(lambda first, last: jnp.concatenate([first[None], last]), y0, ys)
        exhausted = solution.result == diffrax.RESULTS.max_steps_reached
        return ys, exhausted, solution.stats["num_steps"]

    def term(self, rate: Callable[..., Any]) -> Any:
        import diffrax

        return diffrax.ODETerm(lambda t, y, args: rate(t, y, *args))

    def stepping(self, times: Any, settings: Settings, control: dict[str, Any]) -> dict[str, Any]:
        import diffrax

        if 2 < len(times) <= self.most_stops:
            control = control | {"step_ts": times[1:-1]}
        controller = diffrax.PIDController(settings.rtol, settings.atol, **control)
        return {"dt0": None, "stepsize_controller": controller}


@dataclass(frozen=True, kw_only=True)
class FixedSteps(Diffrax):
    """Cuts a solve into the fewest equal steps that are no longer than `step`."""

    step: float

    def stepping(self, times: Any, settings: Settings, control: dict[str, Any]) -> dict[str, Any]:
        import diffrax
        import jax.numpy as jnp

        span = times[-1] - times[0]
        count = jnp.maximum(jnp.ceil(span / self.step), 1)
        return {"dt0": span / count, "stepsize_controller": diffrax.ConstantStepSize()}


@dataclass(frozen=True)
class Sensitivities:
    """Differentiates a solve forwards, with the sensitivities as further states.

    In a direction (dy₀, dp), the sensitivity s obeys s' = ∂f/∂y s + ∂f/∂p dp from s = dy₀. Its
    error then bounds the steps too. A solve that is not differentiated has no further states.
    """

    solve: Diffrax
    sizes: Any = None  # of the parameters, in the shape of p; without them, each is 1

    def __call__(
        self,
        rate: Callable[..., Any],
        y0: Any,
        times: Any,
        u: Any,
        p: Any,
        settings: Settings,
        **control: Any,
    ) -> tuple[Any, Any, Any]:
        import jax
        import jax.numpy as jnp

        # What may be traced is an argument, since JAX can call the rule after that trace has ended.
        def solved(rate: Any, y0: Any, p: Any, fixed: Any, **norm: Any) -> Any:
            times, u, tolerances, control = fixed
            return self.solve(
                rate, y0, times, u, p, replace(settings, **tolerances), **control, **norm
            )

        def plain(y0: Any, p: Any, *, fixed: Any) -> Any:
            return solved(rate, y0, p, fixed)

        def joint_rate(t: Any, joint: Any, u: Any, p_and_dp: Any) -> Any:
            y, s = joint
            p, dp = p_and_dp
            return jax.jvp(lambda y, p: rate(t, y, u, p), (y, p), (s, dp))

        def with_sensitivities(primals: Any, tangents: Any, *, fixed: Any) -> Any:
            y0, p = primals
            tangents = jax.tree.map(zero_if_none, primals, tangents)
            length = self.length(p, *tangents)
            s0, dp = jax.tree.map(lambda tangent: tangent / length, tangents)
            (ys, ss), *status = solved(joint_rate, (y0, s0), (p, dp), fixed, norm=joint_norm)
            return (ys, *status), (length * ss, None, None)

        def zero_if_none(primal: Any, tangent: Any) -> Any:
            return jnp.zeros_like(primal) if tangent is None else tangent

        states = with_derivative(plain, with_sensitivities)
        tolerances = {"rtol": settings.rtol, "atol": settings.atol}
        result: tuple[Any, Any, Any] = states(y0, p, fixed=(times, u, tolerances, control))
        return result

    def length(self, p: Any, dy0: Any, dp: Any) -> Any:
        """Measures a direction in the parameters' own sizes, or by dy₀ if it moves none of them.

        The sensitivity in a direction of length 1 has the units of the state, so atol suits both.
        """
        import jax
        import jax.numpy as jnp

        def relative(part: Any, move: Any, size: Any = 1) -> Any:
            return jnp.max(abs(move) / jnp.maximum(abs(part), size), initial=0)

        sizes = () if self.sizes is None else (self.sizes,)
        of_parts = jax.tree.leaves(jax.tree.map(relative, p, dp, *sizes))
        length = jnp.array([0, *of_parts], dy0.dtype).max()
        length = jnp.where(length > 0, length, abs(dy0).max())
        return jnp.where(length > 0, length, 1)


def with_derivative(function: Callable[..., Any], rule: Callable[..., Any]) -> Any:
    """Gives the function a forward derivative. The rule gets None for a tangent that is zero."""
    import equinox

    custom_jvp: Any = equinox.filter_custom_jvp
    differentiable = custom_jvp(function)
    differentiable.def_jvp(rule)
    return differentiable


def joint_norm(errors: tuple[Any, Any]) -> Any:
    """Gives the larger of the norms of the state's error and of its sensitivity's.

    `jacfwd` maps over the directions. The norm is the largest over that axis too, so that they all
    take the same steps and the state is solved once. The members of a batch keep their own steps.
    """
    import jax
    import jax.numpy as jnp
    import optimistix

    larger = jax.custom_batching.custom_vmap(jnp.maximum)

    def mapped(size: int, is_mapped: Any, of_state: Any, of_sensitivity: Any) -> tuple[Any, bool]:
        if is_mapped[0]:
            return larger(of_state, jnp.broadcast_to(of_sensitivity, of_state.shape)), True
        return larger(of_state, of_sensitivity.max(axis=0)), False

    larger.def_vmap(mapped)
    of_state, of_sensitivity = map(optimistix.rms_norm, errors)
    # No shorter step mends a derivative that is not finite, and the gradient will show it.
    return larger(of_state, jnp.where(jnp.isfinite(of_sensitivity), of_sensitivity, 0))


@dataclass(frozen=True)
class AcrossJumps:
    """Solves a whole record in one call, with the switches of its inputs as diffrax's `jump_ts`."""

    solve: Callable[..., Any]
    rate: Callable[..., Any]
    split: Callable[[Any], Any]
    settings: Settings
    has_inputs: bool
    has_ramps: bool

    def __call__(self, y0: Any, p: Any, rtol: float, atol: float, *, tables: Any) -> Any:
        import jax.numpy as jnp

        times, inputs = tables

        def field(t: Any, y: Any, traced_inputs: Any, parts: Any) -> Any:
            if not self.has_inputs:
                return self.rate(t, y, None, parts)
            levels, slopes, starts = map(jnp.asarray, traced_inputs or inputs)
            # These are the very times that the controller stops at, so the two cannot disagree.
            k = jnp.searchsorted(starts[1:], t, side="right") if len(starts) > 1 else 0
            u = levels[k] + slopes[k] * (t - starts[k]) if self.has_ramps else levels[k]
            return self.rate(t, y, u, parts)

        # The inputs are traced if several experiments share the compiled code, and must then reach
        # the field as an argument. As constants, they are faster if they do not.
        levels, _, starts = inputs
        is_traced = self.has_inputs and not isinstance(levels, np.ndarray)
        jumps = {"jump_ts": jnp.asarray(starts[1:])} if len(starts) > 1 else {}
        settings = replace(self.settings, rtol=rtol, atol=atol)
        traced_inputs = inputs if is_traced else None
        return self.solve(field, y0, times, traced_inputs, self.split(p), settings, **jumps)


def times_and_inputs(experiment: Experiment) -> tuple[Any, ...]:
    starts = experiment.times[experiment.edges[:-1]]
    # diffrax never gets past a jump at exactly 0, since XLA takes the floats beside it for 0.
    is_jump_at_zero = (starts == 0) & (starts[0] < 0)
    starts = starts + 1e-30 * is_jump_at_zero.astype(starts.dtype)
    return experiment.times, (experiment.levels, experiment.slopes, starts)


def explicit(name: str, **options: Any) -> Any:
    import diffrax

    return getattr(diffrax, name)(**options)


def implicit(name: str, structure: str, **newton: Any) -> Any:
    """Makes an implicit method. `structure` names lineax's tag for the Jacobian, if it has one.

    The default iteration keeps one Jacobian for a step, and fails so often that Newton's is faster.
    """
    import diffrax
    import lineax
    import optimistix

    method = getattr(diffrax, name)
    root_finder = optimistix.Newton
    if structure:
        method, root_finder = structured(method, root_finder, getattr(lineax, structure))
    return method(root_finder=diffrax.with_stepsize_controller_tols(root_finder)(**newton))


def structured(method: Any, root_finder: Any, tag: Any) -> tuple[Any, Any]:
    """Gives subclasses of a method and a root finder whose linear solves all use lineax's tag.

    diffrax passes no tag on. It would solve with a dense matrix in each iteration, and again in the
    derivative of each stage. The method's step stays its own, and only gets another derivative.
    """
    import jax

    class StructuredRootFinder(root_finder):  # type: ignore[misc]
        def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            return super().step(fn, y, args, options, state, tags | {tag})

    class StructuredMethod(method):  # type: ignore[misc]
        def step(self, *arguments: Any) -> Any:
            return step(self, *arguments)

    def step_and_tangent(primals: Any, tangents: Any) -> Any:
        result = method.step(*primals)
        increments = result[2]["k"]
        dy0, dy1, dk = step_tangent(method.tableau, tag, increments, primals[1:6], tangents[1:6])
        # The step size is not differentiated, and the next tangent needs nothing from the state.
        _, error, _, state, status = jax.tree.map(lambda _: None, result)
        return result, (dy1, error, {"y0": dy0, "y1": dy1, "k": dk}, state, status)

    step = with_derivative(method.step, step_and_tangent)
    return StructuredMethod, StructuredRootFinder


def step_tangent(tableau: Any, tag: Any, increments: Any, primals: Any, tangents: Any) -> Any:
    """Differentiates a step of a stiffly accurate method whose first stage is explicit.

    A stage has the increment k = h f(Y) at Y = B + γ k, where its base B comes from the earlier
    stages. So (I − γ h ∂f/∂y) dY = dB + γ h ∂f/∂p dp, and that matrix has the Jacobian's structure.

    Returns:
        The tangents of the step's first state, of its last one, and of its increments.
    """
    import equinox
    import jax
    import jax.numpy as jnp
    import lineax

    terms, t0, t1, y0, args = primals
    d_terms, dt0, dt1, dy0, d_args = tangents
    given = (terms, t0, t1, args)
    d_given = (d_terms, dt0, dt1, d_args)
    dy0 = jnp.zeros_like(y0) if dy0 is None else dy0
    gamma = float(tableau.a_diagonal[-1])
    count = len(increments)
    factors = np.array([np.pad(row, (0, count - len(row))) for row in tableau.a_lower], y0.dtype)
    # A step that failed is rejected, but its NaN would still reach a gradient in reverse mode.
    increments = jnp.where(jnp.isfinite(increments).all(), increments, 0)
    points = y0 + factors @ increments + gamma * increments[1:]

    def increment(share: Any, y: Any, given: Any) -> Any:
        terms, t0, t1, args = given
        t = jnp.where(share == 1, t1, t0 + share * (t1 - t0))
        return terms.vf_prod(t, y, args, terms.contr(t0, t1))

    def tangent(share: Any, y: Any, dy: Any) -> Any:
        _, dk = equinox.filter_jvp(partial(increment, share), (y, given), (dy, d_given))
        return jnp.zeros_like(y) if dk is None else dk

    def stage(dks: Any, row: Any) -> tuple[Any, None]:
        number, share, earlier, y = row
        d_base = dy0 + earlier @ dks
        matrix = lineax.JacobianLinearOperator(
            lambda y, given: y - gamma * increment(share, y, given), y, given, tags=tag
        )
        dy = lineax.linear_solve(
            matrix, d_base + gamma * tangent(share, y, None), throw=False
        ).value
        return dks.at[number].set((dy - d_base) / gamma), None

    dks = jnp.zeros_like(increments).at[0].set(tangent(0, y0, dy0))
    rows = (np.arange(1, count), tableau.c.astype(y0.dtype), factors, points)
    dks, _ = jax.lax.scan(stage, dks, rows)
    return dy0, dy0 + factors[-1] @ dks + gamma * dks[-1], dks


def structure_of(model: Model) -> str:
    """Names lineax's tag for the Jacobian, if it has a solver for that. It has none for a band."""
    if model.band is None:
        return ""
    below, above = model.band
    if below == above == 0:
        return "diagonal_tag"
    if below <= 1 and above <= 1:
        return "tridiagonal_tag"
    if above == 0:
        return "lower_triangular_tag"
    return "upper_triangular_tag" if below == 0 else ""


def checkpointed(checkpoints: int) -> Any:
    import diffrax

    return diffrax.RecursiveCheckpointAdjoint(checkpoints)


def backsolve() -> Any:
    """Without `throw`, a backward solve that fails would give a wrong gradient in silence."""
    import diffrax

    return diffrax.BacksolveAdjoint(throw=True)  # type: ignore[no-untyped-call]


def forward_mode() -> Any:
    import diffrax

    return diffrax.ForwardMode()


def build(
    model: Model, experiment: Experiment, settings: Settings, *, method: str, gradient: Gradient
) -> Solver:
    solve = call_for(method, gradient, model, experiment)
    is_implicit = method == "Kvaerno5"
    return solver_of(solve, model, experiment, settings, gradient, is_implicit=is_implicit)


def dopri8_step(model: Model, experiment: Experiment, settings: Settings) -> float:
    """Gives Dopri8's fixed step. It interpolates at a lower order, and that may set the step."""
    import diffrax

    method: Any = diffrax.Dopri8
    return longest_step(
        model,
        experiment,
        settings,
        tableau=[row.tolist() for row in method.tableau.a_lower],  # the last has the weights
        order=8,
        interpolates=True,
        interpolant=method.interpolation_cls.eval_coeffs,
    )


def build_fixed(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    step = dopri8_step(model, experiment, settings)
    adaptive = call_for("Dopri8", "checkpoints", model, experiment)
    solve = FixedSteps(adaptive.method, adaptive.adjoint, step=step)
    solver = solver_of(solve, model, experiment, settings, "checkpoints", is_implicit=False)
    # The step holds only for this experiment, or for the members of this stack.
    return solver if isinstance(experiment, Stack) else replace(solver, with_experiment=None)


def solver_of(
    call: Diffrax,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    gradient: Gradient,
    *,
    is_implicit: bool,
    vmap: bool = False,
) -> Solver:
    """Takes the call through the record. With `vmap`, a stack is never one batched state."""
    switches = timed_switches(model, experiment)
    solve: Callable[..., Any] = call
    if gradient == "sensitivities":
        solve = Sensitivities(call, _sizes_of(switches.smooth if switches else model))
    solve_forwards = replace(call, adjoint=forward_mode)  # for the Jacobian

    # Under vmap, each member has its own copy of the parameters' cotangent, which is slow. But an
    # implicit method would make one large system of a batched state.
    is_aligned = isinstance(experiment, Stack) and experiment.is_aligned
    one_state = is_aligned and not (is_implicit or vmap)

    # `jump_ts` is faster than a restart, but it will not always do. A jump of the state needs a new
    # solve. At a fitted switch, its gradient is wrong near the start or another switch. Kvaerno5
    # has a stage past the end of its step, which would see across the jump. And a backsolve would
    # take a traced table of inputs into its adjoint system. Fixed steps know of no jumps.
    is_fixed = isinstance(call, FixedSteps)
    has_steps = len(experiment.levels) > 1
    needs_one_row = is_implicit or (gradient == "backsolve" and settings.shared)
    must_restart = bool(model.events or switches or is_fixed or (has_steps and needs_one_row))
    across_jumps = (has_steps or model.has_inputs) and not must_restart

    trajectory: Callable[..., Any] = solve
    forwards: Callable[..., Any] | None = solve_forwards
    if across_jumps:
        split, rate = model.stacked_rate("jax") if one_state else model.split_rate("jax")
        has_ramps = bool(experiment.slopes.any())
        whole = AcrossJumps(solve, rate, split, settings, model.has_inputs, has_ramps)
        trajectory = whole
        forwards = replace(whole, solve=solve_forwards)
    if gradient in _FORWARDS:
        forwards = trajectory
    elif gradient == "backsolve" or not _has_forward_mode():
        forwards = None
    return jax_solver(
        trajectory,
        model,
        experiment,
        settings,
        smooth=not across_jumps,
        repeats_times=True,
        tables=times_and_inputs if across_jumps else None,
        forward_mode=forwards,
        takes_tolerances=not is_fixed,
        vmap=not one_state,
        backward_failure=_BACKWARD_FAILURE if gradient == "backsolve" else "",
    )


def call_for(
    method: str,
    gradient: Gradient,
    model: Model | None = None,
    experiment: Experiment | None = None,
) -> Diffrax:
    """Gives the call for a model and its experiment, or without them for a script's function."""
    # diffrax keeps √(2 max_steps) checkpoints. Ours is a far higher limit than its own 4096, and
    # that must not cost it time: on a short solve, the larger buffers have cost 15%.
    switch_count = len(experiment.levels) - 1 if experiment else 0
    checkpoints = math.isqrt(2 * (4096 + 10 * switch_count))
    adjoints: dict[Gradient, Callable[[], Any]] = {
        "checkpoints": partial(checkpointed, checkpoints),
        "backsolve": backsolve,
        "forward": forward_mode,
        "sensitivities": forward_mode,  # nothing is differentiated, and it has the plainest loops
    }
    if method != "Kvaerno5":
        return Diffrax(partial(explicit, method), adjoints[gradient])
    solver = partial(implicit, method, "")
    if model and model.band:
        # By default, Newton's iteration goes on until its residual is below atol. On a fine grid
        # that residual's rounding error is larger, so the iteration stops by its rate instead.
        solver = partial(implicit, method, structure_of(model), cauchy_termination=False)
    # The method interpolates at the third order only, so a step to each reading saves more steps
    # than it adds. That ends where the readings far outnumber the steps.
    most_stops = max(_MOST_STOPS // (switch_count + 1), 5)
    return Diffrax(solver, adjoints[gradient], most_stops)


def _on_function(method: str, gradient: Gradient) -> Callable[..., Any]:
    call = call_for(method, gradient)
    return Sensitivities(call) if gradient == "sensitivities" else call


def _sizes_of(model: Model) -> tuple[Any, ...]:
    """Gives the parameters' sizes, cut into the parts that the rate takes."""
    split, _ = model.split_rate("jax")
    sizes = np.array([parameter.size for parameter in model.parameters])
    return tuple(np.asarray(part) for part in split(sizes))


def _has_forward_mode() -> bool:
    """The gate may be comparing with diffrax 0.6.0, which has none. Only the Jacobian needs it."""
    import diffrax

    return hasattr(diffrax, "ForwardMode")


def _variant(
    name: str,
    description: str,
    method: str,
    gradient: Gradient,
    caveat: str = _STATE_ONLY,
) -> Backend:
    is_implicit = method == "Kvaerno5"
    solver = f"{method}()"
    controller = "PIDController({rtol}, {atol})"
    if is_implicit:
        solver = "Kvaerno5(root_finder=with_stepsize_controller_tols(optimistix.Newton)())"
        stops = f"step_ts=ts if len(ts) <= {_MOST_STOPS} else None"
        controller = "PIDController({rtol}, {atol}, " + stops + ")"
    adjoint = {"backsolve": ", adjoint=BacksolveAdjoint()", "forward": ", adjoint=ForwardMode()"}
    spelling = (
        f"diffeqsolve(…, {solver}, dt0=None, stepsize_controller={controller}"
        f"{adjoint.get(gradient, '')}, throw=False)"
    )
    if gradient == "sensitivities":
        spelling += " on y and its sensitivities together, whose rate is jax.jvp of the field"
    return Backend(
        name=name,
        description=description,
        framework="jax",
        requires=("diffrax",),
        build=partial(build, method=method, gradient=gradient),
        events=True,
        fitted_switches=True,
        stacks=True,
        stiff=is_implicit,
        caveat=caveat,
        on_functions=FunctionSolver(
            make=partial(_on_function, method, gradient),
            spelling=spelling,
            is_forward=gradient in _FORWARDS,
            own_steps=is_implicit,
        ),
    )


BACKENDS = [
    _variant(
        "diffrax-tsit5",
        "diffrax: Tsitouras 5(4), checkpointed reverse mode (its default adjoint)",
        method="Tsit5",
        gradient="checkpoints",
    ),
    _variant(
        "diffrax-tsit5-forward",
        "diffrax: Tsitouras 5(4), forward mode",
        method="Tsit5",
        gradient="forward",
    ),
    _variant(
        "diffrax-tsit5-sensitivities",
        "diffrax: Tsitouras 5(4), forward sensitivities as further states, under error control",
        method="Tsit5",
        gradient="sensitivities",
        caveat="",
    ),
    Backend(
        name="diffrax-dopri8-fixed",
        description="diffrax: Dormand-Prince 8 in fixed steps, checkpointed reverse mode",
        framework="jax",
        requires=("diffrax",),
        build=build_fixed,
        events=True,
        fitted_switches=True,
        stacks=True,
        caveat="its fixed step is chosen at the guess, and nothing controls the error elsewhere",
    ),
    _variant(
        "diffrax-dopri5-backsolve",
        "diffrax: Dormand-Prince 5(4), continuous adjoint (the twin of JAX's odeint)",
        method="Dopri5",
        gradient="backsolve",
        caveat="its adjoint solves the state backwards, which is unstable under strong damping",
    ),
    _variant(
        "diffrax-kvaerno5",
        "diffrax: Kværnø's implicit 5(4), checkpointed reverse mode",
        method="Kvaerno5",
        gradient="checkpoints",
    ),
    _variant(
        "diffrax-kvaerno5-forward",
        "diffrax: Kværnø's implicit 5(4), forward mode",
        method="Kvaerno5",
        gradient="forward",
    ),
]
