"""A plug-in that JAX finds and starts as it would the one for CUDA. Its card is the CPU.

The variable STAND_IN chooses how it fails. With "exclusive" and "aborts", the card is the lock file
that CARD_LOCK names, which only one live process can hold.
"""

import fcntl
import logging
import os

from jax._src import hardware_utils, xla_bridge
from jax.extend.backend import register_backend_factory

OLD_DRIVER = "CUDA driver version is insufficient\nfor CUDA runtime version"


def initialize():
    way = os.environ["STAND_IN"]
    if way == "raises":
        raise RuntimeError("Unable to load CUDA") from RuntimeError(OLD_DRIVER)
    if way == "logs":
        logging.getLogger(__name__).warning("The check of versions failed: %s", OLD_DRIVER)
        return
    # JAX skips the platform unless it sees a file of NVIDIA's driver.
    hardware_utils.has_visible_nvidia_gpu = lambda: way != "no card"
    register_backend_factory("cuda", _client, priority=500, fail_quietly=way == "fails quietly")


def _client():
    way = os.environ["STAND_IN"]
    if way not in ("exclusive", "aborts"):
        raise RuntimeError(OLD_DRIVER)
    card = os.open(os.environ["CARD_LOCK"], os.O_CREAT | os.O_RDWR)  # It stays open until the end.
    try:
        fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if way == "aborts":
            os.abort()
        raise RuntimeError("INTERNAL: no supported devices found for platform CUDA") from None
    return xla_bridge.make_cpu_client()
