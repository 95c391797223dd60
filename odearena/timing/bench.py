"""What the trials of one process share."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from odearena.measures.builders import Built
from odearena.measures.references import References
from odearena.store.measurement import Outcome

WARM_S = 1.0

# What a trial can ask of the references: the needs that have waited, or their full accuracy.
Wish = Literal["waiting", "tighter"]


@dataclass
class EarlierRows:
    """What the rows of one measure leave for those at the later tolerances of a sweep.

    Attributes:
        exist: A row of this measure has got as far as building its backend.
        first_objective: The objective of an earlier row, which may lend what it has compiled.
        objectives: The objective at each tolerance. Only a further set keeps these.
        answers: Those that second looks and closer looks have had from the backend.
        least_error: The least error of any of the rows.
    """

    exist: bool = False
    first_objective: Built | None = None
    objectives: dict[float, Built] = field(default_factory=dict)
    answers: dict[Hashable, object] = field(default_factory=dict)
    least_error: float = math.inf


@dataclass
class Bench:
    """The circumstances of a process's trials on one problem.

    Attributes:
        references: The right answers for the process's problem.
        fresh_process: The process has served no other backend, so its first calls are cold.
        warm_s: The seconds that a trial's warm rounds should fill.
        deadline: When the trial in hand must end, by `perf_counter`.
        with_costs: Memory and work are counted, and the checks are thorough. Of a row's several
            processes, only one needs to do that.
        is_further: The process is of a further set. Its rows have their statuses already, and only
            their times are wanted.
        is_warm_only: No first call is timed either. All that precedes a trial's rounds may then
            run beside other work.
        give_way: Lets another process have the machine. It is told the share of the rounds that is
            done, and any news for the user.
        keep: Is given the row as it stands, before a second look at it that may hang or crash.
        ask: Has the runner do more for the references, and returns when they have been replaced.
        earlier: What earlier rows have left, by the name of their measure.
    """

    references: References
    fresh_process: bool = False
    warm_s: float = field(default_factory=lambda: WARM_S)
    deadline: float = math.inf
    with_costs: bool = True
    is_further: bool = False
    is_warm_only: bool = False
    give_way: Callable[[float, str], None] | None = None
    keep: Callable[[Outcome], None] | None = None
    ask: Callable[[Wish], None] | None = None
    earlier: dict[str, EarlierRows] = field(default_factory=lambda: defaultdict(EarlierRows))
