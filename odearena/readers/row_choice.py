"""Which rows each observation and each event takes. No row that matters is passed over."""

from collections.abc import Collection

import numpy as np

from odearena.model.arrays import Array, Mask
from odearena.readers import doses
from odearena.readers.equations import Equations
from odearena.readers.events import Jump
from odearena.readers.experiments import Steady
from odearena.readers.expression import names_in
from odearena.readers.recording import Recording
from odearena.readers.section import Section
from odearena.readers.selection import selected
from odearena.readers.table.dosing import CENSORED, OF_DOSES, OF_READINGS, STRUCK


class RowChoice:
    """One serves all experiments, since their rows must be of the same kinds."""

    def __init__(self, observe: Section, equations: Equations) -> None:
        self._observe = observe
        self._equations = equations
        self._by_column = [each for each in equations.jumps if "column" in each.entry]
        self._kinds: dict[tuple[str, str], object] = {}  # the first CMT, say, of each entry
        self.infused: dict[str, Jump] = {}

    def readings(self, recording: Recording, derived: Section) -> dict[str, Array]:
        """Each observation's readings, with a gap in the rows that are not its own."""
        found = {}
        observe = self._observe
        pairs = zip(self._equations.model.columns, self._equations.observations, strict=True)
        for name, each in pairs:
            values = recording.columns[each.column]
            rows = ~recording.no_reading & ~np.isnan(values)
            if each.selection:
                rows &= selected(each.selection, derived, recording)
            found[name] = np.where(rows, values, np.nan)
            entry = observe.table(name) if observe.is_table(name) else None
            counted = rows & recording.counted & ~np.isin(values, each.missing)
            roles = (*CENSORED, *STRUCK, *OF_READINGS)
            self._require_alike(recording, counted, roles, observe.place(name), entry, derived)
        return found

    def amounts(self, recording: Recording, derived: Section) -> dict[str, Array]:
        """Each event's amounts, with a gap where it does not happen."""
        found = {}
        is_dose = doses.is_dose(recording)
        is_given = np.zeros(len(is_dose), bool)
        for jump in self._by_column:
            entry, amounts = jump.entry, recording.columns[jump.entry.text("column")]
            rows = np.ones(len(amounts), bool)
            if "where" in entry:
                rows = selected(entry, derived, recording)
            # A derived column may leave a dose out on purpose, by a 0.
            is_given |= rows & ~np.isnan(amounts)
            rows &= np.nan_to_num(amounts) != 0
            found[jump.column] = np.where(rows, amounts, np.nan)
            recording.refuse(
                rows & ~is_dose & (amounts == recording.role("AMT")) & ("where" not in entry),
                "EVID",
                f"says that the row is no dose, but it has an amount; give {entry.place()} where "
                '= "EVID == 1" to leave it out',
            )
            roles = (*STRUCK, *OF_DOSES)
            self._require_alike(recording, rows & is_dose, roles, entry.place(), entry, derived)
            if (is_infused := rows & (doses.durations(recording) > 0)).any():
                self._infuse(jump, recording, is_infused)
        self._require_given(recording, is_dose & (recording.role("AMT") != 0), is_given)
        return found

    def _infuse(self, jump: Jump, recording: Recording, rows: Mask) -> None:
        if jump.gains is None:
            raise jump.entry.error(
                "set",
                f"{recording.name}, line {recording.lines[rows.argmax()]}, is an infusion, so "
                f'each state must gain a multiple of the amount, as in "A + F*{jump.name}"',
            )
        self.infused[jump.name] = jump

    def _require_given(self, recording: Recording, is_dose: Mask, is_given: Mask) -> None:
        """Each dose needs an event, unless the problem gives the doses in a way of its own."""
        left = is_dose & ~is_given
        if not left.any():
            return
        if is_given.any() or any("where" in each.entry for each in self._by_column):
            advice = "add one for it. To leave the dose out, let that set a state to itself"
            recording.refuse(left, None, f"no event's `where` takes this dose; {advice}")
        scope, model = self._equations.scope, self._equations.model
        is_driven = "t" in scope.graph.depends_on(model.rate_nodes)
        if is_driven or not all(isinstance(feed, Steady) for feed in scope.feeds):
            return
        # The initial state can stand for one bolus at the start.
        is_bolus = (doses.durations(recording) == 0) & (recording.role("ADDL") == 0)
        is_reset = recording.role("EVID").astype(str) == "4"
        is_first = (recording.times == recording.times.min()) | is_reset
        advice = 'add one, as in [events] dose = { column = "AMT", set = { A = "A + dose" } }'
        recording.refuse(
            left & ~(is_bolus & is_first), "AMT", f"no event gives this dose; {advice}"
        )

    def _require_alike(
        self,
        recording: Recording,
        rows: Mask,
        roles: Collection[str],
        place: str,
        entry: Section | None,
        derived: Section,
    ) -> None:
        """An entry's rows must be unflagged and of one kind, unless it has looked at the column."""
        if not rows.any() or recording.roles.keys().isdisjoint(roles):
            return
        texts = [*derived.entries.values(), entry.entries.get("where", "") if entry else ""]
        known = {name.upper() for text in texts for name in names_in(str(text))}
        for role in (name for name in roles if name in recording.roles.keys() - known):
            values = recording.roles[role]
            if role in (*CENSORED, *STRUCK):
                kind = "censored" if role in CENSORED else "struck out"
                advice = f'to leave such rows out, give {place} where = "{role} == 0"'
                recording.refuse(rows & values, role, f"the row is flagged as {kind}; {advice}")
            elif (labelled := rows & (values != "0")).any():
                first = values[labelled.argmax()]
                advice = "set [data] group"
                if role != "ID":
                    first = self._kinds.setdefault((place, role), first)
                    label = first if str(first).isdigit() else repr(first)
                    advice = f'write one for each, as with where = "{role} == {label}"'
                cause = f"{place} would take rows with several values of it; {advice}"
                recording.refuse(labelled & (values != first), role, cause)
