"""Joins a sum down the columns to a nest that works along the rows, as in the backward of a norm."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Var, axes, flatten
from compilebackend.passes.ir.nests import Nest, Store, passes
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.schedule.legality import Refusal, Refused
from compilebackend.passes.schedule.merge import Needed, merge
from compilebackend.passes.schedule.traffic import by_columns
from compilebackend.passes.target import Target


def merge_across(
    first: Nest, second: Nest, tails: Sequence[Nest], needed: Needed, target: Target
) -> tuple[Nest, Nest]:
    """The merged nest, and its tail, which adds up the partial sums. `tails` come from earlier merges."""
    turn_first = _sums_columns(first)
    columns, rows = (first, second) if turn_first else (second, first)
    fits = (columns.outer_size, columns.inner_size) == (rows.inner_size, rows.outer_size)
    if not (fits and _sums_columns(columns)) or by_columns(rows):
        raise Refused(Refusal.AXES)
    turned, partials = _turned(columns)
    finish = lambda parts: _finishing(columns, partials, parts)
    kept = {*partials.values(), *finish(1).reads}
    pair = (turned, rows) if turn_first else (rows, turned)
    nest = merge(*pair, lambda buffer: buffer in kept or needed(buffer), target)

    if not _can_wait([*tails, finish(1)], nest):
        raise Refused(Refusal.CYCLE)
    if (parts := target.partial_groups(nest)) is None:
        raise Refused(Refusal.SIZE)
    parts = rows.parts or parts
    sized = Renaming()
    for buffer in partials.values():
        sized.change(buffer, shape=(parts, *buffer.shape[1:]))
    return dataclasses.replace(sized.nest(nest), parts=parts), sized.nest(finish(parts))


def _can_wait(tails: Sequence[Nest], nest: Nest) -> bool:
    """Whether the partial sums are the only written memory that a tail shares with any of the rest."""
    partials = {store.buffer for store in nest.stores if store.mode == "partial"}
    group = [nest, *tails]
    users = Counter(memory for each in group for memory in {b.memory for b in each.reads + each.writes})
    return all(users[b.memory] == 1 for each in group for b in each.writes if b not in partials)


def _sums_columns(nest: Nest) -> bool:
    if nest.parts or not nest.outer or len(loops := passes(nest)) != 1 or not loops[0].reductions:
        return False
    sums = all(value.attr[0] == "sum" and value.dtype.is_floating_point for value in loops[0].reductions)
    return sums and by_columns(nest)


def _turned(nest: Nest) -> tuple[Nest, dict[values.Expr, Buffer]]:
    """With its outer and inner axes exchanged, and each sum as a partial store."""
    (only,) = passes(nest)
    shape = tuple(var.extent for var in nest.outer)
    outer, inner = axes([var.extent for var in nest.inner]), axes(shape, inner=True)
    rewriter = Rewriter({old: new.index for old, new in zip(nest.outer + nest.inner, inner + outer)})
    strides = (nest.outer_size, *sizes.dense_strides(shape))
    partials = {
        total: Buffer("partial", (1, *shape), strides, total.dtype, nest.device) for total in only.reductions
    }
    index = flatten([var.index for var in inner], strides[1:])
    stores = [store.rewritten(rewriter) for store in only.stores]
    stores += [
        Store(buffer, index, rewriter(total.args[0]), True, mode="partial")
        for total, buffer in partials.items()
    ]
    return Nest(outer, inner, tuple(stores), nest.origins, parts=1), partials


def _finishing(nest: Nest, partials: dict[values.Expr, Buffer], parts: int) -> Nest:
    part = Var(0, parts, True)
    rewriter = Rewriter()
    for total, buffer in partials.items():
        load = values.access(
            "load", buffer, flatten([var.index for var in (part, *nest.outer)], buffer.strides)
        )
        rewriter.done[total] = values.reduce("sum", [load]) if parts > 1 else load
    stores = tuple(store.rewritten(rewriter) for store in nest.stores if not store.inner)
    return Nest(nest.outer, (part,) if parts > 1 else (), stores, nest.origins)
