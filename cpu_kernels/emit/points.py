"""Evaluates the IR's values and indices at one point of a nest, or at a vector of neighbouring points."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from compilebackend.cpu_kernels.emit import divisions, maths
from compilebackend.cpu_kernels.llvm import arithmetic, memory
from compilebackend.cpu_kernels.llvm.arithmetic import element_of, stored_as
from compilebackend.cpu_kernels.llvm.code import Code, Int, Value, constant, depth_of, i64, mangled, vector
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.cpu_kernels.plan.positions import INT32_MAX, int32_bounds
from compilebackend.passes.ir import narrow, sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Atom, Div, Index, Indirect, Mod, Var
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import NARROW_FLOATS, Expr

MIN_WRAPPED = 32  # elements: with a shorter period, too many vectors straddle its end
_FOLDING = {"index", "nonneg", "cast", "add", "sub", "min", "max", "lt", "le", "where"}


class Frame:
    """A function's view of the kernel's arguments, which arrive as an array of 8-byte slots."""

    def __init__(self, code: Code, kernel: Kernel) -> None:
        self.code, self.kernel = code, kernel
        names = [*kernel.symbols, *kernel.scalars]
        self._slots = {name: slot for slot, name in enumerate(names, len(kernel.pointers))}
        self.reserved: dict[Expr, Size] = {}  # bytes of scratch memory
        self.undecoded: dict[tuple[Value, torch.dtype], Value] = {}  # so that a copy keeps every bit

    def scratch(self, value: Expr, count: Size) -> Value:
        """The thread's own room for `count` of its elements."""
        self.reserved[value] = count * value.dtype.itemsize
        start = self.scratch_bytes([*self.reserved].index(value))
        return self.code.offset(Value("%scratch", "ptr"), "i8", start)

    def scratch_bytes(self, reservations: int | None = None) -> Int:
        total: Int = 0
        for size in [*self.reserved.values()][:reservations]:
            end = self.code.integer("add", total, self.size(size + memory.LINE_BYTES - 1))
            total = self.code.integer("and", end, -memory.LINE_BYTES)
        return total

    def _argument(self, slot: int, element: str) -> Value:
        pointer = self.code.offset(Value("%arguments", "ptr"), "i64", slot)
        return self.code.pure(element, 1, f"load {element}, {pointer}", pointer)

    def pointer(self, buffer: Buffer) -> Value:
        return self._argument(self.kernel.pointer(buffer), "ptr")

    def scalar(self, value: Expr) -> Value:
        return self._argument(self._slots[value], element_of(value.dtype))

    def size(self, size: Size) -> Int:
        if isinstance(size, int):
            return size
        total: Int = 0
        for monomial, factor in sizes.terms(size):
            term: Int = factor
            for symbol in monomial:
                term = self.code.integer("mul", term, self._argument(self._slots[symbol], "i64"))
            total = self.code.integer("add", total, term)
        return total


@dataclasses.dataclass
class Point:
    """Where the loops stand. Along `axis`, if any, it covers `lanes` points from its coordinate on."""

    frame: Frame
    coords: dict[Var, Int] = dataclasses.field(default_factory=dict)
    known: dict[Expr, Value] = dataclasses.field(default_factory=dict)
    axis: Var | None = None
    lanes: int = 1
    active: Value | None = None  # the lanes that lie within the axis, unless all do
    # Values that come from elsewhere than their operands: scratch memory, or a simpler formula.
    sources: dict[Expr, Callable[[Point], Value]] = dataclasses.field(default_factory=dict)

    @property
    def code(self) -> Code:
        return self.frame.code

    def at(self, var: Var, coord: Int, lanes: int = 1, active: Value | None = None) -> Point:
        along = (var, lanes, active) if lanes > 1 else (self.axis, self.lanes, self.active)
        return Point(self.frame, {**self.coords, var: coord}, dict(self.known), *along, self.sources)

    def value(self, root: Expr) -> Value:
        known, stack = self.known, [root]
        while stack:
            value = stack[-1]
            if value in known:
                stack.pop()
            elif value in self.sources:
                known[value] = self.sources[value](self)
            elif missing := [child for child in value.children if child not in known]:
                stack.extend(reversed(missing))
            else:
                known[value] = self._compute(value, *[known[arg] for arg in value.args])
        return known[root]

    def _compute(self, value: Expr, *args: Value) -> Value:
        code, op = self.code, value.op
        if op == "const":
            return arithmetic.literal(value)
        if op == "scalar":
            return self.frame.scalar(value)
        if op == "index":
            return self.index(value.index)
        if op == "nonneg":
            return self._nonnegative(value.index)
        if op == "load":
            mask = args[0] if args else None
            return self.load(self.place(value.buffer, value.index), value.buffer.dtype, mask)
        if op == "where":
            return code.select(*args)
        if op == "cast" and value.dtype == torch.int32 and value.args[0].op == "index":
            return self._index32(value.args[0].index)
        if op == "cast":
            return arithmetic.cast(code, args[0], value.args[0].dtype, value.dtype)
        if op == "bitcast":
            return code.convert("bitcast", args[0], element_of(value.dtype))
        if op == "round":
            return self.decoded(self.encoded(args[0], value.attr), value.attr)
        if op == "check":
            failed = code.op("xor", args[1], constant(1, "i1"))
            if failed.lanes > 1 and self.active is not None:
                failed = code.op("and", failed, self.active)
            code.leave_if(code.across("or", failed), i64(int(value.attr)))
            return args[0]
        dtype = value.args[0].dtype
        divides = (
            op in ("idiv", "irem") and not args[1].is_constant
        )  # LLVM multiplies by a constant's inverse
        if divides and self.active is not None and args[1].lanes > 1:
            args = (args[0], code.select(self.active, args[1], constant(1, args[1].element)))
        if op == "fmod" or (divides and max(arg.lanes for arg in args) > 1):
            return self._by_formula(value, divisions.expand(op, *value.args), args)
        if not arithmetic.is_spelled(op, dtype) and (formula := maths.expand(op, value.args)) is not None:
            return self._by_formula(value, formula, args)
        return arithmetic.operate(code, op, dtype, *args)

    def _by_formula(self, value: Expr, formula: maths.Formula, args: tuple[Value, ...]) -> Value:
        """A lane's bits never depend on whether the formula holds for its neighbours."""
        code, usual = self.code, self.value(formula.value)
        if formula.holds is values.TRUE:
            return usual
        holds = self.value(formula.holds)
        if holds.lanes > 1 and self.active is not None:
            holds = code.select(self.active, holds, constant(1, "i1"))

        def mended() -> list[Value]:
            slow = arithmetic.operate(code, value.op, value.dtype, *map(code.pinned, args))
            return [code.select(holds, usual, slow)]

        with code.hoisted(max(each.depth for each in (usual, holds, *args))):
            return code.branch(code.across("and", holds), lambda: [usual], mended, likely=True)[0]

    def _through(
        self, formula: Callable[..., Expr], value: Value, dtype: torch.dtype, *more: object
    ) -> Value:
        """Applies a formula of the IR to a register."""
        operand = values.scalar("operand", dtype)
        return Point(self.frame, known={operand: value}).value(formula(operand, *more))

    def decoded(self, raw: Value, dtype: torch.dtype) -> Value:
        """The value of an element as memory holds it."""
        value = self._widened(raw, dtype)
        if dtype in NARROW_FLOATS:
            self.frame.undecoded[value, dtype] = raw
        return value

    def _widened(self, raw: Value, dtype: torch.dtype) -> Value:
        code = self.code
        if dtype == torch.bool:
            if "avx2" in code.host.features and not code.host.has_mask_registers:
                raw = code.convert("zext", raw, "i32")  # widens as it loads, where a mask would need shuffles
            return code.op("icmp ne", raw, constant(0, raw.element))
        if dtype == torch.float16 and code.host.converts_float16:
            return code.convert("fpext", code.convert("bitcast", raw, "half"), "float")
        if dtype in NARROW_FLOATS:
            bits = code.convert("zext", raw, "i32")
            return self._through(narrow.widen, bits, torch.int32, dtype)
        return raw

    def encoded(self, value: Value, dtype: torch.dtype) -> Value:
        code = self.code
        if (value, dtype) in self.frame.undecoded:
            return self.frame.undecoded[value, dtype]
        if dtype == torch.float16 and code.host.converts_float16:
            # LLVM would merge this with a narrowing from float64, into a call of a function that is not here.
            fence = f"llvm.arithmetic.fence.{mangled('float', value.lanes)}"
            value = code.call(fence, "float", value.lanes, value)
            return code.convert("bitcast", code.convert("fptrunc", value, "half"), "i16")
        if dtype in NARROW_FLOATS:
            bits = self._through(narrow.to_bits, value, torch.float32, dtype)
            return code.convert("trunc", bits, stored_as(dtype))
        return code.convert("zext", value, "i8") if dtype == torch.bool else value

    def load(self, place: Place, dtype: torch.dtype, mask: Value | None = None, pure: bool = True) -> Value:
        if not place.is_uniform or (mask is not None and mask.lanes > 1):
            mask = self.code.both(mask, self.active)
        return self.decoded(memory.load(self.code, place, mask, pure), dtype)

    def store(
        self, place: Place, dtype: torch.dtype, value: Value, mask: Value | None = None,
        streams: Value | None = None,
    ) -> None:  # fmt: skip
        memory.store(self.code, place, self.encoded(value, dtype), self.code.both(mask, self.active), streams)

    def keep(self, scratch: Value, position: Int, dtype: torch.dtype, value: Value) -> None:
        """Scratch memory has room for the inactive lanes too."""
        memory.store(self.code, self.in_scratch(scratch, position, dtype), self.encoded(value, dtype), None)

    def recall(self, scratch: Value, position: Int, dtype: torch.dtype) -> Value:
        place = self.in_scratch(scratch, position, dtype)
        return self.decoded(memory.load(self.code, place, None, pure=False), dtype)

    def in_scratch(self, scratch: Value, position: Int, dtype: torch.dtype) -> Place:
        return Place(self.code.offset(scratch, stored_as(dtype), position), stored_as(dtype), self.lanes, 1)

    def place(self, buffer: Buffer, index: Index) -> Place:
        pointer, element = self.frame.pointer(buffer), stored_as(buffer.dtype)
        terms, step, offsets = self._parts(index)
        for term in terms:
            pointer = self.code.offset(pointer, element, term)
        if offsets is None or self.axis is None:
            return Place(pointer, element, self.lanes, step, offsets)
        wraps = _only_wraps(index, self.axis)
        return Place(
            pointer, element, self.lanes, step, offsets if wraps else self._near(index) or offsets, wraps
        )

    def _near(self, index: Index) -> Value | None:
        """What `_parts` calls the offsets, in 32 bits if they are sure to fit."""
        code = self.code
        varying = [(atom, n) for atom, n in index.terms if i64(self._atom(atom)).lanes > 1]
        if not int32_bounds(Index(tuple(varying), 0)) or not all(isinstance(n, int) for _, n in varying):
            return None
        narrow = lambda atom: code.convert("trunc", i64(self._atom(atom)), "i32")
        terms = [code.op("mul", narrow(atom), constant(sizes.hint(n), "i32")) for atom, n in varying]
        return functools.reduce(functools.partial(code.op, "add"), terms)

    def _parts(self, index: Index) -> tuple[list[Int], Int, Value | None]:
        """Uniform terms, the step from lane to lane, and whatever else varies.

        The outermost terms come first, so that their sum leaves the inner loops. The known one comes last,
        where an addressing mode takes it.
        """
        code, size = self.code, self.frame.size
        terms, step, offsets = [size(index.offset)], size(0), None
        for atom, factor in index.terms:
            term = code.integer("mul", self._atom(atom), size(factor))
            if isinstance(term, int) or term.lanes == 1:
                terms.append(term)
            else:
                offsets = term if offsets is None else code.op("add", offsets, term)
            if atom is self.axis:
                step = size(factor)
        unknown = sorted((term for term in terms if not isinstance(term, int)), key=depth_of)
        return [*unknown, sum(term for term in terms if isinstance(term, int))], step, offsets

    def _sum(self, terms: list[Int]) -> Int:
        return functools.reduce(functools.partial(self.code.integer, "add"), terms)

    def position(self, index: Index) -> Int:
        """The first lane of an index that changes evenly along the vector."""
        return self._sum(self._parts(index)[0])

    def index(self, index: Index) -> Value:
        terms, step, offsets = self._parts(index)
        if step != 0:
            terms.append(memory.ramp(self.code, self.lanes, step))
        return i64(self._sum(terms if offsets is None else [*terms, offsets]))

    def _index32(self, index: Index) -> Value:
        code = self.code
        terms, step, offsets = self._parts(index)
        if offsets is not None or step == 0:
            return code.convert("trunc", self.index(index), "i32")
        parts = (i64(self._sum(terms)), memory.ramp(code, self.lanes, step))
        return code.op("add", *(code.convert("trunc", part, "i32") for part in parts))

    def _nonnegative(self, index: Index) -> Value:
        code = self.code
        terms, step, offsets = self._parts(index)
        if offsets is not None or not isinstance(step, int) or not 0 < abs(step) * self.lanes < INT32_MAX:
            return code.op("icmp sge", self.index(index), i64(0))
        # The lanes differ by little, so 32 bits compare them wherever the first one lies.
        first, steps = self._sum(terms), range(0, -step * self.lanes, -step)
        if isinstance(first, int):
            return vector((first >= each for each in steps), "i1")
        if not int32_bounds(index):
            first = code.integer("@smax", code.integer("@smin", first, INT32_MAX), -INT32_MAX)
        return code.op("icmp sge", code.convert("trunc", i64(first), "i32"), vector(steps, "i32"))

    def _atom(self, atom: Atom) -> Int:
        if isinstance(atom, Var):
            return self.coords[atom]
        return self.value(atom.value) if isinstance(atom, Indirect) else self._divided(atom)

    def _divided(self, atom: Div | Mod) -> Value:
        code = self.code
        of, by = self.index(atom.of), i64(code.integer("@smax", self.frame.size(atom.by), 1))
        if not atom.of.nonnegative:
            rest = code.op("srem", of, by)
            borrows = code.op("icmp slt", rest, i64(0))
            if isinstance(atom, Mod):
                return code.select(borrows, code.op("add", rest, by), rest)
            return code.op("add", code.op("sdiv", of, by), code.convert("sext", borrows, "i64"))
        if of.lanes > 1 and isinstance(atom.by, int) and atom.by < INT32_MAX and int32_bounds(atom.of):
            # Vector units divide by a constant through a multiplication, but only in 32 bits.
            of, by = code.convert("trunc", of, "i32"), constant(atom.by, "i32")
        return code.convert("zext", code.op("urem" if isinstance(atom, Mod) else "udiv", of, by), "i64")


def _only_wraps(index: Index, axis: Var) -> bool:
    """Whether it follows `axis` except at a few places, as that of a roll or a reflection does."""
    atoms = [atom for atom, factor in index.terms if atom.free & axis.free]
    if len(atoms) != 1 or (atoms[0], 1) not in index.terms:
        return False
    if isinstance(atoms[0], Mod):
        return atoms[0].of.stride(axis) == 1 and sizes.hint(atoms[0].by) > MIN_WRAPPED
    parts = [part for part in values.postorder(atoms[0].values) if part.free & axis.free]
    return bool(parts) and all(part.op in _FOLDING and not part.dtype.is_floating_point for part in parts)
