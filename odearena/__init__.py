"""odearena compares differentiable ODE solvers on recovering parameters from measurements.

`load`, `fit` and `run` are for programs and notebooks. The other names are what problem, backend
and bench files use. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from odearena.api import FitResult, fit, load, run
    from odearena.backend import Backend, Settings, Solver, Work
    from odearena.errors import InputError, SolverError, UnsupportedError
    from odearena.frameworks.casadi_model import casadi_functions
    from odearena.frameworks.jax_solver import jax_device, jax_label, jax_solver
    from odearena.frameworks.numba_model import numba_kernels
    from odearena.frameworks.numba_solver import numba_solver
    from odearena.frameworks.sensitivity_solver import sensitivity_solver
    from odearena.frameworks.sympy_model import sympy_equations
    from odearena.frameworks.torch_solver import torch_label, torch_placer, torch_solver
    from odearena.frameworks.transfer import remember_last
    from odearena.measure.trial import Trial
    from odearena.model import xp
    from odearena.model.arrays import Array
    from odearena.model.experiment import Experiment
    from odearena.model.problem import Model, Problem
    from odearena.model.timed_switches import timed_switches
    from odearena.pinn.estimator import Estimator, Trainer, Training
    from odearena.pinn.network import Network

# Imported when they are first used, so that the command can first say which package is missing.
_MODULES = {
    "api": "FitResult fit load run",
    "backend": "Backend Settings Solver Work",
    "errors": "InputError SolverError UnsupportedError",
    "frameworks.casadi_model": "casadi_functions",
    "frameworks.jax_solver": "jax_device jax_label jax_solver",
    "frameworks.numba_model": "numba_kernels",
    "frameworks.numba_solver": "numba_solver",
    "frameworks.sensitivity_solver": "sensitivity_solver",
    "frameworks.sympy_model": "sympy_equations",
    "frameworks.torch_solver": "torch_label torch_placer torch_solver",
    "frameworks.transfer": "remember_last",
    "measure.trial": "Trial",
    "model.arrays": "Array",
    "model.experiment": "Experiment",
    "model.problem": "Model Problem",
    "model.timed_switches": "timed_switches",
    "pinn.estimator": "Estimator Trainer Training",
    "pinn.network": "Network",
}
_LATER = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "Array",
    "Backend",
    "Estimator",
    "Experiment",
    "FitResult",
    "InputError",
    "Model",
    "Network",
    "Problem",
    "Settings",
    "Solver",
    "SolverError",
    "Trainer",
    "Training",
    "Trial",
    "UnsupportedError",
    "Work",
    "casadi_functions",
    "fit",
    "jax_device",
    "jax_label",
    "jax_solver",
    "load",
    "numba_kernels",
    "numba_solver",
    "remember_last",
    "run",
    "sensitivity_solver",
    "sympy_equations",
    "timed_switches",
    "torch_label",
    "torch_placer",
    "torch_solver",
    "xp",
]


def __getattr__(name: str) -> Any:
    if name == "xp":
        return importlib.import_module("odearena.model.xp")
    if name not in _LATER:
        raise AttributeError(f"module 'odearena' has no attribute {name!r}")
    return getattr(importlib.import_module(f"odearena.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return __all__
