"""The optimisers. Their stopping rules are free of the data's units, and all keep to the bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from odearena.base.errors import SolverError
from odearena.fitting.adam import adam_move
from odearena.fitting.search import Differentiable, Ending, Fit, Iterate, Search
from odearena.model.arrays import Array
from odearena.model.model import Parameter

DEFAULT_STEPS = {"lbfgs": 500, "least-squares": 200, "gd": 1000, "adam": 1000}
DEFAULT_RATES = {"gd": 0.01, "adam": 0.01}
_MOST_HALVINGS = 20
_QUIET_TRIALS = 3
_SCORING_STEPS = 25


@dataclass(frozen=True)
class Optimizer:
    """An optimiser by its name, with its most steps and any learning rate."""

    name: str
    steps: int
    lr: float | None = None

    @property
    def needs_jacobian(self) -> bool:
        return self.name == "least-squares"


def minimise(
    objective: Differentiable,
    parameters: Sequence[Parameter],
    optimizer: Optimizer,
    tol: float,
    start: Array | None = None,
    unseen: int = 0,
    on_iterate: Callable[[Iterate], None] | None = None,
) -> Fit:
    """Minimises the objective within the bounds, from `start` or else from the guess.

    `tol` is the tolerance to which the objective is solved, which tells the optimiser when to
    stop. `unseen` is the number of directions that the data are known not to see. `on_iterate` is
    told of each iteration.
    """
    if start is None:
        start = np.array([parameter.guess for parameter in parameters])
    steps = optimizer.steps
    with np.errstate(over="ignore"):  # a wild trial step is found out by its result
        if optimizer.lr is not None:
            # A published learning rate refers to the plain parameters, or to their logarithms.
            search = Search(objective, parameters, np.ones(len(parameters)), start, on_iterate)
            descend = adam if optimizer.name == "adam" else gradient_descent
            return search.finish(descend(search, steps, optimizer.lr), steps)
        sizes = np.array([parameter.size for parameter in parameters])
        search = Search(objective, parameters, sizes, start, on_iterate)
        if not optimizer.needs_jacobian:
            ending = lbfgs(search, steps, tol)
        elif search.likelihood:
            ending = scoring(search, steps, tol, unseen)
        else:
            ending = least_squares(search, steps, tol, unseen)
        return search.finish(ending, steps)


def gradient_descent(search: Search, steps: int, lr: float) -> Ending:
    return _descend(search, steps, lambda gradient, _: lr * gradient)


def adam(search: Search, steps: int, lr: float) -> Ending:
    moments = np.zeros((2, len(search.start)))
    return _descend(search, steps, lambda gradient, step: lr * adam_move(moments, gradient, step))


def _descend(search: Search, steps: int, move_for: Callable[[Array, int], Array]) -> Ending:
    """Takes all the steps. `move_for` gives what to subtract, from the gradient and the step."""
    x = search.start
    loss, gradient = search.loss_and_gradient(x)
    search.record(x, loss)
    for step in range(1, steps + 1):
        move = move_for(gradient, step)
        for halvings in range(_MOST_HALVINGS + 1):  # from where the solver fails, it steps back
            trial = np.clip(x - move / 2**halvings, search.lower, search.upper)
            try:
                loss, gradient = search.loss_and_gradient(trial)
                break
            except SolverError as error:
                if halvings == _MOST_HALVINGS:
                    raise SolverError(
                        f"step {step} failed, so --lr may be too high: {error}"
                    ) from None
        x = trial
        search.record(x, loss)
    return Ending.OUT_OF_STEPS


class _SettledError(Exception):
    """Ends L-BFGS-B from inside a line search, where its callback has no say."""


def lbfgs(search: Search, steps: int, tol: float) -> Ending:
    """Runs L-BFGS-B until three trial points in a row lie within 10 × tol of the best so far.

    Closer in, a line search sees only the solver's noise, and would spend dozens of solves on it.
    """
    first_loss, first_gradient = search.loss_and_gradient(search.start)
    search.record(search.start, first_loss)
    # In this unit of loss the first trial step has length 1, whatever the data are measured in.
    unit = math.hypot(*first_gradient) or 1.0
    # A likelihood's zero is arbitrary, so its rise is set against its number of readings too.
    size = abs(first_loss) + (search.likelihood.count if search.likelihood else 0)
    quiet_move = min(10 * tol, 1e-4)
    quiet_trials = 0

    def evaluate(x: Array) -> tuple[float, Array]:
        nonlocal quiet_trials
        if (x == search.start).all():
            return first_loss / unit, first_gradient / unit
        is_quiet = search.relative_move(search.best_x, x) <= quiet_move
        quiet_trials = quiet_trials + 1 if is_quiet else 0
        if quiet_trials == _QUIET_TRIALS:
            raise _SettledError
        try:
            loss, gradient = search.loss_and_gradient(x)
        except SolverError:
            loss = np.inf
        if loss - first_loss > 1e3 * size:
            # Against a wall this steep, or infinite, interpolation would give a step of nothing.
            return (first_loss + size) / unit, np.zeros_like(x)
        return loss / unit, gradient / unit

    def record(intermediate_result: optimize.OptimizeResult) -> None:
        search.record(intermediate_result.x, intermediate_result.fun * unit)

    try:
        result = optimize.minimize(
            evaluate,
            search.start,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(search.lower, search.upper),
            callback=record,
            options={"maxiter": steps, "maxfun": 20 * steps + 20, "ftol": 0, "gtol": 0},
        )
    except _SettledError:
        return Ending.SETTLED
    if result.nit >= steps:
        return Ending.OUT_OF_STEPS
    return Ending.SETTLED if result.success else Ending.NO_DESCENT


def least_squares(search: Search, steps: int, tol: float, unseen: int) -> Ending:
    """Runs SciPy's trust region until a step is below tol, relative to the scaled parameters.

    A zero residual is added for each parameter, to go with the rows that `_anchors` adds.
    """
    latest_x = search.start
    latest_residuals, latest_jacobian = search.residuals_and_jacobian(latest_x)
    unit = float(np.linalg.norm(latest_residuals)) or 1.0
    # SciPy sizes its first trust region by |x0|, which says nothing when x0 is near 0.
    origin = search.start - 1

    def residuals(shifted: Array) -> Array:
        nonlocal latest_x, latest_residuals, latest_jacobian
        x = shifted + origin
        if not np.allclose(x, latest_x, rtol=1e-15, atol=1e-16):
            try:
                latest_residuals, latest_jacobian = search.residuals_and_jacobian(x)
            except SolverError:  # infinite residuals shrink the trust region
                return np.full(len(latest_residuals) + len(x), np.inf)
            latest_x = x
        return np.append(latest_residuals / unit, np.zeros_like(x))

    def jacobian(_: Array) -> Array:
        # SciPy asks for it at the start and at each accepted point, straight after the residuals.
        search.record(latest_x, search.loss_of(latest_residuals))
        slopes = latest_jacobian / unit
        anchors = _anchors(slopes, np.clip(10 * tol, 1e-7, 1e-4), unseen)
        search.anchored_counts.append(int(anchors.any(axis=1).sum()))
        return np.vstack([slopes, anchors])

    with np.errstate(divide="ignore", invalid="ignore"):  # SciPy's, where the Jacobian is zero
        result = optimize.least_squares(
            residuals,
            search.start - origin,
            jacobian,
            bounds=(search.lower - origin, search.upper - origin),
            xtol=min(tol, 1e-5),
            ftol=None,
            gtol=1e-15,
            max_nfev=steps + 1,
        )
    return Ending.SETTLED if result.success else Ending.OUT_OF_STEPS


def scoring(search: Search, steps: int, tol: float, unseen: int) -> Ending:
    """Runs Fisher's scoring, and then L-BFGS if that has not settled soon.

    Fisher's information leaves out the residuals' own curvature. Where that is most of it, along a
    parameter that the data hardly determine, scoring crawls and L-BFGS does not.
    """
    ending = least_squares(search, min(steps, _SCORING_STEPS), tol, unseen)
    if ending is not Ending.OUT_OF_STEPS or steps <= _SCORING_STEPS:
        return ending
    search.start = search.best_x
    return lbfgs(search, steps - _SCORING_STEPS, tol)


def _anchors(jacobian: Array, least_seen: float, unseen: int) -> Array:
    """Returns rows that keep a step out of the directions that the data cannot see.

    Those are the last `unseen` singular directions, and any whose value is below `least_seen`.
    Without them a trust region walks along g/L = constant, say, until the parameters overflow.
    """
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths = np.where(lengths > 0, lengths, 1.0)
    padded = np.vstack([jacobian / lengths, np.zeros((len(lengths), len(lengths)))])
    _, singular, directions = np.linalg.svd(padded, full_matrices=False)
    singular[len(singular) - unseen :] = 0
    is_unseen = singular < least_seen
    return np.asarray(is_unseen[:, None] * directions * lengths)
