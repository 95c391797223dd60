"""Sees one cell through, so that a hang or a crash costs only the measurement in hand."""

import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from odearena.frameworks import runtime
from odearena.measure.plugin import Job
from odearena.results.measurement import Outcome
from odearena.runner.process import Child

_START_UP_S = 60  # at least, for Python and the imports, which --timeout does not count


def supervise(job: Job, timeout: float, log: Path) -> Iterator[tuple[str, Outcome]]:
    """One outcome for each of the job's measures, as it finishes."""
    pending = list(job.measures)
    while pending:
        for measure, outcome in _one_process(replace(job, measures=tuple(pending)), timeout, log):
            pending.remove(measure)
            yield measure, outcome


def _one_process(job: Job, timeout: float, log: Path) -> Iterator[tuple[str, Outcome]]:
    cell = job.cell
    variables = runtime.environment(cell.backend.load().framework, cell.device, stock=cell.stock)
    see_log = f"see {log.parent.name}/{log.name}"
    with tempfile.TemporaryDirectory(prefix="odearena-") as scratch, log.open("ab") as log_stream:
        job_file = Path(scratch, "job.pickle")
        job_file.write_bytes(pickle.dumps(job))
        with Child("odearena.runner.worker", str(job_file), variables, log_stream) as child:
            pending, running = list(job.measures), False
            while pending:
                limit = timeout if running else max(timeout, _START_UP_S)
                try:
                    event = child.next_event(limit)
                except TimeoutError:
                    advice = "raise --timeout or loosen --tol" if running else "it never started"
                    lost = Outcome("timeout", f"it was stopped after {limit:g} s; {advice}")
                    break
                if event is None:
                    lost = Outcome("failed", f"its process {child.ending()}; {see_log}")
                    break
                running = "started" in event
                if "finished" in event:
                    pending.remove(event["finished"])
                    yield event["finished"], Outcome(**event["outcome"])
            else:
                child.ending(patience=2)  # lets pytest finish the log
                return
    # A process that cannot even import its library will fare no better with the next measure.
    never_started = not running and len(pending) == len(job.measures)
    for measure in pending if never_started else pending[:1]:
        yield measure, lost
