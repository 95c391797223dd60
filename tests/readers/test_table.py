"""Data files: the right numbers, or a message with the line."""

import io
import math
import re
import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from support import CASES, case, gradient_error, objective, one_state

from odearena.base.errors import InputError
from odearena.catalog.problems import load_problem
from odearena.readers import limits
from odearena.readers.table.dialect import Dialect
from odearena.readers.table.table import read_table


def read(folder, content, columns=("t", "y"), **keys):
    path = folder / "data.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, columns[0], dict.fromkeys(columns, "here"), Dialect(**keys))


@pytest.mark.parametrize("name", ["clean", "logger", "side-by-side", "spaces", "spreadsheet"])
def test_a_table_as_instruments_save_it(name):
    (experiment,) = case("as-saved", name)[0].experiments
    assert experiment.times.tolist() == [0, 0.5, 1, 1.5, 2, 2.5, 3]
    assert experiment.readings[:, 0].tolist() == [2.01, 1.35, 0.88, 0.61, 0.41, 0.26, 0.19]


@pytest.mark.parametrize(
    "content",
    [
        "t,y\n0,1.5\n1,\n2,-3",
        "# a comment with t and y in it\nt, y\n0, 1.5\n1, NaN\n\n2, -3e0\n",
        "y;T;note\r1,5;0;a,b\r#N/A;1;\r−3;2;\r",
        '"t","y",\n"0","1,5",\n1\n2,-3,\n',
        "t\ty\n0\t1.5\n1\t\n#1.5\t9\n2\t-3\n".encode("utf-16"),
        ",t,y\n0,0,1.5\n1,1,\n2,2,-3\n",
        "#,t,y\n1,0,1.5\n2,1,\n3,2,-3\n",
        "t\ty\n0\t1.5\n1\t\n2\t-3\n".encode("utf-32"),
        "sep=;\nrate;100\n\nt;y\n[s];[m]\n0;1,5\n1;-\n2;(3)\nTotal;-1,5\n",
        "t,y\n0,1.5 # warm\nWARNING: restart\nt,y\n1,.\n// later\n2,3-\nEnd of data\n",
        "| t | y |\n|---|---|\n| 0 | 1.5 |\n| 1 | |\n| 2 | -3 |\n",
        "  t      y   state\n  0    1.5   all well\n  1          sensor off\n  2   -3.0\n",
        "t;y\n0.0;1,5 m\n1.0;\n２;-0,3D+1 m\n",
        '"t" "y"\n"1" 0 1.5\n"2" 1 NA\n"3" 2 -3\n',
        '"t"\t"y"\t"id"\n"1"\t0\t1.5\t"a"\n"2"\t1\tNA\t"a"\n"3"\t2\t-3\t"b"\n',
        "ID,t,y\n1,0,1.5\n1,1,\n1,2,-3\nTotal,3,-1.5\nMean,1,-0.75\n",
        "t,c,y\n0,A,1.5\n1,B,\n2,C,-3\n",
        "t,y\n0,1.5,a remark\n1,\n2,-3\n",
    ],
)
def test_spellings_of_one_table(tmp_path, content):
    columns = read(tmp_path, content).columns
    np.testing.assert_equal([columns["t"], columns["y"]], [[0, 1, 2], [1.5, math.nan, -3]])


@pytest.mark.parametrize(
    "above", ["", "a,b,c\n", "a title\n", "rate,100,Hz\n", "gain,2,4\na,b,c\ns,m,m\n"]
)
def test_columns_by_position(tmp_path, above):
    columns = read(tmp_path, f"{above}0,9,5\n1,9,6\n", ("#1", "#3")).columns
    assert (columns["#1"].tolist(), columns["#3"].tolist()) == ([0, 1], [5, 6])


def test_a_first_row_with_a_gap_is_no_header(tmp_path):
    assert read(tmp_path, "0,NA\n1,2\n2,3\n", ("#1", "#2")).columns["#1"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("time", ["t", "#1"])
def test_a_missing_column_is_not_taken_for_the_time(tmp_path, time):
    with pytest.raises(InputError, match="has no column 'T'"):
        read(tmp_path, "t,temperature\n0,20\n1,21\n", (time, "T"))


def test_it_says_what_it_skipped(tmp_path):
    notes = read(tmp_path, "A title\nt,y\ns,m\n0,1\n#1,2\n2,3\n").notes
    for part in ("1 line(s) above the header", "(units?): line 3", "comments: line 5"):
        assert part in " ".join(notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,y\n0,1\n1,abc\n", "line 3, column 'y': 'abc' is not a finite number"),
        ("t,y\n0,1\n\nt,z\n0,100\n", "line 4: another table starts here"),
        ("t,y\n1,0,a\n2,1,b\n", "every row has more cells"),
        ("t,y\ninf,1\n1,2\n", "line 2, column 't'"),
        ("t,y\n0,inf\n", "line 2, column 'y'"),
        ("t,y\n0,1_0\n", "line 2, column 'y'"),
        ("y,t\n1,0\n#DIV/0!,1\n", "line 3, column 'y'"),
        ("t,y\n0,1\n,2\n", "line 3: has values but no time"),
        ("t,y\n0,1,5\n", "line 2: 3 cell(s) for 2 columns"),
        ("t y z\n0 1 2\n1 3\n", "line 3: 2 cell(s) for 3 columns"),
        ('t,y\n0,"1\n1,2\n', "is a quote left open?"),
        ("t;y\n0;1,250\n1;2,500\n", "decimal comma or a thousands separator"),
        ("t;y\n0;1,25\n1;1.25\n", "line 3, column 'y': '1.25' has another decimal mark"),
        ("t;y\n0,5;1.250\n1,5;2.500\n", "[data] decimal"),
        ("t;y\n0;1,25\n1;1.250\n", "[data] decimal"),
        ("t,y\n0,1\n1,2k\n", "line 3, column 'y'"),
        ("t,y\n0,1\n1,10²\n", "line 3, column 'y'"),
        ("t,y\nbaseline,1\n1,2\n", "line 2: has values but no time in 't'; give it one"),
        ("t,y\n0,1\n1,2\novernight,3\n", "missing = ['overnight']"),
        ("t,y\n0,-1\n1,(2)\n", "line 3, column 'y': '(2)' may be negative or in doubt"),
        ("t,y\n20240131,1\n20240201,2\n", "could be a date or a number"),
        ("5,1\n6,1\n7,1\nt,y\n0,2\n", "line 4: the header has rows of numbers above it"),
        (
            "1\n5,1\n6,1\n7,1\nBooting\nt,y\n0,2\n",
            "line 6: the header has rows of numbers above it",
        ),
        ("t,y\n0,1\nlate,2\n2,3\n", "line 3: has values but no time"),
        ("t,y\n01/02/2024,1\n02/02/2024,2\n", "could have its day or its month first"),
        ("t,y\n10:00,1\n10:30,2\n", "hours and minutes, or minutes and seconds"),
        ("t,y\n2024-02-28,1\n2024-02-30,2\n", "line 3, column 't'"),
        ("t,y\n2024-02-01 10:00Z,1\n2024-02-01 11:00,2\n", "time zone"),
        ("t,y,y\n0,1,2\n", 'say "#2" or "#3"'),
        ("0,1\n1,2\n", "with no header"),
        ("t,y\n", "has no rows of numbers"),
        ("", "has no rows of numbers"),
        (b"PK\x03\x04\x00\x00", "cannot be read as an xlsx workbook"),
        ("t,y\n0,1\n".encode("utf-16-le"), "[data] encoding"),
        ("温度,t,y\n、,0,1\n".encode("shift-jis"), "[data] encoding"),
        (b"\x89PNG\0\0", "is not a text file"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"data\.txt.*{re.escape(message)}"):
        read(tmp_path, content)


finite = st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.lists(st.tuples(finite, finite), min_size=1, max_size=6),
    st.sampled_from([",", ";", "\t", "   "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_numbers_come_back_to_the_last_bit(tmp_path_factory, rows, separator, line_end):
    lines = [separator.join(map(str, row)) for row in [("t", "y"), *rows]]
    # Or a time that happens to look like a Unix time would count from the first.
    columns = read(tmp_path_factory.getbasetemp(), line_end.join(lines), unix_time=False).columns
    assert list(zip(columns["t"], columns["y"], strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("t;y\n0;1,250\n1;2,500\n", {"decimal": ","}, [1.25, 2.5]),
        ("t;y\n0;1,250\n1;2,500\n", {"decimal": "."}, [1250, 2500]),
        ("t;y\n0,5;1,250\n1;2,500\n", {}, [1.25, 2.5]),
        ("t;y\n0;1.250\n1;2.500,5\n", {}, [1250, 2500.5]),
        ('t,y\n0.5,"1,250"\n1,999\n', {}, [1250, 999]),
        ("t;y\n0;1 250,5\n1;2\u00a0500\n", {}, [1250.5, 2500]),
        ("t,y\n0,-999.0\n1,#DIV/0!\n2,4\n", {"missing": ("-999", "#DIV/0!")}, [math.nan] * 2 + [4]),
        ("t,y\nbaseline,7\n0,1\n", {"missing": ("baseline",)}, [1]),
        ("t,y\n5,5\nt,y\n0,1\n", {"skip": 2}, [1]),
        ("Я\nt,y\n0,1\n".encode("cp1251"), {"encoding": "cp1251"}, [1]),
    ],
)
def test_a_key_or_the_other_cells_settle_a_doubt(tmp_path, content, keys, expected):
    np.testing.assert_equal(read(tmp_path, content, **keys).columns["y"], expected)


@pytest.mark.parametrize(
    ("times", "keys", "seconds"),
    [
        ("2024-03-31T01:59:59.9+01:00|2024-03-31T03:00:00.1+02:00", {}, 0.2),
        ("2024-12-31 23:59:59|2025-01-01 00:00:00,25", {}, 1.25),
        ("01.02.2024 10:00:00|01.02.2024 10:00:01.5", {}, 1.5),
        ("01/12/2024 11:59:00 PM|01/13/2024 12:00:00 AM", {}, 60),
        ("01/02/2024|02/02/2024", {"time_format": "%d/%m/%Y"}, 86400),
        ("5 Mar 2024 10:00|5 Mar 2024 10:01", {}, 60),
        ("23:59:59.5|00:00:00.75", {}, 1.25),
        ("0:00:00|23:00:00", {}, 82800),
        ("59:59.0|00:00.5", {}, 1.5),
        ("2020-03-29 01:00:00 GMT+1|2020-03-29 03:00:00 GMT+2", {}, 3600),
        ("2020-01-01 10:00:00 CET|2020-01-01 10:00:02 CET", {}, 2),
        ("0 days 23:59:59|1 days 00:00:00.500000", {}, 1.5),
        ("2020-01|2020-02", {}, 31 * 86400),
        ("20200131|20200201", {"time_format": "%Y%m%d"}, 86400),
        ("00:59.5|01:00.0", {}, 0.5),
        ("10:00|10:30", {"time_format": "%H:%M"}, 1800),
        ("1700000000.123456789|1700000000.223456790", {}, 0.100000001),
        ("1700000000123|1700000000223", {}, 0.1),
        ("0|350", {"time_unit": "ms"}, 0.35),
        ("0|1.5", {"time_unit": "h"}, 5400),
    ],
)
def test_times_become_seconds_from_the_first(tmp_path, times, keys, seconds):
    content = "t;y\n" + "".join(f"{time};1\n" for time in times.split("|"))
    assert read(tmp_path, content, **keys).columns["t"].tolist() == [0, seconds]


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("date,t,y\n2024-05-01,08:00:00,1\n2024-05-03,09:00:00,2\n", {}),
        ("date,unit,t,y\nMay 1 2024,m,08:00:00,1\nMay 3 2024,m,09:00:00,2\n", {}),
        ("date,t,half,y\n2024-05-01,12:00:00,PM,1\n2024-05-03,1:00:00,PM,2\n", {}),
        ("date,t,y\n2024-05-01,08:00,1\n2024-05-03,09:00,2\n", {"time_format": "%H:%M"}),
        ("date,t,y\n01/05/24,08:00,1\n03/05/24,09:00,2\n", {"time_format": "%d/%m/%y %H:%M"}),
    ],
)
def test_a_date_in_a_column_of_its_own_counts(tmp_path, content, keys):
    assert read(tmp_path, content, **keys).columns["t"].tolist() == [0, 49 * 3600]


def test_unix_times_keep_float32_accurate(make_problem):
    t = np.arange(11) / 10
    rows = "".join(f"{1700000000 + k // 10}.{k % 10},0\n" for k in range(11))
    problem = make_problem(one_state(), f"t,y\n{rows}")
    _, gradient = objective(problem, "jax-odeint", 1e-6, dtype="float32").loss_and_gradient(
        problem.guess
    )
    assert gradient_error(problem, gradient, [np.mean(-8 * t * np.exp(-2 * t))]) < 1e-4


@pytest.mark.parametrize(
    "toml", [one_state(top="t0 = 1.7e9"), one_state("-k*y*where(t > 1700000000.5, 1, 0)")]
)
def test_a_problem_that_speaks_in_unix_time_keeps_it(make_problem, toml):
    (experiment,) = make_problem(toml, "t,y\n1700000000,2\n1700000001,1\n").experiments
    assert experiment.times[0] == 1.7e9


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_workbook(tmp_path):
    start = datetime(2024, 5, 1, 12)
    rows = [["A test"], [], [None, "T ", "y"], [None, "s", "m"], [None, start, 1.234]]
    rows += [
        ["a\nnote", start + timedelta(seconds=0.5), "2,5"],
        [None, start + timedelta(1), "#N/A"],
    ]
    found = read(tmp_path, workbook(about=[["notes"]], log=[row[:] for row in rows[:5]] + rows[6:]))
    np.testing.assert_equal([*found.columns.values()], [[0, 86400], [1.234, math.nan]])
    assert found.lines.tolist() == [5, 6]
    twice = workbook(a=rows, b=[["t", "y"], [0, 7]])
    with pytest.raises(InputError, match=r"sheets 'a', 'b' all have these columns.*\[data\] sheet"):
        read(tmp_path, twice)
    assert read(tmp_path, twice, sheet="b").columns["y"].tolist() == [7]


def edited(content, old, new):
    """A workbook with that change in its XML, as another program would have saved it."""
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        parts = {name: source.read(name) for name in source.namelist()}
    assert any(re.search(old, part) for part in parts.values())
    with zipfile.ZipFile(result := io.BytesIO(), "w") as target:
        for name, part in parts.items():
            target.writestr(name, re.sub(old, new, part))
    return result.getvalue()


def test_a_formula_counts_only_with_its_saved_value(tmp_path):
    unsaved = workbook(a=[["t", "y", "z"], [0, 1, 5], [1, "=B2-1", 6], ["Total", None, "=C2+C3"]])
    zero = edited(unsaved, rb"<v ?/>|<v></v>", b"<v>0</v>")
    for content in (unsaved, zero):
        with pytest.raises(InputError, match="line 3, column 2: is a formula with no saved value"):
            read(tmp_path, content)
    assert read(tmp_path, unsaved, ("t", "z")).columns["z"].tolist() == [5, 6]
    computed = edited(zero, b'fullCalcOnLoad="1"', b"")
    assert read(tmp_path, computed).columns["y"].tolist() == [1, 0]
    empty_text = edited(unsaved, b'r="B3"', b'r="B3" t="str"')
    np.testing.assert_equal(read(tmp_path, empty_text).columns["y"], [1, math.nan])


@pytest.mark.parametrize("is_rich", [False, True])
def test_a_cell_that_is_struck_through_is_refused(tmp_path, is_rich):
    rows = [["t", "y", "z", "remark"], [0, 1, 5, ""], [1, 9, 6, "30 min late"]]
    book = openpyxl.load_workbook(io.BytesIO(workbook(a=rows)))
    if is_rich:
        book.active["B3"] = CellRichText(TextBlock(InlineFont(strike=True), "9"))
    else:
        book.active["B3"].font = openpyxl.styles.Font(strike=True)
    book.save(content := io.BytesIO())
    assert read(tmp_path, content.getvalue(), ("t", "z")).columns["z"].tolist() == [5, 6]
    with pytest.raises(InputError, match="line 3, column 2: is struck through"):
        read(tmp_path, content.getvalue())


@pytest.mark.parametrize(("name", "count"), [("far-row", 5), ("formatted-last-column", 2000)])
def test_a_workbooks_far_and_empty_cells_are_not_filled_in(name, count):
    assert load_problem(str(CASES / "limits" / name / "p.toml")).reading_count == count


def test_the_limits_hold_for_a_workbook(tmp_path):
    content = workbook(a=[["t", "y"], [0, 1], [1, 2]])
    with pytest.raises(InputError, match="over 2,000,000 rows"):
        read(tmp_path, edited(content, b'<row r="3"', b'<row r="1000000000"'))
    wide = workbook(a=[["t", "y"], *([k, 1] for k in range(2000))])
    with pytest.raises(InputError, match="over 25,000,000 cells"):
        read(tmp_path, edited(wide, b'r="B', b'r="XFD'))


def test_a_frames_cells_are_neither_comments_nor_its_names_numbers():
    frame = pd.DataFrame({"well": ["#1", "a # b", "// c"], "t": [0, 1, 2], "y": [4, 5, 6]})
    assert read_table(frame, "t", {"t": "", "y": ""}).columns["y"].tolist() == [4, 5, 6]
    unnamed = pd.DataFrame(np.array([[5.0, 6.0], [7.0, 8.0]]))
    assert read_table(unnamed, "#1", {"#1": "", "#2": ""}).columns["#1"].tolist() == [5, 7]


def test_a_frames_index_may_repeat_a_column():
    frame = pd.DataFrame({"t": [0, 1], "y": [4, 5]}).set_index("t", drop=False)
    frame = frame.set_index("y", append=True)
    assert read_table(frame, "t", {"t": "", "y": ""}).columns["y"].tolist() == [4, 5]


def test_a_data_frame_with_a_time_index():
    frame = pd.DataFrame(
        {"y": [1.234, None]}, pd.date_range("2024-01-01", periods=2, freq="250ms", name="t")
    )
    columns = read_table(frame, "t", {"t": "", "y": ""}).columns
    np.testing.assert_equal([*columns.values()], [[0, 0.25], [1.234, math.nan]])


def test_what_is_over_a_limit_is_refused_unread(tmp_path):
    with pytest.raises(InputError, match="over 2,000,000 rows"):
        read(tmp_path, "t,y\n" + "0,oops\n" * limits.LINES)
    with (tmp_path / "huge.csv").open("wb") as stream:
        stream.truncate(limits.DATA_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 250 MB"):
        read_table(tmp_path / "huge.csv", "t", {"t": ""})


readings = st.none() | st.integers(-(10**9), 10**9).map(lambda n: n / 100)


@given(
    st.lists(readings, min_size=2, max_size=6),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("|", ".")]),
    st.sampled_from(["", "NaN", "#N/A"]),
    st.sampled_from(["", "A title, with 3 words\n\n", "# t and y follow\n", "rate=10\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sets(st.sampled_from(["quotes", "units", "thousands", "text", "upper"])),
)
def test_any_way_of_saving_gives_the_same(
    tmp_path_factory, values, marks, gap, top, encoding, ways
):
    separator, decimal = marks

    def number(value):
        text = gap if value is None else f"{value:{',' * ('thousands' in ways)}.2f}"
        return text.translate(str.maketrans(".,", ",.")) if decimal == "," else text

    rows = [["T", "Y"] if "upper" in ways else ["t", "y"], *[["s", "°C"]] * ("units" in ways)]
    rows += [[number(k / 2), number(value)] for k, value in enumerate(values)]
    rows = [["état"] * ("text" in ways) + row for row in rows]
    lines = (
        separator.join(f'"{c}"' if "quotes" in ways or separator in c else c for c in row)
        for row in rows
    )
    columns = read(
        tmp_path_factory.getbasetemp(), (top + "\n".join(lines)).encode(encoding)
    ).columns
    np.testing.assert_equal(columns["t"], np.arange(len(values)) / 2)
    np.testing.assert_equal(columns["y"], np.array(values, dtype=float))


@given(st.text('01.,;:-/e \t\n"#ty(', max_size=40))
def test_any_text_is_read_or_refused_with_its_file(tmp_path_factory, body):
    try:
        columns = read(tmp_path_factory.getbasetemp(), f"t,y\n{body}").columns
    except InputError as error:
        assert "data.txt" in str(error)
    else:
        assert np.isfinite(columns["t"]).all()
