"""The functions by which an exported program is used. `program.py` chooses among them.

Nothing here runs within odearena. The program gets this source, and its own values in place of the
names below.
"""

import argparse
import json
import timeit
from dataclasses import replace
from functools import cache, lru_cache, wraps
from typing import Any

import numpy as np
from numpy import asarray  # `np.asarray` takes a hundredth of the shortest call to look up

from odearena.base.errors import SolverError
from odearena.model.arrays import Array
from odearena.model.codegen import Function
from odearena.model.experiment import distinct_times
from odearena.programs.total import Posterior, summed

_GIVEN: Any = None

PROBLEM: str = _GIVEN
NAMES: list[str] = _GIVEN  # of the parameters
STATES: list[str] = _GIVEN
COLUMNS: list[str] = _GIVEN
GUESS: Array = _GIVEN
LOWER: Array = _GIVEN
UPPER: Array = _GIVEN
SIZES: Array = _GIVEN
IS_LOG: Array = _GIVEN
SPANS: Array = _GIVEN  # for each experiment, the first and last time at which its inputs are known
SOLVED_BY: Any = _GIVEN  # for each experiment, its driver and its member there, or −1
LEAST_LOSS_SIZE: float = _GIVEN
IS_FLOAT64: bool = _GIVEN
IS_ON_CPU: bool = _GIVEN
DRIVERS: list[Any] = _GIVEN
DRIVER: Any = _GIVEN  # if there is only one
POSTERIOR: Posterior = _GIVEN
outputs: Function = _GIVEN
residuals: Function = _GIVEN
prior: Function = _GIVEN
mean_square: Function = _GIVEN
mean_square_and_gradient: Function = _GIVEN
loss_and_gradient: Function = _GIVEN
driver_of: Function = _GIVEN


def mean_square_in_framework(p: Any) -> Any:
    """Gives the mean square of the residuals, in a form that the framework can differentiate."""
    return sum(driver.objective(p) for driver in DRIVERS)


def mean_square_in_numpy(p: Array) -> float:
    """Gives the mean square of the residuals, from a solve of each experiment."""
    total = 0.0
    for driver in DRIVERS:
        experiment = driver.experiment
        own = experiment.own(np.asarray(p, float).reshape(GUESS.shape))
        rows = experiment.rows
        inputs = experiment.inputs[rows]
        times = experiment.times[rows].reshape(len(rows), *[-1] * (inputs.ndim - 2))
        data = (experiment.readings, experiment.weights)
        misfits = residuals(times, driver.states(own)[rows], inputs, own, *data)
        total += (experiment.weights * misfits**2).sum()
    return total


def negative_log_likelihood(p: Any) -> Any:
    """Gives the negative log-likelihood."""
    return POSTERIOR.scale * mean_square(p) + POSTERIOR.constant


def negative_log_posterior(p: Any) -> Any:
    """Gives the negative log-likelihood with the priors, which are 0 outside LOWER and UPPER."""
    return POSTERIOR.scale * mean_square(p) + POSTERIOR.constant + prior(p)[0]


@cache
def parts() -> list[Any]:
    """Gives each driver's experiment, its function, and its data, which are placed only once."""
    return [
        (x.experiment, x.loss_and_gradient, x.place(x.experiment.readings, x.experiment.weights))
        for x in DRIVERS
    ]


@cache
def placed() -> Any:
    """Gives the data as the driver takes them, which is worked out only once."""
    return DRIVER.place(DRIVER.experiment.readings, DRIVER.experiment.weights)


def gradient_of_one(p: Array) -> tuple[float, Array]:
    """Gives the mean square of the residuals and its gradient, from and to NumPy."""
    p = asarray(p, float)
    if p.ndim != 1 or len(p) != len(NAMES):
        raise ValueError(f"p should be a vector of {len(NAMES)} parameters")
    return DRIVER.loss_and_gradient(p, placed())  # type: ignore[no-any-return]


def gradient_of_all(p: Array) -> tuple[float, Array]:
    """Gives the mean square of the residuals and its gradient, from and to NumPy."""
    return summed(parts(), np.asarray(p, float).reshape(GUESS.shape))


def gradient_of_likelihood(p: Array) -> tuple[float, Array]:
    """Gives the value of `objective` and its gradient, from and to NumPy."""
    return POSTERIOR(np.asarray(p, float), *mean_square_and_gradient(p))


def gradient_of_posterior(p: Array) -> tuple[float, Array]:
    """Gives the value of `objective` and its gradient, from and to NumPy."""
    p = np.asarray(p, float)
    if ((p < LOWER) | (p > UPPER))[POSTERIOR.places].any():
        return np.inf, np.zeros(len(p))
    return POSTERIOR(p, *mean_square_and_gradient(p))


def in_precision(function: Function) -> Function:
    """Lets JAX work as it was timed during a call, and leaves its settings as they were."""
    import jax

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        config: Any = jax.config
        has_all_digits = IS_ON_CPU or config.jax_default_matmul_precision == "highest"
        if config.jax_enable_x64 == IS_FLOAT64 and has_all_digits:
            return function(*args, **keywords)
        home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it has moved
        with home.enable_x64(IS_FLOAT64), jax.default_matmul_precision("highest"):
            return function(*args, **keywords)

    return call


def compiled_once(function: Function) -> Function:
    """Compiles it, and refuses to let JAX compute in float32 what was checked in float64."""
    import jax

    compiled = jax.jit(function)

    @wraps(function)
    def call(p: Any) -> Any:
        if IS_FLOAT64 and jax.numpy.result_type(float) != np.float64:
            raise TypeError('call jax.config.update("jax_enable_x64", True) first')
        return compiled(jax.numpy.asarray(p, np.float64 if IS_FLOAT64 else np.float32))

    return call


def driver_of_single(experiment: int) -> Any:
    return DRIVERS[experiment]


def driver_of_member(experiment: int) -> Any:
    """Gives a driver for that experiment alone, which may be a stack with one member."""
    number, member = SOLVED_BY[experiment]
    driver = DRIVERS[number]
    return driver if member < 0 else replace(driver, experiment=driver.experiment.take([member]))


@lru_cache(maxsize=32)
def driver_at(experiment: int, wanted: tuple[float, ...]) -> tuple[Any, Any]:
    """Gives a driver for other times, and the places of the wanted ones among all that it has."""
    driver = driver_of(experiment)
    old = driver.experiment
    switches = old.times.ravel()[old.edges]
    times = distinct_times(np.append(switches, wanted))
    edges = np.searchsorted(times, switches, side="right") - 1
    segment = np.searchsorted(edges[:-1], range(len(times)), side="right") - 1
    inputs = old.levels[segment] + (old.slopes[segment].T * (times - switches[segment])).T
    inputs[edges] = old.inputs[old.edges]
    edges[-1] = len(times) - 1
    new = replace(old, times=times.reshape(-1, *old.times.shape[1:]), edges=edges, inputs=inputs)
    return replace(driver, experiment=new), np.searchsorted(times, wanted, side="right") - 1


def simulate(p: Array, times: Any = None, experiment: int = 0) -> dict[str, Any]:
    """Gives the `states` and `outputs` of an experiment at those times, or at its readings'."""
    if times is None:
        record = driver_of(experiment).experiment
        is_read = record.weights.any(axis=-1).ravel()
        times = np.unique(record.times.ravel()[record.rows][is_read])
    times = np.asarray(times, float).ravel()
    first, last = SPANS[experiment]
    if not ((first <= times) & (times <= last)).all():
        raise ValueError(f"the experiment and its inputs are known from t = {first} to {last}")
    driver, places = driver_at(experiment, tuple(times))
    own = driver.experiment.own(np.asarray(p, float).reshape(GUESS.shape))
    states = driver.states(own)[places].reshape(len(times), -1)
    inputs = driver.experiment.inputs[places].reshape(len(times), -1)
    observed = outputs(times, states, inputs, own.ravel())
    return {
        "times": times,
        "states": dict(zip(STATES, states.T, strict=True)),
        "outputs": dict(zip(COLUMNS, observed.T, strict=True)),
    }


def fit() -> tuple[Array, float]:
    """Runs L-BFGS-B from the guess, on each parameter in units of its size or on its logarithm."""
    import scipy.optimize

    def to_x(p: Array) -> Array:
        return np.where(IS_LOG, np.log(np.maximum(p / SIZES, 1e-150)), p / SIZES)

    def to_p(x: Array) -> Array:
        return np.clip(SIZES * np.where(IS_LOG, np.exp(x * IS_LOG), x), LOWER, UPPER)

    first, gradient = loss_and_gradient(GUESS)
    unit = float(np.linalg.norm(gradient * SIZES)) or 1.0  # so that the first step has length 1
    size = abs(first) + LEAST_LOSS_SIZE

    def scaled(x: Array) -> tuple[float, Array]:
        p = to_p(x)
        try:
            loss, gradient = loss_and_gradient(p)
        except (SolverError, AssertionError):  # a library may report a failure by an assertion
            loss = gradient = np.nan
        if not (loss - first < 1e3 * size and np.isfinite(gradient).all()):  # it then steps back
            return (first + size) / unit, np.zeros_like(x)
        return loss / unit, gradient * np.where(IS_LOG, p, SIZES) / unit

    result = scipy.optimize.minimize(
        scaled,
        to_x(GUESS),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(to_x(LOWER), to_x(UPPER)),
        callback=lambda intermediate_result: print(f"loss {intermediate_result.fun * unit:.8g}"),
        options={"maxiter": 500, "ftol": 1e-14, "gtol": 0},
    )
    return to_p(result.x), result.fun * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="the loss and gradient, as JSON")
    parser.add_argument("--time", action="store_true", help="the seconds for those, warm")
    args = parser.parse_args()
    loss, gradient = loss_and_gradient(GUESS)
    if not np.isfinite([loss, *gradient]).all():
        raise SystemExit("the loss or its gradient is not finite at the guess")
    result: dict[str, Any] = {"problem": PROBLEM}
    if args.check:
        result["loss"] = float(loss)
        result["gradient"] = dict(zip(NAMES, gradient.tolist(), strict=True))
        result["steps"] = int(sum(driver.steps for driver in DRIVERS)) or None
    elif args.time:
        timer = timeit.Timer(lambda: loss_and_gradient(GUESS))
        result["seconds"] = np.median(timer.repeat(5 * timer.autorange()[0], 1))
    else:
        p, loss = fit()
        result["loss"] = float(loss)
        result["parameters"] = dict(zip(NAMES, p.tolist(), strict=True))
    print(json.dumps(result, indent=2))
