"""What keeps a step of a scheduled graph out of a CUDA graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from compilebackend.cudagraphs.compiled.loading import GraphedProgram
from compilebackend.cudagraphs.engine import operators
from compilebackend.cudagraphs.engine.skips import Reason
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.steps import Call, Graph, Strided, Subgraph, Variable, leaves
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, by_name, name_of
from compilebackend.torch_private.trees import tree_map

Step = Kernel | Call

_NAME = re.compile(r"[A-Za-z_]\w*")


def buffers(step: Step) -> list[Buffer]:
    return [*step.reads, *step.writes, *(step.produces if isinstance(step, Call) else ())]


def gpu_of(step: Step) -> torch.device | None:
    return next((buffer.device for buffer in buffers(step) if buffer.device.type == "cuda"), None)


def symbol_names(parts: Iterable[Any]) -> set[str]:
    """The names in the sizes of steps, buffers and arguments."""
    found = {symbol for part in parts for size in _sizes(part) for symbol in sizes.symbols(size)}
    return {name for symbol in found for name in _NAME.findall(symbol.text)}


def _sizes(part: Any) -> Iterator[sizes.Size]:
    if isinstance(part, (Kernel, Call)):
        if isinstance(part, Kernel):
            inner: Iterable[Any] = [sizes.symbol(*symbol) for symbol in part.symbols]
        else:
            inner = leaves((part.args, part.kwargs))
        for each in (*inner, *buffers(part)):
            yield from _sizes(each)
    elif isinstance(part, Strided):
        layout = part.array.layout()
        yield from (*part.array.shape, *part.final_strides, layout[1] if layout else 0)
    elif isinstance(part, Buffer):
        yield from (*part.shape, *part.strides, *part.storage.shape, *part.storage.strides)
    elif isinstance(part, sizes.Poly):
        yield part


def inlined_subgraph(call: Call, graph: Graph[Kernel]) -> GraphedProgram | None:
    """The program that the call runs exactly once, if all of it can be captured."""
    if isinstance(call.target, HigherOrderOperator) and call.target.name() == "invoke_subgraph":
        subgraph = graph.constants.get(call.args[0].name)
        program = subgraph.program if isinstance(subgraph, Subgraph) else None
        if isinstance(program, GraphedProgram) and program.whole is not None:
            return program
    return None


def obstacle(step: Step, graph: Graph[Kernel], unpredictable: set[str]) -> Reason | None:
    """For a step that involves a GPU. `unpredictable` are the sizes that depend on data."""
    if isinstance(step, Call) and (reason := _call_obstacle(step, graph)):
        return reason
    return Reason.DATA_DEPENDENT if unpredictable and unpredictable & symbol_names([step]) else None


def _call_obstacle(call: Call, graph: Graph[Kernel]) -> Reason | None:
    target, operands = call.target, list(leaves((call.args, call.kwargs)))
    if inlined_subgraph(call, graph):
        operands = operands[1:]
    elif isinstance(target, HigherOrderOperator):
        return Reason.SYNC if target.name().startswith(("cond", "while_loop")) else Reason.UNSAFE_OPERATOR
    elif isinstance(target, OpOverload):
        if not call.trusted:
            return Reason.UNSAFE_OPERATOR
        arguments = by_name(target, call.args, call.kwargs)
        described = tree_map(_operand, arguments, is_leaf=lambda each: isinstance(each, (Strided, Variable)))
        if reason := operators.obstacle(target, described):
            return reason
        if name_of(target) in operators.SEED_READERS:
            operands = list(leaves([v for k, v in arguments.items() if k not in operators.SEED_ARGUMENTS]))
    elif not call.produces and not call.writes:  # Python that reads a tensor, and gives a number
        return Reason.SYNC
    if call.bindings:
        return Reason.DATA_DEPENDENT
    numbers = {each.name for each in leaves(call.results) if isinstance(each, Variable) and each.dtype}
    if numbers and not (isinstance(target, OpOverload) and numbers.isdisjoint(_variables_read(graph))):
        return Reason.SYNC  # but fused attention returns its lengths, which nothing reads
    on_gpu = [buffer for buffer in buffers(call) if buffer.device.type == "cuda"]
    if any(buffer in graph.opaque and buffer.dtype in values.DTYPES for buffer in on_gpu):
        return Reason.UNSUPPORTED_VALUE  # opaque for its layout, where a complex tensor is for its dtype
    for operand in operands:
        if isinstance(operand, Variable):
            return Reason.CHANGING_NUMBER if operand.dtype else Reason.UNSUPPORTED_VALUE
        if isinstance(operand, Strided) and operand.array.buffer.device.type != "cuda":
            return Reason.HOST_WORK if operand.array.shape else Reason.CHANGING_NUMBER
    return Reason.DEVICES if len({buffer.device for buffer in on_gpu}) > 1 else None


def _variables_read(graph: Graph[Kernel]) -> set[str]:
    returned = {each.name for each in leaves(graph.outputs) if isinstance(each, Variable)}
    return returned.union(*(step.variables for step in graph.steps))


def _operand(value: Any) -> Any:
    if not isinstance(value, Strided):
        return value
    return operators.TensorKind(value.array.buffer.device, value.array.dtype, value.array.rank)
