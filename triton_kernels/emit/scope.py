"""Prints the values and stores of a nest as Triton statements, each once in its block of code."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Iterable

import torch
from typing_extensions import Self

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.index import Atom, Div, Index, Indirect, Var
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Store
from compilebackend.passes.ir.ops import OPS, spelling
from compilebackend.passes.ir.reducers import neutral
from compilebackend.passes.ir.sizes import Size, hint
from compilebackend.passes.ir.values import Expr, const, kind_of
from compilebackend.triton_kernels.emit import spelling as spell
from compilebackend.triton_kernels.plan.blocks import BlockedAxis

PAIRED_WIDTH = 512  # elements: a narrower row lies within one warp, which needs no barrier
_TAKES_LITERALS = frozenset(("add", "sub", "mul", "eq", "ne", "lt", "le"))
_APPROXIMATE = {"div": "{0} / {1}", "exp": "tl.exp({0})"}


def over_block(reducer: str, value: Expr) -> Expr:
    """Reduces the lanes at hand, as opposed to a whole row."""
    return Expr("reduce", value.dtype, (value,), (reducer, 0, "block"))


class Scope:
    """A block of code. A value spans the tile along the axes in its `free`, and has length 1 elsewhere."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.indent = 1
        self.serial = itertools.count()
        self.names: dict[Hashable, str] = {}
        self.masks: dict[Var, str] = {}  # of the axes whose block may stick out
        self.tile: tuple[BlockedAxis, ...] = ()
        self.approximate: frozenset[Expr] = frozenset()
        self.eviction: dict[Expr, str] = {}
        self.multiples: dict[Index, int] = {}  # what a block's first address is known to be a multiple of

    def nested(self, header: str) -> Self:
        """The block under `header`, whose names end with it."""
        self.line(header)
        inner = copy.copy(self)
        inner.names, inner.masks, inner.indent = dict(self.names), dict(self.masks), self.indent + 1
        return inner

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}_{next(self.serial)}" if len(prefix) > 1 else f"{prefix}{next(self.serial)}"

    def assign(self, text: str, prefix: str = "v") -> str:
        self.line(f"{(name := self.fresh(prefix))} = {text}")
        return name

    def size(self, size: Size) -> str:
        return sizes.render(size, self.kernel.symbols)

    def shape(self, free: int) -> str:
        return str([axis.block if axis.var.free & free else 1 for axis in self.tile])

    def spread(self, text: str, has: int, wanted: int) -> str:
        """`text`, which varies along `has`, as a block that spans `wanted` too."""
        spanned = sum(axis.var.free for axis in self.tile)
        if not self.tile or (has & spanned and not wanted & spanned & ~has):
            return text
        return f"tl.broadcast_to({text}, {self.shape(has | wanted)})"

    def lanes(self, axis: BlockedAxis) -> str:
        picks = ", ".join(":" if other.var is axis.var else "None" for other in self.tile)
        return f"tl.arange(0, {axis.block})" + (f"[{picks}]" if len(self.tile) > 1 else "")

    def enter(self, axis: BlockedAxis, start: str | None, masked: bool = True) -> None:
        """Defines an axis's variable for the block that begins at `start`, or for the only block."""
        var = axis.var
        if not any(other.var is var for other in self.tile):
            text, masked = start or "tl.full((), 0, INDEX)", False
        else:
            text = f"{start} + {self.lanes(axis)}" if start else f"{self.lanes(axis)}.to(INDEX)"
        self.names[var] = name = self.assign(text, "r" if var.inner else "i")
        exact = sizes.exact_div(var.extent, axis.block) is not None
        if masked and not exact:
            self.masks[var] = self.assign(f"{name} < {self.size(var.extent)}", "m")

    def mask(self, free: int, own: Expr | None = None) -> str | None:
        """True for the lanes that lie inside the nest along `free`, and for which `own` holds."""
        parts = [name for var, name in self.masks.items() if var.free & free]
        return " & ".join(parts + ([] if own is None else [self.value(own)])) or None

    def index(self, index: Index) -> str:
        return index.render(self._atom, self.size).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        if atom not in self.names:
            assert not isinstance(atom, Var), f"{atom} is used outside its loop"
            if isinstance(atom, Indirect):
                text = f"{self.value(atom.value)}.to(INDEX)"
            else:
                of, by = self.index(atom.of), self.size(atom.by)
                sign, function = ("//", "floor_divide") if isinstance(atom, Div) else ("%", "floor_remainder")
                text = f"({of}) {sign} {by}" if atom.of.nonnegative else f"{function}({of}, {by})"
            self.names[atom] = self.assign(text, "j")
        return self.names[atom]

    def pending(self, roots: Iterable[Expr], through_reductions: bool = True) -> list[Expr]:
        """The values under `roots` that have no name yet, each after its children."""
        order: dict[Expr, None] = {}
        stack = [(root, False) for root in reversed(list(roots))]
        while stack:
            value, ready = stack.pop()
            if ready:
                order[value] = None
            elif value not in self.names and value not in order:
                stack.append((value, True))
                if value.op != "dot" and (through_reductions or value.op != "reduce"):
                    stack += [(child, False) for child in reversed(value.children)]
        return list(order)

    def compute(self, roots: Iterable[Expr]) -> None:
        pending = self.pending(roots)
        sums = [v for v in pending if v.op == "reduce" and v.attr == ("sum", 0) and v.dtype == torch.float32]
        for value in pending:
            if value in sums and value not in self.names and self.tile[-1].block >= PAIRED_WIDTH:
                self._pair(value, sums)
            if value.op != "const" and value not in self.names:
                self.names[value] = self._define(value)

    def _pair(self, first: Expr, sums: list[Expr]) -> None:
        """Two independent sums share the barriers at which warps exchange their parts."""
        like = (each for each in sums if (each.depth, each.free) == (first.depth, first.free))
        second = next((each for each in like if each is not first and each not in self.names), None)
        if second is not None:
            blocks = ", ".join(self._reduced_block(each) for each in (first, second))
            keep = ", keep_dims=True" * (len(self.tile) > 1)
            self.names[first], self.names[second] = names = self.fresh("v"), self.fresh("v")
            total = f"tl.reduce(({blocks}), {len(self.tile) - 1}, join_two_sums{keep})"
            self.line(f"{', '.join(names)} = {total}")

    def value(self, value: Expr) -> str:
        if value not in self.names:
            if value.op == "const":
                self.names[value] = self.assign(spell.constant(value), "k")
            else:
                self.compute([value])
        return self.names[value]

    def _define(self, value: Expr) -> str:
        if value.op == "scalar":
            return self.kernel.scalars[value]
        if value.op == "check":
            checked, ok = value.args
            inside = self.mask(ok.free)
            condition = self.value(ok) + (f" | ~({inside})" if inside else "")
            self.line(f"tl.device_assert({condition}, {value.attr.message!r})")
            if not ok.free & ~checked.free:
                return self.value(checked)
            return self.assign(self.spread(self.value(checked), checked.free, value.free))
        return self.assign(self._text(value))

    def _text(self, value: Expr) -> str:
        op, args = value.op, value.args
        if op in OPS:
            template = spelling(OPS[op].triton, kind_of(args[0].dtype))
            assert template is not None, f"Triton has no {op} for {args[0].dtype}"
            inline = op in _TAKES_LITERALS and sum(arg.op == "const" for arg in args) == 1
            words = [(inline and spell.literal(arg)) or self.value(arg) for arg in args]
            return (_APPROXIMATE[op] if value in self.approximate else template).format(*words)
        if op == "load":
            return self._load(value)
        if op == "index":
            return f"({self.index(value.index)}).to(tl.int64)"
        if op == "nonneg":
            return self._nonnegative(value.index)
        if op == "reduce":
            return self.across("reduce", value.attr[0], self._reduced_block(value), value.dtype)
        if value.sorts:
            return f"tl.sort({self._reduced_block(value)})"
        if op == "scan":
            block = self.spread(self.value(args[0]), args[0].free, self.tile[-1].var.free)
            return self.across("associative_scan", value.attr, block, value.dtype)
        words = [self.value(arg) for arg in args]
        if op == "where":
            return f"tl.where({', '.join(words)})"
        if op == "cast":
            return spell.cast(words[0], args[0].dtype, value.dtype)
        if op == "bitcast":
            return f"{words[0]}.to({spell.type_name(value.dtype)}, bitcast=True)"
        assert op == "round", f"Triton cannot print {op}"
        stored = spell.narrowed(self.value(spell.encoded(args[0], value.attr)), value.attr)
        return spell.widened(stored, value.attr)

    def _nonnegative(self, index: Index) -> str:
        """Triton sees that a mask is the same across a vector only in `rising < n` and `rising >= n`."""
        varying = index - index.offset
        if not index.terms:
            return f"{self.size(index.offset)} >= 0"
        if min((hint(factor) for _, factor in index.terms), key=abs) < 0:
            return f"{self.index(varying * -1)} < {self.size(index.offset + 1)}"
        return f"{self.index(varying)} >= {self.size(-index.offset)}"

    def _address(self, pointer: int, index: Index, free: int, block: bool, shift: str = "") -> str:
        offset = self.index(index) + shift
        if index in self.multiples:
            offset = f"tl.multiple_of({offset}, {self.multiples[index]})"
        text = f"p{pointer}" if offset == "0" else f"p{pointer} + ({offset})"
        return self.spread(text, index.free, free) if block else text

    def _load(self, load: Expr) -> str:
        mask = self.mask(load.free, load.mask)
        words = [self._address(self.kernel.pointer(load.buffer), load.index, load.free, mask is not None)]
        words += [mask] if mask else []
        words += [f"eviction_policy={self.eviction[load]!r}"] if load in self.eviction else []
        text = spell.widened(f"tl.load({', '.join(words)})", load.buffer.dtype)
        if load.mask is None:
            return text
        # Triton's interpreter takes `other=0` for no value. A selection that follows absorbs this one.
        return f"tl.where({self.value(load.mask)}, {text}, {self.value(const(0, load.dtype))})"

    def across(
        self, function: str, reducer: str, text: str, dtype: torch.dtype, axis: BlockedAxis | None = None
    ) -> str:
        """A `reduce` or an `associative_scan` of the block `text` along `axis`, or else along the row."""
        position = [other.var for other in self.tile].index((axis or self.tile[-1]).var)
        keep = ", keep_dims=True" if function == "reduce" and len(self.tile) > 1 else ""
        if dtype == torch.bool:
            reducer = {"sum": "max", "prod": "min"}.get(reducer, reducer)
        small = dtype.itemsize < 4
        text += ".to(tl.int32)" * small
        if (function, reducer) == ("reduce", "sum"):
            text = f"tl.sum({text}, {position}{keep})"
        else:
            text = f"tl.{function}({text}, {position}, join_{reducer}{keep})"
        return spell.cast(text, torch.int32, dtype) if small else text

    def _reduced_block(self, value: Expr) -> str:
        """Its operand, along the whole block, and neutral where that sticks out."""
        (arg,), reducer, row = value.args, "min" if value.sorts else value.attr[0], self.tile[-1]
        text, free = self.value(arg), arg.free
        if inside := self.masks.get(row.var):
            text = f"tl.where({inside}, {text}, {self.value(neutral(reducer, arg.dtype))})"
            free |= row.var.free
        return self.spread(text, free, row.var.free)

    def store(self, store: Store, free: int, text: str | None = None, shift: str = "") -> None:
        """Writes at every lane of the axes in `free`. `text` and `shift` are for partial sums."""
        dtype = store.buffer.dtype
        words = [self._address(self.kernel.pointer(store.buffer), store.index, free, True, shift)]
        words.append(spell.narrowed(text or self.value(spell.encoded(store.value, dtype)), dtype))
        if mask := self.mask(free, None if text else store.mask):
            words.append(mask)
        if store.mode in ("set", "partial"):
            self.line(f"tl.store({', '.join(words)})")
        else:
            self.line(f"tl.atomic_{store.mode}({', '.join(words)}, sem='relaxed')")
