"""Runs and studies on a real Dask scheduler with real worker processes, all on loopback."""

import asyncio
import http.client
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from support import (
    DECAY_DATA,
    FAULTY,
    LINE,
    ROOT,
    is_gone,
    one_state,
    rows_of,
    started,
    tables_of,
    tasks_done,
    wait_for,
)

from odearena.cli.main import main
from odearena.runner.options import RunOptions
from odearena.store.run import Run

HERE = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
SOLVE = ["run", "decay.toml", "--tol=1e-6", "-b", "mine.py", "--measure", "solve", "--out", "out"]
STUDIES = [
    "calibration line.toml --datasets=80",
    "ensemble line.toml --members=12",
    "robustness line.toml --vary=k=1,2,3 --datasets=2",
]


@contextmanager
def dask(*words, cwd, env=(), cores=None):
    command = [sys.executable, "-m", "dask", *map(str, words), *HERE]
    with (
        (cwd / "log").open("a") as log,
        subprocess.Popen(command, cwd=cwd, env=os.environ | dict(env), stderr=log) as process,
    ):
        if cores:
            os.sched_setaffinity(process.pid, cores)
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def own_scheduler(far):
    with dask("scheduler", "--port=0", "--scheduler-file=at.json", cwd=far) as process:
        wait_for(lambda: (far / "at.json").exists() and (far / "at.json").read_text().strip())
        yield process, json.loads((far / "at.json").read_text())["address"]


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with own_scheduler(far := tmp_path_factory.mktemp("far")) as (_, address):
        yield address, far


@pytest.fixture
def cluster(scheduler, tmp_path, monkeypatch, no_figures):
    """Starts a worker for each host that is named, and gives the flag that reaches them."""
    from distributed import Client

    address, far = scheduler
    monkeypatch.chdir(tmp_path)
    Path("decay.toml").write_text(one_state(k="{ guess = 1, truth = 0.5 }"))
    Path("data.csv").write_text(DECAY_DATA)
    Path("line.toml").write_text(LINE)
    shutil.copy(FAULTY, "mine.py")

    def start(*hosts, **options):
        for host in hosts:
            own = options.get(host, {})
            words = ["worker", address, "--nthreads=1", "--no-nanny", *own.get("flags", ())]
            env = {"ODEARENA_HOST": host, **own.get("env", {})}
            process = dask(*words, cwd=far, env=env, cores=own.get("cores"))
            start.workers.append(stack.enter_context(process))
        wait_for(lambda: len(client.nthreads()) == len(start.workers))
        return f"--scheduler={address}"

    start.workers = []
    with Client(address, set_as_default=False) as client:
        with ExitStack() as stack:
            yield start
        wait_for(lambda: not client.nthreads())


def backends(code):
    Path("mine.py").write_text(FAULTY.read_text() + code)


def test_tolerances_are_tuned_on_a_cluster_as_they_are_here(cluster):
    words = ["run", "decay.toml", "-b", "scipy-lsoda-fd", "--measure=gradient", "--out"]
    assert main([*words, "here"]) == 0
    assert main([*words, "there", cluster("a")]) == 0
    here, there = (Run.load(Path(name)).table().iloc[0] for name in ("here", "there"))
    assert (there["host"], there["status"], there["tol"]) == ("a", "ok", here["tol"])


@pytest.mark.slow
def test_studies_give_the_same_numbers_on_two_workers_and_when_one_is_killed(cluster, tmp_path):
    flag = cluster("a", "b")
    for number, study in enumerate(reversed(STUDIES)):
        words = ["study", *study.split(), "-b", "scipy-lsoda-fd", "--out"]
        assert main([*words, f"alone-{number}"]) == 0
        assert main([*words, f"spread-{number}", flag]) == 0
        assert tables_of(f"spread-{number}") == tables_of(f"alone-{number}")
    with started(*words, "killed", flag, cwd=tmp_path) as runner:
        journal = Path("killed", "tasks.jsonl")
        wait_for(lambda: tasks_done("killed") and '"host": "a"' in journal.read_text())
        helpers = psutil.Process(cluster.workers[0].pid).children(recursive=True)
        cluster.workers[0].kill()
        assert tasks_done("killed") < 80
    assert runner.returncode == 0
    assert tasks_done("killed") == 80
    assert tables_of("killed") == tables_of("alone-2")
    assert json.loads(Path("killed", "study.json").read_text())["hosts"].keys() == {"a", "b"}
    assert helpers
    wait_for(lambda: all(is_gone(each.pid) for each in helpers))


FROM_AFAR = """
sys.path.insert(0, str(Path(__file__).parent))
import beside_it, time

def stamped(name):
    def outputs(right):
        assert Path(__file__).parent != Path(HOME) and Path.cwd() != Path(HOME)
        time.sleep(0.1)
        with Path(HOME, f"{name}.times").open("a") as times:
            print(time.time(), file=times)
        return right * beside_it.ONE * float(Path(__file__).with_name("one.txt").read_text())
    return faulty(name, outputs=outputs)

BACKENDS = [stamped("first"), stamped("second"), *(b for b in ALL if b.name == "segfaults")]
"""


@pytest.mark.slow
def test_files_travel_and_a_timed_cell_has_its_host_or_says_so(cluster, tmp_path, monkeypatch):
    backends(f"HOME = {str(tmp_path)!r}{FROM_AFAR}")
    Path("beside_it.py").write_text("ONE = 1")
    Path("one.txt").write_text("1")
    flag = cluster("a", "a")
    assert main([*SOLVE, flag, "--repeats=2"]) == 0
    rows = rows_of("out").xs("solve", level="measure")
    assert rows["status"].to_dict() == {"first": "ok", "second": "ok", "segfaults": "failed"}
    assert set(rows["host"]) == {"a"}
    assert "see logs/decay-segfaults" in rows.loc["segfaults", "reason"]
    assert "Fatal Python error" in next(Path("out", "logs").glob("*segfaults*")).read_text()
    first, second = (Path(f"{name}.times").read_text().split() for name in ("first", "second"))
    ends = sorted(map(float, first + second))  # of calls that take 0.1 s, in both sets
    assert all(later - earlier >= 0.1 for earlier, later in pairwise(ends))

    assert main([*SOLVE, flag, "--repeats=2", "--overwrite", "--share-hosts"]) == 0
    assert rows_of("out")["alone"].dropna().tolist() == [False, False]
    assert "other programs were running" in Path("out", "report.md").read_text()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two kinds of hardware")
@pytest.mark.slow
def test_rivals_share_hardware_and_gpu_cells_need_a_declared_gpu(cluster, capsys):
    backends("BACKENDS = [replace(ALL[0], name=name) for name in 'pqr']\n")
    small = {"cores": {min(os.sched_getaffinity(0))}}
    flag = cluster("big", "small", small=small)
    shutil.copy("decay.toml", "other.toml")
    assert main([*SOLVE[:2], "other.toml", *SOLVE[2:], flag]) == 0
    table = Run.load(Path("out")).table()
    assert table.groupby("problem")["hardware"].nunique().tolist() == [1, 1]
    assert table["hardware"].nunique() == 2

    on_gpu = ["run", "decay.toml", "-b", "jax-odeint", "--measure=solve", "--device=gpu", flag]
    assert main([*on_gpu, "--out", "gpu"]) == 1
    assert "no worker of the cluster declares a GPU" in rows_of("gpu")["reason"].item()
    cluster("card", card={"flags": ["--resources", "GPU=1"]})
    main([*on_gpu, "--out", "gpu", "--resume", "--retry"])
    assert rows_of("gpu")["host"].tolist() == ["card"]


def test_a_worker_with_other_versions_is_left_out(cluster, tmp_path, capsys):
    (odd := tmp_path / "site" / "scipy-0.1.dist-info").mkdir(parents=True)
    (odd / "METADATA").write_text("Name: scipy\nVersion: 0.1\n")
    path = os.pathsep.join([str(odd.parent), os.environ.get("PYTHONPATH", "")])
    flag = cluster("a", "b", "odd", odd={"env": {"PYTHONPATH": path}})
    assert main(["study", "calibration", "line.toml", "--datasets=6", "--out=out", flag]) == 0
    assert "is left out: it has scipy 0.1, and the others" in capsys.readouterr().err
    assert "odd" not in json.loads(Path("out", "study.json").read_text())["hosts"]


@pytest.mark.parametrize("local", [False, True], ids=["scheduler", "workers"])
@pytest.mark.slow
def test_nothing_outlives_a_killed_command(cluster, tmp_path, monkeypatch, local):
    monkeypatch.setenv("ONLY", "hangs")
    monkeypatch.setenv("HANG_PIDS", str(pids := tmp_path / "pids"))
    flag = "--workers=2" if local else cluster("a")
    with started(*SOLVE, "--device=cpu", flag, cwd=tmp_path) as runner:
        wait_for(lambda: pids.exists() and pids.read_text())
        driver = psutil.Process(runner.pid)
        parents = [driver, *(psutil.Process(each.pid) for each in cluster.workers)]
        family = [child for each in parents for child in each.children(recursive=True)]
        sockets = [found for each in [driver, *family] for found in each.net_connections()]
        runner.kill()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert set(map(int, pids.read_text().split())) < {each.pid for each in family}
    wait_for(lambda: all(is_gone(each.pid) for each in family))
    assert all(each.poll() is None for each in cluster.workers)


@pytest.fixture
def private():
    """The client of a cluster as `--workers=1` starts it."""
    from odearena.executors.cluster import connect

    with connect.local(1, print, gpu=False, share_hosts=False) as executor:
        yield executor._client


def kind_of_server(address, **credentials):
    from distributed import rpc

    async def ask():
        async with rpc(address, connection_args=credentials, timeout=0.5) as server:
            return (await server.identity())["type"]

    return asyncio.run(ask())


def trusting(security=None):
    """A TLS client that accepts any server, so that a refusal can only be the server's."""
    if security:
        context = security.get_connection_args("client")["ssl_context"]
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@pytest.mark.parametrize("kind", ["Scheduler", "Worker"])
def test_local_workers_and_their_scheduler_admit_only_their_own_client(private, kind):
    from distributed import Security

    (address,) = private.nthreads() if kind == "Worker" else [private.scheduler.address]
    place = address.partition("://")[2]
    with pytest.raises(OSError):
        kind_of_server(f"tcp://{place}")
    with pytest.raises(OSError):
        kind_of_server(f"tls://{place}", ssl_context=trusting())
    with pytest.raises(OSError):
        kind_of_server(f"tls://{place}", ssl_context=trusting(Security.temporary()))
    assert kind_of_server(f"tls://{place}", ssl_context=trusting(private.security)) == kind
    assert private.submit(abs, -3).result() == 3


def test_the_http_ports_of_a_local_cluster_serve_nothing(private):
    def get(port, path):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    scheduler = private.scheduler_info()
    (worker,) = scheduler["workers"].values()
    for server in (scheduler, worker):
        port = server["services"]["dashboard"]
        for path in ("/", "/health", "/metrics", "/json/identity.json", "/info/main/logs.html"):
            assert get(port, path)[0] == 404
        # Dask's list of all routes cannot be turned off.
        assert json.loads(get(port, "/sitemap.json")[1]) == {"paths": ["/sitemap.json"]}


def test_a_local_clusters_key_is_in_no_command_line_environment_or_file(private):
    key = private.security.tls_worker_key.splitlines()[1]
    (pid,) = private.run(os.getpid).values()
    (variables,) = private.run(lambda: dict(os.environ)).values()
    assert key not in str([psutil.Process(pid).cmdline(), variables, dict(os.environ)])
    files = [each for each in Path(variables["ODEARENA_SCRATCH"]).rglob("*") if each.is_file()]
    assert files
    assert not any(key.encode() in each.read_bytes() for each in files)


def test_local_workers_without_cryptography_are_one_message(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    words = ["run", "pendulum", "-b", "scipy-fd", "--measure=solve", "--workers=1"]
    assert main([*words, f"--out={tmp_path / 'out'}"]) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert "--workers: cannot make the cluster's credentials: cryptography is not installed" in said
    assert not (tmp_path / "out").exists()


def test_a_cell_has_the_commands_variables_and_not_a_nannys(cluster, monkeypatch):
    monkeypatch.setenv("ONLY", "exact")
    monkeypatch.delenv("OMP_SCHEDULE", raising=False)
    flag = cluster("a", a={"env": {"OMP_SCHEDULE": "static", "CUDA_VISIBLE_DEVICES": "3"}})
    monkeypatch.setenv("MKL_DYNAMIC", "FALSE")
    assert main([*SOLVE, flag, "--threads", "all"]) == 0
    (row,) = Run.load(Path("out")).measurements.values()
    seen = row.outcomes[0].details["environment"]
    assert not {"OMP_SCHEDULE", "OMP_NUM_THREADS"} & seen.keys()
    assert (seen["MKL_DYNAMIC"], seen["CUDA_VISIBLE_DEVICES"]) == ("FALSE", "3")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_a_scheduler_that_dies_or_hangs_is_one_message(tmp_path, monkeypatch, capfd, how):
    def strike(_):
        process.send_signal(how)
        monkeypatch.setattr("odearena.executors.cluster.pool._ANSWER_S", 1)
        monkeypatch.setattr("odearena.executors.cluster.connect._CONNECT_S", 1)

    with own_scheduler(tmp_path) as (process, address):
        monkeypatch.setattr(
            "odearena.options.shared.tell", strike
        )  # as it begins to wait for a worker
        words = ["run", "pendulum", "-b", "scipy-fd", f"--out={tmp_path / 'out'}"]
        assert main([*words, "--scheduler", address]) == 1
    (said,) = capfd.readouterr().err.splitlines()
    assert re.search("the scheduler has gone|has not answered for 1 s", said)


def test_a_cluster_without_workers_is_waited_for_and_then_an_error(cluster, capsys):
    assert main([*SOLVE, cluster(), "--wait=0.5"]) == 1
    assert "is without a worker; start one, or raise --wait" in capsys.readouterr().err


@pytest.mark.parametrize("is_open", [False, True], ids=["closed", "silent"])
def test_a_port_without_a_scheduler_is_bad_input(cluster, capsys, monkeypatch, is_open):
    monkeypatch.setattr("odearena.executors.cluster.connect._CONNECT_S", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        if is_open:
            unused.listen()
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert main([*SOLVE, "--scheduler", address]) == 2
    assert f"--scheduler {address}: cannot be reached" in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_manuals_slurm_example_asks_for_whole_nodes_with_a_gpu(monkeypatch, tmp_path):
    import dask_jobqueue

    import odearena

    monkeypatch.chdir(tmp_path)
    seen = {}

    class WithoutSlurm(dask_jobqueue.SLURMCluster):
        def __init__(self, **options):
            loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            super().__init__(**options, scheduler_options=loopback)

        def scale(self, jobs):
            seen["script"] = self.job_script()

    monkeypatch.setattr(dask_jobqueue, "SLURMCluster", WithoutSlurm)
    monkeypatch.setattr(odearena, "run", lambda **given: seen.update(vars(RunOptions.of(**given))))
    manual = (ROOT / "docs" / "clusters.md").read_text(encoding="utf-8")
    exec(manual.partition("```python")[2].partition("```")[0], {})
    assert "#SBATCH --exclusive" in seen["script"]
    assert f"{seen['scheduler']} " in seen["script"]
    assert "--resources GPU=1" in seen["script"]


NOTING_ITS_LIMIT = """
import psutil
from odearena.execution.limits import default_memory

def note(loss, gradient):
    with open(os.environ["JAX_SHARES"], "a") as shares:
        print(default_memory() / psutil.virtual_memory().available, file=shares)
    return loss, gradient

BACKENDS = [faulty("notes", gradient=note)]
"""


def test_workers_on_one_machine_divide_its_memory_and_can_be_resumed(cluster, tmp_path, capsys):
    os.environ["JAX_SHARES"] = str(tmp_path / "shares")  # a name that travels with the work
    backends(NOTING_ITS_LIMIT)
    words = ["study", "robustness", "decay.toml", "-b", "mine.py", "--vary=noise=0"]
    words += [cluster("one", "one"), "--out=out", "--resume"]
    assert main(words) == 0
    assert max(map(float, Path("shares").read_text().split())) < 0.5
    assert main(words) == 0
    assert "1 of 1 tasks are done already" in capsys.readouterr().err
