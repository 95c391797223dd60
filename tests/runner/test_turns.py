"""Sets of live processes: their turns, cores and memory, and the further sets."""

import sys
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from planted_runs import planted, row
from support import DECAY_DATA, FAULTY, command, one_state

import odearena
from odearena.base.hardware import usable_cores
from odearena.catalog.backends import builtin_backends
from odearena.catalog.problems import load_problem
from odearena.execution.turns import in_turns
from odearena.executors.executor import LocalExecutor
from odearena.measures.cell import Cell
from odearena.measures.task import Task
from odearena.report.evidence import gathered
from odearena.runner.further import next_set
from odearena.runner.options import TIME_BUDGETS, RunOptions
from odearena.runner.plan import Plan
from odearena.store.opening import load_whole
from odearena.timing.bench import Bench
from odearena.timing.rounds import WarmRounds

pytestmark = pytest.mark.usefixtures("no_figures")
several_cores = pytest.mark.skipif(
    usable_cores() < 2 or sys.platform != "linux", reason="it takes Linux and two cores"
)

SIGNING = """
import psutil

def signing(name, megabytes=0):
    held = []

    def sign(outputs):
        if not held:
            held.append(np.ones(megabytes * 125_000))
        # Unlike `children`, this passes over a process that ends meanwhile.
        every = [p.info for p in psutil.process_iter(["ppid", "cmdline", "status"])]
        others = [p for p in every if p["ppid"] == os.getppid() and "-u" in (p["cmdline"] or ())]
        awake = sum(p["status"] != psutil.STATUS_STOPPED for p in others)
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        with open("calls", "a") as calls:
            pool = os.getenv("OMP_NUM_THREADS")
            print(name, len(others), awake, cores, AT_START, pool, file=calls)
        return outputs

    return faulty(name, outputs=sign)

AT_START = len(os.sched_getaffinity(0))
"""


@pytest.fixture
def run(write_problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = write_problem(one_state(), DECAY_DATA, "decay")

    def of(backends, **options):
        Path("mine.py").write_text(f"{FAULTY.read_text()}{SIGNING}BACKENDS = {backends}")
        rows = odearena.run(problem, "mine.py", measure="solve", tol=1e-6, out="out", **options)
        calls = [line.split() for line in Path("calls").read_text().splitlines()]
        return rows.set_index("backend"), calls

    return of


def test_whoever_is_furthest_behind_goes_next_and_equals_are_shuffled(tmp_path):
    steps = {"a": 40, "b": 40, "slow": 2}
    left = {
        name: [(stage, x) for stage in (0, 1) for x in (-1, *(k / n for k in range(n)))]
        for name, n in steps.items()
    }
    live = [SimpleNamespace(name=name, waiting=own.pop(0)) for name, own in left.items()]
    order = []
    for each in in_turns(live, tmp_path / "core"):
        order.append((each.waiting, each.name))
        each.waiting = left[each.name].pop(0) if left[each.name] else None
    assert [place for place, _ in order] == sorted(place for place, _ in order)
    firsts = [next(own)[1] for _, own in groupby(order, lambda each: each[0])]
    assert min(firsts.count("a"), firsts.count("b")) > 10  # of about 80; by chance, 1 in 10¹¹


@several_cores
def test_the_backends_are_alive_together_and_take_turns_on_one_core(run, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    rows, calls = run("[*map(signing, 'abc')]")
    timed = calls[: [alive for _, alive, *_ in calls].count("3")]
    assert len(list(groupby(name for name, *_ in timed))) >= 7  # one after another, there are 3
    assert len({cores for _, _, _, cores, *_ in calls}) == 1
    assert {tuple(each[4:]) for each in calls} == {("1", "1")}
    assert min(awake for _, _, awake, *_ in timed) == "1"  # a stop takes a moment to show
    assert rows["threads"].tolist() == [1, 1, 1]
    assert (rows["ratio"] == 1).any()
    assert (rows["ratio_low"] <= rows["ratio"]).all()
    assert (rows["ratio_high"] / rows["ratio"] < 1.6).all()  # without turns, 2.8


@several_cores
def test_rows_on_one_core_and_on_all_are_never_ranked_together(run):
    rows, calls = run("[signing('a')]", threads=[1, "all"])
    assert rows[["threads", "ratio"]].to_numpy().tolist() == [[1, 1], [usable_cores(), 1]]
    assert {tuple(each[4:]) for each in calls} == {("1", "1"), (str(usable_cores()), "None")}
    assert "decay, on all cores" in Path("out/report.md").read_text()
    assert command("compare", "out", "out").returncode == 0


@several_cores
def test_only_large_work_is_measured_on_all_cores_too():
    options = RunOptions.of(measure="gradient", batch=[1, 64], device="cpu")
    plan = Plan(["pendulum", "neural-ode:width=200"], ["scipy-fd"], options)
    found = [(cell.batch, cell.threads) for cell, _ in plan.tasks(LocalExecutor())]
    assert found == [(1, 1), (64, 1), (64, "all"), (1, 1), (1, "all"), (64, 1), (64, "all")]


@pytest.mark.parametrize(
    ("value", "cause"),
    [("0", "a number of cores or all"), ("some", "not 'some'"), ("4000", "there are only")],
)
def test_threads_that_cannot_be_had_are_bad_input(value, cause, tmp_path):
    done = command("run", "pendulum", "--threads", value, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr, [*tmp_path.iterdir()]) == (2, True, [])


def test_processes_that_do_not_fit_together_go_in_groups_around_a_common_one(run):
    rows, _ = run("[signing('small'), signing('a', 500), signing('b', 500)]", memory="950MB")
    assert rows["status"].tolist() == ["ok"] * 3
    found = {
        each.identity["backend"]: {outcome.details["set"] for outcome in each.outcomes}
        for each in load_whole(Path("out")).measurements.values()
    }
    assert not found["a"] & found["b"]
    assert found["small"] == found["a"] | found["b"]
    assert (rows["ratio_high"] / rows["ratio"] < 2).all()


def test_one_that_runs_out_of_memory_in_company_is_measured_alone(run):
    crowded = "len([p for p in psutil.Process().parent().children() if '-u' in p.cmdline()]) > 1"
    card = f"faulty('card', outputs=lambda y: bytearray(10**18) if {crowded} else y)"
    rows, _ = run(f"[{card}, signing('a'), faulty('huge', outputs=lambda y: bytearray(10**18))]")
    assert rows["status"].tolist() == ["ok", "ok", "failed"]
    assert "MemoryError" in rows.loc["huge", "reason"]


def test_further_sets_leave_a_whole_run_to_which_resume_adds_nothing(run, monkeypatch):
    # Whatever the times were, the two count as not resolved until they have had three sets.
    monkeypatch.setattr("odearena.stats.ratios.Ratio.is_resolved", property(lambda x: x.sets > 2))
    rows, _ = run("[*map(signing, 'ab')]", time_budget=1e6)
    assert rows["processes"].tolist() == [3, 3]
    assert rows["peak_memory_mb"].notna().all()
    assert load_whole(Path("out")).about["planned"] == 2
    again, _ = run("[*map(signing, 'ab')]", time_budget=1e6, resume=True)
    assert again["rounds"].equals(rows["rounds"])


def further_set(folder, rows, sets, seconds=100, with_tables=True):
    run, problem = planted(folder, *rows, sets=sets), load_problem("pendulum")
    refs = dict(zip("abcd", builtin_backends().values(), strict=False))
    tasks = {
        each["key"]: Task(Cell(problem, refs[each["backend"]], tol=each["tol"]), each["measure"])
        for each in run.rows()
    }
    return next_set(gathered([run]), tasks, seconds, with_tables=with_tables)


def chosen(*arguments, **options):
    further = further_set(*arguments, **options)
    return {int(key): stage for key, stage in further.stages.items()} if further else {}


def test_the_answers_doubts_come_first_and_a_clear_verdict_gets_no_set(tmp_path):
    rows = [row("a", warm=1.0), row("b", warm=1.2), row("c", warm=9.0), row("d", warm=9.0)]
    assert chosen(tmp_path / "1", rows, sets=1) == {0: 0, 1: 0}
    assert chosen(tmp_path / "2", [rows[0], *rows[2:]], sets=1) == {1: 0, 2: 0}
    assert chosen(tmp_path / "3", [rows[0], rows[2]], sets=1) == {}
    assert chosen(tmp_path / "4", rows, sets=1, seconds=1.5) == {}  # each row takes a second
    assert chosen(tmp_path / "5", [rows[0], *rows[2:]], sets=1, with_tables=False) == {}


@pytest.mark.parametrize(("cold", "is_warm_only"), [(1.0, True), (100.0, False)])
def test_a_further_set_is_cold_only_if_compiling_decides(tmp_path, cold, is_warm_only):
    rows = [row("a", warm=1e-3, cold=cold), row("b", warm=1.2e-3, cold=cold)]
    assert further_set(tmp_path, rows, sets=1) == ({"0": 0, "1": 0}, is_warm_only)


def test_a_sweeps_best_rows_take_turns_although_their_tolerances_differ(tmp_path):
    rows = [row("a", 1.0, 900), row("b", warm=0.1, error=1e-4), row("b", warm=1.5, tol=1e-8)]
    assert chosen(tmp_path, rows, sets=1) == {0: 1, 2: 1}


def test_a_further_set_has_one_process_for_a_backends_problems(
    write_problem, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("odearena.stats.ratios.Ratio.is_resolved", property(lambda x: x.sets > 1))
    monkeypatch.setattr("odearena.runner.options._EARLY_FURTHER_S", 0)
    problems = [
        write_problem(one_state(k=f"{{ guess = {k} }}"), DECAY_DATA, f"decay{k}") for k in (1, 2)
    ]
    noting = "lambda y: print(os.getpid(), file=open('pids', 'a'), flush=True) or y"
    backends = f"[faulty(name, outputs={noting}) for name in 'ab']"
    Path("mine.py").write_text(f"{FAULTY.read_text()}BACKENDS = {backends}")
    options = {"measure": "solve", "tol": 1e-6, "time_budget": 1e6, "calls": 10**9}
    rows = odearena.run(problems, "mine.py", out="out", **options)
    assert rows[["status", "processes"]].to_numpy().tolist() == [["ok", 2]] * 4
    assert len(set(Path("pids").read_text().split())) == 4 + 2
    for measurement in load_whole(Path("out")).measurements.values():
        assert [bool(outcome.first_call_s) for outcome in measurement.outcomes] == [True, False]


def test_a_slow_round_takes_turns_and_is_not_charged_for_the_wait(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("odearena.timing.rounds.perf_counter", lambda: now[0])

    def wait(progress, news):
        now[0] += 100

    rounds = WarmRounds(Bench(None, give_way=wait), None, is_first_tolerance=True)
    for _ in range(10):
        now[0] += 0.06
        rounds.give_way_within_round()
    assert (rounds.clock(), rounds.waited_s) == pytest.approx((0.6, 500))


@pytest.mark.parametrize(
    ("given", "is_plain", "races", "spent", "budget"),
    [
        ({}, True, 0, 100, 120),
        ({}, True, 0, 200, 75),
        ({}, True, 0, 900, 20),
        ({}, False, 0, 900, 120),
        ({}, False, 2, 150, 60),
        ({"sweep": True}, True, 0, 900, 120),
        ({"time_budget": 500}, True, 0, 900, 500),
    ],
)
def test_the_default_run_and_a_race_give_up_sets_to_end_in_time(
    monkeypatch, given, is_plain, races, spent, budget
):
    monkeypatch.setitem(TIME_BUDGETS, "default", 120)
    options = RunOptions.of(**given)
    assert options.further_s(spent, 0, is_plain=is_plain, races=races, has_script=False) == budget
