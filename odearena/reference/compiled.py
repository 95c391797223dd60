"""Hands the first solve's work to the compiled routines, where the model allows that."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array, finite_or_zero
from odearena.model.machine_code import MachineCode, Routines, is_available
from odearena.model.printing.llvm_routines import LANES
from odearena.reference import routines
from odearena.reference.equations import StepEquations
from odearena.reference.factors import Plan, plan_for
from odearena.reference.linearised import Linearised, Point
from odearena.reference.matrices import DENSE_UP_TO
from odearena.reference.newton import Window, signs_of_rounding
from odearena.reference.radau import (
    EIGENVALUES,
    FROM_EIGENBASIS,
    NODES,
    SLOPES,
    STAGES,
    TAIL,
    TO_EIGENBASIS,
)

_MOST_SEEDS = 16


@cache
def _routines() -> Routines:
    return Routines(routines)


@lru_cache(maxsize=4)
def plan_of(rate: Linearised) -> Plan | None:
    """Returns the plan of the model's factors, or None if the routines cannot be used for it."""
    if not is_available() or not rate.has_whole_jacobian:
        return None
    # The routines need the Jacobian at every stage, which for a wide network is many products.
    if rate.size > DENSE_UP_TO and len(rate.jacobian_kernel.seeds) > _MOST_SEEDS:
        return None
    rows, columns, _ = rate.by_state
    return plan_for(rows, columns, rate.size)


def _rows(*shape: int) -> Array:
    """Returns zeros whose rows each fill one line of the processor's cache."""
    size = LANES * int(np.prod(shape))
    memory = np.zeros(size + LANES)
    first = -memory.ctypes.data // 8 % LANES
    return memory[first : first + size].reshape(-1, LANES)


def _system(rate: Linearised, plan: Plan, *, transposed: bool = False) -> routines.System:
    rows, columns, _ = rate.by_state
    n = rate.size
    into_basis = FROM_EIGENBASIS.T if transposed else TO_EIGENBASIS
    out_of_basis = TO_EIGENBASIS.T if transposed else FROM_EIGENBASIS
    eigenvalues = np.resize(EIGENVALUES, LANES)
    substitutions = plan.transposed_substitutions if transposed else plan.substitutions
    return routines.System(
        states=n,
        entry_count=len(rows),
        rows=np.array(columns if transposed else rows),
        columns=np.array(rows if transposed else columns),
        places=plan.places,
        filled_count=plan.filled_count,
        elimination_count=len(plan.eliminations),
        eliminations=plan.eliminations.ravel(),
        substitution_count=len(substitutions),
        substitutions=substitutions.ravel(),
        eigenvalues=np.array([eigenvalues.real, eigenvalues.imag]),
        slopes=(SLOPES.T if transposed else SLOPES).ravel(),
        into_basis=np.hstack([into_basis.real, into_basis.imag]).ravel(),
        # The real part of a product is that of the real parts, less that of the imaginary ones.
        out_of_basis=out_of_basis.conj().ravel().view(float),
        factors=_rows(2 * plan.filled_count),
        zeros=_rows(STAGES * n),
        parts=_rows(STAGES * n),
        change=_rows(STAGES * n),
        stages=_rows(STAGES * n),
        summary=_rows(3),
    )


class Taken(NamedTuple):
    """Steps that are within the tolerance."""

    window: Window
    next_h: float
    is_stuck: bool  # the next step needs more care than the routines have


class Stepper:
    """Takes the steps of one solve in machine code, and chooses their lengths."""

    def __init__(self, stepping: routines.Stepping) -> None:
        self._stepping = stepping
        self._packed = Routines.packed(stepping)

    @classmethod
    def of(
        cls,
        equations: StepEquations,
        p: Array,
        direction: Array,
        tol: float,
        thresholds: Array,
        limits: tuple[float, float],
    ) -> "Stepper | None":
        """Returns None unless the model is compiled. `limits` are the least step and the most."""
        rate = equations.rate
        if not isinstance(rate.with_tangent, MachineCode) or not (plan := plan_of(rate)):
            return None
        kernel, seeds, picks = rate.jacobian_kernel
        if not isinstance(rate.rounding, MachineCode) or not isinstance(kernel, MachineCode):
            return None
        unknowns = 2 * rate.size
        least_step, longest = limits
        stepping = routines.Stepping(
            system=_system(rate, plan),
            rate=rate.with_tangent.kernel,
            rounding=rate.rounding.kernel,
            jacobian=kernel.kernel,
            seed_count=len(seeds),
            seeds=seeds.ravel(),
            picks=picks,
            p=np.array(p, float),
            direction=np.array(direction, float),
            tol=float(tol),
            thresholds=thresholds,
            longest=longest,
            least_step=least_step,
            nodes=NODES,
            tail=TAIL.ravel(),
            signs=signs_of_rounding(rate.size).ravel(),
            inputs=equations.input_count,
            origin=equations.origin,
            u_size=equations.modes.start + equations.surfaces.size,
            times=np.empty(STAGES),
            points=np.empty(STAGES * unknowns),
            rates=np.empty(STAGES * unknowns),
            bounds=np.empty(unknowns),
            results=np.empty(len(seeds) * kernel.size),
            entries=np.empty(len(picks)),
        )
        return cls(stepping)

    def take(self, marks: Array, u_at_marks: Array, z: Array, h: float, most: int) -> Taken:
        """Steps from z at the first mark, and ends a step at each of the others."""
        unknowns = len(z)
        assert u_at_marks.shape == (len(marks) - 1, self._stepping.u_size)
        window = Window(
            starts=np.empty(most),
            ends=np.empty(most),
            u=np.empty((most, self._stepping.u_size)),
            z=np.empty((most + 1, unknowns)),
            stages=np.empty((most, STAGES, unknowns)),
            noise=np.empty((most, unknowns)),
            damping=np.zeros((most, unknowns // 2)),
        )
        window.z[0] = z
        steps = routines.Steps(most, *(array.ravel() for array in vars(window).values()))
        control = np.array([h, 0.0])
        arguments = (self._packed, steps, len(marks), marks, u_at_marks.ravel(), control)
        count = _routines().call("take_steps", *arguments)
        return Taken(window[:count], float(control[0]), bool(control[1]))


class NotConvergedError(Exception):
    """The iteration does not solve a step's linear equations, and a direct method must."""


class CompiledSystem:
    """The linear equations of several steps, solved by iterating with each one's Newton matrix.

    Its methods take and return what those of the other systems do. `sizes` has those of the states
    on each step, and `tol` is the change at which an iteration ends.
    """

    def __init__(
        self, rate: Linearised, plan: Plan, at: Point, h: Array, sizes: Array, tol: float
    ) -> None:
        self._rate = rate
        self._plan = plan
        self._jacobians = np.ascontiguousarray(finite_or_zero(rate.by_state.entries(*at)))
        self._h = h
        self._sizes = sizes
        self._tol = tol

    def forward(self, start: Array, forcing: Array) -> tuple[Array, Array]:
        edges = np.zeros((len(self._h) + 1, *start.shape))
        edges[0] = start
        return self._solve(edges, forcing, transposed=False)

    def backward(self, end: Array, on_stages: Array, on_starts: Array) -> tuple[Array, Array]:
        # The adjoint at a start is end + on_starts + Σ Jᵀμ. By the stage equations that is this,
        # plus a sum of μ / h, in which no stiff J magnifies the rounding.
        edges = np.concatenate([on_starts - on_stages.sum(axis=1), end[None]])
        adjoints, multipliers = self._solve(edges, on_stages, transposed=True)
        return adjoints[0], multipliers

    def _solve(self, edges: Array, sides: Array, *, transposed: bool) -> tuple[Array, Array]:
        steps, _, columns, n = sides.shape
        blocks = -(-columns // LANES)
        stages = _rows(steps, n, STAGES, blocks)
        at_stages = stages.reshape(steps, n, STAGES, -1).transpose(0, 2, 3, 1)[:, :, :columns]
        at_stages[:] = sides
        padded = np.zeros((steps + 1, blocks * LANES, n))
        padded[:, :columns] = edges
        edges_in_lanes = np.ascontiguousarray(padded.reshape(-1, LANES, n).mT)
        stretch = routines.Stretch(
            system=_system(self._rate, self._plan, transposed=transposed),
            step_count=steps,
            block_count=blocks,
            h=self._h,
            jacobians=self._jacobians.ravel(),
            units=(self._sizes if transposed else 1 / self._sizes).ravel(),
            tol=self._tol,
            stages=stages,
            edges=edges_in_lanes.reshape(-1, LANES),
        )
        if transposed:
            has_converged = _routines().call("go_backward", stretch, SLOPES.sum(axis=1))
        else:
            has_converged = _routines().call("go_forward", stretch)
        if not has_converged:
            raise NotConvergedError
        return edges_in_lanes.mT.reshape(padded.shape)[:, :columns], at_stages
