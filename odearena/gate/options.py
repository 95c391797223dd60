"""The flags that `regress`, `track` and `bisect` share."""

from dataclasses import dataclass
from pathlib import Path

from odearena.base.privacy import HIDDEN
from odearena.gate import checkout
from odearena.gate.pythons import find_python
from odearena.gate.version import Version


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """Each field from `problems` on is the flag or the argument of the same name."""

    command: str  # "regress", "track" or "bisect"
    words: list[str]  # the whole command line
    run_words: list[str]  # the words that each side reads as the flags of a run
    problems: list[str]
    backend: list[str]
    script: str | None
    network: str | None
    base_python: str | None
    head_python: str | None
    install: str | None
    time_budget: float
    out: Path | None
    overwrite: bool
    fail_on: str
    markdown: Path | None
    junit: Path | None

    @property
    def has_environments(self) -> bool:
        """Whether the two sides may differ in what is installed."""
        return bool(self.install or self.base_python or self.head_python)

    @property
    def recorded_words(self) -> list[str]:
        """The command without the text of --install, which may hold a password in any form."""
        recorded = []
        for previous, word in zip(["", *self.words], self.words, strict=False):
            if word.startswith("--install="):
                recorded.append(f"--install={HIDDEN}")
            elif previous == "--install":
                recorded.append(HIDDEN)
            else:
                recorded.append(word)
        return recorded

    def version(self, side: str, root: Path | None, ref: str | None, flag: str) -> Version:
        """The version at `ref` for that side, or the working tree if `ref` is None.

        `flag` names the argument that gave the ref, for the message if there is no such commit.
        """
        version = Version(side, root=root)
        python = self.base_python if side == "base" else self.head_python
        if python:
            version.python = find_python(python, f"--{side}-python")
        if root and ref:
            version.ref = ref
            version.commit = checkout.commit_of(root, ref, flag)
        return version
