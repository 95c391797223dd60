"""The gpu profile, its time limit, what the report concludes, and cards that go unused."""

import os
import re
import shutil
from pathlib import Path

import pytest
from planted_runs import planted, row
from support import DECAY_DATA, FAULTY, one_state

from odearena import hardware
from odearena.cli.main import main
from odearena.execution import devices
from odearena.execution.executor import LocalExecutor
from odearena.report.compose import composed
from odearena.report.evidence import gathered
from odearena.report.formats.html import as_html
from odearena.runner.options import TIME_LIMITS, RunOptions
from odearena.runner.plan import Plan
from odearena.store.run import Run

BATCHES = (1, 64, 1024, 16_384)
HOST = {"host": "here", "hardware": "Z80 (1 core)"}
CARD = {"device": "gpu", "device_name": "Card"}


def sweep(cpu, gpu, backend="j"):
    """A time for each batch, or a status in its place."""
    return [
        row(
            backend,
            batch=batch,
            **HOST,
            **place,
            **{"status" if warm == str(warm) else "warm": warm},
        )
        for place, times in (({}, cpu), (CARD, gpu))
        for batch, warm in zip(BATCHES, times, strict=False)
    ]


def report_of(folder, rows, **about):
    return composed(gathered([planted(folder / "run", *rows, **about)]))


@pytest.mark.parametrize(
    ("cpu", "gpu", "finding"),
    [
        (
            (1, 8, 100, 1600),
            (10, 10, 20, 40),
            "pays from a batch of 1,024: 5.0× as fast there, and 40× as fast at 16,384; tied at 64",
        ),
        ((1, 1, 1, 20), (9, 9, 9, 10), "does not pay up to a batch of 16,384, where it is tied"),
        ((1, 1), (9, 4), "does not pay up to a batch of 64, where it is 4.0× as slow"),
        ((1, 9, 1), (9, 1, 9), "pays only at a batch of 64, and is 9.0× as slow at 1,024"),
        (
            (1, 9, 1, 9),
            (9, 1, 9, 1),
            "pays from a batch of 16,384: 9.0× as fast there; 9.0× as slow at 1,024",
        ),
        (
            (9, "timeout"),
            (1, 1),
            "pays already at a batch of 1, the smallest compared: 9.0× as fast there",
        ),
        ((1, 9), (9, "inaccurate"), "does not pay at a batch of 1, where it is 9.0× as slow"),
        ((1, 9), ("failed", "failed"), "no size has a right answer on both devices"),
    ],
)
def test_from_what_batch_the_gpu_pays(tmp_path, cpu, gpu, finding):
    answer = report_of(tmp_path, sweep(cpu, gpu)).answers[0]
    assert answer.title == "line, when the GPU pays, on Card with Z80 (1 core)"
    (verdict,) = answer.verdicts
    assert [str(pick) for pick in verdict.picks] == [f"j ({finding})"]


def test_dtypes_stand_apart_and_the_baseline_is_a_second_rival(tmp_path):
    rows = sweep((1, 90), (9, 9)) + sweep((0.01, 1), (), "baseline")
    rows += [each | {"dtype": "float32"} for each in sweep((1, 1), (9, 9))]
    verdicts = report_of(tmp_path, rows).answers[0].verdicts
    assert [(each.label, each.picks[0].detail[:12]) for each in verdicts] == [
        ("By batch size, float64", "pays from a "),
        ("Against the baseline", "does not pay"),
        ("By batch size, float32", "does not pay"),
    ]


def test_from_how_many_parameters_the_gpu_pays(tmp_path):
    rows = [
        row("j", warm, problem=f"line:n={n}", parameters=n, problem_digest=str(n), **HOST, **place)
        for n, times in ((10, (1, 9)), (5000, (90, 9)))
        for warm, place in zip(times, ({}, CARD), strict=True)
    ]
    document = report_of(tmp_path, rows)
    assert (
        "j (pays from 5,000 parameters: 10× as fast there;" in document.answers[0].verdicts[0].text
    )
    # The overview has no line for that answer, and its links must still lead to their own.
    assert re.findall(r'href="#answer-(\d)"', as_html(document)) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("axis", ["experiments", "states"])
def test_the_ranking_and_the_gpu_by_the_problems_other_sizes(tmp_path, axis):
    sizes = {"experiments": 1, "states": 2, "parameters": 9}
    rows = [
        row(
            backend,
            warm,
            problem=f"line:n={n}",
            problem_digest=str(n),
            **sizes | {axis: n},
            **HOST,
            **place,
        )
        for n, times in ((16, (1, 4, 9)), (2560, (90, 20, 9)))
        for warm, backend, place in zip(times, "jtj", ({}, {}, CARD), strict=True)
    ]
    document = report_of(tmp_path, rows)
    found = [v.text for answer in document.answers for v in answer.verdicts if axis in v.label]
    assert found[0].startswith(f"j (pays from 2,560 {axis}: 10× as fast there;")
    tables = [
        t for each in document.sections for t in each.tables if f"number of {axis}" in t.title
    ]
    assert [note.partition("×")[0] for note in tables[0].notes] == [
        "at 16, j is the fastest; then t 4.0",
        "at 2,560, t is the fastest; then j 4.5",
    ]


@pytest.mark.parametrize(("batch", "answers"), [(1, 2), (64, 3)])
def test_one_size_gets_an_answer_only_if_it_was_chosen(tmp_path, batch, answers):
    rows = [each for each in sweep((9, 9), (1, 1)) if each["batch"] == batch]
    assert len(report_of(tmp_path, rows).answers) == answers


def test_a_gpu_is_not_set_against_the_cpu_of_another_machine(tmp_path):
    rows = [each | {"hardware": each.get("device", "other")} for each in sweep((9, 9), (1, 1))]
    assert not any("pays" in answer.title for answer in report_of(tmp_path, rows).answers)


@pytest.mark.parametrize(("gpu", "said"), [((), True), (("unavailable",), True), ((1, 1), False)])
def test_a_rehearsal_says_that_no_gpu_was_measured(tmp_path, gpu, said):
    options = {"profile": "gpu", "optimizer": {"name": "lbfgs"}}
    notes = report_of(tmp_path, sweep((1, 9), gpu), options=options).notes
    assert any(note.startswith("No GPU was measured") for note in notes) == said


def test_the_profile_takes_the_largest_sizes_first_and_each_on_both_devices(monkeypatch):
    monkeypatch.setattr(LocalExecutor, "with_gpu", staticmethod(list))
    cells = [cell for cell, _ in Plan([], [], RunOptions(profile="gpu")).tasks(LocalExecutor())]
    cells = [cell for cell in cells if cell.backend.framework != "numpy" and not cell.is_variant]
    assert {cell.threads for cell in cells if cell.device == "gpu" or cell.batch > 64} == {"all"}
    cpu, gpu = (
        [(c.batch, len(c.problem.parameters), c.dtype, c.backend.name) for c in cells[k::2]]
        for k in (0, 1)
    )
    assert cpu == gpu
    assert [cell.device for cell in cells] == ["cpu", "gpu"] * len(cpu)
    assert len(cpu) == 8 * 2 * 2 + 3 * 2 + 1
    assert {c.problem.name.partition(":")[0] for c in cells} > {"spirals", "hybrid", "fisher"}
    assert {each[:2] for each in cpu[:8]} == {(16_384, 2), (1, 100_002)}


@pytest.fixture
def decay(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    Path("decay.toml").write_text(one_state())
    Path("data.csv").write_text(DECAY_DATA)
    shutil.copy(FAULTY, "mine.py")
    return ["run", "decay.toml", "-b", "mine.py", "--measure", "solve", "--out", "out"]


RINGING = """
import signal

def ring(outputs):
    if Path("ring").exists():  # the limit passes while this row is being measured
        os.kill(os.getppid(), signal.SIGALRM)
        ctypes.PyDLL(None).sleep(300)
    return outputs

BACKENDS = [Backend(name="first", build=exact), faulty("second", outputs=ring)]
"""


def test_the_time_limit_keeps_what_is_done_and_resume_does_the_rest(decay, capsys):
    Path("mine.py").write_text(FAULTY.read_text() + RINGING)
    Path("ring").touch()
    words = [*decay, "--measure", "gradient,solve", "--time-limit", "400"]
    assert main(words) == 0
    assert Run.load(Path("out")).table()["measure"].tolist() == ["gradient"] * 2
    assert (
        "400 s is up; what had finished is kept; to go on, add --resume" in capsys.readouterr().err
    )
    report = Path("out/report.md").read_text()
    assert "2 of its 4 measurements. Its time limit of 400 s was up" in report
    assert "| second " in report.partition("not reached within the time limit")[2]

    Path("ring").unlink()
    assert main([*words, "--resume"]) == 0
    assert Run.load(Path("out")).table()["status"].tolist() == ["ok"] * 4
    assert "time limit" not in Path("out/report.md").read_text()


def test_the_profiles_own_limit_stops_a_backend_that_hangs(decay, monkeypatch):
    monkeypatch.setitem(TIME_LIMITS, "gpu", 0.1)
    hangs = 'BACKENDS = [faulty("hangs", outputs=lambda _: ctypes.PyDLL(None).sleep(300))]'
    Path("mine.py").write_text(FAULTY.read_text() + hangs)
    assert main([*decay, "--profile", "gpu", "--dtype", "float64", "--threads", "1"]) == 1
    run = Run.load(Path("out"))
    assert (len(run.measurements), len(run.about["cut_short"]["unreached"])) == (0, 4)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a stand-in on the path, on a machine with no other sign of a card."""

    def put(script):
        (file := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(hardware, "_PCI_DEVICES", tmp_path / "pci")
    return put


def test_a_card_that_a_framework_cannot_use_is_told_and_stored(decay, nvidia_smi, capsys):
    nvidia_smi("echo Card 9000")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # For want of a library, its row takes no time.
    in_jax = 'BACKENDS = [Backend(name="j", build=exact, framework="jax", requires=("gone",))]'
    Path("mine.py").write_text(FAULTY.read_text() + in_jax)
    devices.find_gpu.cache_clear()
    main(decay)
    devices.find_gpu.cache_clear()
    note = "has a GPU (Card 9000), but no jax backend is measured on it: JAX sees no GPU"
    told = capsys.readouterr().err
    assert note in told[: told.index("[1/1]")]
    assert "CUDA_VISIBLE_DEVICES is ''" in told
    assert main(["report", "out"]) == 0
    assert note in capsys.readouterr().out


def test_other_signs_of_a_card(nvidia_smi, tmp_path, monkeypatch):
    answers = {"jax": devices.Gpu(False, "no plug-in"), "torch": devices.Gpu(False, "no driver")}
    monkeypatch.setattr(devices, "find_gpu", answers.get)
    nvidia_smi("echo it has failed; exit 9")
    (device := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x020000\n")  # a network card
    assert devices.unused_gpus(["jax", "torch"]) == []
    (device / "class").write_text("0x030200\n")
    assert len(devices.unused_gpus(["jax", "torch"])) == 2
    answers["torch"] = devices.Gpu(True, "Card")
    (note,) = devices.unused_gpus(["jax", "torch"])
    assert "(Card), but no jax backend is measured on it: no plug-in" in note


def test_a_worker_that_does_not_declare_its_card_is_told(nvidia_smi):
    distributed = pytest.importorskip("distributed")
    from odearena.execution.cluster.executor import DaskExecutor
    from odearena.execution.cluster.pool import WorkerPool

    nvidia_smi("echo Card 9000")
    for resources, expected in (({}, 1), ({"GPU": 1}, 0)):
        with (
            distributed.LocalCluster(
                n_workers=1,
                processes=False,
                host="127.0.0.1",
                protocol="tcp://",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                resources=resources,
            ) as local,
            distributed.Client(local, set_as_default=False) as client,
        ):
            cluster = DaskExecutor(client, WorkerPool(client, 0, print), share_hosts=False)
            cluster.installation([])
            notes = cluster.unused_gpus(["jax"])
        assert ["(Card 9000)" in note for note in notes] == [True] * expected
