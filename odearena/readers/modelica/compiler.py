"""Runs Rumoca in a worker, since a few lines can make it loop, fill the memory or crash."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from odearena.base.errors import InputError
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure
from odearena.readers.modelica import limits, service
from odearena.readers.modelica.sources import first_huge_size, model_files
from odearena.readers.section import Section

_Result = TypeVar("_Result")


class Compiler:
    """Each request is held to the limits of the problem file's [model].

    A library or a model of many parts takes long, but its time grows with the memory that it
    takes, and so the time limit does too. A loop without end holds next to none.
    """

    def __init__(self, model: Section, file: Path, text: str, libraries: list[Path]) -> None:
        self._file = file
        self._huge = first_huge_size(text)
        self._seconds = _positive(model, "timeout", limits.COMPILER_SECONDS)
        self._bytes = 1e9 * _positive(model, "memory", limits.COMPILER_GB)
        if "memory" not in model and not self._huge:
            text_bytes = sum(each.stat().st_size for each in model_files(libraries))
            self._bytes += limits.BYTES_PER_LIBRARY_BYTE * text_bytes
        self._idle_bytes = 0
        self._most_bytes = 0
        self._asked_at = math.inf
        self._worked_before = 0.0
        self._worker = Worker(
            service.serve,
            Limits(memory=self._bytes),
            variables={"RUST_BACKTRACE": "0"},
            on_weighed=self._hold_to_time,
            grace=0,
        )
        self.scratch = self._worker.scratch
        self.output = self.scratch / "flat.json"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def compile(self, source: str, place: Path, name: str | None, roots: list[str]) -> str:
        """The cause of a failure. If that is empty, the flat model is in `output`."""
        return self._ask(partial(service.compile_to, self.output, source, place, name, roots))

    def syntax_errors(self, source: str) -> list[str]:
        return self._ask(partial(service.syntax_errors, source, self._file.name))

    def _ask(self, request: Callable[[], _Result]) -> _Result:
        worker = self._worker
        try:
            if not self._idle_bytes:
                worker.receive()  # that it is ready
                self._idle_bytes = worker.usage.memory()
            self._asked_at = time.monotonic()
            self._worked_before = worker.usage.seconds()
            worker.send(request)
            result: _Result = worker.receive()
        except WorkerFailure as failure:
            if worker.memory > self._bytes:
                cause = f"went over its limit of {self._bytes / 1e9:.3g} GB of memory"
                raise self._stopped(cause, "memory") from None
            raise self._error(
                f"the compiler failed, as it does on an array that is too large or an expression "
                f"that is nested too deeply: {failure.reason.partition(';')[0]}"
            ) from None
        return result

    def _hold_to_time(self) -> None:
        """Time that other programs took from it does not count."""
        self._most_bytes = max(self._most_bytes, self._worker.memory - self._idle_bytes)
        allowed = self._seconds
        if not self._huge:
            allowed += max(self._most_bytes - limits.SMALL_MODEL_BYTES, 0) / limits.BYTES_PER_SECOND
        is_late = time.monotonic() - self._asked_at > allowed
        if is_late and self._worker.usage.seconds() - self._worked_before > allowed:
            raise self._stopped(f"was stopped at its limit of {allowed:.3g} s", "timeout")

    def _stopped(self, cause: str, key: str) -> InputError:
        advice = f"make the model's arrays and loops smaller, or raise [model] {key}"
        return self._error(f"the compiler {cause}; {advice}")

    def _error(self, cause: str) -> InputError:
        if not self._huge:
            return InputError(f"{self._file}: {cause}")
        line, size = self._huge
        return InputError(f"{self._file}, line {line}: there is a size of {size:,.0f}, and {cause}")


def _positive(model: Section, key: str, default: float) -> float:
    value = model.number(key) if key in model else default
    if value <= 0:
        raise model.error(key, f"should be above 0, not {value:g}")
    return value
