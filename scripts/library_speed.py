"""Times backends against each other at equal gradient error, in turns within one process.

As in a run's rows, a call is the gradient at the guess and at the points of a fit. Each backend
takes the loosest tolerance that reaches the error. The script exits with 1 if a target is missed.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from equal_error import Ladder, Workload, ratios_to, times_in_turns

from odearena import Backend, Experiment, Model, Settings, Solver
from odearena.catalog.backends import find_backends
from odearena.execution.cores import hold, idlest_core
from odearena.measures.cell import DEFAULT_TOL
from odearena.programs import runtime
from odearena.reference.at_guess import members

# Each library's fastest backend on a small model. SciPy and PyTorch are far behind all of these.
RIVALS = (
    "heyoka-taylor",
    "diffsol-tsit45",
    "casadi-rk4-jit",
    "diffrax-tsit5-forward",
    "jax-odeint",
)


def compared(problem: str, backends: Sequence[str], errors: Sequence[float]) -> pd.DataFrame:
    """Prints and gives each backend's time over the first one's, with a column for each error.

    A backend that does not reach an error has NaN there. If it is the first, all have.
    """
    workload = Workload(problem)
    loaded = [ref.load() for ref in find_backends(backends)]
    ladders = [Ladder(workload, backend) for backend in loaded if isinstance(backend, Backend)]
    names = [ladder.backend.name for ladder in ladders]
    unit = f"({names[0]}, in µs)"
    table = pd.DataFrame(np.nan, index=[*names, unit], columns=list(errors))
    for error in errors:
        calls = {}
        for ladder in ladders:
            attempt = ladder.loosest(error)
            if attempt:
                calls[ladder.backend.name] = ladder.as_in_a_row(attempt)
            else:
                print(f"{ladder.backend.name} misses {error:g} on {problem}: {ladder.failure}")
        if names[0] in calls:
            times = times_in_turns(list(calls.values()), 5.0, fewest=12)
            table.loc[list(calls), error] = ratios_to(times, 0)
            table.loc[unit, error] = 1e6 * np.median(times[:, 0]) / len(workload.rights)
    shown = table.rename(columns=lambda error: f"{workload.problem.name}, error {error:g}")
    print(shown.to_markdown(floatfmt=".3g"), end="\n\n", flush=True)
    return table.drop(unit)


def ratio(problem: str, backend: str, other: str, error: float) -> float:
    """Gives the backend's time over the other's, or NaN if one of them misses the error."""
    return float(compared(problem, [other, backend], [error])[error][backend])


def baseline() -> bool:
    """No library is ahead of the baseline on a small model."""
    own = ["numba-dopri5", "baseline"]
    baselines = [ref.name for ref in find_backends(own)]
    leads = []
    for problem in ("pendulum", "pvtol"):
        table = compared(problem, [*own, *RIVALS], [1e-6, 1e-9])
        leads += list(table.drop(baselines).min() / table.loc[baselines].min())
    shown = ", ".join(f"{lead:.2f}" for lead in leads)
    print(f"The fastest library takes {shown} times as long as the baseline.\n")
    return all(lead >= 1 for lead in leads)


def stiff() -> bool:
    """CyRK and diffsol are far ahead of CasADi on a small stiff model."""
    ratios = compared("robertson", ["casadi-cvodes", "cyrk-lsoda", "diffsol-bdf"], [1e-6])[1e-6]
    return bool(ratios["cyrk-lsoda"] <= 1 / 10 and ratios["diffsol-bdf"] <= 1 / 3)


def adjoint() -> bool:
    """CasADi's adjoint is far ahead of its forward sensitivities with a thousand parameters."""
    return ratio("neural-ode:width=200", "casadi-cvodes-adjoint", "casadi-cvodes", 1e-4) <= 1 / 5


def petab() -> bool:
    """diffsol's adjoint takes at most 0.7 of CasADi's on two PEtab problems in ODEARENA_PETAB."""
    ratios = []
    for name in ("Boehm_JProteomeRes2014", "Lucarelli_CellSystems2018"):
        (file,) = Path(os.environ["ODEARENA_PETAB"], "collection", name).glob("*.yaml")
        ratios.append(ratio(str(file), "diffsol-bdf-adjoint", "casadi-cvodes-adjoint", 1e-5))
    return all(each <= 0.7 for each in ratios)


def diffrax() -> bool:
    """diffrax's sensitivities are nearly free, and its stiff method gains by mode and structure."""
    controlled = ratio("pendulum", "diffrax-tsit5-sensitivities", "diffrax-tsit5-forward", 1e-5)
    forward = ratio("robertson", "diffrax-kvaerno5-forward", "diffrax-kvaerno5", 1e-5)
    stiff = ["casadi-cvodes", "diffrax-kvaerno5", "diffrax-kvaerno5-forward"]
    banded = compared("fisher", stiff, [1e-5])[1e-5][stiff[1:]].min()
    return bool(controlled <= 1.15 and forward <= 0.5 and banded <= 2)


def batch() -> bool:
    """heyoka's batch mode is 2.5 times as fast as its loop on 4,096 starts, with the same steps."""
    workload = Workload("pendulum")
    backend = find_backends(["heyoka-taylor"])[0].load()
    assert isinstance(backend, Backend)

    def without_batches(model: Model, experiment: Experiment, settings: Settings) -> Solver:
        solver = backend.build(model, experiment, settings)
        return replace(solver, batch_outputs=None, batch_loss_and_gradient=None)

    starts = members(workload.problem, 4096)
    calls = [
        partial(workload.build(each, DEFAULT_TOL, sweep=False).loss_and_gradient, starts)
        for each in (backend, replace(backend, build=without_batches))
    ]
    np.testing.assert_allclose(calls[0]()[1], calls[1]()[1], rtol=1e-9)
    gain = ratios_to(times_in_turns(calls, 5.0, fewest=12), 0)[1]
    print(f"heyoka's loop takes {gain:.2f} times as long as its batch mode.\n")
    return bool(gain >= 2.5)


# A part prints its tables, and tells whether it has met the target in its docstring.
PARTS: dict[str, Callable[[], bool]] = {
    part.__name__: part for part in (baseline, stiff, adjoint, petab, diffrax, batch)
}


def main() -> int:
    targets = "\n".join(f"  {name}: {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"the parts and their targets:\n{targets}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("part", nargs="?", choices=PARTS)
    chosen = parser.parse_args().part
    if chosen in (None, "petab") and "ODEARENA_PETAB" not in os.environ:
        parser.error("set ODEARENA_PETAB to a folder that has the PEtab problems in collection/")
    hold({idlest_core()})  # as a row's worker is
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    missed = [name for name, part in PARTS.items() if chosen in (None, name) and not part()]
    print(f"missed: {', '.join(missed)}" if missed else "every target is met")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
