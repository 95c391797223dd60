"""heyoka: Taylor's method, compiled by LLVM, with its variational equations and its events."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

import odearena
from odearena import Array, Backend, Experiment, Model, Settings, Solver, SolverError

_MOST_UNROLLED = 1000  # operations × parameters; beyond, compiling without loops takes too long


def _translated(model: Model) -> tuple[list[Any], list[Any], list[Any], Array]:
    """The states, their rates, the switches' surfaces, and an array for p, the signs and u."""
    import heyoka as hy
    import sympy

    eq = odearena.sympy_equations(model)
    pars = [*eq.p, *eq.switches, *eq.u]
    known = {x: hy.par[k] for k, x in enumerate(pars)} | {eq.t: hy.time}

    def convert(x: Any) -> Any:
        known.update(
            {r: hy.expression(float(r)) for r in x.atoms(sympy.Rational)}
        )  # 1/3 is refused
        for branch in sorted(x.atoms(sympy.Function("where")), key=sympy.count_ops):  # inner first
            known[branch] = hy.select(*(hy.from_sympy(arg, known) for arg in branch.args))
        return hy.from_sympy(x, known)

    y, rate, surfaces = ([*map(convert, each)] for each in (eq.y, eq.rate, eq.switches.values()))
    return y, rate, surfaces, np.zeros(len(pars))


class _Switches:
    """A Taylor series runs straight past a kink, so a switch is held until an event flips it."""

    def __init__(self, y: Any, rate: Any, surfaces: Any, pars: Array, count: int) -> None:
        import heyoka as hy

        clock, p = hy.expression("t"), [hy.par[k] for k in range(count)]
        timed = hy.subs(surfaces, {hy.time: clock})
        parts = {
            "surfaces": timed,
            "rate": hy.subs(rate, {hy.time: clock}),
            "slopes": [hy.diff(g, x) for g in timed for x in [clock, *y, *p]],
        }
        self._compiled = cache(lambda name: hy.cfunc(parts[name], [clock, *y], compact_mode=True))
        self._n, self._pars, self._signs = len(y), pars, pars[count : count + len(surfaces)]
        self.events = [
            hy.t_event(g, callback=lambda ta, sign, k=k: self._cross(k, ta, sign))
            for k, g in enumerate(surfaces)
            if hy.get_variables(timed[k])
        ]

    def settle(self, ta: Any) -> None:
        """In order, since a surface may use the earlier switches."""
        for k in range(len(self._signs)):
            self._signs[k] = np.nan_to_num(np.sign(self._value("surfaces", ta)[k]))
        if self.events:
            ta.reset_cooldowns()

    def _value(self, name: str, ta: Any) -> Any:
        function, at = self._compiled(name), np.append(ta.time, ta.state[: self._n])
        return function(at, pars=self._pars[: function.nparams])

    def _cross(self, k: int, ta: Any, sign: int) -> bool:
        """The sensitivities gain (f before − f after) ∂t/∂p, where t is the crossing's time."""
        n, before, held = self._n, self._value("rate", ta), self._value("surfaces", ta)
        slopes = self._value("slopes", ta).reshape(len(held), -1)[k]
        (by_t, by_y, by_p), self._signs[k] = np.split(slopes, [1, 1 + n]), sign
        for later in range(k + 1, len(held)):  # those whose surfaces jump with this one
            if (g := self._value("surfaces", ta)[later]) != held[later]:
                self._signs[later] = np.sign(g)
        ta.pars[:] = self._pars[: len(ta.pars)]
        if len(ta.state) > n and (jump := before - self._value("rate", ta)).any():
            s = ta.state[n:].reshape(n, -1)
            s -= np.outer(jump, (by_y @ s + by_p) / (by_t + by_y @ before))
        return True


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import heyoka as hy

    hy.llvm_state.set_diskcache_enabled(False)  # or a first call is not cold
    count, n, limit = len(model.parameters), len(model.states), settings.max_steps

    def prepare(model: Model, sensitivities: bool) -> Any:
        y, rate, surfaces, pars = _translated(model)
        switches = _Switches(y, rate, surfaces, pars, count) if surfaces else None
        system: Any = list(zip(y, rate, strict=True))
        ta = hy.taylor_adaptive(
            hy.var_ode_sys(system, [hy.par[k] for k in range(count)]) if sensitivities else system,
            tol=min(settings.rtol, settings.atol),  # its one tolerance is absolute below 1
            compact_mode=sum(map(len, rate)) * (1 + count * sensitivities) > _MOST_UNROLLED,
            t_events=switches.events if switches else [],
        )
        z, own, done = ta.state, ta.pars, hy.taylor_outcome.time_limit
        # It has no place for those at the end that it does not use.
        pars, used = (own, None) if len(own) == len(pars) and not switches else (pars, len(own))
        own_y, own_s, own_p = z[:n], z[n:].reshape(n, -1), pars[:count]
        own_u, grid, until = pars[count + len(surfaces) :], ta.propagate_grid, ta.propagate_until
        has_inputs = len(own_u) > 0

        def solve(stretches: Any, y: Array, s: Any, p: Array) -> tuple[Array, Any]:
            ta.time, own_y[:], own_p[:] = stretches[0][0][0], y, p
            if sensitivities:
                own_s[:] = s
            found = [z.tobytes()]  # far quicker to gather than small arrays
            for times, u in stretches:
                if has_inputs:
                    own_u[:] = u
                if used is not None:
                    if switches:
                        switches.settle(ta)
                    own[:] = pars[:used]
                is_short = len(times) == 2
                result = until(times[1], limit) if is_short else grid(times, limit)
                if result[0] != done:
                    raise _failure(result[0].name, limit)
                if len(stretches) == 1 and not is_short:
                    zs = result[-1]
                    break
                found.append((z if is_short else result[-1][1:]).tobytes())
            else:
                zs = np.frombuffer(bytearray().join(found)).reshape(-1, len(z))
            return (zs[:, :n], zs[:, n:].reshape(-1, n, count)) if sensitivities else (zs, None)

        return solve

    # A product with a scaled parameter costs a convolution, so one of ordinary size is not scaled.
    plain = [replace(p, guess=1.0) if 0.01 <= p.size <= 10 else p for p in model.parameters]
    model = replace(model, parameters=tuple(plain))
    shared = settings.shared
    return odearena.sensitivity_solver(prepare, model, experiment, resumes=True, shared=shared)


def _failure(outcome: str, limit: int) -> SolverError:
    if outcome == "step_limit":
        return SolverError.step_limit(limit)
    return SolverError(
        "its Taylor series is not finite; the solution blows up, or the rate takes a root, a "
        "logarithm or a quotient of zero"
    )


BACKENDS = [
    Backend(
        name="heyoka-taylor",
        description="heyoka: Taylor's method, variational equations under error control",
        requires=("heyoka", "sympy"),
        build=build,
        events=True,
        fitted_switches=True,
    )
]
