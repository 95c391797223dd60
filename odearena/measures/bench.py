"""What the trials of one process share."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from odearena.measures.references import References
from odearena.store.measurement import Outcome

WARM_S = 1.0


@dataclass
class Bench:
    references: References
    fresh_process: bool = False
    warm_s: float = field(default_factory=lambda: WARM_S)  # that a trial's warm rounds should fill
    deadline: float = math.inf  # of the trial in hand, by perf_counter
    built: dict[str, Any] = field(default_factory=dict)  # by measure, at the first tolerance
    with_costs: bool = True  # memory and counts, which one process of several need not repeat
    is_further: bool = False  # its rows have their verdicts, and only their times are wanted
    gradients: dict[float, Any] = field(default_factory=dict)  # what was built for them, by tol
    # Lets another process have the machine. It is told the share of the rounds done, and any news.
    give_way: Callable[[float, str], None] | None = None
    # Is given the row as it stands, before a second look at it that may hang or crash.
    keep: Callable[[Outcome], None] | None = None
    # The answers of those looks, which the rows of a sweep share.
    tighter: dict[tuple[str, float, Hashable], Any] = field(default_factory=dict)
    least_errors: dict[str, float] = field(default_factory=dict)  # of its rows so far, by measure
