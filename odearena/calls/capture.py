"""Has a script or a function run in a worker, and gives the solver call that is its workload."""

import inspect
import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from odearena.base.errors import InputError, UnsupportedError
from odearena.base.inputs import note_inputs
from odearena.base.terminal import tell
from odearena.calls.backups import files_put_back
from odearena.calls.call import Call
from odearena.calls.recorder import Counted, Ended, Refusal, Taken
from odearena.calls.running import Program, run_watched
from odearena.calls.snapshot import snapshot_of
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure

SCRIPT_SECONDS = 120.0
_TELL_EVERY_S = 10.0
_WITHOUT_WINDOWS = {
    "MPLBACKEND": "Agg",
    "QT_QPA_PLATFORM": "offscreen",
    "SDL_VIDEODRIVER": "dummy",
    "BROWSER": "true" if os.name == "posix" else None,
    "DISPLAY": None,
    "WAYLAND_DISPLAY": None,
}
_SOLVERS = "diffrax, JAX's odeint, torchdiffeq, torchode, or SciPy's solve_ivp or odeint"
_FRAMEWORK = re.compile(r"torch|jax|diffrax")
_TRAINING = re.compile(r"grad\b|backward|jac(fwd|rev)|\bvjp|optim|train")


def words_of(command: str) -> list[str]:
    """The script and its arguments, or -m with a module and its arguments."""
    if os.path.isfile(command):  # noqa: PTH113
        return [command]
    try:
        words = shlex.split(command, posix=os.name == "posix")
    except ValueError as error:
        raise InputError(f"--script: {error} in {command!r}") from None
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        del words[0]
    if not words or words == ["-m"]:
        raise InputError('--script: name a script, as in --script "train.py --epochs 3"')
    return words


def name_of(command: str) -> str:
    """What the tables call the script."""
    words = words_of(command)
    return words[1] if words[0] == "-m" else Path(words[0]).name


def call_in_script(command: str, number: int, seconds: float) -> Call:
    """Runs `python COMMAND` up to the differentiated call of that number."""
    words = words_of(command)
    if words[0] == "-m":
        file = Path(*words[1].split(".")).with_suffix(".py")
        folder = Path.cwd()
    else:
        file = Path(words[0]).expanduser()
        words[0] = str(file)
        folder = file.resolve().parent
        if not file.is_file():
            raise InputError(f"{file}: there is no such script")
        if file.suffix == ".ipynb":
            raise InputError(f"{file}: is a notebook; save it as a script, or use odearena.capture")
    note_inputs([file])
    text = file.read_text(errors="replace") if file.is_file() else ""
    program = Program(tuple(words), folder, names_framework=bool(_FRAMEWORK.search(text)))
    return _Capture(name_of(command), text, number, seconds).call_of(program)


def call_in_function(
    function: Callable[[], object], name: str, number: int, seconds: float
) -> Call:
    """Runs a copy of the function up to the differentiated call of that number."""
    text = ""
    with suppress(OSError, TypeError):  # as for one that was typed at a prompt
        text = inspect.getsource(function)
    try:
        code = snapshot_of(function, lambda _: False).code
    except UnsupportedError as error:
        raise InputError(f"{name}: {error}") from None
    paths = tuple(str(Path(entry).absolute()) for entry in sys.path)
    return _Capture(name, text, number, seconds).call_of(Program((), function=code, paths=paths))


def _settings_of_jax() -> dict[str, str]:
    """A function that is captured from a program has that program's precision."""
    jax = sys.modules.get("jax")
    return {"JAX_ENABLE_X64": str(int(jax.config.jax_enable_x64))} if jax else {}


class _Capture:
    """Listens to one worker. `text` is the program's own, which hints at whether it trains."""

    def __init__(self, name: str, text: str, number: int, seconds: float) -> None:
        self._name = name
        self._may_train = bool(_TRAINING.search(text) and _FRAMEWORK.search(text))
        self._number = number
        self._seconds = seconds
        self._taken: Taken | None = None
        self._differentiated = 0
        self._next_word = time.monotonic() + _TELL_EVERY_S

    def call_of(self, program: Program) -> Call:
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **_WITHOUT_WINDOWS}
        if program.function:
            variables |= _settings_of_jax()
        with files_put_back(self._name) as backups:
            target = partial(run_watched, program, self._number, backups)
            limits = Limits(self._seconds, None)
            with Worker(target, limits, variables=variables, on_weighed=self._tell) as worker:
                ending = self._listen(worker)
        return self._chosen(ending)

    def _listen(self, worker: Worker) -> Ended | WorkerFailure | None:
        """Gives how the script ended, or None if it was stopped at the wanted call."""
        while True:
            try:
                message = worker.receive()
            except WorkerFailure as failure:
                return failure
            if isinstance(message, Ended):
                if message.failure.startswith("it exits with status"):
                    worker.wait(1)
                    return message._replace(failure=f"{message.failure}: {worker.last_line}")
                return message
            if isinstance(message, Counted):
                self._differentiated = message.calls
            elif message.is_differentiated or not self._taken:
                self._taken = message
                if message.is_final:
                    return None

    def _tell(self) -> None:
        if time.monotonic() < self._next_word:
            return
        self._next_word += _TELL_EVERY_S
        if self._differentiated:
            tell(f"{self._name}: it has reached call {self._differentiated} of {self._number}")
        else:
            tell(f"{self._name}: waiting for a differentiated call (at most {self._seconds:g} s)")

    def _chosen(self, ending: Ended | WorkerFailure | None) -> Call:
        taken = self._taken
        mishap = self._mishap(ending)
        # A plain solve may only have made the data for a training that the script did not reach.
        is_cut_short = self._differentiated or (mishap and self._may_train)
        if taken is None or (is_cut_short and not taken.is_differentiated):
            raise InputError(f"{self._name}: {self._why_none(ending, mishap)}")
        if isinstance(taken.call, Refusal):
            place, cause = taken.call
            raise InputError(f"{self._name}: the call on {place} cannot be measured: {cause}")
        if mishap and not taken.is_differentiated:
            return taken.call.with_note(f"After this call, {mishap}.")
        return taken.call

    def _mishap(self, ending: Ended | WorkerFailure | None) -> str:
        if not isinstance(ending, WorkerFailure):
            return ending.failure if ending else ""
        if ending.status == "timeout":
            return f"it was stopped after {self._seconds:g} s"
        return ending.explained.partition("; raise")[0]

    def _why_none(self, ending: Ended | WorkerFailure | None, mishap: str) -> str:
        if isinstance(ending, WorkerFailure) and ending.status == "timeout":
            what = "differentiated a solver call" if self._taken else f"called {_SOLVERS}"
            if self._differentiated:
                what = f"differentiated call {self._differentiated + 1}"
            return f"{mishap}, before it had {what}; raise --script-timeout if it needs longer"
        if mishap:
            return mishap
        if self._differentiated >= self._number:
            return "its loss does not depend on the solve that it differentiates"
        if self._differentiated:
            return (
                f"--call is {self._number}, but its last gradient is of call {self._differentiated}"
            )
        if isinstance(ending, Ended) and ending.solves:
            return f"--call is {self._number}, but its last solve is call {ending.solves}"
        return f"it ended without calling {_SOLVERS} in its own process"
