"""Traces code in PyTorch, by running it on real tensors and following each operation."""

from collections.abc import Callable, Sequence
from typing import Any

from odearena.model.xp import Traced
from odearena.readers.tracing.branches import every_branch
from odearena.readers.tracing.errors import as_untraceable
from odearena.readers.tracing.lean import lean

Function = Callable[[], Sequence[Any]]


def trace_torch(
    function: Function, arguments: Sequence[Traced], examples: Sequence[Any]
) -> list[Any]:
    """The results of `function()`, each as a traced value or a constant NumPy array.

    Args:
        function: Code that reaches the examples in its own way, as through a closure or a module.
            Any other tensor that it meets is a constant. What it changes in place is restored.
        arguments: The traced values.
        examples: The very tensors that stand for those. Their views stand for the same entries.
    """
    with as_untraceable():
        return lean(trace_torch_as_written(function, arguments, examples), arguments)


def trace_torch_as_written(
    function: Function,
    arguments: Sequence[Traced],
    examples: Sequence[Any],
    check_constant: Callable[[Any], None] | None = None,
) -> list[Any]:
    """As `trace_torch`, but it tidies nothing, and lets the function's own errors through.

    `check_constant` is shown each tensor from outside that is taken for a constant.
    """
    # These import torch.
    from odearena.readers.tracing.of_torch_memory import TensorValues
    from odearena.readers.tracing.of_torch_recorder import recording

    def one_path() -> list[Any]:
        values = TensorValues(examples, arguments, check_constant)
        try:
            with recording(values):
                results = function()
            return [values.read(result) for result in results]
        finally:
            values.restore()

    return every_branch(one_path)
