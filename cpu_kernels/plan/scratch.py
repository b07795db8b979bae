"""Chooses the values that are worth a place in a thread's scratch memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.plan.costs import has_blocks, transposable, value_cost
from compilebackend.passes.ir.index import INNER, Var
from compilebackend.passes.ir.nests import Nest, Pass
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.schedule.traffic import bytes_moved

KEPT_COST = 4  # instructions: anything cheaper is computed again as fast as it is stored and loaded
KEPT_COST_FAR = 12  # the same, for a row that does not fit the first cache
NEAR_BYTES = 16 << 10  # half of the smallest first cache
FAR_BYTES = 4 << 20  # per value and thread, beyond which the memory is not worth allocating
BLOCK_ROWS = 32  # two cache lines of each transposed column
FAR_BLOCK = 4  # times the rows and bytes, where a transpose waits for memory: it crosses pages less often
MIN_BLOCK_ROWS = 4  # fewer do not repay storing what they share


@dataclasses.dataclass(frozen=True)
class Rectangles:
    """The last two outer axes run in rectangles, each of which first fills its scratch memory."""

    across: Var  # the axis of the rows; the vector axis is that of the columns
    rows: int
    columns: int
    transposed: tuple[Expr, ...]  # loads that are contiguous down the columns
    common: tuple[Expr, ...]  # values that are the same in every row


def roots_of(work: Pass) -> list[Expr]:
    return [value.args[0] for value in work.reductions] + [root for s in work.stores for root in s.roots]


def _below(roots: Iterable[Expr], enters: Callable[[Expr], bool]) -> list[Expr]:
    """The values that `roots` need, each after its operands. Only those that it `enters` need theirs."""
    needed = set(roots := list(roots))
    order = postorder(roots)
    for value in reversed(order):
        if value in needed and enters(value):
            needed.update(value.children)
    return [value for value in order if value in needed]


def computed_in(roots: Iterable[Expr], given: Collection[Expr] = (), loops: int = INNER) -> list[Expr]:
    """What the `loops`, a set of variables, compute for `roots` when they have the `given` values already."""
    varies = lambda value: bool(value.free & loops) and value not in given
    return list(filter(varies, _below(roots, varies)))


def kept_between_passes(nest: Nest, work: Sequence[Pass], axis: Var | None, lanes: int) -> list[list[Expr]]:
    """For each pass, the values that it leaves for later ones."""
    kept = [[v for v in nest.values if v.sorts and v.depth == number + 1] for number in range(len(work))]
    row = hint(nest.inner_size) * (1 if axis is None or axis.inner else 4 * lanes)
    if axis is None or nest.has("scan"):
        return kept
    made_in: dict[Expr, int] = {}
    given: set[Expr] = set()
    for number, each in enumerate(work):
        for value in reversed(computed_in(roots_of(each), given)):
            size = row * value.dtype.itemsize
            if value not in made_in or not value.free & axis.free or size > FAR_BYTES:
                continue
            cost = sum(value_cost(part, axis, lanes) for part in computed_in([value], given))
            least = KEPT_COST if size * (len(given) + 1) <= NEAR_BYTES else KEPT_COST_FAR
            if cost >= least and value in computed_in(roots_of(each), given):
                kept[made_in[value]].append(value)
                given.add(value)
        for value in computed_in(roots_of(each), given):
            made_in.setdefault(value, number)
    return kept


def blocks_for(nest: Nest, axis: Var | None, lanes: int, width: int, host: Host) -> Rectangles | None:
    others = [var for var in nest.outer if var is not axis]
    if axis is None or not others or not has_blocks(nest):
        return None
    across, transposed = transposable(nest, axis, lanes)
    across = across or others[-1]
    common = _common(nest, axis, across, lanes, transposed) if hint(across.extent) >= MIN_BLOCK_ROWS else []
    if not (transposed or common):
        return None
    scale = FAR_BLOCK if transposed and 2 * bytes_moved(nest) > host.cache_bytes else 1
    rows = BLOCK_ROWS * scale
    column = sum(rows * v.dtype.itemsize for v in transposed) + sum(v.dtype.itemsize for v in common)
    columns = max(NEAR_BYTES * scale // column // width, 1) * width
    if isinstance(axis.extent, int):  # even blocks
        count = -(-axis.extent // columns)
        columns = -(-axis.extent // (count * width)) * width
    return Rectangles(across, rows, columns, tuple(transposed), tuple(common))


def _common(nest: Nest, axis: Var, across: Var, lanes: int, transposed: Collection[Expr]) -> list[Expr]:
    roots = [root for store in nest.stores for root in store.roots]
    used = _below(roots, lambda value: bool(value.free & across.free) and value not in transposed)
    along = lambda value: computed_in([value], (), axis.free)
    return [
        value
        for value in used
        if not value.free & across.free and sum(value_cost(v, axis, lanes) for v in along(value)) >= KEPT_COST
    ]
