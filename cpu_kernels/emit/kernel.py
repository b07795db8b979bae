"""Prints a planned nest as LLVM text.

`kernel(arguments, share, shares)` does one of `shares` even parts of the work, and returns a Fault or 0.
A kernel that threads can divide also has `shares(arguments)`: how many of them its work would repay.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from compilebackend.cpu_kernels.emit.blocks import Rectangle
from compilebackend.cpu_kernels.emit.loops import Body, Loops, Points
from compilebackend.cpu_kernels.emit.points import Frame, Point
from compilebackend.cpu_kernels.emit.sweeps import run_sweeps
from compilebackend.cpu_kernels.llvm import arithmetic, memory
from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, constant, i64
from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.plan.planner import LoopPlan
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Store

STACK_BYTES = 32 << 10  # of scratch memory: fits the stack of any thread

_PARAMETERS = "ptr %arguments, i64 %share, i64 %shares"


def emit(kernel: Kernel, plan: LoopPlan, host: Host) -> str:
    code = Code(host, contracts=not plan.nest.has("exact"))
    frame = Frame(code, kernel)
    _OuterLoops(frame, plan).run()
    if code.has_streamed:
        memory.fence(code)
    code.write("ret i64 0")
    if frame.reserved:
        code.end_function(f"internal i64 @work({_PARAMETERS}, ptr %scratch)")
        _with_scratch(frame)
    code.end_function(f"i64 @kernel({_PARAMETERS})")
    if plan.points_per_thread is not None:
        points = frame.size(plan.nest.outer_size * plan.nest.inner_size)
        code.write(f"ret {i64(code.integer('udiv', points, plan.points_per_thread))}")
        code.end_function("i64 @shares(ptr %arguments)")
    return code.text()


def _with_scratch(frame: Frame) -> None:
    code, size, line = frame.code, frame.scratch_bytes(), memory.LINE_BYTES
    block = None
    if isinstance(size, int) and size <= STACK_BYTES:
        scratch = code.fresh("ptr", 1, f"alloca [{size} x i8], align {line}")
    else:
        block = code.call("malloc", "ptr", 1, i64(code.integer("add", size, line)), pure=False)
        code.leave_if(code.op("icmp eq", block, Value("null", "ptr")), i64(memory.OUT_OF_MEMORY))
        gap = code.integer("and", code.integer("sub", 0, code.convert("ptrtoint", block, "i64")), line - 1)
        scratch = code.offset(block, "i8", gap)
    status = code.fresh("i64", 1, f"call i64 @work({_PARAMETERS}, {scratch})")
    if block is not None:
        code.call("free", "void", 1, block)
    code.write(f"ret {status}")


class _OuterLoops:
    """One thread's share of them."""

    def __init__(self, frame: Frame, plan: LoopPlan) -> None:
        self.frame, self.code, self.plan, self.nest = frame, frame.code, plan, plan.nest
        self.loops = Loops(frame, plan)

    def run(self) -> None:
        code, nest = self.code, self.nest
        total = nest.parts or self._tiles(0)
        mine: tuple[Int, Int] = (0, total)
        if self.plan.points_per_thread is not None:
            mine = self._portion(total, Value("%share", "i64"), Value("%shares", "i64"))
        if nest.parts:
            code.loop(*mine, 1, [], self._clear_group)
        if (points := self.frame.size(nest.outer_size)) == 0:
            return
        if not isinstance(points, int):  # loads that leave their loops must not reach an empty tensor
            code.leave_if(code.op("icmp sle", points, i64(0)), i64(0))
        if nest.parts:
            code.loop(*mine, 1, [], self._run_group)
        else:
            self._shared([Point(self.frame)], 0, *mine)

    def _portion(self, total: Int, share: Int, shares: Int) -> tuple[Int, Int]:
        integer = self.code.integer
        start, stop = (integer("mul", total, n) for n in (share, integer("add", share, 1)))
        return integer("udiv", start, shares), integer("udiv", stop, shares)

    def _tiles(self, level: int) -> Int:
        """How many trips the shared loops make, from `level` inwards."""
        total: Int = 1
        for var in self.nest.outer[level : self.plan.shared]:
            trips = self.code.ceil_div(self.frame.size(var.extent), self.plan.stride(var))
            total = self.code.integer("mul", total, trips)
        return total

    def _clear_group(self, group: Int, state: State) -> State:
        self.loops.group = group
        start = Point(self.frame, dict.fromkeys(self.nest.outer, 0))
        for store in self.nest.stores:
            if store.mode == "partial":
                self._each([start], self.nest.inner * store.inner, functools.partial(self._clear, store))
        return state

    def _run_group(self, group: Int, state: State) -> State:
        self.loops.group = group
        first, last = self._portion(self._tiles(0), group, self.nest.parts)
        work = lambda *_: self._shared([Point(self.frame)], 0, first, last)
        return work() if self.nest.outer else self.code.loop(first, last, 1, state, work)

    def _clear(self, store: Store, tile: Points, state: State) -> State:
        zero = constant(0, arithmetic.element_of(store.buffer.dtype))
        tile[0].store(self.loops.target(tile[0], store), store.buffer.dtype, zero)
        return state

    def _over(self, tile: Points, var: Var, start: Int, stop: Int, body: Body) -> State:
        if length := self.plan.block(var):
            return self.code.loop(start, stop, length, [], lambda at, _: body([tile[0].at(var, at)], []))
        cases = self.plan.cases if self.nest.outer[-1:] == (var,) else ()
        return self.loops.span(tile, var, start, stop, [], body, cases=cases)

    def _each(self, tile: Points, axes: Sequence[Var], body: Body) -> State:
        if not axes:
            return body(tile, [])
        deeper: Body = lambda inside, _: self._each(inside, axes[1:], body)
        return self._over(tile, axes[0], 0, self.frame.size(axes[0].extent), deeper)

    def _shared(self, tile: Points, level: int, first: Int, last: Int) -> State:
        """Runs the tiles from `first` to `last`, counted over the shared loops from `level` inwards."""
        code, plan, integer = self.code, self.plan, self.code.integer
        if level >= plan.shared:
            body = self._at_block if plan.blocks else self._at_point
            return self._each(tile, self.nest.outer[level:], body)
        var, below = self.nest.outer[level], self._tiles(level + 1)
        step, extent = plan.stride(var), self.frame.size(var.extent)
        start = integer("mul", integer("udiv", first, below), step)
        stop = integer("@smin", integer("mul", code.ceil_div(last, below), step), extent)

        def deeper(inside: Points, _: State) -> State:
            if level + 1 == plan.shared:
                return self._shared(inside, level + 1, 0, 1)
            passed = integer("mul", integer("udiv", inside[0].coords[var], step), below)
            within = integer("@smax", integer("sub", first, passed), 0)
            end = integer("@smin", integer("sub", last, passed), below)
            return self._shared(inside, level + 1, within, end)

        return self._over(tile, var, start, stop, deeper)

    def _at_block(self, tile: Points, state: State) -> State:
        Rectangle(self.loops, tile[0]).run(self._at_point)
        return state

    def _at_point(self, tile: Points, state: State) -> State:
        if self.plan.sweeps:
            run_sweeps(self.loops, tile)
        self.loops.write(tile, [store for store in self.nest.stores if not store.inner])
        return state
