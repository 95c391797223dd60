"""Synthetic data: the reference's outputs at `truth`, and noise."""

from dataclasses import replace

import numpy as np

from odearena.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import lay_out
from odearena.model.problem import Problem
from odearena.reference.at_guess import takes_jacobian
from odearena.reference.solver import ReferenceSolver


def simulated(problem: Problem, *seeds: int) -> Problem:
    """With data from the file's seed. Further seeds give other, independent sets."""
    rng = generator(problem, *seeds)
    made = with_noise(noiseless(problem, rng), rng)
    if problem.held_out and not seeds:
        return replace(made, held_out=with_noise(noiseless(problem.held_out, rng), rng))
    return made


def require_truth(problem: Problem) -> None:
    if unknown := [each.name for each in problem.parameters if each.truth is None]:
        raise InputError(f"{problem.name}: [parameters] {unknown[0]}: simulating needs its truth")


def generator(problem: Problem, *seeds: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(problem.simulation.seed, spawn_key=seeds))


def noiseless(problem: Problem, rng: np.random.Generator) -> Problem:
    plan = problem.simulation
    designs = plan.designs
    if plan.count is not None:
        drawn = (rng.choice(np.arange(len(e.times)), plan.count, replace=False) for e in designs)
        designs = tuple(e.with_rows(np.sort(rows)) for e, rows in zip(designs, drawn, strict=True))
    # A reading of 1 suits every noise model, until the true ones are known.
    experiments = tuple(lay_out(design, 1.0) for design in designs)
    plan = replace(plan, noise=noise(problem))
    blank = replace(problem, experiments=experiments, simulation=plan, held_out=None)
    return blank.with_data(readings=np.nan_to_num(_true_outputs(blank)))


def with_noise(clean: Problem, rng: np.random.Generator) -> Problem:
    outputs, logs = clean.readings, [each.log for each in clean.model.noise]
    relative = clean.simulation.relative_noise * np.where(logs, 1, outputs)
    with np.errstate(all="ignore"):  # in a gap
        spread = np.hypot(noise(clean) * _profile(clean), relative)
        errors = spread * rng.normal(size=outputs.shape[::-1]).T
        readings = np.where(logs, outputs * np.exp(errors), outputs + errors)
    return clean.with_data(readings=np.where(clean.weights > 0, readings, 0.0))


def noise(problem: Problem) -> Array:
    """Each column's level: as given, or else that of the real data about the true trajectory."""
    if problem.simulation.noise is not None:
        return problem.simulation.noise
    model = problem.model
    misfits = model.misfits(_true_outputs(problem), problem.readings) * model.sigmas
    return np.asarray(np.sqrt(np.nanmean(problem.weights * misfits**2, axis=0)))


def _profile(problem: Problem) -> Array:
    """How a sigma that varies shapes the noise. A constant one leaves it alone."""
    model = problem.model
    return np.asarray(model.spreads(problem.readings) / model.sigmas / np.sqrt(problem.weights))


def _true_outputs(problem: Problem) -> Array:
    """NaN in a gap."""
    outputs = np.full(problem.weights.shape, np.nan)
    solution = ReferenceSolver(problem).solve(
        problem.truth, jacobian=takes_jacobian(problem, identify=False)
    )
    outputs[problem.weights > 0] = solution.outputs
    return outputs
