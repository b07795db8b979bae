"""Writes a stage that narrows a wide product as one formula over a tile's variables."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping, Sequence

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, as_index, flatten
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.ranges import decided
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.products.chains import reads_of
from compilebackend.passes.products.columns import on_positions
from compilebackend.triton_kernels.plan.tiles import DEPTH_BYTES, MIN_BLOCK
from compilebackend.triton_kernels.products import tiling

MAX_PRODUCTS = 4  # blocks of scores that one turn can hold


@dataclasses.dataclass(frozen=True)
class Reader:
    stage: Stage  # over `loops`, with its total in `total`
    total: Expr | None  # None if it scatters
    loops: tiling.TileLoops
    unsummed: dict[Var, Index]  # its summed loops that are not streamed, and so are left to a later stage
    product: Buffer  # whose axes it follows
    by_rows: bool | None  # whether it owns that product's rows or its columns; None if not simply either
    origins: tuple[Origin, ...]


class Readers:
    def __init__(self, cx: Builder, wide: Mapping[Buffer, Stage]) -> None:
        self.cx, self.wide = cx, wide
        self.depths: dict[Size, Var] = {}

    def of(self, stage: Stage) -> Reader:
        origins: list[Origin] = []

        def down_to_products(read: Expr) -> Expr:
            source = self.wide.get(read.buffer) if read.op == "read" else None
            if source is None or source.value.has_dot:
                return decided(read)  # Triton pipelines no loop that has a check in it
            if source.inner:
                raise tiling.Untileable(f"{source.origins[-1].operator} leaves it as large")
            origins.extend(source.origins)
            return inliner(tiling.substituted(source, read))

        inliner = Rewriter(visit=down_to_products)
        stage = stage.rewritten(inliner)
        reads = [read for read in reads_of(stage) if read.buffer in self.wide]
        if not 0 < len(reads) <= MAX_PRODUCTS:
            raise tiling.Untileable(f"{stage.origins[-1].operator} reads it in {len(reads)} places")
        anchor = min(reads, key=lambda read: list(self.wide).index(read.buffer))
        loops, mapping, unsummed = _line_up(stage, anchor)
        place = Rewriter(mapping)
        *batch, row, column = place(anchor).indices
        shape = anchor.buffer.shape
        plain = flatten(batch, sizes.dense_strides(shape[:-2])) is loops.batch.index and anchor.mask is None
        orders = {(loops.owned, loops.streamed): True, (loops.streamed, loops.owned): False}
        fits = lambda r, c: (r.index, c.index, r.extent, c.extent) == (row, column, *shape[-2:])
        by_rows = next((rows for pair, rows in orders.items() if plain and fits(*pair)), None)

        def multiplied(read: Expr) -> Expr:
            if read.op != "read" or read.buffer not in self.wide:
                return on_positions(read)
            origins.extend(self.wide[read.buffer].origins)
            return self._product(read, loops, origins)

        place = Rewriter(mapping, visit=multiplied)
        total: Expr | None
        if matmul := Matmul.of(stage):
            a, b = (self._copied(place(each), origins) for each in matmul.dot.args)
            total = _oriented(a, b, loops.streamed, loops.held, loops.owned, matmul.dtype)
            place.done[matmul.dot] = total
        else:
            total = None if stage.scatters else place(stage.value)
        parts = {var: mapping[var] for var in unsummed}
        return Reader(
            stage.rewritten(place), total, loops, parts, anchor.buffer, by_rows, (*origins, *stage.origins)
        )

    def _copied(self, operand: Expr, origins: list[Origin]) -> Expr:
        """A tile reads any layout, so a copy that was made for the library is not needed."""

        def is_copy(stage: Stage, _: Expr) -> bool:
            value = stage.value
            return value.op == "read" and not value.children and value.buffer.dtype == stage.buffer.dtype

        return tiling.expanded(self.cx, operand, is_copy, origins) if operand.op == "read" else operand

    def _product(self, read: Expr, loops: tiling.TileLoops, origins: list[Origin]) -> Expr:
        matmul = Matmul.of(self.wide[read.buffer])
        assert matmul is not None
        stage, extent = matmul.stage, matmul.depth.extent
        if hint(extent) * matmul.dtype.itemsize > DEPTH_BYTES or not self.wide.keys().isdisjoint(stage.reads):
            raise tiling.Untileable("its operands do not fit the registers")
        depth = self.depths.setdefault(extent, Var(1 + len(self.depths), extent, True))
        mapping, operands = dict(zip(stage.outer, read.indices)), []
        for operand, over in zip(matmul.dot.args, matmul.operand_axes):
            inside = values.TRUE  # the read's own mask would tie each operand to the other's axis
            for var in over if read.mask is not None else ():
                inside &= values.in_range(mapping[var], var.extent) if var in mapping else values.TRUE
            placed = Rewriter(mapping | {matmul.depth: depth.index}, inside)
            operands.append(placed(self._copied(operand, origins)))
        (a, b), rewriter = operands, Rewriter(mapping, read.mask)
        rewriter.done[matmul.dot] = _oriented(a, b, depth, loops.streamed, loops.owned, matmul.dtype)
        value = rewriter(stage.value)
        return value if read.mask is None else values.where(read.mask, value, 0)


def _oriented(a: Expr, b: Expr, over: Var, across: Var, owned: Var, dtype: torch.dtype) -> Expr:
    """The first operand varies along the owned axis, and the second `across`."""
    a, b = (b, a) if b.free & owned.free else (a, b)
    if a.free & across.free or b.free & owned.free or b.has_dot or dtype not in tiling.DTYPES:
        raise tiling.Untileable(f"its readers do not see it as a product of {dtype} matrices")
    return values.dot(a, b, [over], dtype)


def _line_up(stage: Stage, read: Expr) -> tuple[tiling.TileLoops, dict[Var, Index], list[Var]]:
    """Sorts the stage's loops by the product's axis that they walk. Also gives `Reader.unsummed`."""
    matmul = Matmul.of(stage)
    summed: Collection[Var] = [matmul.depth] if matmul else stage.outer if stage.scatters else stage.inner
    if not (matmul or stage.scatters or stage.value.op == "reduce"):
        raise tiling.Untileable(f"{stage.origins[-1].operator} neither reduces nor multiplies it")
    left = [var for var in dict.fromkeys((*stage.outer, *summed)) if var.extent != 1]

    def take(position: Index) -> list[Var]:
        found = [var for var in left if var.free & position.free]
        left[:] = [var for var in left if var not in found]
        return sorted(found, key=lambda var: -abs(hint(position.factor(var))))

    *leading, row, column = read.indices
    columns, rows = take(column), take(row)
    batch = take(flatten(leading, sizes.dense_strides(read.buffer.shape[:-2])))
    length = lambda group: hint(sizes.product(var.extent for var in group if var in summed))
    is_kept = lambda group: any(var not in summed for var in group)
    by_columns = length(columns) > 1 and (length(rows) == 1 or is_kept(rows) or not is_kept(columns))
    along, owned = (columns, rows) if by_columns else (rows, columns)
    streamed = [var for var in along if var in summed]
    held = [var for var in left if matmul and var in stage.outer[-2:]]
    other = [var for var in (*along, *left) if var not in streamed and var not in held]
    loops, mapping = tiling.TileLoops.merging(
        batch=batch, other=other, owned=owned, held=held, streamed=streamed
    )
    too_wide = matmul and hint(loops.held.extent) * matmul.dtype.itemsize > DEPTH_BYTES
    if _is_short(streamed) or not owned or too_wide:
        raise tiling.Untileable(f"the results of {stage.origins[-1].operator} do not fit the registers")
    return (
        loops,
        mapping,
        [] if stage.scatters else [var for var in mapping if var in summed and var not in streamed],
    )


def _is_short(loops: Sequence[Var]) -> bool:
    extent = sizes.product(var.extent for var in loops)
    return isinstance(extent, int) and extent < MIN_BLOCK


def as_sum(cx: Builder, read: Expr, stage: Stage) -> tuple[Stage, Expr] | None:
    """One element of each row, such as a label's, as a sum over that row. Gives its stage, and its read."""
    picked = [dim for dim, index in enumerate(read.indices) if index.values]
    *others, last = read.indices
    if not picked and not last.free & ~functools.reduce(operator.or_, (index.free for index in others)):
        picked = [len(others)]
    loops = [var for var in (*stage.outer, *stage.inner) if var.free & read.free]
    count = hint(sizes.product(var.extent for var in loops))
    if len(picked) != 1 or stage.value.has_dot:
        return None
    (dim,), shape = picked, read.buffer.shape
    if count * hint(shape[dim]) > MAX_PRODUCTS * hint(sizes.product(shape)):
        return None
    outer = tuple(Var(slot, var.extent, False) for slot, var in enumerate(loops))
    moved = Rewriter({old: new.index for old, new in zip(loops, outer)})(read)
    along = Var(0, shape[dim], True)
    coords = (*moved.indices[:dim], along.index, *moved.indices[dim + 1 :])
    chosen = values.index_value(along.index).eq(values.index_value(moved.indices[dim]))
    term = values.where(chosen, values.access("read", read.buffer, coords, moved.mask), 0)
    buffer = cx.buffer([var.extent for var in outer], read.dtype)
    at = tuple(var.index for var in outer)
    picking = Stage(buffer, outer, (along,), at, values.reduce("sum", [term]), stage.origins[-1:])
    return picking, values.access("read", buffer, tuple(var.index for var in loops))


def _addends(value: Expr) -> list[Expr]:
    if value.op == "add":
        return [*_addends(value.args[0]), value.args[1]]
    return [] if value.number == 0 else [value]


def rolled_up(stage: Stage) -> Stage:
    """A scatter that adds a short sum, as over a bias's batch, with a loop of its own for that sum."""
    terms = _addends(stage.value)
    if not stage.scatters or len(terms) < 2:
        return stage
    var, general = Var(len(stage.outer), len(terms), False), Rewriter()
    for a, b in zip(*([each for each in postorder([term]) if each.op == "read"] for term in terms[:2])):
        moves = [later - first for first, later in zip(a.indices, b.indices)]
        if a.buffer is b.buffer and not any(move.terms for move in moves):
            coords = tuple(first + var.index * move.offset for first, move in zip(a.indices, moves))
            general.done[a] = values.access("read", a.buffer, coords, a.mask)
    value = general(terms[0])
    if any(Rewriter({var: as_index(at)})(value) is not term for at, term in enumerate(terms)):
        return stage
    return dataclasses.replace(stage, outer=(*stage.outer, var), value=value)
