"""The built-in problems written by hand for each library, with no odearena in them.

Each builder gives two functions of the parameters, NumPy in and NumPy out: the outputs, and the
loss with its gradient. Each raises if its library says that the solve failed. They are the
yardstick for scripts/overhead.py.
"""

from direct import (
    with_casadi,
    with_cyrk,
    with_diffsol,
    with_heyoka,
    with_jax,
    with_scipy,
    with_torch,
)

BUILDERS = {
    **with_casadi.BUILDERS,
    **with_cyrk.BUILDERS,
    **with_diffsol.BUILDERS,
    **with_heyoka.BUILDERS,
    **with_jax.BUILDERS,
    **with_scipy.BUILDERS,
    **with_torch.BUILDERS,
}
