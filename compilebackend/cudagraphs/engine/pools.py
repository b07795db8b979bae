"""The memory pools that recordings share, and the leases that keep activations in them intact.

A recording owns no memory: what it allocated goes back to its pool when the capture ends, and the next
capture reuses it. So a replay may overwrite any byte of the pool except those that were allocated throughout
its own capture. Results that must outlast a replay are either copied out or put on a `Lease`, and a recording
replays only while every live lease of its pool is one that its capture spared.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from compilebackend.cudagraphs.engine.layouts import Layout, borrow_storage
from compilebackend.program import readers

_serials = itertools.count()


def is_leased(storage: UntypedStorage) -> bool:
    return hasattr(storage, "_cb_anchor")


class Lease:
    """The results that one recording leaves in its pool. Every replay hands out the same tensor objects."""

    def __init__(self, originals: Sequence[Tensor], pool: Pool) -> None:
        readers.listen()
        self.serial = next(_serials)
        # While these are held, the allocator places later captures around them.
        self.blocks: set[UntypedStorage] | None = {tensor.untyped_storage() for tensor in originals}
        self.tensors = _lend(originals, pool)
        self._objects = (*self.tensors, *{tensor.untyped_storage() for tensor in self.tensors})
        self._storages = [storage._cdata for storage in self._objects[len(self.tensors) :]]
        self._idle = self._references()

    def _references(self) -> int:
        """Python references, autograd's saved variables, and views."""
        return (
            sum(map(sys.getrefcount, self._objects))
            + sum(map(Tensor._use_count, self.tensors))
            + sum(map(torch._C._storage_Use_Count, self._storages))
        )

    def is_live(self) -> bool:
        return self._references() != self._idle

    def take_readers(self) -> list[torch.cuda.Stream]:
        storages: Any = self._objects[len(self.tensors) :]
        return [s for storage in filter(readers.has_readers, storages) for s in readers.take_readers(storage)]


def _lend(originals: Sequence[Tensor], pool: Pool) -> tuple[Tensor, ...]:
    storages = {original: borrow_storage(original) for original in {t.untyped_storage() for t in originals}}
    for storage in storages.values():
        storage._cb_anchor = pool.anchor  # a backward may come after the function was dropped
    return tuple(Layout.of(tensor).on(storages[tensor.untyped_storage()]) for tensor in originals)


class Pool:
    """One private pool of the caching allocator. It lives as long as a recording or a leased tensor does."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.size = 0  # bytes
        # The allocator frees a pool along with its last graph and then refuses the handle.
        self.anchor: torch.cuda.CUDAGraph | None = None
        self.lent: dict[Lease, torch.cuda.Stream] = {}  # handed out on a stream, and not yet found dead
        self.readers: list[torch.cuda.Stream] = []  # where uncaptured work on dead leases may still be queued
        self._holding: list[Lease] = []

    def admits(self, spared: frozenset[int]) -> bool:
        """Whether a recording whose capture spared these leases may replay now."""
        for lease in [lease for lease in self.lent if lease.serial not in spared]:
            if lease.is_live():
                return False
            self._take_back(lease)
        return True

    def _take_back(self, lease: Lease) -> None:
        self.readers += [self.lent.pop(lease), *lease.take_readers()]

    def can_capture(self) -> bool:
        """A live lease that has given up its blocks cannot be spared."""
        return self.admits(frozenset(lease.serial for lease in self._holding))

    def make_room(self) -> frozenset[int]:
        """Frees the blocks of dead leases for the next capture, and returns the leases that it will spare."""
        for lease in [lease for lease in self.lent if not lease.is_live()]:
            self._take_back(lease)
        for lease in self._holding:
            if lease not in self.lent:
                lease.blocks = None
        self._holding = list(self.lent)
        return frozenset(lease.serial for lease in self._holding)

    def lease(self, originals: Sequence[Tensor]) -> Lease:
        self._holding.append(Lease(originals, self))
        return self._holding[-1]
