"""Takes one step of an integrator of CasADi after another. Exported programs hold this code."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.programs.in_casadi.restarts import CasadiRestarts, as_function


@dataclass(frozen=True, eq=False, kw_only=True)
class CasadiFixedSteps(CasadiRestarts):
    """Cuts each gap between two times into equal steps, and chains them with `mapaccum`."""

    step: float  # the longest

    def one_step(self) -> Any:
        """Gives a function of y, the step's two ends, p, and its segment's start and inputs."""
        import casadi as ca

        integrator = self.for_grid((1.0,))
        kind = ca.SX if integrator.is_a("SXFunction") else ca.MX
        sizes = (self.state_count, 1, 1, self.parameter_count, 1, *[self.input_count] * 2)
        symbols = [kind.sym("x", size) for size in sizes]
        return ca.Function("step", symbols, [self.advance(integrator, *symbols)])

    def advance(self, integrator: Any, y: Any, start: Any, end: Any, p: Any, *inputs: Any) -> Any:
        import casadi as ca

        since, level, slope = inputs
        given = ca.vertcat(p, start, end - start, level + slope * (start - since), slope)
        return integrator(x0=y, p=given)["xf"]

    def __call__(self, experiment: Experiment, y0: Any, p: Any, levels: Any, slopes: Any) -> Any:
        import casadi as ca

        chain_of = cache(self.one_step().mapaccum)
        sizes = (1, self.state_count, self.input_count, self.parameter_count)
        jump = self.jump and as_function(self.jump, self.kind, *sizes)
        states = [y0]
        for k, (times, _, _) in enumerate(experiment.segments):
            y = states[-1][:, -1]
            if self.jump:
                y = jump(times[0], y, levels[:, k], p)  # type: ignore[misc]
            counts = np.ceil(np.diff(times) / self.step).astype(int)
            places = np.append(0, counts.cumsum())
            grid = np.interp(np.arange(places[-1] + 1), places, times)[None]
            chain = chain_of(int(places[-1]))
            ys = chain(y, grid[:, :-1], grid[:, 1:], p, times[0], levels[:, k], slopes[:, k])
            states.append(ys[:, (places[1:] - 1).tolist()])
        return ca.horzcat(*states)


@dataclass(frozen=True, eq=False, kw_only=True)
class CasadiSwitchingFixedSteps(CasadiFixedSteps):
    """Cuts each step again at every fitted switch. One outside it leaves a piece of no length."""

    switch_times: Function
    switch_count: int

    def symbols(self) -> list[Any]:
        """The rate has a further input for each switch, which tells whether that is past."""
        import casadi as ca

        *symbols, _, _ = super().symbols()
        count = self.input_count + self.switch_count
        return [*symbols, *(getattr(ca, self.kind).sym("x", count) for _ in range(2))]

    def advance(self, integrator: Any, y: Any, start: Any, end: Any, p: Any, *inputs: Any) -> Any:
        import casadi as ca

        since, level, slope = inputs
        zeros = np.zeros(self.switch_count)
        sizes = (1, self.state_count, self.input_count + self.switch_count, self.parameter_count)
        switch_times = as_function(self.switch_times, self.kind, *sizes)
        due = switch_times(since, y, ca.vertcat(level, zeros), p)
        order = ca.DM(range(self.switch_count))
        is_before = [(due < due[k]) + (due == due[k]) * (order < k) for k in range(len(zeros))]
        ranks = ca.vertcat(*map(ca.sum1, is_before))
        # A switch at the very end belongs to the next step, so that only one moves with it.
        within = ca.if_else(due < start, start, ca.if_else(due < end, due, end))
        cuts = [ca.dot(ranks == rank, within) for rank in range(self.switch_count)]
        for rank, (first, last) in enumerate(pairwise([start, *cuts, end])):
            is_past = ca.logic_or(due < start, ca.logic_and(ranks < rank, due < end))
            switched = (since, ca.vertcat(level, is_past), ca.vertcat(slope, zeros))
            y = super().advance(integrator, y, first, last, p, *switched)
        return y
