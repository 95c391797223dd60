"""The options of a run."""

from dataclasses import dataclass
from typing import Any

from odearena.errors import InputError
from odearena.measure.cell import DEFAULT_TOL
from odearena.options import (
    MEMORY,
    REFERENCE_TIMEOUT,
    LongWork,
    Options,
    among,
    count,
    option,
    positive,
    several,
    tolerance,
    up_to,
)
from odearena.runner.profiles import PROFILES, SWEEP, TIME_LIMITS
from odearena.store.columns import DEVICES, DTYPES, MEASURES


@dataclass(frozen=True, kw_only=True)
class Selection(Options):
    """What to measure. `regress` takes these too."""

    profile: str = option(
        "default",
        among(PROFILES),
        f"of {', '.join(PROFILES)}; what to measure where no flag says",
        "NAME",
    )
    measure: tuple[str, ...] | None = option(
        None, several(among(MEASURES)), f"of {','.join(MEASURES)}", "NAME,..."
    )
    tol: tuple[float, ...] | None = option(
        None, several(tolerance), f"the solvers' tolerances ({DEFAULT_TOL:g})", "X,..."
    )
    sweep: bool = option(False, None, "the gradient at each --tol from 1e-3 to 1e-10")
    batch: tuple[int, ...] | None = option(
        None, several(up_to("1e6")), "sets of parameters at once (1)", "N,..."
    )
    device: str = option(
        "all", among((*DEVICES, "all")), "cpu, gpu, or all that are present", "NAME"
    )
    dtype: tuple[str, ...] | None = option(
        None, several(among(DTYPES)), f"of {','.join(DTYPES)} ({DTYPES[0]})", "NAME,..."
    )
    timeout: float = option(120.0, positive, "for each measurement", "S")
    budget: float | None = option(None, positive, "for all of a cell's measurements together", "S")
    reference_timeout: float = option(*REFERENCE_TIMEOUT)
    memory: float | None = option(*MEMORY)


@dataclass(frozen=True, kw_only=True)
class RunOptions(LongWork, Selection):
    target_error: float | None = option(
        None, tolerance, "rank a sweep by the time to this gradient error (1e-6)", "X"
    )
    repeats: int = option(1, count, "processes for each cell", "N")
    time_limit: float | None = option(
        None,
        positive,
        f"for the whole run, which --resume can finish ({TIME_LIMITS['gpu']:g} with --profile gpu)",
        "S",
    )
    share_hosts: bool = option(
        False,
        None,
        "let timed cells run at once on one machine; their rows say so",
        group="long work",
    )

    def __post_init__(self) -> None:
        if self.share_hosts and not self.scheduler and not self.workers:
            raise InputError("--share-hosts: add --workers or --scheduler")

    def of_parts(self) -> dict[str, Any]:
        """Those that were given, as fields of a Part."""
        if self.sweep and self.tol:
            raise InputError("--sweep: it chooses the tolerances itself; leave it or --tol out")
        sweep = self.sweep or (self.target_error and not self.tol and self.profile == "default")
        given = {
            "measures": self.measure or (("gradient",) if sweep else None),
            "tols": SWEEP if sweep else self.tol,
            "dtypes": self.dtype,
            "batches": self.batch,
            "budget": self.budget,
        }
        return {name: value for name, value in given.items() if value}
