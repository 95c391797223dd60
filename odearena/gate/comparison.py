"""Sets two versions up and measures them in turns, for `regress`, `track` and `bisect` alike."""

import os
import shlex
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from odearena.base.errors import InputError
from odearena.base.hardware import may_have_a_gpu, what_is_lacking
from odearena.base.inputs import require_no_input
from odearena.base.privacy import learn_secrets_of_command
from odearena.base.terminal import tell
from odearena.calls.capture import words_of
from odearena.executors.devices import says_card_is_busy
from odearena.gate import checkout
from odearena.gate.judge import Judge
from odearena.gate.options import GateOptions
from odearena.gate.own_code import (
    notes_on_imports,
    require_own_code,
    require_some_difference,
    sameness_warnings,
)
from odearena.gate.protocol import SideJob
from odearena.gate.rounds import Goal, Rounds
from odearena.gate.rules import Rules
from odearena.gate.side import Side, started
from odearena.gate.verdict import Judgement
from odearena.gate.version import Version, with_place
from odearena.store.formats import write_json
from odearena.store.output import output
from odearena.store.provenance import versions
from odearena.store.run import Run


class Comparison(NamedTuple):
    """The two runs of one comparison, and what was concluded from them."""

    base: Run
    head: Run
    judge: Judge
    judgement: Judgement


class Fallback(NamedTuple):
    """Says where a side gets a problem or backend file that it lacks."""

    version: Version  # whose file is used
    # Without this, only the base falls back, and a file that the head lacks has gone. With it, the
    # head falls back too, and both sides do for any file that this oldest version lacks.
    oldest: Version | None = None


class Workspace:
    """A command's output folder, and the versions that it has set up, each of them once."""

    def __init__(
        self, options: GateOptions, rules: Rules, out: Path, scratch: Path, command_id: str
    ) -> None:
        self.out = out
        self._options = options
        self._rules = rules
        self._scratch = scratch
        self._command_id = command_id
        self._core_file = scratch / "core"
        self._is_regress = options.command == "regress"  # which makes only one comparison
        self._comparisons = 0
        self._set_up: dict[tuple[object, ...], Version | InputError] = {}

    def ready(self, version: Version) -> Version:
        """The version after its set-up. It raises InputError each time if that has failed."""
        # `regress` sets a commit up for each side, since its --install may look at the side.
        key = (version.commit, version.python, version.side if self._is_regress else None)
        if key not in self._set_up:
            try:
                self._set_up[key] = self._newly_set_up(version)
            except InputError as error:
                self._set_up[key] = error
        result = self._set_up[key]
        if isinstance(result, InputError):
            raise result
        return replace(result, side=version.side, ref=version.ref)

    def compare(
        self, old: Version, new: Version, goal: Goal, fallback: Fallback | None = None
    ) -> Comparison:
        """Measures the two versions in turns, until the goal is met or the budget is spent.

        By default, a file that `old` lacks is taken from `new`. It raises InputError if a side
        cannot be measured, or did not run its own code.
        """
        fallback = fallback or Fallback(new)
        old = self.ready(old)
        new = self.ready(new)
        notes = what_is_lacking()
        # The loop flag speeds only some releases of JAX up, which would hide their difference.
        is_stock = self._options.has_environments or "jax" in old.provides | new.provides
        base_job = self._job(old, fallback, notes, is_stock=is_stock)
        head_job = self._job(new, fallback, notes, is_stock=is_stock)
        backends = [*base_job["backends"], *head_job["backends"]]
        backend_files = [Path(word).resolve() for word in backends if word.endswith(".py")]
        if self._options.script:  # a side that lacks it takes the modules beside it too
            script = Path(words_of(self._options.script)[0])
            backend_files += [script.resolve(), self.ready(fallback.version).place(script)]

        with self._sides(old, base_job, new, head_job) as (base, head):
            warnings = _loading_warnings(base, head)
            if goal.is_head_alone:
                base.row_keys.clear()

            def check_sides() -> None:
                require_own_code(base, head, backend_files)
                _require_shared_card(base, head)

            rounds = Rounds(base, head, self._rules, self._core_file, tell, goal)
            still_open = rounds.measure(self._options.time_budget, check_sides)
        if still_open:
            notes.append(f"The rounds ended with {still_open} row(s) still in doubt.")
        require_some_difference(base, head)
        base.finish()
        head.finish()

        judge = Judge(base.run, head.run, self._rules)
        judgement = judge.judgement()
        judgement.notes.append(f"Base: {old}. Head: {new}.")
        judgement.notes.extend(dict.fromkeys(notes))
        judgement.notes.extend(notes_on_imports(base, head))
        judgement.warnings.extend(warnings)
        judgement.warnings.extend(
            sameness_warnings(base, head, has_environments=self._options.has_environments)
        )
        return Comparison(base.run, head.run, judge, judgement)

    def _newly_set_up(self, version: Version) -> Version:
        tell(f"{version.side}: {version}")
        name = version.side if self._is_regress else f"{len(self._set_up) + 1}-{version.commit:.10}"
        log = self.out / "logs" / f"{name}-install.log"
        named_files = [Path(word) for word in (*self._options.problems, *self._options.backend)]
        fresh = replace(version, variables={})
        fresh.set_up(self._scratch / name, self._options.install, named_files, log, tell)
        return fresh

    @contextmanager
    def _sides(
        self, old: Version, base_job: SideJob, new: Version, head_job: SideJob
    ) -> Iterator[tuple[Side, Side]]:
        """Starts both sides, and creates their runs once both have sent their plans."""
        self._comparisons += 1
        folder = self.out
        comparison_id = self._command_id
        if not self._is_regress:
            folder /= f"comparisons/{self._comparisons}-{old.commit:.10}-{new.commit:.10}"
            comparison_id += f"-{self._comparisons}"
        with ExitStack() as stack:
            base = stack.enter_context(started(old, base_job, folder))
            if may_have_a_gpu():  # a card in exclusive mode would be found by only one at a time
                base.await_plan()
            head = stack.enter_context(started(new, head_job, folder))
            base.await_plan()
            head.await_plan()
            base.open(comparison_id)
            head.open(comparison_id)
            # The plans have named the files that the sides read, which no summary may replace.
            for summary in (self._options.markdown, self._options.junit):
                if summary:
                    require_no_input(summary)
            yield base, head

    def _job(
        self, version: Version, fallback: Fallback, notes: list[str], *, is_stock: bool
    ) -> SideJob:
        """What the version is to measure. Any file that is not its own is added to `notes`."""

        def file_for(path: Path) -> Path:
            return self._file_for(version, path, fallback, notes)

        options = self._options
        words = [*options.run_words, "--stock"] if is_stock else [*options.run_words]
        if options.script:  # the last such flag holds
            words.append(f"--script={_script_with_places(options.script, file_for)}")
        return SideJob(
            words=words,
            core_file=str(self._core_file),
            problems=[with_place(word, file_for) for word in options.problems],
            backends=[with_place(word, file_for) for word in options.backend],
            network=str(file_for(Path(options.network))) if options.network else None,
        )

    def _file_for(self, version: Version, path: Path, fallback: Fallback, notes: list[str]) -> Path:
        """The file that the version uses for a path on the command line."""
        own_file = version.place(path)
        if fallback.oldest:
            oldest_has_it = self.ready(fallback.oldest).place(path).exists()
            falls_back = not (oldest_has_it and own_file.exists())
        else:
            falls_back = version.side == "base" and not own_file.exists()
        if falls_back:
            fallback_file = self.ready(fallback.version).place(path)
            if fallback_file.exists():
                if fallback_file != own_file:
                    notes.append(f"The {version.side} uses the {path} of {fallback.version}.")
                return fallback_file
        is_only_in_working_tree = path.exists() and not own_file.exists()
        if version.root and is_only_in_working_tree and not checkout.is_tracked(version.root, path):
            notes.append(f"git does not track {path}, so both sides use it as it is.")
            return path.absolute()
        return own_file


@contextmanager
def workspace(options: GateOptions, rules: Rules) -> Iterator[Workspace]:
    """Opens the command's output folder, and a scratch folder that is removed afterwards."""
    learn_secrets_of_command(options.install or "")
    # The default is not under results/local, since that would change the working tree.
    out = options.out or Path(tempfile.mkdtemp(prefix=f"odearena-{options.command}-"))
    command_id = uuid.uuid4().hex
    about = {
        "id": command_id,
        "command": options.recorded_words,
        "versions": versions(["odearena"]),
    }
    with (
        tempfile.TemporaryDirectory(prefix="odearena-", ignore_cleanup_errors=True) as scratch,
        output(out, options.command, may_replace=options.overwrite) as opened,
    ):
        opened.start_apart()
        write_json(opened.current / opened.marker.name, about)
        yield Workspace(options, rules, opened.current, Path(scratch).resolve(), command_id)
        opened.take_over()
    tell(f"saved in {out}")


def _script_with_places(command: str, file_for: Callable[[Path], Path]) -> str:
    """The script's command with a side's own script, and its own copy of each file in the words."""
    first, *arguments = words_of(command)
    words = [first if first == "-m" else str(file_for(Path(first)))]
    for argument in arguments:
        flag, equals, value = argument.rpartition("=")
        is_file = os.path.exists(value) and not value.startswith("-")  # noqa: PTH110
        words.append(f"{flag}{equals}{file_for(Path(value))}" if is_file else argument)
    return shlex.join(words)


def _require_shared_card(base: Side, head: Side) -> None:
    """The sides are alive together, so one that finds the card busy says nothing of its code."""
    for side in (base, head):
        for row in side.run.measurements.values():
            if row.row_key.device == "gpu" and says_card_is_busy(row.worst.reason):
                raise InputError(
                    f"the {side.version.side} found the GPU busy ({row.worst.reason}); both "
                    "sides use it at once, so take it out of exclusive mode, or give --device cpu"
                )


def _loading_warnings(base: Side, head: Side) -> list[str]:
    """A warning for each file that only one side cannot load, and each unsolved reference.

    A file that neither side can load is no difference between them, so it raises InputError.
    """
    refused_by_both = base.refused.keys() & head.refused.keys()
    if refused_by_both:
        message = _as_typed(head, head.refused[min(refused_by_both)])
        if head.version.copy and "No such file" in message:
            message += "; a side has only what git does not ignore"
        raise InputError(message)
    return [
        f"On the {side.version.side}: {_as_typed(side, message)}"
        for side in (base, head)
        for message in [*side.refused.values(), *side.unsolved]
    ]


def _as_typed(side: Side, message: str) -> str:
    """The side's message, with paths as the user knows them and not as those of its clone."""
    clone = side.version.copy
    return message.replace(f"{clone}/", "") if clone else message
