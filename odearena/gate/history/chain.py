"""Joins the ratios between pairs of commits into one curve, and finds its steps and its creep.

A ratio measures the difference of two commits' log times. Weighted least squares joins them all:
those between neighbours, those that skip a commit, and those against a release, which keep the
chain from drifting. Only ratios enter, so the machine may change from one to the next.

Within a Chain, commits are counted by their place in it, and increment k leads from place k to
place k + 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from odearena.gate.verdict import time_verdict
from odearena.model.arrays import Array, Indices
from odearena.stats.noise import RatioEstimate

# An unproven rise is worth a comparison of its own if it is this many usual errors large, and it
# ends at one of the RECENT latest commits.
_SUSPICIOUS_ERRORS = 1.5
RECENT = 5
# This much is taken off a stretch's score for each commit, so that of two stretches with the same
# rise the shorter wins. That keeps a step that is already marked out of a stretch's ends.
_TIE_BREAK = 1e-12


class Link(NamedTuple):
    """One comparison of a time, between two commits that are numbered in their order."""

    base: int
    head: int
    estimate: RatioEstimate
    risk: float  # at which the comparison called a time slower or faster
    usual_error: float  # the standard error without the allowance that few rounds get


class Shift(NamedTuple):
    """A step or a creep in the curve, between the commits with those numbers."""

    since: int
    at: int
    estimate: RatioEstimate
    is_creep: bool


class _Stretches(NamedTuple):
    """Stretches of a chain that rise beyond the threshold. Each array has an entry for each."""

    starts: Indices
    ends: Indices
    rises: Array  # the sum of their unmarked increments
    errors: Array  # the standard error of that sum
    scores: Array  # the rise over the square root of the length, which is largest for steady creep


def connected(links: Sequence[Link]) -> Iterator[list[Link]]:
    """Splits the links into groups that share no commit, so that no ratio leads between them."""
    if not links:
        return
    bases = np.array([link.base for link in links])
    heads = np.array([link.head for link in links])
    size = max(bases.max(), heads.max()) + 1
    graph = coo_array((np.ones(len(links)), (bases, heads)), shape=(size, size))
    _, labels = connected_components(graph, directed=False)
    for label in dict.fromkeys(labels[bases]):
        yield [link for link in links if labels[link.base] == label]


class Chain:
    """The curve of one time through a group of connected links.

    `limit` is the threshold as a ratio, and `risk` is the chance of a false mark at one commit.

    Attributes:
        commits: The numbers of its commits, in order.
        shifts: The steps and the creep that it has found.
        suspect: The two ends of a recent rise that is not proven, if there is one.
    """

    def __init__(self, links: Sequence[Link], limit: float, risk: float) -> None:
        self.commits = sorted({end for link in links for end in (link.base, link.head)})
        self._place_of = {commit: place for place, commit in enumerate(self.commits)}
        self._links = [
            link._replace(base=self._place_of[link.base], head=self._place_of[link.head])
            for link in links
        ]
        # For each increment that was measured directly, the latest link that did so.
        self._direct = {link.base: link for link in self._links if link.head == link.base + 1}
        self._limit = limit
        self._errors_for_proof = -float(ndtri(risk))
        self._levels, self._covariance = _least_squares(self._links, len(self.commits))
        self._is_unmarked = np.ones(len(self.commits) - 1, bool)  # for each increment
        self.suspect: tuple[int, int] | None = None
        self.shifts = [*self._steps(), *self._creep()]

    def between(self, since: int, at: int) -> RatioEstimate:
        """The time at one commit over that at another, according to the curve."""
        return self._contrast(self._place_of[since], self._place_of[at])

    def _contrast(self, i: int, j: int) -> RatioEstimate:
        covariance = self._covariance
        variance = max(covariance[i, i] + covariance[j, j] - 2 * covariance[i, j], 0)
        return RatioEstimate(
            float(self._levels[j] - self._levels[i]), math.sqrt(variance), math.inf
        )

    def _steps(self) -> Iterator[Shift]:
        """Marks the increments that are beyond the threshold by themselves.

        Where two neighbours were compared directly, that comparison has the last word.
        """
        for k in range(len(self.commits) - 1):
            if link := self._direct.get(k):
                estimate = link.estimate
                verdict = time_verdict(estimate, self._limit, link.risk)
                is_step = verdict in ("regressed", "improved")
            else:
                estimate = self._contrast(k, k + 1)
                noise = self._errors_for_proof * estimate.standard_error
                is_step = abs(estimate.mean) > max(math.log(self._limit), noise)
            if is_step:
                self._is_unmarked[k] = False
                yield Shift(self.commits[k], self.commits[k + 1], estimate, is_creep=False)

    def _creep(self) -> Iterator[Shift]:
        """Marks each proven rise beyond the threshold, net of what is already marked.

        Of overlapping stretches, it takes the one with the highest score first.
        """
        usual_errors = self._usual_errors()
        while (stretches := self._rising_stretches()) is not None:
            is_proven = self._are_proven(stretches)
            proven_scores = np.where(is_proven, stretches.scores, -np.inf)
            best = int(np.argmax(proven_scores))
            self._look_for_suspect(stretches, usual_errors, proven_scores[best])
            if not is_proven.any():
                return
            start = stretches.starts[best]
            end = stretches.ends[best]
            self._is_unmarked[start:end] = False
            estimate = RatioEstimate(
                float(stretches.rises[best]), float(stretches.errors[best]), math.inf
            )
            yield Shift(self.commits[start], self.commits[end], estimate, bool(end - start > 1))

    def _usual_errors(self) -> Array:
        """The standard error of each increment, without the allowance that few rounds get."""
        errors = [
            self._direct[k].usual_error
            if k in self._direct
            else self._contrast(k, k + 1).standard_error
            for k in range(len(self.commits) - 1)
        ]
        return np.array(errors)

    def _running_sum(self, increments: Array | float) -> Array:
        """At each place, the sum of a quantity over the unmarked increments before it."""
        return np.concatenate([[0], np.cumsum(np.where(self._is_unmarked, increments, 0.0))])

    def _rising_stretches(self) -> _Stretches | None:
        """All stretches whose unmarked increments add up to more than the threshold, if any do."""
        threshold = math.log(self._limit)
        levels = self._running_sum(np.diff(self._levels))
        largest_rise = np.max(levels - np.minimum.accumulate(levels))
        if largest_rise <= threshold:
            return None
        all_rises = levels - levels[:, None]  # at [i, j], from place i to place j
        starts, ends = np.nonzero(np.triu(all_rises > threshold))
        rises = all_rises[starts, ends]
        counts = self._running_sum(1.0)
        scores = rises / np.sqrt(counts[ends] - counts[starts]) - _TIE_BREAK * (ends - starts)
        return _Stretches(starts, ends, rises, self._errors_of_rises(starts, ends), scores)

    def _errors_of_rises(self, starts: Indices, ends: Indices) -> Array:
        """The standard error of the sum of the unmarked increments in each stretch."""
        of_increments = np.diff(np.diff(self._covariance, axis=0), axis=1)
        of_increments = of_increments * np.outer(self._is_unmarked, self._is_unmarked)
        # The covariance of the running sums, whose first is 0.
        of_sums = np.pad(of_increments.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        variances = of_sums[starts, starts] + of_sums[ends, ends] - 2 * of_sums[starts, ends]
        return np.asarray(np.sqrt(np.maximum(variances, 0)))

    def _are_proven(self, stretches: _Stretches) -> NDArray[np.bool_]:
        """A rise is proven if it is beyond the curve's noise, or a link of its ends shows it."""
        is_proven = stretches.rises > self._errors_for_proof * stretches.errors
        for link in self._links:
            has_no_mark = self._is_unmarked[link.base : link.head].all()
            if has_no_mark and time_verdict(link.estimate, self._limit, link.risk) == "regressed":
                is_proven |= (stretches.starts == link.base) & (stretches.ends == link.head)
        return is_proven

    def _look_for_suspect(
        self, stretches: _Stretches, usual_errors: Array, best_proven_score: float
    ) -> None:
        """Notes the likeliest recent creep that would explain more than any proven one does."""
        starts, ends, rises, errors, scores = stretches
        variances = self._running_sum(usual_errors**2)
        usual_noise = np.sqrt(variances[ends] - variances[starts])
        is_suspect = (
            (ends >= len(self.commits) - RECENT)
            & (ends - starts > 1)
            & (scores > best_proven_score)
            & (rises > _SUSPICIOUS_ERRORS * np.minimum(usual_noise, errors))
        )
        if is_suspect.any():
            strengths = rises / usual_noise - _TIE_BREAK * (ends - starts)
            best = np.argmax(np.where(is_suspect, strengths, -np.inf))
            self.suspect = self.commits[starts[best]], self.commits[ends[best]]


def _least_squares(links: Sequence[Link], count: int) -> tuple[Array, Array]:
    """The log time of each of `count` commits over that of the first, and their covariance."""
    normal_matrix = np.zeros((count, count))
    right_side = np.zeros(count)
    for link in links:
        weight = link.estimate.standard_error**-2
        normal_matrix[link.base, link.base] += weight
        normal_matrix[link.head, link.head] += weight
        normal_matrix[link.base, link.head] -= weight
        normal_matrix[link.head, link.base] -= weight
        right_side[link.base] -= weight * link.estimate.mean
        right_side[link.head] += weight * link.estimate.mean
    # Ratios fix the levels only up to a constant, so the first is held at 0.
    covariance = np.pad(np.linalg.inv(normal_matrix[1:, 1:]), ((1, 0), (1, 0)))
    return covariance @ right_side, covariance
