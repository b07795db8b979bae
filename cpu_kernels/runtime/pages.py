"""Asks the system to back large results with huge pages.

The C library maps a large block afresh for each allocation, and filling it then takes a fault for every
4 KB, which costs several times what a kernel does. Nothing is kept between calls.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

HUGE_PAGE_BYTES = 2 << 20
MIN_ADVISED_BYTES = 2 * HUGE_PAGE_BYTES  # the least that is sure to hold a whole one

_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """For a new tensor that is about to be filled. The system is free to refuse."""
    if _ADVICE is not None and (size := tensor.untyped_storage().nbytes()) >= MIN_ADVISED_BYTES:
        start = tensor.data_ptr()
        first, end = start + -start % HUGE_PAGE_BYTES, (start + size) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        _madvise()(first, end - first, _ADVICE)
    return tensor
