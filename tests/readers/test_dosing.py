"""Dosing tables, against the closed form of an oral and intravenous one-compartment model."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spreadsheets import WAYS, saved
from support import (
    CASES,
    COMPILED,
    NOTHING_TO_COMPILE,
    SOLVERS,
    command,
    gradient_error,
    objective,
    slow_if,
)

import odearena
from odearena.base.errors import InputError
from odearena.inference.estimate import grid, outputs_on_grid
from odearena.reference.at_guess import solve_at_guess
from odearena.reference.simulate import simulated

MODEL = {
    "parameters": {"ka": {"guess": 1.3}, "k": {"guess": 0.3}, "F": {"guess": 0.7}},
    "states": {
        "depot": {"initial": 0, "rate": "-ka*depot"},
        "A": {"initial": 1, "rate": "ka*depot - k*A"},
    },
    "data": {"time": "TIME"},
    "observe": {"DV": "A"},
}
ORAL = {"column": "AMT", "set": {"depot": "depot + F*oral"}}
SHOT = {"column": "AMT", "set": {"A": "A + shot"}}
BOTH = {"oral": ORAL | {"where": "CMT == 1"}, "shot": SHOT | {"where": "CMT == 2"}}


class Row(NamedTuple):
    TIME: float
    EVID: int = 0
    AMT: float = 0.0
    CMT: int = 2
    ADDL: int = 0
    II: float = 0.0
    RATE: float = 0.0
    CENS: int = 0
    C: str = ""


def closed_form(rows, p):
    """A at each reading, as the sum of what is left of the start and of each dose before it."""
    ka, k, fraction = p

    def response(cmt, t, *, integral=False):
        """To a unit bolus; or its integral, which is the response to a unit rate."""
        fast, slow = (-np.expm1(-r * t) / r if integral else np.exp(-r * t) for r in (ka, k))
        return slow if cmt == 2 else fraction * ka / (ka - k) * (slow - fast)

    found, given_so_far, start = [], [], rows[0].TIME
    for row in rows:
        if row.EVID in (3, 4):
            given_so_far, start = [], row.TIME
        if row.AMT:
            given_so_far.append(row)
        if row.EVID or row.CENS:
            continue
        total = np.exp(-k * (row.TIME - start))
        for dose in given_so_far:
            for number in range(dose.ADDL + 1):
                since = row.TIME - dose.TIME - number * dose.II
                if dose.RATE and since > 0:
                    ended = max(since - dose.AMT / dose.RATE, 0)
                    parts = [response(dose.CMT, t, integral=True) for t in (since, ended)]
                    total = total + dose.RATE * (parts[0] - parts[1])
                elif not dose.RATE and (since > 0 or number == 0):
                    total = total + dose.AMT * response(dose.CMT, since)
        found.append(total)
    return np.array(found)


def exact_gradient(subjects, p):
    """Of the loss, where every reading is 2."""

    def loss(at):
        return np.mean((np.concatenate([closed_form(rows, at) for rows in subjects]) - 2) ** 2)

    return [loss(p + 1e-30j * along).imag / 1e-30 for along in np.eye(len(p))]


OPTIONAL = ["EVID", "MDV", "CMT", "ADDL", "RATE", "DUR", "CENS", "C"]


@st.composite
def subject(draw, columns):
    """Rows that use only those columns. Times lie on a coarse grid, so that many coincide."""
    rows, time = [], 0.0

    def dose(evid):
        row = Row(time, evid, draw(st.sampled_from([10.0, 25.0])))
        if "CMT" in columns:
            row = row._replace(CMT=draw(st.sampled_from([1, 2])))
        if "ADDL" in columns and draw(st.booleans()):
            row = row._replace(ADDL=draw(st.integers(1, 3)), II=draw(st.sampled_from([0.5, 2.0])))
        if {"RATE", "DUR"} & columns and draw(st.booleans()):
            row = row._replace(RATE=row.AMT / draw(st.sampled_from([0.5, 1.25, 5.0])))
        return row

    rows.append(dose(1))
    kinds = ["dose", "dose", "reading", "reading", "reading"]
    kinds += ["reset", "other"] if "EVID" in columns else []
    kinds += [name for name in ("CENS", "C") if name in columns]
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=3, max_size=9)):
        time += draw(st.sampled_from([0, 0, 0.5, 1.5]))
        if kind == "reset":
            time = draw(st.sampled_from([time, 0.0]))
            rows.append(dose(4) if draw(st.booleans()) else Row(time, 3))
        elif kind == "C":
            rows.append(draw(st.sampled_from([dose(1), Row(time)]))._replace(C="C"))
        else:
            other = Row(time, 2 * (kind == "other"), CENS=int(kind == "CENS"))
            rows.append(dose(1) if kind == "dose" else other)
    return [*rows, Row(time + 1)]


@st.composite
def tables(draw):
    columns = draw(st.sets(st.sampled_from(OPTIONAL)))
    return columns, draw(st.lists(subject(columns), min_size=1, max_size=2))


def grid_of(subjects, columns, empty=0):
    names = ["C", "ID", "TIME", "AMT", "DV", "II", *OPTIONAL[:-1]]
    present = {"ID", "TIME", "AMT", "DV", *columns, *(["II"] if "ADDL" in columns else [])}
    names = [name for name in names if name in present]
    grid = [names]
    for number, rows in enumerate(subjects, 1):
        for row in rows:
            cells = row._asdict() | {"ID": number, "MDV": int(row.EVID > 0)}
            cells |= {"DV": 0 if row.EVID else 2.0, "DUR": row.RATE and row.AMT / row.RATE}
            kept = ("TIME", "EVID")
            grid.append([cells[x] if cells[x] or x in kept else empty for x in names])
    return grid


@settings(max_examples=80)
@given(tables(), WAYS, st.sampled_from([0, ".", None]))
def test_any_mix_of_columns_gives_the_closed_form(tmp_path_factory, table, way, empty):
    columns, subjects = table
    definition = MODEL | {"data": {"time": "TIME", "group": "ID"}}
    definition["events"] = BOTH if "CMT" in columns else {"shot": SHOT}
    if "CENS" in columns:
        definition["observe"] = {"DV": {"model": "A", "where": "CENS == 0"}}
    file = saved(tmp_path_factory, grid_of(subjects, columns, empty), way)
    problem = odearena.load(definition, file)
    subjects = [[row for row in rows if not row.C] for rows in subjects]
    found = solve_at_guess(problem, identify=False)
    right = np.concatenate([closed_form(rows, problem.guess) for rows in subjects])
    assert found.outputs.value == pytest.approx(right, rel=1e-8)
    right = exact_gradient(subjects, problem.guess)
    assert gradient_error(problem, found.gradient.value, right) < 1e-7


# Troughs and peaks at the start, in the middle and at the end, among infusions and after a reset.
CROWDED = [
    *(Row(0), Row(0, 1, 10), Row(0), Row(0, 1, 5), Row(0, 1, 5, CMT=1, ADDL=2, II=1.5), Row(0)),
    *(Row(1, 1, 10, RATE=5), Row(1.5), Row(2), Row(2, 1, 10), Row(2), Row(3)),
    *(Row(0, 4, 10, CMT=1, RATE=20), Row(1), Row(2, 1, 10), Row(2)),
]


@pytest.mark.parametrize(
    "backend",
    slow_if([*SOLVERS, *NOTHING_TO_COMPILE, *COMPILED], lambda x: x in (*COMPILED, SOLVERS[0])),
)
def test_every_backend_follows_the_order_of_the_rows(backend):
    names, *rows = grid_of([CROWDED], {"EVID", "CMT", "ADDL", "RATE"})
    problem = odearena.load(MODEL | {"events": BOTH}, pd.DataFrame(rows, columns=names))
    loss, gradient = objective(problem, backend, tol=1e-9).loss_and_gradient(problem.guess)
    assert loss == pytest.approx(np.mean((closed_form(CROWDED, problem.guess) - 2) ** 2), rel=1e-6)
    assert gradient_error(problem, gradient, exact_gradient([CROWDED], problem.guess)) < 1e-5


@pytest.fixture
def load(tmp_path):
    """A problem in which A stays as the doses leave it, for a table written on one line."""

    def from_text(text, data=(), **more):
        (file := tmp_path / "data.csv").write_text(text.replace(" ", "\n") + "\n")
        definition = {
            "parameters": {"k": {"guess": 0}},
            "states": {"A": {"initial": 0, "rate": "k"}},
            "events": {"shot": SHOT},
            "data": {"time": "TIME", **dict(data)},
            "observe": {"DV": "A"},
        }
        return odearena.load(definition | more, file)

    return from_text


def shot(**keys):
    return {"events": {"shot": SHOT | keys}}


def seen(name="DV", **keys):
    return {"observe": {name: {"model": "A", **keys}}}


DOUBLES = shot(set={"A": "2*A + shot"})
PER_KILO = {"columns": {"c": "DV/70", "y": "log(c)"}, "observe": {"y": "A"}}
UNDOSED = seen("y") | {"events": {}}
GROUPED = {"data": {"group": "ID"}}


@pytest.mark.parametrize(
    ("text", "keys", "outputs"),
    [
        # Events that do not simply add happen one after the other, in the order of the rows.
        ("TIME,AMT,DV 0,1,. 0,10,. 1,.,1", DOUBLES, [12]),
        (
            "TIME,AMT,DV,CMT 0,3,.,2 0,2,.,1 1,.,1,.",
            {"events": BOTH | {"oral": BOTH["oral"] | {"set": {"A": "oral*A"}}}},
            [6],
        ),
        # Samples on some of the dose rows are troughs, and one number on all of them is a filler.
        ("TIME,AMT,DV 0,1,. 1,2,5 2,.,5", {}, [1, 3]),
        ("TIME,AMT,DV,MDV 0,1,4,0 1,2,5,0 2,.,5,0", {}, [0, 1, 3]),
        ("TIME,AMT,DV 0,1,. 1,2,5 2,.,5", PER_KILO, [1, 3]),
        ("TIME,AMT,DV 0,1,0 1,2,0 2,.,5", PER_KILO, [3]),
        ("TIME,AMT,DV,E 0,1,0,7 2,.,5,.", {"observe": {"DV": "A", "E": "A + 5"}}, [5, 1]),
        ("TIME,AMT,DV 0,1,-99 1,2,-99 2,.,5", {}, [3]),
        ("TIME,Dose,DV,addl,ii 0,1,0,2,1 5,0,1,0,0", shot(column="Dose"), [3]),
        ("TIME,mg,DV,Rate(mg/h) 0,4,.,2 1,0,1,0", shot(column="mg"), [2]),
        # The columns have other spellings too.
        ("TIME,AMT,DV,Additional_doses,Interdose_interval 0,1,0,2,1 5,0,1,0,0", {}, [3]),
        ("TIME,AMT_mg,DV,RATE_mg_h 0,4,.,2 1,0,1,0", shot(column="AMT_mg"), [2]),
        ("TIME,AMT,DV,INFDUR 0,4,.,2 1,0,1,0", {}, [2]),
        ("TIME,AMT,DV,DURATION,DUR 0,4,.,30,2 1,0,1,30,0", {}, [2]),
        ("TIME,DOSEAMT,y,RATE 0,4,.,2 1,0,1,0", shot(column="DOSEAMT") | seen(name="y"), [2]),
        ("TIME,AMT,DV,RATE 0,4,-99.0,-99.0 1,-99.0,1,-99.0", {"data": {"missing": [-99]}}, [4]),
        (
            "TIME,AMT,AMT2,DV 0,1,0,0 1,0,2,0 2,0,0,1",
            {"events": {"shot": SHOT, "more": {"column": "AMT2", "set": {"A": "A + more"}}}},
            [3],
        ),
        # The key that a refusal names settles it, however the flag and its name are written.
        ("TIME,AMT,DV,BLQ 0,1,.,N 1,.,1,Y 2,1,.,. 3,.,1,no", seen(where="BLQ == 0"), [2]),
        ("TIME,AMT,DV,CENS(0/1) 0,1,.,0 1,.,1,1 2,1,.,. 3,.,1,.", seen(where="CENS == 0"), [2]),
        ("TIME,AMT,DV,BLQ_FLAG 0,1,.,0 1,.,1,1", {"data": {"ignore": ["BLQ"]}}, [1]),
        ("TIME,AMT,DOSE,DV 0,4,4,. 1,.,4,1", shot(column="DOSE", where="AMT > 0"), [4]),
        ("C,TIME,y B,0,1 B,1,1 C,0,1 C,1,1", UNDOSED | {"data": {"group": "C"}}, [0, 0, 0, 0]),
        ("TIME,AMT,DV,C 0,1,.,. 1,1,.,C 2,.,1,.", {}, [1]),
        ("TIME,AMT,DV,DAY 0,1,.,1 24,1,.,2 12,.,1,1 30,.,1,2", {}, [1, 2]),
        ("TIME,AMT,DV,RATE,DUR 0,4,.,-2,2 1,0,1,0,0", {}, [2]),
        ("TIME,AMT,DV,EVID 0,4,.,101 1,4,1,0", shot(where="EVID > 0"), [4]),
        ("TIME,AMT,DV,RATE 0,4,.,70 1,0,1,80", {"data": {"ignore": ["RATE"]}}, [4]),
        # II and RATE are in the table's own unit of time.
        ("TIME,AMT,DV,RATE,ADDL,II 0,4,.,2,1,3 4,.,1,.,.,.", {"data": {"time_unit": "h"}}, [6]),
        ("TIME,AMT,DV,ADDL,II 0,1,.,9,0.1 0.3,.,1,.,.", {}, [3]),
        ("TIME,AMT,DV,ADDL,II 0,1,.,1e12,1 2.5,.,1,.,.", {}, [3]),
        ("TIME,AMT,DV,RATE 0,4,.,2 2,.,1,.", {"t0": 1}, [2]),
        (
            "TIME,AMT,DV,RATE,WT 0,4,.,2,10 1,.,1,.,10",
            shot(column="mg") | {"columns": {"mg": "AMT*WT"}},
            [20],
        ),
        # A covariate that is given once holds after a reset too.
        (
            "TIME,AMT,DV,EVID,WT 0,4,.,1,2 1,.,1,0,. 0,6,.,4,. 1,.,1,0,.",
            shot(set={"A": "A + shot/WT"})
            | {"parameters": {"k": {"guess": 0}, "WT": {"column": "WT"}}},
            [2, 3],
        ),
        # The doses may stand apart from the readings, as long as their order decides nothing.
        ("TIME,AMT,DV 0,1,. 2,1,. 1,.,1 3,.,1", {}, [1, 2]),
        # Outside a dosing table, a column named RATE is nobody's business.
        (
            "TIME,kick,y,RATE 0,1,.,7 0,.,1,7 1,.,1,7",
            shot(column="kick") | {"observe": {"y": "A"}},
            [0, 1],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_applied(load, text, keys, outputs):
    assert solve_at_guess(load(text, **keys)).outputs.value == pytest.approx(outputs)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("TIME,AMT,DV,SS,II 0,1,.,1,12 1,.,1,.,.", {}, "line 2, column SS"),
        ("TIME,AMT,DV,Steady_state 0,1,.,1 1,.,1,.", {}, "line 2, column SS"),
        ("TIME,AMT,DV,EXCLFL 0,1,.,0 1,.,1,1", {}, "line 3, column EXCL"),
        ("USUBJID,TIME,AMT,DV A,0,1,. B,0,1,. A,1,.,1 B,1,.,1", {}, "set [data] group"),
        ("ID,TIME,AMT,DV 0,0,1,. 1,0,1,. 0,1,.,1 1,1,.,1", {}, "set [data] group"),
        ("TIME,AMT,DV,CMT 0,1,.,0 0,1,.,2 1,.,1,2", {}, "line 3, column CMT"),
        (
            "TIME,AMT,DV,DVID 0,1,.,. 1,.,1,1 2,.,1,2",
            seen(sigma="sd") | {"columns": {"sd": "DVID"}},
            "line 4, column DVID",
        ),
        ("TIME,AMT,DV,DUR(min) 0,4,.,120 1,.,1,.", {"data": {"time_unit": "h"}}, "is in min"),
        ("TIME,AMT,DV,TINF h,mg,mg/L,min 0,4,.,120 1,.,1,.", {}, "and the times are in h"),
        ("TIME,AMT,DV,RATE h,mg,mg/L,mL/h 0,4,.,2 1,.,1,.", {}, "and the amounts are in mg"),
        ("TIME,AMT,DOSE,DV,EVID 0,4,4,.,1 1,.,4,1,0", shot(column="DOSE"), 'where = "EVID == 1"'),
        ("TIME,AMT,DOSE,DV 0,4,4,. 1,.,4,1", shot(column="DOSE"), 'where = "AMT > 0"'),
        ("TIME,AMT,DV,DAY 8,1,.,1 12,.,1,1 9,.,1,2", {}, "line 4, column DATE: another day"),
        ("TIME,AMT,DV,EVID,EXCL 0,1,.,1,0 1,.,.,3,1 2,.,1,0,0", {}, "a reset is flagged"),
        ("C,TIME,y .,0,1 C,1,9 .,2,1", UNDOSED, "line 3, column C"),
        ("C,TIME 5,0 low,1 3,2", UNDOSED | {"columns": {"y": "2*C"}}, "'low' is not a finite"),
        ("TIME,AMT,DV 0,1,. 0,1,. 2,.,1", {"events": {}}, "line 3, column AMT: no event gives"),
        (
            "TIME,AMT,DV,WT 0,1,.,70 1,1,.,70 2,.,1,70",
            {"events": {}, "inputs": {"WT": {"column": "WT", "hold": "step"}}},
            "line 3, column AMT: no event gives",
        ),
        ("TIME,AMT,DV,ADDL 0,1,.,2 1,.,1,.", {}, "line 2, column ADDL: needs an interval"),
        ("TIME,AMT,DV,ADDL,II 0,1,.,1e9,1e-9 1,.,1,.,.", {}, "over 100,000 doses"),
        ("TIME,AMT,DV,RATE 0,1,.,-1 1,.,1,.", {}, "line 2, column RATE"),
        ("TIME,AMT,DV,RATE 0,1,.,60 1,.,1,70", {}, 'ignore = ["RATE"]'),
        ("TIME,AMT,DV,RATE,DUR 0,4,.,1,2 1,.,1,.,.", {}, "times the duration is not the amount"),
        ("TIME,AMT,DV,RATE 0,1,.,1 1,.,1,.", DOUBLES, "line 2, is an infusion"),
        ("TIME,AMT,DV,RATE 0,1,.,1 1,.,1,.", shot(set={"A": "A + shot^2"}), "is an infusion"),
        ("TIME,AMT,DV,RATE 08:00:00,1,.,1 09:00:00,.,1,.", {}, "[data] time_unit"),
        ("TIME,AMT,DV,ALAG1 0,1,.,0.5 1,.,1,.", {}, "line 2, column ALAG1"),
        ("TIME,AMT,DV,EVID 0,1,.,6 1,.,1,0", {}, "line 2, column EVID"),
        ("TIME,AMT,DV,EVID 0,1,.,1 1,1,1,0", {}, "line 3, column EVID: says that the row is no"),
        ("TIME,AMT,DV 0,1,0 1,1,0.4 2,.,1", {}, "line 3, column 'DV': '0.4' stands on a dose row"),
        ("TIME,AMT,DV,BLQ 0,1,.,. 1,.,1,Y", {}, 'where = "BLQ == 0"'),
        ("TIME,AMT,DV,EXCLUDE 0,1,.,0 1,.,1,1", {}, "line 3, column EXCLUDE"),
        ("C,TIME,AMT,DV .,0,1,. X,1,.,1", {}, "line 3, column C"),
        ("ID,TIME,AMT,DV 1,0,1,. C1,1,.,9 1,2,.,1", GROUPED, "line 3: 'C1' may be a row that"),
        ("ID,TIME,AMT,DV,CMT 1,0,1,.,1 1,1,.,1,2 2,0,1,.,2 2,1,.,1,2", GROUPED, "column CMT"),
        ("TIME,AMT,DV,CMT 0,1,.,1 1,1,.,2 2,.,1,2", shot(where="CMT == 1"), "line 3: no event's"),
        ("TIME,AMT,DV,DVID 0,1,.,. 1,.,1,1 2,.,1,2", {}, "line 4, column DVID"),
        ("ID,TIME,AMT,DV 1,0,1,. 1,1,.,1 2,0,1,. 2,1,.,1", {}, "set [data] group"),
        ("TIME,AMT,DV 0,1,. 1,.,1 0,1,. 1,.,1", {}, "set [data] group"),
        ("TIME,AMT,DV 0,1,. 2,1,. 1,.,1 2,.,1", {}, "line 5: it matters which row comes first"),
        ("TIME,AMT,DV,EVID 0,1,.,1 5,1,.,4 1,.,1,0", {}, "line 4: the time goes back without a"),
        ("TIME,AMT,DV 0,1,. 1,1,. 2,.,1", {"events": {}}, "line 3, column AMT: no event gives"),
        ("TIME,AMT,DV 0,1,. 1,1,5 1,1,6 2,.,1", {}, "it happens twice at time 1"),
        (
            "TIME,AMT,DV,ADDL,II 0,1,.,1,1 2,.,1,.,.",
            {"events": {"shot": SHOT, "again": {"at": [1], "set": {"A": "A + 1"}}}},
            "ADDL gives a dose at 1 too",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(load, text, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, **keys)


def test_the_limit_on_doses_is_for_all_subjects(load):
    rows = (f"{k},0,1,.,99000,1 {k},1e5,.,1,.,." for k in range(600))
    with pytest.raises(InputError, match="line 42, column ADDL: makes over 2,000,000 doses"):
        load(" ".join(["ID,TIME,AMT,DV,ADDL,II", *rows]), **GROUPED)


def test_a_duration_by_its_type_needs_the_unit_of_the_times():
    frame = pd.DataFrame({"TIME": [0, 1], "AMT": [4, 0], "DV": [None, 1]})
    frame["TINF"] = pd.to_timedelta([2, 0], unit="h")
    definition = {
        "parameters": {"k": {"guess": 0}},
        "states": {"A": {"initial": 0, "rate": "k"}},
        **shot(),
        **seen(),
    }
    with pytest.raises(InputError, match=r"is a duration, .* \[data\] time_unit"):
        odearena.load(definition | {"data": {"time": "TIME"}}, frame)
    problem = odearena.load(definition | {"data": {"time": "TIME", "time_unit": "h"}}, frame)
    assert solve_at_guess(problem).outputs.value == pytest.approx([2])


def test_a_subjects_occasions_share_its_own_parameters(load):
    text = "ID,TIME,AMT,DV,EVID 1,0,1,.,1 1,1,.,1,0 1,0,1,.,4 1,2,.,1,0 2,0,1,.,1 2,3,.,1,0"
    problem = load(text, parameters={"k": {"guess": 1, "each": True}}, **GROUPED)
    assert [each.name for each in problem.experiments] == ["1, occasion 1", "1, occasion 2", "2"]
    assert [*problem.scores] == [each.name for each in problem.parameters] == ["k[1]", "k[2]"]
    # The residuals are 1, 2 and 3, and so are their slopes.
    assert solve_at_guess(problem).gradient.value == pytest.approx([2 * 5 / 3, 2 * 9 / 3])


@pytest.mark.parametrize("suffix", ["toml", "py"])
def test_new_writes_the_event_of_a_dosing_table(tmp_path, suffix):
    file = tmp_path / f"mine.{suffix}"
    assert command("new", file, "--data", CASES / "misreads" / "further-doses.csv").returncode == 0
    problem = odearena.load(file)
    (experiment,) = problem.experiments
    assert problem.model.columns == ("DV",)
    assert experiment.times[experiment.edges].tolist() == [0, 12, 24, 36, 48]


def test_new_splits_a_dosing_table_by_its_subjects(tmp_path):
    rows = (f"{name},{row}" for name in "AB" for row in ("0,1,.", "1,.,2", "2,.,1"))
    (tmp_path / "pk.csv").write_text("\n".join(["USUBJID,TIME,AMT,DV", *rows, ""]))
    assert command("new", tmp_path / "pk.toml", "--data", tmp_path / "pk.csv").returncode == 0
    assert [each.name for each in odearena.load(tmp_path / "pk.toml").experiments] == ["A", "B"]


def test_the_curve_between_the_readings_has_the_doses(load):
    problem = load("TIME,AMT,DV,ADDL,II 0,4,.,1,1 2,.,1,.,.")
    (dense,) = grid(problem)
    times = dense.times[dense.rows]
    found = outputs_on_grid(problem, problem.guess)[:, 0]
    assert found == pytest.approx(4 * (times > 0) + 4 * (times > 1))


def test_an_infusion_starts_after_the_settling(load):
    states = {"A": {"initial": 0, "rate": "1 + k - A"}}
    problem = load("TIME,AMT,DV,RATE -1,8,.,2 1,.,1,.", states=states, steady_state=True, t0=0)
    assert solve_at_guess(problem).outputs.value == pytest.approx([3 - 2 / np.e])


def test_simulated_times_get_the_further_doses_and_may_not_precede_the_start(load):
    text = "TIME,AMT,DV,ADDL,II 0,1,.,5,1 0.5,.,1,.,."
    known = {"parameters": {"k": {"guess": 0, "truth": 0}}}
    problem = load(text, simulate={"times": [0.5, 3.5, 9], "noise": 0}, **known)
    assert simulated(problem).readings[:, 0] == pytest.approx([1, 4, 6])
    problem = load(text, simulate={"times": [-1, 3.5], "noise": 0}, **known)
    with pytest.raises(InputError, match=r"\[simulate\] times: they start before"):
        simulated(problem)
