"""A script's workload: its captured call, with its graph and its reference where it has them."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from odearena.base.errors import InputError, NoReferenceError, UnsupportedError, one_line
from odearena.base.inputs import collected_inputs
from odearena.base.terminal import tell
from odearena.calls.call import Call
from odearena.calls.capture import call_in_function, call_in_script, name_of
from odearena.calls.graph import GraphOfCall, graph_of
from odearena.calls.replay import Float64Field, framework_of
from odearena.calls.right import RightAnswer, right_answer, sample_of
from odearena.calls.survey import explicit_steps, surveyed
from odearena.execution.connection import Connection, report_progress
from odearena.execution.cores import thread_variables
from odearena.execution.limits import Limits
from odearena.execution.worker import Worker, WorkerFailure
from odearena.execution.worker import call as in_worker
from odearena.model.arrays import Array
from odearena.readers.bounded_graph import TooLargeError
from odearena.readers.tracing.errors import UntraceableError
from odearena.reference.time_limit import limited_to
from odearena.store.provenance import digest

# The seconds for which a fair reference is made better, for a run's sample and for all members.
_PATIENCE_S = {False: 30.0, True: 90.0}
# The tolerances that may stand for fixed steps, by the precision.
_TIGHTEST = {"float32": 1e-6, "float64": 1e-10}
_LOOSEST = 1e-3
_VARIABLES = thread_variables(1) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # of the workers


@dataclass(frozen=True, eq=False, repr=False)
class Script:
    """A solver call that `odearena.capture` has taken from a program. `run` and `export` take it.

    `gradient` and `start_gradient` are the reference's, and `notes` is for you to read. Its other
    attributes are internal.

    Attributes:
        name: The name that tables show for it.
        source: The words after --script that capture it again, if it came from a file.
        number: Which of the program's calls it is.
        graph: Its field in the graph, or None if `kept_out` says why the graph cannot hold it.
        right: The reference, or None if `failure` says why there is none.
        explicit_steps: About how many steps an explicit method needs to stay stable.
        reference_timeout: The seconds that its reference may take.
        files: The files that it was captured from, which no output may replace.
    """

    name: str
    call: Call
    source: str = ""
    number: int = 1
    graph: GraphOfCall | None = None
    kept_out: str = ""
    right: RightAnswer | None = None
    failure: str = ""
    explicit_steps: float = 0.0
    reference_timeout: float = math.inf
    files: tuple[Path, ...] = ()

    def __repr__(self) -> str:
        return f"<Script {self.name!r}: {self.description}>"

    @property
    def notes(self) -> tuple[str, ...]:
        """What odearena has had to assume or change in taking the call."""
        return self.call.notes

    @property
    def gradient(self) -> dict[str, NDArray[Any]]:
        """The reference's gradient of the script's loss by each of the field's parameters."""
        return self._gradients(slice(len(self.call.parameters)))

    @property
    def start_gradient(self) -> dict[str, NDArray[Any]]:
        """The reference's gradient by each part of the start, if the script takes that gradient."""
        return self._gradients(slice(len(self.call.parameters), None))

    def _gradients(self, which: slice) -> dict[str, NDArray[Any]]:
        if not self.call.mode:
            return {}
        parts = self.call.split(self.of_all_members.gradient)
        names = [leaf.name for leaf in self.call.arguments]
        return dict(zip(names[which], parts[which], strict=True))

    @cached_property
    def of_all_members(self) -> RightAnswer:
        """The reference of the whole batch. Raises NoReferenceError if there is none."""
        whole = self
        if self.right and len(self.right.members) < self.call.members:
            whole = _examined(self, of_all_members=True)
        if whole.right is None:
            raise NoReferenceError(whole.failure)
        return whole.right

    @property
    def description(self) -> str:
        call = self.call
        settings = "fixed steps"
        if call.tolerances:
            settings = "rtol {:g}, atol {:g}".format(*call.tolerances)
        sizes = [_counted(call.state_count, "state"), _counted(call.times.shape[1], "time")]
        if call.batching:
            sizes.insert(0, f"a batch of {call.members:,}")
        if call.mode:
            sizes.append(_counted(call.parameter_count, "parameter"))
        return f"{call.method} on {call.place} ({settings}, {call.dtype}; {', '.join(sizes)})"

    @cached_property
    def tolerances(self) -> tuple[float, float]:
        """The rtol and the atol of the backends that are set against the call.

        They are the script's own. For fixed steps, they follow from the error that those make.
        """
        call = self.call
        size = float(call.peaks.max())
        if call.tolerances:
            rtol, atol = (float(f"{tolerance:.6g}") for tolerance in call.tolerances)
            return rtol or float(f"{atol / size:.1g}"), atol
        error = self.solution_error if self.right else _LOOSEST
        error = min(max(error, _TIGHTEST[call.dtype]), _LOOSEST) if error >= 0 else _LOOSEST
        exponent = math.floor(math.log10(error) + 1e-9)
        smaller_by = min(round(math.log10(size)), 0)
        return float(f"1e{exponent}"), float(f"1e{exponent + smaller_by}")

    @property
    def solution_error(self) -> float:
        """The error of the states that the script itself computed."""
        assert self.right is not None
        return self.right.states.error(self.call.by_member(self.call.states)[:, self.right.members])

    def digest(self) -> str:
        """A hash of the call's numbers and settings, and of the field's values by its solution."""
        call = self.call
        arrays = [call.point, call.flat_start, call.times, *call.states, *call.cotangent]
        return digest(call.method, call.tolerances, call.dtype, dict(call.variables), arrays)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def load_script(
    program: str | Callable[[], object],
    number: int,
    timeout: float,
    reference_timeout: float,
    *,
    of_all_members: bool = False,
) -> Script:
    """Captures the call of that number from a script's command or a function, and examines it."""
    with collected_inputs() as inputs:
        if isinstance(program, str):
            name = name_of(program)
            call = call_in_script(program, number, timeout)
        else:
            name = getattr(program, "__name__", "function").strip("<>")
            call = call_in_function(program, name, number, timeout)
    source = program if isinstance(program, str) else ""
    files = tuple(inputs.values())
    script = Script(name, call, source, number, reference_timeout=reference_timeout, files=files)
    tell(f"{name}: captured {call.method} on {call.place}")
    return _if_faithful(_examined(script, of_all_members=of_all_members))


def _if_faithful(script: Script) -> Script:
    """Takes the reference away if the copy of the call is not the call that the script made.

    The reference comes from the copy too. So a copy that had lost something would agree with the
    reference, and the script's own solution would not.
    """
    right = script.right
    if right is None or script.solution_error <= max(10 * script.tolerances[0], 1e-4):
        return script
    limits = Limits(script.reference_timeout, None)
    try:
        states = in_worker(partial(_states_of_copy, script.call), limits, variables=_VARIABLES)
    except WorkerFailure:  # which the row of the script's own call will show
        return script
    if right.states.error(states[:, right.members]) >= script.solution_error / 10:
        return script
    cause = (
        f"a copy of the call gives another solution than the script's did, by "
        f"{script.solution_error:.0e}, so the field depends on something that it does not hold, "
        "such as the global state of an installed package"
    )
    return replace(script, right=None, failure=cause)


def _states_of_copy(call: Call) -> Array:
    framework = framework_of(call)
    framework.apply_flags(call)
    return np.asarray(framework.own_call(call, 1.0).states(call.point), float)


def _examined(script: Script, *, of_all_members: bool) -> Script:
    """Has a worker find out all else. What it had found before any crash or hang is kept."""
    limits = Limits(script.reference_timeout + 60, None)
    target = partial(_examine, script, of_all_members)
    report = lambda news: tell(f"{script.name}: {news}")  # noqa: E731
    script = replace(script, right=None)
    with Worker(target, limits, variables=_VARIABLES, on_progress=report) as worker:
        while script.right is None:
            try:
                script = worker.receive()
            except WorkerFailure as failure:
                cause = f"its worker was lost: {failure.explained.partition('; raise')[0]}"
                kept_out = script.kept_out or f"was not traced, since {cause}"
                script = replace(script, failure=cause, kept_out="" if script.graph else kept_out)
            if script.failure:
                break
    return script


def _examine(script: Script, of_all_members: bool, parent: Connection) -> None:
    """The worker's target. It sends the script again whenever it knows more of it."""
    try:
        field = surveyed(script.call)
        script = replace(script, call=field.call, explicit_steps=explicit_steps(field))
    except Exception as error:  # whatever the user's field raises
        cause = _cause_of(error)
        parent.send(replace(script, failure=cause, kept_out="could not be evaluated in float64"))
        return
    parent.send(script)

    script = _with_graph(script, field)
    parent.send(script)

    call = script.call
    members = np.arange(call.members) if of_all_members else sample_of(call)
    patience = min(_PATIENCE_S[of_all_members], script.reference_timeout / 2)
    try:
        with limited_to(script.reference_timeout, report_progress), np.errstate(all="ignore"):
            right = right_answer(field, members, script.graph, script.explicit_steps, patience)
    except Exception as error:
        parent.send(replace(script, failure=_cause_of(error)))
    else:
        parent.send(replace(script, right=right))


def _with_graph(script: Script, field: Float64Field) -> Script:
    try:
        graph = graph_of(script.name, field)
    except (UntraceableError, UnsupportedError) as error:
        return replace(script, kept_out=str(error))
    except TooLargeError as error:
        return replace(script, kept_out=f"is too large for the graph: {error.cause}")
    except Exception as error:  # whatever the user's field raises on traced values
        traceback.print_exception(error)
        return replace(script, kept_out=f"cannot be traced: {one_line(error)}")
    # The survey has only tried some times, and a pulse may lie between those.
    return replace(script, graph=graph, call=replace(script.call, uses_time=graph.uses_time))


def _cause_of(error: Exception) -> str:
    if isinstance(error, NoReferenceError | InputError):
        return str(error)
    traceback.print_exception(error)
    return f"the script's field fails on a copy in float64: {one_line(error)}"
