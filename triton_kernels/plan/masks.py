"""Takes the mask off loads that are safe without it, where the mask would make them narrow or many.

A mask that ends inside a vector, as for rows padded from 50,257 to 50,264, splits every vector of the load.
One that varies along more axes than the address turns a load for each row into a load for each element.
"""

from __future__ import annotations

from compilebackend.passes.ir import values
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import hint, known_le
from compilebackend.passes.ir.values import Expr

SLIVER = 16  # a mask that excludes less than one part in this many saves no traffic to speak of


def _is_needless(load: Expr) -> bool:
    if load.op != "load" or load.mask is None or load.index.values or not load.index.bounds:
        return False
    (low, high), storage = load.index.bounds, load.buffer.storage
    if not (storage.dtype == load.buffer.dtype and known_le(0, low) and known_le(high + 1, storage.span)):
        return False
    edge = load.mask.index.bounds if load.mask.op == "nonneg" else None
    return bool(load.mask.free & ~load.index.free) or bool(edge and -hint(edge[0]) * SLIVER <= hint(edge[1]))


def _unmasked(load: Expr) -> Expr:
    return values.access("load", load.buffer, load.index)


def _within_selection(value: Expr) -> Expr:
    """Under `where(mask, ...)` nobody sees what a load gives outside that mask, so it need not be 0."""
    if value.op != "where":
        return value
    mask, chosen, other = value.args
    if mask.op != "nonneg" or any(
        each.op in ("check", "reduce", "scan") for each in values.postorder([chosen])
    ):
        return value
    freed = Rewriter(visit=lambda each: _unmasked(each) if _is_needless(each) and each.mask is mask else each)
    return values.where(mask, freed(chosen), other)


def without_needless_masks(nest: Nest) -> Nest:
    if not any(map(_is_needless, nest.loads)):
        return nest
    zeroed = lambda each: values.where(each.mask, _unmasked(each), 0) if _is_needless(each) else each
    return nest.visited(_within_selection).visited(zeroed)
