"""Trains a neural ODE on spirals with torchdiffeq. It knows nothing of odearena."""

import torch
from torch import nn
from torchdiffeq import odeint_adjoint


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, t, y):
        return self.net(y)


times = torch.linspace(0, 3, 20)
angles = 2 * times[:, None] + 6 * torch.rand(16)
spirals = torch.exp(-0.2 * times)[:, None, None] * torch.stack([angles.cos(), angles.sin()], -1)

field = Field()
optimiser = torch.optim.Adam(field.parameters(), lr=0.01)
for step in range(300):
    path = odeint_adjoint(field, spirals[0], times, rtol=1e-4, atol=1e-6)
    loss = (path - spirals).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(step, loss.item())
