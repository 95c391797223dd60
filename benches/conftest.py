import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # `pytest_plugins` is refused in a conftest that is not the top one.
    pluginmanager.import_plugin("odearena.timing.plugin")
