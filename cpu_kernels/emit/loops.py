"""The loop along one axis, and the stores at its points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from compilebackend.cpu_kernels.emit.points import Frame, Point
from compilebackend.cpu_kernels.llvm import arithmetic, memory
from compilebackend.cpu_kernels.llvm.code import Int, State, Value, constant, i64, vector
from compilebackend.cpu_kernels.llvm.memory import Place
from compilebackend.cpu_kernels.plan import caches
from compilebackend.cpu_kernels.plan.caches import Prefetch
from compilebackend.cpu_kernels.plan.cases import INSIDE, LoopCase
from compilebackend.cpu_kernels.plan.costs import separates
from compilebackend.cpu_kernels.plan.interleaving import store_groups
from compilebackend.cpu_kernels.plan.planner import LoopPlan
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.nests import Store
from compilebackend.passes.ir.values import compute_dtype

Points = list[Point]  # the points that run together
Body = Callable[[Points, State], State]
Resize = Callable[[State, int], State]  # gives the state another number of lanes


class Loops:
    def __init__(self, frame: Frame, plan: LoopPlan) -> None:
        self.frame, self.code, self.plan, self.nest = frame, frame.code, plan, plan.nest
        self.group: Int = 0  # of partial sums

    def span(
        self, tile: Points, var: Var, start: Int, stop: Int, state: State, body: Body,
        resize: Resize = lambda state, _: state, cases: Sequence[LoopCase] = (),
    ) -> State:  # fmt: skip
        """From a multiple of the axis's step to another, or to its end.

        Along the vector axis, single registers finish what is too short for a whole vector.
        """
        code, plan = self.code, self.plan
        step = plan.step(var)
        if var is not plan.axis:
            copies = lambda at: [p.at(var, code.integer("add", at, n)) for p in tile for n in range(step)]
            return code.loop(start, stop, step, state, lambda at, carried: body(copies(at), carried))
        divides = lambda count: isinstance(var.extent, int) and var.extent % count == 0

        def whole(first: Int, last: Int, state: State, case: LoopCase | None = None) -> State:
            points = lambda at: [self._assuming(case, point.at(var, at, step)) for point in tile]
            run = lambda at, carried: body(points(at), carried)
            return resize(code.loop(first, last, step, resize(state, step), run), plan.lanes)

        def single(at: Int, carried: State) -> State:
            return body([self.register(point, var, at, stop) for point in tile], carried)

        if cases:
            stretches = [self._stretch(case, tile[0].at(var, 0), start, stop) for case in cases]
            for case, stretch in zip(cases, stretches):
                state = whole(*stretch, state, case)
            skip = functools.partial(self._past, stretches)
            return code.loop(skip(start), stop, plan.lanes, state, single, skip)
        middle = stop if divides(step) else code.integer("@smax", code.integer("and", stop, -step), start)
        if not isinstance(var.extent, int) or var.extent >= step:
            state = whole(start, middle, state)
        return state if divides(step) else code.loop(middle, stop, plan.lanes, state, single)

    def register(self, point: Point, var: Var, at: Int, stop: Int) -> Point:
        """One register of points along `var`, which may reach beyond `stop`."""
        lanes = self.plan.lanes
        whole = isinstance(var.extent, int) and var.extent % lanes == 0
        return point.at(
            var, at, lanes, None if whole else self._first_lanes(self.code.integer("sub", stop, at))
        )

    def _first_lanes(self, count: Int) -> Value | None:
        lanes = range(self.plan.lanes)
        if isinstance(count, int):
            return None if count >= len(lanes) else vector((lane < count for lane in lanes), "i1")
        count = i64(self.code.integer("@smin", count, len(lanes)))
        return self.code.op("icmp slt", vector(lanes, "i32"), self.code.convert("trunc", count, "i32"))

    def _assuming(self, case: LoopCase | None, point: Point) -> Point:
        if case is not None:
            point.known[INSIDE] = self.code.pinned(constant(1, "i1"))
            simpler = {old: functools.partial(Point.value, root=new) for old, new in case.simpler.items()}
            point.sources = {**simpler, **point.sources}
        return point

    def _stretch(self, case: LoopCase, origin: Point, start: Int, stop: Int) -> tuple[Int, Int]:
        """The whole vectors between `start` and `stop` that lie within the case."""
        code, plan, integer = self.code, self.plan, self.code.integer
        assert plan.axis is not None
        for index in case.holds:
            first, slope = origin.position(index), self.frame.size(index.factor(plan.axis))
            assert isinstance(slope, int)
            if slope > 0:
                start = integer(
                    "@smax", start, code.ceil_div(integer("@smax", integer("sub", 0, first), 0), slope)
                )
            elif slope < 0:
                reach = integer("@smax", integer("sub", first, slope), 0)
                stop = integer("@smin", stop, integer("udiv", reach, -slope))
            else:
                stop = code.select(code.op("icmp sge", i64(first), i64(0)), i64(stop), i64(0))
        alignment = plan.lanes if plan.streaming_points is None else min(plan.width, memory.LINE_BYTES // 4)
        start = integer("and", integer("add", start, alignment - 1), -alignment)
        length = integer("and", integer("@smax", integer("sub", stop, start), 0), -plan.width)
        return start, integer("add", start, length)

    def _past(self, stretches: Sequence[tuple[Int, Int]], at: Int) -> Int:
        """The first position from `at` on that is in none of them. They may adjoin in any order."""
        for first, last in [*stretches] * len(stretches):
            if isinstance(at, int) and isinstance(first, int):
                at = last if at == first else at
            else:
                at = self.code.select(self.code.op("icmp eq", i64(at), i64(first)), i64(last), i64(at))
        return at

    def prefetch(self, tile: Points, wanted: Sequence[Prefetch]) -> None:
        if tile[0].lanes == self.plan.width:
            pairs = ((point.place(*each), each.buffer.dtype.itemsize) for point in tile for each in wanted)
            for place, itemsize in dict.fromkeys(pairs):
                memory.prefetch(self.code, place.pointer, place.lanes * itemsize)

    def target(self, point: Point, store: Store) -> Place:
        place = point.place(store.buffer, store.index)
        if store.mode != "partial":
            return place
        row = self.code.integer("mul", self.group, self.frame.size(store.buffer.strides[0]))
        return place._replace(pointer=self.code.offset(place.pointer, place.element, row))

    def write(self, tile: Points, stores: Sequence[Store]) -> None:
        # A store may overwrite what another still has to load.
        for point in tile:
            for root in (root for store in stores for root in store.roots):
                point.value(root)
        for point in tile:
            for first, *others in store_groups(stores, point.axis):
                if others:
                    dtype = first.buffer.dtype
                    parts = [point.encoded(self._stored(point, each), dtype) for each in (first, *others)]
                    memory.store_interleaved(self.code, self.target(point, first), parts, point.active)
                else:
                    self._store(point, first)

    def _stored(self, point: Point, store: Store) -> Value:
        value = point.value(store.value)
        return arithmetic.cast(self.code, value, store.value.dtype, compute_dtype(store.buffer.dtype))

    def _store(self, point: Point, store: Store) -> None:
        code, dtype, place = self.code, store.buffer.dtype, self.target(point, store)
        value = self._stored(point, store)
        mask = None if store.mask is None else point.value(store.mask)
        if (
            point.axis is not None
            and (store.inner or not point.axis.inner)
            and not separates(store, point.axis)
        ):
            return memory.add_colliding(code, place, value, code.both(mask, point.active))
        if store.mode != "set":
            op = "add" if store.mode == "partial" else store.mode
            old = point.load(place, dtype, mask, pure=False)
            value = arithmetic.operate(code, op, compute_dtype(dtype), old, value)
        point.store(
            place, dtype, value, mask, self._streams(store) if point.lanes == self.plan.width else None
        )

    def _streams(self, store: Store) -> Value | None:
        """Whether it passes the caches by."""
        code, frame, nest, least = self.code, self.frame, self.nest, self.plan.streaming_points
        if least is None or not caches.can_stream(nest, store):
            return None
        streams = code.op("icmp sge", i64(frame.size(nest.outer_size * nest.inner_size)), i64(least))
        for load in nest.loads:
            if load.index is store.index:  # the program may give both the same memory, which is then in cache
                apart = code.op("icmp ne", frame.pointer(load.buffer), frame.pointer(store.buffer))
                streams = code.op("and", streams, apart)
        return streams
