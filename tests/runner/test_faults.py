"""The runner against backends that hang, crash and lie. Each costs only its own measurement."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    DECAY_DATA,
    FAULTY,
    command,
    is_gone,
    one_state,
    rows_of,
    time_flies_in_a_hang,
    wait_for,
)

RUN = [
    "run",
    "decay.toml",
    "--verbose",
    "--tol=1e-6",
    "-b",
    str(FAULTY),
    "--device",
    "cpu",
    "--out",
    "out",
]


def prepare(folder):
    (folder / "decay.toml").write_text(one_state(k="{ guess = 1, truth = 0.5 }"))
    (folder / "data.csv").write_text(DECAY_DATA)
    return {"HANG_PIDS": str(folder / "pids")}


def hung_processes_are_gone(folder):
    return all(is_gone(int(pid)) for pid in (folder / "pids").read_text().split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with time_flies_in_a_hang(folder):
        result = command(*RUN, "--timeout=500", "--memory=800MB", cwd=folder, env=prepare(folder))
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.mark.parametrize(
    ("backend", "statuses", "reason"),
    [
        ("exact", "ok ok ok", ""),
        ("hangs", "ok timeout ok", "stopped after 500 s"),
        ("segfaults", "ok failed ok", "killed by signal 11"),
        ("hoards", "ok failed ok", "over its memory budget of 0.8 GB"),
        ("floods", "ok failed ok", "after the flood"),
        ("exits", "ok failed ok", "exited with status 0"),
        ("raises", "ok failed ok", "RuntimeError: [red]a|b <script>"),
        ("misshapen", "ok failed ok", "shape (3,), not (3, 1)"),
        ("recompiles", "ok failed ok", "compiled inside a timed round"),
        ("wrong-gradient", "inaccurate ok inaccurate", "the gradient is off by 2.0e+00"),
        ("wrong-loss", "inaccurate ok ok", "the loss is off by 1.0e+00"),
        ("not-a-number", "failed ok failed", "not finite"),
        ("absent", "unavailable unavailable unavailable", "no_such_library is not installed"),
        ("undeclared", "unavailable unavailable unavailable", "no_such_library"),
    ],
)
def test_each_fault_is_a_row(run, backend, statuses, reason):
    rows = rows_of(run[0] / "out").loc[backend].loc[["gradient", "solve", "fit"]]
    assert " ".join(rows["status"]) == statuses
    assert reason in " ".join(rows["reason"])
    assert ((rows["reason"] == "") == (rows["status"] == "ok")).all()
    assert (rows["median_s"].notna() == rows["status"].isin(["ok", "inaccurate"])).all()


def test_a_timeout_leaves_no_process_behind(run):
    assert hung_processes_are_gone(run[0])


def test_a_flood_leaves_a_small_log_with_its_start_and_its_end(run):
    log = next((run[0] / "out" / "logs").glob("*floods*")).read_text()
    assert len(log) < 300_000
    assert log.lstrip().startswith("decay-floods-cpu-float64-1e-06: gradient")
    assert "bytes are left out here" in log
    assert "RuntimeError: after the flood" in log


def test_a_wrong_answer_has_no_rank_and_no_place_among_the_benchmarks(run):
    folder, result = run
    lines = [line.split() for line in result.stdout.splitlines() if "  inaccurate " in line]
    assert {line[0] for line in lines} == {"wrong-gradient", "wrong-loss"}
    for entry in json.loads((folder / "out" / "benchmark.json").read_text())["benchmarks"]:
        assert entry["group"].endswith("(inaccurate)") == (entry["extra_info"]["status"] != "ok")


def test_a_reason_stays_text_and_the_log_has_the_rest(run):
    folder, result = run
    assert "[red]a|b <script>" in result.stdout
    assert r"\[red\]a\|b \<script\>" in (folder / "out" / "report.md").read_text()
    assert "second line" in next((folder / "out" / "logs").glob("*raises*")).read_text()


def test_an_error_below_the_references_own_is_not_shown_as_a_number(run):
    lines = [line for line in run[1].stdout.splitlines() if line.split()[1:2] == ["exact"]]
    assert " < floor" in lines[0]


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name
)
def test_stopping_the_runner_keeps_what_was_measured_and_ends_the_cell(tmp_path, how):
    env = os.environ | prepare(tmp_path) | {"ONLY": "hangs"}
    # A shell has its background jobs ignore SIGINT, and the runner would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [sys.executable, "-m", "odearena", *RUN], cwd=tmp_path, env=env
    ) as runner:
        pids = Path(env["HANG_PIDS"])
        wait_for(lambda: pids.exists() and pids.read_text() and len(rows_of(tmp_path / "out")))
        if how == signal.SIGKILL:
            second = command(*RUN, "--resume", cwd=tmp_path, env=env)
            assert (second.returncode, "another odearena is writing" in second.stderr) == (2, True)
        runner.send_signal(how)
    wait_for(lambda: hung_processes_are_gone(tmp_path))
    assert rows_of(tmp_path / "out")["status"].tolist() == ["ok"]
    if how != signal.SIGKILL:
        assert runner.returncode == 130
        assert "hangs" in (tmp_path / "out" / "report.md").read_text()
