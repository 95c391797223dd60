"""torchode: Tsitouras 5(4), with a step size for each member, and backpropagation."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    Work,
    torch_placer,
    torch_solver,
)

_MANY = 10  # segments; the first of so many is short, and is tried in one step


def build(model: Model, experiment: Experiment, settings: Settings, *, compiled: bool) -> Solver:
    import torch
    import torchode

    place = torch_placer(settings)
    jump = model.events and model.events.functions("torch", batched=True).rate

    def stepper(*leading: str) -> tuple[Any, Any]:
        split, rate = model.split_rate(
            "torch", (*leading, "u") if experiment.slopes.any() else leading
        )

        def field(t: Any, y: Any, args: Any) -> Any:
            parts, start, level, slope = args
            return rate(
                t, y, level if slope is None else level + slope * (t - start)[:, None], parts
            )

        method = torchode.Tsit5(term=torchode.ODETerm(field, with_stats=False, with_args=True))
        if compiled:  # torch.compile(solver) would leave its `solve` as it is
            # Each build adds variants of one function, and past its limit torch stops compiling.
            torch._dynamo.config.cache_size_limit = 128
            method.step = torch.compile(method.step)
        return split, method

    def trajectory(solver: Any, split: Any, segments: Any, work: list[int], y0: Any, p: Any) -> Any:
        parts = (p.unbind(-1),) if model.is_scalar else split(p)
        states, work[0], easy_span = [y0[:, None]], 0, math.inf if len(segments) > _MANY else 0.0
        for ts, level, held, slope, span in segments:  # it cannot be told of a switch
            times = ts.expand(len(y0), -1)
            start, end, inside = times[:, 0], times[:, -1], times[:, 1:] if len(ts) > 2 else None
            y = jump(ts[0], states[-1][:, -1], level, p) if jump else states[-1][:, -1]
            solution = solver.solve(
                torchode.InitialValueProblem(y, start, end, inside),
                dt0=end - start if span < easy_span else None,
                args=(parts, None if slope is None else ts[0], held, slope),
            )
            # It raises nothing, and what it did not reach is uninitialised memory.
            status = torchode.Status(int(solution.status.max()))
            if status == torchode.Status.REACHED_MAX_STEPS:
                raise SolverError.step_limit(settings.max_steps)
            if status != torchode.Status.SUCCESS:
                raise SolverError(f"torchode gave up ({status.name}); the solution may blow up")
            states.append(solution.ys)
            work[0] += (taken := int(solution.stats["n_steps"].max()))
            # After a segment of two steps at most, one as long is tried in one.
            easy_span = 1.01 * span * (taken <= 2)
        return torch.cat(states, dim=1).transpose(0, 1)

    def placed(ts: Any, level: Any, slope: Any) -> tuple[Any, ...]:
        u, ramp = place(level), place(slope) if slope.any() else None
        held = u.unbind() if model.is_scalar and ramp is None else u
        return place(ts), u, held, ramp, ts[-1] - ts[0]

    steppers = stepper("t", "y"), stepper("t", "y", "p")

    def solver_for(experiment: Experiment, rtol: float, atol: float) -> Solver:
        segments, steps = [placed(*each) for each in experiment.segments], [0]

        def controlled(split: Any, method: Any) -> Any:
            solver = torchode.AutoDiffAdjoint(
                method,
                torchode.IntegralController(atol=atol, rtol=rtol, term=method.term),
                max_steps=settings.max_steps + 1,  # reaching it counts as a failure
                backprop_through_step_size_control=False,
            )
            return partial(trajectory, solver.to(segments[0][0].device), split, segments, steps)

        alone, together = (controlled(*each) for each in steppers)
        made = torch_solver(
            lambda y0, p: alone(y0[None], p)[:, 0],
            model,
            experiment,
            settings,
            batch_trajectory=together,
        )
        return replace(
            made,
            work=lambda: Work(steps[0]),
            with_tolerance=partial(solver_for, experiment),
            with_experiment=partial(solver_for, rtol=rtol, atol=atol),
        )

    return solver_for(experiment, settings.rtol, settings.atol)


_variant = partial(
    Backend,
    framework="torch",
    requires=("torchode",),
    events=True,
    caveat="its steps control the state's error, not the sensitivity's",
)

BACKENDS = [
    _variant(
        name="torchode-tsit5",
        description="torchode: Tsitouras 5(4), backpropagation through the steps",
        build=partial(build, compiled=False),
    ),
    _variant(
        name="torchode-tsit5-compiled",
        description="torchode, with each step under torch.compile, which needs a C++ compiler",
        requires=("torchode", "torch._dynamo"),
        build=partial(build, compiled=True),
    ),
]
