"""What runs and studies hand out, and the default crew that takes it: this machine, in turn."""

import pickle
from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from odearena.hardware import Place, here
from odearena.model.codegen import Framework
from odearena.results.installation import installation
from odearena.workers.probe import find_gpu, unused_gpu_notes
from odearena.workers.warm import Limits, Servant, Warm

NO_GPU_WORKER = "no worker of the cluster declares a GPU; start one with --resources GPU=1"


@dataclass(eq=False)
class Errand:
    """Requests to one servant.

    Those of a timed errand go in order to one servant, which starts and watches the process that is
    measured. Those of an untimed one go to warm processes, as many as there are.
    """

    servant: Servant
    numbers: deque[int]  # still to be asked; whoever gave the errand may take some back
    log: Path
    device: str
    timed: bool
    limits: Limits = field(default_factory=Limits)
    variables: Mapping[str, str] = field(default_factory=dict)
    on_progress: Callable[..., None] | None = None
    rivals: Hashable = None  # errands whose times are compared, and so want one kind of hardware
    hardware: str | None = None  # that kind, if earlier rows have settled it


class Reply(NamedTuple):
    errand: Errand
    number: int
    answer: Any  # or a Loss
    place: Place
    shared: bool = False  # another of our errands was on that machine meanwhile


class Crew(Protocol):
    is_here: bool  # so that what this process does between two replies disturbs nothing

    def installation(self, libraries: Collection[str]) -> dict[str, str]:
        """The versions with which the work will be done. It is asked before any work is given."""

    def has_gpu(self, framework: Framework) -> bool: ...

    def unused_gpus(self, frameworks: Collection[Framework]) -> list[str]:
        """A sentence for each card that is there, and on which those will not be measured."""

    def takes_gpu_errands(self) -> bool: ...

    def carry_out(self, errands: Iterable[Errand]) -> Generator[Reply, None, None]:
        """A reply to each request. A servant waits until its reply has been dealt with."""


class ThisMachine:
    is_here = True

    def installation(self, libraries: Collection[str]) -> dict[str, str]:
        return installation(libraries)

    def has_gpu(self, framework: Framework) -> bool:
        return find_gpu(framework).present

    def unused_gpus(self, frameworks: Collection[Framework]) -> list[str]:
        return unused_gpu_notes(frameworks)

    def takes_gpu_errands(self) -> bool:
        return True  # if there is no GPU, the framework will say why

    def carry_out(self, errands: Iterable[Errand]) -> Generator[Reply, None, None]:
        for errand in errands:
            held: Any = errand.servant
            if not errand.timed:
                settings = (errand.variables, errand.limits, errand.log, errand.on_progress)
                held = Warm(pickle.dumps(errand.servant), *settings)
            with closing(held):
                while errand.numbers:
                    number = errand.numbers.popleft()
                    answer = held(number) if errand.timed else held.ask(number)
                    yield Reply(errand, number, answer, here())
