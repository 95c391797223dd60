"""A process of a further set, which adds only times to rows that have their statuses."""

from dataclasses import replace

import pytest
from support import DECAY_DATA, one_state

from odearena.catalog.backend_ref import BackendRef
from odearena.catalog.backends import builtin_backends
from odearena.measures.cell import Cell
from odearena.measures.task import Task, references_for
from odearena.timing.bench import Bench
from odearena.timing.trial import Trial, outcome_after


class OneRound:
    """Does what pytest-benchmark's fixture does when disabled. A test can have only one."""

    stats = None

    def __init__(self):
        self.extra_info = {}

    def pedantic(self, target, args=(), setup=None, rounds=1):
        return target(*(setup()[0] if setup else args))


@pytest.mark.parametrize(("is_further", "builds"), [(False, 2), (True, 1)])
def test_only_a_further_fit_uses_what_the_gradient_has_built(
    make_problem, monkeypatch, is_further, builds
):
    ref = builtin_backends()["scipy-lsoda-fd"]
    backend = ref.load()
    built = []

    def build(*arguments):
        built.append(backend.build(*arguments))
        return built[-1]

    monkeypatch.setattr(BackendRef, "load", lambda _: replace(backend, build=build))
    cell = Cell(make_problem(one_state(), DECAY_DATA), ref)
    tasks = [Task(cell, "gradient"), Task(cell, "fit")]
    bench = Bench(
        references_for(tasks), fresh_process=True, with_costs=False, is_further=is_further
    )
    for task in tasks:
        trial = Trial(task, OneRound(), bench)
        trial.measure()
    fit = outcome_after(trial, None)
    assert (fit.status, len(built)) == ("ok", builds)
    assert (fit.first_call_s is None) == is_further
