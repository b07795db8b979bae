"""Prints a tile: its loops along the streamed axis, with each product as a `tl.dot`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Sequence

import torch

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.index import Index, Var
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.reducers import REDUCERS, softmax_shift
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.triton_kernels.emit import spelling as spell
from compilebackend.triton_kernels.emit.precision import approximable
from compilebackend.triton_kernels.emit.scope import Scope, over_block
from compilebackend.triton_kernels.plan.blocks import BlockedAxis
from compilebackend.triton_kernels.plan.tiles import TilePlan
from compilebackend.triton_kernels.plan.totals import TilePass, tile_passes

States = dict[Expr, list[Expr]]  # the variables that a loop carries for each total


class Plane(Scope):
    """Blocks are matrices. `down` runs along their first axis, and any other variable along the second."""

    def __init__(self, kernel: Kernel, plan: TilePlan) -> None:
        super().__init__(kernel)
        self.plan, self.nest, self.down = plan, plan.nest, plan.nest.owned
        self.tile = plan.axes[-3], plan.axes[-1]
        self.blocks: dict[int, int] = {}  # of the variables that are not scalars, by their `free`
        self.starts: dict[Var, tuple[BlockedAxis, str]] = {}
        self.approximate = approximable(plan.nest)

    def shape(self, free: int) -> str:
        across = (block for bit, block in self.blocks.items() if bit & free & ~self.down.free)
        return str([self.blocks[self.down.free] if free & self.down.free else 1, max(across, default=1)])

    def spread(self, text: str, has: int, wanted: int) -> str:
        return f"tl.broadcast_to({text}, {self.shape(has | wanted)})"

    def span(self, axis: BlockedAxis, start: str) -> None:
        """Defines the variable as a block."""
        var = axis.var
        self.blocks, self.starts = self.blocks | {var.free: axis.block}, self.starts | {var: (axis, start)}
        lanes = f"tl.arange(0, {axis.block})[{':, None' if var is self.down else 'None, :'}].to(INDEX)"
        self.names[var] = self.assign(
            lanes if start == "0" else f"{start} + {lanes}", "r" if var.inner else "i"
        )
        if sizes.exact_div(var.extent, axis.block) is None:
            self.masks[var] = self.assign(f"{self.names[var]} < {self.size(var.extent)}", "m")

    def turned(self, down: Var, across: Var) -> Plane:
        """For a second operand, in the same block of code."""
        other = copy.copy(self)
        other.down, other.masks = down, {}
        other.names = {var: name for var, name in self.names.items() if isinstance(var, Var)}
        for var in (down, across):
            other.span(*self.starts[var])
        return other

    def named(self, name: str, dtype: torch.dtype, *along: Var) -> Expr:
        """A value of the IR that stands for a variable of the kernel."""
        value = Expr("named", dtype, tuple(values.index_value(Index(((v, 1),), 0)) for v in along), name)
        self.names[value] = name
        return value

    def operand(self, value: Expr, dtype: torch.dtype, over: Var, along: Var) -> str:
        """As tensor cores take it: of its own dtype, and 0 where the summed axis sticks out."""
        if (key := (value, dtype, over, along)) not in self.names:
            free = over.free | along.free
            if value.op == "load" and value.buffer.dtype == dtype:  # this can go straight to shared memory
                address = self._address(self.kernel.pointer(value.buffer), value.index, free, True)
                mask = self.mask(free, value.mask)
                text = f"tl.load({address}, {mask}, other=0.0)" if mask else f"tl.load({address})"
            else:
                text = self.value(value)
                text = f"tl.where({self.masks[over]}, {text}, 0.0)" if over in self.masks else text
                text = self.spread(spell.narrowed(text, dtype), 0, free)
            self.names[key] = self.assign(text)
        return self.names[key]

    def dot(self, a: str, b: str, total: str | None) -> str:
        precision = "tf32" if self.nest.tf32 else "ieee"
        return f"tl.dot({a}, {b}, {total}, input_precision={precision!r})"

    def _scores(self, product: Expr, total: str | None) -> str:
        (a, b), ((depth,), dtype), streamed = product.args, product.attr, self.nest.streamed
        left = self.operand(a, dtype, depth, self.down)
        return self.dot(
            left, f"tl.trans({self.turned(streamed, depth).operand(b, dtype, depth, streamed)})", total
        )

    def _text(self, value: Expr) -> str:
        if value.op != "dot":
            return super()._text(value)
        (depth,) = value.attr.over
        if self.plan.is_whole(depth):
            return self._scores(value, None)
        axis, start = self.plan.depth_axis(depth), self.fresh("start")
        total = self.assign(f"tl.zeros({self.shape(self.down.free | self.nest.streamed.free)}, tl.float32)")
        body = self.nested(f"for {start} in range(0, {self.size(depth.extent)}, {axis.block}):")
        body.span(axis, start)
        body.line(f"{total} = {body._scores(value, total)}")
        return total


def print_tile(scope: Plane, program: str) -> None:
    plan, tile = scope.plan, scope.nest
    for axis in reversed(plan.grid_axes):
        extent, number = axis.var.extent, "0"
        if axis.blocks != 1:
            count = axis.blocks if isinstance(extent, int) else f"tl.cdiv({scope.size(extent)}, {axis.block})"
            number = scope.assign(f"{program} % {count}", "block")
            program = scope.assign(f"{program} // {count}", "program")
        if axis.block > 1:
            scope.span(axis, number if number == "0" else f"{number} * {axis.block}")
        else:
            scope.names[axis.var] = number
    for depth in filter(plan.is_whole, tile.inner[1:]):
        scope.span(plan.depth_axis(depth), "0")
    printer = _Loops(scope)
    for each in tile_passes(tile):
        printer.print(each)
    for store in (store for store in tile.stores if not store.inner):
        sums = any(value.op == "dot" and tile.is_total(value) for value in postorder([store.value]))
        scope.store(store, tile.owned.free | (tile.held.free if sums else 0))


class _Loops:
    def __init__(self, scope: Plane) -> None:
        self.scope, self.plan, self.tile, self.axis = scope, scope.plan, scope.nest, scope.plan.axes[-1]
        tile, block = self.tile, self.axis.block
        self.turns = scope.assign(
            f"tl.cdiv(tl.cast({scope.size(tile.streamed.extent)}, INDEX), {block})", "turns"
        )
        self.range = "tl.full((), 0, INDEX)", self.turns
        if tile.visible:
            first, last = (value.to(torch.int64) for value in tile.visible)
            low = self._of_owned(scope, "min", first, values.as_value(tile.streamed.extent, torch.int64))
            high = self._of_owned(scope, "max", last, values.const(0, torch.int64))
            self.range = (
                scope.assign(f"{low} // {block}", "low"),
                scope.assign(f"{high} // {block} + 1", "high"),
            )
        elif tile.part.extent != 1:
            share = scope.assign(f"tl.cdiv({self.turns}, {tile.part.extent})", "share")
            low = scope.assign(f"{scope.names[tile.part]} * {share}", "low")
            self.range = low, scope.assign(f"tl.minimum({low} + {share}, {self.turns})", "high")

    def _of_owned(self, scope: Plane, how: str, value: Expr, outside: Expr) -> str:
        """One number for the whole program."""
        owned = self.tile.owned
        if owned in scope.masks:
            value = values.where(scope.named(scope.masks[owned], torch.bool, owned), value, outside)
        return f"tl.{how}({scope.spread(scope.value(value), 0, owned.free)}.to(INDEX))"

    def print(self, loop: TilePass) -> None:
        scope, (low, high) = self.scope, self.range
        roots = [arg for total in loop.totals for arg in total.args[:: 2 if total.op == "dot" else 1]]
        self._hoist([*roots, *(root for store in loop.stores for root in store.roots)])
        states = self._states(loop.totals)
        outer, turn = scope, scope.fresh("turn")
        if loop.alarms:
            scope.line("# After an alarm, a second round takes the blocks that the first left out.")
            low, high = scope.assign(low, "low"), scope.assign(high, "high")
            outer = scope.nested("for _ in range(2):")
        body = outer.nested(f"for {turn} in range({low}, {high}):")
        if loop.alarms:
            # The clamp changes nothing, but Triton 3.6 stops carrying a value that only bounds an inner loop.
            turn = body.assign(f"tl.minimum(tl.maximum({turn}, {low}), {high})", "turn")
            turn = body.assign(f"tl.where({turn} < {self.turns}, {turn}, {turn} - {self.turns})", "turn")
        self._turn(body, turn, loop, states)
        for total, state in states.items():
            scope.names[total] = outer.names[total] = state[0 if total.op == "dot" else total.attr[1]].attr
        if loop.alarms:
            raised = values.FALSE
            for alarm in loop.alarms:
                raised |= alarm
            rest = f"{self._of_owned(outer, 'max', raised, values.FALSE)} > 0"
            outer.line(f"{low}, {high} = {high}, tl.where({rest}, {low} + {self.turns}, {high})")

    def _hoist(self, roots: Sequence[Expr]) -> None:
        """Triton leaves a load in its loop."""
        scope, waiting = self.scope, set[Expr]()
        for value in scope.pending(roots):
            moves = value.free & self.tile.streamed.free or value.op in ("reduce", "dot")
            if moves or not waiting.isdisjoint(value.children):
                waiting.add(value)
            elif value.op != "const":
                scope.value(value)
            if value.op == "dot" and self.plan.is_whole(depth := value.attr.over[0]):
                scope.operand(value.args[0], value.attr.dtype, depth, self.tile.owned)

    def _states(self, totals: Iterable[Expr]) -> States:
        scope, tile, shared = self.scope, self.tile, {}
        key = lambda total: (total.attr if total.op == "dot" else total.attr[0], total.args)
        for total in {key(total): total for total in totals}.values():
            along = [tile.owned, tile.held] if total.op == "dot" else [tile.owned]
            starts = REDUCERS["sum" if total.op == "dot" else total.attr[0]].identity(total.args)
            texts = [scope.spread(scope.value(each), 0, sum(var.free for var in along)) for each in starts]
            names = [scope.assign(text, "state") for text in texts]
            shared[key(total)] = [scope.named(name, like.dtype, *along) for name, like in zip(names, starts)]
        return {total: shared[key(total)] for total in totals}

    def _turn(self, body: Plane, turn: str, loop: TilePass, states: States) -> None:
        if not self.plan.group:
            body.span(self.axis, f"{turn} * {self.axis.block}")
        updates: dict[str, str] = {}
        shrinking: dict[Expr, Expr] = {}  # by peak: the factor for what was summed under its old value
        for total, peak in loop.totals.items():
            state = before = states[total]
            if state[0].attr in updates:
                continue
            if peak is not None:
                before = [state[0] * shrinking[peak]]
            if total.op == "dot":
                updates[state[0].attr] = self._multiply(body, turn, total, body.value(before[0]))
                continue
            reducer = REDUCERS[total.attr[0]]
            after = reducer.combine(before, reducer.merge(total.args, over_block))
            updates |= {old.attr: body.value(new) for old, new in zip(state, after)}
            if total in loop.totals.values():
                body.names[total] = updates[state[0].attr]
                shrinking[total] = values.apply("exp", state[0] - softmax_shift(total))
                body.approximate |= {shrinking[total]} if body.approximate else set()
        for store in loop.stores:
            if (start := body.starts[self.tile.held][1]) != "0":  # one of the programs that share the rows
                first = body.named(body.assign(f"{start} == 0", "m"), torch.bool)
                store = dataclasses.replace(store, mask=first if store.mask is None else first & store.mask)
            body.store(store, self.tile.owned.free | self.tile.streamed.free)
        for name, text in updates.items():
            body.line(f"{name} = {text}")

    def _multiply(self, body: Plane, turn: str, product: Expr, total: str) -> str:
        tile, group, dtype = self.tile, self.plan.group, product.attr.dtype
        steps: list[tuple[Var, Rewriter]] = [(tile.streamed, Rewriter())]
        if group:
            lane, number = Var(0, group, True), Var(1, self.axis.blocks, True)
            body.names[number] = turn
            body.span(BlockedAxis(lane, group), "0")
            starts = (number.index * self.axis.block + at for at in range(0, self.axis.block, group))
            steps = [(lane, Rewriter({tile.streamed: start + lane.index})) for start in starts]
        for over, placed in steps:
            other, operands = body.turned(over, tile.held), list(map(placed, product.args))
            for a, b in zip(operands[::2], operands[1::2]):
                pair = body.operand(a, dtype, over, tile.owned), other.operand(b, dtype, over, tile.held)
                total = body.assign(body.dot(*pair, total))
        return total
