"""Keeps the operators that draw random numbers or may raise, where nothing uses their results.

Torch would drop them, or move them to the backward. Each gets a reader that has to stay in its pass, and
that is lowered to nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compilebackend.passes.rewrites.editing import calls, define, items
from compilebackend.torch_private.operators import OpOverload, by_name, name_of

aten = torch.ops.aten

# These raise for some values of their operands. Tracing has seen any error that sizes and dtypes cause.
_CHECKING = frozenset(
    """
    index index_select gather take embedding _embedding_bag _embedding_bag_forward_only
    index_put index_add index_copy index_fill index_reduce put scatter scatter_add scatter_reduce
    masked_scatter repeat_interleave bincount max_unpool2d max_unpool3d histc histogram segment_reduce
    nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward _ctc_loss
    binary_cross_entropy cholesky linalg_eig _linalg_eigvals _linalg_eigh _linalg_svd linalg_pinv linalg_lstsq
    """.split()  # noqa: SIM905
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")

KEEP = define("keep(Tensor x, Tensor? after) -> Tensor", lambda x, after: torch.empty(0, device=x.device))
torch.fx.node.has_side_effect(KEEP)


def _check_factorization(info: torch.Tensor, api_name: str, *, is_matrix: bool) -> torch.Tensor:
    aten._linalg_check_errors(info, api_name, is_matrix=is_matrix)
    return info.new_empty(0)


# Torch 2.11 drops ATen's check, which has no result. Later versions wrap it in an effect.
_CHECK = define(
    "check_factorization(Tensor info, str api_name, *, bool is_matrix) -> Tensor",
    _check_factorization,
    lambda info, api_name, *, is_matrix: info.new_empty(0),
    [torch.Tag.cudagraph_unsafe],
)


def may_raise(op: Any, dtype: torch.dtype) -> bool:
    """For an operator of ATen's whose first result has this dtype."""
    if not isinstance(op, OpOverload):
        return False
    divides_integers = name_of(op) in _DIVISIONS and not (dtype.is_floating_point or dtype.is_complex)
    return divides_integers or name_of(op) in _CHECKING or op is _CHECK


def keep_effects(module: GraphModule) -> None:
    graph = module.graph
    for child in module.children():
        if isinstance(child, GraphModule):
            keep_effects(child)
    for node in calls(graph, aten._assert_async.default):
        node.target, node.args = aten._assert_async.msg, (*node.args, "Assertion failed")  # which torch keeps
    for node in calls(graph, aten._linalg_check_errors.default):
        with (info := node.args[0].meta["val"]).fake_mode:
            node.target, node.meta["val"] = _CHECK, info.new_empty(0)
    # Only a joint graph has these tags, and the backward of an `autograd.Function` has none.
    forward = {node for node in graph.nodes if "forward" in node.meta.get("partitioner_tag", "")}
    tangents = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]
    used = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        if forward and node not in forward:
            if tangents and _draws(node):  # the backward keeps its order from the first use of a gradient on
                _keep(node, "must_be_in_backward", tangents[0])
        elif node in used or node.is_impure(False) or (_has_effect(module, node) and _keep(node)):
            used.update(node.all_input_nodes)


def _keep(node: Node, tag: str = "must_be_in_forward", after: Node | None = None) -> bool:
    if result := _tensor_result(node):
        with node.graph.inserting_after(result):
            reader = node.graph.call_function(KEEP, (result, after))
        with (fake := result.meta["val"]).fake_mode:
            reader.meta.update(val=torch.empty(0, device=fake.device), partitioner_tag=tag)
    return result is not None


def forget_checkpoints(module: GraphModule) -> None:
    """With no backward nothing is computed again, yet torch would refuse their random operators."""
    notes = [node.meta for node in module.graph.nodes]
    has_backward = lambda note: note.get("autograd_backward") or "phase" in note.get("custom", ())
    if not any("partitioner_tag" in note or has_backward(note) for note in notes):
        for note in notes:
            note.pop("recompute", None)


def _tensor_result(node: Node) -> Node | None:
    return next((each for each in (node, *items(node)) if hasattr(each.meta.get("val"), "fake_mode")), None)


def _draws(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    name, dropout = name_of(op), by_name(op, node.args, node.kwargs).get("dropout_p", 0)
    return "attention" not in name or ("backward" not in name and dropout != 0)


def _has_effect(module: GraphModule, node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        names = (each.target for each in node.all_input_nodes if each.op == "get_attr")
        bodies = (body for name in names if isinstance(body := getattr(module, name, None), GraphModule))
        return any(_has_effect(body, each) for body in bodies for each in body.graph.nodes)
    if _draws(node) or op.namespace not in ("aten", "prims", "cb"):  # a user's operator may do anything
        return True
    result = _tensor_result(node)
    return result is not None and may_raise(op, result.meta["val"].dtype)
