"""What the tests of placement do in the process that has the strict device.

Each function takes and gives what can be pickled, and the tests judge the results.
"""

from dataclasses import replace

import numpy as np
import torch
from strict_device import NAME

from odearena import Settings, torch_placer, torch_solver
from odearena.catalog.backends import builtin_backends
from odearena.pinn.network import Network
from odearena.pinn.training import untrained
from odearena.programs.minibatches import MinibatchTrainer
from odearena.programs.objective import Objective

SETTINGS = Settings(rtol=1e-7, atol=1e-7, max_steps=1000, device=NAME)


def _load(name):
    return builtin_backends()[name].load()


def evaluate(expression):
    """`card` and `host` are the vector (1, 2, 3) on each device."""
    host = torch.tensor([1.0, 2.0, 3.0])
    names = {"torch": torch, "np": np, "host": host, "card": host.to(NAME)}
    result = eval(expression, names)
    return result.device.type, result.tolist()


def solve(name, problem, p):
    """The outputs, the loss, its gradient, and how the experiments were batched."""
    objective = Objective(_load(name), problem, SETTINGS)
    outputs = objective.outputs(p)
    loss, gradient = objective.loss_and_gradient(p)
    objective.check_placement()
    return outputs, loss, gradient, objective.batching


def solve_with_times_left_on_the_host(problem, device):
    """The gradient from a backend for y = 2 exp(−kt) that has a planted misplacement."""

    def build(model, experiment, settings):
        times = torch_placer(replace(settings, device="cpu"))(experiment.times)

        def trajectory(y0, p):
            return y0 * torch.exp(-p[0] * times)[:, None]

        return torch_solver(trajectory, model, experiment, settings)

    backend = replace(_load("torchdiffeq-backprop"), build=build)
    objective = Objective(backend, problem, replace(SETTINGS, device=device))
    return objective.loss_and_gradient(problem.guess)[1]


def train_one_step(name, problem, lr):
    """On all experiments. Gives the loss, the new parameters, Adam's mean, and the batching."""
    members = np.arange(len(problem.experiments))
    trainer = MinibatchTrainer(_load(name), problem, SETTINGS, lr, members)
    loss = trainer.step(members)
    trainer.check_placement()
    return loss, *trainer.state(), trainer.batching


def train_network(problem, config, members, lr):
    """The first member's loss and gradient, all members after one step, and where that was."""
    network = Network(problem, config)
    trainer = _load("pinn-torch").build(network, SETTINGS)
    reading_weights = problem.experiments[0].weights
    loss, gradient = trainer.loss_and_gradient(network.initial_weights(), reading_weights)
    data = np.stack([reading_weights] * members)
    training = trainer.fit(untrained(network, members), data, np.array([lr]))
    return loss, gradient, training, trainer.ran_on()
