"""The memory pools that recordings share, and the leases that keep activations in them intact.

A recording owns no memory: what it allocated goes back to its pool when the capture ends, and the next
capture reuses it. So a replay may overwrite any byte of the pool except those that were allocated throughout
its own capture. Results that must outlast a replay are either copied out or put on a `Lease`, and a recording
replays only while every live lease of its pool is one that its capture spared.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, UntypedStorage

from compilebackend.cudagraphs.engine.layouts import View
from compilebackend.torch_private import readers
from compilebackend.torch_private.storages import borrow_storage, holder_counter


def is_leased(storage: UntypedStorage) -> bool:
    return hasattr(storage, "cb_anchor")


class Lease:
    """The results that one recording leaves in its pool. Every replay hands out the same tensor objects."""

    def __init__(self, originals: Sequence[Tensor], pool: Pool) -> None:
        readers.listen()
        # While these are held, the allocator places later captures around them.
        self.blocks: set[UntypedStorage] | None = {tensor.untyped_storage() for tensor in originals}
        self.tensors = _lend(originals, pool)
        self._storages = tuple({tensor.untyped_storage() for tensor in self.tensors})
        self._objects = self.tensors + self._storages
        self._holders = holder_counter(self.tensors, self._storages)
        self._idle = self._references()

    def _references(self) -> int:
        return sum(map(sys.getrefcount, self._objects)) + self._holders()

    def is_live(self) -> bool:
        return self._references() != self._idle

    def take_readers(self) -> list[torch.cuda.Stream]:
        return [s for each in filter(readers.has_readers, self._storages) for s in readers.take_readers(each)]


def _lend(originals: Sequence[Tensor], pool: Pool) -> tuple[Tensor, ...]:
    storages = {original: borrow_storage(original) for original in {t.untyped_storage() for t in originals}}
    for storage in storages.values():
        storage.cb_anchor = pool.anchor  # a backward may come after the function was dropped
    return tuple(View.of(tensor).on(storages[tensor.untyped_storage()]) for tensor in originals)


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

    def admits(self, spared: Collection[Lease]) -> bool:
        """Whether a recording whose capture spared these leases may replay now."""
        for lease in [lease for lease in self.lent if lease not in spared]:
            if lease.is_live():
                return False
            self._take_back(lease)
        return True

    def _take_back(self, lease: Lease) -> None:
        self.readers += [self.lent.pop(lease), *lease.take_readers()]

    def can_capture(self) -> bool:
        """A live lease that has given up its blocks cannot be spared."""
        return self.admits(self._holding)

    def make_room(self) -> frozenset[Lease]:
        """Frees the blocks of dead leases for the next capture, and returns the leases that it will spare."""
        for lease in [lease for lease in self.lent if not lease.is_live()]:
            self._take_back(lease)
        for lease in self._holding:
            if lease not in self.lent:
                lease.blocks = None
        self._holding = list(self.lent)
        return frozenset(self.lent)

    def lease(self, originals: Sequence[Tensor]) -> Lease:
        self._holding.append(Lease(originals, self))
        return self._holding[-1]
