"""Hands a study's missing tasks to a crew, and stores each result as it comes."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from odearena.measure.cell import Cell
from odearena.measure.single_fit import failure
from odearena.measure.work import backend_digest, digest
from odearena.results.folder import safe_name
from odearena.results.journal import Result
from odearena.results.study import OpenStudy
from odearena.study.request import Plan
from odearena.workers.crew import NO_GPU_WORKER, Crew, Errand
from odearena.workers.log import where
from odearena.workers.warm import Limits, Loss

# A solver's small matrices gain nothing from threads, and workers would fight over the cores.
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass
class _Share:
    """One cell's tasks."""

    cell: Cell
    work: str
    is_warm: bool = False  # its process has the backend's code already


class Conduct:
    def __init__(self, plan: Plan, study: OpenStudy, installed: dict[str, str]) -> None:
        self._plan, self._study = plan, study
        self._shares = {
            cell.backend.name: _Share(cell, self._work(cell, installed))
            for cell in plan.request.cells
        }
        self.total = sum(map(plan.count, plan.request.cells))
        self.done = self.total - sum(len(self._missing(each)) for each in self._shares.values())
        self.hosts: dict[str, str] = {}  # those of the results that were read, with their hardware

    def carry_out(
        self,
        crew: Crew,
        limits: Limits,
        on_task: Callable[[int, int, str], None],
        on_epochs: Callable[[int, int, float], None],
    ) -> None:
        errands: dict[Errand, _Share] = {}
        for share in self._shares.values():
            cell, framework = share.cell, share.cell.backend.load().framework
            device = "cpu" if framework == "numpy" else cell.device
            log = self._study.folder / "logs" / f"{safe_name(cell.backend.name)}.log"
            threads = {} if cell.backend.is_network else dict.fromkeys(_ONE_THREAD, "1")
            variables = {name: os.environ.get(name, one) for name, one in threads.items()}
            servant = partial(_perform, self._plan, cell)
            errand = Errand(servant, self._missing(share), log, device, False, limits, variables)
            errand.on_progress, errands[errand] = on_epochs, share
            while errand.numbers and device == "gpu" and not crew.takes_gpu_errands():
                unavailable = {"status": "unavailable", "reason": NO_GPU_WORKER}
                self._store(share, errand.numbers.popleft(), unavailable)
        with closing(crew.carry_out(errands)) as replies:
            for errand, number, answer, place, _ in replies:
                share = errands[errand]
                if crew.is_here and not share.is_warm:
                    share.cell.backend.require_unchanged()
                share.is_warm = not isinstance(answer, Loss)
                result = _of_loss(answer, errand) if isinstance(answer, Loss) else answer
                self._store(share, number, result | place._asdict())
                on_task(self.done, self.total, f"{share.cell.backend.name}: {self._plan.unit}")

    def results(self, cell: Cell) -> Iterator[tuple[int, Result]]:
        share, journal = self._shares[cell.backend.name], self._study.journal
        for number in range(self._plan.count(cell)):
            if (key := self._key(share, number)) in journal:
                if "host" in (result := journal[key]):
                    self.hosts[result["host"]] = result["hardware"]
                yield number, result

    def _work(self, cell: Cell, installed: dict[str, str]) -> str:
        request, problem = self._plan.request, self._plan.request.problem
        simulation = vars(problem.simulation) | {"grid": None}  # a task names its own point
        return digest(
            [type(self._plan).__name__, cell.identity("fit")["key"], simulation, request.seed],
            [request.with_jacobian, backend_digest(cell.backend, installed)],
        )

    def _key(self, share: _Share, number: int) -> str:
        return digest(share.work, number, self._plan.settings(share.cell, number))

    def _missing(self, share: _Share) -> deque[int]:
        numbers = range(self._plan.count(share.cell))
        return deque(n for n in numbers if self._key(share, n) not in self._study.journal)

    def _store(self, share: _Share, number: int, result: Result) -> None:
        self._study.add(self._key(share, number), result)
        self.done += 1


def _perform(plan: Plan, cell: Cell, number: int) -> Result:
    """In the warm process."""
    try:
        return plan.perform(cell, number)
    except Exception as error:  # whatever a library raises
        answer = failure(cell, error)
        return {"status": answer.status, "reason": answer.reason}


def _of_loss(loss: Loss, errand: Errand) -> Result:
    see = f"; {where(errand.log)}" * errand.log.exists()
    return {"status": loss.status, "reason": loss.reason + see, "lost": True}
