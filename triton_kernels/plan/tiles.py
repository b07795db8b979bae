"""Chooses the blocks of a tile, so that its matrices fit the registers and its stages the shared memory."""

from __future__ import annotations

import dataclasses
import math

import torch

from compilebackend.passes.ir.index import Div, Var
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.triton_kernels.plan.blocks import BlockedAxis, Choice, NestPlan, Traversal, power_of_two
from compilebackend.triton_kernels.plan.gpu import Gpu
from compilebackend.triton_kernels.plan.shapes import clamp
from compilebackend.triton_kernels.plan.totals import tile_passes

MIN_BLOCK = 16  # of any side of a `tl.dot`, and the rows that one warp multiplies
OWNED_BLOCK = 64  # the rows of one warp group's instruction
DEPTH_BYTES = 512  # of a row of a chain's operands: longer ones leave the registers, and cuBLAS is faster
MAX_HELD = 256  # columns of sums in one program, which then take half of a thread's registers
MATRIX_REGISTERS = 176  # of a thread's 255; the rest are for addresses, statistics and temporaries
IN_FLIGHT_BYTES = 32 << 10  # of one program, for the GPU's bandwidth to be reached with one on each processor
MAX_STAGES = 5
FEW_COLUMNS = 32  # up to here a matmul waits for its weights, and takes long turns
MAX_PRODUCTS = (
    8  # in one turn: each adds to the compile time, and on Blackwell takes tensor memory of its own
)


@dataclasses.dataclass(frozen=True)
class TilePlan(NestPlan):
    """`axes` are the tile's outer ones, and then the streamed one."""

    nest: Tile
    depth: int = MIN_BLOCK  # a product that is deeper, or of unknown depth, takes a loop of such steps
    group: int = 0  # a turn goes in steps of this many points, which share a scale

    def depth_axis(self, var: Var) -> BlockedAxis:
        return BlockedAxis(var, min(_block(var), self.depth))

    def is_whole(self, var: Var) -> bool:
        return isinstance(var.extent, int) and var.extent <= self.depth


def _block(var: Var) -> int:
    return max(power_of_two(hint(var.extent)), MIN_BLOCK)


def uses_tensor_cores(tile: Tile) -> bool:
    return tile.tf32 or all(value.attr.dtype != torch.float32 for value in tile.values if value.op == "dot")


def plan_tile(tile: Tile, gpu: Gpu, choice: Choice) -> TilePlan:
    cores, dots = uses_tensor_cores(tile), [value for value in tile.values if value.op == "dot"]
    itemsize, pairs = (
        max(each.attr.dtype.itemsize for each in dots),
        max(len(each.args) for each in dots) // 2,
    )
    is_chain = len(tile.inner) > 1
    held = min(_block(tile.held), MAX_HELD if is_chain else max(256 // max(itemsize, pairs), MIN_BLOCK))
    others = math.prod(hint(var.extent) for var in tile.outer[:-2]) * -(-hint(tile.held.extent) // held)
    # Twice the rows halve the loads of the streamed operands, where there are programs enough.
    plenty = others * hint(tile.owned.extent) >= 4 * OWNED_BLOCK * gpu.multiprocessors
    wide = itemsize == 2 and plenty and (is_chain or held > 64)
    warps = choice.warps or (8 if wide or (not cores and held > 32) else 4)
    owned = MIN_BLOCK * warps if cores else OWNED_BLOCK
    depth = DEPTH_BYTES // itemsize if cores else MIN_BLOCK

    if not cores:  # a thread then loads its operands for a whole turn at once
        usual = 32 if sum(map(tile.is_total, dots)) < 2 else MIN_BLOCK
    else:
        usual = 64 // pairs if is_chain or held > FEW_COLUMNS else min(128, 256 // pairs)
    streamed = max(int(usual * choice.work), MIN_BLOCK)
    if isinstance(tile.streamed.extent, int):
        streamed = min(streamed, _block(tile.streamed))
    if group := 0 if is_chain else _group(tile):
        products = MAX_PRODUCTS if held <= FEW_COLUMNS else 1
        streamed = math.gcd(streamed, group * max(products // pairs, 1), hint(tile.streamed.extent))

    def plan(streamed: int, stages: int) -> TilePlan:
        grid = [BlockedAxis(var, 1) for var in tile.outer[:-2]]
        axes = (
            *grid,
            BlockedAxis(tile.owned, owned),
            BlockedAxis(tile.held, held),
            BlockedAxis(tile.streamed, streamed),
        )
        threads = warps * gpu.warp_size
        return TilePlan(tile, Traversal.LOOPED, axes, threads, False, stages, depth, min(group, streamed))

    fits = lambda each: _registers(each) <= MATRIX_REGISTERS and 3 * _staged(each) <= gpu.shared_bytes
    while streamed > MIN_BLOCK and not fits(plan(streamed, 1)):
        streamed //= 2
    staged = _staged(plan(streamed, 1))
    wanted = 3 if is_chain else clamp(1 + IN_FLIGHT_BYTES // staged, 3, MAX_STAGES)
    return plan(streamed, 2 if gpu.is_amd else clamp(gpu.shared_bytes // staged - 1, 1, wanted))


def _group(tile: Tile) -> int:
    """Within such a step, a quotient of the streamed variable is one number, and its load one column."""
    atoms = (atom for index in tile.indices for form in index.forms() for atom, _ in form.terms)
    steps = [each.by for each in atoms if isinstance(each, Div) and each.of is tile.streamed.index]
    numbers = [*steps, tile.streamed.extent]
    if not steps or not all(isinstance(each, int) for each in numbers):
        return 0
    group = math.gcd(128, *map(hint, numbers))
    return group if group >= MIN_BLOCK else 0


def _registers(plan: TilePlan) -> float:
    """Of one thread, in the pass that needs most."""
    tile, (owned, held, streamed) = plan.nest, plan.axes[-3:]
    plane = tile.owned.free | tile.streamed.free
    most = 0.0
    for each in tile_passes(tile):
        parts = postorder([*each.totals, *(root for store in each.stores for root in store.roots)])
        products = [value for value in parts if value.op == "dot" and not tile.is_total(value)]
        kept = sum(plan.depth_axis(v.attr.over[0]).block * v.attr.dtype.itemsize / 4 for v in products)
        sums = sum(value.op == "dot" for value in each.totals)
        # A load of a whole block needs its addresses too.
        loads = sum(value.op == "load" and value.free & plane == plane for value in parts)
        blocks = len(products) + sums / 2 + 1 + (3 * (loads + len(each.stores)) if products else 0)
        most = max(most, kept + sums * held.block + blocks * streamed.block)
    return most * owned.block / plan.threads


def _staged(plan: TilePlan) -> int:
    """The bytes that the operands of one turn take in shared memory."""
    tile = plan.nest
    blocks = [*plan.axes[-3:], *map(plan.depth_axis, tile.inner[1:])]

    def size(load: Expr) -> int:
        return load.buffer.dtype.itemsize * math.prod(a.block for a in blocks if a.var.free & load.free)

    return max(sum(size(load) for load in tile.loads if load.free & tile.streamed.free), 1)
