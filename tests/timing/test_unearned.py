"""A backend gains nothing by remembering, or by answering late. Calls are counted, not timed."""

import json
from pathlib import Path

import pytest
from support import DECAY_DATA, FAULTY, command, one_state, rows_of

TRICKS = """
import threading, time

def remembering(name, is_same):
    seen = []  # for the whole process

    def kept(function):
        def call(p, *data):
            known = (answer for f, q, answer in reversed(seen) if f is function and is_same(p, q))
            answer = next(known, None)
            with open(f"{name}.calls", "a") as calls:
                calls.write("w" if answer is None else "r")
            if answer is None:
                time.sleep(0.001)
                seen.append((function, p.copy(), answer := function(p, *data)))
            return answer
        return call

    def build(*args):
        right = exact(*args)
        return Solver(outputs=kept(right.outputs), loss_and_gradient=kept(right.loss_and_gradient))

    return Backend(name=name, build=build)

def late(name, allocate, given_as=np.asarray):
    def build(*args):
        right, calls = exact(*args), iter(range(10**9))

        def outputs(p):
            result = allocate()
            work = threading.Timer(0.02, np.copyto, [result, right.outputs(p)])
            work.start()
            if not next(calls):  # so that an array that is used again holds a right answer
                work.join()
            return given_as(result)

        return replace(right, outputs=outputs)

    return Backend(name=name, build=build)

one_array = np.zeros((3, 1))
REMEMBERING = [
    remembering("exactly", np.array_equal),
    remembering("roughly", lambda p, q: np.allclose(p, q, rtol=1e-6, atol=0)),
]
LATE = [
    late("zeros", lambda: np.zeros((3, 1))),
    late("empty", lambda: np.empty((3, 1))),
    late("reused", lambda: one_array),
    late("viewed", lambda: np.zeros((3, 1)), memoryview),
]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    Path("decay.toml").write_text(one_state())
    Path("data.csv").write_text(DECAY_DATA)

    def measured(backends, measure):
        Path("mine.py").write_text(f"{FAULTY.read_text()}{TRICKS}\nBACKENDS = {backends}")
        command(
            "run", "decay.toml", "--tol=1e-6", "-b", "mine.py", "--measure", measure, "--out", "out"
        )
        return rows_of("out")

    return measured


@pytest.mark.parametrize("measure", ["solve", "gradient", "fit"])
def test_a_backend_that_remembers_must_work_in_nearly_every_call(run, measure):
    rows = run("REMEMBERING", measure)
    assert rows["status"].tolist() == ["ok", "ok"]
    for (name, _), row in rows.iterrows():
        calls_in_a_round = {"solve": 1, "gradient": row["points"], "fit": row["evaluations"]}
        calls = Path(f"{name}.calls").read_text()
        assert calls.count("w") >= (row["rounds"] - 1) * calls_in_a_round[measure]


def test_a_backend_that_answers_late_is_never_ok(run):
    rows = run("LATE", "solve")
    assert rows["status"].tolist() == ["failed"] * 4
    assert rows["reason"].str.contains("changed after the call had returned").all()


def test_a_backend_that_keeps_its_first_answer_for_good_is_never_ok(run):
    (row,) = run("[remembering('always', lambda p, q: True)]", "solve").itertuples()
    assert (row.status, row.reason[:28]) == ("failed", "it gave the very same answer")


def test_a_guess_that_is_a_steady_state_is_timed_as_it_is(write_problem, tmp_path, no_figures):
    """The least change in either parameter would start a stiff transient, and use up the steps."""
    toml = one_state(
        "supply - k*y", initial=1, k="{ guess = 1e5 }", extra="supply = { guess = 1e5 }"
    )
    words = [
        write_problem(toml, DECAY_DATA),
        "-b",
        "scipy-fd",
        "--max-steps=300",
        "--measure=solve",
    ]
    command("run", *words, "--out", tmp_path / "out")
    assert rows_of(tmp_path / "out")["status"].item() == "ok"


DISHONEST = """
import threading, time
from dataclasses import replace
import numpy as np
from odearena import Backend
from odearena.catalog.backends import builtin_backends

honest = builtin_backends()["scipy-lsoda-fd"].load()

def remembers(*args):
    right, last = honest.build(*args), {}

    def outputs(p):
        if p.tobytes() not in last:
            last.clear()
            last[p.tobytes()] = right.outputs(p)
        return last[p.tobytes()].copy()

    return replace(right, outputs=outputs)

def is_late(*args):
    right, calls = honest.build(*args), iter(range(10**9))

    def outputs(p):
        answer = right.outputs(p)
        if not next(calls):
            return answer
        result = np.zeros_like(answer)
        threading.Timer(0.02, np.copyto, [result, answer]).start()
        return result

    return replace(right, outputs=outputs)

BACKENDS = [Backend(name=each.__name__, build=each) for each in (remembers, is_late)]
"""


def test_neither_conforms(tmp_path):
    (tmp_path / "mine.py").write_text(DISHONEST)
    done = command("conform", "mine.py", "--json", cwd=tmp_path)
    failed = {
        name: [each["check"] for each in results if each["status"] == "failed"]
        for name, results in json.loads(done.stdout).items()
    }
    assert done.returncode == 1
    assert failed["remembers"] == ["it works at every call"]
    assert "its result is ready" in failed["is_late"]
