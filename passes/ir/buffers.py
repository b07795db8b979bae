"""Buffers: the arrays that loop nests and library calls read and write."""

from __future__ import annotations

import dataclasses
import math

import torch

from compilebackend.passes.ir.sizes import Size, hint


@dataclasses.dataclass(eq=False, repr=False)
class Buffer:
    """One version of an array. A mutation makes a new Buffer on the same storage.

    Indices count elements of `dtype` from the data pointer of the storage's tensor. Lowering settles the
    layout while it builds the graph. After that a buffer never changes: see `Renaming`.
    """

    name: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    base: Buffer | None = None  # whose memory this is, for a later version or a reinterpretation
    version: int = 0  # how many mutations of the memory came before
    alias_of: Buffer | None = None  # a call returned this tensor, and it may be a view of that one
    donor: Buffer | None = None  # an input whose memory it takes over, if nothing else turns out to hold that

    @property
    def storage(self) -> Buffer:
        buffer = self
        while buffer.base is not None:
            buffer = buffer.base
        return buffer

    @property
    def memory(self) -> Buffer:
        """The same for all buffers that may overlap."""
        storage = self.storage
        return storage if storage.alias_of is None else storage.alias_of.memory

    @property
    def span(self) -> Size:
        """Elements from the first to the last."""
        return 0 if 0 in self.shape else 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides))

    @property
    def bytes_hint(self) -> int:
        shape = [*map(hint, self.shape)]
        span = 1 + sum((n - 1) * hint(step) for n, step in zip(shape, self.strides))
        return 0 if 0 in shape else min(span, math.prod(shape)) * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name
