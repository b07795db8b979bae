"""What the choice of a nest's blocks starts from: which way its data lies, and how large it is."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.index import Index, Var, unflatten
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import hint
from compilebackend.triton_kernels.plan.access import contiguous_bytes, narrowest_stream
from compilebackend.triton_kernels.plan.blocks import (
    MAX_THREADS,
    VECTOR_BYTES,
    BlockedAxis,
    Choice,
    power_of_two,
)
from compilebackend.triton_kernels.plan.gpu import Gpu

PEEL_ELEMENTS = 1 << 16  # below this, vector accesses are not worth a second copy of the code


def clamp(value: int, low: int, high: int) -> int:
    return max(min(value, high), low)


def power_of_two_within(most: float) -> int:
    return max(power_of_two(int(most) + 1) // 2, 1)


def flattened(nest: Nest, outer: Sequence[Sequence[Var]], inner: Sequence[Sequence[Var]] = ()) -> Nest:
    """The nest with one variable for each group of its own."""
    mapping: dict[Var, Index] = {}
    merged: dict[bool, list[Var]] = {False: [], True: []}
    for is_inner, groups in ((False, outer), (True, inner)):
        for slot, group in enumerate(groups):
            shape = [var.extent for var in group]
            merged[is_inner].append(flat := Var(slot, sizes.product(shape), is_inner))
            mapping.update(zip(group, unflatten(flat.index, shape)))
    return nest.over(merged[False], merged[True], mapping)


class Shape:
    """A nest seen as `rows` outer points, each with `width` inner ones."""

    def __init__(self, nest: Nest, gpu: Gpu, choice: Choice = Choice()) -> None:  # noqa: B008
        self.nest, self.gpu, self.choice = nest, gpu, choice
        self.contiguous = contiguous_bytes(nest)
        self.itemsize = narrowest_stream(nest)
        self.vector = VECTOR_BYTES // self.itemsize
        self.rows, self.width = hint(nest.outer_size), hint(nest.inner_size)
        along_inner = sum(self.contiguous[var] for var in nest.inner)
        along_outer = sum(self.contiguous[var] for var in nest.outer)
        self.by_columns = along_outer > along_inner and self.rows > 1
        self.mixed = min(along_outer, along_inner) * 4 > max(along_outer, along_inner)
        self.outer, self.inner = self._ordered(nest.outer), self._ordered(nest.inner)

    def _ordered(self, group: Sequence[Var]) -> list[Var]:
        """With the axis along which most bytes are contiguous last."""
        fastest = max(reversed(group), key=self.contiguous.__getitem__, default=None)
        return sorted(group, key=lambda var: var is fastest)

    def in_order(self, outer: list[Var]) -> Shape:
        changed = copy.copy(self)
        changed.outer = outer
        return changed

    def threads(self, preferred: int) -> int:
        if self.choice.warps:
            return self.choice.warps * self.gpu.warp_size
        return clamp(preferred, self.gpu.warp_size, MAX_THREADS)

    def scaled(self, per_thread: int) -> int:
        return max(int(per_thread * self.choice.work), 1)

    def axis(self, var: Var, block: int, contiguous: bool = False) -> BlockedAxis:
        """Symbolic extents keep their block, since they may be far larger than their hint."""
        if isinstance(var.extent, int):
            block = min(block, power_of_two(var.extent))
        extent = hint(var.extent)
        large = self.rows * max(self.width, 1) >= PEEL_ELEMENTS
        return BlockedAxis(
            var, block, contiguous and large and extent > 2 * block and extent % self.vector != 0
        )

    def outer_groups(self, block: int) -> list[list[Var]]:
        """The outer axes in two groups if a block never leaves the second, so that the first is a scalar."""
        for cut in reversed(range(1, len(self.outer))):
            extent = sizes.product(var.extent for var in self.outer[cut:])
            if block > 1 and sizes.exact_div(extent, block) is not None:
                return [self.outer[:cut], self.outer[cut:]]
        return [self.outer]
