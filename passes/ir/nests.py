"""Loop nests: the unit of fusion, and what the emitters print."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var
from compilebackend.passes.ir.reducers import PRIMITIVES, REDUCERS
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size, product
from compilebackend.passes.ir.values import Expr, postorder


class Origin(NamedTuple):
    """An operator, and the user's line that it came from."""

    operator: str
    line: str


@dataclasses.dataclass(frozen=True)
class Store:
    """Writes `value` at each outer point or, if `inner` is set, at each outer and inner point.

    `mode` is "set", or an operation that combines with what is there: "add", "mul", "max" or "min".
    The mode
    "partial" is a sum over the *outer* axes: see `Nest.parts`.
    """

    buffer: Buffer
    index: Index
    value: Expr
    inner: bool = False
    mask: Expr | None = None
    mode: str = "set"
    scatters: bool = False  # several points may write one element, and some elements may be left alone

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, *self.index.values, *(() if self.mask is None else (self.mask,)))

    def rewritten(self, rewriter: Rewriter) -> Store:
        mask = None if self.mask is None else rewriter(self.mask)
        index, value = rewriter.index(self.index), rewriter(self.value)
        mask = None if mask is values.TRUE else mask
        return Store(self.buffer, index, value, self.inner, mask, self.mode, self.scatters)


@dataclasses.dataclass(frozen=True, eq=False)
class Nest:
    """Loops over `outer`, whose points are independent, and within each over `inner`, once per pass.

    A nest never loads what it stores, except for the old value at the index that it overwrites: loads see
    memory as it was before the nest. Two pointers may turn out equal at run time (see `Buffer.donor`), if one
    is only loaded at the very index at which the last pass stores to the other.

    Axes run from the slowest in memory to the fastest. A store whose index
    lacks an axis has the same value all along it, unless it scatters.

    With "partial" stores, the outer points are shared out in any way among exactly `parts` groups. Group `p`
    writes its sum, which is 0 if it has no points, at `index + p * buffer.strides[0]`.
    """

    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...] = ()
    parts: int = 0

    @functools.cached_property
    def values(self) -> list[Expr]:
        return postorder(root for store in self.stores for root in store.roots)

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return [value for value in self.values if value.op == "load"]

    @functools.cached_property
    def indices(self) -> list[Index]:
        found = [store.index for store in self.stores]
        return list(dict.fromkeys(found + [index for value in self.values for index in value.indices]))

    @functools.cached_property
    def outer_size(self) -> Size:
        return product(var.extent for var in self.outer)

    @functools.cached_property
    def inner_size(self) -> Size:
        return product(var.extent for var in self.inner)

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def variables(self) -> list[str]:
        return [value.attr for value in self.values if value.op == "scalar"]

    @property
    def device(self) -> torch.device:
        return self.stores[0].buffer.device

    @functools.cached_property
    def _ops(self) -> set[str]:
        return {value.op for value in self.values}

    def has(self, op: str) -> bool:
        return op in self._ops

    def writes_once(self, store: Store) -> bool:
        """Whether no two points write the same element."""
        loops = self.outer + self.inner if store.inner else self.outer
        return store.mode == "set" and not store.scatters and all(v.free & store.index.free for v in loops)

    def overwritten(self, store: Store) -> list[Expr]:
        """The loads from memory that the store writes, or may turn out to."""
        return [
            load for load in self.loads if load.buffer.storage in (store.buffer.storage, store.buffer.donor)
        ]

    def overwrites(self, store: Store) -> bool:
        return bool(self.overwritten(store))

    def rewritten(self, rewriter: Rewriter) -> Nest:
        rewriter.extend(self.values)
        return dataclasses.replace(self, stores=tuple(store.rewritten(rewriter) for store in self.stores))

    def visited(self, visit: Callable[[Expr], Expr]) -> Nest:
        return self.rewritten(Rewriter(visit=visit))

    def over(self, outer: Iterable[Var], inner: Iterable[Var], mapping: Mapping[Var, Index]) -> Nest:
        """The same work on other axes. `mapping` gives the old variables in terms of the new."""
        same = all(var.index is index for var, index in mapping.items())
        moved = self if same else self.rewritten(Rewriter(mapping))
        outer, inner = tuple(outer), tuple(inner)
        if same and (outer, inner) == (self.outer, self.inner):
            return self
        return dataclasses.replace(moved, outer=outer, inner=inner)


class Pass(NamedTuple):
    """One loop over the inner axes."""

    reductions: tuple[Expr, ...]
    stores: tuple[Store, ...]


def passes(nest: Nest) -> list[Pass]:
    """The inner loops in order. Outer stores follow the last. A store that overwrites waits for the last."""
    reductions = [value for value in nest.values if value.op == "reduce"]
    stores = [(store, max(root.depth for root in store.roots)) for store in nest.stores if store.inner]
    count = max([value.depth for value in reductions] + [depth + 1 for _, depth in stores], default=0)
    stores = [(store, count - 1 if nest.overwrites(store) else depth) for store, depth in stores]
    return [
        Pass(
            tuple(value for value in reductions if value.depth == number + 1),
            tuple(store for store, depth in stores if depth == number),
        )
        for number in range(count)
    ]


def with_primitive_reductions(nest: Nest) -> Nest:
    """Trades tuple state for further passes, which is faster where the data stays close."""

    def over(reducer: str, value: Expr) -> Expr:
        if reducer == "sum" and value.number == 1:
            return values.as_value(nest.inner_size, value.dtype)
        return values.reduce(reducer, [value])

    def visit(value: Expr) -> Expr:
        if value.op != "reduce" or value.attr[0] in PRIMITIVES:
            return value
        return REDUCERS[value.attr[0]].merge(value.args, over)[value.attr[1]]

    return nest.visited(visit)
