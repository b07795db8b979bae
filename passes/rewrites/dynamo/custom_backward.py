"""The backward of a user's `autograd.Function`, which Dynamo traces with gradients off."""

from __future__ import annotations

import ast
import linecache
import re

from torch.fx import GraphModule, Node

from compilebackend.torch_private.gradients import set_grad_enabled
from compilebackend.torch_private.operators import HigherOrderOperator

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_GRAD_MODE = re.compile(r"\b(no_grad|enable_grad|\w+_grad_enabled|inference_mode|once_differentiable)\b")


def _backwards(module: GraphModule) -> list[tuple[Node, GraphModule]]:
    nodes = (node for node in module.graph.nodes if node.op == "call_function")
    calls = (node for node in nodes if isinstance(node.target, HigherOrderOperator))
    applied = (node for node in calls if node.target.name() == "autograd_function_apply")
    return [(node, module.get_submodule(node.args[1].target)) for node in applied]


def leave_grad_mode_to_caller(module: GraphModule) -> None:
    """As eager does, so that `create_graph=True` records each backward."""
    for _, backward in _backwards(module):
        for node in backward.graph.find_nodes(op="call_function", target=set_grad_enabled):
            backward.graph.erase_node(node)
        backward.recompile()


def minding_grad_mode(module: GraphModule) -> str | None:
    """Where a backward sets or reads the grad mode. The trace does not show that, so its source has to."""
    for graph in (each for each in module.modules() if isinstance(each, GraphModule)):
        for call, backward in _backwards(graph):
            frames = {frame for node in backward.graph.nodes for frame in _frames(node)} - _frames(call)
            for file, line in sorted(frames):
                if _GRAD_MODE.search(_function_at(file, int(line))):
                    return f"{file}:{line}"
    return None


def _frames(node: Node) -> set[tuple[str, str]]:
    return set(_FRAME.findall(node.stack_trace or "")) if node.op.startswith("call") else set()


def _function_at(file: str, line: int) -> str:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    functions = (each for each in nodes if isinstance(each, ast.FunctionDef))
    around = [each for each in functions if each.lineno <= line <= (each.end_lineno or line)]
    return ast.unparse(around[-1]) if around else ""
