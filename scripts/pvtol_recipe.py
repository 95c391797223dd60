"""Times the PVTOL recipe beside the fastest backend's fit, both warm and in turns.

The recipe is from Rumoca's notebook "Parameter Identification with JAX": diffrax's Tsit5 restarted
at each of 60 intervals with a constant step of 1e-3, and 60 steps of Adam on the logarithms.
Exits with 1 unless ours is within 1e-6 in 1/500 of its time.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from direct import cases
from threadpoolctl import threadpool_limits
from turns import in_turns

from odearena import Array, Backend
from odearena.catalog.backends import find_backends
from odearena.catalog.problems import load_problem
from odearena.fitting.optimizer import minimise
from odearena.measures.cell import Cell
from odearena.programs import runtime
from odearena.programs.objective import Objective


def recipe(case: cases.Case) -> Callable[[], Array]:
    import diffrax
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
    term = diffrax.ODETerm(lambda t, y, args: jnp.array(cases.pvtol(jnp, y, *args)))
    adam = optax.adam(0.05)

    def loss(logs: Any) -> Any:
        def interval(y: Any, u: Any) -> tuple[Any, Any]:
            solution = diffrax.diffeqsolve(
                term, diffrax.Tsit5(), 0, 0.05, 1e-3, y, (jnp.exp(logs), u)
            )
            return solution.ys[-1], solution.ys[-1]

        ys = jnp.vstack([case.y0, jax.lax.scan(interval, case.y0, case.inputs)[1]])
        return ((ys - case.data) ** 2).mean()

    @jax.jit
    def step(logs: Any, state: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(logs)
        update, state = adam.update(gradient, state)
        return value, logs + update, state

    def fit() -> Array:
        logs = jnp.log(case.guess)
        state, best = adam.init(logs), (np.inf, logs)
        for _ in range(60):
            value, following, state = step(logs, state)
            best, logs = min(best, (float(value), logs), key=lambda each: each[0]), following
        return np.asarray(np.exp(best[1]))

    return fit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", default="numba-dopri5")
    parser.add_argument("--loop-flag", action="store_true", help="which the recipe did not have")
    args = parser.parse_args()
    os.environ.update(runtime.environment("jax", "cpu", stock=not args.loop_flag))
    problem = load_problem("pvtol")
    cell = Cell(problem, find_backends([args.backend])[0])
    backend = cell.backend.load()
    assert isinstance(backend, Backend)
    runtime.start(backend, "cpu", "float64")
    objective = Objective(backend, problem, cell.settings(state_scale=1.0))
    fits: dict[str, Callable[[], Array]] = {
        "published recipe": recipe(cases.load("pvtol", problem.guess)),
        backend.name: lambda: (
            minimise(objective, problem.parameters, cell.optimizer, cell.tol).parameters
        ),
    }
    with threadpool_limits(1, "blas"):
        errors = [np.abs(fit() / problem.truth - 1).max() for fit in fits.values()]
        times = np.median(in_turns(list(fits.values()), 0, fewest=7), axis=0)
    for name, seconds, error in zip(fits, times, errors, strict=True):
        print(f"{name}: {1e3 * seconds:.4g} ms, recovery error {error:.1e}")
    print(f"ratio: {times[0] / times[1]:.0f}")
    return int(errors[1] > 1e-6 or times[0] / times[1] < 500)


if __name__ == "__main__":
    raise SystemExit(main())
