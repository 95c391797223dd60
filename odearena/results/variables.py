"""The environment variables that change how fast a library is."""

import os
import re
from collections.abc import Mapping

_CHANGES_SPEED = re.compile(
    r"(?!KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK)"  # which threadpoolctl sets when it is imported
    r"(XLA|JAX|EQX|TORCH|PYTORCH|ATEN|CUDA|OMP|KMP|MKL|OPENBLAS|VECLIB|NPY|NUMBA|MALLOC)_"
    r"(?!.*(TOKEN|SECRET|PASSWORD|KEY))|LD_PRELOAD|PYTHON(MALLOC|DEVMODE|TRACEMALLOC)"
)
# These say where a machine has its cards and its libraries, and differ between batch jobs.
_OF_THE_MACHINE = ("CUDA_", "LD_PRELOAD")


def speed_variables() -> dict[str, str]:
    return changing_speed(os.environ)


def changing_speed(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in sorted(variables) if _CHANGES_SPEED.match(name)}


def portable_variables() -> dict[str, str]:
    """Those that go with the work to another machine."""
    return {k: v for k, v in speed_variables().items() if not k.startswith(_OF_THE_MACHINE)}
