"""Writes history.html: the steps as a table, and the numbers from which it draws its curves."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from odearena.base.terminal import printable
from odearena.gate.history.report import NO_STEPS, change_of, extent
from odearena.gate.history.timeline import History, Series, TrackedRatio
from odearena.gate.rules import CHECKS
from odearena.gate.verdict import LEVEL
from odearena.report.formats.html import rendered
from odearena.store.columns import ERROR_OF


def as_page(history: History) -> str:
    place_of = {row_key: place for place, row_key in enumerate(history.rows)}
    steps = history.worst_first
    count = len(history.snapshots)
    # page.js reads this.
    data = {
        "points": [
            {
                "name": history.name(number),
                "day": f"{snapshot.date:%Y-%m-%d}",
                "about": printable(snapshot.subject or snapshot.folder or ""),
                "machine": printable(snapshot.machine),
            }
            for number, snapshot in enumerate(history.snapshots)
        ],
        "groups": {check.name: check.group for check in CHECKS.values()},
        "rows": [
            {"error": ERROR_OF.get(row_key.measure), **_curves(series, count)}
            for row_key, series in history.rows.items()
        ],
        "steps": [
            [place_of[step.row_key], step.finding.check, step.since, step.at, step.verdict]
            for step in steps
        ],
    }
    measured_checks = {name for series in history.rows.values() for name in series.values}
    return rendered(
        files(__package__),
        history=history,
        extent=extent(history),
        steps=[(step, place_of[step.row_key], change_of(step)) for step in steps],
        no_steps=NO_STEPS,
        shows_settings=history.has_several_settings,
        checks=[name for name in CHECKS if name in measured_checks],
        level=f"{LEVEL:.0%}",
        data=data,
    )


def _curves(series: Series, count: int) -> dict[str, Any]:
    """A row's statuses, values and ratios, each as a list with an entry for every snapshot."""

    def in_full(values: Mapping[int, float]) -> list[float | None]:
        return [values.get(number) for number in range(count)]

    def rounded(values: Mapping[int, float]) -> list[float | None]:
        return in_full({number: float(f"{value:.4g}") for number, value in values.items()})

    def by_field(ratios: Mapping[int, TrackedRatio]) -> dict[str, list[float | None]]:
        return {
            field: rounded({number: getattr(ratio, field) for number, ratio in ratios.items()})
            for field in TrackedRatio._fields
        }

    return {
        "status": [printable(series.status.get(number, "")) for number in range(count)],
        "values": {
            name: in_full(values) if CHECKS[name].group == "work" else rounded(values)
            for name, values in series.values.items()
        },
        "ratios": {name: by_field(ratios) for name, ratios in series.ratios.items()},
    }
