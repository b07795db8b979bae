"""Which inputs a recording reads in place, and whether copying the others is acceptable."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from compilebackend.cudagraphs.engine import costs
from compilebackend.cudagraphs.engine.pools import is_leased
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import Reason, Skip
from compilebackend.cudagraphs.engine.transfers import Inputs
from compilebackend.torch_private.tensors import storage_id

ADDRESSES_PER_INPUT = 128  # enough for one function that serves every layer of a model


def mark_resident(parameter: Tensor) -> None:
    """Tells the backward, which receives views of it among its activations, that this memory stays put."""
    parameter.untyped_storage().cb_resident = True


def mark_loose(activation: Tensor) -> None:
    """Notes an activation of an uncaptured forward: a backward captured on it would copy it for ever."""
    activation.untyped_storage().cb_loose = True


def is_loose(arg: Any) -> bool:
    return isinstance(arg, Tensor) and hasattr(arg.untyped_storage(), "cb_loose")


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
            if is_leased(storage) or (facts.backward and hasattr(storage, "cb_resident")):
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


def objection(facts: Facts, args: Sequence[Any], inputs: Inputs, out: costs.Copies | None) -> Skip | None:
    """Against copying these inputs. Given what is copied `out`, a replay also has to beat the launches."""
    if any(args[i].is_cuda and args[i].data_ptr() for i in inputs.copied if i in facts.static):
        return Skip(Reason.NO_REPEAT, "a parameter or buffer is replaced on every call")
    if inputs.conflict(args):
        return Skip(Reason.ALIASED, "and its address changes between calls")
    if out is None:
        return None
    copies = *(costs.Copies.of(args[i] for i in each) for each in (inputs.copied, inputs.written)), out
    if costs.pays(facts.launches, facts.traffic, *copies):
        return None
    return Skip(
        Reason.COPIES, f"{sum(copy.size for copy in copies):,} bytes against {facts.launches} launches"
    )
