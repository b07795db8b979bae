"""Merges two nests into one, where that is legal and pays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.nests import Nest, Store, passes
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.schedule.legality import Refusal, Refused, conflicting_loads, place
from compilebackend.passes.schedule.traffic import points, touched
from compilebackend.passes.schedule.unify import Unified, unify
from compilebackend.passes.target import Target

MAX_ANCHORS = 6  # the first few settle every axis that any could

Needed = Callable[[Buffer], bool]  # whether anything but the two nests reads it


def merge(first: Nest, second: Nest, needed: Needed, target: Target) -> Nest:
    """`first` does not depend on `second`. Raises Refused."""
    _require_compatible(first, second, target)
    unified = unify(first, second, _anchors(first, second))
    _require_little_repeated(unified, target)
    first, second = unified.first, _forwarded(unified.first, unified.second, needed)
    kept = [store for store in first.stores if needed(store.buffer) and not _superseded(store, second)]
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    nest = Nest(first.outer, first.inner, (*kept, *second.stores), origins, first.parts or second.parts)
    if conflicting_loads(nest):
        raise Refused(Refusal.INDEX)
    if len(nest.reads) + len(nest.writes) > target.max_pointers:
        raise Refused(Refusal.SIZE)
    if len(passes(nest)) > 1 and target.split_length(nest) is not None:
        raise Refused(Refusal.SPLIT)
    return nest


def _require_compatible(first: Nest, second: Nest, target: Target) -> None:
    if any(store.scatters for store in first.stores + second.stores):
        raise Refused(Refusal.SCATTER)
    if first.inner and second.inner and (first.has("scan") or second.has("scan")):
        raise Refused(Refusal.SCAN)
    if len(first.values) + len(second.values) > target.max_values:
        raise Refused(Refusal.SIZE)


def _anchors(first: Nest, second: Nest) -> list[tuple[Index, Index]]:
    """Accesses that have to be equal come before those that merely could share a load."""
    loops = first.outer + first.inner
    theirs: dict[Buffer, tuple[Index, bool]] = {
        load.buffer.storage: (load.index, False) for load in second.loads
    }
    for store in second.stores:
        theirs[store.buffer.storage] = store.index, True
    ours = [(s.buffer, s.index, True) for s in first.stores] + [
        (v.buffer, v.index, False) for v in first.loads
    ]
    found: dict[tuple[Index, Index], tuple[bool, int]] = {}
    for buffer, index, writes in ours:
        if buffer.storage in theirs:
            other, written = theirs[buffer.storage]
            found.setdefault((index, other), (writes or written, touched(buffer, loops, index.free)))
    return sorted(found, key=found.__getitem__, reverse=True)[:MAX_ANCHORS]


def _require_little_repeated(unified: Unified, target: Target) -> None:
    """Only a producer is repeated, since that alone saves waiting for a kernel."""
    if unified.repeats == (1, 1):
        return
    first, second, (count, again) = unified
    loops = first.outer + first.inner
    static = all(isinstance(var.extent, int) for var in loops)
    feeds = not set(first.writes).isdisjoint(second.reads)
    work = values.cost(first.values) * points(loops) * (hint(count) - 1) / max(hint(count), 1)
    if (
        again != 1
        or not (static and feeds)
        or first.parts
        or second.parts
        or work > target.launch_instructions
    ):
        raise Refused(Refusal.REPEAT)


def _forwarded(first: Nest, second: Nest, needed: Needed) -> Nest:
    """`second`, using the values that `first` stores in place of loading them."""
    written = {buffer.memory for buffer in first.writes}
    if not any(buffer.memory in written for buffer in second.reads):
        return second
    plain = (store for store in first.stores if store.mode == "set" and store.mask is None)
    stores = {(place(store), store.buffer.version): store for store in plain}

    def visit(value: Expr) -> Expr:
        if value.op != "load" or value.buffer.memory not in written:
            return value
        if (store := stores.get((place(value), value.buffer.version))) is None:
            raise Refused(Refusal.INDEX)
        # All readers have to agree. Those in other kernels will see it rounded, and earlier ones may have.
        rounded = values.rounded(store.value, store.buffer.dtype)
        result = rounded if needed(store.buffer) or rounded in first.values else store.value
        return result if value.mask is None else values.where(value.mask, result, 0)

    return second.visited(visit)


def _superseded(store: Store, second: Nest) -> bool:
    """Whether `second` overwrites the same elements. Overwriting any others is refused."""
    later = [
        other
        for other in second.stores
        if other.buffer.memory is store.buffer.memory and other.buffer.version != store.buffer.version
    ]
    as_later = lambda other: dataclasses.replace(other, buffer=store.buffer, value=store.value)
    if not all(
        place(other) == place(store) and as_later(other) == store and other.mask is None for other in later
    ):
        raise Refused(Refusal.INDEX)
    return bool(later)
