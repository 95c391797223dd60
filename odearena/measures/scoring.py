"""From a backend's answer and the reference's to errors, a status and its cause."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from odearena.base.errors import (
    NoReferenceError,
    SolverError,
    UnavailableError,
    UnsupportedError,
    one_line,
)
from odearena.fitting.search import Ending, Fit
from odearena.measures.references import GradientCheck
from odearena.model.arrays import Array, require_finite
from odearena.model.baselines import Baselines
from odearena.model.experiment import Experiment, resampled
from odearena.model.graph import Graph
from odearena.model.likelihood import loss_scale
from odearena.model.problem import Problem
from odearena.model.structure import positions
from odearena.model.timed_switches import timed_switches
from odearena.model.vectorised import vectorised
from odearena.programs.contract import Backend
from odearena.reference.at_guess import AtGuess
from odearena.reference.misfit import misfit_of
from odearena.reference.optimum import Optimum, at_bounds, distance, refine
from odearena.reference.solver import ReferenceSolver
from odearena.store.measurement import Outcome

LARGEST_GAP = 0.01
LARGEST_NETWORK_GAP = 0.05
States = Callable[[Experiment], Array]  # at the experiment's rows

_POINTS = 1000
_LEAST_SHARE = 1e-6  # the tol by which an entry of the gradient matters at any looser one
_AS_LIKELY = 0.005  # in the log-likelihood, which is a tenth of a standard error
_LEAST_SIZE = 1e-3  # of a typical experiment's outputs, against which a smaller one's error is set


@dataclass(frozen=True)
class Score:
    errors: dict[str, float | None]
    complaint: str  # empty if the answer is accurate enough
    stopped_short: bool = False  # a solver's fit ended away from the optimum, with steps to spare
    cause: str = ""  # of the complaint, if one is known
    # What is furthest off and by how much, beyond the reference's own error. A tighter tolerance
    # may lessen it.
    furthest: tuple[str, float] = ("", 0.0)
    # A complaint about an entry of the gradient that is missing, whatever tol is.
    overlooked: str = ""


def score_outputs(problem: Problem, reference: AtGuess, outputs: Array, tol: float) -> Score:
    at_readings = outputs[problem.weights > 0]
    require_finite("solution", at_readings)
    error, reference_error = reference.outputs.error(at_readings), reference.outputs.own_error
    errors: dict[str, float | None] = {"solution_error": error, "error_floor": reference_error}
    return _judged(errors, tol, solution=(error, reference_error))


def errors_by_experiment(problem: Problem, reference: AtGuess, at_readings: Array) -> Array:
    """Two rows: each experiment's error in its outputs, and the reference's own."""
    counts = [np.count_nonzero(each.weights) for each in problem.experiments]
    right, starts = reference.outputs, np.cumsum(counts) - counts
    sizes, gaps = np.hypot.reduceat(
        np.abs([right.value, at_readings - right.value]), starts, axis=1
    )
    sizes = np.maximum(sizes, _LEAST_SIZE * right.norm / len(counts) ** 0.5)
    return np.array([gaps / sizes, right.own_error * right.norm / sizes])


def score_worst_experiment(
    problem: Problem, reference: AtGuess, outputs: Array, tol: float
) -> Score:
    at_readings = outputs[problem.weights > 0]
    require_finite("solution", at_readings)
    each = errors_by_experiment(problem, reference, at_readings)
    error, own = each[:, worst := int(each[0].argmax())].tolist()
    score = _judged({"solution_error": error, "error_floor": own}, tol, solution=(error, own))
    where = f"in experiment {problem.experiments[worst].name}"
    return replace(score, complaint=score.complaint and f"{where}, {score.complaint}")


def score_gradient(
    reference: AtGuess | GradientCheck, loss: float, gradient: Array, tol: float
) -> Score:
    require_finite("loss or its gradient", loss, gradient)
    error, reference_error = reference.gradient.error(gradient), reference.gradient.own_error
    loss_error = reference.loss.error(loss)
    errors: dict[str, float | None] = {
        "gradient_error": error,
        "loss_error": loss_error,
        "error_floor": reference_error,
        "loss": float(loss),
    }
    return _judged(
        errors, tol, gradient=(error, reference_error), loss=(loss_error, reference.loss.own_error)
    )


def score_whole_gradient(
    problem: Problem, reference: AtGuess, loss: float, gradient: Array, tol: float
) -> Score:
    """An entry that is missing is off by all of itself."""
    found = score_gradient(reference, loss, gradient, tol)
    if not (missing := overlooked(problem, reference, gradient, tol)):
        return replace(found, overlooked=overlooked(problem, reference, gradient, _LEAST_SHARE))
    complaint = "; ".join(filter(None, [found.complaint, missing]))
    furthest = ("gradient", max(found.furthest[1], 1.0))
    return replace(found, complaint=complaint, furthest=furthest, overlooked=missing)


def overlooked(problem: Problem, reference: AtGuess, gradient: Array, tol: float) -> str:
    """A complaint, if a parameter that matters has no gradient, however small the error."""
    right = reference.gradient
    matters = np.abs(right.value * right.units) / right.norm > 10 * max(tol, right.own_error)
    missing = np.flatnonzero(matters & (np.abs(gradient) < 1e-6 * np.abs(right.value)))
    if not len(missing):
        return ""
    return (
        f"it finds no gradient by {problem.parameters[missing[0]].name}, where the reference has "
        f"{right.value[missing[0]]:.2g}"
    )


def worst_of(scores: Sequence[Score], error: str) -> Score:
    """Of several points, by that error. Every other error is the largest too."""
    worst = max(scores, key=lambda each: (each.complaint != "", each.errors[error]))
    largest = {
        name: max(each.errors[name] or 0.0 for each in scores)
        for name in worst.errors
        if name.endswith("_error")
    }
    furthest = max((each.furthest for each in scores), key=lambda each: each[1])
    missing = max(each.overlooked for each in scores)
    return replace(worst, errors=worst.errors | largest, furthest=furthest, overlooked=missing)


def error_limit(tol: float) -> float:
    return min(1e4 * tol, 0.1)


def _judged(errors: dict[str, float | None], tol: float, **parts: tuple[float, float]) -> Score:
    """Each part has its error and the reference's own."""
    real = [(what, error) for what, (error, own) in parts.items() if error > own]
    limit = error_limit(tol)
    complaints = (
        f"the {what} is off by {error:.1e}, over the limit of {limit:.0e}"
        for what, error in real
        if error > limit
    )
    furthest = max(real, key=lambda each: each[1], default=("", 0.0))
    return Score(errors, next(complaints, ""), furthest=furthest)


def fairest_optimum(problem: Problem, optimum: Optimum, fit: Fit) -> Optimum:
    """The reference's, unless the fit has led to another minimum that is as low or lower."""
    gap = distance(problem, fit.parameters, optimum.parameters, optimum.identifiable)
    scale = loss_scale(problem, optimum.loss)
    negligible = 1e-8 * loss_scale(problem, fit.history[0].loss)
    if gap is None or gap <= LARGEST_GAP or fit.loss > optimum.loss + 1e-3 * scale + negligible:
        return optimum
    try:
        other = refine(problem, [fit.parameters])
    except NoReferenceError:
        return optimum
    return other if other.loss <= optimum.loss + 1e-6 * scale + 1e-4 * negligible else optimum


def _fit_errors(problem: Problem, optimum: Optimum, fit: Fit) -> dict[str, float | None]:
    return {
        "optimum_gap": distance(problem, fit.parameters, optimum.parameters, optimum.identifiable),
        "recovery_error": distance(problem, fit.parameters, problem.truth, optimum.identifiable),
        "error_floor": optimum.own_error,
    }


def score_network_fit(problem: Problem, optimum: Optimum, fit: Fit) -> Score:
    errors = _fit_errors(problem, optimum, fit)
    gap = errors["optimum_gap"]
    variance = Baselines.of(problem).flat
    # Its parameters mean nothing then, however near they happen to lie.
    if not fit.loss <= 2 * optimum.loss + 0.01 * variance:
        return Score(
            errors,
            f"the network does not fit the data: its RMS residual is {fit.loss**0.5:.3g}, the "
            f"data's own spread is {variance**0.5:.3g}, and the model can reach "
            f"{optimum.loss**0.5:.3g}; its inputs may miss the data's time scale, so try the "
            "default preset, more --harmonics or more --epochs",
        )
    if gap is None or gap <= LARGEST_NETWORK_GAP:
        return Score(errors, missed_signal(problem, fit))
    return Score(
        errors,
        f"the network follows the data, but its parameters are {100 * gap:.3g}% from the optimum; "
        "try more --epochs or a higher --physics-weight",
    )


def score_fit(problem: Problem, optimum: Optimum, fit: Fit, cause: str = "") -> Score:
    """`cause` is a known fault of the backend's gradient on this problem."""
    errors = _fit_errors(problem, optimum, fit)
    gap = errors["optimum_gap"]
    if gap is None:  # nothing scored is identifiable, so only the loss can be judged
        allowed = LARGEST_GAP * optimum.loss + 1e-8 * fit.history[0].loss
        allowed = _AS_LIKELY if problem.is_likelihood else allowed
        reached, how_far = abs(fit.loss - optimum.loss) <= allowed, "away"
    else:
        reached, how_far = gap <= LARGEST_GAP, f"{100 * gap:.3g}%"
        # A parameter that the data hardly determine can be far off at no cost in likelihood.
        reached |= problem.is_likelihood and abs(fit.loss - optimum.loss) <= _AS_LIKELY
    missed = missed_signal(problem, fit)
    if reached:
        return Score(errors, missed)
    out_of_steps = fit.ending is Ending.OUT_OF_STEPS
    if cause:
        advice = cause
    elif out_of_steps:
        advice = "give it more --steps"
    elif name := _left_at_guess(problem, optimum, fit):
        advice = (
            f"{name} stayed at its guess, where the reference reaches "
            f"{problem.named(optimum.parameters)[name]:.7g}"
        )
    else:
        advice = ""
    return Score(
        errors,
        f"the fit ended {how_far} from the optimum (loss {fit.loss:.4g} against "
        f"{optimum.loss:.4g}) when {fit.stop}"
        f"{', with residuals as large as the signal' * bool(missed)}"
        + f"; {advice}"
        * bool(advice),
        stopped_short=not out_of_steps,
        furthest=("", 0.0) if out_of_steps else ("fit", gap or 1.0),
    )


def _left_at_guess(problem: Problem, optimum: Optimum, fit: Fit) -> str:
    """A parameter that should have moved, and that no bound held."""
    moved, wanted = np.abs([fit.parameters, optimum.parameters] - problem.guess) / problem.sizes
    left = (moved < 1e-9) & (wanted > LARGEST_GAP) & ~at_bounds(problem, problem.guess)
    return problem.parameters[left.argmax()].name if left.any() else ""


def missed_signal(problem: Problem, fit: Fit) -> str:
    """A complaint, if the fit is little better than a flat line."""
    baselines, loss = misfit_of(problem, fit)
    if not baselines.misses_the_signal(loss):
        return ""
    return (
        f"its residuals are as large as the signal (RMS {loss**0.5:.3g}, against "
        f"{baselines.flat**0.5:.3g} for a flat line), so the model does not follow the data; try "
        "another guess, --starts in `odearena fit`, or another model"
    )


def outcome_of(error: BaseException) -> Outcome:
    """The row for a measurement that raised."""
    message = " ".join(str(error).split())
    if isinstance(error, UnsupportedError):
        return Outcome("unsupported", message)
    if isinstance(error, UnavailableError | ModuleNotFoundError):
        return Outcome("unavailable", message)
    if isinstance(error, NoReferenceError):
        return Outcome("failed", f"there is no reference to score against: {message}")
    return Outcome("failed", message if isinstance(error, SolverError) else one_line(error))


def unfollowed_switch(problem: Problem, backend: Backend) -> str:
    if backend.fitted_switches or not timed_switches(problem.model, problem.experiments[0]):
        return ""
    return (
        "the rate jumps at a fitted time, and this backend has no way to be told of that switch, "
        "so its gradient leaves the switch's movement out"
    )


def explained(failure: str, problem: Problem) -> str:
    """A library can say only that it met a NaN, and guess why. The graph may know."""
    if not (re.search("not finite|gave up|shrank|limit of", failure) and _starts_singular(problem)):
        return failure
    return (
        f"{failure.partition(';')[0]}; the rate is singular at the start, where it divides by zero "
        "or takes a root or a fitted power of zero, so its derivative there is not finite; write "
        "the term in a form that stays finite, as x^2/(K^2 + x^2) does, or start just above zero"
    )


def _starts_singular(problem: Problem) -> bool:
    model = problem.model
    graph = Graph(model.nodes)
    terms = [node for node in graph.needed(model.rate_nodes) if graph.nodes[node].args]
    if any(graph.nodes[node].op == "where" for node in terms):  # it may lie in the other branch
        return False
    zeros = [graph.nodes[node].args[0] for node in terms if _is_steep(graph, node)]
    function = vectorised(graph, [*terms, *zeros], "t, y, u, p")
    initial = model.in_numpy(model.initial_nodes, "t, u, p")
    count = sum(graph.nodes[node].size for node in terms)
    for each in problem.experiments if terms else ():
        t, p = each.times[0], each.own(problem.guess)
        values = function(t, initial(t, each.inputs[0], p), each.levels[0], p)
        if not np.isfinite(values).all() or not values[count:].all():
            return True
    return False


def _is_steep(graph: Graph, node: int) -> bool:
    """Whether its slope is not finite where its first argument is zero."""
    op, args, *_ = graph.nodes[node]
    return op == "sqrt" or (op == "power" and (graph.value(args[1]) or 0) < 1)


def solved(problem: Problem, p: Array) -> States:
    """The model's own trajectory at these parameters."""
    solver = cache(lambda: ReferenceSolver(problem))
    return lambda experiment: solver().states(experiment, p)


def outputs_of(problem: Problem, experiment: Experiment, states: States, p: Array) -> Array:
    outputs = problem.model.in_numpy(problem.model.output_nodes, "t, y, u, p", rows=True)
    t, u = experiment.times[experiment.rows], experiment.inputs[experiment.rows]
    return np.asarray(outputs(t, states(experiment), u, experiment.own(p)))


def trajectory_errors(
    problem: Problem, states: States, p: Array, target: Array
) -> dict[str, float | None]:
    """Against the model's trajectory at the parameters `target`."""
    model, true_states = problem.model, solved(problem, target)
    squares, drifts = [], []
    for experiment in problem.experiments:
        y = states(dense := resampled(experiment, _POINTS))
        squares.append(np.mean((y - true_states(dense))[:, positions(model)] ** 2))
        if model.energy_node is not None:
            function = model.in_numpy((model.energy_node,), "t, y, u, p", rows=True)
            energy = function(
                dense.times[dense.rows], y, dense.inputs[dense.rows], experiment.own(p)
            )[:, 0]
            drifts.append(float((energy - np.minimum.accumulate(energy)).max()))
    rmse = float(np.sqrt(np.mean(squares)))
    return {"trajectory_rmse": rmse, "energy_drift": max(drifts, default=None)}
