"""odearena compares differentiable ODE solvers on recovering parameters from measurements.

`load`, `capture`, `fit`, `run` and `export` are for programs and notebooks. The other names are
what those return and raise, and what problem, backend and bench files use. Every submodule is
internal.
"""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from odearena.api import capture as capture
    from odearena.api import export as export
    from odearena.api import fit as fit
    from odearena.api import load as load
    from odearena.api import run as run
    from odearena.base.errors import ExportError as ExportError
    from odearena.base.errors import InputError as InputError
    from odearena.base.errors import SolverError as SolverError
    from odearena.base.errors import UnsupportedError as UnsupportedError
    from odearena.calls.script import Script as Script
    from odearena.inference.export import ExportedFiles as ExportedFiles
    from odearena.inference.result import FitResult as FitResult
    from odearena.model import xp as xp
    from odearena.model.arrays import Array as Array
    from odearena.model.arrays import remember_last as remember_last
    from odearena.model.casadi_model import casadi_functions as casadi_functions
    from odearena.model.experiment import Experiment as Experiment
    from odearena.model.model import Model as Model
    from odearena.model.numba_model import numba_kernels as numba_kernels
    from odearena.model.printing.diffsl import diffsl_model as diffsl_model
    from odearena.model.problem import Problem as Problem
    from odearena.model.source import function_of as function_of
    from odearena.model.sympy_model import sympy_equations as sympy_equations
    from odearena.model.timed_switches import timed_switches as timed_switches
    from odearena.pinn.estimator import Estimator as Estimator
    from odearena.pinn.estimator import Trainer as Trainer
    from odearena.pinn.estimator import Training as Training
    from odearena.pinn.network import Network as Network
    from odearena.programs.contract import Backend as Backend
    from odearena.programs.contract import FunctionSolver as FunctionSolver
    from odearena.programs.contract import Settings as Settings
    from odearena.programs.contract import Solver as Solver
    from odearena.programs.contract import Work as Work
    from odearena.programs.fixed_steps import longest_step as longest_step
    from odearena.programs.in_casadi.solver import casadi_solver as casadi_solver
    from odearena.programs.in_jax.devices import jax_device as jax_device
    from odearena.programs.in_jax.devices import jax_label as jax_label
    from odearena.programs.in_jax.solver import jax_solver as jax_solver
    from odearena.programs.in_numba.solver import numba_solver as numba_solver
    from odearena.programs.in_numpy.adjoint_solver import adjoint_solver as adjoint_solver
    from odearena.programs.in_numpy.difference_solver import difference_solver as difference_solver
    from odearena.programs.in_numpy.sensitivity_solver import (
        sensitivity_solver as sensitivity_solver,
    )
    from odearena.programs.in_torch.devices import torch_label as torch_label
    from odearena.programs.in_torch.devices import torch_placer as torch_placer
    from odearena.programs.in_torch.solver import torch_solver as torch_solver
    from odearena.programs.lazy import Lazy as Lazy
    from odearena.programs.stack import Stack as Stack
    from odearena.timing.trial import Trial as Trial


@cache
def _modules() -> dict[str, str]:
    """The module of each name above.

    They are imported when they are first used, so that the command can first say which package is
    missing, and a worker loads no more than it needs.
    """
    import ast
    from pathlib import Path

    return {
        alias.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("odearena")
        for alias in node.names
    }


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name == "xp":
        return importlib.import_module("odearena.model.xp")
    if name not in _modules():
        raise AttributeError(f"module 'odearena' has no attribute {name!r}")
    return getattr(importlib.import_module(_modules()[name]), name)


def __dir__() -> list[str]:
    return sorted(_modules())
