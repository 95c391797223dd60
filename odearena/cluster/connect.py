"""Reaches an existing scheduler, or starts one on loopback with workers that end when we do."""

import asyncio
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dask
from distributed import Client, LocalCluster, Worker, rpc

from odearena.cluster.dispatch import Cluster
from odearena.cluster.roster import Roster
from odearena.errors import InputError, StoppedError
from odearena.workers.child import START_UP_S, Child, Parent
from odearena.workers.log import last_line

_CONNECT_S = 5
_LOOPBACK = "127.0.0.1"
# What Dask would do for its dashboard takes time from the cells.
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.low-level-log-length": 10,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
}


@contextmanager
def existing(
    address: str, patience: float, tell: Callable[[str], None], *, share_hosts: bool
) -> Iterator[Cluster]:
    with _without_dasks_log():
        try:
            with ThreadPoolExecutor() as thread:  # a notebook's own has an event loop already
                thread.submit(asyncio.run, asyncio.wait_for(_greet(address), _CONNECT_S)).result()
            client = Client(address, timeout=_CONNECT_S, set_as_default=False)
        except Exception as error:  # a bad address, a closed port, or a server that is not Dask
            cause = str(error.__cause__ or error).rpartition(": ")[2] or "no scheduler answers"
            raise InputError(f"--scheduler {address}: cannot be reached ({cause})") from None
        try:
            yield Cluster(client, Roster(client, patience, tell), share_hosts=share_hosts)
        finally:
            with suppress(OSError):  # a scheduler that hangs takes no leave
                client.close(timeout=_CONNECT_S)


async def _greet(address: str) -> None:
    """A Client would wait for ever on a port that is open and is no scheduler's."""
    async with rpc(address, timeout=_CONNECT_S - 0.5) as server:
        if (kind := (await server.identity())["type"]) != "Scheduler":
            raise OSError(f"it is a {kind}, not a scheduler")


@contextmanager
def local(
    count: int, tell: Callable[[str], None], *, gpu: bool, share_hosts: bool
) -> Iterator[Cluster]:
    """With `gpu`, the first worker declares this machine's."""
    with ExitStack() as stack:
        stack.enter_context(_without_dasks_log())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="odearena-"))
        stack.enter_context(dask.config.set(_QUIET | {"temporary-directory": scratch}))
        scheduler = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host=_LOOPBACK,
                protocol="tcp://",
                dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        log, workers = Path(scratch, "log"), []
        for number in range(count):
            order = json.dumps([scheduler.scheduler_address, scratch, gpu and not number])
            workers.append(stack.enter_context(Child(__name__, order, {}, log, scratch=scratch)))
        for worker in workers:
            if not worker.next_event(START_UP_S):
                raise StoppedError(f"a local worker {worker.ending()}: {last_line(log)}")
        client = stack.enter_context(Client(scheduler, set_as_default=False))
        yield Cluster(client, Roster(client, 0, tell), share_hosts=share_hosts)


@contextmanager
def _without_dasks_log() -> Iterator[None]:
    """It would print tracebacks for what we report in one line."""
    names = ("distributed", "distributed.client", "tornado", "tornado.application", "asyncio")
    loggers = list(map(logging.getLogger, names))
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


async def _work(address: str, scratch: str, gpu: bool) -> None:
    parent = Parent()
    dask.config.set(_QUIET)
    async with Worker(
        address,
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        nthreads=1,
        memory_limit=0,  # it holds no data, and each cell has a budget of its own
        resources={"GPU": 1} if gpu else {},
        local_directory=scratch,
    ) as worker:
        parent.send(ready=True)
        await worker.finished()


if __name__ == "__main__":
    asyncio.run(_work(*json.loads(sys.argv[1])))
