"""odearena compares differentiable ODE solvers on recovering parameters from measurements.

These names are what problem, backend and bench files use. Every submodule is internal.
"""

from odearena.backend import Backend, Settings, Solver, Work
from odearena.errors import SolverError, UnsupportedError
from odearena.frameworks.casadi_model import casadi_functions
from odearena.frameworks.jax_solver import jax_device, jax_label, jax_solver
from odearena.frameworks.numba_model import numba_kernels
from odearena.frameworks.torch_solver import torch_label, torch_placer, torch_solver
from odearena.frameworks.transfer import remember_last
from odearena.measure.trial import Trial
from odearena.model import xp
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
    "Work",
    "casadi_functions",
    "jax_device",
    "jax_label",
    "jax_solver",
    "numba_kernels",
    "remember_last",
    "torch_label",
    "torch_placer",
    "torch_solver",
    "xp",
]
