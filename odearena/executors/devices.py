"""Asks a framework for its GPU, in a worker so that this process never imports it."""

import os
import re
from collections.abc import Collection
from functools import cache, partial
from typing import NamedTuple

from odearena.base.errors import UnavailableError, one_line
from odearena.base.hardware import card_name, may_have_a_gpu
from odearena.execution.limits import Limits
from odearena.execution.worker import START_UP_S, WorkerFailure, call
from odearena.model.codegen import Framework
from odearena.programs import runtime

# The words of CUDA's runtime, which torch passes on; of its driver; and of XLA.
_CARD_IS_BUSY = re.compile(
    r"busy or unavailable|cudaErrorDevicesUnavailable"
    r"|CUDA_ERROR_DEVICE_UNAVAILABLE|cuDevicePrimaryCtxRetain"
    r"|no supported devices found for platform",
    re.I,
)


class Gpu(NamedTuple):
    present: bool
    text: str  # its name, or why there is none


@cache
def find_gpu(framework: Framework) -> Gpu:
    variables = runtime.environment(framework, "gpu", stock=True)
    try:
        return call(partial(_look, framework), Limits(START_UP_S), variables=variables)
    except WorkerFailure as failure:
        return Gpu(False, f"asked for a GPU, {failure.explained.removesuffix('; raise --timeout')}")


def says_card_is_busy(reason: str) -> bool:
    """Whether a process would give this error if another held a card in exclusive mode."""
    return bool(_CARD_IS_BUSY.search(reason))


def with_gpu(frameworks: Collection[Framework]) -> list[Framework]:
    return [each for each, gpu in _asked(frameworks).items() if gpu.present]


def _asked(frameworks: Collection[Framework]) -> dict[Framework, Gpu]:
    """Each takes seconds to answer, so none is asked on a machine that plainly has no card.

    They are asked one after another, since a card in exclusive mode admits only one process.
    """
    if not frameworks or not may_have_a_gpu():
        return {}
    return {framework: find_gpu(framework) for framework in frameworks}


def unused_gpus(frameworks: Collection[Framework]) -> list[str]:
    """A sentence for each framework that cannot use a card which this machine has."""
    found = _asked(frameworks)
    lacking = {framework: gpu.text for framework, gpu in found.items() if not gpu.present}
    seen = (gpu.text for gpu in found.values() if gpu.present)
    if not lacking or not (card := next(seen, None) or card_name()):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}"
    return [
        f"This machine has a GPU ({card}), but no {framework} backend is measured on it: "
        f"{cause}{hint}."
        for framework, cause in lacking.items()
    ]


def _look(framework: Framework) -> Gpu:
    try:
        return Gpu(True, runtime.wake(framework, "gpu"))
    except UnavailableError as error:
        return Gpu(False, str(error))
    except Exception as error:
        return Gpu(False, one_line(error))
