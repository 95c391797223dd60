"""history.html: the steps as a table, and the numbers from which the page draws its curves."""

from importlib.resources import files
from typing import Any

from odearena.base.terminal import printable
from odearena.gate.history.report import NO_STEPS, change_of, extent
from odearena.gate.history.timeline import History, Series
from odearena.gate.judge import LEVEL
from odearena.gate.rules import CHECKS
from odearena.report.formats.html import rendered
from odearena.store.columns import ERROR_OF


def as_page(history: History) -> str:
    places = {row_key: k for k, row_key in enumerate(history.rows)}
    steps = history.worst_first
    data = {
        "points": [
            {
                "name": history.name(number),
                "day": f"{point.date:%Y-%m-%d}",
                "about": printable(point.subject or point.folder or ""),
                "machine": printable(point.machine),
            }
            for number, point in enumerate(history.points)
        ],
        "groups": {check.name: check.group for check in CHECKS.values()},
        "rows": [
            {"error": ERROR_OF.get(row_key.measure), **_numbers(series, len(history.points))}
            for row_key, series in history.rows.items()
        ],
        "steps": [[places[x.row_key], x.finding.check, x.since, x.at, x.verdict] for x in steps],
    }
    known = {name for series in history.rows.values() for name in series.values}
    return rendered(
        files(__package__),
        history=history,
        extent=extent(history),
        steps=[(step, places[step.row_key], change_of(step)) for step in steps],
        no_steps=NO_STEPS,
        several=len({row_key.setting for row_key in history.rows}) > 1,
        checks=[name for name in CHECKS if name in known],
        level=f"{LEVEL:.0%}",
        data=data,
    )


def _numbers(series: Series, count: int) -> dict[str, Any]:
    def listed(values: dict[int, float]) -> list[float | None]:
        return [float(f"{values[k]:.4g}") if k in values else None for k in range(count)]

    return {
        "status": [printable(series.status.get(k, "")) for k in range(count)],
        "values": {
            name: [values.get(k) for k in range(count)]
            if CHECKS[name].group == "work"
            else listed(values)
            for name, values in series.values.items()
        },
        "ratios": {
            name: {
                part: listed({k: each[place] for k, each in ratios.items()})
                for place, part in enumerate(("value", "low", "high", "origin"))
            }
            for name, ratios in series.ratios.items()
        },
    }
