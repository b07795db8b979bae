"""Which inputs a recording reads in place, and whether a replay pays for copying the others.

The constants are estimates, not timings.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from compilebackend.cudagraphs.engine.layouts import span
from compilebackend.cudagraphs.engine.pools import is_leased
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import Reason, Skip
from compilebackend.cudagraphs.engine.transfers import Inputs
from compilebackend.torch_private.tensors import storage_id

ADDRESSES_PER_INPUT = 128  # enough for one function that serves every layer of a model


LAUNCH_US = 7.0  # host time to allocate a result and launch one kernel from Python
REPLAY_US = 14.0  # host time to find a recording and launch its graph
GAP_US = 1.0  # time that a busy GPU idles between two launches, and not within a graph
TENSOR_US = 1.0  # host time for each further tensor of a batched copy
COPY_BYTES_PER_US = 700_000  # a read and a write at about 1.4 TB/s
MIN_GAIN = 0.05  # of the GPU's time; less is not worth memory that no other work can use
# From here on, copying a tensor takes the GPU about as long as handling it takes the host.
LARGE_BYTES = 512 * 1024


@dataclasses.dataclass(frozen=True)
class Copies:
    launches: int = 0
    tensors: int = 0
    size: int = 0  # bytes

    @staticmethod
    def of(tensors: Iterable[Tensor]) -> Copies:
        moved = [tensor for tensor in tensors if tensor.numel()]
        size = sum(span(tensor) * tensor.element_size() for tensor in moved)
        return Copies(len({tensor.dtype for tensor in moved}), len(moved), size)

    @property
    def microseconds(self) -> float:
        return self.launches * LAUNCH_US + self.tensors * TENSOR_US + self.size / COPY_BYTES_PER_US


def pays(launches: int, traffic: int, *copies: Copies) -> bool:
    """Host time is saved only as far as the GPU, moving `traffic` bytes, does not hide it anyway."""
    busy = traffic / (2 * COPY_BYTES_PER_US)
    exposed = launches * LAUNCH_US - REPLAY_US - busy
    saved = max(exposed, launches * GAP_US - REPLAY_US)
    return saved - sum(copy.microseconds for copy in copies) > MIN_GAIN * busy


def can_pay(launches: int) -> bool:
    """Whether so many launches outweigh a replay that copies one small tensor in and one out."""
    return pays(launches, 0, Copies(launches=2, tensors=2))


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
                or arg.nbytes >= LARGE_BYTES
            ):
                chosen.add(i)
        self._seen.update(fresh)
        return chosen


def objection(facts: Facts, args: Sequence[Any], inputs: Inputs, out: Copies | None) -> Skip | None:
    """Against copying these inputs. Given what is copied `out`, a replay also has to beat the launches."""
    if any(args[i].is_cuda and args[i].data_ptr() for i in inputs.copied if i in facts.static):
        return Skip(Reason.NO_REPEAT, "a parameter or buffer is replaced on every call")
    if inputs.conflict(args):
        return Skip(Reason.ALIASED, "and its address changes between calls")
    if out is None:
        return None
    copies = *(Copies.of(args[i] for i in each) for each in (inputs.copied, inputs.written)), out
    detail = f"{sum(copy.size for copy in copies):,} bytes against {facts.launches} launches"
    return None if pays(facts.launches, facts.traffic, *copies) else Skip(Reason.COPIES, detail)
