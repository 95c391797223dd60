"""The second solve: one of SciPy's integrators, on the model with a complex step in p.

It shares no method and no rule of differentiation with the first. From that it takes only where
the switches and the brief features are, and each unknown's scale. The real and imaginary parts
are separate unknowns, so that both are under error control.

The refinement level is 0 at first, and rises each time that the two solves have disagreed.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.integrate import ODEintWarning, odeint, solve_ivp

from odearena.base.errors import NoReferenceError
from odearena.model.arrays import Array, Indices
from odearena.reference.complex_step import STEP, ComplexArray, ComplexModel
from odearena.reference.equations import StepEquations
from odearena.reference.switches import at_origin, rates_around
from odearena.reference.time_limit import Tick
from odearena.reference.trajectory import EventJump, SwitchJump, Trajectory, epoch_of

_PATIENCE = 100_000  # evaluations, after which the progress is checked
_TICK_EVERY = 64  # evaluations
_FEW_STATES = 6  # with which LSODA's steps and its own differences for a Jacobian cost little
_LSODA_UP_TO = 150  # states; its matrix is dense
_MANY_STEPS = 1000  # of the first solve, beyond which DOP853's loop in Python takes seconds


class StallError(NoReferenceError):
    """The method has given up, or its steps have become so short that it would never end."""


def method_for(trajectories: Sequence[Trajectory], refinement: int) -> str:
    """Chooses SciPy's method from what the first solve saw.

    DOP853 is the most accurate, so a refined solve uses it even where it is slow.
    """
    steps = [trajectory.step_count for trajectory in trajectories]
    explicit_steps = sum(trajectory.explicit_steps for trajectory in trajectories)
    is_stiff = explicit_steps > (30 if refinement else 3) * sum(steps)
    states = trajectories[0].y.shape[1]
    if states > _LSODA_UP_TO:
        return "BDF" if is_stiff else "DOP853"
    is_too_long = max(steps) > _MANY_STEPS and not refinement
    return "LSODA" if is_stiff or is_too_long else "DOP853"


class SecondSolve:
    """Solves the experiment of the trajectory `first` again, in pieces between restarts.

    A refined solve has a tighter tolerance, and restarts more often near a feature.
    """

    def __init__(
        self,
        equations: StepEquations,
        model: ComplexModel,
        first: Trajectory,
        method: str,
        refinement: int,
    ) -> None:
        self._equations = equations
        self._model = model
        self._first = first
        self._method = method
        self._refinement = refinement
        is_large_for_lsoda = method == "LSODA" and equations.states > _FEW_STATES
        is_costly = method == "BDF" or (is_large_for_lsoda and not refinement)
        self._rtol = (1e-11 if is_costly else 1e-13) / (3 if refinement else 1)
        self._p = first.p + 1j * STEP * first.direction
        self._epoch = epoch_of(first.experiment)
        self._times = first.experiment.times - self._epoch
        self._evaluations = 0
        self._reached = -np.inf  # when the progress was last checked

    def at_readings(self, tick: Tick) -> tuple[Array, Array, Array]:
        """Returns the outputs, the terms of the loss, and the terms' slopes along the direction."""
        self._tick = tick
        experiment = self._first.experiment
        rows = experiment.rows
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)
            at = (experiment.times[rows], self._states()[rows], experiment.inputs[rows], self._p)
            outputs = self._model.values(self._equations.outputs, at)
            with_data = (*at, experiment.readings, experiment.weights)
            terms = self._model.values(self._equations.terms, with_data)
        return outputs.real, terms.real, terms.imag / STEP

    def _states(self) -> ComplexArray:
        """Returns the state at each of the experiment's times."""
        first = self._first
        times = self._times
        n = self._equations.states
        states = np.empty((len(times), n), complex)
        y = self._after_event(first.initial, np.zeros(n, complex))
        states[0] = y
        if len(times) == 1:
            return states

        restarts = self._restarts()
        edges = np.append(first.starts[restarts], times[-1])  # of the pieces
        marks = np.union1d(times, edges)  # all the times at which the state is wanted
        edge_places = np.searchsorted(marks, edges).tolist()
        leads = self._leads(restarts).tolist()
        atols = self._atols(restarts)
        at_marks = np.empty((len(marks), 2 * n))
        for piece, step in enumerate(restarts.tolist()):
            for jump in first.jumps.get(step, ()):
                if isinstance(jump, EventJump):
                    y = self._after_event(jump, y)
                else:
                    y = self._after_switch(jump, y)
            start = edge_places[piece]
            end = edge_places[piece + 1]
            t = marks[start : end + 1] - (marks[start] - leads[piece])
            t[0] = 0
            solved = self._solve_piece(step, leads[piece], t, y.view(float), atols[piece])
            at_marks[start + 1 : end + 1] = solved[1:]
            y = at_marks[end].view(complex)
        states[1:] = at_marks.view(complex)[np.searchsorted(marks, times[1:])]
        return states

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

    def _atols(self, restarts: Indices) -> Array:
        """Returns each piece's absolute tolerances, for the real and imaginary parts in turn."""
        first = self._first
        n = self._equations.states
        noise = np.maximum.reduceat(first.noise, restarts)
        atols = self._rtol * first.thresholds + noise / 10 ** (1 + self._refinement)
        # The real part is the state, and the imaginary part is STEP times the tangent.
        return np.asarray((atols.reshape(-1, 2, n).mT * [1, STEP]).reshape(-1, 2 * n))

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

    def _solve_piece(self, step: int, lead: float, t: Array, z: Array, atol: Array) -> Array:
        """Solves from z to the times t, which count from `lead` before the first solve's step.

        z is the complex state, viewed as twice as many real numbers.
        """
        first = self._first
        start = first.starts[step] - lead
        u = self._equations.with_origin(first.u[step], start) if lead else first.u[step]
        rate = self._watched_rate(u, start, end=start + t[-1])
        jacobian = partial(self._jacobian, u)

        options: dict[str, Any] = {"rtol": self._rtol, "atol": atol}
        if self._method == "LSODA":
            options |= {"tcrit": t[-1:], "mxstep": 10**9, "tfirst": True}
            if self._equations.states > _FEW_STATES:
                options["Dfun"] = jacobian
            with suppress(ODEintWarning):
                return np.asarray(odeint(rate, z, t, **options))
        else:
            options |= {"method": self._method, "first_step": (first.ends[step] - start) / 3}
            if self._method == "BDF":
                options["jac"] = jacobian
            result = solve_ivp(rate, (0.0, t[-1]), z, t_eval=t, **options)
            if result.success:
                return np.asarray(result.y.T)
        begins = self._epoch + start
        raise StallError(f"{self._method} fails between t = {begins:.6g} and {begins + t[-1]:.6g}")

    def _watched_rate(self, u: Array, start: float, end: float) -> Callable[[float, Array], Array]:
        """Returns a piece's rate for SciPy, which also checks the progress and the time limit."""
        complex_rate = self._model.rate(u, self._p)
        times = self._times

        def rate(t: float, z: Array) -> Array:
            self._evaluations += 1
            if self._evaluations % _PATIENCE == 0:
                self._require_progress(start + t, end)
            if self._evaluations % _TICK_EVERY == 0:
                self._tick((start + t - times[0]) / (times[-1] - times[0]))
            return complex_rate(t, z.view(complex)).view(float)

        return rate

    def _require_progress(self, now: float, end: float) -> None:
        """Stops a solve that hardly moves, since rounding can shrink the steps for ever."""
        least_share = 1e-5 if self._method == "LSODA" else 1e-9  # BDF can take over from LSODA
        if abs(now - self._reached) < least_share * (end - self._times[0]):
            raise StallError(f"{self._method} stalls at t = {self._epoch + now:.6g}")
        self._reached = now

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
        y = y - lead * model.rate(crossing.u[0], self._p)(0.0, y)
        rate_jumps = np.diff(rates_around(self._equations, crossing, y.real, p), axis=0)
        y = y + 1j * earlier_by.imag @ rate_jumps
        return np.asarray(y + lead * model.rate(crossing.u[-1], self._p)(0.0, y))

    def _jacobian(self, u: Array, t: float, z: Array) -> "Array | sparse.csc_array":
        """Returns the first solve's Jacobian, once for the real parts and once for the imaginary.

        It decides how fast an implicit step converges, and not what it converges to.
        """
        rows, columns, entries = self._equations.rate.by_state
        origin, *others = at_origin(z[::2], u, self._first.p)
        values = np.nan_to_num(entries(origin + t, *others)[0], posinf=0, neginf=0)
        places = (np.append(2 * rows, 2 * rows + 1), np.append(2 * columns, 2 * columns + 1))
        matrix = sparse.coo_array((np.tile(values, 2), places), (len(z), len(z)))
        return matrix.toarray() if self._method == "LSODA" else matrix.tocsc()
