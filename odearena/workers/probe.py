"""Asks a framework for its GPU, in a process of its own so that ours never imports it."""

import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, cast

from odearena.errors import UnavailableError, one_line
from odearena.frameworks import runtime
from odearena.hardware import card_name
from odearena.model.codegen import Framework
from odearena.workers.child import START_UP_S, Child


class Gpu(NamedTuple):
    present: bool
    text: str  # its name, or why there is none


@cache
def find_gpu(framework: Framework) -> Gpu:
    variables = runtime.environment(framework, "gpu", stock=True)
    with Child(__name__, framework, variables, None) as child:
        try:
            answer = child.next_event(START_UP_S)
        except TimeoutError:
            answer = None
        return Gpu(**answer) if answer else Gpu(False, f"asked for a GPU, it {child.ending()}")


def unused_gpu_notes(frameworks: Iterable[Framework]) -> list[str]:
    """One for each framework that cannot use a card which this machine has."""
    found = {framework: find_gpu(framework) for framework in frameworks}
    lacking = {framework: gpu.text for framework, gpu in found.items() if not gpu.present}
    seen = (gpu.text for gpu in found.values() if gpu.present)
    if not lacking or not (card := next(seen, None) or card_name()):
        return []
    hiding = [name for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS") if name in os.environ]
    return [
        f"This machine has a GPU ({card}), but no {framework} backend is measured on it: {cause}"
        + "".join(
            f"; {name} is {os.environ[name]!r}"
            for name in hiding
            if framework == "jax" or name.startswith("CUDA")
        )
        + "."
        for framework, cause in lacking.items()
    ]


def _look(framework: Framework) -> dict[str, Any]:
    try:
        return Gpu(True, runtime.wake(framework, "gpu"))._asdict()
    except UnavailableError as error:
        return Gpu(False, str(error))._asdict()
    except Exception as error:
        return Gpu(False, one_line(error))._asdict()


if __name__ == "__main__":
    print(json.dumps(_look(cast("Framework", sys.argv[1]))))
