"""The brief features of a solution, and what a solver gets that steps over one of them.

A solver misses a stretch on which the rate leaves its course and returns to it, since nothing
before or after tells of that. Each such stretch is found by setting the rate inside it against a
parabola through the rate on both sides. The rate is taken along a smooth path between the stretch's
ends, so that it does not show what the feature itself has done to the state.

The effect of missing a feature comes from the linearised model. A strong one may saturate its
state, so there the model is solved again from where a step over the feature would end.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.polynomial.polynomial import polyvander
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from odearena.base.errors import NoReferenceError, ReferenceTimeoutError
from odearena.model.arrays import Array, Indices, norm
from odearena.reference.equations import ReadingPoints, StepEquations
from odearena.reference.integrate import Start
from odearena.reference.linearised import rows_of
from odearena.reference.sensitivity import Perturbation, Sensitivities
from odearena.reference.solver import ReferenceSolver
from odearena.reference.switches import at_origin
from odearena.reference.trajectory import Trajectory, epoch_of


class _Samples(NamedTuple):
    """The places at which the rate is evaluated, as shares of a stretch."""

    outside: Array
    inside: Array


_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # of the stretches that are tried, in steps
_WIDEST = 0.25  # of the record; a wider bump shows in any solver's estimate of its error
_MOST_SWITCHES = 8  # in one feature, as a trapezium written with abs, min and max has several
_CELLS = 128
_BESIDE = 0.3  # of a stretch, for which the rate is looked at on each side of it
# Those outside are uneven, so that a periodic rate does not look flat.
_GLANCE = _Samples(
    np.array([-_BESIDE, -0.14, -0.01, 1.01, 1.17, 1 + _BESIDE]), np.linspace(0.1, 0.9, 5)
)
_CLOSELY = _Samples(
    np.append(-np.geomspace(0.01, _BESIDE, 16), 1 + np.geomspace(0.01, _BESIDE, 17)),
    (np.arange(_CELLS) + 0.5) / _CELLS,
)
_STANDS_OUT = 30  # the least contrast of a feature
_STANDS_OUT_OF_A_SINE = 100  # one period, whose flanks are nearly a parabola, can reach 70
_WHOLE = 3000  # the contrast at which its tails no longer matter
_ROUNDING = 1e-12  # of the rate
_LEAST_EFFECT = 1e-10  # of a column's outputs, below which the reference cannot vouch for it
_MOST_FEATURES = 256  # of one experiment; the strongest are kept
_STRONG = 0.05  # of a state's peak
_LINEAR = 0.3  # the most that a feature may change ∫ ∂f/∂y dt by
_MOST_STRONG = 4  # of one experiment, that are solved for
_TOL = 1e-6
_NUMBERS_AT_ONCE = 2_000_000  # in one evaluation of the rate or in an experiment's effects


class BriefFeature(TypedDict):
    """What missing one feature does. It is a dictionary, so that the cache returns it unchanged."""

    experiment: int
    state: str  # whose rate has it
    time: float
    outputs: Array  # what missing it adds to each of that experiment's readings
    loss: float  # and to the loss


class _Stretch(NamedTuple):
    """Consecutive steps that hold the whole of one feature."""

    removal: Perturbation  # the change of the rate that cancels the feature
    time: float
    strengths: Array  # for each state, what the feature moves it by over its peak


def brief_features(solver: ReferenceSolver, trajectories: list[Trajectory]) -> list[BriefFeature]:
    """Returns the brief features of the trajectories, which are those of all the experiments."""
    with np.errstate(all="ignore"):  # a rate need not exist beside the solution
        return [
            feature
            for number, trajectory in enumerate(trajectories)
            for feature in _of_experiment(solver, number, trajectory)
        ]


def _of_experiment(
    solver: ReferenceSolver, number: int, trajectory: Trajectory
) -> Iterator[BriefFeature]:
    """Yields the features of one experiment that show in its readings, the strongest first."""
    equations = solver.equations
    weights = trajectory.experiment.weights
    stretches = list(_stretches(equations, trajectory))
    stretches.sort(key=lambda stretch: -stretch.strengths.max())
    stretches = stretches[: min(_MOST_FEATURES, max(_NUMBERS_AT_ONCE // weights.size, 1))]
    if not stretches:
        return
    at = trajectory.at_readings()
    true_outputs = equations.outputs.values(*at.without_data)
    outputs, losses = _when_missed(solver, trajectory, stretches, at, true_outputs)
    is_present = weights > 0
    sizes = np.abs(np.where(is_present, true_outputs, 0)).max(axis=0)
    for stretch, without_feature, loss in zip(stretches, outputs, losses, strict=True):
        effect = np.where(is_present, without_feature - true_outputs, 0)
        is_visible = (np.abs(effect) > _LEAST_EFFECT * sizes).any()
        if is_visible and np.isfinite(norm(effect[is_present])):
            yield BriefFeature(
                experiment=number,
                state=solver.problem.model.states[stretch.strengths.argmax()],
                time=stretch.time,
                outputs=effect[is_present],
                loss=float(np.nan_to_num(loss)),
            )


def _when_missed(
    solver: ReferenceSolver,
    trajectory: Trajectory,
    stretches: list[_Stretch],
    at: ReadingPoints,
    true_outputs: Array,
) -> tuple[Array, Array]:
    """Returns the outputs when each feature is missed, and what that adds to the loss."""
    equations = solver.equations
    outputs = np.tile(true_outputs, (len(stretches), 1, 1))
    losses = np.zeros(len(stretches))
    sensitivities = Sensitivities(equations, trajectory, at.t)
    tick = solver.ticker("the brief features", trajectory.experiment)
    for rows, changes in sensitivities.responses([stretch.removal for stretch in stretches], tick):
        true = ReadingPoints(*rows_of(at, rows))
        missed = true._replace(y=true.y + changes)
        outputs[:, rows] = equations.outputs.values(*missed.without_data)
        losses += _sum_of_terms(equations, missed)
        losses -= _sum_of_terms(equations, true)
    for k, stretch in enumerate(stretches[:_MOST_STRONG]):
        if not _saturates(equations, trajectory, stretch):
            continue
        states = _after_skipping(solver, trajectory, stretch)
        if states is not None:
            missed = at._replace(y=states)
            outputs[k] = equations.outputs.values(*missed.without_data)
            losses[k] = _sum_of_terms(equations, missed) - _sum_of_terms(equations, at)
    losses /= 2 if solver.problem.is_likelihood else solver.problem.reading_count
    return outputs, losses


def _saturates(equations: StepEquations, trajectory: Trajectory, stretch: _Stretch) -> bool:
    """Tells whether a state's own damping changes too much in the feature to be linearised."""
    first = stretch.removal.first
    after = stretch.removal.after
    if stretch.strengths.max() < _STRONG or not 0 < first < after < trajectory.step_count:
        return False
    steps = slice(first - 1, after)
    lengths = trajectory.lengths[steps]
    middles = trajectory.states(
        epoch_of(trajectory.experiment) + trajectory.starts[steps] + lengths / 2
    )
    rows, columns, entries = equations.rate.by_state
    slopes = entries(lengths / 2, middles, trajectory.u[steps], trajectory.p)
    is_damping = (rows == columns) & (stretch.strengths[rows] > 0)
    # Each step's damping is set against that of the step before the feature.
    changes = np.abs(slopes[1:] - slopes[0])[:, is_damping]
    return bool((lengths[1:] @ changes > _LINEAR).any())


def _after_skipping(
    solver: ReferenceSolver, trajectory: Trajectory, stretch: _Stretch
) -> Array | None:
    """Returns the states at the readings if the feature is stepped over, or None if that fails."""
    equations = solver.equations
    experiment = trajectory.experiment
    first = stretch.removal.first
    after = stretch.removal.after
    begins, ends = trajectory.starts[[first, after]]
    before = trajectory.y[first]
    # The rate at the end of the step before the feature carries on, damped as an implicit step is.
    at = at_origin(before, equations.with_origin(trajectory.u[first - 1], begins), trajectory.p)
    rate = equations.rate.values(*at)[0]
    rows, columns, entries = equations.rate.by_state
    damping = np.bincount(rows, -entries(*at)[0] * (rows == columns), len(before)).clip(min=0)

    def coasted(elapsed: Array) -> Array:
        return np.asarray(before + elapsed * rate / (1 + elapsed * damping))

    # The states that the feature cannot reach, through any chain of couplings, stay as they are.
    drives = sparse.csr_array(
        (np.ones(len(rows)), (columns, rows)), shape=(len(before), len(before))
    )
    sources = np.flatnonzero(stretch.strengths)
    is_reached = np.isfinite(dijkstra(drives, indices=sources, min_only=True))
    start = Start(ends, np.where(is_reached, coasted(ends - begins), trajectory.y[after]))
    try:
        rest = solver.solve_like(trajectory, experiment, _TOL, start)
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return None
    times = experiment.times[experiment.rows]
    elapsed = (times - epoch_of(experiment) - begins)[:, None]
    within = np.where(is_reached & (elapsed > 0), coasted(elapsed), trajectory.states(times))
    return np.where(elapsed > ends - begins, rest.states(times), within)


def _sum_of_terms(equations: StepEquations, at: ReadingPoints) -> Array:
    """Sums r² + 2 log σ over the readings."""
    columns = at.weights.shape[1]
    residuals, log_sigmas = np.split(equations.terms.values(*at), [columns], axis=-1)
    terms = residuals**2
    if log_sigmas.size:
        terms = terms + 2 * log_sigmas
    return np.asarray(np.where(at.weights > 0, at.weights * terms, 0).sum(axis=(-2, -1)))


def _stretches(equations: StepEquations, trajectory: Trajectory) -> Iterator[_Stretch]:
    """Finds the shortest stretch that holds the whole of each feature. No two overlap."""
    candidates = _candidates(equations, trajectory)
    samples = len(_GLANCE.outside) + len(_GLANCE.inside)
    at_once = max(_NUMBERS_AT_ONCE // (equations.rate.numbers_per_point * samples), 1)
    contrasts = np.zeros(len(candidates))
    for start in range(0, len(candidates), at_once):
        some = slice(start, start + at_once)
        _, by_state = _departures(equations, trajectory, candidates[some], _GLANCE)
        contrasts[some] = by_state.max(axis=1)
    # The highest contrast goes first, and among those that hold a whole feature the shortest.
    order = np.argsort(-np.minimum(contrasts, _WHOLE), kind="stable")
    standing_out = candidates[order[contrasts[order] > _STANDS_OUT]]
    is_taken = np.zeros(trajectory.step_count, bool)
    for first, last in standing_out.tolist():
        if is_taken[first : last + 1].any():
            continue
        if stretch := _measured(equations, trajectory, first, last):
            is_taken[first : last + 1] = True
            yield stretch


def _candidates(equations: StepEquations, trajectory: Trajectory) -> Indices:
    """Returns the first and last step of each stretch that may be a feature, the shortest first.

    Those lie between switches, or where the argument of a function sweeps past its scale. Every
    solver stops where an input switches, so none reaches over such a time. It sets out from there
    with short steps, and so sees what follows at once.
    """
    switches = 1 + np.flatnonzero(trajectory.mode_changes(equations.modes))
    pairs = [(switches[:-count], switches[count:] - 1) for count in range(1, _MOST_SWITCHES)]
    swept = np.append(0, np.cumsum(trajectory.argument_ranges))
    for length in _LENGTHS:
        steep = np.flatnonzero(swept[length:] - swept[:-length] > 1)
        pairs.append((steep, steep + length - 1))
    firsts, lasts = np.hstack(pairs)

    experiment = trajectory.experiment
    edges = experiment.times[experiment.edges] - epoch_of(experiment)
    segments = np.searchsorted(edges, trajectory.starts, side="right")
    widths = trajectory.ends[lasts] - trajectory.starts[firsts]
    time_since_edge = trajectory.starts[firsts] - edges[segments[firsts] - 1]
    can_be_missed = (
        (segments[firsts] == segments[lasts])
        & (time_since_edge >= _BESIDE * widths)
        & (widths <= _WIDEST * (edges[-1] - edges[0]))
    )
    order = np.argsort(widths, kind="stable")
    order = order[can_be_missed[order]]
    return np.column_stack([firsts[order], lasts[order]])


def _departures(
    equations: StepEquations, trajectory: Trajectory, stretches: Indices, samples: _Samples
) -> tuple[Array, Array]:
    """Returns how far the rate departs from its course inside each stretch, and the contrasts.

    The departures are by sample, stretch and state. A contrast is by stretch and state, and is the
    largest departure inside the stretch over the largest outside it.
    """
    firsts, lasts = stretches.T
    starts = trajectory.starts[firsts]
    widths = trajectory.ends[lasts] - starts

    # The smooth path is the parabola through the states at the start, the middle and the end.
    start = trajectory.y[firsts]
    end = trajectory.y[lasts] + trajectory.stages[lasts, -1]
    middle = trajectory.states(epoch_of(trajectory.experiment) + starts + widths / 2)
    shares = np.concatenate(samples)
    s = shares[:, None, None]
    y = start + s * (end - start) + 4 * s * (1 - s) * (middle - (start + end) / 2)
    t = np.outer(shares, widths)
    u = np.tile(trajectory.u[firsts], (len(shares), 1, 1))
    u[..., equations.modes] = equations.modes_at((t, y, u, trajectory.p))
    rates = equations.rate.values(t, y, u, trajectory.p)

    # The rate's course is the parabola that fits the samples outside best.
    outside = rates[: len(samples.outside)]
    to_parabola = polyvander(shares, 2) @ np.linalg.pinv(polyvander(samples.outside, 2))
    course = np.tensordot(to_parabola, outside, 1)
    misfits, departures = np.split(rates - course, [len(outside)])
    usual = (np.abs(misfits) + _ROUNDING * np.abs(outside)).max(axis=0)
    largest = np.abs(departures).max(axis=0)
    contrasts = np.where(np.isfinite(largest), largest / (usual + _ROUNDING * largest), 0.0)
    return departures, np.nan_to_num(contrasts)


def _measured(
    equations: StepEquations, trajectory: Trajectory, first: int, last: int
) -> _Stretch | None:
    """Measures a candidate on many points, and gives None if it proves to be no feature."""
    departures, contrasts = _departures(equations, trajectory, np.array([[first, last]]), _CLOSELY)
    least_contrast = _STANDS_OUT_OF_A_SINE if equations.features.nodes["sin"] else _STANDS_OUT
    departures = np.where(contrasts > least_contrast, departures, 0.0)[:, 0]
    if not departures.any():
        return None
    edges = np.append(trajectory.starts[first], trajectory.ends[first : last + 1])
    cell = (edges[-1] - edges[0]) / _CELLS
    gains = departures * cell  # what the feature adds to the state in each cell
    # The share of each cell that lies before each edge of a step.
    before = np.clip((edges[:, None] - edges[0]) / cell - np.arange(_CELLS), 0, 1)
    rates = np.diff(before, axis=0) @ gains / np.diff(edges)[:, None]
    peaks = trajectory.peaks[: equations.states]
    strengths = np.abs(gains).sum(axis=0) / np.where(peaks > 0, peaks, np.inf)
    # Its place is its centre of mass, since the steps around it need not lie evenly.
    weights = np.abs(departures[:, np.abs(departures).sum(axis=0).argmax()])
    centre = edges[0] + cell * np.average(np.arange(_CELLS) + 0.5, weights=weights)
    time = epoch_of(trajectory.experiment) + centre
    return _Stretch(Perturbation(first, -rates), float(time), strengths)
