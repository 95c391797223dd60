"""How a problem makes data of its own from `truth`."""

from dataclasses import dataclass

from odearena.model.arrays import Array
from odearena.model.experiment import Design


@dataclass(frozen=True, eq=False)
class Simulation:
    designs: tuple[Design, ...]
    count: int | None  # how many of the times to draw at random; None for all
    noise: Array | None  # each column's standard deviation; None for that of the real data
    relative_noise: Array  # and the share of its value that is added in quadrature
    seed: int
    grid: tuple[tuple[str, tuple[float, ...]], ...]  # of the robustness study
    replaces_data: bool  # the problem has no data file
