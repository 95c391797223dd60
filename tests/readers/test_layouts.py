"""Tables that are stacked, transposed, long, dosed or without times; and cells that have types."""

import json
import math
import re
from datetime import datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spreadsheets import WAYS, saved
from support import CASES, case, command, gradient_error, one_state

import odearena
from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem
from odearena.readers import limits
from odearena.readers.table.dialect import COUNTED, Dialect
from odearena.readers.table.table import read_table
from odearena.reference.at_guess import solve_at_guess

ALL = [
    (folder, name)
    for folder in ("tables", "modelica")
    for name in json.loads((CASES / folder / "expected.json").read_text())
]
DECAY = {"parameters": {"k": {"guess": 1}}, "states": {"y": {"initial": 2, "rate": "-k*y"}}}
NAN = math.nan


@pytest.mark.parametrize(("folder", "name"), ALL)
def test_each_case_has_its_known_answer(folder, name):
    problem, expected = case(folder, name)
    found = solve_at_guess(problem)
    assert problem.reading_count == expected["readings"]
    assert found.loss.value == pytest.approx(expected["loss"], rel=1e-7)
    assert gradient_error(problem, found.gradient.value, expected["gradient"]) < 1e-6


@pytest.mark.parametrize(
    ("name", "key"), [("two-reads", "table = 1"), ("wells-in-rows", "transpose = true")]
)
def test_without_its_key_a_case_is_refused_and_the_message_has_the_key(make_problem, name, key):
    toml = (CASES / "tables" / f"{name}.toml").read_text().replace(key, "")
    data = (CASES / "tables" / f"{name}.csv").read_bytes()
    with pytest.raises(InputError, match=re.escape(f"[data] {key}")):
        make_problem(toml.replace(f"{name}.csv", "data.csv"), data)


@pytest.mark.parametrize("suffix", ["toml", "py"])
@pytest.mark.parametrize(
    ("name", "key", "count"),
    [
        ("two-reads", "table", 11),
        ("wells-in-rows", "transpose", 9),
        ("no-time-column", "interval", 10),
    ],
)
def test_new_writes_the_key_that_a_table_needs(tmp_path, name, key, count, suffix):
    file = tmp_path / f"mine.{suffix}"
    assert command("new", file, "--data", CASES / "tables" / f"{name}.csv").returncode == 0
    assert re.search(rf'^ *"?{key}"?( =|:)', file.read_text("utf-8"), re.M)
    assert load_problem(str(file)).reading_count == count


NUMBERS = st.integers(-(10**6), 10**6).map(lambda n: n / 100)
READINGS = st.lists(st.none() | NUMBERS, min_size=3, max_size=6).filter(lambda x: x[-1] is not None)


def columns(path, names=("t", "y"), **keys):
    table = read_table(path, names[0], dict.fromkeys(names, "here"), Dialect(**keys))
    return [table.columns[name].tolist() for name in names]


def expected(values):
    return [[k / 2 for k in range(len(values))], [NAN if x is None else x for x in values]]


@given(
    st.lists(READINGS, min_size=2, max_size=3),
    WAYS,
    st.sets(st.sampled_from(["titles", "apart", "padded", "swapped", "repeated"])),
)
def test_each_of_stacked_tables_is_read_alone(tmp_path_factory, tables, way, looks):
    grid = []
    for number, values in enumerate(tables):
        rows = [["t", f"°C {number}", "y"], *([k / 2, 30.0, x] for k, x in enumerate(values))]
        rows[3:3] = rows[:1] * ("repeated" in looks)
        rows = [row[:: -1 if "swapped" in looks and number % 2 else 1] for row in rows]
        grid += [[f"Read {number}"]] * ("titles" in looks) + [[]] * ("apart" in looks) + rows
        grid += [[]] * ("apart" in looks)
    path = saved(tmp_path_factory, grid, way, padded="padded" in looks)
    for number, values in enumerate(tables, 1):
        np.testing.assert_equal(columns(path, table=number), expected(values))
    with pytest.raises(InputError, match=r"another table starts here.*\[data\] table"):
        columns(path)
    with pytest.raises(InputError, match=f"has {len(tables)} table"):
        columns(path, table=len(tables) + 1)


@given(
    st.lists(READINGS, min_size=1, max_size=2),
    WAYS,
    st.sets(st.sampled_from(["title", "cycles", "padded", "labels"])),
)
def test_a_transposed_table_is_read_as_the_plain_one(tmp_path_factory, tables, way, looks):
    grid = []
    for values in tables:
        times = expected(values)[0]
        rows = [["t", *times], ["other", *(1.0 for _ in times)], ["y", *values]]
        rows = [["Cycle", *range(len(times))]] * ("cycles" in looks) + rows
        rows = [["plate"] * ("labels" in looks) + row for row in rows]
        grid += [["Détails"], []] * ("title" in looks) + rows + [[]]
    path = saved(tmp_path_factory, grid, way, padded="padded" in looks)
    for number, values in enumerate(tables, 1):
        np.testing.assert_equal(columns(path, transpose=True, table=number), expected(values))
    if len(tables) > 1:
        with pytest.raises(InputError, match=r"\[data\] table"):
            columns(path, transpose=True)
    with pytest.raises(InputError):
        columns(path)


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 3]), NUMBERS), min_size=2, max_size=8),
    WAYS,
    st.booleans(),
    st.booleans(),
)
def test_a_long_table_is_read_as_the_wide_one(tmp_path_factory, rows, way, by_name, as_list):
    rows, kinds = [(1, 0.5), (2, 0.25), *rows], {1: "parent", 2: "métabolite", 3: "other"}
    grid = [["t", "DV", "DVID"]]
    grid += [[k / 2, x, kinds[kind] if by_name else kind] for k, (kind, x) in enumerate(rows)]
    each = [{"model": "y", "where": f"DVID == {(kinds[k] if by_name else k)!r}"} for k in (1, 2)]
    observe = {"DV": each} if as_list else {"DV": each[0], "b": {"column": "DV", **each[1]}}
    problem = odearena.load(
        DECAY | {"data": {"time": "t"}, "observe": observe}, saved(tmp_path_factory, grid, way)
    )
    (experiment,) = problem.experiments
    for column, wanted in enumerate((1, 2)):
        present = experiment.weights[:, column] > 0
        found = zip(
            experiment.times[experiment.rows][present],
            experiment.readings[present, column],
            strict=True,
        )
        assert [*found] == [(k / 2, x) for k, (kind, x) in enumerate(rows) if kind == wanted]


@given(READINGS, WAYS, st.booleans(), st.booleans())
def test_a_gap_keeps_its_place_among_counted_rows(
    tmp_path_factory, values, way, is_alone, is_marked
):
    gap = "NaN" if is_marked else None
    grid = [["y", "n"], *([gap if x is None else x, k] for k, x in enumerate(values))]
    path = saved(tmp_path_factory, [row[:1] for row in grid] if is_alone else grid, way)
    if is_alone and not is_marked and None in values:
        with pytest.raises(InputError, match="may or may not be a row"):
            columns(path, (COUNTED, "y"), interval=0.5)
    else:
        np.testing.assert_equal(columns(path, (COUNTED, "y"), interval=0.5), expected(values))


@pytest.fixture
def read(tmp_path):
    def from_text(text, *names, **keys):
        (tmp_path / "data.txt").write_text(text, encoding="utf-8")
        return columns(tmp_path / "data.txt", *names, **keys)

    return from_text


@pytest.mark.parametrize(
    ("text", "keys", "values"),
    [
        ("t,y\n0,1\n\nT, Y\n1,2\n", {}, [1, 2]),
        ("t,y\ns,m\n0,1\n\nPage 2\nt,y\ns,m\n1,2\n\nt,y,z\n0,7,7\n", {"table": 1}, [1, 2]),
        ("A\nt,y\n0,1\n1,2\n\nB\nt,y\n0,3\n1,4\n", {"sort": True}, [1, 2, 3, 4]),
        ("A\nt,y\n0,1\n1,2\n\nB\nt,y\n0,3\n1,4\n", {"table": 2}, [3, 4]),
        ("t,y\n0,1\n\nt,z\n0,5\n\nGain,50\nt,y,w\n0,2,2\n", {"table": 2}, [2]),
        ("t,y\n0,1\n1,2\n\nGain,50\n\nt,y,w\n0,2,2\n", {"table": 1}, [1, 2]),
        ("t,y\n0,1\nERROR,sensor lost\n1,2\n", {}, [1, 2]),
        ("w,k,t,y\nA,x,0,1\nA,x,1,2\n\nRead 2\nw,k,t,y,z\nA,x,0,7,7\n", {"table": 1}, [1, 2]),
        ("t,y,z\n0,1,1\n1,2,2\n\n485,528\n\nt,y,w\n0,7,7\n", {"table": 1}, [1, 2]),
        ("t y\n0 1\n# t is reset here\n1 2\n", {}, [1, 2]),
        ("t,y\n0,1\n1,2\n\nStatistic,Value\nMean,1.5\n", {}, [1, 2]),
        ("t,y\n0,1\n\nWell,Slope\n1,5\n\nPlate 2\nWell,Slope\n1,7\n", {"table": 1}, [1]),
        ("t 0 1 2\ny 5 6 7\n", {"transpose": True}, [5, 6, 7]),
        ("t,0,1,2,Mean\ny,5,6,7,6\n", {"transpose": True}, [5, 6, 7]),
        ('t,y,note\n0,1,"a" b\n1,2,"c" d\n', {}, [1, 2]),
    ],
)
def test_which_rows_belong_to_the_table(read, text, keys, values):
    assert read(text, **keys)[1] == values


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("t,y\n0,1\n\nZeit,GFP\n0,100\n", {}, "line 4: another table starts here"),
        ("A\nt,y\n0,1\n1,2\n\nB\nt,y\n0,3\n1,4\n", {}, "line 6: another table starts here"),
        ("t,y\n0,1\ny,t\n100,1\n", {}, "line 3: another table starts here"),
        ("t,y,z\n0,1,9\nt,z,y\ns,m,m\nSmp,Avg,Avg\n1,9,2\n", {}, "line 3: another table"),
        ("t,A,y\n0,1,9\n\nt,485,y\n0,9,2\n", {}, "line 4: another table"),
        ("t,0,1,2\nx,1,1,1\n\nt (GFP),5,6,7\ny,5,6,7\n", {"transpose": True}, "no column 'y'"),
        ("t 0 1 2\ny 5 7\n", {"transpose": True}, "line 2: has fewer cells"),
        (
            "t,0,1,2\ny,5,x,7\n",
            {"transpose": True},
            "(transposed, so a line is one of its columns), line 3",
        ),
    ],
)
def test_what_is_refused(read, text, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text, **keys)


def test_counted_rows(read):
    assert read("1\n2\n3\n4\n", (COUNTED, "#1"), interval=0.1) == [[0, 0.1, 0.2, 0.3], [1, 2, 3, 4]]
    assert read("1,5\n2,5\n", (COUNTED, "#1"), interval=1, decimal=",")[1] == [1.5, 2.5]
    assert read("y\nm\n1\n2\n\n\n", (COUNTED, "y"), interval=2, time_unit="min")[0] == [0, 120]
    assert read("n,y\n1,5\n2,6\nMean,5.5\n", (COUNTED, "y"), interval=1)[1] == [5, 6]
    assert read("n,y\n1,5\n2,6\nSD,0.7\n", (COUNTED, "y"), interval=1)[1] == [5, 6]
    with pytest.raises(InputError, match="line 3: holds no number"):
        read("n,y\n1,5\nPaused\n2,6\n", (COUNTED, "y"), interval=1)
    with pytest.raises(InputError, match="line 2: may hold units or gaps"):
        read("y,z\n-,-\n3,4\n", (COUNTED, "y"), interval=1)
    with pytest.raises(InputError, match="line 3: holds no number"):
        read("y\n1\nOVER\n3\n", (COUNTED, "y"), interval=1)


def test_each_group_counts_from_zero_and_a_frames_empty_row_is_a_row():
    frame = pd.DataFrame({"run": [*"ababa"], "y": [1, 2, None, 4, 5]})
    data = {"interval": 0.5, "group": "run"}
    a, b = odearena.load(DECAY | {"data": data, "observe": {"y": "y"}}, frame).experiments
    assert (a.times.tolist(), b.times.tolist()) == ([0, 1], [0, 0.5])
    alone = odearena.load(DECAY | {"data": {"interval": 1}, "observe": {"y": "y"}}, frame[["y"]])
    assert alone.experiments[0].times.tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("rows", "observe"),
    [
        ("t,y,MDV\n0,0,1\n1,5,0\n2,BLQ,1\n3,6,.\n", "y"),
        ("t,y,MDV\n0,0,1\n1,5,N/A\n3,6,-\n", "y"),
        ("t;evid;y\n0;1,0;0\n1;0,0;5\n2;2,0;9\n3;;6\n", "y"),
        ("t,DV,MDV\n0,0,TRUE\n1,32,FALSE\n3,64,FALSE\n", "log(DV)/log(2)"),
    ],
)
def test_a_marked_row_holds_no_reading(make_problem, rows, observe):
    toml = one_state() + ("" if observe == "y" else f'[columns]\ny = "{observe}"')
    problem = make_problem(toml, rows)
    assert problem.readings[:, 0] == pytest.approx([5, 6])
    assert problem.experiments[0].times.tolist() == [0, 1, 3]
    assert "hold no reading" in problem.notes[0]


LONG = "t,y,kind,site\n0,7,2,a\n0,3,1,a\n1,4,1,a\n1,9,1,b\n1,5,2,a\n"


def test_a_start_from_a_long_table_is_that_of_its_own_kind(make_problem):
    observe = """{ model = "y", where = "(kind == 1 or kind > 5) and site != 'b'" }"""
    problem = make_problem(one_state(initial='{ column = "y" }', observe=observe), LONG)
    assert solve_at_guess(problem).outputs.value == pytest.approx([3, 3 / math.e])
    assert (problem.readings[:, 0].tolist(), problem.notes) == ([3, 4], ())


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (one_state(observe='{ model = "y", where = "kind == 9" }'), "for which `where` holds"),
        (one_state(observe='{ model = "y", where = "kind" }'), "[observe] y.where: in 'kind'"),
        (one_state(observe='{ model = "y", where = "knid == 1" }'), "did you mean 'kind'"),
        (one_state(observe="""{ model = "y", where = "site == 'A'" }"""), "did you mean 'a'"),
        (one_state(observe='[{ model = "y" }]'), "each in a list needs a where"),
        (
            one_state(initial='{ column = "y" }', observe='[{ model = "y", where = "kind == 1" }]'),
            "holds several kinds of reading",
        ),
        (one_state() + "interval = 1", "takes the place of time"),
        (one_state() + "table = 0", "is counted from 1"),
        (one_state("-k*y(t - 1)"), "at another time, and delays, fitted or not, are not supported"),
        (one_state("-k(t - 1)"), "to multiply, write k*(...)"),
    ],
)
def test_mistakes_are_named(make_problem, toml, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_problem(toml, LONG)


HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        ([time(0), time(23), 25 * HOUR], [0, 82800, 90000]),
        ([time(1), datetime(1900, 1, 1, 2), datetime(1900, 3, 1, 1)], [0, 90000, 61 * 86400]),
        ([time(23, 59, 59), time(0, 0, 1, 500_000)], [0, 2.5]),
        ([HOUR, 30 * HOUR], [3600, 108000]),
        ([time(22), 25 * HOUR, "26:00:00"], [0, 10800, 14400]),
        ([datetime(2024, 2, 1), datetime(2024, 3, 1, 0, 0, 1)], [0, 29 * 86400 + 1]),
    ],
)
def test_a_workbooks_times_keep_their_types(tmp_path_factory, cells, seconds):
    path = saved(tmp_path_factory, [["t", "y"], *([cell, 1.234] for cell in cells)], "xlsx")
    # Keys that describe text leave typed cells alone.
    keys = {"decimal": ","} | (
        {} if "26:00:00" in cells else {"time_format": "%d/%m", "time_unit": "h"}
    )
    assert columns(path, **keys) == [seconds, [1.234] * len(cells)]


def test_a_date_is_not_added_to_a_duration_or_to_the_row_of_times_below_it(read):
    days = [datetime(2024, 1, day) for day in (5, 5, 6)]
    frame = pd.DataFrame({"date": days, "t": [0 * HOUR, 2 * HOUR, 4 * HOUR], "y": [1, 2, 3]})
    assert columns(frame)[0] == [0, 7200, 14400]
    text = "Date,2024-01-05\n\nt,23:00:00,00:00:00,01:00:00\ny,1,2,3\n"
    assert read(text, transpose=True)[0] == [0, 3600, 7200]


def test_a_unit_in_only_the_cells_of_text_is_refused():
    with pytest.raises(InputError, match="'15 min' is not a finite number"):
        columns(pd.DataFrame({"t": ["15 min", "30 min", 1, 2], "y": [1, 2, 3, 4]}))


def test_a_frames_nanoseconds_and_zones_are_kept():
    times = pd.to_datetime([0, 7, 3600 * 10**9 + 1], unit="ns") + pd.Timedelta(
        days=19813, minutes=30
    )
    frame = pd.DataFrame({"t": times.tz_localize("UTC").tz_convert("Europe/Paris"), "y": [1, 2, 3]})
    assert columns(frame)[0] == [0, 7e-9, 3600.000000001]


def test_a_row_over_the_limit_is_refused_unread(read):
    with pytest.raises(InputError, match="over 2,000,000 columns"):
        read("t" + ",0" * (limits.LINES + 1) + "\ny,1,2\n", transpose=True)
