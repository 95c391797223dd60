"""heyoka: Taylor's method, compiled by LLVM, with its variational equations and its events."""

import keyword
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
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
    function_of,
    sensitivity_solver,
    sympy_equations,
)

_MOST_UNROLLED = 1000  # operations × parameters; beyond, compiling without loops takes too long


def compile_taylor(
    equations: Callable[..., Any],
    *,
    sizes: tuple[int, int, int, int],
    sensitivities: bool,
    settings: Settings,
    make_switches: Callable[..., Any] | None = None,
) -> Callable[..., tuple[Array, Any]]:
    """Compiles the equations, whose `sizes` are those of y, p, the switches' signs and u."""
    import heyoka as hy

    hy.llvm_state.set_diskcache_enabled(False)  # or a first call is not cold
    n, count, sign_count, input_count = sizes
    first_input = count + sign_count
    y = [hy.expression(f"y{k}") for k in range(n)]
    symbols = [hy.par[k] for k in range(first_input + input_count)]
    p = symbols[:count]
    rate, surfaces = equations(hy.time, y, symbols[first_input:], p, symbols[count:first_input])
    pars = np.zeros(len(symbols))
    switches = make_switches(y, rate, surfaces, pars, count) if make_switches else None
    system: Any = list(zip(y, rate, strict=True))
    operations = sum(map(len, rate)) * (1 + count if sensitivities else 1)
    integrator = hy.taylor_adaptive(
        hy.var_ode_sys(system, p) if sensitivities else system,
        tol=min(settings.rtol, settings.atol),  # its one tolerance is absolute below 1
        compact_mode=operations > _MOST_UNROLLED,
        t_events=switches.events if switches else [],
    )

    # A solve takes microseconds, so it writes into views of the integrator's own arrays. That has
    # no place for the last parameters if it does not use them, and then they are copied.
    z = integrator.state
    used_pars = integrator.pars
    must_copy = len(used_pars) < len(pars) or switches is not None
    pars = pars if must_copy else used_pars
    y_view = z[:n]
    s_view = z[n:].reshape(n, -1)
    p_view = pars[:count]
    u_view = pars[first_input:]
    along_grid = integrator.propagate_grid
    up_to = integrator.propagate_until
    finished = hy.taylor_outcome.time_limit
    limit = settings.max_steps

    def solve(stretches: Any, y: Array, s: Any, p: Array) -> tuple[Array, Any]:
        integrator.time = stretches[0][0][0]
        y_view[:] = y
        p_view[:] = p
        if sensitivities:
            s_view[:] = s
        rows = [z.tobytes()]  # bytes are far quicker to gather than small arrays
        for times, u in stretches:
            if input_count:
                u_view[:] = u
            if must_copy:
                if switches:
                    switches.settle(integrator)
                used_pars[:] = pars[: len(used_pars)]
            is_short = len(times) == 2
            result = up_to(times[1], limit) if is_short else along_grid(times, limit)
            if result[0] != finished:
                raise failure(result[0].name, limit)
            if len(stretches) == 1 and not is_short:
                zs = result[-1]
                break
            rows.append((z if is_short else result[-1][1:]).tobytes())
        else:
            zs = np.frombuffer(bytearray().join(rows)).reshape(-1, len(z))
        return (zs[:, :n], zs[:, n:].reshape(-1, n, count)) if sensitivities else (zs, None)

    return solve


def failure(outcome: str, limit: int) -> SolverError:
    if outcome == "step_limit":
        return SolverError.step_limit(limit)
    return SolverError(
        "its Taylor series is not finite; the solution blows up, or the rate takes a root, a "
        "logarithm or a quotient of zero"
    )


class HeldSwitches:
    """A Taylor series runs straight past a kink, so a switch is held until an event flips it."""

    def __init__(self, y: Any, rate: Any, surfaces: Any, pars: Array, count: int) -> None:
        import heyoka as hy

        clock = hy.expression("t")
        p = [hy.par[k] for k in range(count)]
        timed = hy.subs(surfaces, {hy.time: clock})
        parts = {
            "surfaces": timed,
            "rate": hy.subs(rate, {hy.time: clock}),
            "slopes": [hy.diff(surface, x) for surface in timed for x in [clock, *y, *p]],
        }
        self.compiled = cache(lambda name: hy.cfunc(parts[name], [clock, *y], compact_mode=True))
        self.n = len(y)
        self.pars = pars
        self.signs = pars[count : count + len(surfaces)]
        self.events = [
            hy.t_event(surface, callback=partial(self.cross, k))
            for k, surface in enumerate(surfaces)
            if hy.get_variables(timed[k])
        ]

    def __deepcopy__(self, memo: Any) -> "HeldSwitches":
        """heyoka copies an event's callback, which must go on working on these very arrays."""
        return self

    def evaluate(self, name: str, integrator: Any) -> Any:
        function = self.compiled(name)
        point = np.append(integrator.time, integrator.state[: self.n])
        return function(point, pars=self.pars[: function.nparams])

    def settle(self, integrator: Any) -> None:
        """Sets the signs in their order, since a surface may use the earlier switches."""
        for k in range(len(self.signs)):
            self.signs[k] = np.nan_to_num(np.sign(self.evaluate("surfaces", integrator)[k]))
        if self.events:
            integrator.reset_cooldowns()

    def cross(self, k: int, integrator: Any, sign: int) -> bool:
        """The sensitivities gain (f before − f after) ∂t/∂p, where t is the crossing's time."""
        rate_before = self.evaluate("rate", integrator)
        surfaces_before = self.evaluate("surfaces", integrator)
        slopes = self.evaluate("slopes", integrator).reshape(len(self.signs), -1)[k]
        by_t, by_y, by_p = np.split(slopes, [1, 1 + self.n])
        self.signs[k] = sign
        for later in range(k + 1, len(self.signs)):  # some surfaces jump with this one
            surface = self.evaluate("surfaces", integrator)[later]
            if surface != surfaces_before[later]:
                self.signs[later] = np.sign(surface)
        integrator.pars[:] = self.pars[: len(integrator.pars)]
        if len(integrator.state) > self.n:
            jump = rate_before - self.evaluate("rate", integrator)
            if jump.any():
                s = integrator.state[self.n :].reshape(self.n, -1)
                s -= np.outer(jump, (by_y @ s + by_p) / (by_t + by_y @ rate_before))
        return True


def _printed(model: Model) -> tuple[Callable[..., Any], tuple[int, int, int, int]]:
    """Prints the model as a function of heyoka's expressions, and gives its arguments' sizes."""
    import sympy

    equations = sympy_equations(model)
    with sympy.core.parameters.distribute(False):  # multiplied out, 1e3 (t − 1.7e9) loses digits
        shared, results = sympy.cse(
            [*equations.rate, *equations.switches.values()], sympy.numbered_symbols("c")
        )
    wanted = zip(
        [*equations.y, *equations.p],
        [*model.states, *(parameter.name for parameter in model.parameters)],
        strict=True,
    )
    free = {name: symbol for symbol, name in wanted if _is_free(name)}
    printer = _printer({symbol: name for name, symbol in free.items()})
    text = printer.doprint

    def listed(entries: list[Any]) -> str:
        lines = "".join(f"\n        {printer.expression(entry)}," for entry in entries)
        return f"[{lines}\n    ]" if entries else "[]"

    vectors = {"y": equations.y, "p": equations.p, "signs": [*equations.switches], "u": equations.u}
    lines = ["def equations(t, y, u, p, signs):", "import heyoka as hy"]
    lines += [f"[{', '.join(map(text, x))}] = {name}" for name, x in vectors.items() if x]
    lines += [f"{symbol} = {text(value)}" for symbol, value in shared]
    lines.append(f"rate = {listed(results[: len(equations.y)])}")
    lines.append(f"surfaces = {listed(results[len(equations.y) :])}")
    lines.append("return rate, surfaces")
    n, count, sign_count, input_count = map(len, vectors.values())
    return function_of("\n    ".join(lines)), (n, count, sign_count, input_count)


def _is_free(name: str) -> bool:
    """Tells whether a user's name can be a variable in the printed function."""
    taken = r"t|y|u|p|signs|hy|rate|surfaces|(y|p|s|c|input)\d+"
    is_plain = re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) and not keyword.iskeyword(name)
    return bool(is_plain) and not re.fullmatch(taken, name)


def _printer(names: dict[Any, str]) -> Any:
    import sympy

    class HeyokaPrinter(sympy.printing.StrPrinter):  # type: ignore[misc]
        def expression(self, expr: Any) -> Any:
            """In some places, heyoka takes no plain number."""
            return f"hy.expression({self._print(expr)})" if expr.is_number else self._print(expr)

        def _print(self, expr: Any, **options: Any) -> Any:
            is_number = isinstance(expr, sympy.Expr) and expr.is_number
            return repr(float(expr)) if is_number else super()._print(expr, **options)

        def _print_Symbol(self, symbol: Any) -> Any:
            return names.get(symbol, symbol.name)

        def _print_Add(self, expr: Any, order: Any = None) -> Any:
            if len(expr.args) <= 3:
                return super()._print_Add(expr, order)
            return f"hy.sum([{', '.join(map(self.expression, expr.args))}])"

        def _print_Pow(self, expr: Any, rational: bool = False) -> Any:
            if expr.base.is_number:
                return f"{self.expression(expr.base)}**({self._print(expr.exp)})"
            return super()._print_Pow(expr, rational=True)  # and never as a call of sqrt

        def _print_Function(self, expr: Any) -> str:
            name = "select" if expr.func.__name__ == "where" else expr.func.__name__
            return f"hy.{name}({', '.join(map(self.expression, expr.args))})"

    return HeyokaPrinter()


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    def prepare(scaled: Model, sensitivities: bool) -> Lazy:
        equations, sizes = _printed(scaled)
        call = partial(
            compile_taylor, equations, sizes=sizes, sensitivities=sensitivities, settings=settings
        )
        has_switches = sizes[2] > 0
        return Lazy(partial(call, make_switches=HeldSwitches) if has_switches else call)

    # A product with a scaled parameter costs a convolution, so one of ordinary size is not scaled.
    parameters = tuple(
        replace(parameter, guess=1.0) if 0.01 <= parameter.size <= 10 else parameter
        for parameter in model.parameters
    )
    model = replace(model, parameters=parameters)
    return sensitivity_solver(prepare, model, experiment, resumes=True, shared=settings.shared)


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
