"""Options that are flags on the command line and keywords in Python. Each is declared once.

These are the ones that several commands share. A value may be given as text, as a flag's is.
"""

import importlib.util
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from odearena.base.errors import InputError, StoppedError, WriteError, suggest
from odearena.base.terminal import tell
from odearena.calls.capture import SCRIPT_SECONDS
from odearena.catalog.backend_ref import BackendRef
from odearena.execution.cores import Threads
from odearena.executors.executor import Executor, LocalExecutor
from odearena.fitting.optimizer import DEFAULT_RATES, DEFAULT_STEPS, Optimizer
from odearena.pinn.config import PRESETS, SETTINGS, PinnConfig, complaint, read_settings
from odearena.reference.time_limit import DEFAULT_SECONDS
from odearena.store.folder import new_folder
from odearena.store.output import Output, output


class Value(NamedTuple):
    """What an option takes. `parse` raises ValueError, with what the text should be."""

    parse: Callable[[str], Any]
    metavar: str

    def several(self) -> "Value":
        def parse(text: str) -> tuple[Any, ...]:
            return tuple(dict.fromkeys(self.parse(part.strip()) for part in text.split(",")))

        return Value(parse, f"{self.metavar},...")


class Group(StrEnum):
    """The headings of `--help`, in their order."""

    VERSIONS = "the two versions"
    SCRIPTS = "your own script"
    ROWS = "what to measure"
    SOLVER = "the solver"
    SEARCH = "fitting and training"
    VERDICT = "the verdict"
    LIMITS = "time and memory"
    OUTPUT = "output"
    CLUSTERS = "clusters"
    NETWORKS = "physics-informed networks (only for backends such as pinn-jax)"


class Option(NamedTuple):
    value: Value | None  # None for one that is on or off
    about: str
    default: Any = None
    group: Group | None = None

    def checked(self, given: Any) -> Any:
        if given is None:
            return self.default
        if isinstance(given, bool | np.bool_) != (self.value is None):
            wanted = "a value" if self.value else "True or False"
            raise ValueError(f"should be {wanted}, not {given!r}")
        return self.value.parse(as_text(given)) if self.value else bool(given)

    @property
    def help(self) -> str:
        return self.about + f" (default: {_shown(self.default)})" * bool(self.default)


def _shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return f"{default:g}" if isinstance(default, float) else str(default)


def option(*facts: Any, **more: Any) -> Any:
    """A field of Options."""
    declared = Option(*facts, **more)
    return field(default=declared.default, metadata={"option": declared})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_problem_or_script(problem: object, script: object, data: object, call: int) -> None:
    """Refuses options that do not go with the one of the two that is given."""
    if bool(problem) == bool(script):
        raise InputError('name either a problem, or a script as in --script "train.py ARGS"')
    if script and data is not None:
        raise InputError("--data: a script has data of its own")
    if problem and call > 1:
        raise InputError("--call: only a script has calls; add --script")


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | np.ndarray) else [given]


def as_text(given: Any) -> str:
    return ",".join(os.fspath(x) if isinstance(x, os.PathLike) else str(x) for x in listed(given))


def one_of(choices: Collection[str]) -> Value:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"unknown value {text!r}; {suggest(text, choices)}")
        return text

    return Value(parse, "{" + ",".join(choices) + "}")


def _number(allowed: Callable[[float], bool], wanted: str, text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)) and allowed(value):
            return value
    raise ValueError(f"should be {wanted}, not {text!r}")


def up_to(most: str) -> Value:
    wanted = f"a whole number from 1 to {most}"
    parse = partial(_number, lambda n: 1 <= n <= float(most) and n % 1 == 0, wanted)
    return Value(lambda text: int(parse(text)), "N")


def _size(text: str) -> float:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*([KMGT])(I?)B?\s*", text.upper())
    if not found or not float(found[1]):
        raise ValueError(f"should be a size such as 4GB or 500MB, not {text!r}")
    return float(found[1]) * float(1024 if found[3] else 1000) ** (1 + "KMGT".index(found[2]))


def _threads(text: str) -> Threads:
    try:
        return "all" if text == "all" else int(up_to("4096").parse(text))
    except ValueError:
        raise ValueError(f"should be a number of cores or all, not {text!r}") from None


def _address(text: str) -> str:
    if not re.fullmatch(r"(\w+://)?\S+:\d{1,5}", text):
        raise ValueError(f"should be like tcp://HOST:8786, not {text!r}")
    return text


def _pinn_setting(name: str, text: str) -> float:
    whole = SETTINGS[name].type is int
    wanted = "a whole number" if whole else "a number"
    if cause := complaint(name, value := _number(lambda x: not whole or x % 1 == 0, wanted, text)):
        raise ValueError(cause)
    return int(value) if whole else value


COUNT, FILE, FOLDER = up_to("1e9"), Value(Path, "FILE"), Value(Path, "DIR")
SECONDS = Value(partial(_number, lambda x: x > 0, "a number above 0"), "S")
SECONDS_OR_NONE = Value(partial(_number, lambda x: x >= 0, "a number of at least 0"), "S")
TOLERANCE = Value(partial(_number, lambda x: 1e-13 <= x <= 0.1, "a number from 1e-13 to 0.1"), "X")
_RATE, _SIZE, _ADDRESS = Value(SECONDS.parse, "X"), Value(_size, "SIZE"), Value(_address, "ADDRESS")
THREADS = Value(_threads, "N|all")

REFERENCE_TIMEOUT = Option(
    SECONDS, "the time limit for solving one problem's reference", DEFAULT_SECONDS, Group.LIMITS
)
SCRIPT = Option(
    Value(str, '"FILE ARGS"'),
    "take the solver call of this Python script, with its arguments, in place of a problem",
    group=Group.SCRIPTS,
)
CALL = Option(COUNT, "which of the calls that the script differentiates to take", 1, Group.SCRIPTS)
SCRIPT_TIMEOUT = Option(
    SECONDS, "how long the script may run to reach each such call", SCRIPT_SECONDS, Group.SCRIPTS
)
MEMORY = Option(
    _SIZE,
    "the memory limit for the backends, such as 4GB (default: 80% of what is free)",
    group=Group.LIMITS,
)
OUT = Option(
    FOLDER, "the folder to write to (default: a new one in results/local)", group=Group.OUTPUT
)
OVERWRITE = Option(None, "replace what an earlier command wrote in --out", False, Group.OUTPUT)
_PINN = {  # one that is not given is the preset's
    name: Option(
        None
        if setting.type is bool
        else Value(partial(_pinn_setting, name), "N" if setting.type is int else "X"),
        f"{setting.metadata['about']} (default: {_shown(setting.default)})",
        group=Group.SEARCH if name == "seed" else Group.NETWORKS,
    )
    for name, setting in SETTINGS.items()
}
of_solver, of_search = partial(option, group=Group.SOLVER), partial(option, group=Group.SEARCH)
of_limits, of_output = partial(option, group=Group.LIMITS), partial(option, group=Group.OUTPUT)
of_clusters = partial(option, group=Group.CLUSTERS)
of_networks = partial(option, group=Group.NETWORKS)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to solve and to fit, which every command that builds a backend is told."""

    optimizer: str | None = of_search(
        one_of(DEFAULT_STEPS),
        "the optimiser of a fit (default: lbfgs; in `fit` and `study`, least-squares if possible)",
    )
    lr: float | None = of_search(
        _RATE, "the learning rate of gd, of adam and of a training (default: 0.01)"
    )
    steps: int | None = of_search(
        COUNT,
        "the number of steps of gd and adam (default: 1000) or of a training (default: 300); "
        "for the other optimisers, the most that they may take",
    )
    max_steps: int | None = of_solver(
        COUNT, "the ODE solver's step limit (default: 10,000, plus 10 for each time in the data)"
    )
    stock: bool = of_solver(None, "run JAX without the XLA flag that speeds small loops up", False)
    preset: str | None = of_networks(one_of(PRESETS), "the settings to start from")
    network: Path | None = of_networks(FILE, "a TOML file of settings that change the preset's")
    pinn: dict[str, Any] = field(default_factory=dict)  # the settings that were given

    @classmethod
    def declared(cls) -> dict[str, Option]:
        own = (each for each in fields(cls) if each.metadata)
        return {each.name: each.metadata["option"] for each in own} | _PINN

    @classmethod
    def of(cls, **given: Any) -> Self:
        """With each value checked. None stands for the default."""
        declared, values = cls.declared(), {}
        for name, value in given.items():
            if name not in declared:
                raise InputError(f"unknown option {name!r}; {suggest(name, declared)}")
            try:
                values[name] = declared[name].checked(value)
            except ValueError as error:
                raise InputError(f"{flag_of(name)}: {error}") from None
        pinn = {name: value for name in _PINN if (value := values.pop(name, None)) is not None}
        return cls(**values, pinn=pinn)

    def methods(
        self, backends: Sequence[BackendRef], default: str, resumed: dict[str, Any] | None = None
    ) -> tuple[Optimizer, PinnConfig]:
        """Where there are only networks, --lr and --steps are their learning rate and epochs."""
        flags, networks = dict(self.pinn), [backend.is_network for backend in backends]
        given = [*(name for name in ("preset", "network") if getattr(self, name)), *flags]
        if not any(networks) and (idle := [name for name in given if name != "seed"]):
            advice = "add -b pinn-jax or pinn-torch"
            raise InputError(f"{flag_of(idle[0])}: only a network has this setting; {advice}")
        name = self.optimizer or default
        if all(networks):
            if self.optimizer not in (None, "adam"):
                raise InputError("--optimizer: a network is always trained by adam")
            if self.lr is not None:
                flags.setdefault("learning_rate", self.lr)
            if self.steps is not None:
                flags.setdefault("epochs", self.steps)
        elif self.lr is not None and name not in DEFAULT_RATES:
            advice = "add --optimizer gd or adam"
            raise InputError(f"--lr: only gd and adam have a learning rate; {advice}")
        preset, from_file = read_settings(self.network) if self.network else ("default", {})
        base = replace(PRESETS[self.preset or preset], **(resumed or {}) | from_file)
        if "passivity_weight" in flags:
            flags.setdefault("passivity", flags["passivity_weight"] > 0)
        rate = (self.lr or DEFAULT_RATES[name]) if name in DEFAULT_RATES else None
        return Optimizer(name, self.steps or DEFAULT_STEPS[name], rate), replace(base, **flags)


@dataclass(frozen=True, kw_only=True)
class LongWork:
    """Where a run or a study is done and stored."""

    out: Path | None = option(*OUT)
    overwrite: bool = option(*OVERWRITE)
    resume: bool = of_output(None, "continue in --out, and do only what is missing there", False)
    retry: bool = of_output(None, "with --resume, also repeat what timed out or crashed", False)
    scheduler: str | None = of_clusters(_ADDRESS, "send the work to this Dask scheduler")
    workers: int | None = of_clusters(up_to("256"), "start that many Dask workers on this machine")
    wait: float = of_clusters(SECONDS, "how long to wait for a cluster's workers", 600.0)

    def check_long_work(self, *, has_checkpoint: bool = False) -> None:
        if self.scheduler and self.workers:
            raise InputError("--workers: it starts a cluster, and --scheduler names one; choose")
        if self.retry and not self.resume:
            raise InputError("--retry: add --resume")
        if self.resume and not has_checkpoint:
            if not self.out:
                raise InputError("--resume: name the folder to go on in with --out")
            if self.overwrite:
                raise InputError("--resume: it keeps what --overwrite would remove; leave one out")

    def executor(
        self, backends: Iterable[BackendRef], device: str, *, share_hosts: bool = False
    ) -> AbstractContextManager[Executor]:
        if not self.scheduler and not self.workers:
            return nullcontext(LocalExecutor())
        if importlib.util.find_spec("distributed") is None:
            flag = "--workers" if self.workers else "--scheduler"
            raise InputError(f"{flag}: install odearena's dask extra first")
        from odearena.executors.cluster import connect

        if self.scheduler:
            return connect.existing(self.scheduler, self.wait, tell, share_hosts=share_hosts)
        frameworks = {ref.framework for ref in backends if ref.device_for(device) != "cpu"}
        gpu = bool(LocalExecutor.with_gpu(frameworks))
        return connect.local(self.workers or 1, tell, gpu=gpu, share_hosts=share_hosts)

    @contextmanager
    def output(self, kind: str) -> Iterator[Output]:
        """If the run or the study stops early, the message says how to go on."""
        folder = self.out or new_folder()
        with output(folder, kind, may_replace=self.resume or self.overwrite) as opened:
            try:
                yield opened
            except (KeyboardInterrupt, StoppedError, WriteError) as error:
                if opened.marker.exists() and not opened.is_apart:
                    error.add_note(self.how_to_resume(folder))
                raise
            finally:
                if opened.is_apart:
                    tell(
                        f"nothing was measured, so {folder} still holds the earlier {kind}, and "
                        f"this one is in {opened.current}"
                    )

    def how_to_resume(self, folder: Path) -> str:
        flags = "--resume" + f" --out {folder}" * (not self.out)
        instead = " in place of --overwrite" * self.overwrite
        return f"what had finished is kept; to go on, add {flags}{instead}"
