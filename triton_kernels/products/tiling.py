"""What matmuls and chains share on their way to a tile: its variables, its operands and its call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, flatten, unflatten
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.libraries.tiled import call_of
from compilebackend.passes.lowering.builder import Builder
from compilebackend.triton_kernels.plan.gpu import Gpu
from compilebackend.triton_kernels.plan.tiles import OWNED_BLOCK

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Untileable(Exception):
    """Says why a chain cannot run as tiles."""


class TileLoops(NamedTuple):
    """A tile's variables. Stages with the same extents get the same ones, and so share their values."""

    batch: Var
    other: Var
    part: Var
    owned: Var
    held: Var
    streamed: Var

    @staticmethod
    def merging(**groups: Sequence[Var]) -> tuple[TileLoops, dict[Var, Index]]:
        """One variable for each group of a stage's loops, and those loops in terms of them."""
        merged, mapping = [], dict[Var, Index]()
        for slot, name in enumerate(TileLoops._fields):
            extents = [var.extent for var in groups.get(name, ())]
            inner = name == "streamed"
            merged.append(var := Var(0 if inner else slot, sizes.product(extents), inner))
            mapping.update(zip(groups.get(name, ()), unflatten(var.index, extents)))
        return TileLoops(*merged), mapping

    @property
    def programs(self) -> int:
        """Roughly, for one part and one held block."""
        return max(
            hint(self.batch.extent * self.other.extent) * -(-hint(self.owned.extent) // OWNED_BLOCK), 1
        )

    def in_parts(self, count: int) -> TileLoops:
        return self._replace(part=Var(self.part.slot, max(count, 1), False))


def has_tiles(gpu: Gpu) -> bool:
    """Triton's `dot` needs Ampere for bfloat16, and for copies that overlap it."""
    return gpu.is_amd or int(gpu.architecture.removeprefix("sm_")) >= 80


def follows_tf32(gpu: Gpu) -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and (
        not gpu.is_amd or gpu.architecture == "gfx942"
    )


def substituted(stage: Stage, read: Expr) -> Expr:
    """What a read of an elementwise stage gives."""
    value = Rewriter(dict(zip(stage.outer, read.indices)), read.mask)(stage.value)
    return value if read.mask is None or value.op == "read" else values.where(read.mask, value, 0)


def is_elementwise(stage: Stage) -> bool:
    return stage.defines and not stage.inner and not stage.value.has_dot


def expanded(cx: Builder, value: Expr, wanted: Callable[[Stage, Expr], bool], origins: list[Origin]) -> Expr:
    """With the `wanted` elementwise stages in place of their reads. `origins` collects theirs."""

    def visit(read: Expr) -> Expr:
        stage = cx.producers.get(read.buffer) if read.op == "read" else None
        if stage is None or not is_elementwise(stage) or stage.buffer in cx.graph.stored:
            return read
        if any(cx.current(Array.of(each)).buffer is not each for each in stage.reads) or not wanted(
            stage, read
        ):
            return read
        origins.extend(stage.origins)
        return rewriter(substituted(stage, read))

    rewriter = Rewriter(visit=visit)
    return rewriter(value)


def position(cx: Builder, buffer: Buffer, coords: Iterable[Index]) -> Index:
    cx.fix(buffer)
    return flatten(list(coords), buffer.strides)


def add_tile(cx: Builder, tile: Tile) -> None:
    """Its stores have flat indices already, and its reads get them here."""

    def load(read: Expr) -> Expr:
        if read.op != "read":
            return read
        return values.access("load", read.buffer, position(cx, read.buffer, read.indices), read.mask)

    tile = dataclasses.replace(
        tile.rewritten(Rewriter(visit=load)), origins=tuple(dict.fromkeys(tile.origins))
    )
    cx.replay(call_of(tile))
