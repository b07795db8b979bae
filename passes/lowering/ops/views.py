"""Views, which cost nothing: each is a map of coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import ZERO
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.layouts import as_in_eager, eager_buffer, strided
from compilebackend.passes.lowering.registry import Unsupported, lowers, require


def wrap(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def from_end(position: Any, extent: Size) -> Size:
    """A negative position counts from the end."""
    require(isinstance(position, (int, sizes.Poly)), "a position known only at run time")
    if sizes.known_nonnegative(position):
        return position
    if sizes.known_le(position, -1):
        return position + extent
    text = sizes.render(position)
    wrapped = f"({text} + {sizes.render(extent)} if {text} < 0 else {text})"
    return sizes.symbol(wrapped, sizes.hint(position) % max(sizes.hint(extent), 1), -1)


def slice_start(start: Any, extent: Size) -> Size:
    return 0 if start is None else sizes.minimum(sizes.maximum(from_end(start, extent), 0), extent)


@lowers("alias detach lift_fresh alias_copy detach_copy prims::view_of")
def alias(cx: Builder, x: Array) -> Array:
    return x


@lowers("""view.default _unsafe_view _reshape_alias squeeze unsqueeze view_copy.default squeeze_copy
    unsqueeze_copy _reshape_copy prims::squeeze prims::split_dim prims::collapse_view prims::reshape""")
def reshape(cx: Builder, x: Array, *_: Any) -> Array:
    return x.reshape(cx.out.shape)


@lowers("expand expand_copy")
def expand(cx: Builder, x: Array, *_: Any) -> Array:
    return x.expand(cx.out.shape)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(cx: Builder, x: Array, shape: Any, dims: Sequence[int]) -> Array:
    return x.view(cx.out.shape, lambda at: [at[dim] for dim in dims])


@lowers("permute permute_copy prims::transpose")
def permute(cx: Builder, x: Array, order: Sequence[int]) -> Array:
    return x.permute([wrap(dim, x.rank) for dim in order])


@lowers("transpose.int t transpose_copy t_copy")
def transpose(cx: Builder, x: Array, first: int = 0, second: int = -1) -> Array:
    swap = {wrap(first, x.rank): wrap(second, x.rank), wrap(second, x.rank): wrap(first, x.rank)}
    return x.permute([swap.get(dim, dim) for dim in range(x.rank)])


@lowers("slice.Tensor slice_copy.Tensor")
def slice_(cx: Builder, x: Array, dim: int, start: Any, end: Any, step: Size) -> Array:
    dim = wrap(dim, x.rank)
    return x.narrow(dim, slice_start(start, x.shape[dim]), cx.out.shape[dim], step)


@lowers("select.int select_copy.int")
def select(cx: Builder, x: Array, dim: int, position: Size) -> Array:
    dim = wrap(dim, x.rank)
    start = from_end(position, x.shape[dim])
    # Tracing has checked a position against the size, unless either depends on data.
    unchecked = free_unbacked_symbols([cx.fake_args[2], cx.fake_args[0].size(dim)])
    require(not unchecked or (ZERO + start).within(x.shape[dim]), "a position that depends on data")
    return x.narrow(dim, start, 1).reshape(cx.out.shape)


@lowers("""split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes split_copy
    split_with_sizes_copy""")
def split(cx: Builder, x: Array, lengths: Any, dim: int) -> list[Array]:
    dim, start, pieces = wrap(dim, x.rank), sizes.product([0]), []
    for meta in cx.outs:
        pieces.append(x.narrow(dim, start, meta.shape[dim]))
        start = start + meta.shape[dim]
    return pieces


@lowers("unbind.int unbind_copy.int")
def unbind(cx: Builder, x: Array, dim: int) -> list[Array]:
    return [x.narrow(wrap(dim, x.rank), start, 1).reshape(meta.shape) for start, meta in enumerate(cx.outs)]


def diagonal_of(x: Array, length: Size, offset: int, first: int, second: int) -> Array:
    require(abs(offset) < 2**31, "an offset that would overflow an index")
    first, second = wrap(first, x.rank), wrap(second, x.rank)
    others = [dim for dim in range(x.rank) if dim not in (first, second)]
    moved = x.permute([*others, first, second])
    return moved.view(
        [*moved.shape[:-2], length], lambda at: [*at[:-1], at[-1] + max(-offset, 0), at[-1] + max(offset, 0)]
    )


@lowers("diagonal.default diagonal_copy")
def diagonal(cx: Builder, x: Array, offset: int, first: int, second: int) -> Array:
    return diagonal_of(x, cx.out.shape[-1], offset, first, second)


@lowers("unfold unfold_copy")
def unfold(cx: Builder, x: Array, dim: int, size: Size, step: Size) -> Array:
    dim = wrap(dim, x.rank)
    if not x.rank:
        return x.expand(cx.out.shape)
    return x.view(cx.out.shape, lambda at: replaced(at[:-1], dim, at[dim] * step + at[-1]))


def is_allocated_here(cx: Builder, buffer: Buffer) -> bool:
    """Only then is it known to begin where its storage does, which is where an offset counts from."""
    memory = buffer.memory
    outside = memory in cx.graph.inputs or memory.name in cx.graph.constants
    return not outside and buffer.storage is memory and memory not in cx.foreign


def strided_view(cx: Builder, buffer: Buffer, shape: Any, strides: Sequence[Size], start: Size) -> Array:
    view = strided(cx, buffer, buffer.dtype, shape, strides, start)
    require(view.coords[0].within(buffer.span), "a view that reaches beyond its base")
    return view


@lowers("as_strided as_strided_copy prims::as_strided")
def as_strided(cx: Builder, x: Array, shape: Any, strides: Sequence[Size], offset: Size | None) -> Array:
    view = Array(eager_buffer(cx, x.buffer), x.shape, x.coords)
    layout = view.layout()
    if layout is None or not (offset is None or is_allocated_here(cx, x.buffer)):
        raise Unsupported("an offset into a storage that the graph did not allocate")
    return strided_view(cx, view.buffer, cx.out.shape, strides, layout[1] if offset is None else offset)


@lowers("view.dtype")
def view_dtype(cx: Builder, x: Array, dtype: torch.dtype) -> Array:
    require(torch.bool not in (x.dtype, dtype) or x.dtype == dtype, "a view of other bytes as bool")
    view = as_in_eager(cx, x, cx.meta(cx.fake_args[0]).strides).array
    layout = view.layout()
    start = None if layout is None else sizes.exact_div(layout[1] * x.dtype.itemsize, dtype.itemsize)
    if start is None or dtype not in values.DTYPES:
        raise Unsupported("a misaligned view as another dtype")
    return strided(cx, view.buffer, dtype, cx.out.shape, cx.out.strides, start)
