"""From a library's batch mode, with its own sensitivities, to the batched parts of a Solver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from odearena.base.errors import UnsupportedError
from odearena.model.arrays import Array
from odearena.model.codegen import Function, generate
from odearena.model.experiment import Experiment
from odearena.model.graph import VARIABLES, Graph
from odearena.model.model import Model
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Solver
from odearena.programs.in_numpy import restarts, rewriting
from odearena.programs.in_numpy.batch_driver import (
    BatchDriver,
    ChainRuleBatchDriver,
    QuadraticBatchDriver,
)
from odearena.programs.in_numpy.batch_restarts import (
    BatchAcrossSwitches,
    BatchTrajectory,
    Lanes,
    RestartingBatch,
    UnbrokenBatch,
    batch_of_dynamic,
    joined,
)
from odearena.programs.in_numpy.forms import (
    observed_states,
    printed_sigmas,
    rescaling_for,
)
from odearena.programs.lazy import Lazy
from odearena.programs.smooth import on_placed_data
from odearena.programs.stack import Stack, as_slice

BATCH_MODE = "batch mode"

# From a model and whether it has sensitivities, to a function that makes a solve of each width.
PrepareBatch = Callable[[Model, bool], Mapping[int, Callable[[], Function]]]

_LATEST_START = 1e4  # times a member's own span, after which a shared clock costs it four digits


class BatchMode:
    """What `sensitivity_solver` was told of a library's batch mode, and what it has prepared."""

    def __init__(self, prepare: PrepareBatch, *, only_dynamic: bool) -> None:
        @cache
        def offered(model: Model, sensitivities: bool) -> list[Lanes]:
            makes = prepare(model, sensitivities)
            return [Lanes(makes[width], width) for width in sorted(makes)]

        self._offered = offered
        self.only_dynamic = only_dynamic

    def lanes(self, model: Model, sensitivities: bool, count: int) -> Lanes:
        """Gives the narrowest lanes that hold so many members, or else the widest."""
        offered = self._offered(model, sensitivities)
        return next((lanes for lanes in offered if lanes.width >= count), offered[-1])


def with_batches(solver: Solver, mode: BatchMode, model: Model, experiment: Experiment) -> Solver:
    """Lets one experiment's solver take batches of parameters. Nothing is made until it does."""
    drivers = _once(partial(_Drivers, mode, model, experiment))
    gradients: dict[int, Function] = {}

    def batch_outputs(p: Array) -> Any:
        return drivers().outputs(drivers().plain(len(p)), p).swapaxes(0, 1)

    def batch_gradient(p: Array, readings: Array, weights: Array) -> Any:
        if len(p) not in gradients:
            driver = drivers().for_gradient(len(p))
            gradients[len(p)] = on_placed_data(driver.losses_and_gradients, driver.place)
        return gradients[len(p)](p, readings, weights)

    return replace(solver, batch_outputs=batch_outputs, batch_loss_and_gradient=batch_gradient)


def stack_solver(mode: BatchMode, model: Model, stack: Stack) -> Solver:
    """Makes the Solver of a Stack. A stack of some of its members shares all that is made."""
    switches = timed_switches(model, stack)
    starts = stack.times[0] - stack.times[0].min()
    is_late = starts > _LATEST_START * np.ptp(stack.times, axis=0)
    if is_late.any() and not _is_autonomous(switches.smooth if switches else model):
        raise UnsupportedError("these experiments are too far apart in time to share a clock")
    drivers = _Drivers(mode, model, stack)

    def solver_for(members: Any) -> Solver:
        plain = _once(lambda: replace(drivers.plain(members.size), experiment=members))
        general = _once(lambda: replace(drivers.general(members.size), experiment=members))
        driver = _once(lambda: replace(drivers.for_gradient(members.size), experiment=members))
        return Solver(
            outputs=lambda p: drivers.outputs(plain(), p),
            loss_and_gradient=on_placed_data(
                lambda p, data: driver().loss_and_gradient(p, data),
                lambda readings, weights: driver().place(readings, weights),
            ),
            residuals_and_jacobian=on_placed_data(
                lambda p, data: general().residuals_and_jacobian(p, data),
                lambda readings, weights: general().place(readings, weights),
            ),
            with_experiment=solver_for,
            batching=BATCH_MODE,
            driver=driver,
        )

    return solver_for(stack)


def _once(make: Callable[[], Any]) -> Callable[[], Any]:
    """A training makes a solver for each step, and `cache` is slower to set up."""
    lazy = Lazy(make)
    return lambda: lazy.value


class _Drivers:
    """Makes the drivers for each number of members once, when it is first asked for."""

    def __init__(self, mode: BatchMode, model: Model, experiment: Experiment) -> None:
        self._mode = mode
        self._model = model
        self._experiment = experiment
        self._observed = observed_states(model)
        self._trajectory = cache(partial(_trajectory, model, experiment, mode.only_dynamic))
        self._outputs = cache(lambda: model.functions("numpy", batched=True).outputs)
        self.plain = cache(self._plain)
        self.general = cache(self._general)
        self.for_gradient = cache(self._for_gradient)

    def _arguments(self, count: int, *, sensitivities: bool) -> dict[str, Any]:
        trajectory, scaled = self._trajectory(sensitivities)
        columns = 1 + len(self._model.parameters) if sensitivities else 1
        return {
            "trajectory": trajectory,
            "lanes": self._mode.lanes(scaled, sensitivities, count),
            "numbers_per_time": len(self._model.states) * columns,
            "experiment": self._experiment,
        }

    @property
    def _sizes(self) -> Array:
        return np.array([parameter.size for parameter in self._model.parameters])

    def _plain(self, count: int) -> BatchDriver:
        return BatchDriver(**self._arguments(count, sensitivities=False))

    def _general(self, count: int) -> ChainRuleBatchDriver:
        model = self._model
        signature = "t, y, u, p, readings, weights"
        return ChainRuleBatchDriver(
            **self._arguments(count, sensitivities=True),
            residuals=rewriting.with_slopes(
                model, "residuals", model.residual_nodes, signature, by_member=True
            ),
            sizes=self._sizes,
        )

    def _for_gradient(self, count: int) -> ChainRuleBatchDriver:
        sigmas = printed_sigmas(self._model)
        if sigmas is None:
            return self.general(count)
        return QuadraticBatchDriver(
            **self._arguments(count, sensitivities=True),
            sigmas=sigmas,
            observed=as_slice(np.array(self._observed)),
            sizes=self._sizes,
        )

    def outputs(self, driver: BatchDriver, p: Array) -> Array:
        """Gives the outputs of the driver's members, (R, B, K)."""

        def of_block(ys: Array, ss: None, p: Array, times: Array, inputs: Array) -> Any:
            if self._observed:
                return ys[driver.rows][:, :, self._observed]
            return self._outputs()(times, ys[driver.rows], inputs, p)

        return joined(driver.by_blocks(of_block, p, driver.at_rows()))


def _trajectory(
    model: Model, experiment: Experiment, only_dynamic: bool, sensitivities: bool
) -> tuple[Callable[[Experiment], BatchTrajectory], Model]:
    """Chooses the simplest trajectory, and gives it with the model that the library is to solve."""
    if sensitivities and only_dynamic and 0 < len(model.dynamic) < len(model.parameters):
        of_fewer, scaled = _trajectory(rewriting.with_dynamic_only(model), experiment, False, True)
        return partial(batch_of_dynamic, trajectory=of_fewer, places=model.dynamic), scaled

    def part(model: Model, name: str, roots: Sequence[int], *, slopes: bool) -> Function:
        signature = "t, y, u, p"
        if slopes:
            return rewriting.with_slopes(model, name, roots, signature, by_member=True)
        graph = Graph(model.nodes)
        function = generate(
            graph, roots, signature, "numpy", leading=VARIABLES, name=name, labels=model.labels
        )
        return partial(restarts.without_slopes, function)

    scaling = rescaling_for(model, experiment, resumes=True, sensitivities=sensitivities)
    switches = timed_switches(model, experiment)
    smooth = switches.smooth if switches else model
    is_fitted = "p" in Graph(model.nodes).depends_on(model.initial_nodes)
    arguments: dict[str, Any] = {
        "initial": part(model, "initial", model.initial_nodes, slopes=is_fitted and sensitivities),
        "has_fitted_start": is_fitted,
        "sensitivities": sensitivities,
        "is_autonomous": _is_autonomous(smooth),
        "state_count": len(model.states),
        "scaling": scaling,
    }
    if model.events:
        arguments["jump"] = part(model, "jump", model.jump_nodes, slopes=sensitivities)
    if switches:
        times = switches.times
        switch_times = part(times, "switch_times", times.rate_nodes, slopes=sensitivities)
        rate = smooth.functions("numpy", batched=True).rate
        arguments["switches"] = BatchAcrossSwitches(switch_times, switches.number, rate)
    kind = RestartingBatch if model.events or switches else UnbrokenBatch
    return kind(**arguments), rewriting.scaled(smooth, scaling, None, None)


def _is_autonomous(model: Model) -> bool:
    return "t" not in Graph(model.nodes).depends_on(model.rate_nodes)
