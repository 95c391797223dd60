"""Keeps the threads of SciPy's own BLAS from slowing an optimiser down."""

from contextlib import AbstractContextManager
from pathlib import Path


def single_threaded_optimiser() -> AbstractContextManager[object]:
    """Limits SciPy's BLAS to one thread. More can make L-BFGS-B 50× slower on a busy machine."""
    from threadpoolctl import ThreadpoolController  # only now, since importing it sets a variable

    pools = ThreadpoolController()
    libraries = [pool["filepath"] for pool in pools.info()]
    of_scipy = [path for path in libraries if "scipy" in Path(path).parent.name]
    limit: AbstractContextManager[object] = pools.select(filepath=of_scipy).limit(limits=1)
    return limit
