"""Proves that the columns which a mask hides add nothing to a chain's results, so that they can be skipped.

Eager's 0 times NaN is NaN, so that holds only for ordinary numbers. The proof is by intervals, and it names
the buffers whose elements it took to be below `LIMIT`. The program checks those each time it runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Stage
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.products.chains import Axis, Chain, Link

LIMIT = 1e8
NEGLIGIBLE = -2 * LIMIT  # a score below this, beside a peak within the limit, has a weight of exactly 0
_OVERFLOW = 3.5e38  # float32's
_HUGE = 2.0**40  # stands for a symbolic size


class Range(NamedTuple):
    low: float
    high: float
    trusts: frozenset[Buffer] = frozenset()

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def is_just(self, number: float) -> bool:
        return self.low == self.high == number


class Hidden(NamedTuple):
    visible: Expr  # in terms of `variables(chain)`
    trusts: frozenset[Buffer]


def variables(chain: Chain) -> dict[Axis, Var]:
    along = next(link.along for link in chain.links if link.stage.buffer in chain.wide)
    return {
        axis: Var(slot, along[axis].extent if axis in along else 1, False) for slot, axis in enumerate(Axis)
    }


def _hull(numbers: list[float]) -> tuple[float, float] | None:
    if any(map(math.isnan, numbers)):
        return None
    return tuple(
        math.copysign(math.inf, n) if abs(n) > _OVERFLOW else n for n in (min(numbers), max(numbers))
    )  # type: ignore[return-value]


def _corners(function: Callable[[float, float], float]) -> Callable[[Range, Range], list[float]]:
    return lambda a, b: [function(x, y) for x in a[:2] for y in b[:2]]


def _times(a: Range, b: Range) -> list[float]:
    undefined = any(not x.is_finite and y.low <= 0 <= y.high for x, y in ((a, b), (b, a)))
    return [math.nan] if undefined else _corners(lambda x, y: x * y)(a, b)


_RULES: dict[str, Callable[..., list[float]]] = {
    "add": _corners(lambda x, y: x + y),
    "sub": _corners(lambda x, y: x - y),
    "mul": _times,
    "div": lambda a, b: [math.nan] if b.low <= 0 <= b.high else _corners(lambda x, y: x / y)(a, b),
    "max": _corners(max),
    "min": _corners(min),
    "neg": lambda a: [-a.low, -a.high],
    "abs": lambda a: [abs(a.low), abs(a.high), max(a.low, min(a.high, 0))],
    "exp": lambda a: [math.exp(min(n, 100)) for n in a[:2]],
    "tanh": lambda a: [math.tanh(n) for n in a[:2]],
    "lt": _corners(lambda x, y: x < y),
    "le": _corners(lambda x, y: x <= y),
    "eq": lambda a, b: [0, a.low <= b.high and b.low <= a.high],
    **dict.fromkeys(("exact", "round", "cast", "check"), lambda a, *_: list(a[:2])),
}
_LOGIC = {"and": _corners(min), "or": _corners(max)}


class _Proof:
    """The range of each value where `mask` is `state`. None stands for anything, NaN included."""

    def __init__(self, chain: Chain, mask: Expr, state: bool) -> None:
        self.known: dict[Expr, Range | None] = {mask: Range(state, state)}
        self.wide: dict[Buffer, Range | None] = {}
        self.links = {link.stage.buffer: link for link in chain.links}
        self.column = variables(chain)[Axis.COLUMN]

    def of(self, root: Expr) -> Range | None:
        for value in postorder([root], self.known):
            if value not in self.known:
                found = self._range(value, [self.known[arg] for arg in value.args])
                self.known[value] = found or (Range(0, 1) if value.dtype == torch.bool else None)
        return self.known[root]

    def _range(self, value: Expr, args: list[Range | None]) -> Range | None:
        op = value.op
        if op == "const":
            return None if math.isnan(value.number) else Range(value.number, value.number)
        if op == "index":
            low, high = value.index.bounds or (None, None)
            return Range(low if type(low) is int else -_HUGE, high if type(high) is int else _HUGE)
        if op == "read":
            found = self._read(value.buffer)
            return found and (
                found._replace(low=min(found.low, 0), high=max(found.high, 0)) if args else found
            )
        if op == "where" and args[0] and args[0].low == args[0].high:
            args = [args[0], *[args[1 if args[0].low else 2]] * 2]
        elif op == "where":
            condition, yes, no = value.args
            args = [args[0], self._chosen(condition, yes, True), self._chosen(condition, no, False)]
        rule: Any = (_LOGIC if value.dtype == torch.bool else {}).get(op) or _RULES.get(op)
        if op in ("where", "dot"):
            rule = (lambda _, a, b: [*a[:2], *b[:2]]) if op == "where" else _sum_of_products
        if rule is None or None in args or not (bounds := _hull(rule(*args))):
            return None
        limits = torch.iinfo(value.dtype) if value.dtype in values.INTEGERS else None
        if limits and not limits.min <= bounds[0] <= bounds[1] <= limits.max:
            return None
        if op == "cast" and not value.dtype.is_floating_point and value.args[0].dtype.is_floating_point:
            return None
        return Range(*bounds, frozenset().union(*(arg.trusts for arg in args if arg)))

    def _chosen(self, condition: Expr, value: Expr, holds: bool) -> Range | None:
        """Of `value` where the condition is `holds`, which bounds it if that compares it, as a clamp does."""
        if condition.op not in ("lt", "le") or value not in condition.args:
            return self.known[value]
        lesser, greater = condition.args if holds else condition.args[::-1]
        if not ((a := self.of(lesser)) and (b := self.of(greater))):
            return self.known[value]
        bounds = (a.low, min(a.high, b.high)) if value is lesser else (max(a.low, b.low), b.high)
        return Range(*bounds, a.trusts | b.trusts)

    def _read(self, buffer: Buffer) -> Range | None:
        if buffer in self.wide:
            return self.wide[buffer]
        if not buffer.dtype.is_floating_point:
            return None if buffer.dtype == torch.bool else Range(-(2.0**63), 2.0**63)
        is_total = buffer in self.links and self.links[buffer].stage.value.attr == ("softmax", 1)
        return Range(1 if is_total else -LIMIT, LIMIT, frozenset([buffer]))

    def adds_nothing(self, link: Link, value: Expr) -> frozenset[Buffer] | None:
        """What that relies on, or None if the link's hidden part may matter."""
        # Each row keeps some column, where a check that is the same for all columns still runs.
        checks = [each.args[1] for each in postorder([value]) if each.op == "check"]
        if not all(
            (found := self.of(ok)) and found.is_just(1) for ok in checks if ok.free & self.column.free
        ):
            return None
        stage = link.stage
        if all(link.dim(axis) is not None for axis in link.along):
            self.wide[stage.buffer] = self.of(value)
            return frozenset()
        term = next((each for each in postorder([value]) if each.op == "dot"), value)
        if term.op == "reduce" and term.attr[0] in ("max", "softmax"):
            # Only a row's own peak shows, in its block, whether the hidden scores were below it.
            by_row = all((link.dim(axis) is None) == (axis is Axis.COLUMN) for axis in link.along)
            found = self.of(term.args[0]) if by_row else None
            return found.trusts | {stage.buffer} if found and found.high < NEGLIGIBLE else None
        if term.op == "reduce" and term.attr[0] == "sum":
            term = term.args[0]
        elif term.op != "dot" and stage.mode != "add":
            return None
        return found.trusts if (found := self.of(term)) and found.is_just(0) else None


def _sum_of_products(a: Range, b: Range) -> list[float]:
    return [n * sign * _HUGE for n in _times(a, b) for sign in (-1, 1)]


def _masks(roots: list[Expr], own: set[Buffer], column: Var) -> Iterator[Expr]:
    """The conditions that vary with the column, and depend on nothing that the chain computes."""
    tainted: set[Expr] = set()
    for value in postorder(roots):
        if (value.op == "read" and value.buffer in own) or not tainted.isdisjoint(value.children):
            tainted.add(value)
        condition = value.args[0] if value.op in ("where", "cast") else values.TRUE
        if condition.dtype == torch.bool and condition.free & column.free and condition not in tainted:
            yield condition


def hidden_columns(chain: Chain, recipes: Mapping[Buffer, Stage]) -> Hidden | None:
    """For a chain that is blocked by rows. `recipes` has the elementwise stages that masks may come from."""
    common, own = variables(chain), {link.stage.buffer for link in chain.links}
    links = [link for link in chain.links if Axis.COLUMN in link.along]
    sides = [(axis, var) for link in links for axis, var in link.along.items() if axis is not Axis.BATCH]
    if not links or any(var.extent != chain.extents[axis] for axis, var in sides):
        return None

    def expanded(read: Expr) -> Expr:
        recipe = recipes.get(read.buffer) if read.op == "read" and read.mask is None else None
        if recipe is None or not (read.free & common[Axis.ROW].free and read.free & common[Axis.COLUMN].free):
            return read
        return Rewriter(dict(zip(recipe.outer, read.indices)), visit=expanded)(recipe.value)

    def in_common_terms(link: Link) -> Expr:
        mapping = {var: Var(len(common) + var.slot, var.extent, False).index for var in link.stage.outer}
        mapping |= {
            var: common[axis].index for axis, var in link.along.items() if var.extent == common[axis].extent
        }
        return Rewriter(mapping, visit=expanded)(link.stage.value)

    roots = list(map(in_common_terms, links))
    visible, trusts = values.TRUE, frozenset[Buffer]()
    for mask in dict.fromkeys(_masks(roots, own, common[Axis.COLUMN])):
        for state in () if mask.free & ~sum(var.free for var in common.values()) else (False, True):
            proof = _Proof(chain, mask, state)
            needs = [proof.adds_nothing(link, root) for link, root in zip(links, roots)]
            if None not in needs:
                visible, trusts = visible & (~mask if state else mask), trusts.union(*needs)  # type: ignore[arg-type]
    return Hidden(visible, trusts) if visible.free & common[Axis.ROW].free else None
