"""The settings under which a problem file runs. The process gets its own back afterwards."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@contextmanager
def repeatably(*, uses_torch: bool) -> Iterator[None]:
    """Seeds the global generators, since a network's random weights are a part of its problem.

    The gate's two sides, and a run that is resumed, would otherwise each load another problem.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        np.random.seed(0)  # noqa: NPY002
        if uses_torch:
            with suppress(ImportError):  # the file's own import will say so
                import torch  # noqa: F401
        if library := sys.modules.get("torch"):
            stack.callback(library.set_rng_state, library.get_rng_state())
            library.default_generator.manual_seed(0)
        if _PREALLOCATE not in os.environ:  # or JAX would take most of a GPU from the workers
            os.environ[_PREALLOCATE] = "false"
            stack.callback(os.environ.pop, _PREALLOCATE, None)
        yield
