"""JAX's `jax.experimental.ode.odeint`."""

from collections.abc import Sequence
from typing import Any

from odearena.calls.libraries.contract import Field, JaxLibraryCall, StepHints


class JaxOdeintCall(JaxLibraryCall):
    module = "jax.experimental.ode"
    entries = ("odeint",)

    def field(self) -> Field:
        import jax

        function = self.arguments["func"]
        args = self.arguments["args"]

        def rate(t: Any, parts: Sequence[Any]) -> list[Any]:
            # odeint flattens whatever the function gives, so a list of numbers does for a vector.
            given = jax.tree.leaves(function(self.tree_of(parts), t, *args))
            flat = jax.numpy.concatenate([jax.numpy.ravel(part) for part in given])
            rates = []
            end = 0
            for part in parts:
                end += part.size
                rates.append(flat[end - part.size : end].reshape(part.shape))
            return rates

        return rate

    def solve(self, start: Sequence[Any], tighter_by: float = 1.0) -> Any:
        options = dict(self.arguments)
        function = options.pop("func")
        times = options.pop("t")
        args = options.pop("args")
        del options["y0"]
        options["rtol"] /= tighter_by
        options["atol"] /= tighter_by
        return self.function()(function, self.tree_of(start), times, *args, **options)

    def states(self, result: Any) -> list[Any]:
        import jax

        return list(jax.tree.leaves(result))

    def times(self, result: Any) -> tuple[Any, Any]:
        return self.arguments["t"][0], self.arguments["t"]

    def tolerances(self) -> tuple[Any, Any]:
        return self.arguments["rtol"], self.arguments["atol"]

    def step_hints(self) -> StepHints:
        return StepHints([], self.arguments["hmax"])

    def method(self) -> str:
        return "JAX's odeint"

    def holders(self) -> dict[str, Any]:
        return {"": self.arguments["func"], "args": self.arguments["args"]}
