"""Encodes PTX as the operations of machine.h. Rare forms are spelled with common ones."""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import dataflow, native
from .parse import LOCAL, SHARED, TAG_SHIFT, Address, Module, Statement, literal, parse

PLAIN, TO_ZERO, DOWN, UP, COLLECTIVE, BRANCH, BARRIER, EXIT = range(8)
SHORT_ADDRESS, INDIRECT, ATOMIC, ACQUIRE, RELEASE, POLLS = (1 << i for i in range(6))
_OP = struct.Struct("Qq10i2I")
_SPECIAL = ("tid.x", "laneid", "warpid", "ctaid.x", "ctaid.y", "ctaid.z", "ntid.x", "nctaid.x", "nctaid.y")
_PLANES = {"_": 0} | {f"%{name}": plane for plane, name in enumerate((*_SPECIAL, "nctaid.z"), 2)}
_FIXED = {"%tid.y": "0", "%tid.z": "0", "%ntid.y": "1", "%ntid.z": "1", "WARP_SZ": "32"}
_ROUNDING = {"rn": PLAIN, "rz": TO_ZERO, "rm": DOWN, "rp": UP}
_SPACES = {"local": LOCAL, "param": LOCAL, "shared": SHARED, "global": 0, "const": 0}
_ORDERS = {"relaxed": 0, "volatile": 0, "acquire": ACQUIRE, "release": RELEASE, "acq_rel": ACQUIRE | RELEASE}
_HINT = re.compile(r"L[12]::.*|c[agsv]|lu|w[bt]|nc|weak|cta|gpu|sys|noftz|sync|aligned|v[248]")
_SMALL = ("f16", "bf16", "e4m3", "e5m2")
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


class Code(NamedTuple):
    module: Module
    ops: bytes
    origins: list[Statement]  # by operation
    planes: int
    constants: list[int]  # pairs of a plane and a value
    parameters: list[int]  # their planes
    polls: bool  # it may wait for an earlier program, and so relies on the launch order


@functools.lru_cache(maxsize=256)
def lower(text: str, contract: bool) -> Code:
    module = parse(text)
    if contract:
        module.statements = list(dataflow.contracted(module))
    return _Encoder(module).code()


def _bits(kind: str) -> int:
    return 8 if kind[0] == "e" else int(kind.lstrip("bfstu"))


@functools.cache
def _raw(kind: str) -> str:
    return "u32" if kind == "pred" or kind.endswith("x2") else f"u{_bits(kind)}"


@functools.cache
def _typed(kind: str) -> str:
    return _raw(kind) if kind in ("pred", "b8", "b16", "b32", "b64") else kind


def _without(words: Sequence[str], *dropped: Any) -> list[str]:
    return [word for word in words if not any(word in each for each in dropped)]


@functools.cache
def _unhinted(words: tuple[str, ...]) -> list[str]:
    return [word for word in _without(words, _SPACES, _ORDERS) if not _HINT.fullmatch(word)]


class _Encoder:
    """A rule takes the instruction's name, its modifiers and its operands."""

    def __init__(self, module: Module) -> None:
        self.module, self.bits = module, module.registers
        self.planes, self.plane_count = dict(_PLANES), len(_PLANES) + 1
        self.constants: list[int] = []
        self.ops: list[list[Any]] = []
        self.origins: list[Statement] = []
        self.labels: dict[str, int] = {}
        self.bits |= dict.fromkeys(module.parameters, 64) | {"carry": 32}
        self.accesses = dataflow.accesses(module.statements)
        self.fenced = any(each.opcode[0] in ("fence", "membar") for each in module.statements)

    def code(self) -> Code:
        for index, statement in enumerate([*self.module.statements, Statement(("exit",), ())]):
            opcode, operands, guard, _ = statement
            self.index, self.statement, self.spares = index, statement, 0
            self.guard = guard and self.plane(guard.lstrip("!")) * (-1 if guard[0] == "!" else 1)
            try:
                _RULES.get(opcode[0], _Encoder.arithmetic)(self, opcode[0], opcode[1:], *operands)
            except (LookupError, TypeError, ValueError) as error:
                raise NotImplementedError(
                    f"unknown PTX instruction `{'.'.join(opcode)}` ({error})"
                ) from error
        acquires = any(op[-2] & ACQUIRE for op in self.ops)
        for op in self.ops:
            op[1] = self.labels[op[1]] if op[2] == BRANCH else op[1]
            op[-2] &= ~0 if acquires else ~RELEASE
        parameters = [self.plane(name) for name in self.module.parameters]
        ops, polls = b"".join(_OP.pack(*op) for op in self.ops), any(op[-2] & POLLS for op in self.ops)
        return Code(self.module, ops, self.origins, self.plane_count + 1, self.constants, parameters, polls)

    def plane(self, name: str | int) -> int:
        if isinstance(name, int):
            return name
        if name not in self.planes:
            if "." in name and name[0] != "%":  # a decimal takes the instruction's type
                packed = struct.pack({"f32": ">f", "f64": ">d"}[self.statement.opcode[-1]], float(name))
                return self.plane(f"0x{packed.hex()}")
            self.planes[name] = self.plane_count
            self.plane_count += 1 if self.bits.get(name, 64) <= 32 else 2
            if name not in self.bits:
                self.constants += self.planes[name], literal(_FIXED.get(name, name)) % 2**64
        return self.planes[name]

    def spare(self, bits: int = 32) -> str:
        """A register that lasts for one statement."""
        self.spares += 1
        self.bits[name := f"spare{bits}${self.spares}"] = bits
        return name

    def emit(self, name: str, *operands: Any, kind: int = PLAIN, offset: Any = 0, **more: int) -> Any:
        """Returns the first operand, which is usually the result."""
        planes = [*map(self.plane, operands), *[0] * (6 - len(operands))]
        rest = [more.get(key, 0) for key in ("size", "count", "flags", "loads")] if more else (0, 0, 0, 0)
        self.ops.append([native.operation(name), offset, kind, self.guard or 0, *planes, *rest])
        self.origins.append(self.statement)
        return operands and operands[0]

    def new(self, name: str, *operands: Any, bits: int = 32, kind: int = PLAIN) -> str:
        return self.emit(name, self.spare(bits), *operands, kind=kind)

    def extend(self, result: str, value: str, kind: str) -> None:
        self.emit(f"extend{max(self.bits[result], 32)}_{kind}", result, value)

    def predicate(self, name: str) -> str:
        return self.new("not_u32", name[1:]) if name[0] == "!" else name

    def halves(self, value: str, bits: int = 16) -> tuple[str, str]:
        return value, self.new("shr_u32", value, str(bits))

    # Registers

    def arithmetic(self, name: str, words: Sequence[str], result: Any, *operands: str) -> None:
        *modifiers, kind = words
        if kind.endswith("x2"):
            parts = result if name == "setp" else (self.spare(), self.spare())
            for part, *each in zip(parts, *map(self.halves, operands)):
                self.arithmetic(name, (*modifiers, kind[:-2]), part, *each)
            if name != "setp":
                self.emit("pack_u32", result, *parts, "16")
        elif "relu" in modifiers:
            self.arithmetic(name, _without(words, ("relu",)), result, *operands)
            self.arithmetic("max", (kind,) if kind[0] == "s" else ("NaN", kind), result, result, "0")
        elif name in ("min", "max") and len(operands) != 2:
            raise LookupError("three operands")
        elif kind in _SMALL:
            if "ftz" in modifiers and kind == "f16":
                raise LookupError("ftz")
            wide = [self.new(f"cvt_f32_{kind}", each) for each in operands]
            exact = "f64" if name == "fma" else "f32"  # wide enough that rounding twice does no harm
            wide = [self.new("cvt_f64_f32", each, bits=64) for each in wide] if name == "fma" else wide
            value = result if name == "setp" else self.spare(64)
            self.arithmetic(name, (*modifiers, exact), value, *wide)
            if name != "setp":
                self.emit(f"cvt_{kind}_{exact}", result, value)
        elif kind[0] == "f":
            flushes = "ftz" in modifiers and kind == "f32"
            if flushes:
                operands = tuple(self.new("flush_f32", each) for each in operands)
            operation, rounding = _floating(name, tuple(words))
            self.emit(operation, result, *operands, kind=rounding)
            if flushes and name != "setp":
                self.emit("flush_f32", result, result)
            if "sat" in modifiers:
                self.emit(f"saturate_{kind}", result, result)
        elif "cc" in modifiers or name in ("addc", "subc", "madc"):
            self.carrying(name, modifiers, kind, result, *operands)
        else:
            self.emit("_".join((name, *modifiers, _typed(kind))), result, *operands)

    def carrying(self, name: str, modifiers: list[str], kind: str, result: str, *operands: str) -> None:
        raw, (*_, total, term) = _raw(kind), operands
        if name.startswith("mad"):
            total = self.new(f"mul_{modifiers[0]}_{kind}", *operands[:2], bits=64)
        carries, subtracts = [], name.startswith("sub")
        for each in [term, self.new("extend64_u32", "carry", bits=64)] if name[3:] else [term]:
            before, total = total, self.new(f"{'sub' if subtracts else 'add'}_{raw}", total, each, bits=64)
            carries.append(self.new(f"setp_{'gt' if subtracts else 'lt'}_{raw}", total, before))
        self.emit(f"mov_{raw}", result, total)
        if "cc" in modifiers:
            self.emit("or_u32", "carry", carries[0], carries[-1])

    def setp(self, name: str, words: Sequence[str], result: Any, a: str, b: str, c: str = "") -> None:
        test, *rest = words
        join = rest.pop(0) if c else ""
        self.arithmetic(
            name, (_UNSIGNED.get(test, test), *rest), value := self.spare() if c else result, a, b
        )
        if c:
            self.emit(f"{join}_u32", result, value, self.predicate(c))

    def selp(self, name: str, words: Sequence[str], *operands: str) -> None:
        self.emit(f"selp_{_raw(*words)}", *operands)

    def mov(self, name: str, words: Sequence[str], result: Any, value: Any) -> None:
        raw = _raw(*words)
        if isinstance(value, tuple):
            bits = _bits(raw) // len(value)
            while len(value) > 1 and bits < 32:
                value = [self.new("pack_u32", *pair, str(bits)) for pair in zip(value[::2], value[1::2])]
                bits *= 2
            for i, part in enumerate(value):
                self.emit("mov_u32", self.plane(result) + i, part)
        elif isinstance(result, tuple):
            for i, part in enumerate(result):
                plane, shift = divmod(i * _bits(raw) // len(result), 32)
                self.emit("shr_u32", part, self.plane(value) + plane, str(shift))
        else:
            self.emit(f"mov_{raw}", result, value)

    def cvta(self, name: str, words: Sequence[str], result: str, value: str) -> None:
        *to, space, kind = words
        self.emit(f"{'sub' if to else 'add'}_{kind}", result, value, str(_SPACES[space] << TAG_SHIFT))

    def cvt(self, name: str, words: Sequence[str], result: str, *values: str) -> None:
        *modifiers, to, source = words
        if to.endswith("x2"):
            single = source.removesuffix("x2")
            pair = values[::-1] if source == "f32" else self.halves(values[0], _bits(single))
            parts = self.spare(), self.spare()
            for part, value in zip(parts, pair):
                self.cvt(name, (*modifiers, to[:-2], single), part, value)
            self.emit("pack_u32", result, *parts, str(_bits(to[:-2])))
            return
        (value,) = values
        if "relu" in modifiers:
            self.cvt(name, _without(words, ("relu",)), result, value)
            self.arithmetic("max", ("NaN", to), result, result, "0")
            return
        if to[0] in "su" and source[0] in "su" and not modifiers:
            self.extend(result, value, to if _bits(to) <= _bits(source) else source)
            return
        mode = next((word for word in modifiers if word[:2] in _ROUNDING), "rn")
        rounding, rest = _ROUNDING[mode[:2]], _without(modifiers, (mode, "ftz", "sat"))
        if source in _SMALL:
            value, source = self.new(f"cvt_f32_{source}", value), "f32"
        elif source == "f32" and "ftz" in modifiers:
            value = self.new("flush_f32", value)
        elif source[0] in "su" and to in _SMALL:
            value, source = self.new(f"cvt_f64_{source}", value, bits=64), "f64"
        if mode.endswith("i"):
            value, rounding = self.new(f"rint_{source}", value, bits=64, kind=rounding), PLAIN
        if mode == "rna" or (rounding and to in (*_SMALL, "tf32")):
            rest.append(mode)
        if to == source and not rest:
            self.emit(f"mov_{_raw(to)}", result, value)
        else:
            self.emit("_".join(("cvt", to, *rest, source)), result, value, kind=rounding)
        if to == "f32" and "ftz" in modifiers:
            self.emit("flush_f32", result, result)
        if to[0] not in "su" and "sat" in modifiers:
            self.emit(f"saturate_{to}", result, result)
        if to[0] in "su" and self.bits[result] == 64 > _bits(to):
            self.extend(result, result, to)

    # Warps

    def across(self, name: str, words: Sequence[str], result: Any, *operands: str) -> None:
        _sync, mode, kind = words
        result, valid = result if isinstance(result, tuple) else (result, "_")
        operands = (*map(self.predicate, operands), "_", "_")[:4]
        self.emit(f"{name}_{mode}_{_typed(kind)}", result, *operands, valid, kind=COLLECTIVE)

    def mma(self, name: str, words: Sequence[str], d: tuple, a: tuple, b: tuple, c: tuple) -> None:
        shape, *layout, total, kind, other, start = _without(words, ("sync", "aligned", "satfinite", "rn"))
        rows, columns, terms = map(int, re.findall(r"\d+", shape))
        if layout != ["row", "col"] or (kind, total, columns) != (other, start, 8) or terms > 32:
            raise LookupError(shape)
        if total == "f16":
            c = tuple(self.new("cvt_f32_f16", half) for pair in c for half in self.halves(pair))
        raw, step = ("u64", 2) if kind == "f64" else ("u32", 1)
        if "fragments" not in self.planes:
            self.planes["fragments"], self.plane_count = self.plane_count, self.plane_count + 48
        starts = [self.planes["fragments"] + 16 * i for i in range(3)]
        for first, fragment in zip(starts, (c, a, b)):
            for i, part in enumerate(fragment):
                self.emit(f"mov_{raw}", first + i * step, part)
        self.emit(f"mma_{kind}", *starts, kind=COLLECTIVE, size=rows, count=terms)
        for i, part in enumerate(d):
            if total == "f16":
                pair = [self.new("cvt_f16_f32", starts[0] + 2 * i + j) for j in range(2)]
                self.emit("pack_u32", part, *pair, "16")
            else:
                self.emit(f"mov_{raw}", part, starts[0] + i * step)

    # Memory

    def access(self, name: str, words: Sequence[str], at: Address, *operands: Any, **more: int) -> None:
        facts = self.accesses[self.index]
        space = next((_SPACES[word] for word in words if word in _SPACES), 0)
        flags = SHORT_ADDRESS * (self.bits.get(at.base) == 32) | INDIRECT * facts.indirect
        order = next((_ORDERS[word] for word in words if word in _ORDERS), None)
        if order is not None or name.startswith("atom"):
            order = ACQUIRE | RELEASE if self.fenced else order or 0
            order &= 0 if "cta" in words else ~RELEASE if name.startswith("ld") else ~0
            # Unless the result decides something, which release it follows is mere luck.
            flags |= ATOMIC | (order | POLLS * facts.looped if facts.needed else order & RELEASE)
        offset = at.offset + (space << TAG_SHIFT)
        loads = facts.loads * (space != LOCAL)
        self.emit(name, at.base, *operands, offset=offset, flags=flags, loads=loads, **more)

    def ld(self, name: str, words: tuple[str, ...], results: Any, at: Address, _policy: str = "") -> None:
        (kind,) = _unhinted(words)
        results = (results,) if isinstance(results, str) else results
        kind = kind if kind[0] == "s" else _raw(kind)
        if at.base in self.module.parameters:
            for i, result in enumerate(results):
                shift = str(8 * at.offset + i * _bits(kind))
                value = at.base if shift == "0" else self.new("shr_u64", at.base, shift, bits=64)
                self.extend(result, value, kind)
            return
        self.access(f"ld_{_raw(kind)}", words, at, *results, count=len(results))
        for result in results:
            if (kind[0] == "s" or self.bits.get(result) == 64) and self.bits.get(result, 0) > _bits(kind):
                self.extend(result, result, kind)

    def st(self, name: str, words: tuple[str, ...], at: Address, values: Any, _policy: str = "") -> None:
        values = (values,) if isinstance(values, str) else values
        self.access(f"st_{_raw(*_unhinted(words))}", words, at, *values, count=len(values))

    def atom(self, name: str, words: tuple[str, ...], *operands: Any) -> None:
        results, at, values, *swapped = operands if name == "atom" else (None, *operands)
        operation, kind = _unhinted(words)
        values = (values,) if isinstance(values, str) else values
        results = (results,) if isinstance(results, str) else results or ["_"] * len(values)
        single = _typed(kind.removesuffix("x2"))
        for result, value in zip(results, values):
            parts = self.halves(value) if kind.endswith("x2") else (value,)
            olds = [self.spare(), self.spare()] if parts[1:] else [result]
            for old, part in zip(olds, parts):
                self.access(f"atom_{operation}_{single}", words, at, old, part, *swapped)
                at = Address(at.base, at.offset + _bits(single) // 8)
            if parts[1:]:
                self.emit("pack_u32", result, *olds, "16")

    def matrix(self, name: str, words: tuple[str, ...], *operands: Any) -> None:
        parts, at = operands if name == "ldmatrix" else operands[::-1]
        parts = (parts,) if isinstance(parts, str) else parts
        name = "_".join((name, *_without(_unhinted(words), ("m8n8", "x1", "x2", "x4", "b16"))))
        self.access(name, words, at, *parts, count=len(parts), kind=COLLECTIVE)

    def cp(self, name: str, words: tuple[str, ...], *operands: Any) -> None:
        if words[1] in ("commit_group", "wait_group", "wait_all"):
            return
        to, source, size, *rest = operands
        name = "_".join((name, *_unhinted(words)))
        read = rest[0] if rest and self.bits.get(rest[0]) != 64 else size
        if self.bits.get(read) == 1:
            read = self.new("selp_u32", "0", size, read)
        start = self.new("add_u64", source.base, str(source.offset), bits=64)
        self.access(name, words, to, start, read, size=literal(size))

    # Control

    def label(self, name: str, words: Sequence[str], label: str) -> None:
        self.labels[label] = len(self.ops)

    def bra(self, name: str, words: Sequence[str], target: str) -> None:
        self.emit("nothing", kind=BRANCH, offset=target)

    def brx(self, name: str, words: Sequence[str], index: str, targets: tuple[str, ...]) -> None:
        guard = self.guard
        for i, target in enumerate(targets):
            self.guard = 0
            taken = self.new("setp_eq_u32", index, str(i))
            if guard:
                self.emit("and_u32", taken, taken, self.predicate(self.statement.guard))
            self.guard = self.plane(taken)
            self.bra(name, words, target)

    def bar(self, name: str, words: Sequence[str], _which: str) -> None:
        kinds = {("sync",): BARRIER, ("warp", "sync"): COLLECTIVE}
        self.emit("nothing", kind=kinds[tuple(_without(words, ("cta", "aligned")))])

    def exit(self, name: str, words: Sequence[str]) -> None:
        if name == "trap":
            self.emit("trap")
        self.emit("nothing", kind=EXIT)

    def assertfail(self, name: str, words: Sequence[str], message: Address) -> None:
        self.ld("ld", ("local", "u64"), pointer := self.spare(64), message)
        self.emit("assertfail", pointer)

    def ignore(self, *_: Any) -> None:
        """Hints, and what orders accesses that here are in order already."""


@functools.cache
def _floating(name: str, words: tuple[str, ...]) -> tuple[str, int]:
    """The operation and its rounding mode."""
    ftz = () if words[-1] == "f64" and "approx" in words else ("ftz",)
    parts = "fma" if name == "mad" else name, *_without(words, _ROUNDING, ftz, ("sat",))
    return "_".join(parts), next((_ROUNDING[word] for word in words if word in _ROUNDING), PLAIN)


_RULES: dict[str, Callable[..., None]] = {
    name: getattr(_Encoder, rule)
    for rule, names in {
        **{name: name for name in ("setp", "selp", "mov", "cvta", "cvt", "mma", "ld", "st", "cp")},
        **{name: name for name in ("label", "bra", "brx", "assertfail")},
        "across": "shfl redux vote",
        "atom": "atom red",
        "matrix": "ldmatrix stmatrix",
        "bar": "bar barrier",
        "exit": "exit ret trap",
        "ignore": "fence membar createpolicy prefetch nanosleep griddepcontrol",
    }.items()
    for name in names.split()
}
