"""The libraries' fused attention, forward and backward, on operands in whatever layout it can read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Binding, Call, Strided, leaves
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.calls import exposed, name_value
from compilebackend.passes.lowering.layouts import readable
from compilebackend.passes.lowering.registry import overloads
from compilebackend.torch_private.fakes import FakeTensorMode, real_tensors
from compilebackend.torch_private.operators import OpOverload, as_called, by_name, name_of
from compilebackend.torch_private.trees import tree_map

GPU_ALIGNMENT = 16  # bytes: the fused kernels load this much at a time, from the start of every row

OPERATORS = frozenset(
    op
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
    for op in overloads(f"_scaled_dot_product_{kind}{direction}.default")
)
_BY_HEAD = ("query", "key", "value")
# The libraries copy these into `by_token` themselves, where a kernel of ours could have written them so.
_BY_TOKEN = ("grad_out", "grad_out_")


def by_token(shape: Sequence[Size]) -> tuple[Size, ...]:
    """Strides of (batch, head, token, feature) with which splitting and merging heads moves nothing."""
    return sizes.dense_strides(shape, (0, 2, 1, 3))


def heads(cx: Builder, x: Array) -> Strided:
    """Any strides serve if features are adjacent and, on a GPU, every row is aligned."""
    on_gpu = x.buffer.device.type != "cpu"
    alignment = GPU_ALIGNMENT // x.dtype.itemsize if on_gpu else 1

    def has_whole_rows(strides: Sequence[Size]) -> bool:
        aligned = all(sizes.exact_div(step, alignment) is not None for step in strides[:-1])
        distinct = not on_gpu or 0 not in strides
        return strides[-1] == 1 and sizes.known_le(x.shape[-1], strides[-2]) and aligned and distinct

    return readable(cx, x, by_token(x.shape), has_whole_rows, alignment)


def add_attention(cx: Builder, node: torch.fx.Node, lowered: Any, fakes: Any) -> Any:
    """`lowered` and `fakes` are the node's `(args, kwargs)` in both forms."""
    op: Any = node.target
    given = by_name(op, *fakes)
    operands = {
        name: _operand(cx, op, name, each, given[name]) for name, each in by_name(op, *lowered).items()
    }
    bindings: list[Binding] = []
    results, value = name_value(cx, node.meta["val"], bindings)
    if any(_is_reordered(cx, operands[name], given[name]) for name in _BY_HEAD):
        _follow_operands(cx, op, operands, results)
    draws = "backward" not in name_of(op) and given["dropout_p"] != 0
    args, kwargs = as_called(op, operands)
    ordered = draws or bool(bindings)
    cx.graph.steps.append(Call(op, args, kwargs, results, cx.origin, ordered=ordered, bindings=(*bindings,)))
    return value


def _operand(cx: Builder, op: OpOverload, name: str, value: Any, fake: Any) -> Any:
    if not isinstance(value, Array) or value.buffer in cx.opaque or value.rank != 4:
        return exposed(cx, value, fake, shared=False)
    alignment = 1 if value.buffer.device.type == "cpu" else GPU_ALIGNMENT // value.dtype.itemsize
    # Rows of another length are aligned only as eager padded them.
    if sizes.exact_div(value.shape[-1], alignment) is not None and 0 not in value.shape:
        if name in _BY_HEAD or name == "out" or (name in _BY_TOKEN and "cudnn" in name_of(op)):
            return heads(cx, value)
        if name in _BY_TOKEN:
            return readable(cx, value, by_token(value.shape), alignment=alignment)
    return readable(cx, value, cx.meta(fake).strides, alignment=alignment if "attn" in name else 1)


def _is_reordered(cx: Builder, operand: Strided, fake: torch.Tensor) -> bool:
    return operand.strides is not None and operand.strides != cx.meta(fake).strides


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode()


def _follow_operands(cx: Builder, op: OpOverload, operands: dict[str, Any], results: list[Any]) -> None:
    """Some results are laid out like an operand, which differs by library and version, so torch is asked."""

    def example(leaf: Any) -> Any:
        if not isinstance(leaf, Strided):
            return sizes.hint(leaf) if isinstance(leaf, sizes.Poly) else leaf
        shape, strides = ([*map(sizes.hint, each)] for each in (leaf.array.shape, leaf.final_strides))
        return torch.empty_strided(shape, strides, dtype=leaf.array.dtype, device=leaf.array.buffer.device)

    with real_tensors(), _fake_mode(), torch.no_grad():
        examples = tree_map(example, operands, is_leaf=lambda leaf: isinstance(leaf, tuple))
        args, kwargs = as_called(op, examples)
        found = op(*args, **kwargs)
    count = 3 if "backward" in name_of(op) else 1
    for buffer, fake in zip(leaves(results[:count]), found):
        if isinstance(buffer, Buffer):
            cx.eager_strides[buffer] = buffer.strides
            buffer.strides = sizes.dense_strides(buffer.shape, sizes.stride_order(fake.stride()))
