"""Steps the sensitivity equations through an experiment with SciPy's DOP853 or Radau."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.integrate import DOP853, Radau

from odearena.errors import NoReferenceError
from odearena.model.arrays import Array
from odearena.model.experiment import Experiment, Segment
from odearena.reference.sensitivity import SensitivitySystem

# Error control cannot see a pulse in t that falls between a step's stages.
_FEWEST_STEPS_IF_FORCED = 400
_HOP = 100  # spacings of t; SciPy gives up when a rejected step is under 50


class StepLimitError(NoReferenceError):
    """The steps ran out, which for an explicit method is the sign of stiffness."""


@dataclass(frozen=True)
class Method:
    implicit: bool
    rtol: float
    atol: Array | float
    max_steps: int  # beyond ten for each of the experiment's times


class _Hop:
    """One Euler step, in a stepper's guise."""

    def __init__(self, t: float, z: Array, rate: Array, end: float) -> None:
        self.t = min(t + _HOP * np.spacing(abs(t)), end)
        self._line: Callable[[Any], Array] = lambda s: (z + np.multiply.outer(s - t, rate)).T
        self.y = self._line(self.t)

    def dense_output(self) -> Callable[[Any], Array]:
        return self._line


class Integration:
    """One solve. `values` has z at the experiment's times, and `peaks` the largest |z| seen."""

    def __init__(
        self, system: SensitivitySystem, experiment: Experiment, p: Array, method: Method
    ) -> None:
        p = experiment.own(p)
        self._system, self._p, self._method = system, p, method
        self._next_step: float | None = None  # a restart need not search for its step again
        self._end = experiment.times[-1]
        self._step_limit = method.max_steps + 10 * len(experiment.times)
        span = self._end - experiment.times[0]
        self._longest_step = span / _FEWEST_STEPS_IF_FORCED if system.depends_on_time else np.inf
        self.steps = 0
        with np.errstate(all="ignore"):
            values = [system.initial(experiment.times[0], experiment.inputs[0], p)]
            self.peaks = np.abs(values[0])
            z = values[0]
            for k, segment in enumerate(experiment.segments):
                z = system.after_events(z, segment, p)
                self.peaks = np.maximum(self.peaks, np.abs(z))
                # Far from zero (Unix time), rounding in t would be noise in a ramped input.
                self._origin = 0.0 if system.depends_on_time else max(segment.times[0], 0.0)
                local = segment._replace(times=segment.times - self._origin)
                found, z = self._through(local, z if k else self._enter(local, z))
                values += found
        self.values = np.array(values)

    def _enter(self, segment: Segment, z: Array) -> Array:
        """z past a switch at the very start, as if it came just after: a delay guessed to be 0."""
        system, t = self._system, segment.times[0]
        if not system.has_switches:
            return z
        before, after = (t - 4 * np.spacing(np.abs(segment.times).max()), z), (t, z)
        if (
            system.sides(*before, segment, self._p) == system.sides(*after, segment, self._p)
        ).all():
            return z
        crossed = self._cross(before, after, segment)
        return crossed if np.isfinite(crossed).all() else z  # the rate need not exist before t0

    def _cross(
        self, before: tuple[float, Array], after: tuple[float, Array], segment: Segment
    ) -> Array:
        try:
            return self._system.cross(before, after, segment, self._p)
        except NoReferenceError as error:
            raise self._failure(after[0], str(error)) from None

    def _through(self, segment: Segment, z: Array) -> tuple[list[Array], Array]:
        """z at the segment's times after its first, and z past any switch at its very end."""
        system, p = self._system, self._p
        found: list[Array] = []
        restart = None
        first_step = self._next_step and min(self._next_step, segment.times[-1] - segment.times[0])
        stepper = self._start(segment, segment.times[0], z, first_step)
        while len(found) < len(segment.times) - 1:
            before = (stepper.t, stepper.y)
            stepper = self._step(stepper, segment)
            reached, restart = stepper.t, stepper.y if isinstance(stepper, _Hop) else None
            sides = partial(system.sides, segment=segment, p=p)
            if system.has_switches and (sides(*before) != sides(reached, stepper.y)).any():
                left, right = _bracket(sides, stepper.dense_output(), before, (reached, stepper.y))
                room = right[0] - before[0] > _HOP * np.spacing(abs(reached))
                if (
                    room
                    and restart is None
                    and (sides(*right) * sides(reached, stepper.y) < 0).any()
                ):
                    # A pulse within the step may have spoilt its interpolant: step to its start.
                    stepper = self._start(segment, *before, first_step=right[0] - before[0])
                    continue
                reached, restart = right[0], self._cross(left, right, segment)
            due = segment.times[len(found) + 1 : np.searchsorted(segment.times, reached, "right")]
            if len(due) == 1 and due[0] == stepper.t:
                found.append(stepper.y)
            elif len(due):
                found.extend(stepper.dense_output()(due).T)
            if restart is not None and reached < segment.times[-1]:
                stepper = self._start(segment, reached, restart)
        self._next_step = getattr(stepper, "h_abs", None) if not self._method.implicit else None
        return found, found[-1] if restart is None else restart

    def _start(self, segment: Segment, t: float, z: Array, first_step: float | None = None) -> Any:
        rate = partial(self._system.rate, segment=segment, p=self._p)
        for what, values in (("value", z), ("rate", rate(t, z))):
            if not np.isfinite(values).all():
                name = self._name(int(np.argmin(np.isfinite(values))))
                raise self._failure(t, f"the {what} of {name} is not finite there")
        method = self._method
        options: dict[str, Any] = {"rtol": method.rtol, "atol": method.atol}
        options |= {"max_step": self._longest_step, "first_step": first_step}
        if not method.implicit:
            return DOP853(rate, t, z, segment.times[-1], **options)
        jac = partial(self._system.newton_matrix, segment=segment, p=self._p)
        return Radau(rate, t, z, segment.times[-1], jac=jac, **options)

    def _step(self, stepper: Any, segment: Segment) -> Any:
        """The stepper one step on, or the hop that took its place."""
        self.steps += 1
        if self.steps > self._step_limit:
            raise StepLimitError(
                f"the solution fails at t = {self._origin + stepper.t:.6g}: {self._step_limit} "
                f"steps did not reach t = {self._end:.6g}; is the model very fast, or does it "
                "chatter?"
            )
        try:
            stepper.step()
        except ValueError:  # Radau's linear algebra refuses infinities
            stepper.status = "failed"
        if stepper.status == "failed" and (hop := self._hop(stepper.t, stepper.y, segment)):
            return hop
        if stepper.status == "failed" or not np.isfinite(stepper.y).all():
            raise self._failure(stepper.t, self._diagnose(stepper.t, stepper.y, segment))
        self.peaks = np.maximum(self.peaks, np.abs(stepper.y))
        return stepper

    def _hop(self, t: float, z: Array, segment: Segment) -> _Hop | None:
        """Over a switch or a kink, if that is what stopped the stepper.

        Error control crosses one with a step of about atol / jump, which a late t cannot resolve.
        """
        system, p = self._system, self._p
        rate = system.rate(t, z, segment, p)
        hop = _Hop(t, z, rate, segment.times[-1])
        bend = (hop.t - t) * np.abs(system.rate(hop.t, hop.y, segment, p) - rate)
        switched = (system.sides(t, z, segment, p) != system.sides(hop.t, hop.y, segment, p)).any()
        allowed = self._method.atol + self._method.rtol * np.abs(z)
        kinked = (bend <= allowed)[: system.states].all()  # only the sensitivities' rate jumps
        return hop if np.isfinite(bend).all() and (switched or kinked) else None

    def _diagnose(self, t: float, z: Array, segment: Segment) -> str:
        y = z[: self._system.states]
        rate = self._system.rate(t, z, segment, self._p)[: len(y)]
        k = int(np.argmax(np.nan_to_num(np.abs(rate), nan=np.inf)))
        at_peak = not abs(y[k]) < self.peaks[k]
        span = self._end - self._origin - segment.times[0]
        if at_peak and not abs(rate[k]) * span < 1e6 * abs(y[k]):
            cause = f"{self._name(k)} grows without bound (it has reached {y[k]:.3g})"
        else:
            state = ", ".join(f"{self._name(k)} = {value:.3g}" for k, value in enumerate(y[:6]))
            cause = f"the rate is singular or undefined just past {state}"
        return f"{cause}, before the last reading at t = {self._end:.6g}"

    def _name(self, index: int) -> str:
        model = self._system.model
        column, state = divmod(index, len(model.states))
        name = model.states[state]
        return f"∂{name}/∂{model.parameters[column - 1].name}" if column else name

    def _failure(self, t: float, cause: str) -> NoReferenceError:
        return NoReferenceError(f"the solution fails at t = {self._origin + t:.6g}: {cause}")


def _bracket(
    sides: Callable[[float, Array], Array],
    solution: Callable[[float], Array],
    left: tuple[float, Array],
    right: tuple[float, Array],
) -> tuple[tuple[float, Array], tuple[float, Array]]:
    """Points just before and just after a switch within a step."""
    start = sides(*left)
    for _ in range(50):
        t = (left[0] + right[0]) / 2
        if not left[0] < t < right[0]:
            break
        middle = (t, solution(t))
        left, right = (middle, right) if (sides(*middle) == start).all() else (left, middle)
    return left, right
