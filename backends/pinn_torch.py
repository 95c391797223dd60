"""A physics-informed network in PyTorch: fused Adam, members under vmap."""

from typing import Any

import numpy as np

from odearena import (
    Array,
    Estimator,
    Network,
    Settings,
    Trainer,
    Training,
    torch_label,
    torch_placer,
)


def build(network: Network, settings: Settings) -> Trainer:
    import torch

    place = torch_placer(settings)
    loss = network.loss("torch", place)
    lower = place(network.lower)
    upper = place(network.upper)
    latest: Any = None

    def to_host(tensor: Any) -> Array:
        nonlocal latest
        latest = tensor
        return np.asarray(tensor.detach().cpu())  # waits for the device

    def loss_and_gradient(weights: Array, reading_weights: Array) -> tuple[float, Array]:
        leaf = place(weights).requires_grad_()
        value = loss(leaf, place(reading_weights))
        gradient = to_host(torch.autograd.grad(value, leaf)[0])
        return value.item(), gradient

    def fit(training: Training, reading_weights: Array, rates: Array) -> Training:
        w, mean, square, data = map(place, (*training[:3], reading_weights))
        adam = torch.optim.Adam([w.requires_grad_()], fused=True)
        step = torch.tensor(training.epoch, dtype=torch.float32, device=w.device)
        adam.state[w] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        for rate in rates.tolist():
            adam.zero_grad()
            # The members share nothing, so the gradient of the sum is each one's own.
            (loss(w[0], data[0]) if len(w) == 1 else torch.vmap(loss)(w, data).sum()).backward()
            adam.param_groups[0]["lr"] = rate
            adam.step()
            w.detach().clamp_(lower, upper)
        return Training(to_host(w), to_host(mean), to_host(square), training.epoch + len(rates))

    return Trainer(loss_and_gradient=loss_and_gradient, fit=fit, ran_on=lambda: torch_label(latest))


BACKENDS = [
    Estimator(
        name="pinn-torch",
        description="a physics-informed network in PyTorch, trained by its Adam",
        framework="torch",
        requires=("torch._dynamo",),  # which torch.optim imports on first use
        build=build,
    )
]
