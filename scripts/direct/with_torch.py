"""torchdiffeq and torchode."""

from collections.abc import Callable
from functools import partial
from typing import Any

from direct.cases import Builder, Calls, Case, layers, network


def _differentiated(case: Case, solve: Callable[[Any], Any]) -> Calls:
    import torch

    data = torch.tensor(case.data)

    def outputs(p: Any) -> Any:
        with torch.no_grad():
            return case.observed(solve(torch.tensor(p))).numpy()

    def loss_and_gradient(p: Any) -> Any:
        leaf = torch.tensor(p, requires_grad=True)
        loss = ((case.observed(solve(leaf)) - data) ** 2).mean()
        return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()

    return outputs, loss_and_gradient


def torchdiffeq_solve(
    case: Case, tol: float, *, adjoint: dict[str, str] | None, method: str = "dopri5"
) -> Calls:
    import torch
    from torchdiffeq import odeint, odeint_adjoint

    y0, ts = torch.tensor(case.y0), torch.tensor(case.ts)
    count = case.steps_per_interval
    interval = (case.ts[1] - case.ts[0]) * (1 + 1e-9)

    def solve(p: Any) -> Any:
        parts = layers(p) if case.rate is None else p.unbind() if adjoint is None else (p,)

        def through(y: Any, times: Any, u: Any, first_step: float | None = None) -> Any:
            def field(t: Any, y: Any) -> Any:
                if case.rate is None:
                    return network(torch, y, parts)
                numbers = parts if adjoint is None else p.unbind()
                return torch.stack(case.rate(torch, y.unbind(), numbers, u))

            if method == "rk4":
                grid = torch.linspace(
                    times[0], times[-1], count * (len(times) - 1) + 1, dtype=y.dtype
                )
                return odeint(field, y, grid, method="rk4")[::count]
            options = {"first_step": first_step} | ({"step_t": times} if method == "dopri8" else {})
            shared = {"rtol": tol, "atol": tol, "method": method, "options": options}
            if adjoint is None:
                return odeint(field, y, times, **shared)
            backward = {"adjoint_params": parts, "adjoint_options": options | adjoint}
            return odeint_adjoint(field, y, times, **shared, **backward)

        if case.inputs is None:
            return through(y0, ts, None)
        ys = [y0]
        for k, u in enumerate(case.inputs.tolist()):
            ys.append(through(ys[-1], ts[k : k + 2], u, interval)[1])
        return torch.stack(ys)

    return _differentiated(case, solve)


def torchode_solve(case: Case, tol: float, *, compiled: bool, is_fixed: bool = False) -> Calls:
    import torch
    import torchode

    y0, ts = torch.tensor(case.y0)[None], torch.tensor(case.ts)[None]

    def field(t: Any, y: Any, args: Any) -> Any:
        if case.rate is None:
            (w1, b1, w2, b2), _ = args
            return torch.tanh(y @ w1.T + b1) @ w2.T + b2
        return torch.stack(
            [x.expand(1) if x.ndim == 0 else x for x in case.rate(torch, y.unbind(-1), *args)], -1
        )

    term = torchode.ODETerm(field, with_stats=False, with_args=True)
    method = torchode.Tsit5(term=term)
    if compiled:
        method.step = torch.compile(method.step)
    controller = torchode.IntegralController(atol=tol, rtol=tol, term=term)
    if is_fixed:
        controller = torchode.FixedStepController()
    solver = torchode.AutoDiffAdjoint(
        method, controller, max_steps=10_000, backprop_through_step_size_control=False
    )

    def through(problem: Any, dt0: Any, args: Any) -> Any:
        if is_fixed:
            span = problem.t_end - problem.t_start
            dt0 = span / (span / case.step).ceil() * (1 + 1e-6)
        solution = solver.solve(problem, dt0=dt0, args=args)
        assert not solution.status.any()
        return solution.ys[0]

    def solve(p: Any) -> Any:
        parts = p.unbind() if case.rate else layers(p)
        if case.inputs is None:
            return through(torchode.InitialValueProblem(y0, t_eval=ts), None, (parts, None))
        ys = [y0]
        for k, u in enumerate(case.inputs.tolist()):
            problem = torchode.InitialValueProblem(ys[-1], ts[:, k], ts[:, k + 1])
            ys.append(through(problem, ts[:, k + 1] - ts[:, k], (parts, u)))
        return torch.cat(ys)

    return _differentiated(case, solve)


BUILDERS: dict[str, Builder] = {
    "torchdiffeq-adjoint": partial(torchdiffeq_solve, adjoint={}),
    "torchdiffeq-seminorm": partial(torchdiffeq_solve, adjoint={"norm": "seminorm"}),
    "torchdiffeq-backprop": partial(torchdiffeq_solve, adjoint=None),
    "torchdiffeq-dopri8": partial(torchdiffeq_solve, adjoint=None, method="dopri8"),
    "torchdiffeq-rk4": partial(torchdiffeq_solve, adjoint=None, method="rk4"),
    "torchode-tsit5": partial(torchode_solve, compiled=False),
    "torchode-tsit5-compiled": partial(torchode_solve, compiled=True),
    "torchode-tsit5-fixed": partial(torchode_solve, compiled=True, is_fixed=True),
}
