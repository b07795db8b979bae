"""Giving arrays the strides that a call or the graph's caller expects, with as few copies as possible."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import axes, flatten
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Call, Strided
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.registry import require

Strides = Sequence[Size]

MAX_STAND_IN_GROWTH = 1.05  # allows for padding


def _copy(cx: Builder, array: Array, strides: Strides) -> Array:
    if (key := (array, tuple(strides))) not in cx.memo:
        distinct = [1 if step == 0 else extent for extent, step in zip(array.shape, strides)]
        cx.memo[key] = cx.copy(array.view(distinct, lambda at: at), strides).expand(array.shape)
    return cx.memo[key]


def eager_buffer(cx: Builder, buffer: Buffer) -> Buffer:
    """The buffer's values in memory that is laid out as in eager."""
    cx.fix(buffer)
    wanted = cx.eager_strides.get(buffer, buffer.strides)
    if sizes.same_strides(buffer.shape, buffer.strides, wanted):
        return buffer
    return _copy(cx, Array.of(buffer), wanted).buffer


def flat(cx: Builder, buffer: Buffer, dtype: torch.dtype) -> Array:
    """A buffer's memory as one row of `dtype`."""
    if (key := (buffer, dtype)) not in cx.memo:
        length = sizes.floor_div(buffer.span * buffer.dtype.itemsize, dtype.itemsize)
        row = Buffer(cx.name("b"), (length,), (1,), dtype, buffer.device, buffer.storage, buffer.version)
        cx.memo[key] = Array.of(row)
    return cx.memo[key]


def strided(
    cx: Builder, buffer: Buffer, dtype: torch.dtype, shape: Strides, strides: Strides, start: Any
) -> Array:
    return flat(cx, buffer, dtype).view(shape, lambda at: [flatten(at, strides) + start])


def require_distinct_elements(meta: Meta) -> None:
    """Eager keeps the strides of windows that overlap, so a write shows in its neighbours."""
    hints = ([*map(sizes.hint, each)] for each in (meta.shape, meta.strides))
    require(not sizes.may_overlap(*hints), "a target whose elements overlap")


def _by_strides(cx: Builder, view: Array, strides: Strides) -> Array | None:
    """The view on its buffer's flat memory, for coordinates that hide the strides which eager found."""
    position = lambda at: flatten(view.locate(at), view.buffer.strides)
    start = position([0] * view.rank)
    moves = ([int(dim == moving) for dim in range(view.rank)] for moving in range(view.rank))
    steps = zip(view.shape, (position(at) - start for at in moves), strides)
    if start.terms or any(n != 1 and (step.terms or step.offset != wanted) for n, step, wanted in steps):
        return None
    return strided(cx, view.buffer, view.dtype, view.shape, strides, start)


def as_in_eager(cx: Builder, array: Array, strides: Strides, start: Size | None = None) -> Strided:
    """The same view of the same base as in eager, so that results alias each other as they do there.

    `start` is where eager's begins in that base, which symbolic sizes may hide from the coordinates.
    """
    view = dataclasses.replace(array, buffer=eager_buffer(cx, array.buffer))
    layout = view.layout()
    if layout is None or not sizes.same_strides(array.shape, layout[0], strides):
        found = _by_strides(cx, view, strides)
        if found is None and start is not None:
            found = strided(cx, view.buffer, view.dtype, view.shape, strides, start)
        view = found or _copy(cx, array, strides)
    return Strided(view, tuple(strides))


def _sources(cx: Builder, array: Array) -> list[Array]:
    """The array, and then the arrays of which it is a plain copy."""
    found = [array]
    while (stage := cx.producers.get(array.buffer)) and stage.value.op == "read":
        read = stage.value
        if read.children or read.buffer.dtype != array.dtype:
            break
        source = Array(read.buffer, array.buffer.shape, read.indices)
        if cx.current(source) is not source:
            break
        array = Array(read.buffer, array.shape, source.locate(array.coords))
        found.append(array)
    return found


def _candidates(array: Array, strides: Strides) -> Iterator[Strides]:
    """Layouts of a flexible buffer that might give its view `array` these strides."""
    buffer, own = array.buffer, axes(array.shape)
    steps = [
        min((sizes.hint(step) for var, step in zip(own, strides) if var.free & coord.free), default=1 << 62)
        for coord in array.coords
    ]
    if array.is_whole and 0 not in strides:
        yield strides
    yield sizes.dense_strides(buffer.shape, sizes.stride_order(steps))


def readable(
    cx: Builder,
    array: Array,
    strides: Strides,
    accept: Callable[[Strides], bool] | None = None,
    alignment: int = 1,
    natural: bool = False,
) -> Strided:
    """An argument for a call that only reads it: with `strides`, or any that `accept` allows.

    It starts at a multiple of `alignment` elements, unless it is a view of an input that eager reads too.
    Where the layout is still open, `natural` prefers eager's, in which the producer is likely to be fastest.
    """

    def fits(view: Array, layout: Strides) -> Strided | None:
        if (found := view.layout(layout)) is None or sizes.exact_div(found[1], alignment) is None:
            return None
        if alignment > 1 and view is not array and view.buffer.storage in cx.graph.inputs:
            return None  # the copy may be there because the input starts at an odd address
        if sizes.same_strides(view.shape, found[0], strides):
            return Strided(view, tuple(strides))
        return Strided(view, found[0]) if accept and accept(found[0]) else None

    sources = _sources(cx, array)
    for view in sources:
        if view.buffer not in cx.graph.flexible and (fit := fits(view, view.buffer.strides)):
            cx.fix(view.buffer)
            return fit
    if array.buffer in cx.graph.flexible:
        eager = [cx.eager_strides.get(array.buffer, array.buffer.strides)]
        chosen = list(_candidates(array, strides))
        for layout in eager + chosen if natural else chosen + eager:
            if fit := fits(array, layout):
                cx.fix(array.buffer, layout)
                return fit
    return Strided(_copy(cx, array, strides), tuple(strides))


def matrix(cx: Builder, x: Array) -> Strided:
    """As BLAS takes it: by rows or by columns."""

    def by_rows_or_columns(strides: Sequence[Size]) -> bool:
        (rows, columns), (row_step, column_step) = x.shape[-2:], strides[-2:]
        by_rows = column_step == 1 and sizes.known_le(columns, row_step)
        return by_rows or (row_step == 1 and sizes.known_le(rows, column_step))

    return readable(cx, x, sizes.dense_strides(x.shape), by_rows_or_columns, natural=True)


def _can_stand_in(cx: Builder, source: Array) -> bool:
    """For its copy: it is a library's result, hardly larger, that the caller cannot reach."""
    buffer = source.buffer
    if buffer.bytes_hint > MAX_STAND_IN_GROWTH * sizes.hint(source.numel) * source.dtype.itemsize:
        return False
    calls = (step for step in cx.graph.steps if isinstance(step, Call) and step.trusted and not step.reason)
    stage = cx.producers.get(buffer)
    made = stage.value.has_dot if stage else any(buffer is call.results for call in calls)
    return made and all(buffer is not each.memory for each in cx.graph.returned)


def in_any_layout(cx: Builder, array: Array, strides: Strides) -> Strided:
    """A tensor saved for the backward graph, which is compiled for whatever strides it gets."""
    for source in _sources(cx, array)[1:]:
        if _can_stand_in(cx, source) and (layout := source.layout()):
            cx.fix(source.buffer)
            return Strided(source, layout[0])
    if array.is_whole and array.buffer in cx.graph.flexible:
        cx.graph.stored.add(array.buffer)
        return Strided(array)
    if array.buffer not in cx.graph.flexible and (layout := array.layout()):
        cx.fix(array.buffer)
        return Strided(array, strides if sizes.same_strides(array.shape, layout[0], strides) else layout[0])  # type: ignore[arg-type]
    return as_in_eager(cx, array, strides)
