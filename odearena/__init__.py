"""odearena compares differentiable ODE solvers on recovering parameters from measurements.

These names are what backend and bench files use. Every submodule is internal.
"""

from odearena.backend import Backend, Settings, Solver
from odearena.errors import SolverError, UnsupportedError
from odearena.frameworks.jax_solver import jax_device, jax_label, jax_solver
from odearena.frameworks.torch_solver import torch_label, torch_placer, torch_solver
from odearena.measure.trial import Trial
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment
from odearena.model.problem import Model
from odearena.network.estimator import Estimator, Trainer, Training
from odearena.network.network import Network

__all__ = [
    "Array",
    "Backend",
    "Estimator",
    "Experiment",
    "Model",
    "Network",
    "Settings",
    "Solver",
    "SolverError",
    "Trainer",
    "Training",
    "Trial",
    "UnsupportedError",
    "jax_device",
    "jax_label",
    "jax_solver",
    "torch_label",
    "torch_placer",
    "torch_solver",
]
