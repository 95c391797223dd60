"""What a task is called in a stored run, and which references are solved for it."""

from dataclasses import replace

import pytest
from support import DECAY_DATA, one_state

from odearena.base.errors import NoReferenceError
from odearena.catalog.backends import builtin_backends
from odearena.measures.cell import Cell
from odearena.measures.references import Need, ReferenceWork
from odearena.measures.task import Task


# The keys are those that stored runs have.
@pytest.mark.parametrize(
    ("backend", "measure", "changes", "key"),
    [
        ("scipy-fd", "gradient", {}, "514d189dc960b48e"),
        ("scipy-fd", "solve", {"batch": 4, "threads": 1}, "0f9043bec2bd98e8"),
        ("scipy-fd", "fit", {"sweep": True}, "e7976700a40181bf"),
        (
            "scipy-fd",
            "train",
            {"sweep": True, "threads": "all", "is_variant": True},
            "90b92f6708ecc076",
        ),
        ("pinn-jax", "fit", {"stock": True}, "a119dd9be9f96ee0"),
    ],
)
def test_a_row_keeps_the_key_under_which_it_was_stored(
    make_problem, monkeypatch, backend, measure, changes, key
):
    problem = make_problem(one_state(), DECAY_DATA)
    monkeypatch.setattr(type(problem), "digest", lambda _: "0" * 64)
    cell = replace(Cell(problem, builtin_backends()[backend]), **changes)
    assert Task(cell, measure).identity()["key"] == key


def test_a_need_that_fails_costs_a_score_unless_it_has_a_fallback(make_problem):
    order = []

    def need(name, *, fails=False, fallback=""):
        def solve(problem, at_guess):
            order.append(name)
            if fails:
                raise NoReferenceError(f"the {name} is too hard")
            return at_guess.outputs.value[0]

        return Need(name, solve, fallback)

    extra = need("extra", fails=True, fallback="it is done without")
    start = need("start")
    hard = need("end", fails=True)
    problem = make_problem(one_state(), DECAY_DATA)
    references = ReferenceWork(problem, 1, [extra, start, hard, start]).references
    assert order == ["start", "end", "extra"]
    assert (references.get(start), references.get(hard)) == (pytest.approx(2), None)
    assert references.why_missing([start, extra], batch=1) == ""
    assert references.why_missing([start, hard], batch=1).endswith(": the end is too hard")
    assert references.notes == [
        "it is done without. The reference could go no further: the extra is too hard."
    ]
