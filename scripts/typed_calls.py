"""Calls that mypy must accept, and must reject. It reports an `ignore` that is not needed."""

from pathlib import Path

import numpy as np

import odearena


def accepted() -> float:
    odearena.run(["pendulum"], "scipy-fd", tol=[1e-4, 1e-8], out=Path("out"), epochs=10)
    odearena.run(odearena.load("pendulum"), tol=np.logspace(-8, -4, 5), measure="gradient")
    return odearena.fit("pendulum", starts=3, tol=1e-9, seed=1).parameters["b"]


def rejected() -> None:
    odearena.fit("pendulum", starts="many")  # type: ignore[arg-type]
    odearena.fit("pendulum", epochs="many")  # type: ignore[arg-type]
    odearena.fit("pendulum", tolerance=1e-9)  # type: ignore[call-arg]
    odearena.run("pendulum", device="tpu")  # type: ignore[arg-type]
