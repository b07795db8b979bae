"""Splits a long reduction with few rows into chunks that run in parallel, and a nest that joins them."""

from __future__ import annotations

import dataclasses

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, flatten
from compilebackend.passes.ir.nests import Nest, Store, passes
from compilebackend.passes.ir.reducers import REDUCERS
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.schedule.axes import normalized
from compilebackend.passes.target import Targets


def split_reductions(graph: Graph[Nest], targets: Targets) -> Graph[Nest]:
    """Also puts each nest in its normal form."""
    steps: list[Nest | Call] = []
    for step in graph.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        nest = normalized(step)
        single = nest.has("reduce") and not nest.parts and len(passes(nest)) == 1
        length = targets(nest.device).split_length(nest) if single else None
        steps += [nest] if length is None else map(normalized, _split(nest, length))
    return graph.with_steps(steps)


def _even_length(extent: Size, length: int) -> int:
    """A length near the one asked for that divides `extent` and so needs no mask, if there is one."""
    if isinstance(extent, int):
        ideal = -(-extent // length)
        for count in sorted(range(max(ideal * 3 // 4, 2), ideal * 3 // 2 + 1), key=lambda n: abs(n - ideal)):
            if extent % count == 0 and (extent // count % 16 == 0 or length < 16):
                return extent // count
    return length


def _chunked(nest: Nest, length: int) -> tuple[list[Var], list[Var], dict[Var, Index], Expr]:
    """The new outer axes, the remaining inner ones, the old in terms of both, and where they are in range."""
    inner = list(nest.inner)
    kept: list[Var] = []
    while len(inner) > 1 and hint(inner[-1].extent) <= length:
        kept.insert(0, inner.pop())
        length //= max(hint(kept[0].extent), 1)
    *whole, cut = inner
    length = _even_length(cut.extent, max(length, 1))
    extents = [*(var.extent for var in whole), sizes.ceil_div(cut.extent, length)]
    chunks = [Var(len(nest.outer) + at, extent, False) for at, extent in enumerate(extents)]
    within = Var(cut.slot, length, True)
    position = chunks[-1].index * length + within.index
    mapping = {old: new.index for old, new in zip(whole, chunks)} | {cut: position}
    return chunks, [within, *kept], mapping, values.nonneg(cut.extent - 1 - position)


def _split(nest: Nest, length: int) -> list[Nest]:
    chunks, inner, mapping, valid = _chunked(nest, length)
    shape = tuple(var.extent for var in (*chunks, *nest.outer))
    strides = sizes.dense_strides(shape)
    joined = Var(0, sizes.product(var.extent for var in chunks), True)
    inner = [var for var in inner if var.extent != 1]
    if not inner or joined.extent == 1:
        return [nest]
    written = flatten([var.index for var in (*chunks, *nest.outer)], strides)
    read = flatten([var.index for var in (joined, *nest.outer)], strides[len(chunks) - 1 :])
    masked = valid is not values.TRUE
    into_chunks, into_join = Rewriter(mapping, valid if masked else None), Rewriter()

    (only,) = passes(nest)
    stores = [store.rewritten(into_chunks) for store in only.stores]
    if masked:
        stores = [dataclasses.replace(s, mask=valid if s.mask is None else valid & s.mask) for s in stores]
    loads: dict[tuple, list[Expr]] = {}
    for total in only.reductions:
        reducer, which = total.attr
        if (key := (reducer, total.args)) not in loads:
            state = zip(map(into_chunks, total.args), REDUCERS[reducer].identity(total.args))
            parts = [values.where(valid, part, neutral) for part, neutral in state]
            buffers = [Buffer("chunks", shape, strides, part.dtype, nest.device) for part in parts]
            stores += [Store(b, written, values.reduce(reducer, parts, at)) for at, b in enumerate(buffers)]
            loads[key] = [values.access("load", buffer, read) for buffer in buffers]
        into_join.done[total] = values.reduce(reducer, loads[key], which)
    finish = tuple(store.rewritten(into_join) for store in nest.stores if not store.inner)
    first = Nest((*chunks, *nest.outer), tuple(inner), tuple(stores), nest.origins)
    return [first, Nest(nest.outer, (joined,), finish, nest.origins)]
