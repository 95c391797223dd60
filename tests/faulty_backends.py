"""A backend file, as a user would write one: y = 2 exp(−kt) in closed form, with planted faults."""

import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from odearena import Backend, Solver


def exact(model, experiment, settings):
    t = experiment.times[experiment.rows][:, None]

    def outputs(p):
        return 2 * np.exp(-p[0] * t)

    def loss_and_gradient(p, readings, weights):
        y = outputs(p)
        slope = np.sum(-2 * weights * (y - readings) * t * y)
        return np.sum(weights * (y - readings) ** 2), np.array([slope])

    return Solver(outputs=outputs, loss_and_gradient=loss_and_gradient)


def faulty(name, *, gradient=None, outputs=None, **options):
    """Each fault is given the right answer, and what it returns is the backend's."""

    def build(*args):
        right = exact(*args)
        if gradient:
            return replace(
                right, loss_and_gradient=lambda *a: gradient(*right.loss_and_gradient(*a))
            )
        return replace(right, outputs=lambda p: outputs(right.outputs(p)))

    return Backend(name=name, build=build, **options)


def hang(_):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    Path(os.environ["HANG_PIDS"]).write_text(f"{os.getpid()} {helper.pid}")
    ctypes.PyDLL(None).sleep(300)  # as compiled code may, it lets no other thread run


def hoard(_):
    held = []
    while len(held) < 300:  # 3 GB, and then it gives up, so that a missed limit is a wrong row
        held.append(np.ones(1_250_000))


def flood(_):
    for _ in range(2000):
        os.write(1, b"x" * 50_000)
    raise RuntimeError("after the flood")


def chatter(outputs):
    print('{"finished": "fit"}')
    raise RuntimeError("[red]a|b <script>\nsecond line")


def recompile(outputs):
    import jax

    return np.asarray(jax.jit(lambda x: x + 0)(outputs))


ALL = [
    Backend(name="exact", build=exact),
    faulty("hangs", outputs=hang),
    faulty("segfaults", outputs=lambda _: ctypes.string_at(0)),
    faulty("hoards", outputs=hoard),
    faulty("floods", outputs=flood),
    faulty("exits", outputs=lambda _: os._exit(0)),
    faulty("raises", outputs=chatter),
    faulty("misshapen", outputs=np.ravel),
    faulty("recompiles", outputs=recompile, framework="jax"),
    faulty("wrong-gradient", gradient=lambda loss, gradient: (loss, -gradient)),
    faulty("wrong-loss", gradient=lambda loss, gradient: (2 * loss, gradient)),
    faulty("not-a-number", gradient=lambda loss, gradient: (loss, gradient * np.nan)),
    Backend(name="absent", build=exact, requires=("no_such_library",)),
    Backend(name="undeclared", build=lambda *_: __import__("no_such_library")),
]
BACKENDS = [each for each in ALL if each.name in os.environ.get("ONLY", each.name).split(",")]
