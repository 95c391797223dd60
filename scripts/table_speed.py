"""How the time and memory of reading a table grow with its rows, in each layout; and how soon a
table over a limit is refused. Each figure is the least of three tries, taken in turns.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import odearena
from odearena.readers import limits

MODEL = {"parameters": {"k": {"guess": 1}}, "states": {"y": {"initial": 2, "rate": "-k*y"}}}
KINDS = [{"model": "y", "where": "DVID == 1"}, {"model": "2*y", "where": "kind == 'b'"}]


def rows(count: int, form: Callable[[int], str]) -> str:
    return "".join(f"{form(k)}\n" for k in range(count))


def stacked(n: int) -> str:
    return "".join(f"Read {x}\n\nt,{x},y\n{rows(n // 2, lambda k: f'{k},30,1.5')}\n" for x in "ab")


# The file for a number of rows, the keys of [data], and [observe].
LAYOUTS: dict[str, tuple[Callable[[int], str], dict[str, Any], dict[str, Any]]] = {
    "plain": (lambda n: "t,y\n" + rows(n, lambda k: f"{k},1.5"), {"time": "t"}, {"y": "y"}),
    "stacked": (stacked, {"time": "t", "table": 2}, {"y": "y"}),
    "transposed": (
        lambda n: f"t,{','.join(map(str, range(n)))}\nx{',1' * n}\ny{',1.5' * n}\n",
        {"time": "t", "transpose": True},
        {"y": "y"},
    ),
    "long": (
        lambda n: "t,DV,DVID,kind\n" + rows(n, lambda k: f"{k // 2},1.5,{1 + k % 2},{'ab'[k % 2]}"),
        {"time": "t"},
        {"DV": KINDS},
    ),
    "dosed": (
        lambda n: "t,y,MDV\n" + rows(n, lambda k: f"{k},1.5,{int(k % 4 == 0)}"),
        {"time": "t"},
        {"y": "y"},
    ),
    "no times": (lambda n: "y\n" + rows(n, lambda _: "1.5"), {"interval": 0.5}, {"y": "y"}),
}


def seconds(layout: str, file: Path) -> float:
    _, data, observe = LAYOUTS[layout]
    began = time.perf_counter()
    odearena.load(MODEL | {"data": data, "observe": observe}, file)
    return time.perf_counter() - began


def megabytes(layout: str, file: Path) -> float:
    tracemalloc.start()
    seconds(layout, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def refusal(layout: str, file: Path) -> float:
    began = time.perf_counter()
    try:
        seconds(layout, file)
    except odearena.InputError as error:
        if "which is the limit" in str(error):
            return time.perf_counter() - began
    raise SystemExit(f"{layout}: a table over the limit was not refused for that")


def main(folder: Path) -> None:
    for layout, (text, *_) in LAYOUTS.items():
        small, large, over = files = [folder / name for name in ("small", "large", "over")]
        for file, count in zip(files, (20_000, 200_000, limits.LINES + 2), strict=True):
            file.write_text(text(count))
        tries = [[seconds(layout, file) for file in (small, large)] for _ in range(3)]
        short, long = map(min, zip(*tries, strict=True))
        least, most = megabytes(layout, small), megabytes(layout, large)
        print(
            f"{layout}: {long:.2f} s (×{long / short:.1f}), {most:.0f} MB (×{most / least:.1f}); "
            f"over the limit, refused in {refusal(layout, over):.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
