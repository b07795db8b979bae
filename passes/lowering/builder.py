"""The graph under construction, and the vocabulary in which lowerings are written."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir import reducers, sizes, values
from compilebackend.passes.ir.arrays import Array, identity, replaced
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var, as_index, axes, bound_axes
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Poly, Size
from compilebackend.passes.ir.steps import Call, Graph, Stage, Strided, Variable
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.exact_sums import in_any_order
from compilebackend.passes.lowering.registry import Lowering, Unsupported
from compilebackend.passes.lowering.symbolic import Symbols
from compilebackend.passes.target import Target

UNROLL_LIMIT = 8  # elements: a reduction this short is cheaper as straight-line code, and then fuses freely
UNROLL_ALWAYS = 4  # elements; a longer one also needs results enough to fill a vector, namely:
MIN_UNROLLED_RESULTS = 16

_SUMMING = ("sum", "welford", "softmax")

Body = Callable[[list[Index]], Any]


class Meta(NamedTuple):
    """What eager returns."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Options:
    target: Callable[[torch.device], Target | None]  # None where no code can be generated
    library: Callable[[torch.device], Mapping[Any, Lowering]]  # a device's own routes, tried first
    compile_subgraph: Callable[[torch.fx.GraphModule], Any]
    on_error: Callable[[Origin, Exception], None]  # an internal error; if it returns, ATen runs the operator
    rounds_all: bool = False  # every stage is `exact`, so that no fusion changes a bit


class Builder:
    def __init__(self, options: Options, graph: Graph[Stage] | None = None) -> None:
        self.options, self.symbols = options, Symbols()
        self.graph: Graph[Stage] = graph or Graph([], [], {}, [], [], set(), set(), set(), set())
        self.original: Sequence[Stage | Call] = ()  # the steps of a graph that is being built again
        self.producers: dict[Buffer, Stage] = {}
        self.eager_strides = self.graph.eager_strides
        self.opaque = self.graph.opaque
        self.foreign: set[Buffer] = set()  # results of calls that may begin anywhere in their storage
        self.memo: dict[Any, Any] = {}  # for lowerings that share work between operators
        self._versions: dict[Buffer, int] = {}
        self._latest: dict[tuple[Buffer, int], Buffer] = {}
        self._first: dict[Buffer, Buffer] = {}
        self._numbers = itertools.count()
        # The operator being lowered:
        self.origin = Origin("aten.none", "")
        self.op: Any = None
        self.fake_args: Sequence[Any] = ()
        self.outs: list[Any] = []
        self.device = torch.device("cpu")
        self.decomposing = False
        self.exact = False  # its results feed a decision: see rewrites/aten/decisions.py
        self.node: torch.fx.Node | None = None  # of the graph, which may be decomposing into it
        self.in_place = False  # the first argument is dead, and would be overwritten with the result

    @staticmethod
    def continuing(graph: Graph[Stage], options: Options) -> Builder:
        """For a pass that builds the graph again, from steps that it makes or passes to `replay`."""
        cx = Builder(
            options, dataclasses.replace(graph, steps=[], stored={*graph.stored}, flexible={*graph.flexible})
        )
        cx.original = graph.steps
        return cx

    def replay(self, step: Stage | Call) -> None:
        self._versions.update((buffer.memory, buffer.version) for buffer in step.writes)
        if isinstance(step, Stage):
            self.add(step)
        else:
            self.graph.steps.append(step)

    @property
    def out(self) -> Meta:
        return self.outs[0]

    @property
    def target(self) -> Target:
        target = self.options.target(self.device)
        assert target is not None
        return target

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        usual, self.device = self.device, device
        try:
            yield
        finally:
            self.device = usual

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def meta(self, fake: torch.Tensor) -> Meta:
        shape = self.symbols.sizes(fake.shape)
        strided = fake.layout == torch.strided
        strides = self.symbols.sizes(fake.stride()) if strided else sizes.dense_strides(shape)
        return Meta(shape, strides, fake.dtype, fake.device)

    def buffer(
        self, shape: Sequence[Size], dtype: torch.dtype, strides: Sequence[Size] | None = None
    ) -> Buffer:
        """With no `strides`, its users and then the scheduler choose them."""
        layout = sizes.dense_strides(shape) if strides is None else tuple(strides)
        buffer = Buffer(self.name("b"), tuple(shape), layout, dtype, self.device)
        if strides is None:
            self.graph.flexible.add(buffer)
        return buffer

    def value(self, operand: Any, dtype: torch.dtype, at: Sequence[Index] = ()) -> Expr:
        """An Array's element or any kind of number, converted to `dtype`."""
        if isinstance(operand, Array):
            return values.cast(operand.at(at), dtype)
        if isinstance(operand, Variable):
            return values.cast(self.number(operand).at(()), dtype)
        if isinstance(operand, (bool, int, float, Poly, Index, Expr)):
            return values.as_value(operand, dtype)
        raise Unsupported(f"an argument of type {type(operand).__name__}")

    def number(self, variable: Variable) -> Array:
        """A run-time number as a 0-d array."""
        if variable.dtype is None:
            raise Unsupported("an argument that is no number")
        if (key := (variable, self.device)) not in self.memo:
            passed = torch.float64 if variable.dtype.is_floating_point else torch.int64
            self.memo[key] = self.compute((), variable.dtype, lambda _: values.scalar(variable.name, passed))
        return self.memo[key]

    def add(self, stage: Stage) -> Array:
        if (self.exact or self.options.rounds_all) and not stage.inner and stage.mode == "set":
            stage = dataclasses.replace(stage, value=values.exact(stage.value, stage.buffer.dtype))
        self.graph.steps.append(stage)
        if stage.defines:
            self.producers[stage.buffer] = stage
        return Array.of(stage.buffer)

    def compute(self, shape: Sequence[Size], dtype: torch.dtype, body: Body) -> Array:
        """A new array whose element at each position is `body(position)`."""
        at = identity(shape)
        value = values.const(0, dtype) if 0 in shape else self.value(body(list(at)), dtype)
        return self.add(Stage(self.buffer(shape, dtype), axes(shape), (), at, value, (self.origin,)))

    def result(self, body: Body, position: int = 0) -> Array:
        """`compute`, with the shape and dtype of one of the operator's results."""
        return self.compute(self.outs[position].shape, self.outs[position].dtype, body)

    def copy(self, array: Array, strides: Sequence[Size] | None = None) -> Array:
        """On its own device. With `strides`, it exists in memory."""
        with self.on(array.buffer.device):
            copy = self.compute(array.shape, array.dtype, array.at)
        if strides is not None:
            self.fix(copy.buffer, strides)
        return copy

    def reduce(
        self,
        reducer: str,
        shape: Sequence[Size],
        dims: Iterable[int],
        state: Body,
        unroll: int = UNROLL_LIMIT,
    ) -> list[Array]:
        """Reduces `state(position)` over `dims`, which keep a size of 1. Gives each part of the result."""
        dims = sorted(dims)
        kept = [1 if dim in dims else extent for dim, extent in enumerate(shape)]
        inner = axes([shape[dim] for dim in dims], inner=True)
        at = list(identity(kept))
        for dim, var in zip(dims, inner):
            at[dim] = var.index
        parts = state(at)
        parts = [parts] if isinstance(parts, Expr) else parts
        count = sizes.product(var.extent for var in inner)
        if sizes.hint(sizes.product(kept)) < MIN_UNROLLED_RESULTS:
            unroll = UNROLL_ALWAYS
        if count == 0:
            results, inner = reducers.REDUCERS[reducer].identity(parts), ()
        elif self.target.invariant and reducer in _SUMMING and parts[0].dtype.is_floating_point:

            def over(name: str, value: Expr) -> Expr:
                total = values.reduce(name, [value])
                stage = Stage(
                    self.buffer(kept, total.dtype), axes(kept), inner, at_kept, total, (self.origin,)
                )
                return self.add(stage).at(at_kept)

            at_kept = identity(kept)
            merging = in_any_order(over, self.value(count, torch.float64))
            results, inner = reducers.REDUCERS[reducer].merge(parts, merging), ()
        elif isinstance(count, int) and count <= unroll:
            results, inner = _unrolled(reducer, parts, inner), ()
        else:
            results = [values.reduce(reducer, parts, which) for which in range(len(parts))]
        loops = axes(kept), inner, identity(kept)
        return [self.add(Stage(self.buffer(kept, v.dtype), *loops, v, (self.origin,))) for v in results]

    def sum(self, shape: Sequence[Size], dims: Iterable[int], body: Body) -> Array:
        return self.reduce("sum", shape, dims, body)[0]

    def matmul(
        self,
        a: Array,
        b: Array,
        dtype: torch.dtype,
        strides: Sequence[Size] | None = None,
        bias: Array | None = None,
    ) -> Array:
        """Of matrices with the same batch dimensions. A later pass decides what computes it."""
        shape, (depth,) = (*a.shape[:-1], b.shape[-1]), bound_axes(a.shape[-1:])
        *batch, row, column = at = identity(shape)
        value = values.dot(
            a.at([*batch, row, depth.index]), b.at([*batch, depth.index, column]), [depth], a.dtype
        )
        buffer = self.buffer(shape, dtype, strides or sizes.dense_strides(shape))
        return self.add(
            Stage(buffer, axes(shape), (), at, value + bias.at(at) if bias else value, (self.origin,))
        )

    def scan(self, reducer: str, shape: Sequence[Size], dim: int, dtype: torch.dtype, body: Body) -> Array:
        if not shape or shape[dim] in (0, 1):
            return self.compute(shape, dtype, body)
        along, outer = Var(0, shape[dim], True), axes(replaced(shape, dim, 1))
        at = replaced([var.index for var in outer], dim, along.index)
        value = values.scan(reducer, self.value(body(at), dtype))
        buffer = self.buffer(shape, dtype, sizes.dense_strides(shape))
        return self.add(Stage(buffer, outer, (along,), tuple(at), value, (self.origin,), defines=False))

    def current(self, array: Array) -> Array:
        """The same view of the memory as it is now, after any mutations."""
        buffer = array.buffer
        if (version := self._versions.get(buffer.memory, 0)) == buffer.version:
            return array
        buffer = self._first.get(buffer, buffer)  # so that every route to a version finds the same one
        if (buffer, version) not in self._latest:
            newer = dataclasses.replace(buffer, base=buffer.storage, version=version)
            self._latest[buffer, version], self._first[newer] = newer, buffer
            if buffer in self.opaque:
                self.opaque.add(newer)
        return Array(self._latest[buffer, version], array.shape, array.coords)

    def mutated(self, array: Array) -> Array:
        """The next version of the memory, which the caller goes on to write."""
        self.fix(array.buffer)
        self._versions[array.buffer.memory] = self._versions.get(array.buffer.memory, 0) + 1
        return self.current(array)

    def write(self, into: Array, body: Body) -> Array:
        """Overwrites a view with `body(position)`."""
        at = list(identity(into.shape))
        value = self.value(body(at), into.dtype)
        if value is into.at(at):  # the write-back of a view that was updated in place
            return into
        into = self.mutated(into)
        coords = into.locate(at)
        self.add(Stage(into.buffer, axes(into.shape), (), coords, value, (self.origin,), defines=False))
        return into

    def scatter(self, into: Array, shape: Sequence[Size], mode: str, body: Body) -> Array:
        """At each position of `shape`, `body` gives coordinates in `into`, a value and a mask."""
        if 0 in shape:
            return into
        coords, value, mask = body(list(identity(shape)))
        value, mask = self.value(value, into.dtype), None if mask is values.TRUE else mask
        into = self.mutated(into)
        stage = Stage(into.buffer, axes(shape), (), into.locate(coords), value, (self.origin,))
        self.add(dataclasses.replace(stage, defines=False, mask=mask, mode=mode, scatters=True))
        return into

    def fix(self, buffer: Buffer, strides: Sequence[Size] | None = None) -> None:
        """Makes the buffer exist in memory, with `strides` if it is still flexible."""
        self.graph.stored.add(buffer.storage)
        if buffer in self.graph.flexible:
            self.graph.flexible.remove(buffer)
            usual = self.eager_strides.get(buffer, buffer.strides)
            buffer.strides = usual if strides is None else tuple(strides)

    def call(self, target: Any, args: Sequence[Any], results: Any, **details: Any) -> Any:
        """A library call. Array arguments must be Strided; each Meta in `results` becomes an Array."""
        wanted = results if isinstance(results, list) else [results]
        buffers = [None if meta is None else Buffer(self.name("b"), *meta) for meta in wanted]
        arrays = [None if buffer is None else Array.of(buffer) for buffer in buffers]
        several = isinstance(results, list)
        kwargs = details.pop("kwargs", {})
        call = Call(target, tuple(args), kwargs, buffers if several else buffers[0], self.origin, **details)
        self.graph.steps.append(call)
        return arrays if several else arrays[0]

    def empty(self, meta: Meta) -> Array:
        """A tensor that ATen allocates, for a call that reads only its layout."""
        options = {"dtype": meta.dtype, "device": meta.device}
        return self.call(
            torch.ops.aten.empty_strided.default, (meta.shape, meta.strides), meta, kwargs=options
        )

    def host_number(self, array: Array) -> Variable:
        """The value of a 0-d CPU tensor."""
        if array not in self.memo:
            self.fix(array.buffer)
            kind = values.kind_of(array.dtype)
            dtype = torch.float64 if kind == "f" else torch.bool if kind == "b" else torch.int64
            number = self.memo[array] = Variable(self.name("v"), dtype)
            self.graph.steps.append(Call(torch.Tensor.item, (Strided(array),), {}, number, self.origin))
        return self.memo[array]

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that undoes the steps added from now on."""
        steps, memo, versions = len(self.graph.steps), len(self.memo), dict(self._versions)

        def undo() -> None:
            del self.graph.steps[steps:]
            while len(self.memo) > memo:
                self.memo.popitem()
            self._versions = versions

        return undo


def _unrolled(reducer: str, state: Sequence[Expr], inner: Sequence[Var]) -> Sequence[Expr]:
    points = itertools.product(*(range(sizes.hint(var.extent)) for var in inner))
    copies = [Rewriter(dict(zip(inner, map(as_index, point)))) for point in points]

    def over(name: str, value: Expr) -> Expr:
        start = [reducers.neutral(name, value.dtype)] * (name == "sum")  # eager's sum of -0.0 is 0.0
        join = functools.partial(values.apply, reducers.PRIMITIVES[name])
        return functools.reduce(join, start + [copy(value) for copy in copies])

    return reducers.REDUCERS[reducer].merge(state, over)
