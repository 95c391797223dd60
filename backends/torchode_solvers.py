"""torchode: Tsitouras 5(4), with a step size for each member, and backpropagation."""

from dataclasses import replace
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


def build(model: Model, experiment: Experiment, settings: Settings) -> Solver:
    import torch
    import torchode

    place = torch_placer(settings)
    segments = [
        (place(times), place(level), place(slope) if slope.any() else None)
        for times, level, slope in experiment.segments
    ]
    spans = [float(times[-1] - times[0]) for times, _, _ in experiment.segments]
    ramps = bool(experiment.slopes.any())
    steps = 0

    def trajectories(*leading: str) -> Any:
        split, rate = model.split_rate("torch", (*leading, "u") if ramps else leading)

        def field(t: Any, y: Any, args: Any) -> Any:
            parts, start, level, slope = args
            u = level if slope is None else level + slope * (t - start)[:, None]
            return rate(t, y, u, parts)

        term = torchode.ODETerm(field, with_stats=False, with_args=True)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term=term),
            torchode.IntegralController(atol=settings.atol, rtol=settings.rtol, term=term),
            max_steps=settings.max_steps + 1,  # reaching it counts as a failure
            backprop_through_step_size_control=False,
        ).to(segments[0][0].device)

        def trajectory(y0: Any, p: Any) -> Any:
            nonlocal steps
            parts, states, counts = split(p), [y0[:, None]], []
            easy_span = 0.0
            for (ts, level, slope), span in zip(segments, spans, strict=True):  # it knows no switch
                times = ts.expand(len(y0), -1)
                inside = times[:, 1:] if len(ts) > 2 else None  # none spares it the bookkeeping
                problem = torchode.InitialValueProblem(states[-1][:, -1], times[:, 0], times[:, -1], inside)
                dt0 = times[:, -1] - times[:, 0] if span < easy_span else None
                solution = solver.solve(problem, dt0=dt0, args=(parts, ts[0], level, slope))
                # It raises nothing, and what it did not reach is uninitialised memory.
                status = torchode.Status(int(solution.status.max()))
                if status == torchode.Status.REACHED_MAX_STEPS:
                    raise SolverError.step_limit(settings.max_steps)
                if status != torchode.Status.SUCCESS:
                    raise SolverError(f"torchode gave up ({status.name}); the solution may blow up")
                states.append(solution.ys)
                counts.append(solution.stats["n_steps"])
                # After a segment of two steps at most, one as long is tried in one.
                easy_span = 1.01 * span * (int(counts[-1].max()) <= 2)
            steps = int(sum(counts[1:], counts[0]).max())
            return torch.cat(states, dim=1).transpose(0, 1)

        return trajectory

    alone, together = trajectories("t", "y"), trajectories("t", "y", "p")
    solver = torch_solver(
        lambda y0, p: alone(y0[None], p)[:, 0], model, experiment, settings, batch_trajectory=together
    )
    return replace(solver, work=lambda: Work(steps))


BACKENDS = [
    Backend(
        name="torchode-tsit5",
        description="torchode: Tsitouras 5(4), backpropagation through the steps",
        framework="torch",
        requires=("torchode",),
        build=build,
        caveat="its steps control the state's error, not the sensitivity's",
    )
]
