"""The passes over a nest's inner axes: reductions, scans, sorts, and what one pass keeps for the next."""

from __future__ import annotations

import functools

import torch

from compilebackend.cpu_kernels.emit import sorting
from compilebackend.cpu_kernels.emit.loops import Body, Loops, Points
from compilebackend.cpu_kernels.emit.points import Point
from compilebackend.cpu_kernels.llvm import arithmetic
from compilebackend.cpu_kernels.llvm.code import Int, State, Value
from compilebackend.cpu_kernels.plan.planner import Sweep
from compilebackend.cpu_kernels.plan.scratch import computed_in, roots_of
from compilebackend.passes.ir.index import Index, Var, flatten
from compilebackend.passes.ir.reducers import PRIMITIVES, neutral
from compilebackend.passes.ir.sizes import dense_strides, hint, product
from compilebackend.passes.ir.values import Expr

SUM_BLOCK = 128  # additions into one accumulator before it joins the total, which bounds the rounding error


def run_sweeps(loops: Loops, tile: Points) -> None:
    """Afterwards the points know their reductions."""
    plan, inner = loops.plan, loops.nest.inner
    # Room for whole registers, so that scratch memory needs no masks.
    shape = [var.extent for var in inner]
    coords = [var.index for var in inner]
    if plan.axis in inner:
        last = shape[-1]
        shape[-1] = -(-last // plan.lanes) * plan.lanes if isinstance(last, int) else last + plan.lanes
    else:
        shape.append(plan.width)
    position = flatten(coords, dense_strides(shape))
    rows: dict[Expr, Value] = {}
    for sweep in plan.sweeps:
        for point in tile:
            recall = {v: functools.partial(_recall, v, row, position) for v, row in rows.items()}
            point.sources = {**point.sources, **recall}
        for value in sweep.keeps:
            rows[value] = loops.frame.scratch(value, product(shape) + sorting.SPARE_ELEMENTS * value.sorts)
        _Pass(loops, sweep, tile, rows, position).run()
        for value in (value for value in sweep.keeps if value.sorts):
            abreast = 1 if plan.axis in inner else plan.width
            sorting.sort(loops.code, rows[value], value.dtype, hint(inner[0].extent), abreast)


def _recall(value: Expr, row: Value, position: Index, point: Point) -> Value:
    return point.recall(row, point.position(position), value.dtype)


class _Pass:
    """Its state is an accumulator for each point and each reduction or scan."""

    def __init__(self, loops: Loops, sweep: Sweep, tile: Points, rows: dict[Expr, Value], at: Index) -> None:
        """`rows` hold the kept values, this pass's too, and `at` is a point's position in them."""
        computed = computed_in(roots_of(sweep.work), rows.keys() - sweep.keeps)
        self.loops, self.code, self.plan, self.tile = loops, loops.code, loops.plan, tile
        (self.work, self.keeps, self.prefetches), self.rows, self.at = sweep, rows, at
        self.axes = loops.nest.inner
        self.along_rows = self.plan.axis in self.axes
        self.running = [*self.work.reductions, *(value for value in computed if value.op == "scan")]
        self.slots = self.running * len(tile)
        self.cut = self._cut() if any(map(_is_float_sum, self.work.reductions)) else None
        self.cases = [case for case in self.plan.cases if not case.simpler.keys().isdisjoint(computed)]

    def _cut(self) -> tuple[Var, int] | None:
        """The axis that is walked in blocks, and their length. Outside them, sums are float64."""
        inside = 1
        for var in reversed(self.axes):
            step = self.plan.step(var)
            if not isinstance(var.extent, int) or inside * -(-var.extent // step) > 2 * SUM_BLOCK:
                return var, max(SUM_BLOCK // inside, 1) * step
            inside *= max(-(-var.extent // step), 1)
        return None

    def _dtype(self, slot: Expr, outside: bool) -> torch.dtype:
        """Eager's scans run in float64 too."""
        precise = slot.attr in ("sum", "prod") or (outside and self.cut is not None and _is_float_sum(slot))
        return torch.float64 if precise and slot.dtype.is_floating_point else slot.dtype

    def _neutral(self, slot: Expr, lanes: int, outside: bool) -> Value:
        return self.code.splat(arithmetic.literal(neutral(_reducer(slot), self._dtype(slot, outside))), lanes)

    def _combine(self, slot: Expr, a: Value, b: Value) -> Value:
        return arithmetic.operate(self.code, PRIMITIVES[_reducer(slot)], slot.dtype, a, b)

    def run(self) -> None:
        lanes = self.plan.lanes if self.along_rows else self.tile[0].lanes
        state = self._walk(self.tile, 0, [self._neutral(slot, lanes, True) for slot in self.slots])
        points = [point for point in self.tile for _ in self.running]
        for point, slot, total in zip(points, self.slots, state):
            if slot.op == "reduce":
                total = self._resized(slot, total, 1) if self.along_rows else total
                point.known[slot] = arithmetic.cast(self.code, total, self._dtype(slot, True), slot.dtype)

    def _resized(self, slot: Expr, value: Value, lanes: int) -> Value:
        code = self.code
        while value.lanes > lanes:
            half = value.lanes // 2
            value = self._combine(slot, code.part(value, 0, half), code.part(value, half, half))
        if value.lanes < lanes:
            picks = (min(lane, value.lanes) for lane in range(lanes))
            value = code.shuffle(value, self._neutral(slot, value.lanes, False), picks)
        return value

    def _scanned(self, slot: Expr, value: Value) -> Value:
        """Each lane combined with those before it."""
        lanes = value.lanes
        for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
            picks = (lane - shift if lane >= shift else lanes for lane in range(lanes))
            value = self._combine(
                slot, self.code.shuffle(value, self._neutral(slot, lanes, False), picks), value
            )
        return value

    def _walk(self, tile: Points, level: int, state: State) -> State:
        if level == len(self.axes):
            return self._step(tile, state)
        code, var = self.code, self.axes[level]
        extent = self.loops.frame.size(var.extent)
        deeper: Body = lambda inside, carried: self._walk(inside, level + 1, carried)
        resize = lambda carried, lanes: [self._resized(*pair, lanes) for pair in zip(self.slots, carried)]
        if self.cut is None or var is not self.cut[0]:
            return self.loops.span(tile, var, 0, extent, state, deeper, resize, self.cases)
        length = self.cut[1]

        def block(start: Int, totals: State) -> State:
            stop = code.integer("@smin", code.integer("add", start, length), extent)
            pairs = list(zip(self.slots, totals))
            begun = [self._neutral(slot, t.lanes, False) if _is_float_sum(slot) else t for slot, t in pairs]
            ended = self.loops.span(tile, var, start, stop, begun, deeper, resize, self.cases)
            return [
                code.op("fadd", total, code.convert("fpext", part, "double")) if _is_float_sum(slot) else part
                for (slot, total), part in zip(pairs, ended)
            ]

        return code.loop(0, extent, length, state, block)

    def _step(self, tile: Points, state: State) -> State:
        code, after, count = self.code, list(state), len(self.running)
        self.loops.prefetch(tile, self.prefetches)
        for number, point in enumerate(tile):
            # Scans come first, and in order, since anything else may use them.
            for position in [*range(len(self.work.reductions), count), *range(len(self.work.reductions))]:
                slot, before = self.running[position], state[number * count + position]
                dtype = self._dtype(slot, self.cut is None)
                term = arithmetic.cast(code, point.value(slot.args[0]), slot.dtype, dtype)
                if slot.op == "scan" and self.along_rows:
                    term = self._scanned(slot, code.splat(term, point.lanes))
                total = self._combine(slot, before, term)
                if slot.op == "scan":
                    point.known[slot] = arithmetic.cast(code, total, dtype, slot.dtype)
                    if self.along_rows:  # from the term, so that one operation is all that a trip waits for
                        last = code.shuffle(term, term, [point.lanes - 1] * point.lanes)
                        total = self._combine(slot, before, last)
                elif self.along_rows and point.active is not None:
                    total = code.select(point.active, total, before)
                after[number * count + position] = total
            for value in self.keeps:
                kept = point.value(value.args[0] if value.sorts else value)
                point.keep(self.rows[value], point.position(self.at), value.dtype, kept)
        self.loops.write(tile, self.work.stores)
        return after


def _reducer(slot: Expr) -> str:
    return slot.attr if slot.op == "scan" else slot.attr[0]


def _is_float_sum(slot: Expr) -> bool:
    return slot.op == "reduce" and slot.attr[0] == "sum" and slot.dtype.is_floating_point
