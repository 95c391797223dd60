"""What a single solve and a batch both read from a model, for a library with sensitivities."""

import numpy as np

from odearena.model.codegen import Function, generate
from odearena.model.experiment import Experiment
from odearena.model.graph import Graph
from odearena.model.model import Model
from odearena.programs.in_numpy.restarts import Rescaling


def rescaling_for(
    model: Model, experiment: Experiment, *, resumes: bool, sensitivities: bool
) -> Rescaling:
    """Chooses the library's units. Those of a Stack follow its first start and its longest span."""
    span = float(np.ptp(experiment.times, axis=0).max())
    # Only the error control of the sensitivities needs parameters near 1.
    units = [parameter.size if sensitivities else 1.0 for parameter in model.parameters]
    return Rescaling(
        t0=float(experiment.times[0].min()),
        span=1.0 if resumes and 0.1 <= span <= 100 else span,
        units=np.array(units),
        has_ramps=bool(experiment.slopes.any()),
    )


def observed_states(model: Model) -> list[int]:
    """Gives the state of each column if every column is a state, and otherwise nothing."""
    nodes = [model.nodes[root] for root in model.output_nodes]
    return [int(node.value) for node in nodes] if all(node.op == "y" for node in nodes) else []


def printed_sigmas(model: Model) -> Function | None:
    """Gives `sigmas(t, readings)` if each residual is (state − reading) / sigma, and else None."""
    is_plain = not model.fits_sigma and not any(noise.log or noise.period for noise in model.noise)
    if not is_plain or not observed_states(model):
        return None
    roots = [noise.sigma_node for noise in model.noise]
    return generate(Graph(model.nodes), roots, "t, readings", "numpy", rows=True, name="sigmas")
