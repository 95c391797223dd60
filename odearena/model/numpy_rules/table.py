"""Importing this enters all the rules in `xp.RULES`, where a traced value looks them up.

A rule takes the arguments of its library's function, of which at least one is traced. It is made
of the graph's own operations, so its derivatives and its code in each library need nothing more.
"""

from odearena.model import xp
from odearena.model.numpy_rules import (
    elementwise,
    interpolation,
    linear_algebra,
    reductions,
    shapes,
)

xp.RULES.update(elementwise.RULES)
xp.RULES.update(shapes.RULES)
xp.RULES.update(reductions.RULES)
xp.RULES.update(linear_algebra.RULES)
xp.RULES.update(interpolation.RULES)
