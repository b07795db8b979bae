"""What CUDA graphs need of torch's CUDA runtime. A CPU build lacks these names, and never calls them."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from compilebackend.torch_private.native import library

# Every replay calls these, so it skips their public wrappers, which check or build objects first.
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
set_device: Any = getattr(torch._C, "_cuda_exchangeDevice", None)  # it returns the one before
restore_device: Any = getattr(torch._C, "_cuda_maybeExchangeDevice", None)  # which creates no context
# (tensors, addresses, positions): compares all the parameters' addresses in one call.
same_addresses: Any = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None)
# Frees the cuBLAS workspace of one stream. Torch 2.11 lacks it, and Python is only offered clearing all.
clear_workspace: Any = getattr(library, "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st", None)

_NON_BLOCKING = 1  # or another thread's work on the default stream would break a capture


def unshared_stream(index: int) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` would give one of 32 that all callers share."""
    name, handle = f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags", ctypes.c_void_p()
    create = getattr(ctypes.CDLL(None), name, None) or getattr(library, name)
    with torch.cuda.device(index):
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value, index)


def abandon_capture(index: int, pool: tuple[int, int]) -> bool:
    """Stops allocating to the pool of a capture that CUDA invalidated. False if torch has done so itself."""
    try:
        torch._C._cuda_endAllocateToPool(index, pool)
    except RuntimeError:
        return False
    torch._C._cuda_releasePool(index, pool)
    return True
