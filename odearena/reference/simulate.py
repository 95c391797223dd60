"""Synthetic data: the reference's outputs at `truth`, and noise."""

from dataclasses import replace

import numpy as np

from odearena.base.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import lay_out
from odearena.model.problem import Problem
from odearena.reference.at_guess import takes_jacobian
from odearena.reference.misfit import fitted_sigmas
from odearena.reference.settling import settled
from odearena.reference.solver import ReferenceSolver


def simulated(problem: Problem, *seeds: int) -> Problem:
    """With data from the file's seed. Further seeds give other, independent sets."""
    rng = generator(problem, *seeds)
    made = with_noise(noiseless(problem, rng), rng)
    if problem.held_out and not seeds:
        return replace(made, held_out=with_noise(noiseless(problem.held_out, rng), rng))
    return made


def with_nominal_truth(problem: Problem) -> Problem:
    """PEtab has no true values, and its data are simulated at the nominal ones."""
    if not problem.is_nominal:
        return problem
    parameters = tuple(replace(each, truth=each.guess) for each in problem.parameters)
    return replace(problem, model=replace(problem.model, parameters=parameters))


def require_truth(problem: Problem) -> None:
    if unknown := [each.name for each in problem.parameters if each.truth is None]:
        raise InputError(f"{problem.name}: [parameters] {unknown[0]}: simulating needs its truth")


def generator(problem: Problem, *seeds: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(problem.simulation.seed, spawn_key=seeds))


def noiseless(problem: Problem, rng: np.random.Generator) -> Problem:
    plan = problem.simulation
    if plan.refusal:
        raise InputError(plan.refusal)
    designs = plan.designs
    if plan.count is not None:
        drawn = (rng.choice(np.arange(len(e.times)), plan.count, replace=False) for e in designs)
        designs = tuple(e.with_rows(np.sort(rows)) for e, rows in zip(designs, drawn, strict=True))
    # A reading of 1 suits every noise model, until the true ones are known.
    experiments = tuple(lay_out(design, 1.0) for design in designs)
    blank = replace(problem, experiments=experiments, held_out=None)
    blank = settled(blank, blank.truth)
    plan = replace(blank.simulation, noise=noise(blank if plan.replaces_data else problem))
    return replace(blank, simulation=plan).with_data(readings=np.nan_to_num(_true_outputs(blank)))


def with_noise(clean: Problem, rng: np.random.Generator) -> Problem:
    outputs, logs = clean.readings, [each.log for each in clean.model.noise]
    relative = clean.simulation.relative_noise * np.where(logs, 1, outputs)
    with np.errstate(all="ignore"):  # in a gap
        spread = np.hypot(noise(clean) * _profile(clean), relative)
        errors = spread * rng.normal(size=outputs.shape[::-1]).T
        if any(laplace := [each.laplace for each in clean.model.noise]):
            errors = np.where(laplace, spread * rng.laplace(size=outputs.shape), errors)
        readings = np.where(logs, outputs * np.exp(errors), outputs + errors)
    return clean.with_data(readings=np.where(clean.weights > 0, readings, 0.0))


def noise(problem: Problem) -> Array:
    """Each column's level: as given, or a fitted sigma's truth, or else that of the real data."""
    if problem.simulation.noise is not None:
        return problem.simulation.noise
    model, levels = problem.model, np.zeros(len(problem.model.columns))
    if not problem.simulation.replaces_data:
        outputs = _true_outputs(settled(problem, problem.truth))
        misfits = model.misfits(outputs, problem.readings) * model.sigmas
        levels = np.sqrt(np.nanmean(problem.weights * misfits**2, axis=0))
    if not model.fits_sigma:
        return levels
    return np.where([each.fitted is None for each in model.noise], levels, _true_sigmas(problem)[1])


def _profile(problem: Problem) -> Array:
    """How a sigma that varies shapes the noise. A constant one leaves it alone."""
    model = problem.model
    known = model.spreads(problem.readings) / model.sigmas / np.sqrt(problem.weights)
    return np.asarray(known * np.divide(*_true_sigmas(problem)) if model.fits_sigma else known)


def _true_sigmas(problem: Problem) -> tuple[Array, Array]:
    """Those that are fitted, for each reading, and their root mean square in each column."""
    sigmas = np.where(problem.weights > 0, fitted_sigmas(problem, problem.truth), np.nan)
    return sigmas, np.sqrt(np.nanmean(sigmas**2, axis=0))


def _true_outputs(problem: Problem) -> Array:
    """NaN in a gap."""
    outputs = np.full(problem.weights.shape, np.nan)
    solution = ReferenceSolver(problem).solve(
        problem.truth, jacobian=takes_jacobian(problem, identify=False)
    )
    outputs[problem.weights > 0] = solution.outputs
    return outputs
