"""diffrax's other methods, step controllers, adjoints, root finders and ways to batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from backends.diffrax_solvers import (
    BACKENDS,
    Diffrax,
    call_for,
    checkpointed,
    explicit,
    implicit,
    solver_of,
    structure_of,
)
from choices import NOT_STIFF, STIFF, Choice
from odearena import Experiment, Model, Settings, Solver

# Gives a choice's call from that of its backend.
Change = Callable[[Diffrax, Model], Diffrax]


@dataclass(frozen=True)
class ConstantSteps(Diffrax):
    """The step follows the tolerance, so the search finds the longest that reaches an error."""

    order: int = 5

    def stepping(self, times: Any, settings: Settings, control: dict[str, Any]) -> dict[str, Any]:
        import jax.numpy as jnp

        span = times[-1] - times[0]
        return {"dt0": span / jnp.ceil(settings.rtol ** (-1 / self.order))}


@dataclass(frozen=True)
class PIControl(Diffrax):
    """Has the gains that diffrax advises for a problem that is moderately hard or stiff."""

    def stepping(self, times: Any, settings: Settings, control: dict[str, Any]) -> dict[str, Any]:
        return super().stepping(times, settings, control | {"pcoeff": 0.3, "icoeff": 0.4})


@dataclass(frozen=True)
class Seminorm(Diffrax):
    def __call__(self, *arguments: Any, **control: Any) -> tuple[Any, Any, Any]:
        import diffrax

        settings = arguments[-1]
        norm = diffrax.adjoint_rms_seminorm
        backwards = diffrax.PIDController(settings.rtol, settings.atol, norm=norm)
        adjoint = partial(diffrax.BacksolveAdjoint, stepsize_controller=backwards, throw=True)
        return Diffrax(self.method, adjoint)(*arguments, **control)


@dataclass(frozen=True)
class AllImplicit(Diffrax):
    """KenCarp's methods take an explicit and an implicit term, and a model has no such split."""

    def term(self, rate: Callable[..., Any]) -> Any:
        import diffrax

        return diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, args: 0 * y), super().term(rate))


def direct_adjoint() -> Any:
    import diffrax

    return diffrax.DirectAdjoint()


def with_chord() -> Any:
    import diffrax

    return diffrax.Kvaerno5()


def with_gmres() -> Any:
    import lineax

    return implicit("Kvaerno5", "", linear_solver=lineax.GMRES(rtol=1e-3, atol=0))


def fields(**changes: Any) -> Change:
    return lambda call, model: replace(call, **changes)


def method(name: str, **options: Any) -> Change:
    return fields(method=partial(explicit, name, **options))


def constant(name: str, order: int) -> Change:
    return lambda call, model: ConstantSteps(partial(explicit, name), call.adjoint, order=order)


def stiff_method(name: str) -> Change:
    def change(call: Diffrax, model: Model) -> Diffrax:
        solver = partial(implicit, name, structure_of(model), cauchy_termination=not model.band)
        return replace(call, method=solver)

    return change


def other_termination(call: Diffrax, model: Model) -> Diffrax:
    solver = partial(implicit, "Kvaerno5", structure_of(model), cauchy_termination=bool(model.band))
    return replace(call, method=solver)


def kencarp(call: Diffrax, model: Model) -> Diffrax:
    solver = partial(implicit, "KenCarp4", "")
    return AllImplicit(solver, call.adjoint, call.most_stops)


def pi_control(call: Diffrax, model: Model) -> Diffrax:
    return PIControl(call.method, call.adjoint, call.most_stops)


def seminorm(call: Diffrax, model: Model) -> Diffrax:
    return Seminorm(call.method, call.adjoint)


def choice(
    label: str, backend: str, change: Change, kinds: tuple[str, ...], *, vmap: bool = False
) -> Choice:
    (variant,) = (each for each in BACKENDS if each.name == backend)
    assert isinstance(variant.build, partial)
    name = variant.build.keywords["method"]
    gradient = variant.build.keywords["gradient"]

    def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
        call = change(call_for(name, gradient, model, experiment), model)
        is_implicit = variant.stiff
        return solver_of(
            call, model, experiment, settings, gradient, is_implicit=is_implicit, vmap=vmap
        )

    return Choice(label, backend, build, kinds)


def in_best_mode(label: str, change: Change) -> list[Choice]:
    """Forward mode is the faster one with the small problem's two parameters."""
    return [
        choice(label, "diffrax-tsit5-forward", change, ("small",)),
        choice(label, "diffrax-tsit5", change, ("batched",)),
    ]


def stiff(label: str, change: Change, kinds: tuple[str, ...] = STIFF) -> Choice:
    return choice(label, "diffrax-kvaerno5-forward", change, kinds)


BATCHED = ("batched",)
CHOICES = [
    *in_best_mode("Dopri5", method("Dopri5")),
    *in_best_mode("Dopri8", method("Dopri8")),
    *in_best_mode("Bosh3", method("Bosh3")),
    *in_best_mode("Heun", method("Heun")),
    choice("ConstantStepSize", "diffrax-tsit5-forward", constant("Tsit5", 5), ("small",)),
    choice("ConstantStepSize", "diffrax-tsit5", constant("Tsit5", 5), BATCHED),
    choice("Bosh3 and ConstantStepSize", "diffrax-tsit5", constant("Bosh3", 3), BATCHED),
    *in_best_mode("PI control", pi_control),
    *in_best_mode("step_ts", fields(most_stops=1000)),
    *in_best_mode("scan_kind bounded", method("Tsit5", scan_kind="bounded")),
    choice("8 checkpoints", "diffrax-tsit5", fields(adjoint=partial(checkpointed, 8)), BATCHED),
    choice("DirectAdjoint", "diffrax-tsit5", fields(adjoint=direct_adjoint), NOT_STIFF),
    choice("the seminorm", "diffrax-dopri5-backsolve", seminorm, NOT_STIFF),
    choice("vmap", "diffrax-tsit5", fields(), BATCHED, vmap=True),
    stiff("Kvaerno3", stiff_method("Kvaerno3")),
    stiff("Kvaerno4", stiff_method("Kvaerno4")),
    stiff("PI control", pi_control),
    stiff("no step_ts", fields(most_stops=0)),
    stiff("the other cauchy_termination", other_termination),
    # These three cannot use the large problem's band.
    stiff("KenCarp4", kencarp, ("stiff",)),
    stiff("VeryChord", fields(method=with_chord), ("stiff",)),
    stiff("GMRES", fields(method=with_gmres), ("stiff",)),
]
