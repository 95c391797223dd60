"""The limits on a problem's and a study's size, and how the work of reading grows."""

import sys

import numpy as np
import pytest
from support import LINE, command, one_state

import odearena
from odearena import xp
from odearena.readers import limits

DATA = {"t": [0.0, 1.0], "y": [2.0, 1.0]}
GROUPS = {"id": np.arange(2000) // 2, "t": [0.0, 1.0] * 1000, "y": [2.0, 1.0] * 1000}
BY_GROUP = {"time": "t", "group": "id"}
HUGE = np.broadcast_to(1.0, (10**6, 10**4))  # which takes no memory as it is
DOSE = {"y": "y + 1"}


def load(table=DATA, **more):
    definition = {
        "parameters": {"k": {"guess": 1.0}},
        "states": {"y": {"initial": 2, "rate": "-k*y"}},
        "data": {"time": "t"},
        "observe": {"y": "y"},
    }
    return odearena.load(definition | more, table)


def beside_k(**parameters):
    return {"parameters": {"k": {"guess": 1.0}} | parameters}


def on_many_states(rate):
    return {"states": {"y": {"initial": np.ones(10_000), "rate": rate}}}


def nested_in_itself():
    entries = []
    entries.append(entries)
    return entries


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (beside_k(w={"guess": HUGE}), "w.guess: this makes 10,000,000,000 fitted parameters"),
        (beside_k(w={"guess": [1.0] * limits.PARAMETERS}), "w.guess: .* 1,200,001 fitted"),
        (beside_k(w=HUGE), r"\] w: this makes 10,000,000,000 entries .* limit is 15,000,000"),
        (beside_k(w=[range(10**30)]), r"\] w: this makes .* entries"),
        (beside_k(w=nested_in_itself()), r"\] w: is nested more than 100 levels"),
        (
            beside_k(a=np.ones((10**4, 1)), b=np.ones(10**4)) | {"define": {"c": "a*b"}},
            r"\[define\] c: an array of the shape \(10000, 10000\) has 100,000,000 entries",
        ),
        (on_many_states(lambda y: (y[:, None] - y).sum(1)), "y.rate: an array of the shape"),
        (on_many_states(lambda y: (y[:, None] @ y[None]).sum(1)), "y.rate: an array of the shape"),
        (on_many_states(lambda y: xp.stack([y] * 2000).sum(0)), "y.rate: an array of the shape"),
        (on_many_states(lambda y: HUGE @ y), "y.rate: an array of the shape"),
        ({"events": {"e": {"at": range(10**12), "set": DOSE}}}, "e.at: .* limit is 1,000,000"),
        (
            beside_k(w=np.ones(200_000)) | {"experiments": {"a": {"w": 2}}},
            "w: this makes 200,000 values that differ by experiment",
        ),
    ],
)
def test_a_problem_beyond_a_limit_is_refused_with_its_key(more, message):
    with pytest.raises(odearena.InputError, match=message):
        load(**more)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (beside_k(w={"guess": np.ones(2000), "each": True}), "2,000,001 fitted parameters with"),
        (
            beside_k(w={"guess": np.ones(60_000)}, c={"guess": 1, "each": True}),
            "60,002,000 pairs of a parameter and an experiment",
        ),
        (
            {"simulate": {"times": {"from": 0, "to": 1, "count": 10**6}}},
            r"\[simulate\] times: this makes 1,000,000,000 readings in 1,000 experiment",
        ),
    ],
)
def test_the_limits_count_the_experiments(more, message):
    with pytest.raises(odearena.InputError, match=message):
        load(GROUPS, data=BY_GROUP, **more)


def test_arrays_count_together_and_an_array_used_twice_counts_once(monkeypatch):
    monkeypatch.setattr(limits, "ENTRIES", 1000)
    table = np.arange(600.0)
    load(define={"a": lambda y: (y * table).sum(), "b": lambda y: (y + table).sum()})
    with pytest.raises(odearena.InputError, match=r"\] b: .* come to over 1,000 entries"):
        load(define={"a": lambda y: (y * table).sum(), "b": lambda y: (y * -table).sum()})


def test_a_modules_weights_are_counted_before_they_are_read():
    import torch

    with pytest.raises(odearena.InputError, match=r"\[modules\] net: .* 10,000,100,001 fitted"):
        load(modules={"net": torch.nn.Linear(10**5, 10**5, device="meta")})


AXIS = ",".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ensemble --members 10001", "--members: should be a whole number from 1 to 10000"),
        ("calibration --datasets 1e9", "--datasets: should be a whole number from 1 to 100000"),
        ("calibration --bootstrap --datasets 1e5", "25 members make 2,500,000, and the limit"),
        (f"robustness --vary k={AXIS} --vary y={AXIS} --vary noise={AXIS}", "1,000,000 points"),
        (f"robustness --vary k={AXIS} --datasets 2000", "make 200,000, and the limit is 100,000"),
    ],
    ids=["members", "data sets", "ensembles", "grid", "grid and data sets"],
)
def test_a_study_beyond_a_limit_is_refused_before_it_begins(words, message, tmp_path):
    (tmp_path / "line.toml").write_text(LINE)
    kind, *flags = words.split()
    done = command("study", kind, "line.toml", *flags, "--out", "out", cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_what_is_drawn_at_once_is_limited(write_problem):
    rows = "t,y\n" + "".join(f"{t},1\n" for t in range(10_001))
    done = command("study", "ensemble", write_problem(one_state(), rows), "--members", "10000")
    assert "--members: 10,000 members of 10,001 rows make 100,010,000" in done.stderr
    with pytest.raises(odearena.InputError, match="--starts: 10,000 starts of 10,001 parameters"):
        odearena.fit(load(**beside_k(w={"guess": np.ones(10_000)})), starts=10_000)


def chain(count):
    links = {f"d{k + 1}": f"where(d{k} > -1, d{k}, y)" for k in range(count)}
    rate = {"y": {"initial": 2, "rate": f"-d{count}"}}
    return {"define": {"d0": "k*y"} | links, "states": rate}


def chain_of_functions(count):
    links = {f"d{k + 1}": eval(f"lambda d{k}, y: d{k} / 2 + y") for k in range(count)}
    return chain(count) | {"define": {"d0": "k*y"} | links}


def chain_of_parameters(count):
    links = {f"d{k + 1}": f"d{k}*k{k}" for k in range(count)}
    parameters = beside_k(**{f"k{k}": {"guess": 1.0} for k in range(count)})
    return chain(count) | parameters | {"define": {"d0": "k*y"} | links}


def loop_over_entries(count):
    def rate(y, k):
        change = -k * y
        for i in range(1, count):
            change[i] += y[i - 1]
        return change

    return {"states": {"y": {"initial": np.ones(count), "rate": rate}}, "observe": {"y": "y[0]"}}


def calls_to_load(more):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        load(**more)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "family", [chain, chain_of_functions, chain_of_parameters, loop_over_entries]
)
def test_reading_takes_calls_in_proportion_to_the_size(family):
    load(**family(2))
    small, medium, large = (calls_to_load(family(count)) for count in (50, 100, 550))
    assert large - small <= 10.5 * (medium - small)
