"""Which inputs a recording reads in place, and whether copying the others is acceptable."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from compilebackend.cudagraphs.engine import costs
from compilebackend.cudagraphs.engine.facts import Facts
from compilebackend.cudagraphs.engine.pools import is_leased
from compilebackend.cudagraphs.engine.skips import Reason, Skip
from compilebackend.torch_private.tensors import storage_id

ADDRESSES_PER_INPUT = 128  # enough for one function that serves every layer of a model


def mark_resident(parameter: Tensor) -> None:
    """Tells the backward, which receives views of it among its activations, that this memory stays put."""
    parameter.untyped_storage()._cb_resident = True


def mark_loose(activation: Tensor) -> None:
    """Notes an activation of an uncaptured forward: a backward captured on it would copy it for ever."""
    activation.untyped_storage()._cb_loose = True


def is_loose(arg: Any) -> bool:
    return isinstance(arg, Tensor) and hasattr(arg.untyped_storage(), "_cb_loose")


class Addresses:
    """Where the inputs of one function's earlier calls were."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()

    def choose(self, facts: Facts, args: Sequence[Any]) -> set[int]:
        """The inputs to read in place: those worth it that an earlier call also had at their address."""
        if len(self._seen) > ADDRESSES_PER_INPUT * len(args):
            self._seen.clear()
        written = {storage_id(args[i]) for i in facts.mutated}
        chosen, fresh = set(), {}
        for i, arg in enumerate(args):
            if not isinstance(arg, Tensor) or not arg.is_cuda or not (address := arg.data_ptr()):
                continue
            storage = arg.untyped_storage()
            if is_leased(storage) or (facts.backward and hasattr(storage, "_cb_resident")):
                chosen.add(i)
            elif self._seen.get(address) is not storage:
                fresh[address] = storage
            elif (
                i in facts.static
                or isinstance(arg, nn.Parameter)
                or storage_id(arg) in written
                or arg.nbytes >= costs.LARGE_BYTES
            ):
                chosen.add(i)
        self._seen.update(fresh)
        return chosen


class Placement:
    """One call's inputs, with a choice of those to read in place."""

    def __init__(self, facts: Facts, args: Sequence[Any], in_place: Collection[int]) -> None:
        self._facts = facts
        self._tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.numel()}
        self._copied = {i: arg for i, arg in self._tensors.items() if i not in in_place}
        self.copied_back = costs.Copies.of(arg for i, arg in self._copied.items() if i in facts.mutated)

    def objection(self) -> Skip | None:
        if any(arg.is_cuda and arg.data_ptr() for i, arg in self._copied.items() if i in self._facts.static):
            return Skip(Reason.NO_REPEAT, "a parameter or buffer is replaced on every call")
        sharers = Counter(map(storage_id, self._tensors.values()))
        written = {storage_id(arg) for i, arg in self._tensors.items() if i in self._facts.mutated}
        if any(sharers[storage] > 1 for storage in written & set(map(storage_id, self._copied.values()))):
            return Skip(Reason.ALIASED, "and its address changes between calls")
        return None

    def loss(self, copied_out: costs.Copies) -> Skip | None:
        """Why a replay would be no faster than the launches."""
        copies = costs.Copies.of(self._copied.values()), self.copied_back, copied_out
        if costs.pays(self._facts.launches, self._facts.traffic, *copies):
            return None
        size = sum(copy.size for copy in copies)
        return Skip(Reason.COPIES, f"{size:,} bytes against {self._facts.launches} launches")
