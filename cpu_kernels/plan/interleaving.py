"""Results whose last axis is shorter than a register, such as pixels or pairs, written as whole vectors."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from compilebackend.cpu_kernels.llvm.memory import MAX_SHUFFLED_STEP
from compilebackend.passes.ir.index import Var, as_index
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.schedule.axes import normalized

MAX_UNROLLED_VALUES = 300  # bounds the compile time


def with_short_axis_unrolled(nest: Nest) -> Nest | None:
    """With a store for each point of it, so that vectors can lie along another axis."""
    if nest.inner or nest.parts or not all(map(nest.writes_once, nest.stores)):
        return None
    most = min(MAX_SHUFFLED_STEP, MAX_UNROLLED_VALUES // len(nest.values))
    for var in nest.outer:
        short = isinstance(count := var.extent, int) and count <= most
        if short and len(nest.outer) > 1 and any(store.index.factor(var) == 1 for store in nest.stores):
            copies = (nest.rewritten(Rewriter({var: as_index(at)})) for at in range(hint(count)))
            stores = tuple(store for copy in copies for store in copy.stores)
            outer = tuple(each for each in nest.outer if each is not var)
            return normalized(dataclasses.replace(nest, outer=outer, stores=stores))
    return None


def store_groups(stores: Sequence[Store], axis: Var | None) -> list[list[Store]]:
    """Those that fill each other's gaps along `axis` come together, in the order of their elements."""
    alike: dict[object, list[Store]] = defaultdict(list)
    for store in stores:
        plain = store.mode == "set" and store.mask is None and not store.scatters
        alike[(store.buffer, store.index.terms) if plain else id(store)].append(store)
    groups = []
    for group in alike.values():
        ordered = sorted(group, key=lambda store: hint(store.index.offset))
        first = ordered[0].index
        dense = axis is not None and first.stride(axis) == len(group) <= MAX_SHUFFLED_STEP
        if dense and all(store.index is first + at for at, store in enumerate(ordered)):
            groups.append(ordered)
        else:
            groups += [[store] for store in group]
    return groups
