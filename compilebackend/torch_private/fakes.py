"""Fake tensors and dispatch modes, in which `torch.compile` describes every value to a backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "detect_fake_mode",
    "is_traceable_wrapper_subclass",
    "real_tensors",
]


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Operators run for real meanwhile, and no tracer or other mode sees them."""
    with _disable_current_modes(), unset_fake_temporarily():
        yield
