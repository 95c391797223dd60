"""Reads all that a folder holds as one history: its stored runs, and then its tracked commits."""

from pathlib import Path

from odearena.base.errors import InputError
from odearena.gate.history.branch import latest, on_branch
from odearena.gate.history.commits import TrackedCommits
from odearena.gate.history.runs import from_runs, read_runs
from odearena.gate.history.timeline import History
from odearena.gate.rules import Rules
from odearena.store.record import read_records
from odearena.store.variables import about_added

_MOST_COMMITS = 2000  # since the work grows with the cube of their number


def read_history(folder: Path, rules: Rules) -> History:
    """What cannot be read is skipped with a note. It raises InputError if nothing can be."""
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder")
    runs, skipped_runs = read_runs(folder)
    records, skipped_records = read_records(folder)
    skipped = [*skipped_runs, *skipped_records]
    if not runs and not records:
        cause = f"{folder}: holds no run or record that can be read"
        raise InputError("; ".join([cause, *skipped[:1]]))

    history = from_runs(runs, folder, rules)
    current = on_branch(records)
    shown = latest(current, _MOST_COMMITS)
    TrackedCommits(shown, rules, history)

    history.notes += [f"Skipped {message}" for message in skipped]
    dropped = {record.head.id for record in records} - {record.head.id for record in current}
    if dropped:
        history.notes.append(f"Left out {len(dropped)} commit(s) that are no longer on the branch.")
    if len(shown) < len(current):
        history.notes.append(f"Only the latest {_MOST_COMMITS:,} tracked commits are shown.")
    added = [flag for run in runs for flag in run.added_flags()]
    added += [flag for record in shown for flag in record.added]
    history.notes += about_added(added)
    return history
