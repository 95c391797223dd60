"""The second solve: one of SciPy's integrators, on the model with a complex step in p.

It shares no method and no rule of differentiation with the first. From that it takes only where
the switches and the brief features are, and each unknown's scale. The real and imaginary parts
are separate unknowns, so that both are under error control.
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
from odearena.reference.complex_step import STEP, ComplexModel
from odearena.reference.equations import Equations
from odearena.reference.switches import point, rates_around
from odearena.reference.trajectory import Event, Switch, Trajectory, epoch_of

_PATIENCE = 100_000  # evaluations, after which the progress is checked
_FEW = 6  # states, with which LSODA's steps and its own differences for a Jacobian cost little
_LSODA_UP_TO = 150  # states; its matrix is dense
_MANY_STEPS = 1000  # of the first solve, beyond which DOP853's loop in Python takes seconds


class StallError(NoReferenceError):
    """The steps have become so short that the solve would never end."""


def method_for(trajectories: Sequence[Trajectory], care: int) -> str:
    """DOP853 is the most accurate, so with more `care` it is used even where it is slow."""
    steps = [len(each.starts) for each in trajectories]
    explicit_steps = sum(each.explicit_steps for each in trajectories)
    is_stiff = explicit_steps > (30 if care else 3) * sum(steps)
    if trajectories[0].y.shape[1] > _LSODA_UP_TO:
        return "BDF" if is_stiff else "DOP853"
    return "LSODA" if is_stiff or (max(steps) > _MANY_STEPS and not care) else "DOP853"


class SecondSolve:
    """With more `care` its tolerance is tighter, and it restarts more often near a feature."""

    def __init__(
        self, equations: Equations, model: ComplexModel, first: Trajectory, method: str, care: int
    ) -> None:
        self._equations, self._model, self._first = equations, model, first
        self._method, self._care = method, care
        is_dear = method == "BDF" or (method == "LSODA" and equations.states > _FEW and not care)
        self._rtol = (1e-11 if is_dear else 1e-13) / (3 if care else 1)
        self._p = first.p + 1j * STEP * first.direction
        self._epoch = epoch_of(first.experiment)
        self._times = first.experiment.times - self._epoch
        self._calls, self._reached = 0, -np.inf

    def at_readings(self, tick: Callable[[float], None]) -> tuple[Array, Array, Array]:
        """The outputs, `Equations.terms`, and their derivative along the first's direction."""
        experiment, equations, model = self._first.experiment, self._equations, self._model
        rows, self._tick = experiment.rows, tick
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)
            at = experiment.times[rows], self._states()[rows], experiment.inputs[rows], self._p
            outputs = model.values(equations.outputs, at)
            data = experiment.readings, experiment.weights
            residuals = model.values(equations.terms, (*at, *data))
        return outputs.real, residuals.real, residuals.imag / STEP

    def _states(self) -> Any:
        first, times, n = self._first, self._times, self._equations.states
        found = np.empty((len(times), n), complex)
        y = found[0] = self._after_event(first.initial, np.zeros(n, complex))
        if len(times) == 1:
            return found
        steps = self._restarts()
        edges = np.append(first.starts[steps], times[-1])
        marks = np.union1d(times, edges)
        bounds = np.searchsorted(marks, edges).tolist()
        atols = self._rtol * first.thresholds + np.maximum.reduceat(first.noise, steps) / 10 ** (
            1 + self._care
        )
        atols = (atols.reshape(-1, 2, n).mT * [1, STEP]).reshape(-1, 2 * n)
        at_marks = np.empty((len(marks), 2 * n))
        pieces = steps.tolist(), self._leads(steps).tolist(), atols, bounds[:-1], bounds[1:]
        for step, lead, atol, start, end in zip(*pieces, strict=True):
            for jump in first.jumps.get(step, ()):
                y = self._after_event(jump, y) if isinstance(jump, Event) else self._across(jump, y)
            t = marks[start : end + 1] - (marks[start] - lead)
            t[0] = 0
            at_marks[start + 1 : end + 1] = self._piece(step, lead, t, y.view(float), atol)[1:]
            y = at_marks[end].view(complex)
        found[1:] = at_marks.view(complex)[np.searchsorted(marks, times[1:])]
        return found

    def _restarts(self) -> Indices:
        """The first solve's steps at which this one starts afresh.

        Those are where the rate or the state jumps, and where the steps around a feature change
        their length by much, so that no long step can reach over it.
        """
        first = self._first
        modes = first.u[:, self._equations.modes]
        is_new = np.isin(first.starts, self._times[first.experiment.edges])
        is_new[1:] |= (modes[1:] != modes[:-1]).any(axis=1)
        is_new[list(first.jumps)] = True
        ratio, least, most = 8 / 3**self._care, np.inf, 0.0
        lengths, is_near = (first.ends - first.starts).tolist(), first.travel > 0.02
        for k, h in enumerate(lengths if is_near.any() else ()):
            own = h if is_near[k] else np.inf
            least, most = min(least, own), max(most, h)
            if is_new[k] or most > ratio * least:
                is_new[k], least, most = True, own, h
        return np.flatnonzero(is_new)

    def _leads(self, steps: Indices) -> Array:
        """How long before each of those steps this solve starts.

        `t > c` first holds one bit after c. Much can happen in that bit if the rate is singular
        at c, and it would go unseen if both solves left it out.
        """
        first = self._first
        bits = np.spacing(np.abs(self._epoch + first.starts[steps]))
        at = np.outer([-1, 0], bits), first.y[steps], first.u[steps], first.p
        before, there = np.abs(self._equations.poles.values(*at))
        return np.where((before < there / 2).any(axis=1), bits, 0.0)

    def _piece(self, step: int, lead: float, t: Array, z: Array, atol: Array) -> Any:
        """z at these times, which count from `lead` before the first solve's step."""
        first, times, start = self._first, self._times, self._first.starts[step] - lead
        u = self._equations.moved(first.u[step], start) if lead else first.u[step]
        function = self._model.rate(u, self._p)
        end = start + t[-1]

        def rate(t: float, z: Array) -> Any:
            self._calls += 1
            if not self._calls % _PATIENCE:
                self._require_progress(start + t, end)
            if not self._calls % 64:
                self._tick((start + t - times[0]) / (times[-1] - times[0]))
            return function(t, z.view(complex)).view(float)

        options: dict[str, Any] = {"rtol": self._rtol, "atol": atol}
        if self._method == "LSODA":
            options |= {"tcrit": t[-1:], "mxstep": 10**9, "tfirst": True}
            if self._equations.states > _FEW:
                options["Dfun"] = partial(self._newton_matrix, u)
            with suppress(ODEintWarning):
                return odeint(rate, z, t, **options)
        else:
            options |= {"method": self._method, "first_step": (first.ends[step] - start) / 3}
            options |= {"jac": partial(self._newton_matrix, u)} if self._method == "BDF" else {}
            if (result := solve_ivp(rate, (0.0, t[-1]), z, t_eval=t, **options)).success:
                return result.y.T
        begins = self._epoch + start
        raise NoReferenceError(
            f"{self._method} fails between t = {begins:.6g} and {begins + t[-1]:.6g}"
        )

    def _require_progress(self, now: float, end: float) -> None:
        """Rounding in the rate can shrink the steps for ever."""
        least_share = 1e-5 if self._method == "LSODA" else 1e-9  # BDF can take over from LSODA
        if abs(now - self._reached) < least_share * (end - self._times[0]):
            raise StallError(f"{self._method} stalls at t = {self._epoch + now:.6g}")
        self._reached = now

    def _after_event(self, event: Event, y: Any) -> Any:
        t, _, u, _ = event.at
        return self._model.values(event.function, (t, y[None], u, self._p))[0]

    def _across(self, switch: Switch, y: Any) -> Any:
        """Its own crossing is g / ġ earlier than the first solve's, which is a complex time."""
        (t, _, u, p), crossing, model = switch.at, switch.crossing, self._model
        rate = rates_around(self._equations, crossing, y.real, p)[0]
        here = model.values(switch.surfaces, (t, y[None], u, self._p))
        ahead = (t + 1j * STEP, (y.real + 1j * STEP * rate)[None], u, p)
        early = (here / (model.values(switch.surfaces, ahead).imag / STEP))[0, crossing.surfaces]
        early[~np.isfinite(early)] = 0
        lead = early[0].real
        y = y - lead * model.rate(crossing.u[0], self._p)(0.0, y)
        jumps = np.diff(rates_around(self._equations, crossing, y.real, p), axis=0)
        y = y + 1j * early.imag @ jumps
        return y + lead * model.rate(crossing.u[-1], self._p)(0.0, y)

    def _newton_matrix(self, u: Array, t: float, z: Array) -> Any:
        """It decides how fast an implicit step converges, and not what it converges to."""
        rows, columns, entries = self._equations.rate.by_state
        now, *rest = point(z[::2], u, self._first.p)
        values = np.nan_to_num(entries(now + t, *rest)[0], posinf=0, neginf=0)
        places = np.append(2 * rows, 2 * rows + 1), np.append(2 * columns, 2 * columns + 1)
        matrix = sparse.coo_array((np.tile(values, 2), places), (len(z), len(z)))
        return matrix.toarray() if self._method == "LSODA" else matrix.tocsc()
