"""The cells and the tasks of a script, which the runner handles as it does a problem's."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from odearena.calls.script import Script
from odearena.catalog.backend_ref import BackendRef, BackendSources
from odearena.measures.cell import CellOf
from odearena.measures.references import References
from odearena.programs import runtime
from odearena.programs.contract import Plugin, Settings
from odearena.reference.survey import Survey
from odearena.store.columns import DEFINITION, MEASURES, YOURS, YOURS_WITH_FLAGS

# From this many steps for stability on, an explicit method is not worth trying.
STIFF_STEPS = 10_000
# In float32, a tighter tolerance asks for no more than this one does.
FINEST = {"float32": 1e-7, "float64": 0.0}
_DESCRIPTIONS = {
    YOURS: "the script's own call",
    YOURS_WITH_FLAGS: "the script's own call, with the flags that odearena gives JAX",
}


@dataclass(frozen=True, kw_only=True)
class OwnCall(BackendRef):
    """The script's own call in the place of a backend. Its code travels with the script."""

    @classmethod
    def of_script(cls, script: Script, name: str = YOURS) -> "OwnCall":
        return cls(
            name=name,
            description=_DESCRIPTIONS[name],
            framework=script.call.framework,
            requires=(script.call.library,),
            source="",
            file=Path(),
            is_network=False,
            stiff=True,  # so that no failure of it is put down to stiffness
            is_baseline=False,
        )

    def load(self) -> Plugin:
        return self

    def sources(self) -> BackendSources:
        return BackendSources({}, [])


@dataclass(frozen=True, kw_only=True)
class ScriptCell(CellOf[Script]):
    """One way to make a script's call. `tol` is its rtol.

    Attributes:
        stage: Cells of one stage take turns. The script's own call is in the first.
        follows_yours: Its target becomes the error of the script's own call, if that is right.
    """

    stage: int = 0
    follows_yours: bool = False

    @property
    def judged_tol(self) -> float:
        return max(super().judged_tol, FINEST[self.dtype])

    @property
    def is_own_call(self) -> bool:
        return isinstance(self.backend, OwnCall)

    @property
    def takes_function(self) -> bool:
        """Whether the backend solves the script's own function, and not the graph of it."""
        return bool(self.backend.spelling) and self.backend.framework == self.problem.call.framework

    @property
    def variables(self) -> dict[str, str]:
        """Those that its worker starts with. The script's own call gets no flag for speed."""
        own = dict(self.problem.call.variables)
        framework = self.backend.framework
        if self.backend.name == YOURS and self.is_own_call:
            return own | runtime.for_cold_calls(framework)
        kept = own if framework == self.problem.call.framework else {}
        flags = kept.get("XLA_FLAGS")
        return kept | runtime.environment(framework, self.device, stock=self.stock, flags=flags)

    @property
    def step_limit(self) -> int:
        return self.max_steps or STIFF_STEPS + 10 * self.problem.call.times.shape[1]

    def settings(self) -> Settings:
        """What a backend is built with. Its atol keeps the script's proportion to its rtol."""
        rtol, atol = self.problem.tolerances
        return Settings(
            rtol=self.tol,
            atol=float(f"{atol * self.tol / rtol:.6g}"),
            max_steps=self.step_limit,
            device=self.device,
            dtype=self.dtype,
        )


class ScriptTask(NamedTuple):
    """One row of a script. Its measure is "gradient" or "solve"."""

    cell: ScriptCell
    measure: str

    def obstacle(self) -> str:
        """Says why the row cannot be measured. It is empty if it can be."""
        cell = self.cell
        if cell.backend.is_network:
            return "a network solves no ODE, so it cannot stand in for the script's call"
        if cell.is_own_call or cell.takes_function or cell.problem.graph:
            return ""
        return f"the script's field {cell.problem.kept_out}"

    def why_unscored(self, references: References) -> str:
        return references.why_missing((), batch=1)

    @property
    def place(self) -> tuple[bool, float, int]:
        """Sorts a process's tasks, and says which tasks of different processes take turns."""
        return False, self.cell.stage, MEASURES.index(self.measure)

    @property
    def tuned_by(self) -> str:
        """The measure whose error decides its tolerance."""
        return self.measure

    def identity(self) -> dict[str, Any]:
        """The columns that say what was measured, with a key that covers all the settings."""
        cell = self.cell
        call = cell.problem.call
        has_fixed_steps = cell.is_own_call and not call.tolerances
        columns: dict[str, Any] = {
            "problem": cell.problem.name,
            "backend": cell.backend.name,
            "measure": self.measure,
            "device": cell.device,
            "dtype": cell.dtype,
            "tol": None if cell.target else cell.tol,
            "atol": None if has_fixed_steps or cell.target else cell.settings().atol,
            "batch": 1,
            "parameters": call.parameter_count,
            "kind": "solver",
            "max_steps": None if cell.is_own_call else cell.step_limit,
            "problem_digest": cell.problem.digest(),
            "definition": DEFINITION,
            "threads": None if cell.threads == "all" else cell.threads,
            "is_script": True,
        }
        if cell.target and not cell.follows_yours:
            columns["target_error"] = cell.target
        if cell.is_variant:
            columns["variant"] = cell.variant
        key = hashlib.sha256(repr((columns, cell.stock)).encode()).hexdigest()[:16]
        return columns | {"key": key, "experiments": call.members, "states": call.state_count}


def references_of(script: Script) -> References:
    """What the runner must know of the script's reference, which was solved when it was loaded."""
    is_stiff = script.explicit_steps > STIFF_STEPS
    survey = Survey(float(script.call.peaks.max()), is_stiff, steps=0, switches_move=False)
    return References(survey, failures={"guess": script.failure} if script.failure else {})
