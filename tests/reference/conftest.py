import pytest

from odearena.model import machine_code
from odearena.reference import compiled, equations


@pytest.fixture(params=["compiled", "in NumPy"])
def either_way(request, monkeypatch):
    """Runs a test with llvmlite, and as if only the core dependencies were installed."""
    if request.param == "in NumPy":
        for module in (machine_code, compiled):
            monkeypatch.setattr(module, "is_available", lambda: False)
    elif not machine_code.is_available():
        pytest.skip("it needs llvmlite")
    equations._cached_equations.cache_clear()
    yield
    equations._cached_equations.cache_clear()
