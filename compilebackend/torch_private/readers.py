"""The side streams that still read a tensor, as the user declared with `Tensor.record_stream`.

Torch tells only its allocator. cb reuses memory without going through that, so it listens too,
with a kernel for the whole process: the call may come from any code that holds one of cb's results.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

_READERS = "_cb_readers"


@functools.cache
def listen() -> torch.library.Library:
    """From now on. Torch's own kernel still runs, after this one."""
    key = torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def record_stream(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        torch.ops.aten.record_stream.default.redispatch(keys & below, tensor, stream)
        if tensor.layout is torch.strided:
            vars(tensor.untyped_storage()).setdefault(_READERS, set()).add(stream)

    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", torch.compiler.disable(record_stream), key.name, with_keyset=True)
    return library


def has_readers(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _READERS)


def take_readers(storage: torch.UntypedStorage) -> list[torch.cuda.Stream]:
    """The caller has to wait for them before it writes to the storage."""
    return [
        torch.cuda.Stream(stream_id=s.stream_id, device_index=s.device_index, device_type=s.device_type)
        for s in vars(storage).pop(_READERS, ())
    ]
