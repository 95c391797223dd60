"""What a library compiles, described so that it can be made later or written into a program."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class Lazy:
    """Holds what `make()` gives, and calls that only when the `value` is first needed.

    A closure or a library's compiled object cannot be exported, but a Lazy that makes one can.

    Attributes:
        make: For an export, it is a `functools.partial` of a top-level function, whose arguments
            are data.
    """

    make: Callable[[], Any]

    @cached_property
    def value(self) -> Any:
        return self.make()
