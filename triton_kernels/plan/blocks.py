"""Plans: how each nest of a kernel is cut into blocks, and how many warps run a block."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.index import Index, Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import Size

VECTOR_BYTES = 16  # the widest access of one thread
MAX_THREADS = 512  # per program: with 128 registers each, 16 warps stay resident


class Traversal(enum.Enum):
    POINTWISE = "pointwise"  # every axis is cut into blocks, one for each program
    PERSISTENT = "persistent"  # a row stays in registers
    LOOPED = "looped"  # a row streams by, once per pass


class BlockedAxis(NamedTuple):
    var: Var
    block: int
    # Whole blocks get code without this axis's mask, which would otherwise rule out vector accesses.
    peeled: bool = False

    @property
    def blocks(self) -> Size:
        return sizes.ceil_div(self.var.extent, self.block)


class Rotation(NamedTuple):
    """A row of odd length is walked from its first aligned element, and its head joins its ragged tail."""

    head: Index  # elements
    vector: int  # elements, of which each whole block then starts at a multiple
    streams: frozenset[Index]


@dataclasses.dataclass(frozen=True)
class NestPlan:
    """`nest` has one variable for each of `axes`. With `nest.parts`, programs loop over the first axis."""

    nest: Nest
    form: Traversal
    axes: tuple[BlockedAxis, ...]
    threads: int
    # Tuple state is merged block by block, not kept lane by lane: that saves an `exp` or a division each.
    merges_blocks: bool = False
    stages: int = 1  # of its loops: all but one are on their way into shared memory
    rotation: Rotation | None = dataclasses.field(default=None, kw_only=True)

    @property
    def grid_axes(self) -> tuple[BlockedAxis, ...]:
        spread = self.axes if self.form is Traversal.POINTWISE else self.axes[:-1]
        return spread[1:] if self.nest.parts else spread

    @property
    def programs(self) -> Size:
        return sizes.product(axis.blocks for axis in self.grid_axes) * (self.nest.parts or 1)

    def __str__(self) -> str:
        blocks = " x ".join(str(axis.block) for axis in self.axes)
        return f"{self.form.value} in blocks of {blocks}"


@dataclasses.dataclass(frozen=True)
class KernelPlan:
    nests: tuple[NestPlan, ...]
    warps: int

    @property
    def programs(self) -> Size:
        return sum(nest.programs for nest in self.nests)

    @property
    def limits(self) -> list[BlockedAxis]:
        """The symbolic axes that have to be neither empty nor longer than their block."""
        rows = [nest.axes[-1] for nest in self.nests if nest.form is Traversal.PERSISTENT]
        return list(dict.fromkeys(axis for axis in rows if not isinstance(axis.var.extent, int)))


class Choice(NamedTuple):
    """Departures from the default plan."""

    warps: int | None = None
    work: float = 1  # scales the elements per thread
    looped: bool = False  # wherever that is possible
    any_size: bool = False  # leaves no `KernelPlan.limits`


def power_of_two(least: float) -> int:
    return 1 << (max(int(least), 1) - 1).bit_length()
