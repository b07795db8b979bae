"""Runs a chain as tiles: the readers of a wide product that own the same axis share one, and its passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from compilebackend.passes.diagnostics import log
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import INNER, axes
from compilebackend.passes.ir.nests import Origin, Store
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.reducers import REDUCERS
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.products.chains import Axis, Chain, reads_of
from compilebackend.passes.products.columns import is_unusual, visible_columns
from compilebackend.passes.products.hidden import Hidden, variables
from compilebackend.triton_kernels.plan.gpu import Gpu
from compilebackend.triton_kernels.plan.tiles import MAX_HELD
from compilebackend.triton_kernels.plan.totals import rescalable
from compilebackend.triton_kernels.products import tiling
from compilebackend.triton_kernels.products.readers import Reader, Readers, as_sum, rolled_up

WAVES = 2  # programs for each multiprocessor, so that one computes while the other waits
MIN_PART = 512  # streamed points
PART_PER_HELD = 16  # streamed points for each partial sum, which then take few bytes beside the scores'
MIN_COSTLY_PARTS = 4  # where parts end in a kernel of their own, and the next computes the scores again


@dataclasses.dataclass(eq=False)
class _Group:
    """What will be one tile. Until then it stands among the graph's steps."""

    loops: tiling.TileLoops
    by_rows: bool | None  # None if it skips no blocks
    stores: list[Store] = dataclasses.field(default_factory=list)
    known: dict[Expr, Expr] = dataclasses.field(default_factory=dict)  # the reads of what is in registers
    alarms: list[Expr] = dataclasses.field(default_factory=list)
    origins: list[Origin] = dataclasses.field(default_factory=list)
    sums: int = 0  # products whose results it holds

    @property
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def reads(self) -> list[Buffer]:
        roots = [*self.alarms, *(root for store in self.stores for root in store.roots)]
        return [value.buffer for value in postorder(roots) if value.op == "read"]

    def takes(self, loops: tiling.TileLoops, by_rows: bool | None, multiplies: bool) -> bool:
        same = (loops._replace(held=self.loops.held), by_rows) == (self.loops, self.by_rows)
        room = loops.held is self.loops.held and (self.sums + 1) * hint(loops.held.extent) <= MAX_HELD
        return same and (not multiplies or not self.sums or room)


def tile_chain(
    gpu: Gpu, cx: Builder, chain: Chain, hidden: Hidden | None, needed: Collection[Buffer]
) -> bool:
    """`needed` has the buffers that later steps read. After a failure, `cx` is of no use."""
    try:
        if not tiling.has_tiles(gpu):
            raise tiling.Untileable(f"{gpu.architecture} cannot multiply blocks")
        _Tiling(gpu, cx, chain, hidden).run(needed)
    except tiling.Untileable as reason:
        log("fusion", f"{cx.origin.operator} does not stay in registers: {reason}  {cx.origin.line}")
        return False
    return True


class _Tiling:
    def __init__(self, gpu: Gpu, cx: Builder, chain: Chain, hidden: Hidden | None) -> None:
        self.gpu, self.cx, self.chain, self.hidden = gpu, cx, chain, hidden
        self.wide = {k.original.buffer: k.original for k in chain.links if k.stage.buffer in chain.wide}
        self.others = [link.original for link in chain.links if link.stage.buffer not in chain.wide]
        self.readers = Readers(cx, self.wide)
        originals = {link.stage.buffer: link.original.buffer for link in chain.links}
        self.trusted = {originals.get(each, each) for each in hidden.trusts} if hidden else set()
        self.recipes: dict[Buffer, Stage] = {}  # the elementwise stages between the readers
        self.partials: dict[Any, list[Array]] = {}
        self.steps: list[Any] = cx.graph.steps
        self.first = len(self.steps)

    def run(self, needed: Collection[Buffer]) -> None:
        for stage in map(rolled_up, self.others):
            for read in (read for read in reads_of(stage) if read.buffer in self.wide):
                if found := as_sum(self.cx, read, stage):
                    self._add(found[0])
                    rewriter = Rewriter()
                    rewriter.done[read] = found[1]
                    stage = stage.rewritten(rewriter)
            self._add(stage)
        planned, live = self.steps[self.first :], {each.memory for each in needed}
        del self.steps[self.first :]
        kept = []
        for step in reversed(planned):
            if isinstance(step, _Group):
                step.stores = [store for store in step.stores if store.buffer.memory in live]
            if isinstance(step, _Group) and not step.stores:
                continue
            if isinstance(step, _Group) or step.buffer.memory in live or _has_checks(step):
                live.update(each.memory for each in step.reads)
                kept.append(step)
        for step in reversed(kept):
            self._finish(step) if isinstance(step, _Group) else self.cx.replay(step)

    def _add(self, stage: Stage) -> None:
        if self.wide.keys().isdisjoint(stage.reads):
            self.cx.add(stage)
            if tiling.is_elementwise(stage):
                self.recipes[stage.buffer] = stage
            return
        if stage.scatters and stage.buffer.dtype in values.NARROW_FLOATS:
            self._scatter_widely(stage)
            return
        reader = self.readers.of(stage)
        loops = reader.loops.in_parts(self._parts(reader))
        if reader.total is not None and (reader.unsummed or loops.part.extent != 1):
            self._in_two_stages(stage, reader, loops)
            return
        placed = reader.stage
        index = tiling.position(self.cx, stage.buffer, placed.coords)
        store = Store(
            stage.buffer, index, placed.value, stage.scatters, placed.mask, stage.mode, stage.scatters
        )
        group = self._join(reader, loops, [store])
        if stage.defines and not stage.value.has_dot:
            value = group.stores[-1].value
            group.known[values.access("read", stage.buffer, placed.coords)] = value
            group.alarms += [is_unusual(value)] * (stage.buffer in self.trusted)

    def _scatter_widely(self, stage: Stage) -> None:
        """An element may get millions of terms, most of which 16 bits would lose."""
        cx, buffer = self.cx, stage.buffer
        zeros = cx.compute(buffer.shape, torch.float32, lambda _: 0)
        self.steps.insert(self.first, self.steps.pop())
        sums, at = cx.mutated(zeros), identity(buffer.shape)
        self._add(dataclasses.replace(stage, buffer=sums.buffer))
        value = values.access("read", buffer.storage, at) + sums.at(at)
        cx.add(Stage(buffer, axes(buffer.shape), (), at, value, stage.origins[-1:], defines=False))

    def _skips(self, reader: Reader) -> bool | None:
        """Its `by_rows`, if the proof that columns are hidden is about its own axes."""
        link = next(link for link in self.chain.links if link.original.buffer is reader.product)
        along = [link.along[axis].slot if axis in link.along else None for axis in (Axis.ROW, Axis.COLUMN)]
        upright = along == [var.slot for var in link.original.outer[-2:]]
        return reader.by_rows if self.hidden and upright and not reader.unsummed else None

    def _parts(self, reader: Reader) -> int:
        """With few owned blocks, several programs share each. Two symbolic lengths tend to grow together."""
        loops = reader.loops
        if self.hidden or not any(isinstance(var.extent, int) for var in (loops.owned, loops.streamed)):
            return 1
        least = max(MIN_PART, PART_PER_HELD * hint(loops.held.extent))
        count = min(WAVES * self.gpu.multiprocessors // loops.programs, hint(loops.streamed.extent) // least)
        narrow = {stage.buffer for stage in self.others}
        costly = any(not narrow.isdisjoint(link.original.reads) for link in self.chain.links)
        return 1 if costly and count < MIN_COSTLY_PARTS else count

    def _in_two_stages(self, stage: Stage, reader: Reader, loops: tiling.TileLoops) -> None:
        """The tile leaves a reducer's whole state for each part and each unsummed point."""
        cx, total = self.cx, reader.total
        assert total is not None
        reducer, which = ("sum", 0) if total.op == "dot" else total.attr
        parts = (
            [total]
            if total.op == "dot"
            else [values.reduce(reducer, total.args, at) for at in range(len(total.args))]
        )
        coords = (loops.part.index, *reader.unsummed.values(), *reader.stage.coords)
        shape = (loops.part.extent, *(var.extent for var in reader.unsummed), *stage.buffer.shape)
        dims = range(1 + len(reader.unsummed))
        if (key := (parts[0], coords, shape)) not in self.partials:
            buffers = [cx.buffer(shape, part.dtype, sizes.dense_strides(shape)) for part in parts]
            place = tiling.position(cx, buffers[0], coords)
            self._join(reader, loops, [Store(buffer, place, part) for buffer, part in zip(buffers, parts)])
            state = lambda at: [Array.of(buffer).at(at) for buffer in buffers]
            self.partials[key] = cx.reduce(reducer, shape, dims, state)
        value = self.partials[key][which].at([*(0 for _ in dims), *identity(stage.buffer.shape)])
        matmul = Matmul.of(stage)
        cx.add(matmul.finished(value) if matmul else dataclasses.replace(stage, inner=(), value=value))

    def _join(self, reader: Reader, loops: tiling.TileLoops, stores: list[Store]) -> _Group:
        """Puts the stores in a group that can come after all that they load, or else in a new one."""
        by_rows, origins, watched = self._skips(reader), list(reader.origins), list[Expr]()

        def inlined(read: Expr) -> Expr:
            recipe = self.recipes.get(read.buffer) if read.op == "read" else None
            trusted = recipe and read.buffer in self.trusted
            if recipe is None or (trusted and read.free & INNER):
                return read
            value = inliner(tiling.substituted(recipe, read))
            origins.extend(recipe.origins)
            watched.extend([is_unusual(value)] if trusted else [])
            return value

        inliner = Rewriter(visit=inlined)
        stores = [store.rewritten(inliner) for store in stores]
        reads = [v for v in postorder(root for store in stores for root in store.roots) if v.op == "read"]
        multiplies = reader.total is not None and reader.total.op == "dot"
        groups = (step for step in reversed(self.steps[self.first :]) if isinstance(step, _Group))
        fitting = [each for each in groups if each.takes(loops, by_rows, multiplies)]
        group = next((each for each in fitting if self._can_follow(each, reads)), None)
        if group is None:
            self.steps.append(group := _Group(loops, by_rows))
        if multiplies:
            group.loops, group.sums = loops, group.sums + 1

        def in_registers(value: Expr) -> Expr:
            if value.op == "reduce" and value.attr[0] == "softmax":
                over = lambda name, term: values.reduce(name, [term])
                return REDUCERS["softmax"].merge(value.args, over)[value.attr[1]]
            is_total = value.op == "reduce" or (value.op == "dot" and value.attr.over[0] is loops.streamed)
            return rescalable(value) if is_total else group.known.get(value, value)

        rewriter = Rewriter(visit=in_registers)
        group.stores += [store.rewritten(rewriter) for store in stores]
        group.alarms += map(rewriter, watched)
        group.origins += origins
        return group

    def _can_follow(self, group: _Group, reads: list[Expr]) -> bool:
        """Moves the group to the end, if that is what it takes and nothing has read it yet."""
        loaded = {read.buffer.memory for read in reads if read not in group.known}
        own, later = {each.memory for each in group.writes}, self.steps[self.steps.index(group) + 1 :]
        if not loaded.isdisjoint(own):
            return False
        if any(each.memory in loaded for step in later for each in step.writes):
            if any(each.memory in own for step in later for each in step.reads):
                return False
            self.steps.remove(group)
            self.steps.append(group)
        return True

    def _finish(self, group: _Group) -> None:
        loops = group.loops
        visible: tuple[Expr, ...] = ()
        alarms: tuple[Expr, ...] = ()
        if group.by_rows is not None and self.hidden:
            batch, row, column = variables(self.chain).values()
            over = [batch, row, column] if group.by_rows else [batch, column, row]
            made = {stage.buffer for stage in self.others}
            checked = sorted(self.trusted - made.difference(group.reads), key=lambda buffer: buffer.name)
            ends = visible_columns(self.cx, self.hidden.visible, over, checked, by_batch=True)
            alike = sizes.floor_div(loops.batch.extent, ends[0].array.shape[0])
            visible = tuple(end.array.at([loops.batch.index // alike, loops.owned.index]) for end in ends)
            alarms = tuple(dict.fromkeys(group.alarms))
        stores = sorted(group.stores, key=lambda store: not store.index.free & loops.held.free)
        parts = postorder([*alarms, *(root for store in stores for root in store.roots)])
        inner = dict.fromkeys([loops.streamed, *(value.attr.over[0] for value in parts if value.op == "dot")])
        tf32 = tiling.follows_tf32(self.gpu)
        tile = Tile(loops[:-1], tuple(inner), tuple(stores), tuple(group.origins), 0, visible, alarms, tf32)
        tiling.add_tile(self.cx, tile)


def _has_checks(stage: Stage) -> bool:
    return any(value.op == "check" for value in postorder(stage.roots))
