"""From ratios between pairs of commits to one curve, with its steps and its creep.

A ratio measures the difference of two commits' log times. Weighted least squares joins them all:
those between neighbours, those that skip a commit, and those against a release, which hold the
chain's drift. Only ratios enter, so the machine may change from one to the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from odearena.gate.judge import time_verdict
from odearena.model.arrays import Array, Indices
from odearena.stats.noise import Estimate

_CHANGED = ("regressed", "improved")
_SUSPICIOUS = 1.5  # usual errors, from which a rise is worth a comparison of its own
RECENT = 5  # commits, among which such a rise must end


class Link(NamedTuple):
    """One comparison, between commits that are numbered in their order."""

    base: int
    head: int
    estimate: Estimate
    risk: float
    usual_error: float  # without the allowance for an odd process, which few rounds cannot rule out


class Change(NamedTuple):
    since: int
    at: int
    estimate: Estimate
    is_creep: bool


def connected(links: Sequence[Link]) -> Iterator[list[Link]]:
    """Groups that share no commit, so that no ratio leads from one to another."""
    ends = np.array([link[:2] for link in links]).T
    graph = coo_array((np.ones(len(links)), (ends[0], ends[1])), shape=(ends.max() + 1,) * 2)
    labels = connected_components(graph, directed=False)[1]
    for label in dict.fromkeys(labels[ends[0]]):
        yield [link for link in links if labels[link.base] == label]


class Chain:
    """Of connected links. `limit` is the threshold, and `risk` that of a false mark at a commit."""

    def __init__(self, links: Sequence[Link], limit: float, risk: float) -> None:
        self.commits = sorted({end for link in links for end in link[:2]})
        self._place = {commit: k for k, commit in enumerate(self.commits)}
        self._links = [
            x._replace(base=self._place[x.base], head=self._place[x.head]) for x in links
        ]
        self._limit, self._sure = limit, -float(ndtri(risk))
        self._levels, self._covariance = _least_squares(self._links, len(self.commits))
        self._is_marked = np.zeros(len(self.commits), bool)  # the change that leads to each
        self.suspect: tuple[int, int] | None = None  # the ends of a recent rise that is unproven
        self.changes = [*self._steps(), *self._creep()]

    def between(self, since: int, at: int) -> Estimate:
        return self._contrast(self._place[since], self._place[at])

    def _contrast(self, i: int, j: int) -> Estimate:
        own = self._covariance
        variance = max(own[i, i] + own[j, j] - 2 * own[i, j], 0)
        return Estimate(float(self._levels[j] - self._levels[i]), math.sqrt(variance), math.inf)

    def _steps(self) -> Iterator[Change]:
        """Where two neighbours were compared, the latest such comparison has the last word."""
        direct = {link.head: link for link in self._links if link.head == link.base + 1}
        for k in range(1, len(self.commits)):
            estimate = direct[k].estimate if k in direct else self._contrast(k - 1, k)
            if k in direct:
                is_step = time_verdict(estimate, self._limit, direct[k].risk) in _CHANGED
            else:
                least = max(math.log(self._limit), self._sure * estimate.standard_error)
                is_step = abs(estimate.mean) > least
            if is_step:
                self._is_marked[k] = True
                yield Change(self.commits[k - 1], self.commits[k], estimate, is_creep=False)

    def _creep(self) -> Iterator[Change]:
        """Rises beyond the threshold, net of what is marked already.

        Of overlapping ones it takes the largest rise / √length, where a steady drift is likeliest.
        """
        usual = np.array(
            [self._contrast(k - 1, k).standard_error for k in range(1, len(self.commits))]
        )
        for link in (each for each in self._links if each.head == each.base + 1):
            usual[link.base] = link.usual_error
        while True:
            is_open = ~self._is_marked[1:]
            sums = np.concatenate([[0], np.cumsum(np.diff(self._levels) * is_open)])
            if np.max(sums - np.minimum.accumulate(sums)) <= math.log(self._limit):
                return
            rise = sums - sums[:, None]  # from the row's commit to the column's
            i, j = np.nonzero(np.triu(rise > math.log(self._limit)))
            lengths = np.concatenate([[0], np.cumsum(is_open)])
            rises, errors = rise[i, j], self._errors(is_open, i, j)
            # The last term keeps a marked step out of the ends.
            scores = rises / np.sqrt(lengths[j] - lengths[i]) - 1e-12 * (j - i)
            is_sure = rises > self._sure * errors
            for link in self._links:
                is_whole = lengths[link.head] - lengths[link.base] == link.head - link.base
                if is_whole and time_verdict(link.estimate, self._limit, link.risk) == "regressed":
                    is_sure |= (i == link.base) & (j == link.head)
            k = int(np.argmax(proven := np.where(is_sure, scores, -np.inf)))
            variances = np.concatenate([[0], np.cumsum(usual**2 * is_open)])
            noise = np.sqrt(variances[j] - variances[i])
            is_recent = (j >= len(sums) - RECENT) & (j - i > 1) & (scores > proven[k])
            if (is_suspect := is_recent & (rises > _SUSPICIOUS * np.minimum(noise, errors))).any():
                best = np.argmax(np.where(is_suspect, rises / noise - 1e-12 * (j - i), -np.inf))
                self.suspect = self.commits[i[best]], self.commits[j[best]]
            if not is_sure.any():
                return
            self._is_marked[i[k] + 1 : j[k] + 1] = True
            estimate = Estimate(float(rises[k]), float(errors[k]), math.inf)
            yield Change(self.commits[i[k]], self.commits[j[k]], estimate, bool(j[k] - i[k] > 1))

    def _errors(self, is_open: Array, i: Indices, j: Indices) -> Array:
        """Of the sums of the open changes from each i to its j."""
        changes = np.diff(np.diff(self._covariance, axis=0), axis=1) * np.outer(is_open, is_open)
        sums = np.pad(changes.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        return np.asarray(np.sqrt(np.maximum(sums[i, i] + sums[j, j] - 2 * sums[i, j], 0)))


def _least_squares(links: Sequence[Link], count: int) -> tuple[Array, Array]:
    """The log times over the first commit's, and their covariance."""
    normal, right = np.zeros((count, count)), np.zeros(count)
    for i, j, estimate, *_ in links:
        weight = estimate.standard_error**-2
        normal[i, i] += weight
        normal[j, j] += weight
        normal[i, j] -= weight
        normal[j, i] -= weight
        right[i] -= weight * estimate.mean
        right[j] += weight * estimate.mean
    covariance = np.pad(np.linalg.inv(normal[1:, 1:]), ((1, 0), (1, 0)))
    return covariance @ right, covariance
