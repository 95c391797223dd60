"""Backends for y' = −k y whose error, memory and faults are known."""

import os
import time
from pathlib import Path

import numpy as np

from odearena import Backend, Solver


def _planted(name, *, error=lambda tol: 0.0, megabytes=0, hangs_below=0.0, wrong_member=None):
    def build(model, experiment, settings):
        t, rate = experiment.times[:, None], model.functions("numpy").rate

        def loss_and_gradient(p, readings, weights):
            if settings.rtol < hangs_below:
                Path(os.environ["HANG_PIDS"]).write_text(str(os.getpid()))
                time.sleep(600)
            np.ones(megabytes * 125_000)
            for _ in range(7):
                rate(0.0, p, None, p)
            y = 2 * np.exp(-p[0] * t)
            slope = np.sum(-2 * weights * (y - readings) * t * y) * (1 + error(settings.rtol))
            return np.sum(weights * (y - readings) ** 2), np.array([slope])

        def batch(p, *data):
            losses, gradients = map(
                np.array, zip(*(loss_and_gradient(k, *data) for k in p), strict=True)
            )
            gradients[wrong_member] *= 2
            return losses, gradients

        return Solver(
            outputs=lambda p: 2 * np.exp(-p[0] * t),
            loss_and_gradient=loss_and_gradient,
            batch_outputs=wrong_member and (lambda p: 2 * np.exp(-p[:, None] * t)),
            batch_loss_and_gradient=wrong_member and batch,
        )

    return Backend(name=name, build=build, floor=name == "as-asked")


BACKENDS = [
    _planted("as-asked", error=lambda tol: 3 * tol, megabytes=40),
    _planted("fast-and-stuck", error=lambda tol: 5e-5, wrong_member=37),
    _planted("hangs", hangs_below=5e-7),
]
