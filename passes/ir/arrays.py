"""Arrays: tensors as views of buffers, where a view is a map of coordinates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import ZERO, Index, as_index, axes, flatten, recombine, unflatten
from compilebackend.passes.ir.sizes import Size


def identity(shape: Sequence[Size]) -> tuple[Index, ...]:
    return _identity(tuple(shape))


@functools.lru_cache(1024)
def _identity(shape: tuple[Size, ...]) -> tuple[Index, ...]:
    return tuple(var.index for var in axes(shape))


@dataclasses.dataclass(frozen=True)
class Array:
    """`coords` are the buffer's coordinates, in terms of `axes(shape)`."""

    buffer: Buffer
    shape: tuple[Size, ...]
    coords: tuple[Index, ...]

    @staticmethod
    def of(buffer: Buffer) -> Array:
        return Array(buffer, buffer.shape, identity(buffer.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.buffer.shape and self.coords == identity(self.shape)

    def locate(self, coords: Sequence[Index | Size]) -> tuple[Index, ...]:
        """Where the element at `coords` is in the buffer. Broadcasts as torch does."""
        given = [as_index(coord) for coord in coords[len(coords) - self.rank :]]
        if self.is_whole:
            return tuple(ZERO if extent == 1 else coord for extent, coord in zip(self.shape, given))
        return tuple(recombine(coord.replace(lambda var: given[var.slot])) for coord in self.coords)  # type: ignore[union-attr]

    def at(self, coords: Sequence[Index | Size], mask: values.Expr | None = None) -> values.Expr:
        if 0 in self.shape:
            return values.const(0, self.dtype)
        return values.access("read", self.buffer, self.locate(coords), mask)

    def view(self, shape: Sequence[Size], source: Callable[[list[Index]], Sequence[Index | Size]]) -> Array:
        """`source` maps the view's coordinates to this array's."""
        return Array(self.buffer, tuple(shape), self.locate(source(list(identity(shape)))))

    def expand(self, shape: Sequence[Size]) -> Array:
        return self.view(shape, lambda at: at)

    def permute(self, order: Sequence[int]) -> Array:
        shape = [self.shape[dim] for dim in order]
        return self.view(shape, lambda at: [at[order.index(dim)] for dim in range(self.rank)])

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Array:
        shape = replaced(self.shape, dim, length)
        return self.view(shape, lambda at: replaced(at, dim, at[dim] * step + start))

    def reshape(self, shape: Sequence[Size]) -> Array:
        if 0 in shape or 0 in self.shape:
            return self.view(shape, lambda at: [ZERO] * self.rank)

        def source(at: list[Index]) -> list[Index]:
            coords: list[Index] = []
            for old, new in _groups(self.shape, shape):
                position = flatten(at[new], sizes.dense_strides(shape[new]))
                coords += unflatten(position, self.shape[old])
            return coords

        return self.view(shape, source)

    def layout(self, strides: Sequence[Size] | None = None) -> tuple[tuple[Size, ...], Size] | None:
        """Its strides and offset if the buffer has `strides`, or None if no strides can express it."""
        strides = self.buffer.strides if strides is None else strides
        if self.is_whole:
            return tuple(strides), 0
        position = flatten(self.coords, strides)
        if not position.is_affine:
            return None
        own, dense = axes(self.shape), sizes.dense_strides(self.shape)
        found = [step if var.extent == 1 else position.factor(var) for var, step in zip(own, dense)]
        return (tuple(found), position.offset) if all(sizes.hint(step) >= 0 for step in found) else None


def replaced(items: Sequence, position: int, item: object) -> list:
    return [*items[:position], item, *items[position + 1 :]]


def _groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """The shortest runs of dimensions that have as many elements in one shape as in the other."""
    ends = {sizes.product(new[:end]): end for end in range(1, len(new))}
    groups, (i, j) = [], (0, 0)
    for end in range(1, len(old)):
        if (other := ends.get(sizes.product(old[:end]), 0)) > j:
            groups.append((slice(i, end), slice(j, other)))
            i, j = end, other
    return [*groups, (slice(i, None), slice(j, None))]
