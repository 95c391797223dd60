"""The options of `export`."""

from dataclasses import dataclass
from pathlib import Path

from odearena.execution.cores import Threads
from odearena.measures.cell import DEFAULT_TOL
from odearena.options.shared import (
    CALL,
    FILE,
    OVERWRITE,
    REFERENCE_TIMEOUT,
    SCRIPT,
    SCRIPT_TIMEOUT,
    SECONDS,
    THREADS,
    TOLERANCE,
    Option,
    Options,
    of_limits,
    of_output,
    of_solver,
    one_of,
    option,
)
from odearena.store.columns import DEVICES, DTYPES

DEFAULT_FILE = "fit.py"
DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Which program to write, and how to check it."""

    script: str | None = option(*SCRIPT)
    call: int = option(*CALL)
    script_timeout: float = option(*SCRIPT_TIMEOUT)
    out: Path = of_output(FILE, "the program to write", Path(DEFAULT_FILE))
    overwrite: bool = option(*OVERWRITE._replace(about="replace that file if it exists"))
    tol: float | None = of_solver(
        TOLERANCE, f"the solver's tolerance (default: {DEFAULT_TOL:g}, or the script's)"
    )
    device: str = of_solver(one_of(DEVICES), "where the program runs", "cpu")
    dtype: str | None = of_solver(
        one_of(DTYPES), "the precision (default: float64, or the script's)"
    )
    threads: Threads | None = of_solver(
        THREADS, "the cores that it uses (default: 1; on a GPU, all)"
    )
    check: bool = option(None, "check the program against the reference before writing", True)
    timeout: float = of_limits(SECONDS, "the time limit for that check", DEFAULT_TIMEOUT)
    reference_timeout: float = option(*REFERENCE_TIMEOUT)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """An export fits nothing, so it takes only the solver's among the shared options."""
        shared = Options.declared()
        own = {name: each for name, each in super().declared().items() if name not in shared}
        return own | {name: shared[name] for name in ("max_steps", "stock")}
