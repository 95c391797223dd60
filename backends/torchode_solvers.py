"""torchode: Tsitouras 5(4), with a step size for each member, and backpropagation."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from odearena import (
    Backend,
    Experiment,
    Model,
    Settings,
    Solver,
    SolverError,
    Stack,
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

    def stepper(split: Any, rate: Any) -> tuple[Any, Any]:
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

    def trajectory(
        solver: Any, split: Any, segments: Any, work: list[int], y0: Any, p: Any, members: Any = ...
    ) -> Any:
        parts = (split(p)[0].unbind(-1),) if model.is_scalar else split(p)
        states, work[0], easy_span = [y0[:, None]], 0, np.inf if len(segments) > _MANY else 0.0
        for span, *own in segments:  # it cannot be told of a switch
            if torch.is_tensor(members):
                own = [None if each is None else each[members] for each in own]
            ts, level, slope = own
            times = ts.expand(len(y0), -1)
            start, end = times[:, 0], times[:, -1]
            inside = times[:, 1:] if times.shape[1] > 2 else None
            y = jump(start, states[-1][:, -1], level, p) if jump else states[-1][:, -1]
            held = level.unbind(-1) if model.is_scalar and slope is None else level
            solution = solver.solve(
                torchode.InitialValueProblem(y, start, end, inside),
                dt0=end - start if span < easy_span else None,
                args=(parts, None if slope is None else start, held, slope),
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

    if is_stack := isinstance(experiment, Stack):
        steppers = [stepper(*model.stacked_rate("torch", own_times=True))]
    else:
        leading = ["t", "y", *"u" * bool(experiment.slopes.any())]
        steppers = [stepper(*model.split_rate("torch", leading + more)) for more in ([], ["p"])]

    def solver_for(experiment: Experiment, rtol: float, atol: float) -> Solver:
        steps = [0]
        segments = [
            (span, place(times), place(level), None if slope is None else place(slope))
            for span, times, level, slope in _segments(experiment)
        ]

        def controlled(split: Any, method: Any) -> Any:
            solver = torchode.AutoDiffAdjoint(
                method,
                torchode.IntegralController(atol=atol, rtol=rtol, term=method.term),
                max_steps=settings.max_steps + 1,  # reaching it counts as a failure
                backprop_through_step_size_control=False,
            )
            return partial(trajectory, solver.to(segments[0][1].device), split, segments, steps)

        alone, *together = (controlled(*each) for each in steppers)
        if is_stack:
            made = torch_solver(alone, model, experiment, settings)
            made = replace(made, batching="per-member steps")
        else:
            made = torch_solver(
                lambda y0, p: alone(y0[None], p)[:, 0],
                *(model, experiment, settings),
                batch_trajectory=together[0],
            )
        return replace(
            made,
            work=lambda: Work(steps[0]),
            with_tolerance=partial(solver_for, experiment),
            with_experiment=partial(solver_for, rtol=rtol, atol=atol),
        )

    return solver_for(experiment, settings.rtol, settings.atol)


def _segments(experiment: Experiment) -> list[tuple[Any, ...]]:
    """The longest span, the times, the level and any slope. A stack's members are rows."""
    return [
        (
            float(np.max(times[-1] - times[0])),
            np.broadcast_to(times.T, (*level.shape[:-1], len(times))).copy(),
            level,
            slope if slope.any() else None,
        )
        for times, level, slope in experiment.segments
    ]


def program(*_: Any, compiled: bool) -> dict[str, Any]:
    facts = {"own_times": True, "compiled": compiled, "many": _MANY}
    return {"template": "torchode", "tables": _segments, **facts}


_variant = partial(
    Backend,
    framework="torch",
    requires=("torchode",),
    events=True,
    stacks=True,
    caveat="its steps control the state's error, not the sensitivity's",
)

BACKENDS = [
    _variant(
        name="torchode-tsit5",
        description="torchode: Tsitouras 5(4), backpropagation through the steps",
        build=partial(build, compiled=False),
        program=partial(program, compiled=False),
    ),
    _variant(
        name="torchode-tsit5-compiled",
        description="torchode, with each step under torch.compile, which needs a C++ compiler",
        requires=("torchode", "torch._dynamo"),
        build=partial(build, compiled=True),
        program=partial(program, compiled=True),
    ),
]
