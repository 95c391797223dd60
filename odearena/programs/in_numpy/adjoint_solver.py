"""From a library that solves its own adjoint equations to a Solver."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from odearena.model.arrays import Array, Indices
from odearena.model.codegen import Function, generate
from odearena.model.derivative import pull_back
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph, Node
from odearena.model.guard import guard_branches
from odearena.model.model import Model, Parameter, with_rate
from odearena.model.timed_switches import timed_switches
from odearena.programs.contract import Settings, Solver
from odearena.programs.in_numpy import rewriting
from odearena.programs.in_numpy.adjoint_driver import (
    UNIT_OF_CONSTANTS,
    AdjointDriver,
    FittedSwitches,
    Pullback,
)
from odearena.programs.in_numpy.adjoint_losses import AnyLoss, LossOfStates
from odearena.programs.in_numpy.forms import observed_states, printed_sigmas
from odearena.programs.in_numpy.sensitivity_solver import unchanged
from odearena.programs.lazy import Lazy
from odearena.programs.smooth import on_placed_data


def adjoint_solver(
    prepare: Callable[[Model], Function | Lazy],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    *,
    forward: Callable[[Model, Experiment, Settings], Solver] | None = None,
    duration: float = 1.0,
) -> Solver:
    """Makes a Solver from a library that solves one initial value problem, and then its adjoint.

    `prepare(model)` compiles a model, and gives `solve(times, p, for_adjoint)`. From the model's
    initial state at the time 0, `solve` gives the states at those later times, (T, N), and a
    function `adjoint`, which may be None unless `for_adjoint` is set. `adjoint` takes a loss's
    derivative by those states, (T, N), and gives that by p, (P,). It is called once, and possibly
    after later calls of `solve`.

    The model that `prepare` gets has only an initial state and a rate, and no inputs. Its time goes
    from 0 to `duration`. Its parameters are those of the rate, scaled to be near 1, then the state
    at a restart, and then the piece's length and inputs. The loss is scaled so that a large
    derivative by a state is `settings.atol / settings.rtol`. Inputs, events, switches at fitted
    times and the residuals are all seen to here.

    Args:
        prepare: Gives the library's `solve`, or a Lazy that makes it.
        model: The model that `build` was given.
        experiment: The experiment that `build` was given.
        settings: The settings that `build` was given. If they are `shared`, other experiments use
            the same compiled code.
        forward: The `build` of a backend with forward sensitivities. It supplies the Jacobian, and
            the outputs unless the code is shared. It should compile only when those are needed.
        duration: How long each piece lasts in the library's time, whatever its own length. A
            library's rule for the first step may depend on that.

    Returns:
        A Solver, which can be exported if `prepare` gives no closure.
    """
    first_driver = _driver(prepare, model, experiment, settings, duration)

    @cache
    def forward_solver(other: Experiment) -> Any:
        assert forward
        if other is not experiment and forward_solver(experiment).with_experiment:
            return forward_solver(experiment).with_experiment(other)
        return forward(model, other, settings)

    def solver_for(other: Experiment) -> Solver:
        def residuals_and_jacobian(p: Array, readings: Array, weights: Array) -> Any:
            return forward_solver(other).residuals_and_jacobian(p, readings, weights)

        driver = replace(first_driver, experiment=other)
        is_alone = forward and not settings.shared
        return Solver(
            outputs=forward_solver(other).outputs if is_alone else _outputs(driver, model),
            loss_and_gradient=on_placed_data(driver.loss_and_gradient, driver.place),
            residuals_and_jacobian=residuals_and_jacobian if forward else None,
            with_experiment=solver_for if settings.shared else None,
            driver=lambda: driver,
        )

    return solver_for(experiment)


def _outputs(driver: AdjointDriver, model: Model) -> Callable[[Array], Array]:
    experiment = driver.experiment
    rows = experiment.rows
    if observed := observed_states(model):
        picks = rows[:, None] * len(model.states) + observed
        return lambda p: driver.states(p).take(picks)
    times = experiment.times[rows]
    inputs = experiment.inputs[rows]
    outputs = model.in_numpy(model.output_nodes, "t, y, u, p", rows=True)
    return lambda p: outputs(times, driver.states(p)[rows], inputs, p)


def _driver(
    prepare: Callable[[Model], Function | Lazy],
    model: Model,
    experiment: Experiment,
    settings: Settings,
    duration: float,
) -> AdjointDriver:
    switches = timed_switches(model, experiment)
    smooth = switches.smooth if switches else model
    only_rate = replace(with_rate(smooth, Graph(smooth.nodes), smooth.rate_nodes), initial_nodes=())
    in_rate = np.array(only_rate.dynamic, np.intp)
    units = np.array([parameter.size for parameter in model.parameters])[in_rate]

    has_restarts = bool(switches or model.events) or len(experiment.levels) > 1
    has_fitted_start = "p" in Graph(model.nodes).depends_on(model.initial_nodes)
    initial: Pullback | Array
    if has_restarts or has_fitted_start or settings.shared:
        initial = _pullback(model, "initial", model.initial_nodes)
    else:
        first_state = model.in_numpy(model.initial_nodes, "t, u, p")
        initial = first_state(experiment.times[0], experiment.inputs[0], np.ones(0))

    input_count = experiment.levels.shape[1] + (switches.number if switches else 0)
    for_library, constants = _on_unit_interval(
        rewriting.with_dynamic_only(only_rate),
        units,
        initial if isinstance(initial, np.ndarray) else None,
        input_count,
        has_ramps=bool(experiment.slopes.any()),
    )
    solve = prepare(for_library)
    fitted_switches = None
    if switches:
        times = _pullback(switches.times, "switch_times", switches.times.rate_nodes)
        fitted_switches = FittedSwitches(times, switches.number, smooth.functions("numpy").rate)
    return AdjointDriver(
        solve=solve if isinstance(solve, Lazy) else Lazy(partial(unchanged, solve)),
        initial=initial,
        jump=_pullback(model, "jump", model.jump_nodes) if model.events else None,
        switches=fitted_switches,
        loss=_loss(model),
        in_rate=slice(None) if len(in_rate) == len(model.parameters) else in_rate,
        duration=duration,
        units=units,
        constants=constants,
        state_count=len(model.states),
        state_scale=settings.atol / settings.rtol,
        experiment=experiment,
    )


def _on_unit_interval(
    model: Model, units: Array, y0: Array | None, input_count: int, *, has_ramps: bool
) -> tuple[Model, Indices]:
    """Gives the library's model, and the `constants` of the driver that feeds it."""
    old = Graph(model.nodes)
    leaves = [old.nodes[node] for node in old.needed(model.rate_nodes)]
    used = sorted({int(k) for leaf in leaves if leaf.op == "u" for k in leaf.positions.flat})
    names = {0: "length"}
    if "t" in old.depends_on(model.rate_nodes):
        names[1] = "start"
    names |= {2 + k: f"input {k}" for k in used}
    if has_ramps:
        names |= {2 + input_count + k: f"rise of input {k}" for k in used}
    restart = [] if y0 is not None else [f"{state} at the restart" for state in model.states]
    places = {constant: len(units) + len(restart) + k for k, constant in enumerate(names)}

    graph = Graph()
    graph.variable("y", 0, (len(model.states),))
    graph.variable("p", 0, (len(units) + len(restart) + len(names),))

    def given(constant: int, shape: tuple[int, ...] = ()) -> int:
        in_units = graph.variable("p", places[constant], shape)
        return graph.apply("multiply", graph.constant(UNIT_OF_CONSTANTS), in_units)

    def inputs(variable: Node) -> int:
        level = given(2 + int(variable.value), variable.shape)
        if not has_ramps:
            return level
        rise = given(2 + input_count + int(variable.value), variable.shape)
        return graph.apply("add", level, graph.apply("multiply", rise, graph.variable("t")))

    start = given(1) if 1 in names else graph.constant(0)
    rate = rewriting.scaled_rate(graph, model, start, given(0), units, inputs)
    state = graph.variable("p", len(units), (len(restart),)) if y0 is None else graph.array(y0)
    equations = rewriting.only_equations(model, graph, graph.entries(state), rate)
    further = [Parameter(name, 1.0) for name in [*restart, *names.values()]]
    return replace(equations, parameters=(*model.parameters, *further)), np.array(list(names))


def _pullback(model: Model, name: str, roots: Sequence[int]) -> Pullback:
    graph = Graph(model.nodes)
    signature = "t, y, u, p"
    function = generate(graph, roots, signature, "numpy", name=name, labels=model.labels)
    shares, places = _shares(model, graph, guard_branches(graph, graph.parts(roots)))
    if not shares:  # a function needs something to give
        shares = [graph.constant(0)]
        places = [0]
    name = f"{name}_backwards"
    backwards = generate(graph, shares, f"{signature}, seed", "numpy", name=name)
    return Pullback(function, backwards, np.array(places))


def _loss(model: Model) -> AnyLoss | LossOfStates:
    count = len(model.states)
    if sigmas := printed_sigmas(model):
        return LossOfStates(sigmas, observed_states(model), count)
    graph = Graph(model.nodes)
    residuals = guard_branches(graph, graph.parts(model.residual_nodes))
    shares, places = _shares(model, graph, residuals)
    weights = _alongside(graph, "weights", residuals)
    weighted = [graph.apply("multiply", *pair) for pair in zip(weights, residuals, strict=True)]
    squares = [graph.apply("multiply", *pair) for pair in zip(weighted, residuals, strict=True)]
    loss = _total(graph, squares)
    seeds = graph.concatenate(graph.apply("add", part, part) for part in weighted)  # 2 w r

    def with_seeds(node: int, _: list[int]) -> int | None:
        variable = graph.nodes[node]
        return graph.take(seeds, variable.positions) if variable.op == "seed" else None

    shares = graph.rewrite(shares, with_seeds)
    signature = "t, y, u, p, readings, weights"
    function = rewriting.at_many_points(model, graph, [*shares, loss], signature, "loss_terms")
    return AnyLoss(function, np.array([*places, count + len(model.parameters)]), count)


def _total(graph: Graph, nodes: Sequence[int]) -> int:
    sums = [graph.sum(graph.reshape(node, (-1,))) for node in nodes]
    return reduce(partial(graph.apply, "add"), sums)


def _alongside(graph: Graph, vector: str, parts: Sequence[int]) -> list[int]:
    """Cuts one of the variables into pieces with the shapes of the parts."""
    starts = accumulate((graph.nodes[part].size for part in parts), initial=0)
    return [
        graph.variable(vector, start, graph.shape(part))
        for start, part in zip(starts, parts, strict=False)
    ]


def _shares(model: Model, graph: Graph, parts: Sequence[int]) -> tuple[list[int], list[int]]:
    """Gives the terms of the derivatives of seed · parts, and their places in y and then p."""
    seeds = _alongside(graph, "seed", parts)
    products = [graph.apply("multiply", *pair) for pair in zip(seeds, parts, strict=True)]
    offsets = {"y": 0, "p": len(model.states)}
    shares = []
    places: list[int] = []
    for node, cotangent in pull_back(graph, _total(graph, products), graph.constant(1)).items():
        variable = graph.nodes[node]
        if variable.op in offsets:
            shares.append(graph.broadcast(cotangent, variable.shape))
            places += (offsets[variable.op] + variable.positions).ravel().tolist()

    def plainly(node: int, args: list[int]) -> int | None:
        """A constant slope needs none of the chain rule's care for 0 × ∞."""
        is_plain = graph.nodes[node].op == "chain" and graph.value(args[0])
        return graph.apply("multiply", *args) if is_plain else None

    return graph.rewrite(shares, plainly), places
