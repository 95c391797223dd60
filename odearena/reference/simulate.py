"""Synthetic data: the reference's outputs at `truth`, and noise."""

from dataclasses import replace

import numpy as np

from odearena.base.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import lay_out
from odearena.model.problem import Problem
from odearena.reference.at_guess import takes_jacobian
from odearena.reference.helpers import without_helpers
from odearena.reference.misfit import fitted_sigmas
from odearena.reference.settling import settled
from odearena.reference.solver import ReferenceSolver


def simulated(problem: Problem, *seeds: int) -> Problem:
    """Returns the problem with simulated data, drawn from the seed in its file.

    Further seeds give other, independent sets, which have no held-out experiments.
    """
    rng = generator(problem, *seeds)
    noisy = with_noise(noiseless(problem, rng), rng)
    if problem.held_out and not seeds:
        return replace(noisy, held_out=with_noise(noiseless(problem.held_out, rng), rng))
    return noisy


def with_nominal_truth(problem: Problem) -> Problem:
    """Takes a PEtab problem's nominal values as its true ones, which PEtab does not have."""
    if not problem.is_nominal:
        return problem
    parameters = tuple(
        replace(parameter, truth=parameter.guess) for parameter in problem.parameters
    )
    return replace(problem, model=replace(problem.model, parameters=parameters))


def require_truth(problem: Problem) -> None:
    """Raises InputError unless every parameter has a true value to simulate with."""
    for parameter in problem.parameters:
        if parameter.truth is None:
            raise InputError(
                f"{problem.name}: [parameters] {parameter.name}: simulating needs its truth"
            )


def generator(problem: Problem, *seeds: int) -> np.random.Generator:
    """Returns the random numbers for the problem's own seed and any further ones."""
    return np.random.default_rng(np.random.SeedSequence(problem.simulation.seed, spawn_key=seeds))


def noiseless(problem: Problem, rng: np.random.Generator) -> Problem:
    """Returns the problem with the true outputs as its readings, and its noise levels filled in.

    `rng` draws the times, where the simulation asks for only some of them.
    """
    simulation = problem.simulation
    if simulation.refusal:
        raise InputError(simulation.refusal)
    experiments = []
    for design in simulation.designs:
        if simulation.count is not None:
            rows = rng.choice(np.arange(len(design.times)), simulation.count, replace=False)
            design = design.with_rows(np.sort(rows))
        # A reading of 1 suits every noise model, until the true ones are known.
        experiments.append(lay_out(design, 1.0))
    blank = replace(problem, experiments=tuple(experiments), held_out=None)
    blank = settled(blank, blank.truth)
    levels = noise(blank if simulation.replaces_data else problem)
    readings = np.nan_to_num(_true_outputs(blank))
    blank = replace(blank, simulation=replace(blank.simulation, noise=levels))
    return blank.with_data(readings=readings)


def with_noise(clean: Problem, rng: np.random.Generator) -> Problem:
    """Adds noise to the readings, or to their logarithms, as each column's noise model says."""
    outputs = clean.readings
    is_log = [column.log for column in clean.model.noise]
    is_laplace = [column.laplace for column in clean.model.noise]
    relative = clean.simulation.relative_noise * np.where(is_log, 1, outputs)
    with np.errstate(all="ignore"):  # in a gap
        spread = np.hypot(noise(clean) * _noise_shape(clean), relative)
        errors = spread * rng.normal(size=outputs.shape[::-1]).T  # drawn column by column
        if any(is_laplace):
            errors = np.where(is_laplace, spread * rng.laplace(size=outputs.shape), errors)
        readings = np.where(is_log, outputs * np.exp(errors), outputs + errors)
    return clean.with_data(readings=np.where(clean.weights > 0, readings, 0.0))


def noise(problem: Problem) -> Array:
    """Returns each column's noise level.

    That is the level that is given, or a fitted sigma's truth, or else the level of the real data.
    """
    if problem.simulation.noise is not None:
        return problem.simulation.noise
    model = problem.model
    levels = np.zeros(len(model.columns))
    if not problem.simulation.replaces_data:
        outputs = _true_outputs(settled(problem, problem.truth))
        misfits = model.misfits(outputs, problem.readings) * model.sigmas
        levels = np.sqrt(np.nanmean(problem.weights * misfits**2, axis=0))
    if not model.fits_sigma:
        return levels
    _, fitted_levels = _true_sigmas(problem)
    is_known = [column.fitted is None for column in model.noise]
    return np.where(is_known, levels, fitted_levels)


def _noise_shape(problem: Problem) -> Array:
    """Returns each reading's noise over its column's level, which is 1 if sigma is constant."""
    model = problem.model
    shape = model.spreads(problem.readings) / model.sigmas / np.sqrt(problem.weights)
    if model.fits_sigma:
        sigmas, levels = _true_sigmas(problem)
        shape = shape * (sigmas / levels)
    return np.asarray(shape)


@without_helpers()
def _true_sigmas(problem: Problem) -> tuple[Array, Array]:
    """Returns each reading's fitted sigma at the truth, and each column's root mean square."""
    sigmas = np.where(problem.weights > 0, fitted_sigmas(problem, problem.truth), np.nan)
    return sigmas, np.sqrt(np.nanmean(sigmas**2, axis=0))


@without_helpers()  # one seed must give the same bits, by which a stored run knows its problem
def _true_outputs(problem: Problem) -> Array:
    """Returns the outputs at the true parameters by row and column, with NaN in the gaps."""
    jacobian = takes_jacobian(problem, identify=False)
    solution = ReferenceSolver(problem).solve(problem.truth, jacobian=jacobian)
    outputs = np.full(problem.weights.shape, np.nan)
    outputs[problem.weights > 0] = solution.outputs
    return outputs
