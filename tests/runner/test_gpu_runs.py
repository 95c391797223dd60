"""The gpu profile, its time limit, what the report concludes, and cards that are unused or busy."""

import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from planted_runs import planted, row
from repositories import ONCE, commit
from support import DECAY_DATA, FAULTY, ROOT, command, one_state, rows_of

from odearena.base import hardware
from odearena.base.errors import UnavailableError
from odearena.cli.main import main
from odearena.executors import devices
from odearena.executors.executor import LocalExecutor
from odearena.programs.in_torch.devices import torch_device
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
    assert "pays from 5,000 parameters" in as_html(document)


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


def on_cores(threads, rows):
    """Planted rows, with the cores that a run asks for. None stands for all."""
    return [each | {"asked": threads} for each in rows]


def report_with_cores(folder, rows):
    asked = [each.pop("asked") for each in rows]
    run = planted(folder / "run", *rows)
    for number, threads in enumerate(asked):
        run.measurements[str(number)].identity["threads"] = threads
    return composed(gathered([run]))


def test_the_gpu_is_set_against_the_better_of_one_core_and_all(tmp_path):
    rows = on_cores(1, sweep((1, 10, 400, "timeout"), ()))
    rows += on_cores(None, sweep((3, 90, 100, 1600), (10, 10, 20, 40)))
    rows += on_cores(1, sweep((1, 1, 1, 200), (), "baseline"))
    rows += on_cores(None, sweep((2, 2, 2, 10), (), "baseline"))
    pays, *rankings = report_with_cores(tmp_path, rows).answers
    assert [verdict.picks[0].detail for verdict in pays.verdicts] == [
        "pays from a batch of 1,024: 5.0× as fast as all cores there, and 40× as fast as all cores "
        "at 16,384; tied with 1 core at 64",
        "does not pay up to a batch of 16,384, where it is 4.0× as slow as all cores",
    ]
    assert [each.setup for each in rankings] == [
        "on 1 core of Z80 (1 core)",
        "on all cores of Z80 (1 core)",
        "on Card with Z80 (1 core)",
    ]


@pytest.fixture
def planned(monkeypatch):
    """The cells of a run on a machine with four cores, where these frameworks have a GPU."""

    def cells(on_gpu, problems=(), backends=(), **options):
        monkeypatch.setattr("odearena.runner.plan.usable_cores", lambda: 4)
        monkeypatch.setattr(LocalExecutor, "with_gpu", staticmethod(lambda _: on_gpu))
        plan = Plan(problems, backends, RunOptions.of(**options))
        return [cell for cell, _ in plan.tasks(LocalExecutor())]

    return cells


def test_the_profile_takes_the_largest_sizes_first_and_each_on_one_core_all_and_the_gpu(planned):
    cells = planned(["jax", "torch"], profile="gpu")
    places = {}
    for cell in cells:
        work = (cell.batch, len(cell.problem.parameters), cell.problem.name, cell.dtype)
        places.setdefault((*work, cell.backend), []).append((cell.device, cell.threads))
    for (*_, backend), found in places.items():
        on_gpu = [] if backend.framework == "numpy" else [("gpu", "all")]
        assert found == [("cpu", 1), *on_gpu, ("cpu", "all")]
    rivals = [work for work in places if work[-1].framework != "numpy"]
    assert len(rivals) == 8 * 2 * 3 + 3 * 3 + 1
    assert sum(work[-1].name == "torchode-tsit5" for work in rivals) == 8 * 2 + 3
    assert {work[2].partition(":")[0] for work in rivals} > {"spirals", "hybrid", "fisher"}
    # All rows of the largest sizes come before any other, in case the time runs out.
    first = {(cell.batch, len(cell.problem.parameters)) for cell in cells[: 2 * 2 * 3 * 3 + 2]}
    assert first == {(16_384, 2), (1, 100_002)}
    rehearsal = planned([], profile="gpu")
    assert [c.label for c in rehearsal] == [c.label for c in cells if c.device == "cpu"]


@pytest.mark.parametrize(
    ("on_gpu", "problems", "options", "on_all_cores"),
    [
        (["jax"], ["pendulum"], {"batch": [1, 8]}, ["jax-odeint", "numba-dopri5"] * 2),
        (["jax"], ["neural-ode:width=2", "pendulum"], {}, ["jax-odeint", "numba-dopri5"]),
        (["jax"], ["pendulum"], {}, []),  # With no range of sizes, the report compares nothing.
        ([], ["pendulum"], {"batch": [1, 8]}, []),
    ],
)
def test_in_any_run_the_rivals_of_a_gpu_try_all_cores_too(
    planned, on_gpu, problems, options, on_all_cores
):
    backends = ["jax-odeint", "numba-dopri5", "scipy-fd", "torchdiffeq-backprop"]
    cells = planned(on_gpu, problems, backends, measure="gradient", **options)
    on_cpu = [cell for cell in cells if cell.device == "cpu"]
    assert [cell.backend.name for cell in on_cpu if cell.threads == "all"] == on_all_cores


@pytest.fixture
def decay(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    Path("decay.toml").write_text(one_state())
    Path("data.csv").write_text(DECAY_DATA)
    shutil.copy(FAULTY, "mine.py")
    return [
        "run",
        "decay.toml",
        "--verbose",
        "--tol=1e-6",
        "-b",
        "mine.py",
        "--measure",
        "solve",
        "--out",
        "out",
    ]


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
    assert "| second " in report.partition("the time limit left unmeasured")[2]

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
    from odearena.executors.cluster.executor import DaskExecutor
    from odearena.executors.cluster.pool import WorkerPool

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


@pytest.fixture
def jax_plugin(tmp_path, monkeypatch):
    """Has JAX find a stand-in for its CUDA plug-in in each new process, or none at all."""
    if sys.platform != "linux" or find_spec("jax_plugins"):
        pytest.skip("it takes Linux, and a JAX that has no plug-in of its own")

    def install(way):
        paths = [str(ROOT / "tests" / "stand_in_card"), os.getenv("PYTHONPATH")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        monkeypatch.setenv("STAND_IN", way)
        monkeypatch.setenv("CARD_LOCK", str(tmp_path / "card"))

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    devices.find_gpu.cache_clear()
    yield install
    devices.find_gpu.cache_clear()


OLD_DRIVER = "CUDA driver version is insufficient for CUDA runtime version"
ASKING_TWICE = """
import jax
from odearena import jax_device

{before}
for _ in range(2):
    try:
        jax_device("gpu")
    except Exception as error:
        print(type(error).__name__, error)
"""


def why_jax_has_no_gpu(before=""):
    """A process may measure several rows, and each must get the same cause."""
    line = [sys.executable, "-c", ASKING_TWICE.format(before=before)]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    first, second = done.stdout.splitlines()
    assert first == second
    assert first.startswith("UnavailableError JAX sees no GPU")
    return first


@pytest.mark.parametrize(
    ("way", "before"),
    [
        ("raises", ""),
        ("logs", "jax.devices()"),  # as a user's file may start JAX, before anyone is listening
        ("fails quietly", ""),
        ("fails loudly", ""),
    ],
)
def test_jaxs_own_cause_is_kept_wherever_jax_leaves_it(jax_plugin, way, before):
    jax_plugin(way)
    cause = why_jax_has_no_gpu(before)
    assert cause.count(OLD_DRIVER) == 1
    assert "extra" not in cause


@pytest.mark.slow
def test_the_cuda_extra_is_advised_only_where_it_is_missing(jax_plugin, monkeypatch):
    assert re.search("Platforms present are: cpu; .* cuda extra$", why_jax_has_no_gpu())
    jax_plugin("no card")
    assert why_jax_has_no_gpu().endswith("Platforms present are: cpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert why_jax_has_no_gpu().endswith("JAX_PLATFORMS is 'cuda'")


@pytest.mark.slow
def test_jaxs_cause_reaches_the_row_the_list_and_the_note(decay, jax_plugin, nvidia_smi):
    jax_plugin("raises")
    nvidia_smi("echo Card 9000")
    in_jax = 'BACKENDS = [Backend(name="j", build=exact, framework="jax")]'
    Path("mine.py").write_text(FAULTY.read_text() + in_jax)
    main([*decay, "--device", "gpu"])
    (found,) = rows_of("out").itertuples()
    assert found.status == "unavailable"
    assert OLD_DRIVER in found.reason
    assert OLD_DRIVER in command("list", env={"COLUMNS": "1000"}).stdout
    assert OLD_DRIVER in devices.unused_gpus(["jax"])[0]


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")
def test_a_torch_without_cuda_says_so():
    with pytest.raises(UnavailableError, match=r"torch \S+ was built without CUDA"):
        torch_device("gpu")


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")
def test_torchs_own_cause_is_kept_also_after_its_one_warning(monkeypatch):
    """Only torch's compiled functions are replaced, by ones that act as with an old driver."""
    too_old = "The NVIDIA driver on your system is too old (found version 12040)"
    unsaid = [f"CUDA initialization: {too_old}"]

    def count():
        if unsaid:
            warnings.warn(unsaid.pop(), stacklevel=1)
        return 0

    def start():
        raise RuntimeError(too_old)

    monkeypatch.setattr(torch._C, "_has_cuda", True)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_init", start, raising=False)
    monkeypatch.setattr(torch.cuda, "_cudart", object())
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)  # The card itself is there.
    for cause in (f"CUDA initialization: {too_old}", too_old):
        with pytest.raises(UnavailableError) as raised:
            torch_device("gpu")
        assert str(raised.value) == f"PyTorch sees no GPU: {cause}"


ON_THE_CARD = """
def on_the_card(*args):
    return replace(exact(*args), ran_on=lambda: "gpu:0")

BACKENDS = [Backend(name=name, build=on_the_card, framework="jax") for name in "ab"]
"""


@pytest.mark.parametrize("way", ["exclusive", pytest.param("aborts", marks=pytest.mark.slow)])
def test_jax_backends_take_an_exclusive_card_one_after_another(decay, jax_plugin, way):
    jax_plugin(way)
    Path("mine.py").write_text(FAULTY.read_text() + ON_THE_CARD)
    main([*decay, "--device", "gpu"])
    assert rows_of("out")["status"].tolist() == ["ok", "ok"]
    stored = Run.load(Path("out")).measurements.values()
    assert len({each.worst.details["set"] for each in stored}) == 2


@pytest.mark.slow
def test_the_gate_gives_no_verdict_on_an_exclusive_card(repository, jax_plugin):
    jax_plugin("exclusive")
    commit(repository, {"mine.py": FAULTY.read_text() + ON_THE_CARD})
    done = command("regress", "decay.toml", "-b", "mine.py", "--device", "gpu", *ONCE)
    assert done.returncode == 2
    assert "found the GPU busy" in done.stderr


LOCKING = """
import fcntl

card = os.open("card", os.O_CREAT | os.O_RDWR)

def locking(name, message):
    def build(*args):
        try:
            fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(message) from None
        return exact(*args)

    return Backend(name=name, build=build)
"""
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


@pytest.mark.parametrize(
    "message", [BUSY, pytest.param("CUDA_ERROR_DEVICE_UNAVAILABLE", marks=pytest.mark.slow)]
)
def test_a_row_that_finds_the_card_busy_in_company_is_measured_alone(decay, message):
    backends = f"BACKENDS = [locking(name, {message!r}) for name in 'abc']"
    Path("mine.py").write_text(FAULTY.read_text() + LOCKING + backends)
    main([*decay, "--measure", "solve,gradient"])
    assert rows_of("out")["status"].tolist() == ["ok"] * 6


def test_a_card_that_another_program_holds_gives_rows_that_say_so(decay):
    fcntl = pytest.importorskip("fcntl")
    backends = f"BACKENDS = [locking(name, {BUSY!r}) for name in 'ab']"
    Path("mine.py").write_text(FAULTY.read_text() + LOCKING + backends)
    with Path("card").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)
        main(decay)
    assert rows_of("out")["reason"].tolist() == [f"RuntimeError: {BUSY}"] * 2


def test_both_frameworks_find_an_exclusive_card(nvidia_smi, monkeypatch):
    card = threading.Lock()
    refused = threading.Event()

    def find_gpu(_):
        if not card.acquire(blocking=False):
            refused.set()
            return devices.Gpu(False, BUSY)
        refused.wait(0.5)  # It holds the card for long enough to meet one that asks meanwhile.
        card.release()
        return devices.Gpu(True, "Card")

    nvidia_smi("echo Card")
    monkeypatch.setattr(devices, "find_gpu", find_gpu)
    assert devices.with_gpu(["jax", "torch"]) == ["jax", "torch"]
