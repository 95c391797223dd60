"""The calibration study: how often intervals hold the truth, over fresh synthetic data sets."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from odearena.errors import InputError
from odearena.fitting.search import Fit
from odearena.measure.cell import Cell
from odearena.measure.single_fit import Fitter, failure
from odearena.model.arrays import Array
from odearena.model.problem import Problem
from odearena.reference.simulate import generator, noiseless, with_noise
from odearena.study.estimate import (
    Estimate,
    Spread,
    bootstrap,
    from_standard_errors,
    outputs_on_grid,
)
from odearena.study.request import Findings, Request

LEVELS = (0.5, 0.8, 0.9, 0.95)
_DATASETS = {"standard errors": 200, "ensemble": 5}


class _Result(NamedTuple):
    estimate: Estimate | None  # None for a data set that was lost
    status: str = "ok"
    reason: str = ""

    def is_kept(self) -> bool:
        return self.estimate is not None


def calibration_study(
    request: Request, datasets: int | None, members: int, *, resample: bool
) -> Findings:
    """The times are drawn once and the noise each time. Every backend gets the same data sets."""
    clean = noiseless(request.problem, generator(request.problem))
    plan = clean.simulation
    if not np.any(plan.noise) and not plan.relative_noise.any():
        raise InputError(f"{clean.name}: [simulate] noise: is 0, so there is nothing to calibrate")
    true_outputs = outputs_on_grid(clean, clean.truth)

    rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for cell in request.cells:
        method = "ensemble" if resample or cell.backend.is_network else "standard errors"
        count = datasets or _DATASETS[method]
        results: list[_Result] = []
        with request.interruption:
            results.extend(
                _results(request, cell, clean, count, members if method == "ensemble" else 0)
            )
        if request.interruption.came and not (count := len(results)):
            break
        estimates = {n: each.estimate for n, each in enumerate(results, 1) if each.estimate}
        faults = sorted((each for each in results if each.status != "ok"), key=_Result.is_kept)
        who = {"backend": cell.backend.name}
        rows["summary"].append(
            who
            | {"status": faults[0].status if faults else "ok", "intervals": method}
            | {"datasets": len(estimates), "lost": count - len(estimates)}
            | {"inaccurate": sum(each.is_kept() for each in faults)}
            | {"reason": faults[0].reason if faults else ""}
        )
        for name, row in _rows(clean, estimates, true_outputs) if estimates else ():
            rows[name].append(who | row)
        if request.interruption.came:
            break
    if not rows:
        request.interruption.pass_on()

    levels = zip(clean.model.columns, np.asarray(plan.noise), plan.relative_noise, strict=True)
    noise = (f"{name} {sd:.3g}" + f" and {share:.1%}" * bool(share) for name, sd, share in levels)
    return Findings(
        {name: pd.DataFrame(found) for name, found in rows.items()},
        {
            "summary": "The data sets",
            "coverage": "Coverage: the share of intervals that hold the truth",
            "bias": "Bias against variance",
        },
        [
            f"Noise s.d.: {', '.join(noise)}.",
            "calibration error is the mean of |coverage − level|. sd is that of the estimates "
            "between data sets, and claimed sd is what the intervals assumed.",
        ],
    )


def _results(
    request: Request, cell: Cell, clean: Problem, count: int, members: int
) -> Iterator[_Result]:
    fitter: Fitter | None = None
    for number in range(count):
        request.progress(number, count, f"{cell.backend.name}: data sets")
        rng = generator(clean, request.seed, number)
        problem = with_noise(clean, rng)
        try:
            if fitter is None or cell.backend.is_network:  # a network is scaled to its data
                fitter = request.fitter(cell, problem)
        except Exception as error:  # whatever a library raises
            yield _lost(cell, error)
            return
        try:
            if members:
                ensemble = bootstrap(fitter, problem, members, rng)
                fit, estimate = ensemble.centre, ensemble.estimate
            else:
                fit = fitter.refit(problem)
                estimate = from_standard_errors(problem, fit)
            # The reference's optimum costs more than a solver's fit, so it is sought only in doubt.
            if fitter.cell.problem is problem:
                answer = fitter.judge(fit)
            elif _worse_than_truth(fit, problem, clean):
                answer = request.fitter(cell, problem).judge(fit)
            else:
                yield _Result(estimate)
                continue
            yield _Result(estimate, answer.status, answer.reason)
        except Exception as error:
            yield _lost(cell, error)


def _lost(cell: Cell, error: Exception) -> _Result:
    answer = failure(cell, error)
    return _Result(None, answer.status, answer.reason)


def _worse_than_truth(fit: Fit, problem: Problem, clean: Problem) -> bool:
    """Which no least-squares optimum is."""
    squares = problem.weights * problem.model.misfits(clean.readings, problem.readings) ** 2
    return bool(fit.loss > np.mean(squares[problem.weights > 0]))


def _rows(
    problem: Problem, estimates: dict[int, Estimate], true_outputs: Array
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the name of its table."""
    model, truths = problem.model, problem.scored(problem.truth)
    scored = [each.scored for each in estimates.values()]
    outputs = [each.outputs for each in estimates.values()]
    whole = "whole trajectory" if "trajectory" in problem.scores else "trajectory"
    parts: list[tuple[str, list[Spread], Array, Any]] = [
        *((name, scored, truths, [k]) for k, name in enumerate(problem.scores)),
        # The start is left out: a solver is handed it.
        *(
            (f"{name}(t)", outputs, true_outputs, np.s_[1:, k])
            for k, name in enumerate(model.columns)
        ),
        (whole, outputs, true_outputs, np.s_[1:]),
    ]
    for name, spreads, truth, where in parts:
        at = _uncertain(spreads, truth, where)
        errors = np.array([each.centre[at] - truth[at] for each in spreads])
        claimed = np.array([each.sd[at] for each in spreads])
        if np.isnan(claimed).all():  # unidentifiable
            continue
        held = {
            f"{level:.0%}": np.abs(errors)
            <= np.array([each.half_width(level)[at] for each in spreads])
            for level in LEVELS
        }
        coverage = {label: float(hits.mean()) for label, hits in held.items()}
        miss = float(np.mean(np.abs(np.array([*coverage.values()]) - LEVELS)))
        yield "coverage", {"quantity": name, **coverage, "calibration_error": miss}
        for k, number in enumerate(estimates):
            single = (
                {"error": errors[k, 0], "claimed_sd": claimed[k, 0]} if errors[k].size == 1 else {}
            )
            yield (
                "datasets",
                {"dataset": number, "quantity": name, "95%": held["95%"][k].mean(), **single},
            )
        if name != whole:  # whose columns have different units
            yield "bias", {"quantity": name, **_bias_and_variance(errors, claimed)}


def _uncertain(spreads: list[Spread], truth: Array, where: Any) -> NDArray[np.bool_]:
    """Those of the places that have a true value, and something to get wrong.

    Where no parameter has any effect yet, an interval of no width would hold at every level.
    """
    at = np.zeros(truth.shape, dtype=bool)
    at[where] = np.isfinite(truth[where])
    if truth.ndim == 1:  # the scored quantities
        return at
    slack = 1e-8 * np.abs(np.where(at, truth, 0)).max(axis=0)
    with np.errstate(invalid="ignore"):
        exact = [(np.abs(each.centre - truth) <= slack) & (each.sd <= slack) for each in spreads]
    return np.asarray(at & ~np.all(exact, axis=0))


def _bias_and_variance(errors: Array, claimed: Array) -> dict[str, float]:
    """rmse² = bias² + sd². Along a trajectory, each is a root mean square over time."""
    bias = errors.mean(axis=0)
    return {
        "bias": float(bias[0] if len(bias) == 1 else np.sqrt(np.mean(bias**2))),
        "sd": float(np.sqrt(errors.var(axis=0).mean())),
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "claimed_sd": float(np.sqrt(np.nanmean(claimed**2))),
    }
