"""The stream that cb captures on, and its cuBLAS workspace.

Torch keeps a workspace for each stream, and graphs point into it: the user's too. So cb has a stream that
nobody else can get, and never frees the workspace of another.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import torch

_NON_BLOCKING = 1  # or another thread's work on the default stream would break a capture

_torch = ctypes.CDLL(torch._C.__file__)
# `at::cuda::clearCublasWorkspacesForStream`, which torch 2.11 lacks. Python is only offered clearing all.
_clear_workspace = getattr(_torch, "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st", None)


class CaptureStream:
    def __init__(self, index: int) -> None:
        """`torch.cuda.Stream()` would give one of 32 that all callers share."""
        name = f"{'hip' if torch.version.hip else 'cuda'}StreamCreateWithFlags"
        create = getattr(ctypes.CDLL(None), name, None) or getattr(_torch, name)
        self._handle = ctypes.c_void_p()
        with torch.cuda.device(index):
            torch.cuda.check_error(create(ctypes.byref(self._handle), _NON_BLOCKING))
        self._stream = torch.cuda.ExternalStream(self._handle.value, index)
        self._index = index
        self._workspaces: torch.cuda.MemPool | None = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Runs the body on this stream, in order with the caller's."""
        caller = torch.cuda.current_stream(self._index)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._index), torch.cuda.stream(self._stream), self._workspace():
                yield
        finally:
            caller.wait_stream(self._stream)

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[None]:
        """Anybody may free the stream's workspace at any time, which a graph has to survive."""
        if _clear_workspace is None:  # it comes from a pool that holds nothing else, and lasts for ever
            self._workspaces = self._workspaces or torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(self._workspaces):
                square = torch.empty(16, 16, dtype=torch.float32, device="cuda")
                torch.addmm(square[0], square, square.mm(square))  # cuBLASLt may have one of its own
            yield
            return
        try:  # with none to start from, a capture takes one from its pool, like any temporary
            yield
        finally:
            _clear_workspace(self._handle)
