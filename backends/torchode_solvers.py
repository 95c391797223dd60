"""torchode: Tsitouras 5(4), with a step size for each member, and backpropagation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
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
            torchode.IntegralController(atol=settings.atol, rtol=settings.rtol, term=method.term),
            max_steps=settings.max_steps + 1,  # reaching it counts as a failure
            backprop_through_step_size_control=False,
        ).to(device)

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
            dt0=end - start if first_step else None,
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


def build(model: Model, experiment: Experiment, settings: Settings, *, compiled: bool) -> Solver:
    if compiled:
        import torch._dynamo

        # Each build adds variants of one function, and past this limit torch stops compiling.
        torch._dynamo.config.cache_size_limit = 128
    solve = Torchode(compiled)
    return torch_solver(solve, model, experiment, settings, smooth=True, own_steps=True)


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
]
