"""Synthetic data: the reference's outputs at `truth`, and noise."""

from dataclasses import replace

import numpy as np

from odearena.errors import InputError
from odearena.model.arrays import Array
from odearena.model.experiment import lay_out
from odearena.model.problem import Problem
from odearena.reference.solver import ReferenceSolver


def simulated(problem: Problem, *seeds: int) -> Problem:
    """With data from the file's seed. Further seeds give other, independent sets."""
    rng = generator(problem, *seeds)
    return with_noise(noiseless(problem, rng), rng)


def require_truth(problem: Problem) -> None:
    if unknown := [each.name for each in problem.parameters if each.truth is None]:
        raise InputError(f"{problem.name}: [parameters] {unknown[0]}: simulating needs its truth")


def generator(problem: Problem, *seeds: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(problem.simulation.seed, spawn_key=seeds))


def noiseless(problem: Problem, rng: np.random.Generator) -> Problem:
    plan = problem.simulation
    rows = np.arange(len(plan.times))
    if plan.count is not None:
        rows = np.sort(rng.choice(rows, plan.count, replace=False))
    experiment = lay_out(plan.t0, plan.times[rows], plan.blanks[rows], plan.signals)
    blank = replace(
        problem, experiments=(experiment,), simulation=replace(plan, noise=noise(problem))
    )
    return with_readings(blank, np.nan_to_num(_true_outputs(blank)))


def with_noise(clean: Problem, rng: np.random.Generator) -> Problem:
    outputs = clean.experiments[0].readings
    spread = np.hypot(noise(clean), clean.simulation.relative_noise * outputs)
    return with_readings(clean, outputs + spread * rng.normal(size=outputs.shape[::-1]).T)


def noise(problem: Problem) -> Array:
    """Each column's level: as given, or else that of the real data about the true trajectory."""
    if problem.simulation.noise is not None:
        return problem.simulation.noise
    misfit = _true_outputs(problem) - problem.experiments[0].readings
    return np.asarray(np.sqrt(np.nanmean(misfit**2, axis=0)))


def with_readings(problem: Problem, readings: Array) -> Problem:
    (experiment,) = problem.experiments
    present = np.where(experiment.weights > 0, readings, 0.0)
    return replace(problem, experiments=(replace(experiment, readings=present),))


def _true_outputs(problem: Problem) -> Array:
    """NaN in a gap."""
    outputs = np.full(problem.weights.shape, np.nan)
    solver = ReferenceSolver(problem, problem.truth)
    outputs[problem.weights > 0] = solver.solve(problem.truth).outputs
    return outputs
