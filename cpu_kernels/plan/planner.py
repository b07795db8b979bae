"""Chooses how a nest runs: the order of its loops, the vector axis, the register tile and the threads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.plan import caches, costs, scratch
from compilebackend.cpu_kernels.plan.caches import Prefetch
from compilebackend.cpu_kernels.plan.cases import LoopCase, cases_of
from compilebackend.cpu_kernels.plan.interleaving import with_short_axis_unrolled
from compilebackend.cpu_kernels.plan.positions import with_cheap_positions, without_stand_ins
from compilebackend.cpu_kernels.plan.scratch import Rectangles, computed_in, roots_of
from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import INNER, Var
from compilebackend.passes.ir.nests import Nest, Pass, passes, with_primitive_reductions
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.schedule.axes import without_divisions
from compilebackend.passes.schedule.traffic import bytes_moved

# Costs are in instructions.
BYTE_COST = 1 / 8  # what memory beyond the first cache adds
THREAD_COST = 32_000  # about 4 us: a smaller share does not repay waking a thread and moving data to its core
UNROLLED_COST = 160  # per trip: a longer body keeps the core busy, and unrolling it only costs compile time
PRODUCT_COST = 4  # per accumulator: a reduction this light is bound by its loads, as a matmul is
MAX_UNROLL = 4  # registers per value, which covers the latency of an addition
MIN_COVERED = 7 / 8  # of a case's stretch, by vectors of several registers
HINT_MARGIN = 4  # times: how far below its hint a symbolic size is expected to fall
SHARED_TILES = 256  # threads divide at least this many, so that their shares are even


class Sweep(NamedTuple):
    """A pass over the inner axes."""

    work: Pass
    keeps: Sequence[Expr]  # in scratch memory, for later passes
    prefetches: Sequence[Prefetch]


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    nest: Nest  # with primitive reductions alone, and its axes in the order of the loops
    axis: Var | None  # along which vectors lie: the last outer axis or the last inner one
    lanes: int  # in one register
    unroll: int  # registers in one vector
    copies: dict[Var, int]  # outer axes of which several points run together, to share their loads
    sweeps: Sequence[Sweep]
    cases: Sequence[LoopCase]
    blocks: Rectangles | None
    streaming_points: int | None  # from this many on, stores pass the caches by
    shared: int = 0  # how many of the leading outer axes the threads divide among them
    points_per_thread: int | None = None  # the least that is worth a thread; None for a nest that runs on one

    @property
    def width(self) -> int:
        return self.lanes * self.unroll

    def step(self, var: Var) -> int:
        """How many of its points run together."""
        return self.width if var is self.axis else self.copies.get(var, 1)

    def block(self, var: Var) -> int | None:
        if self.blocks is None:
            return None
        return {self.axis: self.blocks.columns, self.blocks.across: self.blocks.rows}.get(var)

    def stride(self, var: Var) -> int:
        """How far each trip of its outermost loop goes."""
        return self.block(var) or self.step(var)


def plan(nest: Nest, host: Host) -> LoopPlan:
    nest = with_cheap_positions(without_divisions(with_primitive_reductions(nest)))
    lanes = costs.register_lanes(nest, host)
    if unrolled := with_short_axis_unrolled(nest):
        nest = min(nest, unrolled, key=lambda each: costs.least_cost(each, lanes))
    axis = costs.vector_axis(nest, lanes)
    cost = costs.cost_per_point(nest, axis, lanes)
    lanes = costs.lanes_along(axis, lanes)
    nest = without_stand_ins(nest) if axis is None and nest.has("check") else _innermost(nest, axis)
    work = passes(nest)
    copies = {}
    if axis is not None and _is_product(nest, work):
        # Half of the registers accumulate. Along an outer axis, a vector takes at least two of those.
        room = host.registers // (2 if axis.inner else 4)
        copies = _copies(nest, axis, room)
        work = _in_groups(work[0], room // math.prod(copies.values()) if copies else host.registers // 2)
    cases = () if copies else cases_of(nest, axis, lanes)
    if blocks := scratch.blocks_for(nest, axis, lanes, lanes * MAX_UNROLL, host):
        nest = _innermost(_innermost(nest, blocks.across), axis)
    kept = [[] for _ in work] if copies else scratch.kept_between_passes(nest, work, axis, lanes)
    draft = LoopPlan(nest, axis, lanes, 1, copies, (), cases, blocks, caches.streaming_points(nest, host))
    unroll = _unroll(draft, work, host)
    sweeps = [*map(Sweep, work, kept, caches.prefetches(nest, work, axis, lanes * unroll))]
    draft = dataclasses.replace(draft, unroll=unroll, sweeps=sweeps)
    return _with_threads(draft, cost / math.sqrt(math.prod(copies.values()) * (unroll if copies else 1)))


def _innermost(nest: Nest, axis: Var | None) -> Nest:
    outer, inner = (tuple(sorted(group, key=lambda var: var is axis)) for group in (nest.outer, nest.inner))
    return dataclasses.replace(nest, outer=outer, inner=inner)


def _is_product(nest: Nest, work: Sequence[Pass]) -> bool:
    if len(work) != 1 or nest.parts or nest.has("scan") or any(s.inner or s.scatters for s in nest.stores):
        return False
    return values.cost(computed_in(roots_of(work[0]))) <= PRODUCT_COST * (len(work[0].reductions) + 2)


def _in_groups(work: Pass, size: int) -> list[Pass]:
    return [Pass(work.reductions[at : at + size], ()) for at in range(0, len(work.reductions), size)]


def _copies(nest: Nest, axis: Var, room: int) -> dict[Var, int]:
    """A register tile, for a reduction like a matmul's: each load lacks one of the outer axes."""
    loads = [load for load in nest.loads if load.free & INNER]
    copies: dict[Var, int] = {}
    for var in reversed(nest.outer):
        reused = any(load.free & axis.free and not load.free & var.free for load in loads)
        if var is not axis and reused and isinstance(var.extent, int):
            count = max(n for n in range(1, max(min(room, 4), 1) + 1) if var.extent % n == 0)
            if count > 1:
                copies[var], room = count, room // count
    return copies


def _unroll(draft: LoopPlan, work: Sequence[Pass], host: Host) -> int:
    nest, axis, lanes, cases = draft.nest, draft.axis, draft.lanes, draft.cases
    if axis is None or (axis.inner and nest.has("scan")) or any(value.sorts for value in nest.values):
        return 1
    staged = (*draft.blocks.transposed, *draft.blocks.common) if draft.blocks else ()
    roots = [root for store in nest.stores for root in store.roots]
    bodies = [computed_in(roots_of(each)) for each in work] or [computed_in(roots, staged, axis.free)]
    indices = [value.index for body in bodies for value in body if value.op == "load"]
    indices += [store.index for store in nest.stores if store.inner or not nest.inner]
    if any(index.stride(axis) not in (0, 1) for index in indices):  # bound by shuffles, and slow to compile
        return 1
    cost = max(map(values.cost, bodies))
    live = max([1, *(len(each.reductions) for each in work)]) * math.prod(draft.copies.values())
    covered = lambda width: sum(case.covered(width, lanes) for case in cases)
    unroll = MAX_UNROLL
    while unroll > 1 and (
        unroll * cost > UNROLLED_COST
        or unroll * live > host.registers // 2
        or unroll * lanes > hint(axis.extent)
        or covered(unroll * lanes) < MIN_COVERED * covered(lanes)
    ):
        unroll //= 2
    return unroll


def _with_threads(draft: LoopPlan, cost: float) -> LoopPlan:
    nest = draft.nest
    points = nest.outer_size * nest.inner_size
    least = max(int(THREAD_COST / (cost + BYTE_COST * bytes_moved(nest) / max(hint(points), 1))), 1)
    worthwhile = not isinstance(points, int) or points >= 2 * least
    if nest.parts:  # the groups divide the outer points in the threads' place
        return dataclasses.replace(
            draft, shared=len(nest.outer), points_per_thread=least if worthwhile else None
        )
    independent = lambda var: costs.is_independent(nest, var)
    outer = sorted(nest.outer, key=lambda var: not independent(var))
    shared, tiles = 0, 1
    while worthwhile and shared < len(outer) and tiles < SHARED_TILES and independent(outer[shared]):
        var = outer[shared]
        extent = var.extent if isinstance(var.extent, int) else hint(var.extent) // HINT_MARGIN + 1
        tiles *= -(-extent // draft.stride(var))
        shared += 1
    if not shared:
        return draft
    nest = dataclasses.replace(nest, outer=tuple(outer))
    return dataclasses.replace(draft, nest=nest, shared=shared, points_per_thread=least)
