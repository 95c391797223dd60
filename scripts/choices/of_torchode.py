"""torchode's other methods, controllers and gradients. It has no method for stiff problems."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from backends.torchode_solvers import Torchode, build_fixed
from choices import Choice
from odearena import Experiment, Model, Settings, Solver, torch_solver


@dataclass
class Changed(Torchode):
    """Calls torchode with the solver that `change` makes of the backend's own."""

    change: Callable[[Any, Settings], Any]

    def solver(self, rate: Callable[..., Any], settings: Settings, device: Any) -> Any:
        return self.change(super().solver(rate, settings, device), settings)


def build(
    change: Callable[[Any, Settings], Any],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    compiled: bool = False,
    adjoint: bool = False,
) -> Solver:
    solve = Changed(compiled, change)
    return torch_solver(
        solve, model, experiment, settings, smooth=True, own_steps=True, adjoint=adjoint
    )


def with_method(name: str, solver: Any, settings: Settings) -> Any:
    import torchode

    solver.step_method = getattr(torchode, name)(term=solver.step_method.term)
    return solver


def with_pid(solver: Any, settings: Settings) -> Any:
    import torchode

    gains = {"pcoeff": 0.2, "icoeff": 0.5, "dcoeff": 0.0}
    solver.step_size_controller = torchode.PIDController(
        settings.atol, settings.rtol, **gains, term=solver.step_method.term
    )
    return solver


def through_the_controller(solver: Any, settings: Settings) -> Any:
    solver.backprop_through_step_size_control = True
    return solver


def with_compiled_controller(solver: Any, settings: Settings) -> Any:
    import torch

    controller = solver.step_size_controller
    controller.adapt_step_size = torch.compile(controller.adapt_step_size)
    return solver


def backwards(solver: Any, settings: Settings) -> Any:
    """Its adjoint differentiates by the term's own parameters, so p's tensors stand in for them."""
    import torch
    import torchode

    term = solver.step_method.term

    def solve(problem: Any, dt0: Any, args: Any) -> Any:
        term._parameters = {f"p{k}": tensor for k, tensor in enumerate(args[1])}
        controller = torchode.IntegralController(atol=settings.atol, rtol=settings.rtol)
        adjoint = torchode.JointBacksolveAdjoint(term, torchode.Tsit5(), controller)
        # It solves backwards only as far as the first of the times.
        times = torch.cat([problem.t_start[:, None], problem.t_eval], dim=1)
        solution = adjoint.solve(torchode.InitialValueProblem(problem.y0, t_eval=times), args=args)
        solution.ys = solution.ys[:, 1:]
        return solution

    return SimpleNamespace(solve=solve)


_PLAIN = "torchode-tsit5"
_COMPILED = "torchode-tsit5-compiled"

CHOICES = [
    Choice("Dopri5", _PLAIN, partial(build, partial(with_method, "Dopri5"))),
    Choice("Heun", _PLAIN, partial(build, partial(with_method, "Heun"))),
    Choice("PIDController", _PLAIN, partial(build, with_pid)),
    Choice("a gradient through the controller", _PLAIN, partial(build, through_the_controller)),
    Choice("JointBacksolveAdjoint", _PLAIN, partial(build, backwards, adjoint=True), ("batched",)),
    Choice("no compiling", "torchode-tsit5-fixed", partial(build_fixed, compiled=False)),
    Choice(
        "the controller compiled too",
        _COMPILED,
        partial(build, with_compiled_controller, compiled=True),
        ("batched",),
    ),
]
