"""Finds the stages around a wide product that could run a block at a time, and lines up their loops."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import identity
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import ZERO, Index, Var, axes, flatten, unflatten
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.values import Expr, postorder


class Axis(enum.Enum):
    """Of the wide product."""

    BATCH = "batch"
    ROW = "row"
    COLUMN = "column"


Run = tuple[Var, ...]  # the loops that walk an axis, from the slowest


def reads_of(stage: Stage) -> list[Expr]:
    return [value for value in postorder(stage.roots) if value.op == "read"]


def moved(stage: Stage, loops: Mapping[Var, Var], rewriter: Rewriter) -> Stage:
    """With other `loops`. The rewriter gives the old ones in terms of them."""
    stage = stage.rewritten(rewriter)
    if (matmul := Matmul.of(stage)) and matmul.depth in loops:
        a, b = matmul.dot.args
        stage = matmul.finished(values.dot(a, b, (loops[matmul.depth],), matmul.dtype))
    outer, inner = (tuple(loops.get(var, var) for var in group) for group in (stage.outer, stage.inner))
    return dataclasses.replace(stage, outer=outer, inner=inner)


class Link(NamedTuple):
    """A stage in which each axis is one loop. It writes a buffer of the chain's own, unless it scatters."""

    stage: Stage
    along: Mapping[
        Axis, Var
    ]  # a loop may be shorter than the axis, if each step covers several of its points
    original: Stage
    restored: Expr | None  # the read of its buffer at the original's coordinates

    def dim(self, axis: Axis) -> int | None:
        """Of its buffer. None if it reduces along the axis."""
        var = self.along[axis]
        return var.slot if var in self.stage.outer and not self.stage.scatters else None

    def reduces(self, blocked: Iterable[Axis]) -> bool:
        return any(self.dim(axis) is None for axis in blocked)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Each link reads the earlier ones only at its own place along each of `axes`, and none that reduces
    along a blocked axis is read by another."""

    links: Sequence[Link]  # the first with a wide buffer is a product
    extents: Mapping[Axis, Size]  # the common steps of each axis that all links walk
    wide: frozenset[Buffer]

    def can_block(self, axis: Axis) -> bool:
        """What reduces along it must be complete only after the last block."""
        if axis not in self.extents:
            return False
        read = {value.buffer for link in self.links for value in reads_of(link.stage)}
        across = [link.stage for link in self.links if axis in link.along and link.dim(axis) is None]
        return all(axis in link.along for link in self.links) and all(
            stage.buffer not in read and accumulation(stage) for stage in across
        )


def accumulation(stage: Stage) -> str | None:
    """The reducer that joins the stage's results for separate blocks, if a primitive one does."""
    if stage.scatters:
        return "sum" if stage.mode == "add" else None
    if stage.value.op == "reduce" and stage.value.attr[0] in ("sum", "max", "min"):
        return stage.value.attr[0]
    return "sum" if stage.value.has_dot else None


def _position(coords: Sequence[Index], shape: Sequence[Size], dims: Iterable[int]) -> Index:
    dims = list(dims)
    return flatten([coords[dim] for dim in dims], sizes.dense_strides([shape[dim] for dim in dims]))


def _walk(read: Expr, dims: Sequence[int]) -> Run | None:
    """The loops by which the read passes over these dimensions once, in order."""
    position = _position(read.indices, read.buffer.shape, dims)
    if not position.is_affine or position.offset != 0:
        return None
    terms = sorted(position.terms, key=lambda term: -sizes.hint(term[1]))
    run = tuple(var for var, _ in terms if isinstance(var, Var))
    extents = [var.extent for var in run]
    whole = sizes.product(extents) == sizes.product(read.buffer.shape[dim] for dim in dims)
    return run if whole and tuple(map(position.factor, run)) == sizes.dense_strides(extents) else None


def _leading(run: Run, stage: Stage) -> Run:
    """As long as they are of one kind. A block holds all of the rest."""
    kept = run[0] in stage.outer
    return tuple(itertools.takewhile(lambda var: (var in stage.outer) == kept, run))


def _follow(stages: Sequence[Stage], seed: Stage, start: Run) -> dict[Stage, Run] | None:
    """The run of each stage that walks the axis. None if some stage reads across it."""
    runs, makers = {seed: start}, {stage.buffer: stage for stage in stages}
    edges = [(makers[r.buffer], r, stage) for stage in stages for r in reads_of(stage) if r.buffer in makers]
    dims = lambda stage: [var.slot for var in runs[stage] if var in stage.outer]
    for _ in stages:
        for maker, read, reader in edges:
            if maker in runs and reader not in runs and dims(maker) and (run := _walk(read, dims(maker))):
                runs[reader] = _leading(run, reader)
            elif reader in runs and maker not in runs:
                free = sum(var.free for var in runs[reader])
                orders = itertools.permutations(
                    at for at, each in enumerate(read.indices) if each.free & free
                )
                found = (order for order in orders if order and _walk(read, order) == runs[reader])
                if order := next(found, None):
                    runs[maker] = tuple(maker.outer[at] for at in order)
    for maker, read, reader in edges:
        if maker in runs and dims(maker):
            run = _walk(read, dims(maker))
            if not run or _leading(run, reader) != runs.get(reader):
                return None
    return runs


def _common_steps(runs: Iterable[Run]) -> Size | None:
    extents = {sizes.product(var.extent for var in run) for run in runs}
    return next((n for n in extents if all(sizes.exact_div(m, n) is not None for m in extents)), None)


def line_up(stages: Sequence[Stage], seed: Stage, wide: set[Buffer]) -> Chain:
    """Merges the loops of each stage, and the dimensions of its buffer, that make up one axis."""
    *batch, row, column = seed.outer
    starts = {Axis.BATCH: [var for var in batch if var.extent != 1], Axis.ROW: [row], Axis.COLUMN: [column]}
    runs: dict[Axis, dict[Stage, Run]] = {}
    extents: dict[Axis, Size] = {}
    for axis, start in starts.items():
        found = _follow(stages, seed, tuple(start)) if start else None
        taken = lambda stage: {var for each in runs.values() for var in each.get(stage, ())}
        apart = found and all(taken(stage).isdisjoint(run) for stage, run in found.items())
        if found and apart and (steps := _common_steps(found.values())) not in (None, 1):
            runs[axis], extents[axis] = found, steps  # type: ignore[assignment]
    links: dict[Buffer, Link] = {}
    merged_dims: dict[Buffer, list[list[int]]] = {}
    for stage in stages:
        own = {axis: found[stage] for axis, found in runs.items() if stage in found}
        merged_dims[stage.buffer] = [[v.slot for v in run] for run in own.values() if run[0] in stage.outer]
        links[stage.buffer] = _link(stage, own, links, merged_dims)
    return Chain(list(links.values()), extents, frozenset(links[each].stage.buffer for each in wide))


def _merged(coords: Sequence[Index], shape: Sequence[Size], groups: Iterable[list[int]]) -> tuple[Index, ...]:
    result = list(coords)
    for dims in groups:
        for dim in dims:
            result[dim] = _position(coords, shape, dims) if dim == dims[0] else ZERO
    return tuple(result)


def _link(
    stage: Stage,
    runs: Mapping[Axis, Run],
    links: Mapping[Buffer, Link],
    groups: Mapping[Buffer, list[list[int]]],
) -> Link:
    loops: dict[Var, Var] = {}
    mapping: dict[Var, Index] = {}
    for run in runs.values():
        extents = [var.extent for var in run]
        loops |= {
            var: Var(var.slot, sizes.product(extents) if var is run[0] else 1, var.inner) for var in run
        }
        mapping |= zip(run, unflatten(loops[run[0]].index, extents))

    def redirected(read: Expr) -> Expr:
        if read.op != "read" or read.buffer not in links:
            return read
        coords = _merged(read.indices, read.buffer.shape, groups[read.buffer])
        return values.access("read", links[read.buffer].stage.buffer, coords, read.mask)

    along = {axis: loops[run[0]] for axis, run in runs.items()}
    new = moved(stage, loops, Rewriter(mapping, visit=redirected))
    new = dataclasses.replace(new, inner=tuple(var for var in new.inner if var.extent != 1))
    if stage.scatters:
        return Link(new, along, stage, None)
    shape = tuple(var.extent for var in new.outer)
    buffer = Buffer(
        stage.buffer.name, shape, sizes.dense_strides(shape), stage.buffer.dtype, stage.buffer.device
    )
    assert new.outer == axes(shape)
    coords = _merged(stage.coords, stage.buffer.shape, groups[stage.buffer])
    new = dataclasses.replace(new, buffer=buffer, coords=identity(shape))
    return Link(new, along, stage, values.access("read", buffer, coords))
