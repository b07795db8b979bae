"""Turns a chain into a loop over blocks, in which its wide buffers are only as large as a block."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.blocks import Blocks, Output
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, axes, flatten
from compilebackend.passes.ir.products import Matmul, as_array
from compilebackend.passes.ir.reducers import PRIMITIVES
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.steps import Call, Stage, Strided, Variable
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.layouts import matrix
from compilebackend.passes.products.chains import Axis, Chain, Link, accumulation, moved
from compilebackend.passes.products.columns import is_unusual, on_positions, visible_columns
from compilebackend.passes.products.hidden import Hidden, variables

MIN_LENGTH = 64  # rows or columns of a block: with fewer, arranging the other operand for each one shows
# A block grows as long as it is deep, up to this many times the bytes that suit the caches, or to this size.
MAX_GROWTH, DEEP_BYTES = 32, 64 << 20
_TORCH_SYMBOL = r"\b(?:[su]|zu?f)\d+\b"  # an int or a float, known while tracing or not


def block_lengths(chain: Chain, block_bytes: int) -> dict[Axis, Size]:
    """The axes to cut, from the outermost: the batch, and either the rows or the columns, if any."""
    seed = next(link for link in chain.links if link.stage.buffer in chain.wide)
    matmul = Matmul.of(seed.stage)
    assert matmul is not None
    shape, size = matmul.shape, sizes.product(var.extent for var in seed.stage.outer) * 4  # float32 at least
    by_batch = chain.can_block(Axis.BATCH)
    matrices = chain.extents[Axis.BATCH] if by_batch else 1
    each: Any = sizes.exact_div(size, matrices)
    # Each block of rows passes over all of `b`, and each block of columns over all of `a`.
    sides = sorted(
        [(shape.columns, Axis.ROW, shape.rows), (shape.rows, Axis.COLUMN, shape.columns)], key=_width
    )
    _, axis, points = next((side for side in sides if chain.can_block(side[1])), (0, None, 0))
    lengths: dict[Axis, Size] = {}
    if axis is not None:
        steps = chain.extents[axis]
        line, unit = sizes.floor_div(each, steps), max(points // hint(steps), 1)
        most = max(MAX_GROWTH * block_bytes, DEEP_BYTES)
        least = max(min(shape.depth, most * unit // hint(line)), MIN_LENGTH) // unit
        wanted = max(least, 1) if by_batch else max(least, block_bytes // hint(line), 1)
        lengths[axis] = usual = 1 << wanted.bit_length() >> 1
        if usual > least and isinstance(line, sizes.Poly):  # which may turn out far longer than its hint
            fitting = sizes.maximum(sizes.floor_div(block_bytes, line), max(least, 1))
            lengths[axis] = sizes.minimum(usual, fitting)
        each = line * sizes.minimum(lengths[axis], steps)
    if by_batch:
        lengths = {
            Axis.BATCH: sizes.maximum(sizes.floor_div(block_bytes, sizes.maximum(each, 1)), 1),
            **lengths,
        }
    return lengths


def _fastest(index: Index) -> Any:
    return min(index.terms, key=lambda term: hint(term[1]))[0]


def _width(side: tuple[int, Axis, int]) -> int:
    return side[0]


class _Span(NamedTuple):
    start: Size
    length: Size


class _Body:
    """Builds the loop's body in `inside`, and what has to come before the loop in `cx`."""

    def __init__(self, cx: Builder, chain: Chain, lengths: Mapping[Axis, Size]) -> None:
        self.cx, self.chain, self.inside = cx, chain, Builder(cx.options)
        self.inside.device = cx.device
        self.spans = {axis: self._span(axis, length) for axis, length in lengths.items()}
        self.blocked = [axis for axis, length in lengths.items() if length != 0]
        self.links = {link.stage.buffer: link for link in chain.links}
        products = (link.stage for link in chain.links if link.stage.value.has_dot)
        self.multiplied = {buffer for stage in products for buffer in stage.reads}
        self.blocks: dict[Buffer, Buffer] = {}  # by the link's buffer
        self.inputs: dict[Any, tuple[Strided, Buffer]] = {}
        self.outputs: dict[Buffer, tuple[Buffer, Output]] = {}  # each as the caller has it

    def _span(self, axis: Axis, length: Size) -> _Span:
        extent = self.chain.extents[axis]
        whole = length == 0  # the loop sets it for each block
        even = (
            isinstance(length, int)
            and isinstance(extent, int)
            and not whole
            and not extent % min(length, extent)
        )
        usual = hint(extent) if whole else min(hint(length), hint(extent))
        count = sizes.symbol(f"{axis.value}_count", usual, 1)
        return _Span(sizes.symbol(f"{axis.value}_start", 0, 0), usual if even else count)

    def _part(self, axis: Axis, var: Var) -> _Span:
        """Of a loop along the axis."""
        unit: Any = sizes.exact_div(var.extent, self.chain.extents[axis])
        return _Span(*(size * unit for size in self.spans[axis]))

    def _cut(self, link: Link) -> Iterator[tuple[Axis, Var]]:
        return ((axis, var) for axis, var in link.along.items() if axis in self.spans)

    def _input(self, tensor: Strided) -> Array:
        if tensor not in self.inputs:
            array = tensor.array
            own = Buffer(
                self.inside.name("in"), array.shape, tensor.final_strides, array.dtype, self.cx.device
            )
            self.inputs[tensor] = tensor, own
        return Array.of(self.inputs[tensor][1])

    def _with_matrices(self, stage: Stage) -> Stage:
        """Operands from outside are laid out for a product once, before the loop."""
        if not (matmul := Matmul.of(stage)):
            return stage
        a, b = [
            read
            if read.buffer in self.links
            else self._input(matrix(self.cx, as_array(read, over))).at([var.index for var in over])
            for read, over in zip(matmul.dot.args, matmul.operand_axes)
        ]
        return matmul.finished(values.dot(a, b, (matmul.depth,), matmul.dtype))

    def _redirected(self, read: Expr) -> Expr:
        if read.op != "read":
            return on_positions(read)
        if any(read.buffer is own for _, own in self.inputs.values()):
            return read
        if read.buffer not in self.links:
            self.cx.fix(read.buffer)
            return values.access(
                "read", self._input(Strided(Array.of(read.buffer))).buffer, read.indices, read.mask
            )
        link, coords = self.links[read.buffer], list(read.indices)
        for axis, var in self._cut(link):
            if (dim := link.dim(axis)) is not None:
                coords[dim] -= self._part(axis, var).start
        return values.access("read", self.blocks[read.buffer], tuple(coords), read.mask)

    def output(self, like: Buffer, kind: Output, into: Buffer | None = None) -> Array:
        """The loop gives it as a new buffer, or as the memory of `into`."""
        own = Buffer(self.inside.name("out"), like.shape, like.strides, kind.dtype, like.device)
        self.outputs[own] = into or dataclasses.replace(own, name=self.cx.name("b")), kind
        return Array.of(own)

    def _kind(self, link: Link, dtype: torch.dtype, reducer: str | None) -> Output:
        across = tuple(at for at, axis in enumerate(self.blocked) if reducer and link.dim(axis) is None)
        return Output(dtype, self.cx.device, reducer, across)

    def _result(self, link: Link, dtype: torch.dtype, reducer: str | None) -> Array:
        """Straight in the original's buffer, if nothing is left to do and its strides allow."""
        whole, original, kind = link.stage.buffer, link.original, self._kind(link, dtype, reducer)
        matmul = Matmul.of(original)
        unfinished = reducer and matmul and original.value is not matmul.dot
        if link.restored is not None and dtype == whole.dtype and not unfinished:
            if original.buffer in self.cx.graph.stored:
                self.cx.fix(original.buffer)
            place = flatten(original.coords, original.buffer.strides)
            steps = tuple(place.factor(_fastest(at)) if at.terms else 0 for at in link.restored.indices)
            if (
                original.buffer not in self.cx.graph.flexible
                and flatten(link.restored.indices, steps) is place
            ):
                return self.output(dataclasses.replace(whole, strides=steps), kind, original.buffer)
        return self.output(whole, kind)

    def add(self, link: Link, escapes: bool) -> Buffer | None:
        """Gives the output that receives its result, if any does."""
        inside, whole = self.inside, link.stage
        inside.origin, parts = (
            whole.origins[-1],
            {var: self._part(axis, var) for axis, var in self._cut(link)},
        )
        loops = {var: Var(var.slot, part.length, var.inner) for var, part in parts.items()}
        mapping = {var: loops[var].index + part.start for var, part in parts.items()}
        stage = moved(self._with_matrices(whole), loops, Rewriter(mapping))
        stage = stage.rewritten(Rewriter(visit=self._redirected))
        stage = dataclasses.replace(stage, inner=tuple(var for var in stage.inner if var.extent != 1))
        if (
            whole.inner and not stage.inner and stage.value.op == "reduce"
        ):  # a block has only one of its terms
            stage = dataclasses.replace(stage, value=stage.value.args[0])
        wide = values.compute_dtype(whole.buffer.dtype)
        if stage.scatters:
            dense = dataclasses.replace(whole.buffer, strides=sizes.dense_strides(whole.buffer.shape))
            sums = self.output(dense, self._kind(link, wide, "sum"))
            inside.add(dataclasses.replace(stage, buffer=inside.mutated(sums).buffer))
            return sums.buffer
        reducer = accumulation(whole) if link.reduces(self.blocked) else None
        if reducer and (matmul := Matmul.of(stage)):  # what it does with the sums waits for all of them
            stage = dataclasses.replace(stage, value=matmul.dot)
        shape, dtype = [var.extent for var in stage.outer], wide if reducer else whole.buffer.dtype
        # Never rounded on the way, so that the backward finds the scores that the saved statistics are of.
        own = dtype if whole.buffer in self.multiplied or stage.value.has_dot else values.compute_dtype(dtype)
        block = inside.buffer(shape, own, sizes.dense_strides(shape) if stage.value.has_dot else None)
        self.blocks[whole.buffer] = block
        part = inside.add(dataclasses.replace(stage, buffer=block, coords=identity(shape)))
        if not escapes:
            return None
        result = self._result(link, dtype, reducer)
        place = self._place(link, result)
        join = lambda at: (
            values.apply(PRIMITIVES[reducer], place.at(at), part.at(at)) if reducer else part.at(at)
        )
        inside.write(place, join)
        return result.buffer

    def add_alarm(self, link: Link) -> None:
        """Flags the results that are too large for columns to have been left out of their block."""
        cut = values.nonneg(Index((), self.chain.extents[Axis.COLUMN] - 1 - self.spans[Axis.COLUMN].length))
        part = Array.of(self.blocks[link.stage.buffer])
        alarm = self.output(link.stage.buffer, self._kind(link, torch.bool, None))
        self.inside.write(self._place(link, alarm), lambda at: cut & is_unusual(part.at(at)))

    def _place(self, link: Link, whole: Array) -> Array:
        for axis, var in self._cut(link):
            if (dim := link.dim(axis)) is not None:
                whole = whole.narrow(dim, *self._part(axis, var))
        return whole


def _numbers(stages: Sequence[Stage], buffers: Sequence[Buffer]) -> dict[Variable, Any]:
    """The program's own variables that the body mentions, and the argument for each."""
    found: list[Size] = [size for buffer in buffers for size in (*buffer.shape, *buffer.strides)]
    scalars: dict[Variable, Any] = {}
    for stage in stages:
        found += [var.extent for var in (*stage.outer, *stage.inner)]
        for value in postorder(stage.roots):
            found += [size for index in (*value.indices, *stage.coords) for size in index.sizes()]
            if value.op == "scalar":
                scalars[Variable(value.attr, value.dtype)] = Variable(value.attr, value.dtype)
    symbols = {symbol for size in found for symbol in sizes.symbols(size)}
    names = sorted({name for each in symbols for name in re.findall(_TORCH_SYMBOL, each.text)})
    return scalars | {Variable(name, torch.int64): sizes.symbol(name, 1, 0) for name in names}


def add_loop(
    cx: Builder, chain: Chain, lengths: Mapping[Axis, Size], hidden: Hidden | None, escaping: set[Buffer]
) -> None:
    """`escaping` has those of the original buffers that something else needs."""
    body = _Body(cx, chain, {**lengths, Axis.COLUMN: 0} if hidden else lengths)
    results = {link.original: body.add(link, link.original.buffer in escaping) for link in chain.links}
    visible, alarms = None, []
    if hidden:
        alarms = [link for link in chain.links if link.stage.buffer in hidden.trusts]
        for link in alarms:
            body.add_alarm(link)
        operands = sorted(hidden.trusts.difference(body.links), key=lambda buffer: buffer.name)
        visible = visible_columns(
            cx, hidden.visible, [*variables(chain).values()], operands, Axis.BATCH in lengths
        )

    graph, tensors = body.inside.graph, [own for _, own in body.inputs.values()]
    outputs = list(body.outputs)
    numbers = _numbers(graph.steps, [*tensors, *outputs])  # type: ignore[arg-type]
    spans = [
        Variable(f"{axis.value}_{part}", torch.int64) for axis in body.spans for part in ("start", "count")
    ]
    graph.inputs.extend([*spans, *outputs, *tensors, *numbers])
    target = Blocks(graph, tuple(kind for _, kind in body.outputs.values()), len(alarms), len(body.blocked))
    cuts = [(chain.extents[axis], lengths.get(axis, chain.extents[axis])) for axis in body.spans]
    given = [tensor for tensor, _ in body.inputs.values()]
    made = {own: buffer for own, (buffer, _) in body.outputs.items()}
    first, *others = dict.fromkeys(origin for link in chain.links for origin in link.stage.origins)
    args = (cuts, [(each.shape, each.strides) for each in made.values()], visible, *given, *numbers.values())
    cx.graph.steps.append(Call(target, args, {}, list(made.values()), first, absorbed=tuple(others)))
    for link in chain.links:
        if (own := results[link.original]) is not None and made[own] is not link.original.buffer:
            cx.add(_restored(link, made[own], link.reduces(lengths)))


def _restored(link: Link, result: Buffer, accumulated: bool) -> Stage:
    """The original stage's buffer, from the loop's result."""
    stage = link.original
    if link.restored is None:
        at, before = (
            identity(result.shape),
            dataclasses.replace(stage.buffer, version=stage.buffer.version - 1),
        )
        before = stage.buffer.storage if not before.version else before
        value = values.access("read", before, at) + values.access("read", result, at)
        return Stage(stage.buffer, axes(result.shape), (), at, value, stage.origins[-1:], defines=False)
    read = values.access("read", result, link.restored.indices)
    if accumulated and (matmul := Matmul.of(stage)):
        return matmul.finished(read)
    return dataclasses.replace(stage, inner=(), value=read, origins=stage.origins[-1:])
