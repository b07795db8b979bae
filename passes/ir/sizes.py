"""Sizes: plain ints when static, and polynomials over symbols when not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Union


class Symbol(NamedTuple):
    """An integer known only at run time. `text` is the Python expression that the program evaluates."""

    text: str
    hint: int  # a typical value, for heuristics only
    lower: int = 0  # a proven bound; negative when the sign is unknown


Monomial = tuple[Symbol, ...]


class Poly:
    """A sum of products of symbols. Arithmetic gives an int whenever the symbols cancel."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        return _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        return _collect((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the symbolic size {self} is not known")

    def __reduce__(self) -> tuple[type, tuple]:
        return Poly, (self.terms,)

    def __repr__(self) -> str:
        return render(self)


Size = Union[int, Poly]  # noqa: UP007  evaluated at run time, and used in string annotations


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Poly) else (((), size),) if size else ()


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in parts:
        total[monomial] = total.get(monomial, 0) + factor
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Poly(kept) if any(monomial for monomial, _ in kept) else sum(factor for _, factor in kept)


def symbol(text: str, hint: int, lower: int = 0) -> Poly:
    return Poly((((Symbol(text, hint, lower),), 1),))


def symbols(size: Size) -> list[Symbol]:
    return [s for monomial, _ in size.terms for s in monomial] if isinstance(size, Poly) else []


def render(size: Size, names: dict[Symbol, str] | None = None) -> str:
    """An expression in Python syntax that needs no further brackets."""
    if isinstance(size, int):
        return str(size)
    products = [
        [
            *([str(factor)] if factor != 1 or not monomial else []),
            *(names[s] if names else s.text for s in monomial),
        ]
        for monomial, factor in size.terms
    ]
    text = " + ".join("*".join(factors) for factors in products)
    return text if len(products) == len(products[0]) == 1 else f"({text})"


def hint(size: Size) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(s.hint for s in monomial) for monomial, factor in size.terms)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def known_nonnegative(size: Size) -> bool:
    """With each symbol written as its lower bound plus a count, no factor may be negative."""
    if isinstance(size, int):
        return size >= 0
    if any(s.lower < 0 for s in symbols(size)):
        return False
    if all(factor > 0 for _, factor in size.terms):
        return True
    shifted: Size = 0
    for monomial, factor in size.terms:
        shifted = shifted + factor * product(Poly((((s,), 1),)) + s.lower for s in monomial)
    return all(factor > 0 for _, factor in terms(shifted))


def known_le(a: Size, b: Size) -> bool:
    return known_nonnegative(b - a)


def exact_div(a: Size, b: Size) -> Size | None:
    """`a / b` if that is a polynomial, else None."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and not a % b else None
    if b == 0:
        return None
    degree = lambda term: (len(term[0]), term[0])
    (lead, lead_factor), quotient = max(terms(b), key=degree), _collect(())
    while a != 0:
        monomial, factor = max(terms(a), key=degree)
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        part = _collect(
            [(tuple(sorted((Counter(monomial) - Counter(lead)).elements())), factor // lead_factor)]
        )
        quotient, a = quotient + part, a - part * b
    return quotient


def floor_div(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := exact_div(a, b)) is not None:
        return exact
    lower = 0 if known_nonnegative(a) and known_nonnegative(b) else -1
    divisor = render(b) if known_le(1, b) else f"({render(b)} or 1)"
    return symbol(f"({render(a)} // {divisor})", hint(a) // (hint(b) or 1), lower)


def remainder(a: Size, b: Size) -> Size:
    """For a `b` that is not negative. The program computes it, so no kernel meets a huge `a`."""
    if isinstance(a, int) and isinstance(b, int):
        return a % (b or 1)
    return symbol(f"({render(a)} % ({render(b)} or 1))", hint(a) % (hint(b) or 1))


def ceil_div(a: Size, b: Size) -> Size:
    exact = exact_div(a, b)
    return floor_div(a + b - 1, b) if exact is None else exact


def minimum(a: Size, b: Size) -> Size:
    if known_le(a, b) or known_le(b, a):
        return a if known_le(a, b) else b
    lower = 0 if known_nonnegative(a) and known_nonnegative(b) else -1
    return symbol(f"min({render(a)}, {render(b)})", min(hint(a), hint(b)), lower)


def maximum(a: Size, b: Size) -> Size:
    if known_le(a, b) or known_le(b, a):
        return b if known_le(a, b) else a
    lower = max((n for n in (0, 1) if known_le(n, a) or known_le(n, b)), default=-1)
    return symbol(f"max({render(a)}, {render(b)})", max(hint(a), hint(b)), lower)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps. `order` lists the dimensions from the slowest to the fastest."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] if shape[dim] != 0 else 1)
    return tuple(strides)


def stride_order(strides: Sequence[Size]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -abs(hint(strides[dim])))


def is_dense(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    return same_strides(shape, strides, dense_strides(shape, stride_order(strides)))


def same_strides(shape: Sequence[Size], a: Sequence[Size], b: Sequence[Size]) -> bool:
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b))


def may_overlap(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether two indices may reach one element, as after `expand` or `unfold`. False is a proof."""
    reach: Size = 0
    for dim in reversed(stride_order(strides)):
        if shape[dim] != 1 and not known_le(reach + 1, strides[dim]):
            return 0 not in shape
        reach = reach + (shape[dim] - 1) * strides[dim]
    return False
