"""Savings that show only after inlining: sums of one term, and stages that repeat an earlier one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import INNER
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import known_le
from compilebackend.passes.ir.steps import Call, Graph, Stage


def without_one_hot_sum(stage: Stage) -> Stage:
    """The sum over `r` of `where(r == k, v, 0)` is `v` if `k` is in range, as in the backward of a loss."""
    if stage.value.op != "reduce" or stage.value.attr[0] != "sum" or len(stage.inner) != 1:
        return stage
    (var,), term = stage.inner, stage.value.args[0]
    if term.op != "where" or term.args[0].op != "eq" or term.args[2].number != 0:
        return stage
    (position, chosen), value = term.args[0].args, term.args[1]
    fits = position.dtype == torch.int64 or (
        position.dtype == torch.int32 and known_le(var.extent, 2**31 - 1)
    )
    if not fits or position is not values.as_value(var.index, position.dtype):
        return stage
    if (chosen.free | value.free) & INNER:
        return stage
    inside = (chosen >= 0) & (chosen < values.as_value(var.extent, chosen.dtype))
    return dataclasses.replace(stage, inner=(), value=values.where(inside, value + 0, 0))


def share_repeated(graph: Graph[Stage]) -> Graph[Stage]:
    """Such as the attention mask that each layer of a model builds again."""
    private = {buffer.memory for buffer in graph.returned}
    for step in graph.steps:
        if isinstance(step, Call):
            private.update(each.memory for each in (step.writes if step.trusted else step.reads))
        elif not step.defines:
            private.add(step.buffer.memory)
    first: dict[Hashable, Buffer] = {}
    same = Renaming()
    steps: list[Stage | Call] = []
    for step in graph.steps:
        if isinstance(step, Stage):
            step = step.rewritten(Rewriter(visit=same.value)) if same.replaced else step
            buffer = step.buffer
            if step.defines and buffer not in private:
                layout = None if buffer in graph.flexible else buffer.strides
                key = step.value, step.outer, step.inner, buffer.dtype, buffer.device, layout
                if (earlier := first.setdefault(key, buffer)) is not buffer:
                    same.replaced[buffer] = earlier
                    continue
        steps.append(step)
    return same.graph(graph, steps)
