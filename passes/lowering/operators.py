"""One operator's fate: claimed by a library, lowered, decomposed, or left to ATen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.steps import Call, leaves
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.decompose import can_decompose, decompose
from compilebackend.passes.lowering.registry import BY_NAME, LOWERINGS, LibraryWork, Unsupported, require
from compilebackend.torch_private.fakes import FakeTensor, real_tensors
from compilebackend.torch_private.operators import OpOverload, by_name, name_of, schema_of
from compilebackend.torch_private.tensors import is_zero_tensor
from compilebackend.torch_private.trees import tree_leaves

MAX_DECOMPOSITION_DEPTH = 8  # some decompositions are written in terms of each other


def is_plain(cx: Builder, fake: torch.Tensor) -> bool:
    """Whether a kernel can read and write such a tensor."""
    plain = fake.layout == torch.strided and not (fake.is_neg() or fake.is_nested or is_zero_tensor(fake))
    return plain and fake.dtype in values.DTYPES and cx.options.target(fake.device) is not None


def constant(cx: Builder, value: Any) -> Any:
    """The lowered form of something that no step computes."""
    if isinstance(value, torch.SymInt):
        return cx.symbols.size(value)
    require(not isinstance(value, (torch.SymFloat, torch.SymBool)), "a symbolic float in its decomposition")
    if not isinstance(value, torch.Tensor):
        return value
    real = value.constant if isinstance(value, FakeTensor) else value
    require(real is not None, "a tensor from outside the graph")
    if real.numel() == 1 and real.device.type == "cpu" and is_plain(cx, real):
        with real_tensors():
            number = real.item()
        with cx.on(real.device):
            return cx.compute(tuple(real.shape), real.dtype, lambda _: number)
    buffer = Buffer(cx.name("const"), *cx.meta(real))
    cx.graph.constants[buffer.name] = real
    if not is_plain(cx, real):
        cx.opaque.add(buffer)
    return Array.of(buffer)


@contextlib.contextmanager
def _describing(cx: Builder, op: OpOverload, fake_args: Sequence[Any], results: list[Any]) -> Iterator[None]:
    saved = cx.op, cx.fake_args, cx.outs, cx.device
    cx.op, cx.fake_args = op, fake_args
    cx.outs = [cx.meta(each) if isinstance(each, torch.Tensor) else None for each in results]
    cx.device = next((meta.device for meta in cx.outs if meta), cx.device)
    try:
        yield
    finally:
        cx.op, cx.fake_args, cx.outs, cx.device = saved


def _require_writable(cx: Builder, results: list[Any]) -> None:
    tensors = [each for each in results if isinstance(each, torch.Tensor)]
    for each in tensors:
        require(is_plain(cx, each), f"a result that kernels cannot write ({each.dtype}, {each.device.type})")
        require(all(map(cx.symbols.is_bound, each.shape)), "the size of its result depends on data")
    require(len({each.device for each in tensors}) < 2, "results on several devices")


def _why_not_lowered(op: OpOverload) -> str:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return "it draws from eager's random stream"
    return "no lowering"


def _on_device(cx: Builder, argument: Any) -> Any:
    """As in eager, a 0-d CPU tensor may meet tensors of any device."""
    if isinstance(argument, list):
        return [_on_device(cx, item) for item in argument]
    if not isinstance(argument, Array):
        return argument
    require(argument.buffer not in cx.opaque, f"an operand that kernels cannot read ({argument.dtype})")
    if argument.buffer.device == cx.device:
        return argument
    require(argument.buffer.device.type == "cpu" and not argument.shape, "operands on several devices")
    stage = cx.producers.get(argument.buffer)
    if stage is not None and stage.value.op == "const":
        return cx.compute((), argument.dtype, lambda _: stage.value)
    return cx.compute((), argument.dtype, cx.number(cx.host_number(argument)).at)


def _finish(cx: Builder, result: Any, meta: Meta | None, is_view: bool, made: set[Buffer]) -> Any:
    """A result that is no view gets a buffer of its own, which remembers eager's strides."""
    if meta is None or not isinstance(result, Array):
        return None if isinstance(result, Array) else result
    if result.shape != meta.shape:
        result = result.reshape(meta.shape)
    if is_view:
        return result
    if not (result.is_whole and result.buffer in made and result.dtype == meta.dtype):
        result = cx.compute(meta.shape, meta.dtype, result.at)
    made.discard(result.buffer)
    cx.eager_strides[result.buffer] = meta.strides
    return result


def lower_operator(cx: Builder, op: OpOverload, lowered: Any, fakes: Any, fake: Any, depth: int = 0) -> Any:
    """`lowered` and `fakes` are the `(args, kwargs)` in both forms, and `fake` is the result.

    Raises Unsupported if ATen has to run it, and the caller then undoes the steps that were added.
    """
    results = tree_leaves(fake)
    _require_writable(cx, results)
    start = len(cx.graph.steps)
    with _describing(cx, op, [*by_name(op, *fakes).values()], results):
        result = _routed(cx, op, lowered, fakes, depth)
        made = {
            b for s in cx.graph.steps[start:] for b in (s.produces if isinstance(s, Call) else [s.buffer])
        }
        is_view = op.is_view or schema_of(op).is_mutable or name_of(op) == "_unsafe_view"
        is_view = is_view or (cx.in_place and not depth and result.buffer.version > 0)
        parts = result if isinstance(fake, (list, tuple)) else [result]
        finished = (_finish(cx, each, meta, is_view, made) for each, meta in zip(parts, cx.outs))
        return _nested_like(fake, finished)


def _nested_like(fake: Any, items: Iterator[Any]) -> Any:
    return [_nested_like(each, items) for each in fake] if isinstance(fake, (list, tuple)) else next(items)


def _routed(cx: Builder, op: OpOverload, lowered: Any, fakes: Any, depth: int) -> Any:
    problem, own = Unsupported(_why_not_lowered(op)), cx.options.library(cx.device).get(op)
    for route in (own, LOWERINGS.get(op), BY_NAME.get(op.name())):
        if route is not None:
            undo = cx.checkpoint()
            try:
                return route(cx, *_on_device(cx, [*by_name(op, *lowered).values()]))
            except Unsupported as reason:
                undo()
                if isinstance(reason, LibraryWork):
                    raise
                problem = LibraryWork(str(reason)) if route is own else reason
    # A lowering that declines has a reason, which a decomposition would ignore.
    if op in LOWERINGS or not can_decompose(op) or depth >= MAX_DECOMPOSITION_DEPTH:
        raise problem
    return _decomposed(cx, op, lowered, fakes, depth)


def _decomposed(cx: Builder, op: OpOverload, lowered: Any, fakes: Any, depth: int) -> Any:
    buffers = [leaf.buffer for leaf in leaves(lowered) if isinstance(leaf, Array)]
    require(cx.opaque.isdisjoint(buffers), "an operand that kernels cannot read")

    def piece(inner: OpOverload, arguments: Any, examples: Any, result: Any) -> Any:
        try:
            return lower_operator(cx, inner, arguments, examples, result, depth + 1)
        except Unsupported as reason:
            raise Unsupported(f"it decomposes to {inner}: {reason}") from None

    was, cx.decomposing = cx.decomposing, True
    try:
        return decompose(op, lowered, fakes, piece, lambda value: constant(cx, value))
    finally:
        cx.decomposing = was
