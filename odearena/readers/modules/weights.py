"""The weights of all a problem's modules. One that several layers or modules share counts once."""

import math
import sys
from typing import Any

import numpy as np

from odearena.base.errors import one_line
from odearena.model.arrays import Indices
from odearena.model.model import Parameter
from odearena.readers import limits
from odearena.readers.expression import entry_names
from odearena.readers.modules.of_equinox import EquinoxModule
from odearena.readers.modules.of_flax import LinenModule, NnxModule
from odearena.readers.modules.of_jax import JaxModule
from odearena.readers.modules.of_torch import TorchModule
from odearena.readers.section import Section

Adapter = TorchModule | JaxModule


class Weights:
    """Two entries are one parameter if they have one address. It is named where it first stands.

    In torch, that is the entry's address in memory. JAX's arrays cannot be changed, so there
    each array object, or each variable of Flax NNX, is given addresses of its own, below 0.
    """

    def __init__(self, section: Section, others: int) -> None:
        """`others` is the number of fitted parameters that come before the weights."""
        self._section = section
        self._others = others
        self._starts: dict[tuple[int, int], int] = {}  # the addresses given to JAX's arrays
        self._lowest = 0
        self._entries = 0
        self.adapters = self._adapted()
        addresses = {name: self._addresses(name) for name in self.adapters}
        every = np.concatenate([np.arange(0), *addresses.values()])
        self._fitted, firsts, which = np.unique(every, return_index=True, return_inverse=True)
        count = others + len(firsts)
        section.require_at_most(None, count, limits.PARAMETERS, "fitted parameters")
        ranks = np.argsort(np.argsort(firsts))
        ends = np.cumsum([len(each) for each in addresses.values()], dtype=int)
        # Of each module's entries among `parameters`.
        self.places = dict(zip(addresses, np.split(ranks[which], ends), strict=False))
        self.parameters = self._parameters(np.sort(firsts))
        self._refuse_unclear_ties()

    def are_fitted(self, addresses: Indices) -> bool:
        """Whether any of them is that of a fitted weight."""
        if not len(self._fitted):
            return False
        nearest = np.searchsorted(self._fitted, addresses).clip(max=len(self._fitted) - 1)
        return bool((self._fitted[nearest] == addresses).any())

    def _adapted(self) -> dict[str, Adapter]:
        by_identity: dict[int, Adapter] = {}
        copies: dict[Any, Any] = {}
        for name, given in self._section.entries.items():
            if id(given) not in by_identity:
                by_identity[id(given)] = self._adapter(name, given, copies)
        return {name: by_identity[id(given)] for name, given in self._section.entries.items()}

    def _adapter(self, name: str, given: Any, copies: dict[Any, Any]) -> Adapter:
        """Whoever made a module has imported its framework."""
        section = self._section
        torch = sys.modules.get("torch")
        try:
            if torch and isinstance(given, torch.nn.Module):
                self._require_room(name, *TorchModule.sizes(given))
                return TorchModule(given, copies, self.are_fitted)
            for kind in (EquinoxModule, NnxModule, LinenModule):
                if kind.takes(given):
                    adapter = kind(given)
                    self._require_room(name, *adapter.sizes())
                    return adapter
        except (RuntimeError, TypeError, ValueError) as error:  # as of weights not yet made
            raise section.error(name, f"its weights cannot be read: {one_line(error)}") from None
        wanted = "a module of torch, Equinox or Flax, in a problem in Python"
        raise section.error(name, f"should be {wanted}, not {given!r:.60}")

    def _require_room(self, name: str, fitted: int, constant: int) -> None:
        section = self._section
        section.require_at_most(name, self._others + fitted, limits.PARAMETERS, "fitted parameters")
        self._entries += fitted + constant
        section.require_at_most(name, self._entries, limits.ENTRIES, "entries in the modules")

    def _addresses(self, name: str) -> Indices:
        adapter = self.adapters[name]
        if isinstance(adapter, TorchModule):
            return adapter.addresses
        found = [np.arange(0)]
        for key, array in zip(adapter.identities.values(), adapter.arrays.values(), strict=True):
            if key not in self._starts:
                self._lowest -= array.size
                self._starts[key] = self._lowest
            found.append(self._starts[key] + np.arange(array.size))
        return np.concatenate(found)

    def _parameters(self, firsts: Indices) -> list[Parameter]:
        """`firsts` are their places among the entries of all modules, one after the other."""
        found: list[Parameter] = []
        start = 0
        for name, adapter in self.adapters.items():
            for key, values in adapter.weights.items():
                low, high = np.searchsorted(firsts, [start, start + values.size])
                names = entry_names(f"{name}.{key}", values.shape) if high > low else []
                guesses = values.ravel().tolist()
                for k in (firsts[low:high] - start).tolist():
                    if not math.isfinite(guesses[k]):
                        raise self._section.error(name, f"its weight {names[k]} is not finite")
                    found.append(Parameter(names[k], guesses[k]))
                start += values.size
        return found

    def _refuse_unclear_ties(self) -> None:
        for name, adapter in self.adapters.items():
            if isinstance(adapter, TorchModule):
                if any(map(self.are_fitted, adapter.constants())):
                    raise self._section.error(name, f"it {TorchModule.HOLDS_A_WEIGHT}")
                continue
            repeated = {identity for identity, earlier in adapter.identities.values() if earlier}
            for other, theirs in self.adapters.items():
                if theirs is adapter or isinstance(theirs, TorchModule):
                    continue
                for key, (identity, _) in theirs.identities.items():
                    if identity in repeated:
                        raise self._section.error(
                            name,
                            f"it holds the array {other}.{key} more than once, so it is unclear "
                            f"which of those are one weight; {adapter.HOW_TO_TIE}, or give each "
                            "a copy",
                        )
