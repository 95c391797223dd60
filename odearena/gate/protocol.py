"""The messages between the gate and a side, and the one number that says which they are.

A side runs in its own Python with its own odearena, which may be of another commit than the gate's.
It is started as `python -m odearena.cli.side REQUEST`, and each later message is a line of JSON.

    to the side                     from the side
    the SideRequest                 the SidePlan, or {error}
    {rows, with_costs, is_cold}     any number of the next two, and then {} when those rows are done
    {}, which gives it its turn     {row, progress}, after which it waits for its turn
                                    {row, outcome}

`rows` and `row` are places in the plan's rows, and the rows of one order share a process. Unless
the order `is_cold`, no first call is timed, and its rows may be of several problems. The gate gives
such an order only if both plans say that they `reuse`.
"""

from typing import Any, NotRequired, TypedDict

from odearena.base.errors import InputError

SIDE_MODULE = "odearena.cli.side"
# Raise this when a message changes its meaning. It travels under the key "definition", which must
# never change, since each end finds the other's number there.
PROTOCOL = 3


class SideJob(TypedDict):
    """What a side is to measure."""

    words: list[str]  # the flags of an `odearena run`
    # These three take the place of those among the words, and name the side's own files.
    problems: list[str]
    backends: list[str]
    network: str | None
    core_file: str  # through which the two sides' workers agree on the core that they share


class SideRequest(SideJob):
    """The argument with which a side is started."""

    definition: int  # the gate's PROTOCOL
    name: str  # of the side, for messages
    logs: str  # the folder for its workers' logs
    first_core: int  # on which it starts a worker


class SidePlan(TypedDict):
    """A side's first message."""

    definition: int  # the side's PROTOCOL
    about: dict[str, Any]  # the content of its run.json
    rows: list[dict[str, Any]]  # the identity of each row that it can measure
    # Why it cannot load a problem or a backend, by its place among the problems and then backends.
    # A script has the place −1.
    refused: list[tuple[int, str]]
    unsolved: list[str]  # a message for each reference that it could not solve
    inputs: NotRequired[list[str]]  # the files that it has read
    reuse: NotRequired[bool]  # whether it takes orders for warm times alone


def refusal(side: str, side_protocol: int | None, gate_protocol: int | None) -> InputError:
    """The error for a side that does not speak the gate's protocol. None stands for no number."""
    of_side = f"speaks protocol {side_protocol}" if side_protocol else "is too old"
    of_gate = f"speaks protocol {gate_protocol}" if gate_protocol else "is too old"
    if (side_protocol or 0) > (gate_protocol or 0):
        advice = "run the command with that side's odearena"
    else:
        advice = "name a later commit, or upgrade or uninstall the odearena in that side's Python"
    return InputError(
        f"{side} cannot be measured: its odearena {of_side}, and the gate {of_gate}; {advice}"
    )
