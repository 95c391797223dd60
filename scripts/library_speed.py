"""Times backends against each other at equal gradient error, in turns within one process.

As in a run's rows, a call is the gradient at the guess and at the points of a fit. Each backend
takes the loosest tolerance that reaches the error. The script exits with 1 if a target is missed.
"""

import argparse
import os
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from equal_error import Ladder, Workload, ratios_to, times_in_turns

from odearena import Backend
from odearena.catalog.backends import find_backends
from odearena.programs import runtime

# Each of the others is slower than one of these, as the published run shows.
RIVALS = (
    "heyoka-taylor",
    "diffsol-tsit45",
    "diffsol-tsit45-adjoint",
    "diffsol-bdf",
    "casadi-cvodes-adams",
    "diffrax-tsit5-forward",
    "diffrax-tsit5-sensitivities",
    "diffrax-tsit5-fixed",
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
    shown = table.rename(columns=lambda error: f"{problem}, error {error:g}")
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


# A part prints its tables, and tells whether it has met the target in its docstring.
PARTS: dict[str, Callable[[], bool]] = {part.__name__: part for part in (baseline, stiff, adjoint)}


def main() -> int:
    targets = "\n".join(f"  {name}: {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"the parts and their targets:\n{targets}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("part", nargs="?", choices=PARTS)
    chosen = parser.parse_args().part
    os.environ.update(runtime.environment("jax", "cpu", stock=False))
    missed = [name for name, part in PARTS.items() if chosen in (None, name) and not part()]
    print(f"missed: {', '.join(missed)}" if missed else "every target is met")
    return int(bool(missed))


if __name__ == "__main__":
    raise SystemExit(main())
