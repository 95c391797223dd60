"""The second solve: one of SciPy's integrators, on the model with a complex step in p.

It shares no method and no rule of differentiation with the first. From that it takes only where
the switches and the brief features are, and each unknown's scale. The real and imaginary parts
are separate unknowns, so that both are under error control.

The refinement level is 0 at first, and rises each time that the two solves have disagreed.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.integrate import BDF, ODEintWarning, odeint, solve_ivp
from scipy.sparse.linalg import splu

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Indices, finite_or_zero
from odearena.model.experiment import Experiment
from odearena.model.machine_code import MachineCode
from odearena.reference.complex_step import STEP, ComplexArray, RealRate, complex_model_of
from odearena.reference.equations import StepEquations
from odearena.reference.switches import rates_around
from odearena.reference.time_limit import Tick, report
from odearena.reference.trajectory import EventJump, SwitchJump, Trajectory, Trunk, epoch_of

_TICK_EVERY = 256  # evaluations
# A method usually takes some hundred evaluations for each step of the first solve. It has stalled
# once it is this far behind a far more lenient pace. The last has no other to give way to.
_EVALUATIONS_PER_STEP = 3000
_PATIENCE = 20_000
_PATIENCE_WITH_LAST = 120_000
_QUIET = 1e-3  # of the allowance for rounding
_SLACK = 30.0
_FEW_STATES = 6  # with which LSODA's steps and its own differences for a Jacobian cost little
_FEW_COMPILED_STATES = 16  # with which those differences do, if the rate is machine code
_LSODA_UP_TO = 150  # states; its matrix is dense
_MANY_STEPS = 1000  # of the first solve, beyond which DOP853's loop in Python takes seconds


class _StallError(NoReferenceError):
    """The method has given up, or its steps have become so short that it would never end."""


class _Piece(NamedTuple):
    """A stretch between two restarts."""

    start: float
    first_step: float  # of the first solve
    t: Array  # from the start
    z: Array  # at the start


class _Try(NamedTuple):
    """One way to solve a piece."""

    method: str
    rtol: float
    atol: Array
    differences: bool  # LSODA makes its own Jacobian from them

    def scaled(self, factor: float) -> "_Try":
        return self._replace(rtol=factor * self.rtol, atol=factor * self.atol)


def methods_for(trajectories: Sequence[Trajectory], refinement: int) -> tuple[str, ...]:
    """Chooses SciPy's method from what the first solve saw, and those that take over if it stalls.

    DOP853 is the most accurate, so a refined solve uses it even where it is slow. From a state at
    rest, LSODA may never notice that the model is stiff.
    """
    steps = [trajectory.step_count for trajectory in trajectories]
    explicit_steps = sum(trajectory.explicit_steps for trajectory in trajectories)
    is_stiff = explicit_steps > (30 if refinement else 3) * sum(steps)
    states = trajectories[0].y.shape[1]
    if states > _LSODA_UP_TO:
        return ("BDF",) if is_stiff else ("DOP853", "BDF")
    is_too_long = max(steps) > _MANY_STEPS and not refinement
    return ("LSODA", "BDF") if is_stiff or is_too_long else ("DOP853", "LSODA", "BDF")


class SecondSolve:
    """Solves the experiment of the trajectory `first` again, in pieces between restarts.

    A refined solve has a tighter tolerance, and restarts more often near a feature. All its
    tolerances are multiplied by `looseness`.

    Attributes:
        used: The methods that have solved a piece.
    """

    def __init__(
        self,
        equations: StepEquations,
        first: Trajectory,
        direction: Array,
        methods: Sequence[str],
        refinement: int,
        looseness: float = 1.0,
    ) -> None:
        self._equations = equations
        self._model = complex_model_of(equations.rate)
        self._first = first
        self._methods = methods
        self._has_stalled = False
        self._refinement = refinement
        self._looseness = looseness
        self.used: set[str] = set()
        self._p = first.p + 1j * STEP * direction
        self._epoch = epoch_of(first.experiment)
        self._times = first.experiment.times - self._epoch
        self._thresholds = _in_parts(first.thresholds)
        self._peaks = _in_parts(first.peaks)
        self._u = np.zeros(first.u.shape[1])  # of the piece in hand
        self._rate = self._model.rate(self._u, self._p)
        self._jacobian = _Jacobian(equations, self._u, first.p)

    def at_readings(
        self, members: Sequence[Experiment], at_trunks: dict[Trunk, ComplexArray], tick: Tick
    ) -> list[tuple[Array, Array, Array]]:
        """Returns the outputs, the terms of the loss and their slopes, for each of the members.

        Those are the experiments that take this course. The state at the end of a trunk is kept in
        `at_trunks`, for the other courses that have it.
        """
        self._tick = tick
        t = np.concatenate([member.times[member.rows] for member in members])
        u = np.concatenate([member.inputs[member.rows] for member in members])
        readings = np.concatenate([member.readings for member in members])
        weights = np.concatenate([member.weights for member in members])
        times, places = np.unique(t, return_inverse=True)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)
            at = (t, self._states(times - self._epoch, at_trunks)[places], u, self._p)
            outputs = self._model.values(self._equations.outputs, at)
            terms = self._model.values(self._equations.terms, (*at, readings, weights))
        edges = np.cumsum([0, *(len(member.rows) for member in members)])
        return [
            (outputs[start:stop].real, terms[start:stop].real, terms[start:stop].imag / STEP)
            for start, stop in pairwise(edges)
        ]

    def _states(self, times: Array, at_trunks: dict[Trunk, ComplexArray]) -> ComplexArray:
        """Returns the state at each of these times."""
        first = self._first
        n = self._equations.states
        y = self._after_event(first.initial, np.zeros(n, complex))
        if not first.step_count:
            return np.tile(y, (len(times), 1))

        restarts = self._restarts()
        trunk = first.trunk
        after_trunk = trunk.step_count if trunk else -1
        if trunk and trunk in at_trunks and times[0] >= first.starts[after_trunk]:
            y = at_trunks[trunk]
            restarts = restarts[restarts >= after_trunk]
        edges = np.append(first.starts[restarts], self._times[-1])  # of the pieces
        marks = np.union1d(times, edges)  # all the times at which the state is wanted
        edge_places = np.searchsorted(marks, edges).tolist()
        leads = self._leads(restarts).tolist()
        noises = self._noises(restarts)
        at_marks = np.empty((len(marks), 2 * n))
        at_marks[0] = y.view(float)
        for piece, step in enumerate(restarts.tolist()):
            if trunk and step == after_trunk:
                at_trunks[trunk] = y.copy()
            for jump in first.jumps.get(step, ()):
                if isinstance(jump, EventJump):
                    y = self._after_event(jump, y)
                else:
                    y = self._after_switch(jump, y)
            self._tick(step / first.step_count)
            start = edge_places[piece]
            end = edge_places[piece + 1]
            t = marks[start : end + 1] - (marks[start] - leads[piece])
            t[0] = 0
            solved = self._solve_piece(step, leads[piece], t, y.view(float), noises[piece])
            at_marks[start + 1 : end + 1] = solved[1:]
            y = at_marks[end].view(complex)
        return at_marks.view(complex)[np.searchsorted(marks, times)]

    def _restarts(self) -> Indices:
        """Returns the first solve's steps at which this one starts afresh.

        Those are where the rate or the state jumps, and where the steps around a feature change
        their length by much, so that no long step can reach over it.
        """
        first = self._first
        is_restart = np.isin(first.starts, self._times[first.experiment.edges])
        is_restart[1:] |= first.mode_changes(self._equations.modes)
        is_restart[list(first.jumps)] = True
        is_near_feature = first.argument_ranges > 0.02
        if not is_near_feature.any():
            return np.flatnonzero(is_restart)

        # Within a piece, no step may be much longer than the shortest one near a feature.
        largest_ratio = 8 / 3**self._refinement
        shortest_near = np.inf
        longest = 0.0
        for k, h in enumerate(first.lengths.tolist()):
            h_if_near = h if is_near_feature[k] else np.inf
            shortest_near = min(shortest_near, h_if_near)
            longest = max(longest, h)
            if is_restart[k] or longest > largest_ratio * shortest_near:
                is_restart[k] = True
                shortest_near = h_if_near
                longest = h
        return np.flatnonzero(is_restart)

    def _noises(self, restarts: Indices) -> Array:
        """Returns the part of each piece's absolute tolerances that allows for rounding."""
        noise = np.maximum.reduceat(self._first.noise, restarts)
        return _in_parts(noise / 10 ** (1 + self._refinement))

    def _leads(self, steps: Indices) -> Array:
        """Returns how long before each of those steps this solve starts.

        `t > c` first holds one bit after c. Much can happen in that bit if the rate is singular
        at c, and it would go unseen if both solves left it out.
        """
        first = self._first
        bits = np.spacing(np.abs(self._epoch + first.starts[steps]))
        at = (np.outer([-1, 0], bits), first.y[steps], first.u[steps], first.p)
        a_bit_before, at_start = np.abs(self._equations.poles.values(*at))
        is_singular = (a_bit_before < at_start / 2).any(axis=1)
        return np.where(is_singular, bits, 0.0)

    def _solve_piece(self, step: int, lead: float, t: Array, z: Array, noise: Array) -> Array:
        """Solves from z to the times t, which count from `lead` before the first solve's step.

        z is the complex state, viewed as twice as many real numbers.
        """
        first = self._first
        start = first.starts[step] - lead
        self._u[:] = self._equations.with_origin(first.u[step], start) if lead else first.u[step]
        piece = _Piece(start, first.ends[step] - start, t, z)
        for attempt in self._tries(noise):
            try:
                return self._solve_by(attempt, piece, _PATIENCE)
            except _StallError as stall:
                if not self._has_stalled:
                    report(f"in the second solve, {stall}, so it tries other ways")
                self._has_stalled = True
        # Rounding can stall any method. A looser solve may get through, and may still agree.
        return self._solve_by(attempt.scaled(_SLACK), piece, _PATIENCE_WITH_LAST)

    def _tries(self, noise: Array) -> Iterator[_Try]:
        """Yields ways to solve a piece, each of which takes over if the one before has stalled.

        The first solve's estimate of the rounding is a bound, and may be far too high. To allow for
        all of it would then let errors in, so that is not done until it proves necessary. Whether
        LSODA stalls is largely chance, and a try with other settings costs far less than BDF does.
        """
        for method in self._methods:
            usual = self._try(method, noise)
            slight = usual.rtol * (self._peaks + self._thresholds)
            if not self._has_stalled and (noise > slight).any():
                yield self._try(method, np.minimum(noise, np.maximum(_QUIET * noise, slight)))
            yield usual
            if method == "LSODA":
                other = usual._replace(differences=not usual.differences)
                yield other
                yield other.scaled(1 / _SLACK if other.rtol > 1e-12 else _SLACK)

    def _try(self, method: str, noise: Array) -> _Try:
        states = self._equations.states
        is_large_for_lsoda = method == "LSODA" and states > _FEW_STATES
        is_costly = method == "BDF" or (is_large_for_lsoda and not self._refinement)
        rtol = self._looseness * (1e-11 if is_costly else 1e-13) / (3 if self._refinement else 1)
        few = _FEW_COMPILED_STATES if self._model.is_compiled else _FEW_STATES
        return _Try(method, rtol, rtol * self._thresholds + noise, differences=states <= few)

    def _solve_by(self, attempt: _Try, piece: _Piece, patience: int) -> Array:
        method, rtol, atol, differences = attempt
        start, first_step, t, z = piece
        rate = self._watched_rate(method, start, patience)
        options: dict[str, Any] = {"rtol": rtol, "atol": atol}
        solved = None
        if method == "LSODA":
            options |= {"tcrit": t[-1:], "mxstep": 10**9, "tfirst": True}
            if not differences:
                options["Dfun"] = self._jacobian.dense
            with suppress(ODEintWarning):
                solved = odeint(rate, z, t, **options)
        else:
            options |= {"method": method, "first_step": first_step / 3}
            if method == "BDF":
                options |= {"method": _Bdf, "jac": self._jacobian.sparse}
            result = solve_ivp(rate, (0.0, t[-1]), z, t_eval=t, **options)
            solved = result.y.T if result.success else None
        if solved is None:
            begins = self._epoch + start
            raise _StallError(f"{method} fails between t = {begins:.6g} and {begins + t[-1]:.6g}")
        self.used.add(method)
        return np.asarray(solved)

    def _watched_rate(self, method: str, start: float, patience: int) -> RealRate:
        """Returns a piece's rate for SciPy, which also checks the progress and the time limit.

        Rounding can shrink the steps for ever. Progress is counted in the first solve's steps,
        which are short only where the solution asks for it.
        """
        unwatched = self._rate
        first = self._first
        evaluations = 0
        behind = 0.0  # in evaluations
        reached = -np.inf  # when the progress was last checked

        def check(now: float) -> None:
            nonlocal behind, reached
            step = max(int(first.starts.searchsorted(now, side="right")) - 1, 0)
            length = first.ends[step] - first.starts[step]
            position = step + (now - first.starts[step]) / length
            self._tick(position / first.step_count)
            behind = max(behind + _TICK_EVERY - _EVALUATIONS_PER_STEP * (position - reached), 0)
            reached = position
            if behind > patience:
                raise _StallError(f"{method} makes no progress at t = {self._epoch + now:.6g}")

        def rate(t: float, z: Array) -> Array:
            nonlocal evaluations
            evaluations += 1
            if evaluations % _TICK_EVERY == 0:
                check(start + t)
            return unwatched(t, z)

        return rate

    def _after_event(self, event: EventJump, y: ComplexArray) -> ComplexArray:
        t, _, u, _ = event.at
        return np.asarray(self._model.values(event.function, (t, y[None], u, self._p))[0])

    def _after_switch(self, switch: SwitchJump, y: ComplexArray) -> ComplexArray:
        """Takes the state across a switch, at the time at which the first solve crossed it.

        This solve's own crossing is g / ġ earlier than that, which is a complex time. Its real part
        is made up for by a short step back and forth. Its imaginary part moves the tangent by the
        jump of the rate.
        """
        model = self._model
        crossing = switch.crossing
        t, _, u, p = switch.at
        rate_before = rates_around(self._equations, crossing, y.real, p)[0]
        g = model.values(switch.surfaces, (t, y[None], u, self._p))
        # ġ comes from a complex step in time, along the real solution.
        ahead = (t + 1j * STEP, (y.real + 1j * STEP * rate_before)[None], u, p)
        g_dot = model.values(switch.surfaces, ahead).imag / STEP
        earlier_by = (g / g_dot)[0, crossing.surfaces]
        earlier_by[~np.isfinite(earlier_by)] = 0

        lead = earlier_by[0].real
        y = y - lead * self._rate_at_origin(crossing.u[0], y)
        rate_jumps = np.diff(rates_around(self._equations, crossing, y.real, p), axis=0)
        y = y + 1j * earlier_by.imag @ rate_jumps
        return np.asarray(y + lead * self._rate_at_origin(crossing.u[-1], y))

    def _rate_at_origin(self, u: Array, y: ComplexArray) -> ComplexArray:
        self._u[:] = u
        return self._rate(0.0, y.view(float)).view(complex)


class _Bdf(BDF):
    """SciPy's method, with a Newton iteration that suits a tight tolerance and a reaction network.

    As it comes, it iterates to a ten-thousandth of the tolerance, which rounding may not allow. And
    it orders the columns for any pivots, which fills a network's factors several times as much.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.newton_tol = 0.03
        self.lu: Any = partial(splu, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, relax=1)


def _in_parts(sizes: Array) -> Array:
    """Lays sizes of the state and its tangent out as the real and imaginary parts are."""
    *leading, unknowns = sizes.shape
    by_state = sizes.reshape(*leading, 2, unknowns // 2).mT
    return np.asarray((by_state * [1, STEP]).reshape(sizes.shape))


class _Jacobian:
    """The first solve's Jacobian, once for the real parts and once for the imaginary.

    It decides how fast an implicit step converges, and not what it converges to. It reads u anew at
    each call.
    """

    def __init__(self, equations: StepEquations, u: Array, p: Array) -> None:
        rows, columns, entries = equations.rate.by_state
        self._size = 2 * equations.states
        self._places = (
            np.array([2 * rows, 2 * rows + 1]),
            np.array([2 * columns, 2 * columns + 1]),
        )
        self._t = np.empty(1)
        self._y = np.empty(equations.states)
        self._values = np.empty(len(rows))
        self._evaluate: Callable[[], object]
        if isinstance(entries, MachineCode):
            self._evaluate = entries.bound(self._values, self._t, self._y, u, np.array(p))
        else:
            at = (self._t, self._y[None], u[None], p)
            self._evaluate = lambda: np.copyto(self._values, entries(*at)[0])

    def _entries(self, t: float, z: Array) -> Array:
        self._t[0] = t
        self._y[:] = z[::2]
        self._evaluate()
        return finite_or_zero(self._values)

    def dense(self, t: float, z: Array) -> Array:
        matrix = np.zeros((self._size, self._size))
        matrix[self._places] = self._entries(t, z)
        return matrix

    def sparse(self, t: float, z: Array) -> "sparse.csc_array":
        rows, columns = self._places
        places = (rows.ravel(), columns.ravel())
        values = np.tile(self._entries(t, z), 2)
        return sparse.csc_array((values, places), (self._size, self._size))
