"""Each backend's colour and marker, the same in every figure and table.

The colours are Okabe and Ito's and Paul Tol's, which stay apart with colour blindness. A library
has one colour, and its variants have markers that are unlike each other.
"""

import zlib
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from odearena.store.columns import YOURS, YOURS_WITH_FLAGS


class Style(NamedTuple):
    color: str
    marker: str  # Matplotlib's


_BUILT_IN = {
    "#000000": {YOURS: "X", YOURS_WITH_FLAGS: "P"},
    "#0072B2": {
        "diffrax-tsit5": "o",
        "diffrax-tsit5-forward": "^",
        "diffrax-tsit5-sensitivities": "v",
        "diffrax-dopri8-fixed": "D",
        "diffrax-dopri5-backsolve": "s",
        "diffrax-kvaerno5": "P",
        "diffrax-kvaerno5-forward": ">",
    },
    "#56B4E9": {"jax-odeint": "D"},
    "#D55E00": {
        "torchdiffeq-adjoint": "v",
        "torchdiffeq-seminorm": "d",
        "torchdiffeq-backprop": "p",
        "torchdiffeq-dopri8": "o",
        "torchdiffeq-rk4": "s",
    },
    "#E69F00": {"torchode-tsit5": "<", "torchode-tsit5-compiled": "s", "torchode-tsit5-fixed": "D"},
    "#009E73": {
        "scipy-fd": "h",
        "scipy-lsoda-fd": ">",
        "scipy-dop853-fd": "d",
        "scipy-vode-fd": "P",
    },
    "#CC79A7": {
        "casadi-cvodes": "P",
        "casadi-cvodes-adams": "^",
        "casadi-cvodes-adjoint": "D",
        "casadi-rk4": "o",
        "casadi-rk4-jit": "s",
    },
    "#117733": {
        "diffsol-bdf": "s",
        "diffsol-bdf-adjoint": "D",
        "diffsol-tsit45": "v",
        "diffsol-tsit45-adjoint": "o",
    },
    "#997700": {"heyoka-taylor": "p", "heyoka-taylor-unrolled": "^"},
    "#333333": {"numba-dopri5": "*", "numba-dop853": "^"},
    "#777777": {"cyrk-dop853": "o", "cyrk-lsoda": "d"},
    "#882255": {"pinn-jax": "s", "pinn-torch": "<"},
}
_FIXED = {
    name: Style(color, mark) for color, own in _BUILT_IN.items() for name, mark in own.items()
}
_SPARE = [Style(c, m) for m, c in product("osD^vP<>phd", ("#332288", "#999933", "#AA4499"))]


def styles_for(names: Iterable[str]) -> dict[str, Style]:
    """A backend that is not built in gets a spare style, which its name chooses."""
    styles: dict[str, Style] = {}
    taken: set[Style] = set()
    for name in sorted(set(names)):
        start = zlib.crc32(name.encode(errors="replace")) % len(_SPARE)
        spare = _SPARE[start:] + _SPARE[:start]
        styles[name] = _FIXED.get(name) or next((s for s in spare if s not in taken), spare[0])
        taken.add(styles[name])
    return styles
