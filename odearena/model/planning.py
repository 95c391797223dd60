"""What a reader keeps of a problem, so that its experiments can run at other times and inputs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from odearena.model.arrays import Array
from odearena.model.experiment import Design, Experiment


class Request(NamedTuple):
    """What a simulation should do otherwise than the recorded experiments did.

    Attributes:
        times: The times of its rows, or None for those of the data.
        inputs: The new inputs as the user gave them, or None if there are none.
        is_choice: Whether the user named the experiments. If not, a table of inputs may choose.
    """

    times: Array | None
    inputs: object
    is_choice: bool


class Plan(NamedTuple):
    """One experiment as it is to be simulated.

    Attributes:
        design: Its start, its inputs and the times at which it is read. Its weights are unused.
        times: Those times as the user knows them. A steady state, for one, is at infinity.
        notes: What had to be assumed about the inputs.
    """

    design: Design
    times: Array
    notes: Sequence[str] = ()


class Planner(Protocol):
    """Lays a problem's experiments out again, by the rules of the format that it was read from."""

    def plans(self, experiments: Sequence[Experiment], request: Request) -> list[Plan]:
        """Plans those experiments, or raises InputError with the cause."""
