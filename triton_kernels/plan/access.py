"""What a nest asks of memory and of registers: the facts that its plan is chosen from."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.index import INNER, Div, Index, Indirect, Mod, Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.values import Expr

_FAR = 1 << 20  # elements: the step of an index that depends on data


class Access(NamedTuple):
    position: Index
    itemsize: int
    bytes: int  # distinct ones, roughly


def step(index: Index, var: Var) -> int:
    """How far the index usually moves when `var` grows by one."""
    total = 0
    for atom, factor in index.terms:
        if not atom.free & var.free:
            continue
        if isinstance(atom, Div):
            total += hint(factor) * (abs(step(atom.of, var)) // max(hint(atom.by), 1))
        elif isinstance(atom, Mod):
            total += hint(factor) * step(atom.of, var)
        else:
            total += hint(factor) * (_FAR if isinstance(atom, Indirect) else 1)
    return total


def accesses(nest: Nest) -> list[Access]:
    found = [(load.index, load.buffer) for load in nest.loads] + [(s.index, s.buffer) for s in nest.stores]
    result = []
    for index, buffer in found:
        points = sizes.product(hint(var.extent) for var in nest.outer + nest.inner if var.free & index.free)
        size = buffer.dtype.itemsize
        result.append(Access(index, size, min(hint(points) * size, max(buffer.bytes_hint, size))))
    return result


def contiguous_bytes(nest: Nest) -> Counter[Var]:
    """For each axis, the bytes of the accesses that move least along it."""
    total: Counter[Var] = Counter()
    for access in accesses(nest):
        steps = {var: abs(step(access.position, var)) for var in reversed(nest.outer + nest.inner)}
        if moving := [var for var in steps if steps[var]]:
            total[min(moving, key=steps.__getitem__)] += access.bytes
    return total


def narrowest_stream(nest: Nest) -> int:
    """The least item size among the accesses that carry a fair share of the traffic."""
    found = accesses(nest)
    most = max(access.bytes // access.itemsize for access in found)
    return min(access.itemsize for access in found if access.bytes // access.itemsize * 8 >= most)


def registers(value: Expr) -> int:
    return max(value.dtype.itemsize // 4, 1)


def held_registers(nest: Nest) -> int:
    """Registers per element that a row takes while it waits for its reductions. Reductions are primitive."""
    needed_until: dict[Expr, int] = {}
    for value in nest.values:
        for child in value.children:
            needed_until[child] = max(needed_until.get(child, 0), value.depth - (value.op == "reduce"))
    last = max(value.depth for value in nest.values)
    for store in nest.stores:
        depth = last if nest.overwrites(store) else max(root.depth for root in store.roots)
        for root in store.roots:
            needed_until[root] = max(needed_until.get(root, 0), depth)
    varying = [value for value in nest.values if value.free & INNER]
    rows = sum(var.free for var in nest.outer if var.extent != 1)
    # What is the same in every row is loaded, or made, when it is needed.
    streamed = [value for value in varying if value.free & rows or not rows]
    waiting = [
        sum(registers(value) for value in streamed if value.depth <= depth < needed_until[value])
        for depth in range(last)
    ]
    loading = sum(value.buffer.dtype.itemsize for value in streamed if value.op == "load") // 4
    return max([*waiting, loading, *map(registers, (v for v in varying if v.op == "load")), 1])


def _monomial(names: sizes.Monomial) -> Size:
    return sizes.product(sizes.symbol(*name) for name in names)


def magnitude(index: Index) -> Size:
    """A bound on the index's absolute value, once each symbol is replaced by its own absolute value."""
    total = upper_bound(index.offset)
    for atom, factor in index.terms:
        if isinstance(atom, (Var, Indirect)):
            most = atom.extent
        elif isinstance(atom, Mod):
            most = atom.by
        elif isinstance(atom.by, int):
            most = sum(
                -(-count // atom.by) * _monomial(names)
                for names, count in sizes.terms(magnitude(atom.of) + 1)
            )
        else:
            most = atom.bounds[1] + 1 if atom.bounds else magnitude(atom.of)
        total = total + upper_bound(factor) * upper_bound(most)
    return total


def upper_bound(*bounds: Size) -> Size:
    """One polynomial that is at least each of `bounds` in absolute value, as in `magnitude`."""
    most: dict[sizes.Monomial, int] = {}
    for bound in bounds:
        for names, factor in sizes.terms(bound):
            most[names] = max(most.get(names, 0), abs(factor))
    return sum(factor * _monomial(names) for names, factor in most.items())
