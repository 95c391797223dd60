"""Writes report.html and our other pages, each as one file that loads nothing."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from odearena.base.terminal import printable
from odearena.report.document import Document, Table
from odearena.report.formats.exports import FORMATS
from odearena.report.formats.prose import pieces
from odearena.report.styles import styles_for
from odearena.store.folder import safe_name


def as_html(document: Document) -> str:
    styles = styles_for(document.backends)
    return rendered(
        files(__package__),
        document=document,
        places={section.title: k for k, section in enumerate(document.sections)},
        marks={name: k for k, name in enumerate(styles)},
        shapes=[(each.color, _outline(each.marker)) for each in styles.values()],
        formats=FORMATS.values(),
    )


def rendered(folder: Traversable, **facts: Any) -> str:
    """Renders the folder's page.html.jinja with its page.js. Its page.css follows the report's."""
    sheets = (each.joinpath("page.css").read_text("utf-8") for each in (files(__package__), folder))
    script = folder.joinpath("page.js").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda x: printable(x) if isinstance(x, str) and not isinstance(x, Markup) else x,
    )
    environment.filters |= {
        "embedded": _embedded,
        "exports": _exports,
        "prose": prose,
        "safe_name": safe_name,
    }
    return environment.from_string(folder.joinpath("page.html.jinja").read_text("utf-8")).render(
        **facts,
        style=Markup("".join(dict.fromkeys(sheets))),
        script=Markup(script),
        # The page's policy lets only this script run, whatever text might slip into it.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def prose(text: str) -> Markup:
    """A sentence as HTML, with its flags and commands set as code."""
    return Markup("").join(
        Markup("<code>{}</code>").format(piece) if is_code else piece
        for piece, is_code in pieces(printable(text))
    )


def _embedded(file: Path) -> Markup:
    return Markup(f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}")


def _exports(table: Table) -> dict[str, Any]:
    return {each.suffix: each.write(table) for each in FORMATS.values()}


@cache
def _outline(marker: str) -> str:
    """The points of a Matplotlib marker, so that the page has the very shapes of the figures."""
    from matplotlib.markers import MarkerStyle

    shape = MarkerStyle(marker)
    points = np.asarray(shape.get_path().transformed(shape.get_transform()).to_polygons()[0])
    if marker == "o":  # whose curves would be flattened too coarsely at this size
        points = np.exp(2j * np.pi * np.arange(24) / 24).view(float).reshape(-1, 2) / 2
    return " ".join(f"{x:.0f},{-y:.0f}" for x, y in points * (140 if marker == "*" else 100))
