"""Generates a matmul where that is sure to save bytes: for one row, and for quantised weights."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Div, Index, Mod, Var
from compilebackend.passes.ir.nests import Origin, Store
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.ranges import decided
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Contraction, Expr, postorder
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.linear import as_reduction
from compilebackend.passes.schedule.prune import reads_every_element
from compilebackend.passes.schedule.traffic import points, touched
from compilebackend.triton_kernels.plan.gpu import Gpu, gpu_of
from compilebackend.triton_kernels.products import tiling

MAX_SOURCE_SHARE = 0.75  # of an operand's bytes: what it is computed from is no larger, if it is quantised
MAX_PACKED = 16  # elements of an operand that one integer may hold
MIN_PART = 512  # steps along the depth: a shorter part would hardly fill its pipeline
MAX_VALUES = 64  # in an operand, which is computed again for each block of rows
# The last place of this number is worth 1, so a small integer can be added to its bits.
_BIAS, _BIAS_BITS = values.const(1.5 * 2**23, torch.float32), 0x4B400000


class Operands:
    """A matmul's two, with the quantised ones as the formulas that they come from."""

    def __init__(self, cx: Builder, matmul: Matmul) -> None:
        self.cx, self.matmul, self.origins = cx, matmul, list(matmul.stage.origins)
        self.values = [self._dequantised(*each) for each in zip(matmul.dot.args, matmul.operand_axes)]
        self.quantised = [value is not read for value, read in zip(self.values, matmul.dot.args)]
        self.packing = self._packing()

    def _dequantised(self, read: Expr, loops: Sequence[Var]) -> Expr:
        def keeps_its_checks(stage: Stage, read: Expr) -> bool:
            return reads_every_element(read) or all(each.op != "check" for each in postorder(stage.roots))

        origins: list[Origin] = []
        value = tiling.expanded(self.cx, read, keeps_its_checks, origins)
        parts, count = postorder([value]), points(loops, read.free)
        sources = {each.buffer: touched(each.buffer, loops, each.free) for each in parts if each.op == "read"}
        narrow = lambda dtype: dtype != torch.bool and (dtype.itemsize == 1 or not dtype.is_floating_point)
        codes = sum(size // each.dtype.itemsize for each, size in sources.items() if narrow(each.dtype))
        small = sum(sources.values()) <= MAX_SOURCE_SHARE * count * self.matmul.dtype.itemsize
        if not (small and codes * MAX_PACKED >= count > 0 and len(parts) <= MAX_VALUES):
            return read
        self.origins += origins
        return Rewriter(visit=lambda each: _without_conversions(decided(each)))(value)

    def _packing(self) -> int:
        """How many neighbours along the depth come from one integer."""
        depth = self.matmul.depth
        roots = [value for value, computed in zip(self.values, self.quantised) if computed]
        forms = (form for value in postorder(roots) for index in value.indices for form in index.forms())
        atoms = (atom for form in forms for atom, _ in form.terms if isinstance(atom, (Div, Mod)))
        steps = (each.by for each in atoms if isinstance(each.by, int) and each.free & depth.free)
        fitting = (n for n in steps if n < MAX_PACKED and sizes.exact_div(depth.extent, n) is not None)
        return min(fitting, default=1)

    def pairs(self, mapping: dict[Var, Index], step: Index) -> list[tuple[Expr, Expr]]:
        """The factors of each term in a step along the depth, which loads each integer once."""
        count, found = self.packing, []
        for value, loops, quantised in zip(self.values, self.matmul.operand_axes, self.quantised):
            if count == 1 or quantised:
                places = (mapping | {self.matmul.depth: step * count + at} for at in range(count))
                found.append([Rewriter(place)(value) for place in places])
            else:
                others = [var for var in loops if var is not self.matmul.depth]
                copy = self._by_places(value, others)
                found.append([copy.at([*(mapping[var] for var in others), at, step]) for at in range(count)])
        return list(zip(*found))

    def _by_places(self, read: Expr, others: Sequence[Var]) -> Array:
        """A copy in which the elements that meet one place of the integers are adjacent."""
        cx, depth, count = self.cx, self.matmul.depth, self.packing
        shape = (*(var.extent for var in others), count, sizes.floor_div(depth.extent, count))
        *at, place, step = identity(shape)
        value = Rewriter(dict(zip(others, at)) | {depth: step * count + place})(read)
        if (key := (value, shape)) not in cx.memo:
            cx.memo[key] = cx.compute(shape, self.matmul.dtype, lambda _: value)
            cx.fix(cx.memo[key].buffer)
        return cx.memo[key]


def _is_code(value: Expr) -> bool:
    return value.op == "sub" and value.args[0].op == "bitcast" and value.args[1] is _BIAS


def _without_conversions(value: Expr) -> Expr:
    """A GPU converts an eighth as fast as it adds, which is slower than memory delivers quantised weights."""
    if value.op == "round" and value.attr.itemsize == 2 and _is_code(value.args[0]):
        return value.args[0]  # 16 bits hold any byte
    if value.op != "cast" or value.dtype != torch.float32 or value.args[0].dtype not in values.INTEGERS:
        return value
    code = value.args[0]
    masked = code.op == "and" and code.args[1].number in range(256)
    if code.dtype.itemsize > 1 and not masked:
        return value
    return values.bitcast(code.to(torch.int32) + _BIAS_BITS, torch.float32) - _BIAS


def multiply(gpu: Gpu, cx: Builder, matmul: Matmul) -> Array | None:
    if matmul.dtype not in tiling.DTYPES:
        return None
    operands = Operands(cx, matmul)
    is_vector = any(var.extent == 1 for var in matmul.stage.outer[-2:])
    # Only a tile loads a group's scale once. Without tensor cores, its 16 rows would cost more than that.
    streams = is_vector and (operands.packing == 1 or matmul.dtype == torch.float32)
    if any(operands.quantised) and tiling.has_tiles(gpu) and not streams:
        return as_tile(gpu, operands)
    return as_stream(operands) if is_vector else None


def multiply_invariantly(cx: Builder, matmul: Matmul) -> Array | None:
    """A tile that is not cut into parts adds its terms in the order of the depth."""
    if matmul.dtype in tiling.DTYPES and tiling.has_tiles(gpu := gpu_of(cx.device)):
        return as_tile(gpu, Operands(cx, matmul))
    return as_reduction(cx, *matmul.operands) if matmul.dtype.is_floating_point else None


def as_stream(operands: Operands) -> Array:
    """As a reduction, which fuses with its neighbours as any other does."""
    cx, matmul = operands.cx, operands.matmul
    outer = matmul.stage.outer

    def term(at: list[Index]) -> Expr:
        return functools.reduce(
            operator.add, (a * b for a, b in operands.pairs(dict(zip(outer, at)), at[-1]))
        )

    shape = [*(var.extent for var in outer), sizes.floor_div(matmul.depth.extent, operands.packing)]
    sums = cx.sum(shape, [len(outer)], term)
    cx.add(dataclasses.replace(cx.graph.steps.pop(), origins=tuple(operands.origins)))  # type: ignore[arg-type]
    return sums.reshape(shape[:-1])


def as_tile(gpu: Gpu, operands: Operands) -> Array:
    """The weights are the first operand, which tensor cores can take from registers."""
    cx, matmul = operands.cx, operands.matmul
    *batch, row, column = outer = matmul.stage.outer
    first, second = operands.quantised
    swapped = second if first != second else hint(column.extent) > hint(row.extent)
    swapped |= cx.target.invariant
    owned, held = (column, row) if swapped else (row, column)
    steps = Var(0, sizes.floor_div(matmul.depth.extent, operands.packing), True)
    loops, mapping = tiling.TileLoops.merging(batch=batch, owned=[owned], held=[held], streamed=[steps])
    # With more rows than a warp's, partial sums would be as many bytes as the weights.
    programs = loops.programs * max(hint(held.extent) // 16, 1)
    if not cx.target.invariant:
        loops = loops.in_parts(min(gpu.multiprocessors // programs, hint(steps.extent) // MIN_PART))
    pairs = operands.pairs(mapping, loops.streamed.index)
    factors = tuple(each for pair in pairs for each in (pair[::-1] if swapped else pair))
    sums = Expr("dot", torch.float32, factors, Contraction((loops.streamed,), matmul.dtype))

    parts = [loops.part] * (loops.part.extent != 1)
    shape = [var.extent for var in (*parts, *outer)]
    result = cx.buffer(
        shape, torch.float32 if parts else matmul.stage.buffer.dtype, sizes.dense_strides(shape)
    )
    place = tiling.position(cx, result, [*(var.index for var in parts), *(mapping[var] for var in outer)])
    tf32 = tiling.follows_tf32(gpu)
    tiling.add_tile(
        cx, Tile(loops[:-1], loops[-1:], (Store(result, place, sums),), tuple(operands.origins), tf32=tf32)
    )
    whole = Array.of(result)
    return cx.sum(shape, [0], whole.at).reshape(shape[1:]) if parts else whole
