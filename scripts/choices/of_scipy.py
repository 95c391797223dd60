"""SciPy's other solvers, and other ways to take differences."""

from functools import partial
from typing import Any

from backends.scipy_fd import Lsoda, Ode, band_of, ivp
from choices import EVERY, STIFF, Choice
from odearena import Array, Experiment, Model, Settings, Solver, difference_solver, sympy_equations


def differences(
    solve: Any,
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    step: float,
    one_sided: bool = False,
    failure: type[Warning] | None = None,
) -> Solver:
    if one_sided:  # its best step goes with the square root of the solver's error
        step *= settings.rtol ** (1 / 2 - 1 / 3)
    return difference_solver(
        solve, model, experiment, settings, step=step, one_sided=one_sided, failure=failure
    )


def by_ivp(
    method: str, model: Model, experiment: Experiment, settings: Settings, **changes: Any
) -> Solver:
    from scipy.sparse import diags_array

    options: dict[str, Any] = {}
    if model.band and method == "LSODA":
        options = dict(zip(("lband", "uband"), model.band, strict=True))
    elif model.band and method in ("BDF", "Radau"):
        offsets = range(-model.band[0], model.band[1] + 1)
        shape = (len(model.states), len(model.states))
        options = {"jac_sparsity": diags_array([1.0] * len(offsets), offsets=offsets, shape=shape)}
    changes = {"step": 0.3 if method in ("BDF", "LSODA") else 0.01} | changes
    solve = partial(ivp, method=method, **options)
    return differences(solve, model, experiment, settings, **changes)


def by_vode(
    method: str, model: Model, experiment: Experiment, settings: Settings, **changes: Any
) -> Solver:
    options: dict[str, Any] = {"method": method}
    if method == "bdf":
        lower, upper = band_of(model, experiment)
        options |= {"with_jacobian": True, "lband": lower, "uband": upper}
    changes = {"step": 0.3 if method == "adams" else 1.0, "failure": UserWarning, **changes}
    return differences(Ode("vode", options), model, experiment, settings, **changes)


def by_lsoda(
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    jacobian: bool = False,
    **changes: Any,
) -> Solver:
    from scipy.integrate import ODEintWarning, odeint

    call = partial(odeint, Dfun=_jacobian_of(model)) if jacobian else odeint
    changes = {"step": 0.6, "failure": ODEintWarning, **changes}
    solve = Lsoda(call, *band_of(model, experiment))
    return differences(solve, model, experiment, settings, **changes)


def _jacobian_of(model: Model) -> Any:
    """Gives the rate's Jacobian, for a model in single numbers without time and inputs."""
    import sympy

    equations = sympy_equations(model)
    matrix = sympy.Matrix(equations.rate).jacobian(equations.y)
    entries = sympy.lambdify([equations.y, equations.p], matrix.tolist(), "math")

    def jacobian(t: float, y: Array, u: Any, p: Any) -> Any:
        return entries(y.tolist(), p)

    return jacobian


_SMALL = ("small",)
_ONE_SIDED: dict[str, Any] = {"step": 1.0, "one_sided": True}
_DOPRI5 = partial(differences, Ode("dopri5", {}), step=0.01, failure=UserWarning)

CHOICES = [
    Choice("RK23", "scipy-fd", partial(by_ivp, "RK23"), _SMALL),
    Choice("Radau", "scipy-fd", partial(by_ivp, "Radau"), STIFF),
    Choice("BDF", "scipy-fd", partial(by_ivp, "BDF"), STIFF),
    Choice("LSODA", "scipy-fd", partial(by_ivp, "LSODA"), ("small", *STIFF)),
    Choice("ode's dopri5", "scipy-fd", _DOPRI5, _SMALL),
    Choice("one-sided differences", "scipy-fd", partial(by_ivp, "RK45", step=1e-3, one_sided=True)),
    Choice("solve_ivp", "scipy-dop853-fd", partial(by_ivp, "DOP853"), _SMALL),
    Choice("Adams", "scipy-vode-fd", partial(by_vode, "adams")),
    Choice("a shorter step", "scipy-vode-fd", partial(by_vode, "bdf", step=0.3), STIFF),
    Choice("one-sided differences", "scipy-vode-fd", partial(by_vode, "bdf", **_ONE_SIDED), STIFF),
    Choice("one-sided differences", "scipy-lsoda-fd", partial(by_lsoda, **_ONE_SIDED), EVERY),
    Choice("the textbook's step", "scipy-lsoda-fd", partial(by_lsoda, step=1.0), ("small", *STIFF)),
    Choice("a shorter step", "scipy-lsoda-fd", partial(by_lsoda, step=0.3), ("small", *STIFF)),
    Choice("an analytic Jacobian", "scipy-lsoda-fd", partial(by_lsoda, jacobian=True), ("stiff",)),
]
