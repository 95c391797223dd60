"""Runs the checks of a backend in a worker, and gives a result for each."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from odearena.catalog.backend_ref import BackendRef
from odearena.conformance.common import AbsentPartError, Check, WorthKnowingError
from odearena.conformance.network import NetworkChecks
from odearena.conformance.solver import SolverChecks
from odearena.execution.connection import Connection
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure
from odearena.measures.failures import outcome_of
from odearena.programs import runtime


class CheckResult(NamedTuple):
    """What one check found.

    Attributes:
        check: The check's name.
        status: One of ok, failed, warning, absent, unsupported and unavailable.
        detail: The error that was measured, or what is wrong.
    """

    check: str
    status: str
    detail: str = ""


def conform(backend: BackendRef, device: str, timeout: float) -> list[CheckResult]:
    """Runs all checks in a worker, with `timeout` seconds for each. A crash fails the next one."""
    variables = runtime.environment(backend.framework, device, stock=False)
    work = partial(_send_results, backend, device)
    results = []
    with Worker(work, Limits(timeout), variables=variables) as worker:
        try:
            while result := worker.receive():
                results.append(result)
        except WorkerFailure as failure:
            check = f"the one after {results[-1].check!r}" if results else "it builds"
            results.append(CheckResult(check, "failed", failure.explained))
    return results


def _send_results(backend: BackendRef, device: str, connection: Connection) -> None:
    for result in conformance(backend, device):
        connection.send(result)
    connection.send(None)


def conformance(backend: BackendRef, device: str) -> Iterator[CheckResult]:
    """Runs the checks in this process. It stops if the first one, which builds, is not `ok`."""
    suite = NetworkChecks(backend, device) if backend.is_network else SolverChecks(backend, device)
    for number, (name, check) in enumerate(suite.checks().items()):
        result = _result_of(name, check)
        yield result
        if number == 0 and result.status != "ok":
            return


def _result_of(name: str, check: Check) -> CheckResult:
    try:
        return CheckResult(name, "ok", check() or "")
    except AbsentPartError as error:
        return CheckResult(name, "absent", str(error))
    except WorthKnowingError as error:
        return CheckResult(name, "warning", str(error))
    except Exception as error:  # whatever a library raises
        outcome = outcome_of(error)
        return CheckResult(name, outcome.status, outcome.reason)
