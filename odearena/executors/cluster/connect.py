"""Reaches an existing scheduler, or starts one on loopback with workers that end when we do."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import dask
import distributed
from distributed import Client, LocalCluster, Security, rpc

from odearena.base.errors import InputError, StoppedError
from odearena.base.requirements import require
from odearena.execution.connection import Connection
from odearena.execution.worker import START_UP_S, Worker, WorkerFailure
from odearena.executors.cluster.executor import DaskExecutor
from odearena.executors.cluster.pool import WorkerPool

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
# Dask always opens an HTTP port, where it asks for no credentials.
_NO_HTTP_ROUTES: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@contextmanager
def existing(
    address: str, patience: float, tell: Callable[[str], None], *, share_hosts: bool
) -> Iterator[DaskExecutor]:
    with _without_dasks_log():
        try:
            with ThreadPoolExecutor() as thread:  # a notebook's own has an event loop already
                thread.submit(asyncio.run, asyncio.wait_for(_greet(address), _CONNECT_S)).result()
            client = Client(address, timeout=_CONNECT_S, set_as_default=False)
        except Exception as error:  # a bad address, a closed port, or a server that is not Dask
            cause = str(error.__cause__ or error).rpartition(": ")[2] or "no scheduler answers"
            raise InputError(f"--scheduler {address}: cannot be reached ({cause})") from None
        try:
            yield DaskExecutor(client, WorkerPool(client, patience, tell), share_hosts=share_hosts)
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
) -> Iterator[DaskExecutor]:
    """Starts a cluster that admits only its own client and workers.

    With `gpu`, the first worker declares this machine's GPU.
    """
    require(["cryptography"], "--workers: cannot make the cluster's credentials")
    security = Security.temporary()
    with ExitStack() as stack:
        stack.enter_context(_without_dasks_log())
        workers = [stack.enter_context(Worker(_host_dask_worker)) for _ in range(count)]
        folder = {"temporary-directory": str(workers[0].scratch)}
        stack.enter_context(dask.config.set(_QUIET | _NO_HTTP_ROUTES | folder))
        scheduler = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host=_LOOPBACK,
                protocol="tls://",
                security=security,
                dashboard_address=f"{_LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        for number, worker in enumerate(workers):
            stack.callback(worker.kill)  # before the scheduler closes, which would wait for it
            has_gpu = gpu and number == 0
            # The key goes through the worker's pipe, since a command line is open to all users,
            # and the environment would pass it on to every backend.
            worker.send((scheduler.scheduler_address, security, str(worker.scratch), has_gpu))
        for worker in workers:
            try:
                worker.receive(START_UP_S)
            except WorkerFailure as failure:
                raise StoppedError(f"a local worker failed: {failure.explained}") from None
        client = stack.enter_context(Client(scheduler, security=security, set_as_default=False))
        yield DaskExecutor(client, WorkerPool(client, 0, tell), share_hosts=share_hosts)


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


def _host_dask_worker(connection: Connection) -> None:
    asyncio.run(_work(connection, *connection.receive()))


async def _work(
    connection: Connection, address: str, security: Security, scratch: str, gpu: bool
) -> None:
    dask.config.set(_QUIET | _NO_HTTP_ROUTES)
    async with distributed.Worker(
        address,
        protocol="tls://",
        security=security,
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        nthreads=1,
        memory_limit=0,  # it holds no data, and each cell has a budget of its own
        resources={"GPU": 1} if gpu else {},
        local_directory=scratch,
    ) as worker:
        connection.send("ready")
        await worker.finished()
