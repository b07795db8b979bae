"""Index algebra: linear forms over loop variables, floor divisions, remainders and computed values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Union

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.interning import Interned
from compilebackend.passes.ir.sizes import Poly, Size, exact_div, known_le, known_nonnegative

# Sets of variables are bit masks: even bits are outer variables and odd bits are inner ones.
INNER = int("10" * 128, 2)
FIRST_BOUND_SLOT = 100
Bounds = tuple[Size, Size] | None  # both ends included

_serial = itertools.count()


class Var(Interned):
    """A loop variable that runs over `range(extent)`."""

    __slots__ = ("bounds", "extent", "free", "inner", "key", "slot", "values")

    def _fill(self, slot: int, extent: Size, inner: bool) -> None:  # type: ignore[override]
        self.slot, self.extent, self.inner = slot, extent, inner
        self.free: int = 1 << (2 * slot + inner)
        self.bounds: Bounds = (0, extent - 1)
        self.key: tuple = (0, inner, slot)
        self.values: tuple = ()

    @property
    def index(self) -> Index:
        return ZERO if self.extent == 1 else Index(((self, 1),), 0)

    def __repr__(self) -> str:
        if self.slot >= FIRST_BOUND_SLOT:
            return f"k{self.slot - FIRST_BOUND_SLOT}"
        return f"{'r' if self.inner else 'i'}{self.slot}"


class Div(Interned):
    """`of // by`, rounded down as in Python. `by` is positive."""

    __slots__ = ("bounds", "by", "free", "key", "of", "values")

    def _fill(self, of: Index, by: Size) -> None:  # type: ignore[override]
        self.of, self.by, self.free, self.values = of, by, of.free, of.values
        self.key: tuple = (1, repr(of), repr(by))
        self.bounds: Bounds = None
        if of.bounds:
            low, high = of.bounds
            if isinstance(low, int) and isinstance(high, int) and isinstance(by, int):
                self.bounds = (low // by, high // by)
            elif known_nonnegative(low):
                count = exact_div(high + 1, by)
                self.bounds = (0, high if count is None else count - 1)

    def __repr__(self) -> str:
        return f"(({self.of}) // {self.by})"


class Mod(Interned):
    """`of % by`, never negative. `by` is positive."""

    __slots__ = ("bounds", "by", "free", "key", "of", "values")

    def _fill(self, of: Index, by: Size) -> None:  # type: ignore[override]
        self.of, self.by, self.free, self.values = of, by, of.free, of.values
        self.key: tuple = (2, repr(of), repr(by))
        self.bounds: Bounds = (0, by - 1)

    def __repr__(self) -> str:
        return f"(({self.of}) % {self.by})"


class Indirect(Interned):
    """An int64 value of the IR, used as an index. Its maker guarantees `range(extent)`."""

    __slots__ = ("bounds", "extent", "free", "key", "value", "values")

    def _fill(self, value: Any, extent: Size) -> None:  # type: ignore[override]
        self.value, self.extent = value, extent
        self.free: int = value.free
        self.values: tuple = (value,)
        self.key: tuple = (3, next(_serial))
        self.bounds: Bounds = (0, extent - 1)

    def __repr__(self) -> str:
        return f"value{self.key[1]}"


Atom = Union[Var, Div, Mod, Indirect]  # noqa: UP007


class Index(Interned):
    """`offset + sum(factor * atom)`. Build one with arithmetic on `Var.index`."""

    __slots__ = ("bounds", "free", "offset", "terms", "values")

    def _fill(self, terms: tuple[tuple[Atom, Size], ...], offset: Size) -> None:  # type: ignore[override]
        self.terms, self.offset = terms, offset
        self.free: int = 0
        self.values: tuple = ()  # the IR values inside it
        low, high, bounded = offset, offset, True
        for atom, factor in terms:
            self.free |= atom.free
            self.values += atom.values
            if atom.bounds and known_nonnegative(factor):
                low, high = low + factor * atom.bounds[0], high + factor * atom.bounds[1]
            elif atom.bounds and known_nonnegative(-factor):
                low, high = low + factor * atom.bounds[1], high + factor * atom.bounds[0]
            else:
                bounded = False
        self.bounds: Bounds = (low, high) if bounded else None

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        return linear((*self.terms, *other.terms), self.offset + other.offset)

    def __mul__(self, factor: Size) -> Index:
        if factor == 0:
            return ZERO
        return Index(tuple((atom, own * factor) for atom, own in self.terms), self.offset * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __rsub__(self, other: Size) -> Index:
        return self * -1 + other

    def __floordiv__(self, by: Size) -> Index:
        return _divide(self, by)[0]

    def __mod__(self, by: Size) -> Index:
        return _divide(self, by)[1]

    def factor(self, var: Var) -> Size:
        return next((factor for atom, factor in self.terms if atom is var), 0)

    def stride(self, var: Var) -> Size | None:
        """How much the index grows with each step of `var`; None if that is not constant."""
        if any(atom.free & var.free for atom, _ in self.terms if atom is not var):
            return None
        return self.factor(var)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    @property
    def nonnegative(self) -> bool:
        return self.bounds is not None and known_nonnegative(self.bounds[0])

    def within(self, extent: Size) -> bool:
        return self.bounds is not None and self.nonnegative and known_le(self.bounds[1], extent - 1)

    def forms(self) -> Iterator[Index]:
        """Itself and the linear forms nested in it."""
        yield self
        for atom, _ in self.terms:
            if isinstance(atom, (Div, Mod)):
                yield from atom.of.forms()

    def sizes(self) -> Iterator[Size]:
        for form in self.forms():
            yield form.offset
            for atom, factor in form.terms:
                yield factor
                if isinstance(atom, (Div, Mod)):
                    yield atom.by

    def replace(self, leaf: Callable[[Var | Indirect], Index]) -> Index:
        parts: list[tuple[Index, Size]] = []
        for atom, factor in self.terms:
            if isinstance(atom, (Div, Mod)):
                parts.append((_divide(atom.of.replace(leaf), atom.by)[isinstance(atom, Mod)], factor))
            else:
                parts.append((leaf(atom), factor))
        return weighted_sum(parts, self.offset)

    def render(self, atom: Callable[[Atom], str] = repr, size: Callable[[Size], str] = repr) -> str:
        parts = [atom(a) if factor == 1 else f"{size(factor)}*{atom(a)}" for a, factor in self.terms]
        return " + ".join(parts if parts and self.offset == 0 else [*parts, size(self.offset)])

    def __repr__(self) -> str:
        return self.render()


ZERO = Index((), 0)


def as_index(value: Index | Size) -> Index:
    return value if isinstance(value, Index) else Index((), value)


def linear(terms: Iterable[tuple[Atom, Size]], offset: Size = 0) -> Index:
    total: dict[Atom, Size] = {}
    for atom, factor in terms:
        total[atom] = total[atom] + factor if atom in total else factor
    kept = [term for term in total.items() if term[1] != 0]
    kept.sort(key=lambda term: term[0].key)
    return Index(tuple(kept), offset)


def weighted_sum(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
    terms: list[tuple[Atom, Size]] = []
    for index, weight in parts:
        terms += [(atom, factor * weight) for atom, factor in index.terms]
        offset = offset + index.offset * weight
    return linear(terms, offset)


def axes(shape: Sequence[Size], inner: bool = False) -> tuple[Var, ...]:
    return tuple(Var(slot, extent, inner) for slot, extent in enumerate(shape))


def bound_axes(shape: Sequence[Size]) -> tuple[Var, ...]:
    """Variables for a value to bind, which no loop of a stage or a nest can clash with."""
    return tuple(Var(FIRST_BOUND_SLOT + at, extent, False) for at, extent in enumerate(shape))


def _separate(index: Index, by: Size) -> tuple[Index, Index]:
    """`index = by * multiple + rest`, with as many terms as possible in `multiple`."""
    quotients = [(atom, factor, exact_div(factor, by)) for atom, factor in index.terms]
    if isinstance(index.offset, int) and isinstance(by, int):
        whole: Size = index.offset // by
    else:
        exact = exact_div(index.offset, by)
        whole = 0 if exact is None else exact
    multiple = Index(tuple((atom, q) for atom, _, q in quotients if q is not None), whole)
    rest = Index(tuple((atom, f) for atom, f, q in quotients if q is None), index.offset - whole * by)
    return multiple, rest


def _divide(index: Index, by: Size) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    if by in (0, 1):  # nothing is indexed in a dimension of size 0
        return index, ZERO
    if index.within(by):
        return ZERO, index
    multiple, rest = _separate(index, by)
    if rest.within(by):
        return multiple, rest
    # (g*a + b) // (g*n) = a // n and (g*a + b) % (g*n) = g*(a % n) + b, where 0 <= b < g.
    for _, factor in rest.terms:
        unit = math.gcd(factor, by) if isinstance(factor, int) and isinstance(by, int) else factor
        if unit != 1 and known_nonnegative(unit) and (count := exact_div(by, unit)) is not None:
            coarse, fine = _separate(rest, unit)
            if fine.within(unit):
                quotient, remainder = _divide(coarse, count)
                return multiple + quotient, remainder * unit + fine
    quotient, remainder = Index(((Div(rest, by), 1),), 0), Index(((Mod(rest, by), 1),), 0)
    if len(rest.terms) == 1 and rest.terms[0][1] == 1 and rest.offset == 0:
        atom = rest.terms[0][0]
        if isinstance(atom, Div):  # (x // a) // b = x // (a*b)
            quotient = atom.of // (atom.by * by)
        elif isinstance(atom, Mod) and (count := exact_div(atom.by, by)) is not None:
            quotient, remainder = atom.of // by % count, atom.of % by
    return multiple + quotient, remainder


def _divisions(index: Index) -> int:
    return sum(1 for _ in index.forms())


def recombine(index: Index) -> Index:
    """Applies `x % n = x - n * (x // n)` wherever that leaves fewer divisions."""
    for atom, factor in index.terms:
        if isinstance(atom, Mod):
            parts = [(index, 1), (Index(((atom, 1),), 0), -factor), (atom.of, factor)]
            simpler = weighted_sum([*parts, (atom.of // atom.by, -factor * atom.by)])
            if _divisions(simpler) < _divisions(index):
                return recombine(simpler)
    return index


def flatten(coords: Sequence[Index], strides: Sequence[Size]) -> Index:
    return recombine(weighted_sum(zip(coords, strides)))


def unflatten(index: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The row-major coordinates of a position that is known to lie within `shape`."""
    coords = []
    for extent in reversed(shape[1:]):
        index, coord = _divide(index, extent)
        coords.append(coord)
    return (index, *reversed(coords)) if shape else ()


def symbols_in(index: Index) -> list[sizes.Symbol]:
    return [s for size in index.sizes() if isinstance(size, Poly) for s in sizes.symbols(size)]
