"""heyoka: Taylor's method, compiled by LLVM, with its variational equations and its events."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from odearena import (
    Array,
    Backend,
    Experiment,
    Lazy,
    Model,
    Settings,
    Solver,
    SolverError,
    UnsupportedError,
    sensitivity_solver,
)

# These are sizes of a system, in operations.
_MOST_IN_16_LANES = 100  # so little work a step that wide lanes pay, by sparing calls from Python
_MOST_QUICKLY_UNROLLED = 400  # beyond, compiling without loops takes seconds
_MOST_UNROLLED = 4000  # beyond, it takes minutes

Solve = Callable[..., tuple[Array, Any]]


@dataclass(frozen=True, kw_only=True)
class TaylorSystem:
    """The equations that heyoka compiles. Its `pars` are p, u and the signs of the switches."""

    equations: Any  # as `Model.in_heyoka` gives them
    sensitivities: bool
    settings: Settings
    make_switches: Callable[..., Any] | None = None

    def size(self) -> int:
        """Gives the rate's operations, once for the state and once for each sensitivity."""
        copies = 1 + self.equations.parameter_count if self.sensitivities else 1
        return int(self.equations.operation_count * copies)

    def widths(self) -> tuple[int, ...]:
        return (2, 4, 8, 16) if self.size() <= _MOST_IN_16_LANES else (2, 4, 8)

    def options(self) -> dict[str, Any]:
        return {
            "tol": min(self.settings.rtol, self.settings.atol),  # which is absolute below 1
            "compact_mode": self.size() > _MOST_QUICKLY_UNROLLED,
        }

    def compiled(self, width: int | None = None) -> tuple[Any, Any]:
        """Gives the integrator, in batch mode if it has a width, and any switches that it holds."""
        import heyoka as hy

        hy.llvm_state.set_diskcache_enabled(False)  # or a first call is not cold
        options = self.options()
        count = self.equations.parameter_count
        first_sign = count + self.equations.input_count
        y = np.array([hy.expression(f"y{k}") for k in range(self.equations.state_count)])
        p, u = np.split(np.array([hy.par[k] for k in range(first_sign)]), [count])
        signs: dict[Any, Any] = {}

        def side(surface: Any) -> Any:
            return signs.setdefault(surface, hy.par[first_sign + len(signs)])

        rate = list(self.equations.rate(hy.time, y, u, p, side))
        system: Any = list(zip(y, rate, strict=True))
        if self.sensitivities:
            system = hy.var_ode_sys(system, list(p))
        switches = None
        if self.make_switches:
            switches = self.make_switches(y, p, rate, signs, first_sign)
            options["t_events"] = switches.events(hy.t_event_batch if width else hy.t_event)
        if width is None:
            return hy.taylor_adaptive(system, **options), switches
        start = np.zeros((len(y) * (1 + count if self.sensitivities else 1), width))
        return hy.taylor_adaptive_batch(system, start, **options), switches


@dataclass(frozen=True, kw_only=True)
class UnrolledSystem(TaylorSystem):
    """Is compiled without loops at any size. That takes longer, and gives faster steps."""

    def __post_init__(self) -> None:
        # A few states with many parameters share one Jacobian, and take far less than `size`.
        n = self.equations.state_count
        shared = (1 + n) * self.equations.operation_count
        size = min(self.size(), shared + 2 * n * n * self.equations.parameter_count)
        if size > _MOST_UNROLLED:
            raise UnsupportedError(
                f"compiling about {size:,} operations without loops would take minutes; "
                "use heyoka-taylor"
            )

    def widths(self) -> tuple[int, ...]:
        import heyoka as hy

        if self.size() <= _MOST_QUICKLY_UNROLLED:
            return super().widths()
        # Lanes beyond the processor's own take several times as long to compile, and gain nothing.
        return (2, 4, 8) if hy.recommended_simd_size() >= 8 else (2, 4)

    def options(self) -> dict[str, Any]:
        # A higher level takes half as long again to compile, and its steps are no faster.
        return super().options() | {"compact_mode": False, "opt_level": 1}


def single_solve(system: TaylorSystem) -> Solve:
    import heyoka as hy

    integrator, switches = system.compiled()
    n = system.equations.state_count
    count = system.equations.parameter_count
    input_count = system.equations.input_count
    sensitivities = system.sensitivities

    # A solve takes microseconds, so it writes into views of the integrator's own arrays. That has
    # no place for the last parameters if it does not use them, and then they are copied.
    z = integrator.state
    used_pars = integrator.pars
    must_copy = len(used_pars) < count + input_count
    pars = np.zeros(count + input_count) if must_copy else used_pars
    y_view = z[:n]
    s_view = z[n:].reshape(n, -1)
    p_view = pars[:count]
    u_view = pars[count : count + input_count]
    along_grid = integrator.propagate_grid
    up_to = integrator.propagate_until
    finished = hy.taylor_outcome.time_limit
    limit = system.settings.max_steps
    last_stretches = None
    listed: list[tuple[list[float], Array]] = []

    def solve(stretches: Any, y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        nonlocal last_stretches, listed
        if stretches is not last_stretches:  # heyoka reads a list far quicker than an array
            last_stretches = stretches
            listed = [(times.tolist(), u) for times, u in stretches]
        integrator.time = listed[0][0][0]
        y_view[:] = y
        p_view[:] = p
        if sensitivities:
            s_view[:] = s
        rows = [z.tobytes()]  # bytes are far quicker to gather than small arrays
        for times, u in listed:
            if input_count:
                u_view[:] = u
            if must_copy:
                used_pars[:] = pars[: len(used_pars)]
            if switches:
                switches.settle(integrator)
            is_short = len(times) == 2
            result = up_to(times[1], limit) if is_short else along_grid(times, limit)
            if result[0] != finished:
                raise failure(result[0].name, limit)
            if len(listed) == 1 and not is_short:
                zs = result[-1]
                break
            rows.append((z if is_short else result[-1][1:]).tobytes())
        else:
            zs = np.frombuffer(bytearray().join(rows)).reshape(-1, len(z))
        return (zs[:, :n], zs[:, n:].reshape(-1, n, count)) if sensitivities else (zs, None)

    return solve


def batch_solve(system: TaylorSystem, compiled: Lazy) -> Solve:
    """Gives a solve of one member in each SIMD lane. It works on its own copy of the integrator."""
    original, switches = compiled.value
    integrator = copy.copy(original)
    width = integrator.batch_size
    n = system.equations.state_count
    count = system.equations.parameter_count
    sensitivities = system.sensitivities
    limit = system.settings.max_steps

    # These views have the members first. heyoka keeps them last, and has no unused last parameters.
    z = integrator.state
    clock = integrator.time
    y_view = z[:n].T
    s_view = z[n:].reshape(n, -1, width).transpose(2, 0, 1)
    p_view = integrator.pars[:count].T
    u_view = integrator.pars[count : count + system.equations.input_count].T
    used_p = slice(p_view.shape[1])
    used_u = slice(u_view.shape[1])

    def require_finished() -> None:
        """Reading the outcomes takes as long as a step, so it is done only where there is doubt."""
        outcomes = {outcome.name for outcome, *_ in integrator.propagate_res}
        if outcomes != {"time_limit"}:
            raise failure("step_limit" if "step_limit" in outcomes else "err_nf_state", limit)

    def solve(stretches: Any, y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        integrator.set_time(stretches[0][0][0].tolist())
        y_view[:] = y
        p_view[:] = p[:, used_p]
        if sensitivities:
            s_view[:] = s
        rows = [z[None].copy()]
        for times, u in stretches:
            if u_view.size:
                u_view[:] = u[..., used_u]
            if switches:
                switches.settle(integrator)
            for grid, ends in legs_of(times) if times.ndim > 1 else shared_legs(times, width):
                if grid is None:
                    integrator.propagate_until(ends, limit)
                    states = z[None].copy()
                else:
                    whole = integrator.propagate_grid(grid, limit)[-1]
                    states = whole[1:]
                if clock.tolist() != ends:
                    require_finished()
                rows.append(states)
        if not np.isfinite(z).all():
            raise failure("err_nf_state", limit)
        zs = whole if len(rows) == 2 and grid is not None else np.concatenate(rows)
        ys = zs[:, :n].transpose(0, 2, 1)
        if not sensitivities:
            return ys, None
        return ys, zs[:, n:].reshape(-1, n, count, width).transpose(0, 3, 1, 2)

    return solve


class ListedGrid(np.ndarray):
    """A batch's times. heyoka reads them one by one from `flatten()`, and a list is far quicker."""

    entries: list[float]

    def flatten(self) -> list[float]:  # type: ignore[override]
        return self.entries


def legs_of(times: Array) -> list[tuple[ListedGrid | None, list[float]]]:
    """Cuts the members' times, (T, W), into heyoka's calls, each with its grid and its last times.

    A grid must rise in every lane, so a time that some member repeats is reached without one.
    """
    if len(times) == 2:
        return [(None, times[1].tolist())]
    repeats = np.flatnonzero((times[1:] == times[:-1]).any(axis=1)).tolist()
    cuts = sorted({0, *repeats, *(k + 1 for k in repeats), len(times) - 1})
    legs = []
    for first, last in pairwise(cuts):
        grid = None
        if last - first > 1:
            grid = times[first : last + 1].view(ListedGrid)
            grid.entries = grid.ravel().tolist()
        legs.append((grid, times[last].tolist()))
    return legs


def shared_legs(times: Array, width: int) -> list[tuple[ListedGrid | None, list[float]]]:
    return remembered_legs(times.tobytes(), width)


@lru_cache(maxsize=4096)
def remembered_legs(times: bytes, width: int) -> list[tuple[ListedGrid | None, list[float]]]:
    return legs_of(np.frombuffer(times)[:, None].repeat(width, axis=1))


def failure(outcome: str, limit: int) -> SolverError:
    if outcome == "step_limit":
        return SolverError.step_limit(limit)
    return SolverError(
        "its Taylor series is not finite; the solution blows up, or the rate takes a root, a "
        "logarithm or a quotient of zero"
    )


class HeldSwitches:
    """A Taylor series runs straight past a kink, so a switch is held until an event flips it.

    The signs are the integrator's last `pars`. Nothing else changes, so all threads share this.
    """

    def __init__(self, y: Any, p: Any, rate: Any, signs: dict[Any, Any], first_sign: int) -> None:
        import heyoka as hy

        # The integrator has no place for the last signs if the rate does not use them.
        used = set(hy.get_params(rate))
        self.surfaces = list(signs)
        while self.surfaces and signs[self.surfaces[-1]] not in used:
            self.surfaces.pop()
        clock = hy.expression("t")
        self.timed = hy.subs(self.surfaces, {hy.time: clock})

        @cache
        def compiled(name: str) -> Any:
            if name == "rate":
                parts = hy.subs(rate, {hy.time: clock})
            elif name == "slopes":
                parts = list(hy.diff_tensors(self.timed, [clock, *y, *p]).jacobian.flat)
            else:
                parts = self.timed
            return hy.cfunc(parts, [clock, *y], compact_mode=True)

        self.compiled = compiled
        self.n = len(y)
        self.first_sign = first_sign

    def __bool__(self) -> bool:
        return bool(self.surfaces)

    def __deepcopy__(self, memo: Any) -> "HeldSwitches":
        """heyoka copies an event's callback, which can go on with the same compiled functions."""
        return self

    def events(self, event: Callable[..., Any]) -> list[Any]:
        import heyoka as hy

        return [
            event(surface, callback=partial(self.cross, k))
            for k, surface in enumerate(self.surfaces)
            if hy.get_variables(self.timed[k])
        ]

    def evaluate(self, name: str, point: Array, pars: Array) -> Any:
        function = self.compiled(name)
        return function(point, pars=np.ascontiguousarray(pars[: function.nparams]))

    def settle(self, integrator: Any) -> None:
        """Sets the signs until they stay, since a surface may use the earlier switches."""
        point = np.concatenate([[integrator.time], integrator.state[: self.n]])
        pars = integrator.pars
        signs = pars[self.first_sign :]
        for _ in self.surfaces:
            surfaces = self.evaluate("surfaces", point, pars)
            settled = (surfaces > 0) * 1.0 - (surfaces < 0)  # which is 0 for a NaN
            if (settled == signs).all():
                break
            signs[:] = settled
        if integrator.with_events:
            integrator.reset_cooldowns()

    def cross(self, k: int, integrator: Any, sign: int, *lane: int) -> bool:
        """Flips the switch of an event. In batch mode, heyoka also gives the event's lane."""
        z = integrator.state[:, *lane]
        pars = integrator.pars[:, *lane]
        signs = pars[self.first_sign :]
        point = np.append(np.asarray(integrator.time)[lane], z[: self.n])
        s = z[self.n :].reshape(self.n, -1)
        rate = self.evaluate("rate", point, pars)
        surfaces = self.evaluate("surfaces", point, pars)
        slopes = self.evaluate("slopes", point, pars).reshape(len(signs), -1)
        by_y = slopes[:, 1 : 1 + self.n]
        speeds = slopes[:, 0] + by_y @ rate
        moves = by_y @ s + slopes[:, 1 + self.n :] if s.size else None

        # heyoka would miss another surface that the same step has passed by a rounding error.
        is_passed = (signs * surfaces < 0) & (signs * speeds < 0)
        flips = {other: -signs[other] for other in np.flatnonzero(is_passed).tolist()}
        flips[k] = sign
        for number in sorted(flips):
            signs[number] = flips[number]
            surfaces = self.follow(number, surfaces, point, pars)
            if moves is not None:
                # The sensitivities gain (f before − f after) ∂t/∂p, where t is the crossing's time.
                rate_before = rate
                rate = self.evaluate("rate", point, pars)
                if (rate != rate_before).any():
                    s -= np.outer(rate_before - rate, moves[number] / speeds[number])
        return True

    def follow(self, k: int, surfaces: Array, point: Array, pars: Array) -> Array:
        """Sets the signs of the later surfaces that jump with the k-th, and gives all surfaces."""
        while k + 1 < len(surfaces):
            now = self.evaluate("surfaces", point, pars)
            jumped = k + 1 + np.flatnonzero(now[k + 1 :] != surfaces[k + 1 :])
            if not len(jumped):
                break
            k = jumped[0]
            surfaces = np.append(now[: k + 1], surfaces[k + 1 :])
            pars[self.first_sign + k] = np.sign(now[k])
        return surfaces


def build(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    system: Callable[..., TaylorSystem] = TaylorSystem,
) -> Solver:
    def system_of(scaled: Model, sensitivities: bool) -> TaylorSystem:
        equations = scaled.in_heyoka()
        return system(
            equations=equations,
            sensitivities=sensitivities,
            settings=settings,
            make_switches=HeldSwitches if equations.has_switches else None,
        )

    def prepare(scaled: Model, sensitivities: bool) -> Lazy:
        return Lazy(partial(single_solve, system_of(scaled, sensitivities)))

    def prepare_batch(scaled: Model, sensitivities: bool) -> dict[int, Callable[[], Solve]]:
        of_model = system_of(scaled, sensitivities)
        return {
            width: partial(batch_solve, of_model, Lazy(partial(of_model.compiled, width)))
            for width in of_model.widths()
        }

    # A product with a scaled parameter costs more, so one of ordinary size is not scaled.
    parameters = tuple(
        replace(parameter, guess=1.0) if 0.01 <= parameter.size <= 10 else parameter
        for parameter in model.parameters
    )
    return sensitivity_solver(
        prepare,
        replace(model, parameters=parameters),
        experiment,
        resumes=True,
        shared=settings.shared,
        only_dynamic=True,
        prepare_batch=prepare_batch,
    )


BACKENDS = [
    Backend(
        name="heyoka-taylor",
        description="heyoka: Taylor's method, variational equations under error control",
        requires=("heyoka",),
        build=build,
        events=True,
        fitted_switches=True,
        stacks=True,
    ),
    Backend(
        name="heyoka-taylor-unrolled",
        description="heyoka: the same without compact mode, so slower to compile and faster after",
        requires=("heyoka",),
        build=partial(build, system=UnrolledSystem),
        events=True,
        fitted_switches=True,
        stacks=True,
    ),
]
