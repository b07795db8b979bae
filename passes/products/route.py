"""Decides who computes each product that is left: a reduction, the device's own routine, or its library."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.products import Matmul, as_array
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder, Meta, Options
from compilebackend.passes.lowering.layouts import matrix, readable
from compilebackend.passes.lowering.ops.linear import as_reduction, is_small

aten = torch.ops.aten


def route_products(graph: Graph[Stage], options: Options) -> Graph[Stage]:
    if not any(map(Matmul.of, graph.steps)):
        return graph
    cx = Builder.continuing(graph, options)
    for step in graph.steps:
        if matmul := Matmul.of(step):
            cx.device, cx.origin = matmul.stage.buffer.device, matmul.stage.origins[-1]
            _route(cx, matmul)
        else:
            cx.replay(step)
    return cx.graph


def _route(cx: Builder, matmul: Matmul) -> None:
    (a, b), stage = matmul.operands, matmul.stage
    if is_small(cx, a, b):
        sums = as_reduction(cx, a, b)
    elif (sums := cx.target.multiply(cx, matmul)) is None:
        if bias := _bias(matmul):  # the library adds it on the way out
            stage = dataclasses.replace(stage, value=matmul.dot)
            matmul = Matmul(stage, matmul.dot)
        sums = _by_library(cx, a, b, bias)
    last, buffer = cx.graph.steps[-1], stage.buffer
    like = sums.is_whole and (sums.buffer.shape, sums.buffer.strides, sums.dtype) == (
        buffer.shape,
        buffer.strides,
        buffer.dtype,
    )
    if isinstance(last, Call) and last.results is sums.buffer and like and _bare(stage.value) is matmul.dot:
        cx.graph.steps[-1] = dataclasses.replace(last, results=buffer)
    else:
        cx.add(matmul.finished(sums.at(identity(buffer.shape))))


def _bare(value: Expr) -> Expr:
    """Without what a store does anyway."""
    return _bare(value.args[0]) if value.op in ("exact", "round") else value


def _bias(matmul: Matmul) -> Array | None:
    value, (*rest, column) = _bare(matmul.stage.value), matmul.stage.outer
    if value.op != "add" or value.args[0] is not matmul.dot or len(rest) != 1:
        return None
    read = value.args[1]
    plain = read.op == "read" and not read.children and read.buffer.dtype == matmul.dtype
    return as_array(read, [column]) if plain and read.free == column.free else None


def _by_library(cx: Builder, a: Array, b: Array, bias: Array | None) -> Array:
    shape = (*a.shape[:-1], b.shape[-1])
    if a.rank > 3:
        a, b = (x.reshape([sizes.product(shape[:-2]), *x.shape[-2:]]) for x in (a, b))
    op = aten.addmm.default if bias else aten.mm.default if a.rank == 2 else aten.bmm.default
    operands: list[Any] = [*([readable(cx, bias, [1])] if bias else []), matrix(cx, a), matrix(cx, b)]
    dtype = a.dtype
    if cx.origin.operator == str(aten.bmm.dtype):  # few devices have it, so only where it was asked for
        op, dtype = aten.bmm.dtype, torch.float32
        operands.append(dtype)
    flat = (*a.shape[:-1], b.shape[-1])
    return cx.call(op, operands, Meta(flat, sizes.dense_strides(flat), dtype, cx.device)).reshape(shape)
