"""Scalar values of the loop IR, and the functions that build them."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import INNER, Index, Indirect, Var, as_index
from compilebackend.passes.ir.interning import Interned
from compilebackend.passes.ir.ops import OPS
from compilebackend.passes.ir.sizes import Poly, Size, known_le

# These exist only in memory: a load widens them to float32 and a store rounds.
NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset((torch.bool, torch.float32, torch.float64, *INTEGERS, *NARROW_FLOATS))


class Fault(enum.IntEnum):
    """Why a `check` can fail. The numbers are bits of a kernel's status."""

    INDEX = 1
    ZERO_DIVISION = 2
    PROBABILITY = 4
    COUNT = 8
    SIZE = 16
    OVERFLOW = 32
    RANGE = 64
    PIVOT = 128

    @property
    def message(self) -> str:
        return {
            Fault.INDEX: "index out of range",
            Fault.ZERO_DIVISION: "ZeroDivisionError",
            Fault.PROBABILITY: "all elements of input and target should be between 0 and 1",
            Fault.COUNT: "a tensor of counts or offsets does not fit the number of elements",
            Fault.SIZE: "expected src to have a size equal to the slice of self",
            Fault.OVERFLOW: "value cannot be converted to the tensor's dtype without overflow",
            Fault.RANGE: "the range of a histogram is not finite",
            Fault.PIVOT: "pivots passed to lu_unpack must be between 1 and LU.size(-2) inclusive",
        }[self]


class Contraction(NamedTuple):
    over: tuple[Var, ...]
    dtype: torch.dtype  # the operands are values of it, though widened; tensor cores multiply them as such


def _binary(op: str, swap: bool = False) -> Callable[[Expr, Any], Expr]:
    return (lambda a, b: apply(op, b, a)) if swap else (lambda a, b: apply(op, a, b))


class Expr(Interned):
    """A value at each point of a loop nest. `op` is a name in `OPS`, or one of these:

    op        args            attr
    const                     the number, as `repr` prints it
    scalar                    Python text that gives a number at run time
    index                     an Index, as an int64
    nonneg                    an Index; true where it is at least 0
    read      [mask]          (buffer, coordinates); the scheduler turns these into loads
    load      [mask]          (buffer, Index); 0 where the mask is false
    where     cond, yes, no
    cast      x               converts as C does; to bool it is `x != 0`
    bitcast   x
    round     x               a narrow float dtype: x rounded to it, as float32
    check     x, ok           a Fault, raised where `ok` is false; the value is x
    reduce    *state          (reducer, which part of its result), over all the nest's inner axes
    dot       a, b            a Contraction: the sum of a * b over axes that it binds itself
    scan      x               "sum", "prod", "max" or "min", inclusive, along the nest's one inner axis;
                              or "sort": the int32 or int64 that comes here when that axis ascends
    """

    __slots__ = ("args", "attr", "children", "depth", "dtype", "free", "has_dot", "indices", "op")

    def _fill(self, op: str, dtype: torch.dtype, args: tuple[Expr, ...], attr: Any) -> None:  # type: ignore[override]
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        self.indices: tuple[Index, ...] = ()
        if op in ("index", "nonneg"):
            self.indices = (attr,)
        elif op in ("read", "load"):
            self.indices = attr[1] if op == "read" else (attr[1],)
        self.children: tuple[Expr, ...] = args
        free, depth, self.has_dot = 0, 0, op == "dot"
        for index in self.indices:
            self.children += index.values
            free |= index.free
        for child in self.children:
            free, depth = free | child.free, max(depth, child.depth)
            self.has_dot |= child.has_dot
        if op == "dot":
            free &= ~sum(var.free for var in attr.over)
        self.free: int = free & ~INNER if op == "reduce" else free | 2 if op == "scan" else free
        self.depth: int = depth + (op == "reduce" or self.sorts)  # passes over the inner axes before it

    @property
    def sorts(self) -> bool:
        return self.op == "scan" and self.attr == "sort"

    @property
    def buffer(self) -> Buffer:
        return self.attr[0]

    @property
    def index(self) -> Index:
        return self.indices[0]

    @property
    def mask(self) -> Expr | None:
        return self.args[0] if self.args else None

    @property
    def number(self) -> Any:
        """The value of a constant, and None for anything else."""
        if self.op != "const":
            return None
        return float(self.attr) if self.dtype.is_floating_point else int(self.attr)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__, __le__, __ge__ = _binary("lt"), _binary("lt", True), _binary("le"), _binary("le", True)
    eq, ne = _binary("eq"), _binary("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __abs__(self) -> Expr:
        if self.dtype.is_floating_point:
            return apply("abs", self)
        return where(self < 0, -self, self) if self.dtype.is_signed else self

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth at compile time; use where()")

    def to(self, dtype: torch.dtype) -> Expr:
        return cast(self, dtype)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.attr if self.attr is not None else ''}>"


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def kind_of(dtype: torch.dtype) -> str:
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i" if dtype.is_signed else "u"


def _to_float32(value: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def const(value: float, dtype: torch.dtype) -> Expr:
    """Integers wrap around, and floats round to the dtype that computes `dtype`."""
    dtype = compute_dtype(dtype)
    if dtype.is_floating_point:
        value = _to_float32(float(value)) if dtype == torch.float32 else float(value)
    elif dtype == torch.bool:
        value = int(bool(value))
    else:
        lowest = torch.iinfo(dtype).min
        value = (int(value) - lowest) % (1 << 8 * dtype.itemsize) + lowest
    return Expr("const", dtype, (), repr(value))


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def as_value(value: Any, dtype: torch.dtype) -> Expr:
    if isinstance(value, (Index, Poly)):
        value = index_value(value)
    return cast(value, dtype) if isinstance(value, Expr) else const(value, dtype)


def scalar(text: str, dtype: torch.dtype) -> Expr:
    return Expr("scalar", dtype, (), text)


def index_value(index: Index | Size) -> Expr:
    index = as_index(index)
    if not index.terms and isinstance(index.offset, int):
        return const(index.offset, torch.int64)
    return Expr("index", torch.int64, (), index)


def nonneg(index: Index) -> Expr:
    if index.nonnegative:
        return TRUE
    return FALSE if index.bounds and known_le(index.bounds[1], -1) else Expr("nonneg", torch.bool, (), index)


def in_range(index: Index, extent: Size) -> Expr:
    return nonneg(index) & nonneg(extent - 1 - index)


def as_coordinate(value: Expr, extent: Size) -> Index:
    """`value` has to lie in `range(extent)`."""
    if value.op in ("const", "index"):
        return as_index(value.number) if value.op == "const" else value.index
    return Index(((Indirect(value, extent), 1),), 0)


def access(op: str, buffer: Buffer, position: Index | tuple[Index, ...], mask: Expr | None = None) -> Expr:
    """A `read` at coordinates, or a `load` at a flat index."""
    if mask is FALSE or 0 in buffer.shape:
        return const(0, buffer.dtype)
    masks = () if mask is None or mask is TRUE else (mask,)
    return Expr(op, compute_dtype(buffer.dtype), masks, (buffer, position))


def _common(values: Sequence[Any]) -> tuple[Expr, ...]:
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), None)
    if dtype is None:
        raise TypeError("at least one operand has to be an IR value, to give the others their dtype")
    return tuple(value if isinstance(value, Expr) else as_value(value, dtype) for value in values)


def where(cond: Expr, yes: Any, no: Any) -> Expr:
    yes, no = _common((yes, no))
    if cond.op == "const" or yes is no:
        return yes if cond is TRUE else no
    return Expr("where", yes.dtype, (cond, yes, no), None)


def _fold(op: str, a: Expr, b: Expr) -> Expr | None:
    """Only identities that hold for NaN, infinity and signed zero too."""
    floats = a.dtype.is_floating_point
    if op in ("and", "or") and a.dtype == torch.bool:
        neutral = TRUE if op == "and" else FALSE
        if a is b or a.op == "const" or b.op == "const":
            return b if a is neutral else a if b is neutral or a.op == "const" else b
    neutral_text = {"mul": "1.0", "div": "1.0", "add": "-0.0", "sub": "0.0"} if floats else _INTEGER_NEUTRAL
    if b.op == "const" and b.attr == neutral_text.get(op):
        return a
    if a.op == "const" and op in ("add", "mul") and a.attr == neutral_text[op]:
        return b
    if a.op == b.op == "const" and op in _FOLDS:
        return const(_FOLDS[op](a.number, b.number), torch.bool if OPS[op].compares else a.dtype)
    if op == "div" and b.op == "const" and math.frexp(b.number)[0] == 0.5 and 2**-100 < b.number < 2**100:
        return a * (1 / b.number)
    return None


_INTEGER_NEUTRAL = {"mul": "1", "add": "0", "sub": "0"}
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "xor": lambda a, b: a ^ b,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
}


def apply(op: str, *operands: Any) -> Expr:
    """An operation of `OPS`. Python numbers take the dtype of the other operands."""
    args = _common(operands)
    if args[0].dtype == torch.bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    if op == "exact" and args[0].op in ("const", "read", "load", "exact"):
        return args[0]
    if len(args) == 2 and (folded := _fold(op, *args)) is not None:
        return folded
    return Expr(op, torch.bool if OPS[op].compares else args[0].dtype, args, None)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    """To the dtype that computes `dtype`, without rounding to a narrow float."""
    dtype = compute_dtype(dtype)
    if value.dtype == dtype:
        return value
    if value.op == "const" and (dtype.is_floating_point or abs(value.number) < 2**31):
        return const(value.number, dtype)
    return value.ne(0) if dtype == torch.bool else Expr("cast", dtype, (value,), None)


def bitcast(value: Expr, dtype: torch.dtype) -> Expr:
    return Expr("bitcast", dtype, (value,), None)


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    """The value as a tensor of `dtype` would hold it."""
    value = cast(value, dtype)
    if dtype not in NARROW_FLOATS or (value.op == "round" and value.attr == dtype):
        return value
    if (value.op == "load" and value.buffer.dtype == dtype) or value.number in (0, 1, -1):
        return value
    return Expr("round", value.dtype, (value,), dtype)


def exact(value: Expr, dtype: torch.dtype) -> Expr:
    """As `rounded`, and with the same bits in every kernel that computes it."""
    if not dtype.is_floating_point or (value.op == "read" and value.buffer.dtype == dtype):
        return value
    return rounded(apply("exact", value.args[0] if value.attr is dtype else value), dtype)


def check(value: Expr, ok: Expr, fault: Fault) -> Expr:
    return value if ok is TRUE else Expr("check", value.dtype, (value, ok), fault)


def reduce(reducer: str, state: Sequence[Expr], which: int = 0) -> Expr:
    return Expr("reduce", state[which].dtype, tuple(state), (reducer, which))


def dot(a: Expr, b: Expr, over: Sequence[Var], dtype: torch.dtype) -> Expr:
    return Expr("dot", a.dtype, (a, b), Contraction(tuple(over), dtype))


def scan(reducer: str, value: Expr) -> Expr:
    return Expr("scan", value.dtype, (value,), reducer)


def postorder(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Every value under `roots` once, each after its children. It does not enter those that are `known`."""
    order: list[Expr] = []
    done: dict[Expr, bool] = {}
    stack = list(roots)[::-1]
    while stack:
        value = stack[-1]
        if value not in done:
            done[value] = False
            for child in value.children[::-1]:
                if child not in done and child not in known:
                    stack.append(child)
        else:
            stack.pop()
            if not done[value]:
                done[value] = True
                order.append(value)
    return order


def cost(values: Iterable[Expr]) -> int:
    """Rough instructions to compute each of `values` from its children."""
    return sum(OPS[value.op].cost if value.op in OPS else int(value.op != "const") for value in values)
