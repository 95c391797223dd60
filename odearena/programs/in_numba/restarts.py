"""Takes a compiled integrator through a record, as machine code. Exported programs hold this code.

z is the state, followed by any sensitivities as the kernels lay them out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import Experiment
from odearena.model.numba_model import Kernels, inlined, jit

OUT_OF_STEPS = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class NumbaRestarts:
    """Starts a new solve at each switch of an input, and applies any event there."""

    method: Callable[[Kernels, Array, int], tuple[Any, int]]
    kernels: Kernels
    jump: Function | None = None
    state_count: int
    sizes: Array  # of the parameters, or empty if no sensitivities are wanted
    max_steps: int

    def advance(self, kernels: Kernels, units: Array, inputs: int) -> tuple[Any, int]:
        """Gives the compiled function that goes through a segment, and the length of its work."""
        return self.method(kernels, units, inputs)

    def compile(self, experiment: Experiment, *, takes_tables: bool) -> Any:
        """Gives a compiled function of p, the tables and the tolerances, for z and the steps.

        Unless it takes them, the experiment's tables are constants of the machine code.
        """
        kernels = Kernels._make(inlined(x) if callable(x) else x for x in self.kernels)
        # An error in ∂y/∂p counts as what it makes of a change in p by p's own size.
        units = np.append(np.ones(self.state_count), np.tile(1 / self.sizes, self.state_count))
        advance, work_size = self.advance(kernels, units, experiment.inputs.shape[-1])
        initial = kernels.initial
        has_jump = self.jump is not None
        jump = inlined(self.jump) if self.jump else kernels.rate
        constants = (experiment.times, experiment.inputs, experiment.levels, experiment.slopes)
        edges = experiment.edges
        length = len(experiment.times)
        size = len(units)
        scratch_size = kernels.scratch_size
        max_steps = self.max_steps

        def trajectory(p: Array, tables: Any, rtol: float, atol: float) -> tuple[Array, int]:
            times, inputs, levels, slopes = tables if takes_tables else constants
            memory = np.empty((length + 2) * size + work_size + scratch_size)  # one allocation
            zs = memory[: (length + 2) * size].reshape(length + 2, size)
            z = zs[length]
            jumped = zs[length + 1]
            work = memory[zs.size : zs.size + work_size]
            scratch = memory[zs.size + work_size :]
            work[0] = 0.0
            total = 0
            initial(times[0], inputs[0], p, scratch, z)
            for i in range(size):
                zs[0, i] = z[i]
            for k in range(len(edges) - 1):
                first = edges[k]
                last = edges[k + 1]
                if has_jump:
                    jump(times[first], z, levels[k], p, scratch, jumped)
                    for i in range(size):
                        z[i] = jumped[i]
                later = slice(first + 1, last + 1)
                left = max_steps - total
                steps = advance(
                    times[first], times[last], times[later], levels[k], slopes[k],
                    p, rtol, atol, left, work, z, zs[later],
                )  # fmt: skip
                if not 0 <= steps <= left:
                    return zs, steps if steps < 0 else OUT_OF_STEPS
                total += steps
            return zs, total

        return jit(trajectory, forceinline=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class NumbaSwitchingRestarts(NumbaRestarts):
    """Also starts a new solve at each switch whose time s depends on the parameters.

    Across a switch, ∂y/∂p gains (f before − f after) ∂s/∂p.
    """

    switch_times: Function
    switch_count: int

    def advance(self, kernels: Kernels, units: Array, inputs: int) -> tuple[Any, int]:
        switches = self.switch_count  # the rate has a further input for each, which is 1 after it
        smooth, work_size = self.method(kernels, units, inputs + switches)
        switch_times = inlined(self.switch_times)
        rate = kernels.rate
        scratch_size = kernels.scratch_size
        n = self.state_count
        count = len(self.sizes)

        def across_switches(
            start: float, end: float, times: Array, level: Array, slope: Array,
            p: Array, rtol: float, atol: float, most_steps: int, work: Array, z: Array, zs: Array,
        ) -> int:  # fmt: skip
            u, ramp = np.zeros((2, inputs + switches))
            scratch = np.empty(scratch_size)
            s = np.empty(switches * (1 + count))  # the times, and then their sensitivities
            sides = np.empty((2, len(z)))
            for i in range(inputs):
                u[i] = level[i]
                ramp[i] = slope[i]
            switch_times(start, z, u, p, scratch, s)
            for k in range(switches):
                u[inputs + k] = s[k] < start
            total = 0
            done = 0  # of the times
            while True:
                due = -1
                stop = end
                for k in range(switches):
                    if s[k] < stop and not u[inputs + k]:
                        due = k
                        stop = s[k]
                first = done
                while done < len(times) and times[done] <= stop:
                    done += 1
                if stop > start:
                    steps = smooth(
                        start, stop, times[first:done], u, ramp,
                        p, rtol, atol, most_steps - total, work, z, zs[first:done],
                    )  # fmt: skip
                    total = total + steps if steps >= 0 else steps
                if due < 0 or not 0 <= total <= most_steps:
                    return total
                for i in range(inputs):
                    u[i] += ramp[i] * (stop - start)
                for side in range(2):
                    u[inputs + due] = side
                    rate(stop, z, u, p, scratch, sides[side])
                for i in range(n):
                    kick = sides[0, i] - sides[1, i]
                    for k in range(count):
                        z[n + i * count + k] += kick * s[switches + due * count + k]
                start = stop

        return jit(across_switches, forceinline=True), work_size
