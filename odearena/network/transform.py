"""From the raw values that Adam moves to the model's parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from odearena.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.problem import Parameter


class Transform:
    """guess × exp(raw) for a parameter that is kept positive, and else guess + size × raw.

    Either way a step means the same in any units. With `softplus` it is log(1 + exp(raw)).
    """

    def __init__(self, parameters: Sequence[Parameter], *, softplus: bool) -> None:
        self._softplus = softplus
        self._guess = np.array([each.guess for each in parameters])
        self._log = np.array([each.log or 0 <= each.lower < each.guess for each in parameters])
        # From the guess alone, since a checkpoint's raw values must keep their meaning.
        self._sizes = np.array([abs(each.guess) or 1.0 for each in parameters])
        if softplus and (self._guess <= 0).any():
            name = parameters[int(np.argmin(self._guess))].name
            raise UnsupportedError(f"softplus needs a guess above 0 for {name}; use --no-softplus")
        self.start = self._raw(self._guess)
        self.lower = self._raw(np.array([each.lower for each in parameters]))
        self.upper = self._raw(np.array([each.upper for each in parameters]))

    def function(
        self, xp: Any, place: Callable[[Array], Any], part: slice = slice(None)
    ) -> Callable[[Any], Any]:
        if self._softplus:
            return lambda raw: xp.logaddexp(raw, xp.zeros_like(raw))
        constants = (self._guess, self._log.astype(float), self._sizes * ~self._log)
        guess, log, size = (place(array[part]) for array in constants)
        return lambda raw: guess * xp.exp(log * raw) + size * raw

    def _raw(self, p: Array) -> Array:
        positive = np.maximum(p, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._softplus:
                return np.asarray(positive + np.log(-np.expm1(-positive)))
            raw: Array = np.where(
                self._log, np.log(positive / self._guess), (p - self._guess) / self._sizes
            )
        return raw
