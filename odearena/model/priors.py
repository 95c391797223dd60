"""Prior distributions of parameters, as terms of a negative log-posterior."""

import math
from typing import NamedTuple

import numpy as np

from odearena.model.arrays import Array

# The distributions that a problem can ask for, each with the names of its parameters.
DISTRIBUTIONS = {
    "normal": ("mean", "sd"),
    "log-normal": ("mean", "sd"),
    "laplace": ("location", "scale"),
    "log-laplace": ("location", "scale"),
    "cauchy": ("location", "scale"),
    "uniform": ("min", "max"),
    "log-uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "chisquare": ("freedom",),
    "exponential": ("scale",),
    "rayleigh": ("scale",),
}


class Prior(NamedTuple):
    """The prior of a parameter x, as a distribution of z, which is x or log(x) / `log_unit`.

    Attributes:
        family: "normal", "laplace", "cauchy", "uniform", "gamma" or "rayleigh".
        a: The family's first parameter, as DISTRIBUTIONS names it.
        b: Its last parameter.
        log_unit: 0 if z is x itself, and otherwise the natural logarithm of the logarithm's base.
        is_of_x: Whether the density is that of x, and not that of z.
        log_mass: The log of the probability within the bounds, if it is truncated to them.
    """

    family: str
    a: float
    b: float
    log_unit: float = 0.0
    is_of_x: bool = True
    log_mass: float = 0.0

    @classmethod
    def named(cls, distribution: str, *values: float) -> "Prior":
        """Makes one of DISTRIBUTIONS from its parameters, or raises ValueError with the cause."""
        names = DISTRIBUTIONS[distribution]
        if len(values) != len(names) or not np.isfinite(values).all():
            raise ValueError(f"a {distribution} prior takes finite numbers: {' and '.join(names)}")
        for name, value in zip(names, values, strict=True):
            is_signed = name in ("mean", "location") or distribution == "uniform"
            if value <= 0 and not is_signed:
                raise ValueError(f"the prior's {name} should be above 0, not {value:g}")
        family = distribution.removeprefix("log-")
        a = values[0]
        b = values[-1]
        if family == "uniform" and a >= b:
            raise ValueError(f"the prior's min ({a:g}) should be below its max ({b:g})")
        match distribution:
            case "log-uniform":
                return cls("uniform", math.log(a), math.log(b), log_unit=1.0)
            case "chisquare":
                return cls("gamma", a / 2, 2.0)
            case "exponential":
                return cls("gamma", 1.0, b)
        return cls(family, a, b, log_unit=1.0 if distribution.startswith("log-") else 0.0)

    @property
    def support(self) -> tuple[float, float]:
        """The lowest and the highest x at which the density can be above 0."""
        ends = {"uniform": (self.a, self.b), "gamma": (0, math.inf), "rayleigh": (0, math.inf)}
        z = np.array(ends.get(self.family, (-math.inf, math.inf)), dtype=float)
        lower, upper = (np.exp(z * self.log_unit) if self.log_unit else z).tolist()
        return lower, upper

    @property
    def in_scipy(self) -> tuple[str, tuple[float, ...]]:
        """The name of z's distribution in scipy.stats, and its arguments."""
        a = self.a
        b = self.b
        arguments = {"uniform": (a, b - a), "gamma": (a, 0, b), "rayleigh": (0, b)}
        return self.family.replace("normal", "norm"), arguments.get(self.family, (a, b))

    def truncated(self, lower: float, upper: float) -> "Prior":
        """The same prior, normalised to the values of x between these bounds."""
        from scipy import stats  # slow to import

        name, arguments = self.in_scipy
        family = getattr(stats, name)
        with np.errstate(divide="ignore"):
            z = np.log([max(lower, 0), upper]) / self.log_unit if self.log_unit else [lower, upper]
            # In the upper tail, only the survival function has the digits.
            mass = max(np.ptp(family.cdf(z, *arguments)), np.ptp(family.sf(z, *arguments)))
            return self._replace(log_mass=float(np.log(mass)))

    @np.errstate(all="ignore")
    def at(self, x: Array) -> tuple[Array, Array, Array]:
        """Minus the log of the density, its slope, and the root of the information about x."""
        unit = self.log_unit
        z = np.log(x) / unit if unit else x
        stretch = 1 / (unit * x) if unit else np.ones_like(x)  # dz/dx
        value, slope, root = self._of(z)
        value = value + self.log_mass + 0 * x  # which gives a constant value the shape of x
        slope = slope * stretch
        if unit and self.is_of_x:
            value = value - np.log(stretch)
            slope = slope + 1 / x
        return value, slope, root * stretch

    def _of(self, z: Array) -> tuple[Array | float, Array | float, Array | float]:
        """The same three for the distribution of z, without any truncation."""
        a = self.a
        b = self.b
        match self.family:
            case "normal":
                value = ((z - a) / b) ** 2 / 2 + math.log(b * math.tau**0.5)
                return value, (z - a) / b**2, 1 / b
            case "laplace":
                return np.abs(z - a) / b + math.log(2 * b), np.sign(z - a) / b, 1 / b
            case "cauchy":
                spread = b**2 + (z - a) ** 2
                return np.log(math.pi * spread / b), 2 * (z - a) / spread, 0.5**0.5 / b
            case "gamma" if a == 1:
                return z / b + math.log(b), 1 / b, 0.0
            case "gamma":
                value = z / b - (a - 1) * np.log(z) + math.lgamma(a) + a * math.log(b)
                return value, 1 / b - (a - 1) / z, max(a - 1, 0) ** 0.5 / z
            case "rayleigh":
                value = (z / b) ** 2 / 2 - np.log(z / b**2)
                return value, z / b**2 - 1 / z, np.hypot(1 / b, 1 / z)
        return math.log(b - a), 0.0, 0.0  # uniform
