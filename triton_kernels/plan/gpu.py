"""What planning needs to know about a GPU, present or only named."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    architecture: str  # "sm_90", "gfx942"
    multiprocessors: int
    warp_size: int

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def shared_bytes(self) -> int:
        """That one program may use."""
        return {"sm_80": 163, "sm_90": 227, "sm_100": 227}.get(
            self.architecture, 64 if self.is_amd else 99
        ) << 10


NAMED = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("sm_80", 108, 32),  # A100
        Gpu("sm_86", 82, 32),  # RTX 3090
        Gpu("sm_89", 128, 32),  # RTX 4090
        Gpu("sm_90", 132, 32),  # H100 SXM
        Gpu("sm_100", 148, 32),  # B200
        Gpu("sm_120", 170, 32),  # RTX 5090
        Gpu("gfx942", 304, 64),  # MI300X
    )
}


def device_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def gpu_of(device: torch.device | str) -> Gpu:
    """The GPU behind a device, or a typical one of a named architecture."""
    if not isinstance(device, str):
        return _present(device_index(device))
    if device not in NAMED:
        raise ValueError(f"cb knows no architecture {device!r}; valid ones are {', '.join(NAMED)}")
    return NAMED[device]


@functools.cache
def _present(index: int) -> Gpu:
    facts = torch.cuda.get_device_properties(index)
    name = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    return Gpu(name, facts.multi_processor_count, facts.warp_size)
