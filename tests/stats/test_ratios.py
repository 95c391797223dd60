"""Ratios and their intervals, from sets of processes whose true times are known."""

import math
from dataclasses import replace

import numpy as np
import pytest
from planted_runs import planted, row
from scipy import stats

from odearena.gate.judge import Judge
from odearena.gate.rules import Rules
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.ranking import ratio as ratio_of
from odearena.stats.ratios import Timing, introduce, which_are_slower
from odearena.store.run import Run


def in_turns(rng, times, sets, noise=0.03):
    """The machine's speed changes from turn to turn, and each process is a little off."""
    samples = [{} for _ in times]
    for name in sets:
        spells = np.exp(rng.normal(0, 0.3) + rng.normal(0, 0.2, 40))
        for own, time in zip(samples, times, strict=True):
            own[name] = (time * math.exp(rng.normal(0, noise)) * spells).tolist()
    return [Timing(time, [time] * len(sets), own) for time, own in zip(times, samples, strict=True)]


def over(times, sets, noise=0.0, seed=0):
    introduce(pair := in_turns(np.random.default_rng(seed), times, range(sets), noise))
    return pair[0].over(pair[1])


def test_slow_spells_cancel_and_the_interval_is_a_moderated_t():
    value, low, high = over([1.25, 1], sets=3).values
    margin = stats.t.ppf(0.975, 8) * math.sqrt(6 * 0.05**2 / 8 / 3)
    assert (value, low, high) == pytest.approx(1.25 * np.exp([0, -margin, margin]))


def test_the_interval_holds_the_truth_and_twins_are_seldom_separated():
    slower = [over([1.25, 1], 3, 0.035, seed) for seed in range(300)]
    assert np.mean([each.values[1] <= 1.25 <= each.values[2] for each in slower]) >= 0.93
    assert np.mean([each.is_slower for each in slower]) >= 0.99
    twins = [over([1, 1], 3, 0.035, seed) for seed in range(300)]
    assert np.mean([each.is_slower or each.inverse.is_slower for each in twins]) <= 0.05


@pytest.mark.parametrize(
    ("ratio", "sets", "slower", "equal"),
    [
        (1.0, 1, False, False),
        (1.0, 3, False, True),
        (1.3, 2, False, False),  # one odd process could do that
        (1.3, 3, True, False),
        (1.6, 1, True, False),
        (1.05, 3, False, False),
        (1.05, 20, False, True),  # the interval leaves out 1, but nobody should choose by that
    ],
)
def test_equal_separated_or_not_resolved(ratio, sets, slower, equal):
    found = over([ratio, 1], sets)
    assert (found.is_slower, found.is_equal) == (slower, equal)
    assert not found.inverse.is_slower


@pytest.mark.parametrize("ratio", [1.0, 1.05, 1.09, 1.3])
def test_the_sets_that_are_foreseen_resolve_it(ratio):
    assert over([ratio, 1], over([ratio, 1], 1).sets_needed()).is_resolved


def test_rows_of_two_groups_are_compared_through_their_common_backend():
    rng = np.random.default_rng(0)
    a, common = in_turns(rng, [6, 1], ["first"], 0)
    b, again = in_turns(rng, [2, 1], ["second"], 0)
    common.samples |= again.samples
    introduce([a, b, common])
    assert a.over(b).values[0] == pytest.approx(3)
    assert a.over(b).margin == pytest.approx(math.sqrt(2) * a.over(common).margin)


def test_the_columns_are_over_the_fastest_ok_row_of_the_same_question(tmp_path):
    rows = [
        row("a", warm=3.0, cold=4.0),
        row("b", warm=1.0, cold=8.0),
        row("wrong", warm=0.1, status="inaccurate"),
        row("a", warm=5.0, measure="fit"),
        row("b", warm=7.0, tol=1e-9),
    ]
    table = planted(tmp_path, *rows, sets=3).table()
    assert table["ratio"].tolist() == pytest.approx([3, 1, np.nan, 1, 1], nan_ok=True)
    assert table.loc[1, ["ratio", "ratio_low", "ratio_high"]].tolist() == [1, 1, 1]
    assert 2.8 < table.loc[0, "ratio_low"] < 3 < table.loc[0, "ratio_high"] < 3.2
    assert table["first_call_ratio"][:2].tolist() == pytest.approx([1, 2])
    assert 1.5 < table.loc[1, "first_call_ratio_low"] < 1.7  # of a single call, so it is wider
    assert table.equals(Run.load(tmp_path).table())


def test_one_process_each_without_turns_has_the_noise_between_processes(tmp_path):
    planted(tmp_path, row("a", warm=1.0), row("b", warm=3.0))
    table = Run.load(tmp_path).table()
    factor = math.exp(stats.norm.ppf(0.995) * 0.24 * math.sqrt(2))
    assert table.loc[1, ["ratio", "ratio_high"]].tolist() == pytest.approx([3, 3 * factor])


def stored_without_turns(folder, times):
    """A run of one row, with a process for each of the warm times."""
    run = planted(folder, row("a", warm=times[0], cold=1 + times[0]))
    (stored,) = run.measurements.values()
    for time in times[1:]:
        run.add(stored.identity, replace(stored.worst, samples=[time] * 3, first_call_s=1 + time))
    return run


@pytest.mark.parametrize(
    ("before", "after"),
    [([1.0], [3.0]), ([1.0], [2.0, 2.9]), ([1.0, 1.1, 1.9], [0.4, 0.5, 0.45, 0.7, 0.41])],
)
def test_the_report_and_the_gate_give_two_rows_the_same_interval(tmp_path, before, after):
    base = stored_without_turns(tmp_path / "base", before)
    head = stored_without_turns(tmp_path / "head", after)
    (base_row,) = gathered([base]).rows
    (head_row,) = gathered([head]).rows
    (judged,) = Judge(base, head, Rules()).judgement().rows
    for column, check in (("median_s", "warm"), ("first_call_s", "cold")):
        finding = judged.findings[check]
        in_the_gate = (finding.ratio, *finding.interval)
        assert ratio_of(head_row, base_row, column).values == pytest.approx(in_the_gate)


@pytest.mark.parametrize("processes", [1, 3, 30])
def test_without_turns_the_interval_holds_the_truth_while_the_machine_drifts(processes):
    """No number of processes averages the drift out."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(2000):
        drift = rng.normal(0, 0.12)
        base = np.exp(rng.normal(0, 0.24, processes))
        head = 1.25 * np.exp(drift + rng.normal(0, 0.24, processes))
        _, low, high = Timing(1.25, head).over(Timing(1.0, base)).values
        covered.append(low <= 1.25 <= high)
    assert 0.975 <= np.mean(covered) <= 0.998


def test_all_pairs_at_once_are_judged_as_they_are_one_by_one():
    rng = np.random.default_rng(0)
    timings = in_turns(rng, [1.0, 1.3, 2.0], range(3))
    for time in np.geomspace(0.5, 4, 20):
        timings.append(Timing(time, time * rng.lognormal(0, 0.2, rng.integers(1, 6))))
    introduce(timings)
    one_by_one = [[first.over(second).is_slower for second in timings] for first in timings]
    assert which_are_slower(timings).tolist() == one_by_one


def test_a_table_tells_equal_from_not_resolved(tmp_path):
    rows = [row("a", warm=1.0), row("b", warm=1.0), row("c", warm=1.055), row("d", warm=1.3)]
    (table,) = composed(gathered([planted(tmp_path, *rows, sets=3)])).sections[0].tables
    assert [each["rank"] for each in table.rows] == ["1=", "1=", "1=", "4"]
    assert table.rows[3]["ratio"] == "1.30 (1.23–1.38)"
    assert table.notes == [
        "a and b are equally fast, to within 10%.",
        "b and c are too close to call. `--repeats 4` should settle it.",
    ]
