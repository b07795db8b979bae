"""Finds the operands that are better computed inside their product than written to memory."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from compilebackend.cpu_kernels.products.product import Product
from compilebackend.passes.ir import values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, axes
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Call, Stage
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.schedule.prune import reads_every_element
from compilebackend.passes.schedule.traffic import points, touched

MIN_BYTES = 64 << 10  # a smaller operand stays in the second cache anyway
MAX_STAGES, MAX_VALUES = 24, 100  # in the expression, which also bounds its kernel's arguments
BROADCAST = 16  # what is repeated more often than this, as a group's scale is, is computed beforehand
# An operand is computed again for each block of the other, which is about this many columns wide. A few
# instructions for each element then cost little beside the multiplications.
BLOCK_COLUMNS, MAX_REPEATED_COST = 160, 48


@dataclasses.dataclass(frozen=True)
class Operand:
    value: Expr  # on the axes of its shape, of which the last is the depth
    shape: tuple[Size, ...]
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> list[Expr]:
        return [part for part in postorder([self.value]) if part.op == "read"]

    def at(self, coords: Sequence[Index]) -> Expr:
        return Rewriter(dict(zip(axes(self.shape), coords)))(self.value)


def worth_fusing(cx: Builder, x: Array, columns: Size) -> Operand | None:
    """`x` is to be multiplied by that many columns."""
    if (size := x.buffer.bytes_hint) < MIN_BYTES:
        return None
    stages, once = _behind(cx, x, lambda _: True), isinstance(columns, int) and columns <= BLOCK_COLUMNS
    reads = [(s, v) for s in stages.values() for v in postorder([s.value]) if v.op == "read"]
    sources = {v.buffer: touched(v.buffer, s.outer, v.free) for s, v in reads if v.buffer not in stages}
    if (largest := max(sources, key=sources.__getitem__, default=None)) is None:
        return None
    is_code = largest.dtype.itemsize == 1 or not largest.dtype.is_floating_point
    if not (is_code and 2 * sources[largest] <= size <= 2 * BROADCAST * sources[largest]):  # not quantised
        # A product that feeds it takes the work as its epilogue.
        if not once or size < cx.target.wide_bytes or _is_product(cx, largest):
            return None
        if "readers" not in cx.memo:
            cx.memo["readers"] = collections.Counter(buffer for step in cx.original for buffer in step.reads)
        stages = _behind(cx, x, lambda buffer: cx.memo["readers"][buffer] == 1)
    operand = _expanded(x, stages)
    parts = postorder([operand.value])
    is_copy = (
        operand.value.op == "read" and not operand.value.children and operand.value.buffer.dtype == x.dtype
    )
    cheap = len(parts) <= MAX_VALUES and (once or values.cost(parts) <= MAX_REPEATED_COST)
    return operand if cheap and operand.reads and not is_copy else None


def _is_product(cx: Builder, buffer: Buffer) -> bool:
    calls = (step for step in cx.graph.steps if isinstance(step, Call))
    return any(isinstance(call.target, Product) and call.results is buffer for call in calls)


def _behind(cx: Builder, x: Array, allowed: Callable[[Buffer], bool]) -> dict[Buffer, Stage]:
    """The elementwise stages that lead to `x`, and that would still give the same here."""
    found: dict[Buffer, Stage] = {}
    for buffer in (pending := [x.buffer]):
        stage = cx.producers.get(buffer)
        if stage is None or stage.inner or stage.value.has_dot or buffer in found or len(found) == MAX_STAGES:
            continue
        if buffer in cx.graph.stored or buffer in cx.graph.apart or stage.variables or not allowed(buffer):
            continue
        unchanged = all(cx.current(Array.of(each)).buffer is each for each in stage.reads)
        if unchanged and BROADCAST * points(stage.outer) >= points(axes(x.buffer.shape)):
            found[buffer] = stage
            pending += stage.reads
    return found


def _expanded(x: Array, stages: Mapping[Buffer, Stage]) -> Operand:
    whole: dict[Buffer, Expr] = {}

    def substituted(read: Expr) -> Expr:
        if read.op != "read" or (stage := stages.get(read.buffer)) is None:
            return read
        if read.buffer not in whole:
            whole[read.buffer] = Rewriter(visit=substituted)(stage.value)
        if any(v.op == "check" for v in postorder([whole[read.buffer]])) and not reads_every_element(read):
            partly_read.append(read)
        value = Rewriter(dict(zip(stage.outer, read.indices)), read.mask)(whole[read.buffer])
        return value if read.mask is None or value.op == "read" else values.where(read.mask, value, 0)

    partly_read: list[Expr] = []  # eager also checks the elements that no one reads
    value = substituted(stored := x.at(identity(x.shape)))
    origins = dict.fromkeys(origin for buffer in whole for origin in stages[buffer].origins)
    return Operand(stored if partly_read else value, x.shape, tuple(origins))
