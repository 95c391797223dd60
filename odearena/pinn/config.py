"""Every setting of a network and its training."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from odearena.model.arrays import Array
from odearena.readers.section import Section, read_toml


def _setting(default: Any, about: str, low: float = 0, high: float = math.inf) -> Any:
    return field(default=default, metadata={"about": about, "low": low, "high": high})


@dataclass(frozen=True)
class PinnConfig:
    depth: int = _setting(3, "the number of hidden tanh layers", 1, 32)
    width: int = _setting(32, "the number of units in each hidden layer", 1, 4096)
    harmonics: int = _setting(6, "add sine and cosine inputs of 1 to this many cycles", 0, 1000)
    normalise: bool = _setting(True, "scale time, states and loss terms to the problem")
    softplus: bool = _setting(False, "keep the parameters positive through softplus")
    collocation: int = _setting(
        256, "the number of times at which the equations are checked", 2, 1e6
    )
    data_weight: float = _setting(1.0, "the weight of each observed column in the loss")
    physics_weight: float = _setting(10.0, "the weight of the equations in the loss")
    initial_weight: float = _setting(1.0, "the weight of the initial state in the loss")
    continuation: float = _setting(30.0, "lower the data's weight by this factor while training", 1)
    pool_columns: bool = _setting(True, "end with the columns weighed as in a solver's loss")
    passivity: bool = _setting(False, "penalise any rise of the problem's energy")
    passivity_weight: float = _setting(1.0, "the weight of the passivity penalty in the loss")
    passivity_margin: float = _setting(1e-5, "the amount that the passivity penalty adds to dE/dt")
    learned_damping: bool = _setting(False, "let a network of the state stand for the damping")
    damping_width: int = _setting(
        16, "the number of units in each layer of the damping's network", 1, 4096
    )
    epochs: int = _setting(3500, "the number of full-batch steps of Adam", 1, 1e9)
    learning_rate: float = _setting(3e-3, "Adam's learning rate at the start", 1e-12)
    cosine_decay: bool = _setting(True, "let the learning rate fall to zero along a cosine")
    adam_memory: int = _setting(
        50, "the number of epochs that Adam's second moment remembers; 0 for all", 0, 1e9
    )
    seed: int = _setting(
        0, "the seed of further starts, of a study's data and of a network's weights", 0, 2**63
    )

    def changes(self) -> dict[str, Any]:
        """The settings that are not the default ones."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    def rates(self, start: int, stop: int) -> Array:
        """The learning rates of these epochs."""
        progress = np.arange(start, stop) / self.epochs * self.cosine_decay
        return np.asarray(self.learning_rate * (1 + np.cos(np.pi * progress)) / 2)


# Adam as it comes, on a loss that stays the same. A checkpoint that names none of these had them.
PLAIN_TRAINING: dict[str, Any] = {"continuation": 1.0, "pool_columns": False, "adam_memory": 0}

PRESETS = {
    "default": PinnConfig(),
    "published": PinnConfig(  # by Singh and others (2024); see docs/credits.md
        normalise=False,
        softplus=True,
        collocation=1000,
        epochs=20_000,
        learning_rate=1e-3,
        seed=1337,
        **PLAIN_TRAINING,
    ),
}
SETTINGS = {each.name: each for each in fields(PinnConfig)}


def complaint(name: str, value: float) -> str | None:
    """What is wrong with a number as this setting, if anything."""
    low, high = SETTINGS[name].metadata["low"], SETTINGS[name].metadata["high"]
    if math.isfinite(value) and low <= value <= high:
        return None
    limits = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
    return f"should be {limits}, not {value:g}"


def read_settings(path: Path) -> tuple[str, dict[str, Any]]:
    """The preset that the file names, and its changes to that."""
    root = read_toml(path)
    root.allow("preset", *SETTINGS)
    named = root.choice("preset", list(PRESETS)) if "preset" in root else "default"
    return named, {name: _read_setting(root, name) for name in SETTINGS if name in root}


def _read_setting(root: Section, name: str) -> Any:
    kind = SETTINGS[name].type
    if kind is bool:
        return root.flag(name)
    value = root.number(name)
    if cause := complaint(name, value):
        raise root.error(name, cause)
    return root.get(name, (int,), "a whole number") if kind is int else value
