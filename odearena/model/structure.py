"""What can be read from the shape of the equations."""

from typing import NamedTuple

from odearena.model.derivative import derivatives
from odearena.model.graph import Graph
from odearena.model.model import Model


class Damping(NamedTuple):
    """A parameter that damps a motion, as places in p and y."""

    parameter: int
    position: int
    velocity: int


def velocities(model: Model) -> dict[int, int]:
    """Maps each state i to the state j that is its rate, if any. No state is in two pairs."""
    rates = [model.nodes[node] for node in model.rate_nodes]
    links = {i: int(rate.value) for i, rate in enumerate(rates) if rate.op == "y"}
    pairs: dict[int, int] = {}
    for i in sorted(links, key=lambda i: i in links.values()):  # the heads of chains first
        paired = {*pairs, *pairs.values()}
        if i != links[i] and paired.isdisjoint([i, links[i]]):
            pairs[i] = links[i]
    return pairs


def positions(model: Model) -> list[int]:
    """The states that are no other state's velocity."""
    return sorted(set(range(len(model.states))) - set(velocities(model).values()))


def dampings(model: Model) -> list[Damping]:
    """Each parameter that does nothing but multiply a velocity in that velocity's own rate."""
    graph = Graph(model.nodes)
    roots = [*model.rate_nodes, *model.initial_nodes, *model.output_nodes]
    if graph.has_arrays(roots):
        return []
    leaves = [graph.variable("p", k) for k in range(len(model.parameters))]
    slopes = derivatives(graph, roots, leaves)
    damped = []
    for position, velocity in velocities(model).items():
        for k, slope in slopes[velocity].items():
            used = [graph.nodes[node] for node in graph.needed([slope])]
            states = {node.value for node in used if node.op == "y"}
            is_linear = graph.nodes[leaves[k]] not in used
            is_only_use = sum(k in gradient for gradient in slopes) == 1
            if states == {velocity} and is_linear and is_only_use:
                damped.append(Damping(k, position, velocity))
    return damped


def energy_slopes(model: Model, graph: Graph) -> list[int]:
    """The nodes of the energy's derivative by each state, and then of that by the time."""
    assert model.energy_node is not None
    leaves = [*(graph.variable("y", k) for k in range(len(model.states))), graph.variable("t")]
    (gradient,) = derivatives(graph, [model.energy_node], leaves)
    return [gradient.get(k, graph.constant(0)) for k in range(len(leaves))]
