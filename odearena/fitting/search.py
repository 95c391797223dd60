"""What the optimisers share: coordinates to search in, and the record of a search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from odearena.base.errors import SolverError, one_line
from odearena.model.arrays import Array, require_finite
from odearena.model.likelihood import Likelihood
from odearena.model.model import Parameter

_SMALLEST = 1e-150  # of its unit
_Result = TypeVar("_Result")


class Differentiable(Protocol):
    """What the optimisers minimise. Its methods raise SolverError where they have no value."""

    @property
    def likelihood(self) -> Likelihood | None:
        """This is None if the loss is a mean square."""

    def loss_and_gradient(self, p: Array) -> tuple[float, Array]: ...

    def residuals_and_jacobian(self, p: Array) -> tuple[Array, Array]: ...


class Ending(Enum):
    """Why a search ended, in words that follow "it stopped because"."""

    SETTLED = "the parameters had settled"
    OUT_OF_STEPS = "its {steps} steps were used up"
    NO_DESCENT = "no step along the gradient lowered the loss"


class Iterate(NamedTuple):
    evaluations: int  # so far
    loss: float
    parameters: Array


@dataclass(frozen=True)
class Fit:
    """The result of a search, whose parameters are the best that it evaluated."""

    parameters: Array
    loss: float
    evaluations: int
    history: list[Iterate]  # the start, and then each iteration
    stop: str  # why it ended, to follow "it stopped because"
    ending: Ending | None = field(default=None, kw_only=True)  # a network's training has none
    widened: bool = field(default=False, kw_only=True)  # its horizon was widened step by step
    unseen: int = field(default=0, kw_only=True)  # directions that every step kept out of


class Search:
    """An objective in the coordinates x = p / unit, or log(p / unit) for a log parameter."""

    def __init__(
        self,
        objective: Differentiable,
        parameters: Sequence[Parameter],
        units: Array,
        start: Array,
        on_iterate: Callable[[Iterate], None] | None = None,
    ) -> None:
        self._on_iterate = on_iterate
        self._objective = objective
        self._units = units
        self.likelihood = objective.likelihood
        self._is_log = np.array([parameter.log for parameter in parameters])
        lower = np.array([parameter.lower for parameter in parameters])
        self._p_lower = np.where(self._is_log & (lower < 0), 0, lower)
        self._p_upper = np.array([parameter.upper for parameter in parameters])
        self.start = self._to_x(start)
        self.lower = self._to_x(self._p_lower)
        self.upper = self._to_x(self._p_upper)
        self.evaluations = 0
        self.anchored_counts: list[int] = []  # how many directions each step kept out of
        self.history: list[Iterate] = []
        self.best = Iterate(0, np.inf, start)
        self.best_x = self.start

    def loss_and_gradient(self, x: Array) -> tuple[float, Array]:
        p, dp_dx = self._visit(x)
        loss, gradient = self._evaluate(self._objective.loss_and_gradient, p)
        require_finite("loss or its gradient", loss, gradient)
        self._keep_if_best(x, loss, p)
        return loss, gradient * dp_dx

    def residuals_and_jacobian(self, x: Array) -> tuple[Array, Array]:
        p, dp_dx = self._visit(x)
        residuals, jacobian = self._evaluate(self._objective.residuals_and_jacobian, p)
        loss = self.loss_of(residuals)
        require_finite("loss or the Jacobian", loss, jacobian)
        self._keep_if_best(x, loss, p)
        return residuals, jacobian * dp_dx

    def loss_of(self, residuals: Array) -> float:
        """Returns the loss for which these residuals stand."""
        offset = self.likelihood.offset if self.likelihood else 0.0
        return float(residuals @ residuals) - offset

    def relative_move(self, x: Array, other: Array) -> float:
        """Returns a parameter's largest relative change. One near 0 counts as 1% of its unit."""
        sizes = np.where(self._is_log, 1.0, np.maximum(np.abs(x), 0.01))
        return float((np.abs(x - other) / sizes).max())

    def record(self, x: Array, loss: float) -> None:
        """Adds an iteration to the history."""
        self.history.append(Iterate(self.evaluations, float(loss), self._to_p(x)))
        if self._on_iterate:
            self._on_iterate(self.history[-1])

    def finish(self, ending: Ending, steps: int) -> Fit:
        """Returns the result. `steps` is the number that the optimiser was allowed."""
        return Fit(
            parameters=self.best.parameters,
            loss=self.best.loss,
            evaluations=self.evaluations,
            history=self.history,
            stop=ending.value.format(steps=steps),
            ending=ending,
            unseen=min(self.anchored_counts, default=0),
        )

    def _evaluate(self, function: Callable[[Array], _Result], p: Array) -> _Result:
        """Calls the objective, and turns an error after the first call into a SolverError.

        A backend that worked at the start has met a bad trial point, however it says so.
        """
        try:
            return function(p)
        except (SolverError, OSError, MemoryError):
            raise
        except Exception as error:
            if self.evaluations == 1:
                raise
            raise SolverError(one_line(error)) from error

    def _visit(self, x: Array) -> tuple[Array, Array]:
        """Counts an evaluation at x, and returns p and dp/dx there."""
        p = self._to_p(x)
        require_finite("next set of parameters", p)
        self.evaluations += 1
        return p, np.where(self._is_log, p, self._units)

    def _keep_if_best(self, x: Array, loss: float, p: Array) -> None:
        if loss < self.best.loss:
            self.best = Iterate(self.evaluations, loss, p)
            self.best_x = x.copy()

    def _to_x(self, p: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self._is_log, np.log(p / self._units), p / self._units)

    def _to_p(self, x: Array) -> Array:
        p = self._units * np.exp(x, where=self._is_log, out=x.astype(float))
        # Underflow to 0 would leave a log parameter with no logarithm to search on from.
        p = np.where(self._is_log, np.maximum(p, _SMALLEST * self._units), p)
        return np.clip(p, self._p_lower, self._p_upper)  # rounding must not cross a bound
