"""What all recordings on one GPU share: the pools, the capture stream, and the order of replays."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compilebackend.cudagraphs.engine.pools import Pool
from compilebackend.torch_private import cuda

# Pools for recordings that lease their results: one for a training step, one for a second set of live
# activations, and a spare. One more pool serves those that leave nothing behind, and is never busy.
LEASE_POOLS = 3
_SCRATCH = LEASE_POOLS


class Device:
    """Everything here is used under `lock`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.lock = threading.RLock()
        self.capturing = False  # autograd may run another thread's backward on the capturing thread
        self.tenants: weakref.WeakSet[Any] = weakref.WeakSet()  # recorders, which can `evict` a pool
        self.doomed: list[object] = []  # graphs dropped during a capture, which destroying them would break
        self._pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
        # Torch keeps a cuBLAS workspace for each stream, and graphs point into it: the user's too. So cb
        # captures on a stream that nobody else can get, and never frees the workspace of another.
        self._side = cuda.unshared_stream(index)
        self._workspaces: torch.cuda.MemPool | None = None
        self.stream = torch.cuda.current_stream(index)  # of the last replay
        self._handle = self.stream.cuda_stream
        self._broken: list[torch.cuda.CUDAGraph] = []

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Runs the body on the capture stream, in order with the caller's.

        Anybody may free that stream's workspace at any time, which a graph has to survive.
        """
        caller = torch.cuda.current_stream(self.index)
        self._side.wait_stream(caller)
        with torch.cuda.device(self.index), torch.cuda.stream(self._side):
            try:
                if cuda.clear_workspace is None:  # it comes from a pool that holds nothing else, for ever
                    self._workspaces = self._workspaces or torch.cuda.MemPool()
                    with torch.cuda.use_mem_pool(self._workspaces):
                        square = torch.empty(16, 16, dtype=torch.float32, device="cuda")
                        torch.addmm(square[0], square, square.mm(square))  # cuBLASLt may have its own
                yield
            finally:
                if cuda.clear_workspace is not None:  # so the next capture takes one from its own pool
                    cuda.clear_workspace(ctypes.c_void_p(self._side.cuda_stream))
                caller.wait_stream(self._side)

    def take_turn(self, pool: Pool) -> bool:
        """Orders the current stream after all earlier uses of `pool`. False if that is impossible now.

        It waits for whole streams, which costs nothing while the stream stays the same.
        """
        if self.capturing:
            return False
        if cuda.stream_handle(self.index) != self._handle:
            if not self._wait_for(self.stream):
                return False
            self.stream = torch.cuda.current_stream(self.index)
            self._handle = self.stream.cuda_stream
        while pool.readers:
            if pool.readers[-1] is not self.stream and not self._wait_for(pool.readers[-1]):
                return False
            pool.readers.pop()
        return True

    def _wait_for(self, other: torch.cuda.Stream) -> bool:
        with torch.cuda.stream(other):
            if torch.cuda.is_current_stream_capturing():  # waiting would join somebody's capture
                return False
        torch.cuda.current_stream(self.index).wait_stream(other)
        return True

    def choose_pool(self, leases: bool, siblings: Sequence[Pool]) -> Pool | None:
        """`siblings` hold other recordings of the same call. Spreading them lets two take turns."""
        slots = range(LEASE_POOLS) if leases else [_SCRATCH]
        pools = [self._pools.setdefault(slot, Pool()) for slot in slots]
        return min(filter(Pool.can_capture, pools), key=siblings.count, default=None)

    def close(self, pool: Pool) -> None:
        """Drops every recording in `pool`, which is the only way to give its memory back."""
        for slot in [slot for slot, other in self._pools.items() if other is pool]:
            del self._pools[slot]
        for tenant in list(self.tenants):
            tenant.evict(pool)

    def has_pools(self) -> bool:
        """Whether memory that a capture frees stays reserved for its graph, as recordings assume."""
        if torch.cuda.get_allocator_backend() != "native":
            return False
        before = self._allocations()  # with caching off, by a call or by the environment, it counts nothing
        torch.UntypedStorage(1, device=torch.device("cuda", self.index))
        return self._allocations() > before

    def _allocations(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.index)["allocation"]["all"]["allocated"]

    @contextlib.contextmanager
    def capture(self, pool: Pool) -> Iterator[torch.cuda.CUDAGraph]:
        """Captures the body into `pool`. However it ends, the stream and the allocator are restored."""
        self.doomed.clear()
        if self._cached() > torch.cuda.mem_get_info(self.index)[0]:
            torch.cuda.empty_cache()  # a pool cannot use what warm-up left, and a capture cannot free it
        reserved = torch.cuda.memory_reserved(self.index)
        collecting = gc.isenabled()
        gc.disable()  # collecting somebody's old graph would invalidate the capture
        self.capturing = True
        try:
            with self.side_stream():
                graph = _begin(pool)
                try:
                    yield graph
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # the body's own error says more
                        self._end(graph, pool)
                    raise
                self._end(graph, pool)
            pool.size += torch.cuda.memory_reserved(self.index) - reserved
        finally:
            self.capturing = False
            if collecting:
                gc.enable()

    def has_room_beside(self, pool: Pool) -> bool:
        """Whether a call that runs uncaptured could get as much memory again as `pool` holds."""
        pooled = sum(each.size for each in self._pools.values())
        return pool.size <= torch.cuda.mem_get_info(self.index)[0] + max(0, self._cached() - pooled)

    def _cached(self) -> int:
        return torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Pool) -> None:
        try:
            _end(graph)
        except RuntimeError:  # CUDA has invalidated the capture
            if cuda.abandon_capture(self.index, pool.handle):
                self._broken.append(graph)  # the pinned allocator still points at it, and at the pool
                self.close(pool)
                _end(_begin(Pool()))  # takes the random generator out of capture mode
            elif pool.anchor is None:
                self.close(pool)
            raise
        pool.anchor = pool.anchor or graph


def _begin(pool: Pool) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(False):  # the generator's device state is updated by every later replay
        # The default mode would fail on other threads' calls, such as a DataLoader's pinning.
        graph.capture_begin(pool.handle, capture_error_mode="thread_local")
    return graph


def _end(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


_devices: dict[int, Device] = {}


def get_device(index: int) -> Device:
    return _devices.get(index) or _devices.setdefault(index, Device(index))
