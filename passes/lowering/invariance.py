"""Names the operators of a lowered graph that cannot promise a row the same bits in every batch."""

from __future__ import annotations

from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.ir.steps import CONTROL_FLOW, Call, Graph, Stage

# Calls that compute nothing, or whose graphs are compiled with the same promise.
_HARMLESS = {
    *CONTROL_FLOW,
    *"""
    _to_copy copy copy_ clone cat stack index index_select gather masked_select repeat_interleave view reshape
    as_strided view_as_real view_as_complex empty empty_like empty_strided new_empty new_empty_strided full
    zeros ones sort topk kthvalue median getitem wait_tensor all_gather_into_tensor broadcast
    """.split(),  # noqa: SIM905
}


def warn_of_varying(graph: Graph[Stage]) -> None:
    for step in graph.steps:
        origin = step.origins[-1]
        if cause := _cause(step, origin.operator.split(".")[1]):
            message = f"batch_invariant does not hold for {origin.operator} ({origin.line}): {cause}."
            warn_once((__name__, origin.operator), message)


def _cause(step: Stage | Call, name: str) -> str | None:
    made = [*step.writes, *(step.produces if isinstance(step, Call) else ())]
    if not any(each.dtype.is_floating_point or each.dtype.is_complex for each in made):
        return None
    if "convolution" in name:
        return "its algorithm is chosen by size"
    if "philox" in name or (isinstance(step, Call) and name.startswith(("rand", "bernoulli", "normal"))):
        return "it draws random numbers by position"
    if isinstance(step, Call):
        return None if name in _HARMLESS else "cb does not generate its code"
    kind = step.value.attr if step.value.op == "scan" else step.value.op == "reduce" and step.value.attr[0]
    if (step.value.op, kind) in (("scan", "sum"), ("scan", "prod"), ("reduce", "prod")) or step.mode == "add":
        return "the order of its terms is not fixed"
    return None
