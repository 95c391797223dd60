"""Writes a judged row into its outcome, and into pytest-benchmark's own entry for it."""

from collections.abc import Mapping
from typing import Any

from pytest_benchmark.fixture import BenchmarkFixture

from odearena.store.columns import TIMING
from odearena.store.measurement import Outcome


class NotOkError(AssertionError):
    """Fails a bench that was timed, and whose answer is wrong or cannot be scored."""


def record(
    benchmark: BenchmarkFixture, outcome: Outcome, identity: Mapping[str, Any], group: str
) -> None:
    """Gives the outcome its rounds. pytest-benchmark ranks the right rows of a group together."""
    benchmark.extra_info.update(identity, status=outcome.status, **outcome.values)
    stats = benchmark.stats
    if stats is None:  # under --benchmark-disable
        return
    stats.group = group if outcome.status == "ok" else f"{group} ({outcome.status})"
    outcome.details["timing"] = TIMING
    outcome.samples = list(stats["data"])
    entry = stats.as_dict(stats=False)
    kept = ("group", "name", "fullname", "param", "options")
    outcome.details["benchmark"] = {key: entry[key] for key in kept}
