"""Estimates a nest's instructions for each choice of the axis that its vectors lie along."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.llvm.memory import MAX_SHUFFLED_STEP
from compilebackend.cpu_kernels.plan.interleaving import store_groups
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.index import INNER, Index, Var
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.values import Expr

# Costs are in instructions.
GATHER_COST = 1.5  # per lane
SCATTER_COST = 3.0  # per lane; twice that if each lane scatters into a row of its own
COLLIDING_COST = 2.0  # per lane
TRANSPOSE_COST = 6.0  # per vector: its shuffles, and the way through scratch memory
INTERLEAVE_COST = 4.0  # per vector
SCAN_COST = 4.0  # per round of shifting a register and combining it
SORT_COST = 24.0  # per lane: a few dozen exchanges, in vectors whichever way the rows lie
FOLD_COST = 10  # of joining the lanes of one accumulator
LOOP_COST = 3  # per trip
SCALAR_INTEGER_COST = 0.25  # a core has spare units for these, and their conditions fuse with branches


def register_lanes(nest: Nest, host: Host) -> int:
    doubles = any(value.dtype == torch.float64 and value.free for value in nest.values)
    return host.vector_bytes // (8 if doubles else 4)


def lanes_along(axis: Var | None, lanes: int) -> int:
    if axis is None:
        return 1
    return min(lanes, 1 << (axis.extent - 1).bit_length()) if isinstance(axis.extent, int) else lanes


def separates(store: Store, var: Var) -> bool:
    """Whether points that differ in `var` are sure to write different elements."""
    if not store.scatters:
        return True
    atoms, factors = [atom for atom, _ in store.index.terms], [factor for _, factor in store.index.terms]
    bounds = [atom.bounds for atom in atoms if atom.bounds]
    if store.index.factor(var) == 0 or len(bounds) < len(atoms):
        return False
    return not sizes.may_overlap([b - a + 1 for a, b in bounds], [-f if hint(f) < 0 else f for f in factors])


def is_independent(nest: Nest, var: Var) -> bool:
    """Whether its points may run at the same time."""
    if nest.parts and not var.inner:
        return False
    # A register scans its lanes in pairs, and 1e300 * 1e300 must not overflow after a 0.
    if var.inner and any(
        v.op == "scan" and v.attr == "prod" and v.dtype.is_floating_point for v in nest.values
    ):
        return False
    return all(separates(store, var) for store in nest.stores if store.inner or not var.inner)


def _collides_in_runs(nest: Nest, var: Var) -> bool:
    """Whether it only adds at places that follow from its position, as a relative bias's gradient does.

    Neighbours then mostly share their place, and a vector's sum goes there at once.
    """

    def by_position(store: Store) -> bool:
        parts = [part for part in values.postorder(store.index.values) if part.free & var.free]
        wide = store.buffer.dtype in (torch.float32, torch.float64)
        return store.mode == "add" and wide and bool(parts) and all(part.op != "load" for part in parts)

    return has_points_only(nest) and all(separates(each, var) or by_position(each) for each in nest.stores)


def has_points_only(nest: Nest) -> bool:
    return not (nest.inner or nest.parts)


def has_blocks(nest: Nest) -> bool:
    """Whether it can run in rectangles of its outer axes."""
    return has_points_only(nest) and not any(store.scatters for store in nest.stores)


def transposable(nest: Nest, axis: Var | None, lanes: int) -> tuple[Var | None, list[Expr]]:
    """The other axis along which most of the gathers along `axis` are contiguous, and those loads."""
    if axis is None or not has_blocks(nest):
        return None, []
    strided = [load for load in nest.loads if _is_gather(load.index.stride(axis))]
    options = [
        (var, [load for load in strided if load.index.stride(var) == 1])
        for var in nest.outer
        if 2 * hint(var.extent) > lanes
    ]
    return max([(None, []), *options], key=lambda option: len(option[1]))


def _is_gather(step: Size | None) -> bool:
    return step is not None and not (isinstance(step, int) and -1 <= step <= MAX_SHUFFLED_STEP)


def access_cost(index: Index, axis: Var | None, lanes: int, per_lane: float = GATHER_COST) -> float:
    step = 0 if axis is None else index.stride(axis)
    if step in (0, 1, -1):
        return 1
    shuffled = per_lane == GATHER_COST and step is not None and not _is_gather(step)
    divisions = sum(1 for form in index.forms() if axis and form.free & axis.free) - 1
    return (2 * hint(step or 0) if shuffled else per_lane * lanes) + divisions * lanes


def value_cost(value: Expr, axis: Var | None, lanes: int) -> float:
    """For one register, given its operands."""
    if value.op == "load":
        return access_cost(value.index, axis, lanes)
    if value.sorts:
        return SORT_COST * lanes
    if value.op == "scan" and axis is not None and axis.inner:
        return SCAN_COST * lanes.bit_length()
    return values.cost([value]) * (1 if axis or value.dtype.is_floating_point else SCALAR_INTEGER_COST)


def _store_cost(group: Sequence[Store], axis: Var | None, lanes: int) -> float:
    if len(group) > 1:
        return INTERLEAVE_COST * len(group)
    store = group[0]
    if axis is not None and not separates(store, axis):
        return COLLIDING_COST * lanes
    across_rows = store.scatters and axis is not None and store.index.factor(axis) != 1
    cost = access_cost(store.index, axis, lanes, SCATTER_COST * (1 + across_rows))
    return cost if store.mode == "set" else cost + access_cost(store.index, axis, lanes)


def cost_per_point(nest: Nest, axis: Var | None, lanes: int) -> float:
    """Instructions for each point of the outer and inner axes together."""
    lanes = lanes_along(axis, lanes)
    extent = 1 if axis is None else max(hint(axis.extent), 1)
    filled = extent / -(-extent // lanes)
    within, beside = float(LOOP_COST), 0.0  # the inner loops
    _, transposed = transposable(nest, axis, lanes)
    work = [
        (_store_cost(group, axis, lanes), INNER * group[0].inner) for group in store_groups(nest.stores, axis)
    ]
    work += [
        (TRANSPOSE_COST if value in transposed else value_cost(value, axis, lanes), value.free)
        for value in nest.values
        if value.free
    ]
    for cost, free in work:
        if free & INNER or not nest.inner:
            within += cost
        else:
            beside += cost
    reductions = sum(value.op == "reduce" for value in nest.values)
    beside = beside + FOLD_COST * reductions if axis is not None and axis.inner else beside / filled
    return (within + reductions) / filled + beside / max(hint(nest.inner_size), 1)


def least_cost(nest: Nest, lanes: int) -> float:
    """Of the whole nest."""
    return cost_per_point(nest, vector_axis(nest, lanes), lanes) * hint(nest.outer_size * nest.inner_size)


def vector_axis(nest: Nest, lanes: int) -> Var | None:
    loops = reversed(nest.outer + nest.inner)
    candidates = [var for var in loops if is_independent(nest, var) or _collides_in_runs(nest, var)]
    candidates = [var for var in candidates if not isinstance(var.extent, int) or var.extent > 1]
    return min([*candidates, None], key=lambda var: cost_per_point(nest, var, lanes))
