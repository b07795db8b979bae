"""Prints a plan as the source of one Triton kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import INNER, Index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Origin, Pass, Store, passes
from compilebackend.passes.ir.reducers import PRIMITIVES, REDUCERS, State, neutral
from compilebackend.passes.ir.values import Expr
from compilebackend.triton_kernels.emit import spelling as spell
from compilebackend.triton_kernels.emit.precision import approximable, summed_exponentials
from compilebackend.triton_kernels.emit.scope import Scope, over_block
from compilebackend.triton_kernels.emit.tiles import Plane, print_tile
from compilebackend.triton_kernels.plan.blocks import BlockedAxis, KernelPlan, NestPlan, Traversal
from compilebackend.triton_kernels.plan.tiles import TilePlan

_HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from compilebackend.triton_kernels.emit.device_functions import *

"""
EARLY_LOAD_ELEMENTS = 2048  # in a row: up to here, registers can hold its weights while it is reduced


def emit(kernel: Kernel, plan: KernelPlan) -> str:
    """The parameters are the pointers, the symbols, the scalars, and the type of indices."""
    scope = Plane(kernel, plan.nests[0]) if isinstance(plan.nests[0], TilePlan) else Scope(kernel)
    scope.line("program = tl.program_id(0).to(INDEX)")
    first = "0"
    for nest in plan.nests:
        scope.line(f"# {nest}")
        if isinstance(scope, Plane):
            print_tile(scope, "program")
            break
        if len(plan.nests) == 1:
            _NestPrinter(nest).print(scope, "program")
            break
        count = _product(scope, nest.grid_axes, nest.nest.parts or 1)
        static = first.isdecimal() and count.isdecimal()
        end = str(int(first) + int(count)) if static else scope.assign(f"{first} + {count}", "end")
        branch = scope.nested(f"if (program >= {first}) & (program < {end}):")
        _NestPrinter(nest).print(branch, branch.assign(f"program - {first}", "program"))
        first = end
    parameters = [f"p{position}" for position in kernel.pointers.values()]
    parameters += [*kernel.symbols.values(), *kernel.scalars.values(), "INDEX: tl.constexpr"]
    head = f"@triton.jit\ndef {kernel.name}({', '.join(parameters)}):"
    return "\n".join([_HEADER, *_comments(kernel.origins), head, *scope.lines, ""])


def _comments(origins: Iterable[Origin]) -> list[str]:
    by_line: dict[str, list[str]] = {}
    for origin in origins:
        by_line.setdefault(origin.line, []).append(origin.operator)
    texts = [", ".join(operators) + f"  <-  {line}" * bool(line) for line, operators in by_line.items()]
    # The user's text must not be able to end its comment.
    return ["# " + "".join(c if c.isprintable() else " " for c in text) for text in texts]


def _blocks(scope: Scope, axis: BlockedAxis) -> int | str:
    extent = axis.var.extent
    if isinstance(extent, int):
        return -(-extent // axis.block)
    return scope.size(extent) if axis.block == 1 else f"tl.cdiv({scope.size(extent)}, {axis.block})"


def _product(scope: Scope, axes: Sequence[BlockedAxis], number: int) -> str:
    counts = [_blocks(scope, axis) for axis in axes]
    symbolic = [count for count in counts if isinstance(count, str)]
    number *= math.prod(count for count in counts if isinstance(count, int))
    return " * ".join(symbolic + [str(number)] * (number != 1 or not symbolic))


def _roots(stores: Iterable[Store]) -> list[Expr]:
    return [root for store in stores for root in store.roots]


class _NestPrinter:
    def __init__(self, plan: NestPlan) -> None:
        self.plan, self.nest, self.row = plan, plan.nest, plan.axes[-1]
        self.outer = sum(var.free for var in self.nest.outer)

    def print(self, scope: Scope, program: str) -> None:
        plan = self.plan
        scope.tile = tuple(axis for axis in plan.axes if axis.block > 1 or axis.var.inner)
        scope.approximate = approximable(self.nest)
        peeled = None
        for position, axis in reversed(list(enumerate(plan.grid_axes))):
            number, count = program, _blocks(scope, axis)
            if position or self.nest.parts:
                number = f"{program} % {count}"
                program = scope.assign(f"{program} // {count}", "program")
            start = number if axis.block == 1 else f"{number} * {axis.block}"
            if axis.peeled:
                peeled = axis, scope.assign(start, "start")
            else:
                scope.enter(axis, start)
        if plan.form is Traversal.PERSISTENT:
            scope.enter(self.row, None)
        if self.nest.parts:
            self._groups(scope, program)
        elif plan.form is Traversal.LOOPED:
            self._passes(scope)
        elif peeled is None:
            self._straight(scope, self.nest.stores)
        else:
            axis, start = peeled
            whole = f"if {start} + {axis.block} <= {scope.size(axis.var.extent)}:"
            for header in (whole, "else:"):
                branch = scope.nested(header)
                branch.enter(axis, start, masked=header != whole)
                self._straight(branch, self.nest.stores)

    def _named(self, scope: Scope, name: str, dtype: torch.dtype, free: int) -> Expr:
        """A value of the IR that stands for a variable of the kernel."""
        spanned = [Index(((axis.var, 1),), 0) for axis in self.plan.axes if axis.var.free & free]
        value = Expr("named", dtype, tuple(map(values.index_value, spanned)), name)
        scope.names[value] = name
        return value

    def _variable(self, scope: Scope, start: Expr, free: int) -> Expr:
        """State that a loop carries. Its shape must not change."""
        text = self._shaped(scope, start, 0, free)
        return self._named(scope, scope.assign(text, "state"), start.dtype, free)

    def _shaped(self, scope: Scope, value: Expr, has: int, free: int) -> str:
        is_block = len(scope.tile) > 1 or any(axis.var.free & free for axis in scope.tile)
        return scope.spread(scope.value(value), has, free) if is_block else scope.value(value)

    def _update(self, scope: Scope, variables: State, new: State) -> None:
        scope.compute(new)
        for variable, value in zip(variables, new):
            scope.line(f"{variable.attr} = {self._shaped(scope, value, value.free, variable.free)}")

    def _write(self, scope: Scope, stores: Sequence[Store]) -> None:
        scope.compute(_roots(stores))
        if any(self._may_race(scope, store) for store in stores):
            scope.line("tl.debug_barrier()")
        for store in stores:
            scope.store(store, self.outer | (INNER if store.inner else 0))

    def _may_race(self, scope: Scope, store: Store) -> bool:
        """Whether one thread could overwrite an element before another has loaded it.

        It cannot if each element has one thread, which needs the old value to compute the new.
        """
        old = self.nest.overwritten(store)
        if not old:
            return False
        lanes = math.prod(axis.block for axis in scope.tile)
        spans = all(axis.var.free & store.index.free for axis in scope.tile)
        same = all(load.index is store.index and load.buffer.dtype == store.buffer.dtype for load in old)
        needed = set(old) <= set(values.postorder([store.value]))
        return not (same and needed and spans and not store.scatters and lanes >= self.plan.threads)

    def _straight(self, scope: Scope, stores: Sequence[Store]) -> None:
        """Code with no loop. Loads come first, since the compiler cannot move one across a reduction."""
        if self.plan.form is Traversal.PERSISTENT:
            narrow = self.row.block <= EARLY_LOAD_ELEMENTS
            scope.compute(v for v in self.nest.loads if not v.depth and (narrow or v.free & self.outer))
        last = max(value.depth for value in self.nest.values)
        depths = [last if self.nest.overwrites(s) else max(root.depth for root in s.roots) for s in stores]
        for depth in sorted(set(depths)):
            self._write(scope, [store for store, own in zip(stores, depths) if own == depth])

    def _loop(self, variable: str, limits: str) -> str:
        if self.plan.stages == 1:
            return f"for {variable} in range({limits}):"
        return f"for {variable} in tl.range({limits}, num_stages={self.plan.stages}):"

    def _groups(self, scope: Scope, group: str) -> None:
        """Each program takes every `parts`-th block of rows, and sums them as it goes."""
        rows = self.plan.axes[0]
        partial = [store for store in self.nest.stores if store.mode == "partial"]
        spans = [self.outer | (INNER if store.inner else 0) for store in partial]
        sums = [
            self._variable(scope, values.const(0, s.value.dtype), free) for s, free in zip(partial, spans)
        ]
        if self.row.block <= EARLY_LOAD_ELEMENTS:
            scope.compute(load for load in self.nest.loads if not load.free & self.outer and not load.depth)
        start, stride = scope.fresh("start"), self.nest.parts * rows.block
        extent = scope.size(rows.var.extent)
        loop = scope.nested(self._loop(start, f"{group} * {rows.block}, {extent}, {stride}"))
        loop.enter(rows, start)
        loop.compute(load for load in self.nest.loads if load.free & self.outer and not load.depth)
        self._straight(loop, [store for store in self.nest.stores if store.mode != "partial"])
        for store, total in zip(partial, sums):
            term = store.value if store.mask is None else values.where(store.mask, store.value, 0)
            self._update(loop, [total], [total + self._inside(loop, rows, term, values.const(0, term.dtype))])
        for store, total in zip(partial, sums):
            text = total.attr
            if rows.block > 1:
                text = scope.assign(scope.across("reduce", "sum", text, total.dtype, rows))
            shift = f" + {group} * {scope.size(store.buffer.strides[0])}"
            scope.store(store, INNER if store.inner else 0, text, shift)

    def _inside(self, scope: Scope, axis: BlockedAxis, value: Expr, outside: Expr) -> Expr:
        if axis.var not in scope.masks:
            return value
        inside = self._named(scope, scope.masks[axis.var], torch.bool, axis.var.free)
        return values.where(inside, value, outside)

    def _passes(self, scope: Scope) -> None:
        loops = passes(self.nest)
        roots = [
            [arg for value in loop.reductions for arg in value.args] + _roots(loop.stores) for loop in loops
        ]
        loads = [{v for v in scope.pending(own, through_reductions=False) if v.op == "load"} for own in roots]
        for number, loop in enumerate(loops):
            needed = scope.pending(roots[number])
            scope.compute(value for value in needed if not value.free & INNER and value.op != "const")
            # What a later pass reads again should stay in the cache, and no longer.
            scope.eviction = {load: "evict_first" for load in set().union(*loads[:number])}
            scope.eviction |= {load: "evict_last" for load in set().union(*loads[number + 1 :])}
            self._pass(scope, loop, [value for value in needed if value.op == "scan"])
        scope.eviction = {}
        self._write(scope, [store for store in self.nest.stores if not store.inner])

    def _pass(self, scope: Scope, loop: Pass, scans: list[Expr]) -> None:
        states: dict[tuple[str, tuple[Expr, ...]], list[Expr]] = {}
        for value in loop.reductions:
            if (key := (value.attr[0], value.args)) not in states:
                states[key] = self._state(scope, *key)
        carries = [self._variable(scope, neutral(s.attr, s.dtype), s.free & ~INNER) for s in scans]

        def turn(body: Scope, start: str) -> None:
            carried = [self._scan(body, scan, carry) for scan, carry in zip(scans, carries)]
            body.compute([arg for _, args in states for arg in args] + _roots(loop.stores))
            for (name, args), state in states.items():
                combined = REDUCERS[name].combine(state, self._addend(body, name, args, start))
                if name == "softmax":
                    body.approximate |= summed_exponentials(combined, self.nest)
                self._update(body, state, combined)
            self._update(body, carries, carried)
            self._write(body, loop.stores)

        self._stream(scope, turn)
        for value in loop.reductions:
            name, which = value.attr
            result = states[name, value.args]
            joined = result if self._merges(name) else REDUCERS[name].merge(result, over_block)
            scope.names[value] = self._row_value(scope, joined[which], value.free)

    def _row_value(self, scope: Scope, value: Expr, free: int) -> str:
        if not free & ~value.free or len(scope.tile) == 1:
            return scope.value(value)
        return scope.assign(scope.spread(scope.value(value), value.free, free))

    def _merges(self, reducer: str) -> bool:
        return self.plan.merges_blocks and reducer not in PRIMITIVES

    def _state(self, scope: Scope, name: str, args: tuple[Expr, ...]) -> list[Expr]:
        """Each part spans only the axes that it comes to depend on: a count is the same in every row."""
        reducer = REDUCERS[name]
        identity = reducer.identity(args)
        mixed = reducer.combine(args, args)
        spans = [part.free & ~INNER if self._merges(name) else part.free | INNER for part in mixed]
        return [self._variable(scope, start, free) for start, free in zip(identity, spans)]

    def _addend(self, body: Scope, name: str, args: tuple[Expr, ...], start: str) -> State:
        """What one turn of the loop adds to a reduction's state."""
        if not self._merges(name):
            return [self._inside(body, self.row, *pair) for pair in zip(args, REDUCERS[name].identity(args))]

        def over(reducer: str, value: Expr) -> Expr:
            if reducer != "sum" or value.number != 1:
                return over_block(reducer, value)
            if self.row.var not in body.masks:
                return values.const(self.row.block, value.dtype)
            count = f"tl.minimum({body.size(self.row.var.extent)} - {start}, {self.row.block})"
            typed = body.assign(f"{count}.to({spell.type_name(value.dtype)})")
            return self._named(body, typed, value.dtype, 0)

        return REDUCERS[name].merge(args, over)

    def _scan(self, body: Scope, scan: Expr, carry: Expr) -> Expr:
        """Names the scan's value in this block, and returns the carry for the next."""
        local = self._named(body, body.value(scan), scan.dtype, scan.free)
        total = values.apply(PRIMITIVES[scan.attr], carry, local)
        body.names[scan] = body.value(total)
        last = body.assign(f"{body.lanes(self.row)} == {self.row.block - 1}", "m")
        is_last = self._named(body, last, torch.bool, INNER)
        result = over_block(scan.attr, values.where(is_last, total, neutral(scan.attr, scan.dtype)))
        body.compute([result])
        return result

    def _stream(self, scope: Scope, turn: Callable[[Scope, str], None]) -> None:
        row = self.row
        extent = row.var.extent
        end = scope.size(extent)
        if row.peeled:
            end = scope.assign(f"tl.cast({end} // {row.block} * {row.block}, INDEX)", "end")
        start, rotation = scope.fresh("start"), self.plan.rotation
        head = f" + {scope.assign(scope.index(rotation.head), 'head')}" if rotation else ""
        body = scope.nested(self._loop(start, f"tl.full((), 0, INDEX), {end}, {row.block}"))
        body.enter(row, start + head, masked=not row.peeled)
        body.multiples = dict.fromkeys(rotation.streams, rotation.vector) if rotation else {}
        turn(body, start)
        if row.peeled:
            tail = scope.nested(f"if {end} < {scope.size(extent)}:")
            tail.enter(row, end)
            if rotation:
                moved = tail.assign(tail.names[row.var] + head, "r")
                tail.names[row.var] = tail.assign(
                    f"tl.where({moved} < {extent}, {moved}, {moved} - {extent})", "r"
                )
            turn(tail, end)
