"""torchode: Tsitouras 5(4), with a step size for each member, and backpropagation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from odearena import (
    Backend,
    Experiment,
    FunctionSolver,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
    longest_step,
    torch_solver,
)

if TYPE_CHECKING:
    from torch import Tensor

_SPELLING = (
    "torchode.AutoDiffAdjoint(Tsit5(term), IntegralController({atol}, {rtol}, term=term), "
    "backprop_through_step_size_control=False)"
)


@dataclass
class Torchode:
    """Calls torchode. It keeps the solvers that it makes, since one may have been compiled."""

    compiled: bool
    methods: dict[Any, Any] = field(default_factory=dict, init=False)
    solvers: dict[Any, Any] = field(default_factory=dict, init=False)

    def solver(self, rate: Callable[..., Tensor], settings: Settings, device: Any) -> Any:
        import torch
        import torchode

        if rate not in self.methods:
            term = torchode.ODETerm(
                lambda t, y, args: rate(t, y, *args), with_stats=False, with_args=True
            )
            method = self.methods[rate] = torchode.Tsit5(term=term)
            if self.compiled:  # torch.compile(solver) would leave its `solve` as it is
                method.step = torch.compile(method.step)
        method = self.methods[rate]
        return torchode.AutoDiffAdjoint(
            method,
            self.controller(method.term, settings),
            max_steps=settings.max_steps + 1,  # reaching it counts as a failure
            backprop_through_step_size_control=False,
        ).to(device)

    def controller(self, term: Any, settings: Settings) -> Any:
        import torchode

        return torchode.IntegralController(atol=settings.atol, rtol=settings.rtol, term=term)

    def first_steps(self, spans: Tensor, settings: Settings, *, is_easy: bool) -> Tensor | None:
        return spans if is_easy else None

    def __call__(
        self,
        rate: Callable[..., Tensor],
        y0: Tensor,
        times: Tensor,
        u: Any,
        p: Any,
        settings: Settings,
        first_step: float | None,
    ) -> tuple[Tensor, int]:
        import torch
        import torchode

        if (rate, settings) not in self.solvers:
            self.solvers[rate, settings] = self.solver(rate, settings, y0.device)
        # It always takes a batch, with a row of times for each member.
        batch = y0 if y0.ndim > 1 else y0[None]
        times = times.T.contiguous() if times.ndim > 1 else times.expand(len(batch), -1)
        start = times[:, 0]
        end = times[:, -1]
        inside = times[:, 1:] if times.shape[1] > 2 else None
        solution = self.solvers[rate, settings].solve(
            torchode.InitialValueProblem(batch, start, end, inside),
            dt0=self.first_steps(end - start, settings, is_easy=bool(first_step)),
            args=(u, p),
        )
        # It raises nothing, and what it did not reach is uninitialised memory.
        status = torchode.Status(int(solution.status.max()))
        if status == torchode.Status.REACHED_MAX_STEPS:
            raise SolverError.step_limit(settings.max_steps)
        if status != torchode.Status.SUCCESS:
            raise SolverError(f"torchode gave up ({status.name}); the solution may blow up")
        steps = int(solution.stats["n_steps"].max())
        if y0.ndim > 1:
            return torch.cat([batch[None], solution.ys.transpose(0, 1)]), steps
        return torch.cat([batch, solution.ys[0]]), steps


@dataclass
class InFixedSteps(Torchode):
    """Cuts each member's solve into the fewest equal steps that its tolerances allow."""

    longest_steps: dict[tuple[float, float], float]  # by rtol and atol

    def controller(self, term: Any, settings: Settings) -> Any:
        import torchode

        return torchode.FixedStepController()

    def first_steps(self, spans: Tensor, settings: Settings, *, is_easy: bool) -> Tensor:
        counts = (spans / self.longest_steps[settings.rtol, settings.atol]).ceil().clamp(min=1)
        return spans / counts * (1 + 1e-6)  # so that rounding leaves no sliver for a further step


def solver_of(solve: Torchode, model: Model, experiment: Experiment, settings: Settings) -> Solver:
    if solve.compiled:
        import torch._dynamo

        # Each build adds variants of one function, and past this limit torch stops compiling.
        torch._dynamo.config.cache_size_limit = 128
    return torch_solver(solve, model, experiment, settings, smooth=True, own_steps=True)


def build(model: Model, experiment: Experiment, settings: Settings, *, compiled: bool) -> Solver:
    return solver_of(Torchode(compiled), model, experiment, settings)


def build_fixed(
    model: Model, experiment: Experiment, settings: Settings, *, compiled: bool = True
) -> Solver:
    solve = InFixedSteps(compiled, {})

    def choose_step(rtol: float, atol: float) -> None:
        if (rtol, atol) not in solve.longest_steps:
            wanted = replace(settings, rtol=rtol, atol=atol)
            solve.longest_steps[rtol, atol] = longest_step(
                model, experiment, wanted, tableau="Tsit5", order=5, interpolates=True
            )

    def with_steps(solver: Any) -> Solver:
        """Lets another tolerance have its own step, and still share what is compiled."""

        def with_tolerance(rtol: float, atol: float) -> Solver:
            choose_step(rtol, atol)
            return with_steps(solver.with_tolerance(rtol, atol))

        def with_experiment(other: Experiment) -> Solver:
            return with_steps(solver.with_experiment(other))

        # A step holds only for this experiment, or for the members of this stack.
        with_members = with_experiment if isinstance(experiment, Stack) else None
        changed: Solver = replace(
            solver, with_tolerance=with_tolerance, with_experiment=with_members
        )
        return changed

    choose_step(settings.rtol, settings.atol)
    return with_steps(solver_of(solve, model, experiment, settings))


_variant = partial(
    Backend,
    framework="torch",
    requires=("torchode",),
    events=True,
    fitted_switches=True,
    stacks=True,
    caveat="its steps control the state's error, not the sensitivity's",
)

BACKENDS = [
    _variant(
        name="torchode-tsit5",
        description="torchode: Tsitouras 5(4), backpropagation through the steps",
        build=partial(build, compiled=False),
        on_functions=FunctionSolver(
            make=partial(Torchode, compiled=False), spelling=_SPELLING, own_steps=True
        ),
    ),
    _variant(
        name="torchode-tsit5-compiled",
        description="torchode, with each step under torch.compile, which needs a C++ compiler",
        requires=("torchode", "torch._dynamo"),
        build=partial(build, compiled=True),
        on_functions=FunctionSolver(
            make=partial(Torchode, compiled=True),
            spelling=f"{_SPELLING}, with torch.compile on the method's step",
            own_steps=True,
        ),
    ),
    _variant(
        name="torchode-tsit5-fixed",
        description="torchode: Tsitouras 5 in fixed steps, each under torch.compile",
        requires=("torchode", "torch._dynamo"),
        build=build_fixed,
        caveat="its fixed step is chosen at the guess, and nothing controls the error elsewhere",
    ),
]
