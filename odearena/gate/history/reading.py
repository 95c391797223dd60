"""All that a folder holds as one history: its stored runs, and then its tracked commits."""

from pathlib import Path

from odearena.base.errors import InputError
from odearena.gate.history.commits import Tracked, latest, on_branch
from odearena.gate.history.runs import from_runs, read_runs
from odearena.gate.history.timeline import History
from odearena.gate.rules import Rules
from odearena.store.record import read_records
from odearena.store.variables import about_added

_MOST_COMMITS = 2000  # since the work grows with the cube of their number


def read_history(folder: Path, rules: Rules) -> History:
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder")
    (runs, unread_runs), (records, unread) = read_runs(folder), read_records(folder)
    skipped = [*unread_runs, *unread]
    if not runs and not records:
        cause = f"{folder}: holds no run or record that can be read"
        raise InputError("; ".join([cause, *skipped[:1]]))
    history = from_runs(runs, folder, rules)
    Tracked(kept := latest(own := on_branch(records), _MOST_COMMITS), rules, history)
    history.notes += [f"Skipped {message}" for message in skipped]
    if dropped := len({x.head.id for x in records} - {x.head.id for x in own}):
        history.notes.append(f"Left out {dropped} commit(s) that are no longer on the branch.")
    if len(kept) < len(own):
        history.notes.append(f"Only the latest {_MOST_COMMITS:,} tracked commits are shown.")
    added = [flag for run in runs for flag in run.added_flags()]
    history.notes += about_added([*added, *(flag for each in kept for flag in each.added)])
    return history
