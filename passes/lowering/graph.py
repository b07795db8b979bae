"""Lowers an FX graph of ATen operators, node by node."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import CONTROL_FLOW, Call, Graph, Stage, Subgraph, Variable
from compilebackend.passes.ir.values import rounded
from compilebackend.passes.lowering import layouts
from compilebackend.passes.lowering.builder import Builder, Options
from compilebackend.passes.lowering.calls import add_call, exposed, name_value
from compilebackend.passes.lowering.custom import lower_user_call
from compilebackend.passes.lowering.operators import constant, lower_operator
from compilebackend.passes.lowering.ops import attention
from compilebackend.passes.lowering.registry import LibraryWork, Unsupported, overloads, require
from compilebackend.passes.rewrites.aten.decisions import Exactness
from compilebackend.passes.rewrites.editing import base_of, is_static
from compilebackend.passes.rewrites.tracing.effects import KEEP
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')
_TORCH_FOLDER = torch.__path__[0]
# Facts that tracing has established already.
_NO_OPS = frozenset(overloads("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size"))
_REPEATED_SUM = "the backward computes it again and compares, so its terms have to be added in the same order"


def lower_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options, exact_outputs: int | None
) -> Graph:
    """The first `exact_outputs` results, or all if that is None, get eager's strides."""
    cx = Builder(options)
    lowered = cx.graph.sources
    examples = iter(inputs)

    def fetch(node: Node) -> Any:
        return cx.current(value) if isinstance(value := lowered[node], Array) else value

    for node in module.graph.nodes:
        cx.origin = origin_of(node)
        if node.op == "placeholder":
            lowered[node] = _input(cx, node, next(examples))
        elif node.op == "get_attr":
            lowered[node] = _attribute(cx, node, operator.attrgetter(node.target)(module))
        elif node.op == "output":
            results = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args
            for position, result in enumerate(results):
                value, fake = _mapped(result, fetch), _mapped(result, _fake)
                free = exact_outputs is not None and position >= exact_outputs
                if free and isinstance(value, Array) and value.buffer not in cx.opaque and is_static(fake):
                    cx.graph.outputs.append(layouts.in_any_layout(cx, value, cx.meta(fake).strides))
                elif (start := _start_in_base(cx, result, value)) is not None:
                    cx.graph.outputs.append(layouts.as_in_eager(cx, value, cx.meta(fake).strides, start))
                else:
                    cx.graph.outputs.append(exposed(cx, value, fake, shared=True))
        elif node.target not in _NO_OPS and node.target is not KEEP:
            lowered[node] = _operator(cx, node, _mapped((node.args, node.kwargs), fetch))
    return cx.graph


def _start_in_base(cx: Builder, node: Any, value: Any) -> Size | None:
    """Of a view with symbolic sizes. AOTAutograd rebuilds a view from the offset of what it is given."""
    if not isinstance(value, Array) or value.buffer in cx.opaque or is_static(fake := _fake(node)):
        return None
    whole = cx.graph.sources[base := base_of(node)]
    if base is node or not isinstance(whole, Array) or not whole.is_whole or whole.dtype != value.dtype:
        return None
    start = fake.storage_offset() - _fake(base).storage_offset()
    known = cx.current(whole).buffer is value.buffer and (type(start) is int or cx.symbols.is_bound(start))
    return cx.symbols.size(start) if known else None


def origin_of(node: Node) -> Origin:
    """The innermost line outside torch itself."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    line = "{}:{}: {}".format(*frames[-1]) if frames else ""
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
    return Origin(name if "." in name else f"python.{name}" if name else "aten.copy", line)


def _fake(node: Node) -> Any:
    return node.meta.get("val")


def _mapped(tree: Any, leaf: Any) -> Any:
    """With plain containers in place of FX's immutable ones."""
    if isinstance(tree, Node):
        return leaf(tree)
    if isinstance(tree, dict):
        return {key: _mapped(item, leaf) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        return (list if isinstance(tree, list) else tuple)([_mapped(item, leaf) for item in tree])
    return tree


def _input(cx: Builder, node: Node, example: Any) -> Any:
    fake = node.meta.get("val", example)
    name, value = name_value(cx, fake, cx.graph.bindings, "arg")
    if isinstance(value, Array) and isinstance(example, torch.Tensor) and value.buffer not in cx.opaque:
        # A saved tensor arrives as the forward graph laid it out.
        cx.eager_strides[name] = name.strides
        if is_static(fake):
            name.strides = cx.meta(example).strides
    cx.graph.inputs.append(name)
    return value


def _attribute(cx: Builder, node: Node, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return constant(cx, value)
    users = {
        user.target.name() if isinstance(user.target, HigherOrderOperator) else "" for user in node.users
    }
    if isinstance(value, GraphModule) and users <= {*CONTROL_FLOW}:
        if value not in cx.memo:  # each use of a `nested_compile_region` names it again
            cx.memo[value] = Subgraph(cx.options.compile_subgraph(value))
        value = cx.memo[value]
    cx.graph.constants[name := cx.name("const")] = value
    return Variable(name)


def _sums(step: Stage | Call) -> bool:
    """In an order that depends on what it is fused with. Of the calls, only an ordered one cannot."""
    if isinstance(step, Call):
        return not step.ordered and bool(step.produces)
    orderless = step.value.op == "reduce" and step.value.attr[0] in ("max", "min", "argmax", "argmin")
    return step.value.has_dot or (bool(step.inner) and not (orderless or step.value.sorts))


def _operator(cx: Builder, node: Node, lowered: Any) -> Any:
    fake, args = _fake(node), lowered[0]
    if node.target is operator.getitem and isinstance(args[0], (list, dict)):
        return args[0][args[1]]
    if isinstance(fake, torch.SymInt) and cx.symbols.is_bound(fake):
        return cx.symbols.size(fake)
    fakes = _mapped((node.args, node.kwargs), _fake)
    reason = "a higher-order operator" if isinstance(node.target, HigherOrderOperator) else ""
    if isinstance(node.target, OpOverload):
        cx.in_place, undo = node.meta.get("in_place", False), cx.checkpoint()
        cx.exact, start = "exact" in node.meta, len(cx.graph.steps)
        cx.node = node
        try:
            result = lower_operator(cx, node.target, lowered, fakes, fake)
            if node.meta.get("exact") is Exactness.REPEATED:
                require(not any(map(_sums, cx.graph.steps[start:])), _REPEATED_SUM)
            if "rounded" in node.meta:  # see rewrites/joint/wide_products.py
                cx.device = result.buffer.device
                return cx.compute(result.shape, result.dtype, lambda at: rounded(result.at(at), result.dtype))
            return result
        except Unsupported as problem:
            undo()
            reason = "" if isinstance(problem, LibraryWork) else str(problem)
        except Exception as error:
            cx.options.on_error(cx.origin, error)
            undo()
            reason = "an internal error"
        finally:
            cx.in_place, cx.exact, cx.node = False, False, None
    if node.target in attention.OPERATORS:
        return attention.add_attention(cx, node, lowered, fakes)
    if (value := lower_user_call(cx, node, lowered, fakes)) is not NotImplemented:
        return value
    return add_call(cx, node, lowered, fakes, reason)
