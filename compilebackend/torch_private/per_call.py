"""What every call of a program does. The public ways cost more than a small kernel, or do not exist."""

from __future__ import annotations

import operator
import sys

import torch

# These skip the dispatcher.
empty_cpu = torch._C._dynamo.guards._empty_strided_cpu
empty_cuda = torch._C._dynamo.guards._empty_strided_cuda
view = torch._C._dynamo.guards._reinterpret_tensor

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast
version_of = operator.attrgetter("_version")
advance_versions = torch._C._increment_version
has_storage = torch._C._has_storage
storage_address = torch._C._storage_address  # `storage_id`, with no Python object for the storage


def holders(tensor: torch.Tensor) -> tuple[int, ...]:
    """Counts of all that refers to a tensor or to its memory, in Python and in C++."""
    storage = tensor.untyped_storage()
    shared = torch._C._storage_Use_Count(storage._cdata)
    return sys.getrefcount(tensor), tensor._use_count(), sys.getrefcount(storage), shared, storage.resizable()
