"""Clocks that step, lines that are cut off, rows that share a time, and a serial monitor's text."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spreadsheets import WAYS, saved
from support import command

import odearena
from odearena.base.errors import InputError
from odearena.reference.at_guess import solve_at_guess

DECAY = {
    "parameters": {"k": {"guess": 1}},
    "states": {"y": {"initial": 2, "rate": "-k*y"}},
    "observe": {"y": "y"},
}


def pairs(source, data=(), **more):
    """The time and the value of each reading."""
    definition = DECAY | {"data": {"time": "t", **dict(data)}} | more
    (experiment,) = odearena.load(definition, source).experiments
    return [*zip(experiment.times[experiment.rows], experiment.readings[:, 0], strict=True)]


@pytest.fixture
def text(tmp_path):
    def written(content, name="data.txt"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return written


def cooling(count, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.2, count)
    return (20 + 60 * np.exp(-3 * np.arange(count) / count) + noise).round(2)


@given(st.integers(8, 60), st.data(), WAYS)
def test_a_counter_that_wraps_is_refused_until_its_end_is_given(tmp_path_factory, count, data, way):
    row = data.draw(st.integers(1, count - 1))
    times = 2**16 + 500 + 1000 * (np.arange(count) - row)
    values = cooling(count)
    file = saved(
        tmp_path_factory, [["t", "y"], *zip((times % 2**16).tolist(), values, strict=True)], way
    )
    with pytest.raises(InputError, match=rf"line {row + 2}: the clock steps back.*wrap"):
        pairs(file)
    assert pairs(file, {"wrap": 2**16}) == [*zip(times, values, strict=True)]


@pytest.mark.parametrize("minutes", [1, 10, 30, 60])
@pytest.mark.parametrize("night", ["2024-03-30 22:00", "2024-10-26 22:00"])
def test_summer_time_is_refused_until_the_zone_is_given(night, minutes):
    count = 1 + 360 // minutes
    stamps = pd.date_range(night, periods=count, freq=f"{minutes}min", tz="Europe/Berlin")
    stamps += pd.Timedelta(hours=1)
    frame = pd.DataFrame({"t": stamps.strftime("%Y-%m-%d %H:%M:%S"), "y": cooling(count)})
    with pytest.raises(InputError, match=r"line \d+.*time_zone"):
        pairs(frame)
    right = [*zip(60 * minutes * np.arange(count), frame["y"], strict=True)]
    assert pairs(frame, {"time_zone": "Europe/Berlin"}) == right


@pytest.mark.parametrize(
    "times",
    [
        [*range(10), *range(10)],  # a logger that restarts
        [*range(12), *range(8, 16)],  # the end of summer time, in plain numbers
        [*range(10, 29), 1],  # a line whose time, in the last column, is cut off
        [*range(10, 19), 1, *range(20, 30)],
        [*range(5, -1, -1), *range(19, 5, -1)],  # the newest row comes first
    ],
)
def test_readings_that_carry_on_show_that_the_clock_has_stepped(times):
    frame = pd.DataFrame({"t": times, "y": cooling(20)})
    with pytest.raises(InputError, match="the clock steps back"):
        pairs(frame)
    assert sorted(pairs(frame, {"sort": True})) == sorted(zip(times, frame["y"], strict=True))


@pytest.mark.parametrize(
    "times",
    [
        [*range(19, -1, -1)],
        [*range(20)] * 3,
        [*range(20), *range(9), *range(10, 17)],
        [*range(0, 20, 2), *range(1, 20, 2)],
        [*range(4), *range(5, 20), 4],
        [1, 0, *range(2, 20)],
        [12, *range(12), *range(13, 20)],
        [*range(7), 8, 7, *range(9, 20)],
        [0, 15, *range(2, 15), 1, *range(16, 20)],
        *(np.random.default_rng(seed).permutation(20)[: 4 + seed].tolist() for seed in range(16)),
    ],
)
def test_shuffled_rows_and_replicates_are_sorted(times):
    noise = np.random.default_rng(1).normal(0, 0.5, len(times))
    frame = pd.DataFrame({"t": times, "y": cooling(20)[times] + noise})
    assert sorted(pairs(frame)) == sorted(zip(times, frame["y"], strict=True))


def test_midnight_is_passed_only_where_the_rows_follow_as_before(text):
    file = text("t,y\n08:00:00,1\n12:00:00,2\n16:00:00,3\n21:00:00,4\n08:00:00,5\n")
    with pytest.raises(InputError, match=r"line 6.*wrap = 86400"):
        pairs(file)
    assert pairs(file, {"wrap": 86400})[-1] == (86400, 5)
    assert pairs(file, {"sort": True})[1] == (0, 5)


LOG = "t,y,z\n" + "".join(f"{1500 + 100 * k},{10 + k}.25,7\n" for k in range(12))


@pytest.mark.parametrize(
    ("length", "ending"), [*((k, "") for k in range(1, 13)), *((k, "\n") for k in range(1, 6))]
)
def test_a_last_line_that_is_cut_anywhere_is_read_rightly_or_refused(text, length, ending):
    last = "2700,22.25,7"[:length]
    file = text(LOG + last + ending)
    if 5 < length < 10:
        with pytest.raises(InputError, match="line 14: seems to be cut off"):
            pairs(file)
    else:
        right = [(1500 + 100 * k, 10.25 + k) for k in range(12 + (length >= 10))]
        assert pairs(file) == right


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LOG + "27,,\n", "line 14: holds no value, and its time would move the start"),
        (LOG.replace(",7\n", "\n").replace(",z", "") + "2700,2", "line 14: seems to be cut off"),
        ("t,y\n0,1827\n1,1653\n2,1496\n3,13", "line 5: seems to be cut off"),
        ("t,y\n0,7.4082\n1,6.7032\n2,6.0653\n3,5", "line 5: seems to be cut off"),
    ],
)
def test_other_signs_of_a_cut(text, content, message):
    with pytest.raises(InputError, match=message):
        pairs(text(content))


@pytest.mark.parametrize(
    "values", [(1100, 1050, 1005, 998), (1000, 100, 10, 1), (2.5, 1.5, 1.2, 1)]
)
def test_a_whole_last_line_needs_no_line_end(text, values):
    rows = [*enumerate(values)]
    assert pairs(text("\n".join(["t,y", *(f"{t},{y}" for t, y in rows)]))) == rows


def test_a_change_of_clocks_shows_in_a_log_of_every_second_hour():
    stamps = pd.date_range("2024-03-30 19:00", periods=12, freq="2h", tz="UTC")
    frame = pd.DataFrame({"t": stamps.tz_convert("Europe/Paris").tz_localize(None), "y": 1.0})
    with pytest.raises(InputError, match="may follow a change of clocks"):
        pairs(frame)
    assert pairs(frame, {"time_zone": "Europe/Paris"}) == [(7200 * k, 1) for k in range(12)]


@pytest.mark.parametrize(
    ("first", "keys", "start"),
    [
        (1_500_000_000, {"time_unit": "us"}, 1500),
        (1_500_000_000_000, {"time_unit": "ns"}, 1500),
        (1_500_000_000, {"time_unit": "ms"}, 1_500_000),
        (1_500_000_000_000, {"time_unit": "ms"}, 0),
        (1_500_000_000, {"time_unit": "us", "unix_time": True}, 0),
    ],
)
def test_time_since_boot_is_not_unix_time(first, keys, start):
    frame = pd.DataFrame({"t": [first, first + 10**6], "y": 1})
    assert pairs(frame, keys)[0][0] == start


def test_a_model_that_uses_t_must_say_where_unix_time_starts():
    frame = pd.DataFrame({"t": [1_700_000_000, 1_700_000_001], "y": 1})
    forced = {"states": {"y": {"initial": 2, "rate": "k*sin(t)"}}}
    with pytest.raises(InputError, match="unix_time = true"):
        pairs(frame, **forced)
    assert pairs(frame, {"unix_time": True}, **forced)[0][0] == 0


def charging(frame, **entry):
    """The charge, and what a resistance adds to it."""
    definition = {
        "parameters": {"k": {"guess": 100}},
        "inputs": {"u": {"column": "u", "hold": "step"} | entry},
        "states": {"q": {"initial": 0, "rate": "u"}},
        "data": {"time": "t"},
        "observe": {"y": "q + k*u"},
    }
    return solve_at_guess(odearena.load(definition, frame)).outputs.value


@pytest.mark.parametrize(("hold", "charges"), [("step", [2, 8]), ("linear", [2.5, 9])])
def test_each_reading_sees_its_own_rows_input(hold, charges):
    frame = pd.DataFrame({"t": [0, 0, 1, 1, 1, 2, 2], "u": [1, 2, 3, 4, 6, 7, 8], "y": 0})
    right = 100 * frame["u"] + np.repeat([0, *charges], [2, 3, 2])
    assert charging(frame, hold=hold) == pytest.approx(right, rel=1e-9)
    with pytest.raises(InputError, match="it matters which row comes first"):
        charging(frame[::-1], hold=hold)


def test_a_linear_input_is_held_past_its_end_only_if_asked():
    frame = pd.DataFrame({"t": [0, 1, 2], "u": [0, 2, None], "y": 0})
    with pytest.raises(InputError, match=r"'u' ends at 1.*extend = true"):
        charging(frame, hold="linear")
    assert charging(frame, hold="linear", extend=True) == pytest.approx([0, 201, 203])


def test_an_inputs_own_file_needs_a_clock_in_common_with_the_data():
    frame = pd.DataFrame({"t": ["2024-05-01 10:00:00", "2024-05-01 10:00:04"], "y": 0})
    of_day = pd.DataFrame({"t": ["10:00:00", "10:00:02"], "u": [1, 0]})
    with pytest.raises(InputError, match=r"times without a date, and the data timestamps.*offset"):
        charging(frame, file=of_day)
    assert charging(frame, file=of_day, offset=-1) == pytest.approx([100, 1])
    with pytest.raises(InputError, match=r"\[data\] time_zone"):
        charging(frame, file=pd.DataFrame({"t": [1714557600, 1714557602], "u": [1, 0]}))


@pytest.mark.parametrize(
    "uses",
    [
        {"states": {"y": {"initial": 2, "rate": "-k*c*y"}}},
        {"states": {"y": {"initial": 2, "rate": "where(t < c, -k*y, 0)"}}},
        {"observe": {"y": "y/c"}},
        {"events": {"e": {"at": [0.5], "set": {"y": "y + c"}}}},
    ],
)
def test_a_constant_may_not_come_from_a_column_that_changes(uses):
    frame = pd.DataFrame({"t": [0, 1, 2], "c": [3, 3, 4], "y": 1})

    def digest(source, constant, **data):
        definition = DECAY | uses | {"parameters": {"k": {"guess": 1}, "c": constant}}
        return odearena.load(definition | {"data": {"time": "t", **data}}, source).digest()

    with pytest.raises(InputError, match=r"'c' changes on the DataFrame, line 4.*\[inputs\]"):
        digest(frame, {"column": "c"})
    assert digest(frame, {"column": "c", "at": "start"}) == digest(
        frame.assign(c=3), {"column": "c"}
    )
    assert digest(frame, {"column": "c"}, window=[0, 1]) == digest(frame[:2], {"column": "c"})


def test_a_start_may_come_from_a_column_that_changes():
    definition = DECAY | {"parameters": {"k": {"guess": 1}, "y0": {"column": "y"}}}
    definition |= {"states": {"y": {"initial": "2*y0", "rate": "0*k"}}, "data": {"time": "t"}}
    problem = odearena.load(definition, pd.DataFrame({"t": [0, 1], "y": [3, 4]}))
    assert solve_at_guess(problem).outputs.value == pytest.approx([6, 6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("prefix", ["", "14:02:0{}.250 -> ", "14:02:0{}.250 > ", "[14:02:0{}] "])
@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("t,y", "{},{}"),
        ("t y", "{} {}"),
        ("t\ty", "{}\t{}"),
        ("", "t:{},y:{}"),
        ("", "y:{1} t:{0}"),
        ("", "t: {}\ty: {}\t"),
        ("", "t = {} ms, y = {} °C, state = on"),
        ("", '"t:{}";"y:{}"'),
        ("", "state:RUN,t:{},y:{}"),
        ("", "\x1b[0;32m[INFO] t={} y={}\x1b[0m"),
        pytest.param("", "t:{}" + 4000 * " " + "y:{}", id="far apart"),
    ],
)
def test_a_serial_monitors_text(tmp_path, prefix, header, form, encoding):
    rows = [(1500, 82.5), (2500, -1.25), (3500, 79.0), (4500, 7.0)]
    lines = ["Sensor ready", header, *(form.format(*row) for row in rows)]
    lines.insert(4, "Warning: low battery")
    file = tmp_path / "monitor.txt"
    file.write_text(
        "".join(f"{prefix.format(k)}{x}\r\n" for k, x in enumerate(lines)), encoding, newline=""
    )
    assert pairs(file) == rows
    if prefix:
        assert [t for t, _ in pairs(file, {"time": "#0"})] == [0, 1, 3, 4]


@pytest.mark.parametrize("form", ["temp:{}", "{}"])
def test_new_takes_the_monitors_time_where_there_is_no_other(text, tmp_path, form):
    lines = (f"14:02:0{k}.250 -> {form.format(80 - k)}\n" for k in (0, 1, 3, 4))
    assert command("new", tmp_path / "mine.toml", "--data", text("".join(lines))).returncode == 0
    (experiment,) = odearena.load(tmp_path / "mine.toml").experiments
    assert experiment.times.tolist() == [0, 1, 3, 4]
    assert experiment.readings[:, 0].tolist() == [80, 79, 77, 76]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t:0,y:1\nt:1,y:2\nt:2,y:3 t:3,y:4\n", "line 3: has a label twice"),
        ("t:0,y:1\nt:1,y:2\n2,3\n", "line 3: has no labels"),
        ("t:0\ny:1\nt:1\ny:2\n", "line 2: has values but no time"),
        ("t:0,y:1,z:1\nt:1,y:22,z:1\nt:2,y:2", "line 3: seems to be cut off"),
    ],
)
def test_what_is_refused_of_a_monitor(text, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(text(content))


@pytest.mark.parametrize(
    "content",
    [
        "t,y\n" + "".join(f"Jan 05 2024 14:02:0{k},{k + 1}\n" for k in range(4)),
        "sample,t,y\n" + "".join(f"dil 1:10,{k},{k + 1}\n" for k in range(4)),
        "medium t y\n" + "".join(f"pH=7.4 {k} {k + 1}\n" for k in range(4)),
        8 * "Gain: 2\n" + "t,y\n" + "".join(f"{k},{k + 1}\n" for k in range(4)),
    ],
    ids=["a date", "a dilution", "between spaces", "settings"],
)
def test_a_colon_in_an_ordinary_table_makes_no_label(text, content):
    assert pairs(text(content)) == [(k, k + 1) for k in range(4)]


def counted(file, observe=("y",)):
    definition = DECAY | {"data": {"interval": 2}, "observe": dict.fromkeys(observe, "y")}
    (experiment,) = odearena.load(definition, file).experiments
    return [*zip(experiment.times[experiment.rows], experiment.readings[:, 0], strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        "Ready\ny:5\ny:4\ny:nan\ny:2\n",
        "baud: 9600\ny:5,h:1\ny:4,h:1\nh:1\ny:2,h:1\n",
        "y:5\nh:1\ny:4\nh:1\ny:nan\nh:1\ny:2\nh:1\n",
    ],
)
def test_each_line_of_the_readings_kind_takes_one_interval(text, content):
    assert counted(text(content)) == [(0, 5), (2, 4), (6, 2)]


def test_a_line_that_may_or_may_not_take_an_interval_is_refused(text):
    with pytest.raises(InputError, match="line 3: holds no number, and may or may not be a row"):
        counted(text("y:5,h:1\ny:4,h:1\nFailed to read!\ny:2,h:1\n"))
    with pytest.raises(InputError, match="no line has all of 'h', 'y'"):
        counted(text("y:5\nh:1\ny:4\nh:1\n"), ("y", "h"))
