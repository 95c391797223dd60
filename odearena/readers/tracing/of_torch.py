"""Traces code in PyTorch, by running it on real tensors and following each operation."""

from collections.abc import Callable, Sequence
from typing import Any

from odearena.model.xp import Traced
from odearena.readers.tracing.branches import every_branch
from odearena.readers.tracing.errors import as_untraceable
from odearena.readers.tracing.lean import lean
from odearena.readers.tracing.user_code import entries_of, is_users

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
    from odearena.readers.tracing.of_torch_calls import recording
    from odearena.readers.tracing.of_torch_math import math_on_tensors
    from odearena.readers.tracing.of_torch_memory import TensorValues
    from odearena.readers.tracing.of_torch_operations import PlainNumberError

    namespaces: list[dict[str, Any]] = []  # of the user's modules that may call math on a tensor

    def one_path() -> list[Any]:
        values = TensorValues(examples, arguments, check_constant)
        try:
            with math_on_tensors(namespaces, values), recording(values):
                results = function()
            return [values.read(result) for result in results]
        finally:
            values.restore()

    while True:
        try:
            return every_branch(one_path)
        except PlainNumberError as error:
            callers = [entry.tb_frame.f_globals for entry in entries_of(error)]
            users = [namespace for namespace in callers if is_users(namespace)]
            if not users or any(users[-1] is namespace for namespace in namespaces):
                raise
            namespaces.append(users[-1])
