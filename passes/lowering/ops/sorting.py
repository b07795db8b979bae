"""Sorting and selection by rank. Elements become integer keys, so NaN and ties need no rules of their own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.index import ZERO, Index
from compilebackend.passes.ir.reducers import neutral
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, Fault, bitcast, nonneg, where
from compilebackend.passes.lowering.builder import Body, Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.indexing import at_least_1d
from compilebackend.passes.lowering.ops.views import wrap
from compilebackend.passes.lowering.registry import Unsupported, lowers, require
from compilebackend.passes.rewrites.editing import items
from compilebackend.torch_private.operators import name_of

MAX_NETWORK = 32  # elements: one rank of so few is straight-line code, which covers a 5 x 5 window
MAX_ROUNDS = 8  # ranks: each costs a pass over the row, and a sort costs about ten
MAX_ROUND = 512  # elements: a longer row is first narrowed down to the groups that hold its best keys
SHORT_ROW = 128  # elements: nothing beats sorting so few
MAX_SELECTED = 1024  # elements: sorting more to keep a few loses to ATen, whose selection takes linear time
MIN_GROUP, MAX_GROUP = 4, 16  # elements: each is a stream of its own when the groups' best keys are found
MAX_PACKED = 1 << 30  # elements: a position and a sign share 32 bits
POSITION_BITS = 16  # enough for any row that is sorted whole

_LAST = neutral("min", torch.int64)
_FLOAT_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _pair(high: Expr, low: Expr) -> Expr:
    """Two int32 that compare as one int64. `low` is not negative."""
    return (high.to(torch.int64) << 32) | low.to(torch.int64)


def _reflected(bits: Expr) -> Expr:
    """A float's bits in the order of its value, and back again."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & torch.iinfo(bits.dtype).max)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The rows of `x` along `dim`, with keys that ascend in the order wanted.

    A `stable` key ends in its element's position, so that no two are equal, and in its sign, which a zero
    needs back. An element of 64 bits leaves no room for those: see `_sorted_in_halves`.
    """

    x: Array
    dim: int
    stable: bool
    descending: bool = False
    nan_is_least: bool = False

    @property
    def length(self) -> Size:
        return self.x.shape[self.dim]

    @property
    def in_halves(self) -> bool:
        return self.stable and self.x.dtype.itemsize == 8

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64 if self.stable or self.x.dtype.itemsize == 8 else torch.int32

    def shape(self, length: Size) -> list[Size]:
        return replaced(self.x.shape, self.dim, length)

    def along(self, at: Sequence[Index], coord: Index | Size) -> list[Index]:
        return replaced(at, self.dim, coord)

    def key(self, at: Sequence[Index]) -> Expr:
        x = values.rounded(self.x.at(at), self.x.dtype)
        low = values.as_value(at[self.dim], torch.int32) << 1
        if f.is_float(x):
            integer = _FLOAT_BITS[x.dtype]
            key = _reflected(bitcast(x + 0.0 if self.stable else x, integer))  # -0.0 ties with 0.0
            key = where(f.isnan(x), neutral("max" if self.nan_is_least else "min", integer), key)
            low |= (bitcast(x, integer) < 0).to(torch.int32)
        else:
            key = x.to(torch.int64 if x.dtype == torch.int64 else torch.int32)
        key = ~key if self.descending else key
        return _pair(key, low) if self.stable and not self.in_halves else key

    def position(self, key: Expr) -> Expr:
        if self.in_halves:
            return key & ((1 << POSITION_BITS) - 1)
        return (key >> 1) & (MAX_PACKED - 1) if self.stable else values.const(0, torch.int64)

    def value(self, key: Expr, at: Sequence[Index]) -> Expr:
        """Of a key from the row that `at` lies in."""
        if self.in_halves:
            return self.x.at(self.along(at, values.as_coordinate(self.position(key), self.length)))
        plain = (key >> 32).to(torch.int32) if self.stable else key
        plain = ~plain if self.descending else plain
        if not self.x.dtype.is_floating_point:
            return plain
        bits = _reflected(plain) | (key.to(torch.int32) << 31) if self.stable else _reflected(plain)
        return bitcast(bits, values.compute_dtype(self.x.dtype))


def _rows(cx: Builder, x: Array, dim: int, stable: bool = False, **order: bool) -> _Rows:
    require(x.dtype != torch.bool or name_of(cx.op) == "sort", "booleans, which eager refuses")
    require(x.dtype.itemsize > 1 or not x.dtype.is_floating_point, "float8, which eager refuses")
    x = at_least_1d(x)
    only_values = cx.node is not None and not cx.decomposing and items(cx.node, 0) == [*cx.node.users]
    positions = len(cx.outs) == 2 and not only_values
    return _Rows(x, wrap(dim, x.rank), stable or positions, **order)


def _sorted(cx: Builder, rows: _Rows) -> Array:
    most = cx.target.max_sorted
    if name_of(cx.op) != "sort":
        most = min(most, SHORT_ROW if rows.x.dtype.itemsize == 8 else MAX_SELECTED)
    fits = isinstance(rows.length, int) and rows.length <= most
    require(fits, "a sort of rows that may be long")
    sort = lambda body: cx.scan("sort", rows.x.shape, rows.dim, rows.dtype, body)
    return _sorted_in_halves(rows, sort) if rows.in_halves else sort(rows.key)


def _sorted_in_halves(rows: _Rows, sort: Callable[[Body], Array]) -> Array:
    """By the keys' low halves, and then stably by their high ones. The result ends in the positions."""
    place = lambda at: values.as_value(at[rows.dim], torch.int32)
    first = sort(lambda at: _pair(rows.key(at).to(torch.int32) ^ (1 << 31), place(at)))

    def second(at: list[Index]) -> Expr:
        position = rows.position(first.at(at))
        key = rows.key(rows.along(at, values.as_coordinate(position, rows.length)))
        return _pair((key >> 32).to(torch.int32), (place(at) << POSITION_BITS) | position.to(torch.int32))

    return sort(second)


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange: the pairs of places to put in order, one after another."""
    runs = [1 << bit for bit in reversed(range((count - 1).bit_length()))]
    for run in runs:
        for distance, side in [(run, 0), *((longer - run, run) for longer in runs if longer > run)]:
            yield from ((at, at + distance) for at in range(count - distance) if at & run == side)


def _by_rank(cx: Builder, rows: _Rows) -> Callable[[list[Index], int], Expr]:
    """The key of one rank. Of a network, only the part that leads to it is computed."""
    count = rows.length
    if rows.in_halves or not isinstance(count, int) or count > MAX_NETWORK:
        keys = _sorted(cx, rows)
        return lambda at, rank: keys.at(rows.along(at, rank))

    def network(at: list[Index], rank: int) -> Expr:
        keys = [rows.key(rows.along(at, ZERO + place)) for place in range(count)]
        for a, b in _exchanges(count):
            keys[a], keys[b] = f.minimum(keys[a], keys[b]), f.maximum(keys[a], keys[b])
        return keys[rank]

    return network


def _in_rounds(cx: Builder, rows: _Rows, keys: Array, count: int) -> list[Array]:
    """Each round finds the least key above the last. A subtraction wraps those that are taken to the top."""
    found = cx.reduce("min", keys.shape, [rows.dim], keys.at)
    for _ in range(count - 1):
        shift = lambda at, last=found[-1]: last.at(at) + (1 - 2**63)
        (least,) = cx.reduce("min", keys.shape, [rows.dim], lambda at: keys.at(at) - shift(at))  # noqa: B023
        found.append(cx.compute(least.shape, keys.dtype, lambda at: least.at(at) + shift(at)))  # noqa: B023
    return found


def _group_size(cx: Builder, length: int, count: int) -> int:
    """A power of two, which leaves about as many groups as the `count` best of them have members."""
    most = min(MAX_GROUP, math.isqrt(length // count), cx.target.max_sorted // count)
    return 1 << most.bit_length() >> 1 if length > SHORT_ROW and most >= MIN_GROUP else 1


def _narrowed(cx: Builder, rows: _Rows, keys: Array, count: int, moduli: tuple[int, ...] = ()) -> Array:
    """Sorted keys that begin with the `count` least. Those lie in the `count` groups whose own least are.

    A group's members are as far apart as there are groups, so an element's position in turn modulo each
    of `moduli` is the place in `keys` of what stands for it.
    """
    length, dim = sizes.hint(keys.shape[rows.dim]), rows.dim
    size = _group_size(cx, length, count)
    if size == 1:
        require(length <= cx.target.max_sorted, "too many of the elements of a long row")
        return cx.scan("sort", keys.shape, dim, keys.dtype, keys.at)
    groups = -(-length // size)

    def member(at: Sequence[Index], group: Index, number: Index) -> Expr:
        inside = nonneg(length - 1 - (place := number * groups + group))
        return where(inside, keys.at(rows.along(at, place), inside), _LAST)

    shape = rows.shape(groups)
    (least,) = cx.reduce("min", [*shape, size], [len(shape)], lambda at: member(at[:-1], at[dim], at[-1]))
    moduli = (*moduli, groups)
    best = _narrowed(cx, rows, least.reshape(shape), count, moduli)

    def group(at: list[Index]) -> Expr:
        place = rows.position(best.at(at)).to(torch.int32)
        for modulus in moduli:
            place = values.apply("irem", place, modulus)
        return place

    chosen = cx.compute(rows.shape(count), torch.int64, group)

    def candidate(at: list[Index]) -> Expr:
        group = values.as_coordinate(chosen.at(rows.along(at, at[dim] // size)), groups)
        return member(at, group, at[dim] % size)

    return cx.scan("sort", rows.shape(count * size), dim, keys.dtype, candidate)


def _least(cx: Builder, rows: _Rows, count: Size) -> tuple[_Rows, list[Array]]:
    """The `count` least keys in order, in one piece or in a piece each, and what kind of keys they are."""
    length, stable = rows.length, dataclasses.replace(rows, stable=True)
    if isinstance(count, int) and count > 0 and not stable.in_halves:
        if sizes.hint(length) <= MAX_ROUND and count <= MAX_ROUNDS and length != count:
            fits = nonneg(ZERO + MAX_PACKED - length)
            key = lambda at: values.check(stable.key(at), fits, Fault.OVERFLOW)
            return stable, _in_rounds(cx, stable, cx.compute(rows.x.shape, torch.int64, key), count)
        if isinstance(length, int) and length <= MAX_PACKED and _group_size(cx, length, count) > 1:
            keys = _narrowed(cx, stable, cx.compute(rows.x.shape, torch.int64, stable.key), count)
            return stable, [keys.narrow(rows.dim, 0, count)]
    return rows, [_sorted(cx, rows).narrow(rows.dim, 0, count)]


def _decoded(cx: Builder, rows: _Rows, keys: Array) -> list[Array]:
    return [
        cx.compute(keys.shape, rows.x.dtype, lambda at: rows.value(keys.at(at), at)),
        cx.compute(keys.shape, torch.int64, lambda at: rows.position(keys.at(at))),
    ]


def _joined(cx: Builder, dim: int, columns: Sequence[Array]) -> Array:
    def element(at: list[Index]) -> Expr:
        value = columns[0].at(at)
        for place, column in enumerate(columns[1:], 1):
            value = where(nonneg(at[dim] - place), column.at(at), value)
        return value

    return cx.compute(replaced(columns[0].shape, dim, len(columns)), columns[0].dtype, element)


def _require_rare_ties(cx: Builder, rows: _Rows) -> None:
    """Eager may pick any of equal elements. On a GPU it prefers the first, as keys do."""
    rare = not rows.stable or cx.device.type != "cpu" or rows.x.dtype in _FLOAT_BITS
    require(rare, f"ties are common in {rows.x.dtype}, and ATen's way to break them decides the positions")


@lowers("sort.default")
def sort(cx: Builder, x: Array, dim: int, descending: bool, stable: bool | None = False) -> list[Array]:
    rows = _rows(cx, x, dim, bool(stable) and x.dtype.is_floating_point, descending=descending)
    if not stable:
        _require_rare_ties(cx, rows)
    return _decoded(cx, rows, _sorted(cx, rows))


@lowers("sort.stable")
def sort_stably(cx: Builder, x: Array, stable: bool | None, dim: int, descending: bool) -> list[Array]:
    return sort(cx, x, dim, descending, stable)


@lowers("topk.default")
def topk(cx: Builder, x: Array, count: Size, dim: int, largest: bool, _: bool) -> list[Array]:
    rows = _rows(cx, x, dim, descending=largest)
    _require_rare_ties(cx, rows)
    require(sizes.hint(count) <= sizes.hint(rows.length), "a rank outside the row")
    rows, pieces = _least(cx, rows, count)
    results = [_decoded(cx, rows, keys) for keys in pieces]
    return results[0] if len(pieces) == 1 else [_joined(cx, rows.dim, each) for each in zip(*results)]


@lowers("kthvalue.default")
def kthvalue(cx: Builder, x: Array, count: Size, dim: int, _: bool) -> list[Array]:
    rows = _rows(cx, x, dim)
    _require_rare_ties(cx, rows)
    if not isinstance(count, int) or not 1 <= count <= sizes.hint(rows.length):
        raise Unsupported("a rank that may lie outside the row")
    if sizes.known_le(rows.length, MAX_NETWORK):
        key = _by_rank(cx, rows)
        return _decoded(cx, rows, cx.compute(rows.shape(1), rows.dtype, lambda at: key(at, count - 1)))
    rows, pieces = _least(cx, rows, count)
    return _decoded(cx, rows, pieces[-1].narrow(rows.dim, count - len(pieces), 1))


@lowers("median.default median.dim nanmedian.default nanmedian.dim")
def median(cx: Builder, x: Array, dim: int | None = None, *_: Any) -> Any:
    """The lower of two in the middle. `median` gives a row's first NaN, and `nanmedian` leaves them out."""
    refused = dim is not None and cx.device.type != "cpu" and torch.are_deterministic_algorithms_enabled()
    require(not refused, "eager refuses it in deterministic mode")
    floats, skips = x.dtype.is_floating_point, name_of(cx.op) == "nanmedian"
    rows = _rows(cx, x.reshape([x.numel]) if dim is None else x, dim or 0, nan_is_least=not skips)
    require(sizes.known_le(1, rows.length), "rows that may be empty")
    if floats and skips:
        keys, is_number = _sorted(cx, rows), lambda at: (~f.isnan(rows.x.at(at))).to(torch.int64)
        numbers = cx.sum(rows.x.shape, [rows.dim], is_number)

        def middle(at: list[Index]) -> Expr:
            rank = (where(numbers.at(at) > 0, numbers.at(at), rows.length) - 1) >> 1
            return keys.at(rows.along(at, values.as_coordinate(rank, rows.length)))
    else:
        key = _by_rank(cx, rows)

        def middle(at: list[Index]) -> Expr:
            first, chosen = key(at, 0), key(at, (sizes.hint(rows.length) - 1) // 2)
            return where(f.isnan(rows.value(first, at)), first, chosen)

    both = _decoded(cx, rows, cx.compute(rows.shape(1), rows.dtype, middle))
    return both[0] if dim is None else both
