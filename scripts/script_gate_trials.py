"""What the gate says of a script that is unchanged, and of one that has become worse.

Each trial is a real `odearena regress --script` on a new git repository, in which the script
imports its field from a module. Arguments name the kinds of trial to make; by default, all.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gate_trials import answer, commit, regressed
from turns import in_turns

SCRIPT = """
import torch
from torchdiffeq import odeint, odeint_adjoint

from model import Field

starts = torch.randn(256, 2)
path = {solve}(Field(), starts, torch.linspace(0, 3, 8), rtol={rtol}, atol=1e-6)
path.square().mean().backward()
"""
MODEL = """
from torch import nn


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 128)
        self.hidden = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        self.last = nn.Linear(128, 2)
        self.idle = nn.Linear(128, 128)

    def forward(self, t, y):
        x = self.first(y).tanh()
        for layer in self.hidden:
            x = layer(x).tanh()
        if {is_slower}:  # this layer changes no value
            x = x.add(self.idle(x), alpha=0)
        return self.last(x)
"""


class Version(NamedTuple):
    solve: str = "odeint"
    rtol: float = 1e-5
    is_slower: bool = False

    def files(self) -> dict[str, str]:
        texts = {"train.py": SCRIPT, "model.py": MODEL}
        return {name: text.format(**self._asdict()) for name, text in texts.items()}


# The number of trials, the head's version, and the check that must find its fault.
KINDS = {
    "same": (10, Version(), ""),
    "looser": (1, Version(rtol=1e-3), "rtol"),
    "adjoint": (1, Version(solve="odeint_adjoint"), "warm"),
    "field": (3, Version(is_slower=True), "warm"),
}


def slowdown_of_field() -> float:
    """The time of the slower field and its gradient over that of the plain one."""
    torch.set_num_threads(1)
    y = torch.randn(256, 2, requires_grad=True)
    calls = []
    for is_slower in (True, False):
        names: dict[str, type] = {}
        exec(MODEL.format(is_slower=is_slower), names)
        calls.append(lambda field=names["Field"](): field(0, y).sum().backward())  # noqa: B008
    times = in_turns(calls, seconds=2, fewest=100)
    return float(np.median(times[:, 0] / times[:, 1]))


def trials(kind: str, folder: Path) -> None:
    count, head, check = KINDS[kind]
    commit(folder, Version().files())
    commit(folder, head.files())
    for trial in range(count):
        began = time.monotonic()
        verdict = answer(folder, "regress", "--script", "train.py", "--base", "HEAD~1")
        found = sorted(name for _, name in regressed(verdict))
        is_right = check in found if check else verdict["passed"]
        warm = verdict["rows"][0]["checks"]["warm"]
        print(
            f"{kind} {trial + 1}: {'right' if is_right else 'WRONG'}; regressed {found}; "
            f"warm {warm['verdict']} at {warm['ratio']:.2f}; {time.monotonic() - began:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        if kind == "field":
            print(f"the slower field takes {slowdown_of_field():.2f} times as long")
        with tempfile.TemporaryDirectory() as scratch:
            trials(kind, Path(scratch))
