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
from odearena.reference.equations import Equations
from odearena.reference.integrate import Start
from odearena.reference.linearised import rows_of
from odearena.reference.sensitivity import Push, Sensitivities
from odearena.reference.solver import ReferenceSolver
from odearena.reference.switches import point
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
_WHOLE = 3000  # the contrast at which its tails no longer matter
_ROUNDING = 1e-12  # of the rate
_LEAST_EFFECT = 1e-10  # of a column's outputs, below which the reference cannot vouch for it
_MOST_FEATURES = 256  # of one experiment; the strongest are kept
_STRONG = 0.05  # of a state's peak
_LINEAR = 0.3  # the most that a feature may change ∫ ∂f/∂y dt by
_MOST_STRONG = 4  # of one experiment, that are solved for
_TOL = 1e-6
_AT_ONCE = 2_000_000  # numbers, in one evaluation of the rate or in an experiment's effects


class BriefFeature(TypedDict):
    """A dictionary, so that it comes back from the cache as it went in."""

    experiment: int
    state: str  # whose rate has it
    time: float
    outputs: Array  # what missing it adds to each of that experiment's readings
    loss: float  # and to the loss


class _Stretch(NamedTuple):
    push: Push  # that cancels the feature
    time: float
    strengths: Array  # for each state, what the feature moves it by over its peak


def brief_features(solver: ReferenceSolver, trajectories: list[Trajectory]) -> list[BriefFeature]:
    """`trajectories` are those of all the experiments."""
    with np.errstate(all="ignore"):  # a rate need not exist beside the solution
        return [
            feature
            for number, trajectory in enumerate(trajectories)
            for feature in _of_experiment(solver, number, trajectory)
        ]


def _of_experiment(
    solver: ReferenceSolver, number: int, trajectory: Trajectory
) -> Iterator[BriefFeature]:
    equations = solver.equations
    problem = solver.problem
    experiment = trajectory.experiment
    found = sorted(_stretches(equations, trajectory), key=lambda each: -each.strengths.max())
    found = found[: min(_MOST_FEATURES, max(_AT_ONCE // experiment.weights.size, 1))]
    if not found:
        return
    at = trajectory.at_readings()
    right = equations.outputs.values(*at[:4])
    outputs = np.tile(right, (len(found), 1, 1))
    losses = np.zeros(len(found))
    sensitivities = Sensitivities(equations, trajectory, at[0])
    tick = solver.ticker("the brief features", experiment)
    for rows, changes in sensitivities.responses([each.push for each in found], tick):
        t, y, *others = rows_of(at, rows)
        outputs[:, rows] = equations.outputs.values(t, y + changes, *others[:2])
        losses += _sum_of_terms(equations, t, y + changes, *others)
        losses -= _sum_of_terms(equations, t, y, *others)
    for k, each in enumerate(found[:_MOST_STRONG]):
        if not _saturates(equations, trajectory, each):
            continue
        if (states := _after_skipping(solver, trajectory, each)) is not None:
            skipped = (at[0], states, *at[2:])
            outputs[k] = equations.outputs.values(*skipped[:4])
            losses[k] = _sum_of_terms(equations, *skipped) - _sum_of_terms(equations, *at)
    losses /= 2 if problem.is_likelihood else problem.reading_count
    present = experiment.weights > 0
    sizes = np.abs(np.where(present, right, 0)).max(axis=0)
    for each, without, loss in zip(found, outputs, losses, strict=True):
        effect = np.where(present, without - right, 0)
        if np.isfinite(norm(effect[present])) and (np.abs(effect) > _LEAST_EFFECT * sizes).any():
            yield BriefFeature(
                experiment=number,
                state=problem.model.states[each.strengths.argmax()],
                time=each.time,
                outputs=effect[present],
                loss=float(np.nan_to_num(loss)),
            )


def _saturates(equations: Equations, trajectory: Trajectory, stretch: _Stretch) -> bool:
    """Whether a state's own damping changes within the feature by too much to be linearised."""
    first = stretch.push.first
    after = stretch.push.after
    if stretch.strengths.max() < _STRONG or not 0 < first < after < len(trajectory.starts):
        return False
    steps = slice(first - 1, after)
    lengths = trajectory.ends[steps] - trajectory.starts[steps]
    middles = trajectory.states(
        epoch_of(trajectory.experiment) + trajectory.starts[steps] + lengths / 2
    )
    rows, columns, entries = equations.rate.by_state
    slopes = entries(lengths / 2, middles, trajectory.u[steps], trajectory.p)
    is_own = (rows == columns) & (stretch.strengths[rows] > 0)
    changes = np.abs(slopes[1:] - slopes[0])[:, is_own]
    return bool((lengths[1:] @ changes > _LINEAR).any())


def _after_skipping(
    solver: ReferenceSolver, trajectory: Trajectory, stretch: _Stretch
) -> Array | None:
    """The states at the readings if the feature is stepped over, or None if there are none."""
    equations = solver.equations
    experiment = trajectory.experiment
    first = stretch.push.first
    after = stretch.push.after
    begins, ends = trajectory.starts[[first, after]]
    before = trajectory.y[first]
    # The rate at the end of the step before the feature carries on, damped as an implicit step is.
    at = point(before, equations.moved(trajectory.u[first - 1], begins), trajectory.p)
    rate = equations.rate.values(*at)[0]
    rows, columns, entries = equations.rate.by_state
    damping = np.bincount(rows, -entries(*at)[0] * (rows == columns), len(before)).clip(min=0)

    def coasted(elapsed: Array) -> Array:
        return np.asarray(before + elapsed * rate / (1 + elapsed * damping))

    drives = sparse.csr_array((np.ones(len(rows)), (columns, rows)), shape=2 * before.shape)
    sources = np.flatnonzero(stretch.strengths)
    is_reached = np.isfinite(dijkstra(drives, indices=sources, min_only=True))
    start = Start(ends, np.where(is_reached, coasted(ends - begins), trajectory.y[after]))
    try:
        rest = solver.again(trajectory, experiment, _TOL, start)
    except ReferenceTimeoutError:
        raise
    except NoReferenceError:
        return None
    times = experiment.times[experiment.rows]
    elapsed = (times - epoch_of(experiment) - begins)[:, None]
    within = np.where(is_reached & (elapsed > 0), coasted(elapsed), trajectory.states(times))
    return np.where(elapsed > ends - begins, rest.states(times), within)


def _sum_of_terms(equations: Equations, *at: Array) -> Array:
    """Sums r² + 2 log σ over the readings."""
    weights = at[-1]
    residuals, log_sigmas = np.split(equations.terms.values(*at), [weights.shape[1]], axis=-1)
    terms = residuals**2 + (2 * log_sigmas if log_sigmas.size else 0)
    return np.asarray(np.where(weights > 0, weights * terms, 0).sum(axis=(-2, -1)))


def _stretches(equations: Equations, trajectory: Trajectory) -> Iterator[_Stretch]:
    """Finds the shortest stretch that holds the whole of each feature. No two overlap."""
    candidates = _candidates(equations, trajectory)
    at_once = max(_AT_ONCE // (equations.rate.width * sum(map(len, _GLANCE))), 1)
    contrasts = np.zeros(len(candidates))
    for start in range(0, len(candidates), at_once):
        some = slice(start, start + at_once)
        _, by_state = _departures(equations, trajectory, candidates[some], _GLANCE)
        contrasts[some] = by_state.max(axis=1)
    order = np.argsort(-np.minimum(contrasts, _WHOLE), kind="stable")
    is_taken = np.zeros(len(trajectory.starts), bool)
    for first, last in candidates[order[contrasts[order] > _STANDS_OUT]].tolist():
        if is_taken[first : last + 1].any():
            continue
        if stretch := _measured(equations, trajectory, first, last):
            is_taken[first : last + 1] = True
            yield stretch


def _candidates(equations: Equations, trajectory: Trajectory) -> Indices:
    """The first and last steps of stretches between switches, or where a function sweeps its scale.

    Every solver stops where an input switches, so none reaches over such a time. It sets out from
    there with short steps, and so sees what follows at once. The shortest come first.
    """
    modes = trajectory.u[:, equations.modes]
    switches = 1 + np.flatnonzero((modes[1:] != modes[:-1]).any(axis=1))
    pairs = [(switches[:-count], switches[count:] - 1) for count in range(1, _MOST_SWITCHES)]
    travelled = np.append(0, np.cumsum(trajectory.travel))
    for length in _LENGTHS:
        steep = np.flatnonzero(travelled[length:] - travelled[:-length] > 1)
        pairs.append((steep, steep + length - 1))
    firsts, lasts = np.hstack(pairs)
    experiment = trajectory.experiment
    edges = experiment.times[experiment.edges] - epoch_of(experiment)
    segments = np.searchsorted(edges, trajectory.starts, side="right")
    widths = trajectory.ends[lasts] - trajectory.starts[firsts]
    leads = trajectory.starts[firsts] - edges[segments[firsts] - 1]
    can_be_missed = (segments[firsts] == segments[lasts]) & (leads >= _BESIDE * widths)
    can_be_missed &= widths <= _WIDEST * (edges[-1] - edges[0])
    order = np.argsort(widths, kind="stable")
    order = order[can_be_missed[order]]
    return np.column_stack([firsts[order], lasts[order]])


def _departures(
    equations: Equations, trajectory: Trajectory, stretches: Indices, samples: _Samples
) -> tuple[Array, Array]:
    """The rate less its course, by sample, stretch and state, and the contrast by the last two.

    That is the largest departure inside the stretch over the largest outside it.
    """
    firsts, lasts = stretches.T
    starts = trajectory.starts[firsts]
    widths = trajectory.ends[lasts] - starts
    start = trajectory.y[firsts]
    end = trajectory.y[lasts] + trajectory.stages[lasts, -1]
    middle = trajectory.states(epoch_of(trajectory.experiment) + starts + widths / 2)
    shares = np.concatenate(samples)
    s = shares[:, None, None]
    y = start + s * (end - start) + 4 * s * (1 - s) * (middle - (start + end) / 2)
    t = np.outer(shares, widths)
    u = np.tile(trajectory.u[firsts], (len(shares), 1, 1))
    u[..., equations.modes] = equations.sides((t, y, u, trajectory.p))
    rates = equations.rate.values(t, y, u, trajectory.p)
    outside = rates[: len(samples.outside)]
    to_parabola = polyvander(shares, 2) @ np.linalg.pinv(polyvander(samples.outside, 2))
    misfits, departures = np.split(rates - np.tensordot(to_parabola, outside, 1), [len(outside)])
    usual = (np.abs(misfits) + _ROUNDING * np.abs(outside)).max(axis=0)
    largest = np.abs(departures).max(axis=0)
    contrasts = np.where(np.isfinite(largest), largest / (usual + _ROUNDING * largest), 0.0)
    return departures, np.nan_to_num(contrasts)


def _measured(
    equations: Equations, trajectory: Trajectory, first: int, last: int
) -> _Stretch | None:
    """Measures a candidate on many points, and gives None if it proves to be no feature."""
    departures, contrasts = _departures(equations, trajectory, np.array([[first, last]]), _CLOSELY)
    departures = np.where(contrasts > _STANDS_OUT, departures, 0.0)[:, 0]
    if not departures.any():
        return None
    edges = np.append(trajectory.starts[first], trajectory.ends[first : last + 1])
    cell = (edges[-1] - edges[0]) / _CELLS
    gains = departures * cell
    # The share of each cell that lies before each edge of a step.
    before = np.clip((edges[:, None] - edges[0]) / cell - np.arange(_CELLS), 0, 1)
    rates = np.diff(before, axis=0) @ gains / np.diff(edges)[:, None]
    peaks = trajectory.peaks[: equations.states]
    strengths = np.abs(gains).sum(axis=0) / np.where(peaks > 0, peaks, np.inf)
    time = epoch_of(trajectory.experiment) + (edges[0] + edges[-1]) / 2
    return _Stretch(Push(first, -rates), float(time), strengths)
