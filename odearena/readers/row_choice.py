"""Which rows each observation and each event takes. No row that matters is passed over."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from odearena.model.arrays import Array, Mask
from odearena.readers import doses
from odearena.readers.equations import Equations
from odearena.readers.events import Jump
from odearena.readers.experiments import Clocked, Logged
from odearena.readers.expression import names_in
from odearena.readers.recording import Recording
from odearena.readers.section import Section
from odearena.readers.selection import selected
from odearena.readers.table.dosing import AMOUNT
from odearena.readers.table.roles import CENSORED, OF_DOSES, OF_READINGS, STRUCK, usual_name


class RowChoice:
    """One serves all experiments, since their rows must be of the same kinds."""

    def __init__(self, observe: Section, equations: Equations) -> None:
        self._observe = observe
        self._equations = equations
        self._by_column = equations.column_jumps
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
            heeded = _heeded(each.column, entry, derived)
            self._require_alike(recording, counted, set(roles) - heeded, observe.place(name))
        return found

    def amounts(self, recording: Recording, derived: Section) -> dict[str, Array]:
        """Each event's amounts, with a gap where it does not happen."""
        found = {}
        is_dose = doses.is_dose(recording)
        is_infusion = doses.durations(recording) > 0
        is_given = np.zeros(len(is_dose), bool)
        for jump in self._by_column:
            entry = jump.entry
            amounts = recording.columns[jump.entry.text("column")]
            rows = np.ones(len(amounts), bool)
            if "where" in entry:
                rows = selected(entry, derived, recording)
            # A derived column may leave a dose out on purpose, by a 0.
            is_given |= rows & ~np.isnan(amounts)
            rows &= np.nan_to_num(amounts) != 0
            found[jump.column] = np.where(rows, amounts, np.nan)
            if "where" not in entry:
                _require_dose_rows(recording, entry, rows & ~is_dose)
            roles = {*STRUCK, *OF_DOSES} - _heeded(entry.text("column"), entry, derived)
            self._require_alike(recording, rows & is_dose, roles, entry.place())
            if (is_infused := rows & is_infusion).any():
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
        if any("where" in each.entry for each in self._by_column):
            advice = "add one for it. To leave the dose out, let that set a state to itself"
            recording.refuse(left, None, f"no event's `where` takes this dose; {advice}")
        if is_given.any():
            recording.refuse(left, None, "is a dose, but no event's column has its amount")
        if self._has_own_dosing:
            return
        # The initial state can stand for one bolus at the start.
        is_bolus = (doses.durations(recording) == 0) & (recording.role("ADDL") == 0)
        is_first = recording.role("EVID").astype(str) == "4"
        is_first[left.argmax()] |= recording.times[left.argmax()] == recording.times.min()
        advice = 'add one, as in [events] dose = { column = "AMT", set = { A = "A + dose" } }'
        recording.refuse(
            left & ~(is_bolus & is_first), "AMT", f"no event gives this dose; {advice}"
        )

    @cached_property
    def _has_own_dosing(self) -> bool:
        """Whether the model is driven by time, by listed events, or by an input of doses."""
        scope = self._equations.scope
        if "t" in scope.graph.depends_on(self._equations.model.rate_nodes):
            return True
        entries = [
            x for feed in scope.feeds if isinstance(feed, Logged) for x in feed.entries.values()
        ]
        columns = [each.text("column") for each in entries if each is not None]
        return (
            any(isinstance(feed, Clocked) for feed in scope.feeds)
            or len(self._by_column) < len(self._equations.jumps)
            or any(AMOUNT.search(name) or usual_name(name) == "RATE" for name in columns)
        )

    def _require_alike(
        self, recording: Recording, rows: Mask, roles: Collection[str], place: str
    ) -> None:
        """An entry's rows must be unflagged and of one kind in those columns."""
        for role in (name for name in recording.roles if name in roles):
            values = recording.roles[role]
            if role in (*CENSORED, *STRUCK):
                kind = "censored" if role in CENSORED else "struck out"
                advice = f'to leave such rows out, give {place} where = "{role} == 0"'
                recording.refuse(rows & values, role, f"the row is flagged as {kind}; {advice}")
            elif (labelled := rows & (values != "")).any():
                first = values[labelled.argmax()]
                advice = "set [data] group"
                if role != "ID":
                    first = self._kinds.setdefault((place, role), first)
                    label = first if str(first).isdigit() else repr(first)
                    advice = f'write one for each, as with where = "{role} == {label}"'
                cause = f"{place} would take rows with several values of it; {advice}"
                recording.refuse(labelled & (values != first), role, cause)


def _heeded(column: str, entry: Section | None, derived: Section) -> set[str]:
    """The usual names of the columns by which an entry chooses its rows or computes its values."""
    names = {column, *names_in(str(entry.entries.get("where", "")) if entry else "")}
    for name in reversed([*derived]):
        if name in names and derived.is_table(name):
            names.add(derived.table(name).text("column"))
        elif name in names:
            names.update(names_in(derived.text(name)))
    return {usual_name(name) for name in names}


def _require_dose_rows(recording: Recording, entry: Section, others: Mask) -> None:
    """An amount may be repeated down its column. `others` are the event's rows that are no dose."""
    column = entry.text("column")
    is_amount = recording.columns[column] == recording.role("AMT")
    if recording.is_dosing and AMOUNT.search(column):
        is_amount = others
    role, condition = ("EVID", "EVID == 1") if "EVID" in recording.roles else ("AMT", "AMT > 0")
    advice = f'give {entry.place()} where = "{condition}" to leave it out'
    cause = f"says that the row is no dose, but it has an amount; {advice}"
    recording.refuse(others & is_amount, role, cause)
