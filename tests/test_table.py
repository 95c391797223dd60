"""Data files: the right numbers, or a message with the line."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import case

from odearena.errors import InputError
from odearena.readers.table import read_table


def read(folder, content, columns=("t", "y")):
    path = folder / "data.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, columns[0], dict.fromkeys(columns, "here"))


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
    ],
)
def test_spellings_of_one_table(tmp_path, content):
    columns = read(tmp_path, content).columns
    np.testing.assert_equal([columns["t"], columns["y"]], [[0, 1, 2], [1.5, math.nan, -3]])


@pytest.mark.parametrize("above", ["", "a,b,c\n", "a title\n"])
def test_columns_by_position(tmp_path, above):
    columns = read(tmp_path, f"{above}0,9,5\n1,9,6\n", ("#1", "#3")).columns
    assert (columns["#1"].tolist(), columns["#3"].tolist()) == ([0, 1], [5, 6])


@pytest.mark.parametrize("time", ["t", "#1"])
def test_a_missing_column_is_not_taken_for_the_time(tmp_path, time):
    with pytest.raises(InputError, match="has no column 'T'"):
        read(tmp_path, "t,temperature\n0,20\n1,21\n", (time, "T"))


def test_it_says_what_it_skipped(tmp_path):
    notes = read(tmp_path, "A title\nt,y\ns,m\n0,1\n#1,2\n2,3\n").notes
    for part in ("1 line(s) above the header", "line 3", "the first on line 5"):
        assert part in " ".join(notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,y\n0,1\n1,abc\n", "line 3, column 'y': 'abc' is not a finite number"),
        ("t,y\n0,inf\n", "line 2, column 'y'"),
        ("t,y\n0,1_0\n", "line 2, column 'y'"),
        ("y,t\n1,0\n#DIV/0!,1\n", "line 3, column 'y'"),
        ("t,y\n0,1\n,2\n", "line 3: has values but no time"),
        ("t,y\n0,1,5\n", "line 2: 3 cell(s) for 2 columns"),
        ("t y z\n0 1 2\n1 3\n", "line 3: 2 cell(s) for 3 columns"),
        ('t,y\n0,"1\n1,2\n', "is a quote left open?"),
        ("t;y\n0;1,250\n1;2,500\n", "decimal comma or a thousands separator"),
        ("t;y\n0.5;1,25\n", "has a comma, but '0.5'"),
        ("t,y,y\n0,1,2\n", 'say "#2" or "#3"'),
        ("0,1\n1,2\n", "with no header"),
        ("t,y\n", "has no rows of numbers"),
        ("", "has no rows of numbers"),
        (b"PK\x03\x04\x00\x00", "is not a text file"),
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
    columns = read(tmp_path_factory.getbasetemp(), line_end.join(lines)).columns
    assert list(zip(columns["t"], columns["y"], strict=True)) == rows
