"""Writes the equal parts of a concatenation straight into their places, so that they can share their work."""

from __future__ import annotations

import dataclasses

from compilebackend.passes.ir.arrays import replaced
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import exact_div
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.ir.values import Expr, postorder


def write_pieces(graph: Graph[Stage]) -> Graph[Stage]:
    """A stage that selects among its parts would compute all of them at each element."""
    whole = [step for step in graph.steps if isinstance(step, Stage) and step.defines and not step.inner]
    computed = {each.buffer for each in whole if each.value.args and each.buffer not in graph.stored}
    cut: dict[Stage | Call, list[Stage]] = {}
    for stage in whole:
        pieces = _pieces(stage) if stage.buffer in graph.stored else []
        if any(v.op == "read" and v.buffer in computed for v in postorder(each.value for each in pieces)):
            cut[stage] = pieces
    steps = [piece for step in graph.steps for piece in cut.get(step, [step])]  # type: ignore[list-item]
    settled = {pieces[0].buffer for pieces in cut.values()}
    return dataclasses.replace(graph, steps=steps, flexible=graph.flexible - settled)  # type: ignore[arg-type]


def _conditions(value: Expr) -> list[Expr]:
    found = []
    while value.op == "where" and value.args[0].op == "nonneg":
        found.append(value.args[0])
        value = value.args[2]
    return found[::-1]


def _pieces(stage: Stage) -> list[Stage]:
    """Empty unless it selects by position among parts of one length."""
    conditions = _conditions(stage.value)
    var = next((each for each in stage.outer if conditions and each.free == conditions[0].free), None)
    if var is None or (length := exact_div(var.extent, len(conditions) + 1)) is None:
        return []
    if any(each.index is not var.index - length * (at + 1) for at, each in enumerate(conditions)):
        return []
    within = Var(var.slot, length, False)
    outer = tuple(replaced(stage.outer, var.slot, within))
    rewriters = (Rewriter({var: within.index + length * at}) for at in range(len(conditions) + 1))
    return [dataclasses.replace(stage.rewritten(each), outer=outer, defines=False) for each in rewriters]
