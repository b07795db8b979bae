"""Whether a replay is expected to beat the launches it replaces. The constants are estimates, not timings."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from torch import Tensor

from compilebackend.cudagraphs.engine.layouts import span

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
