"""Splits the joint graph into a forward and a backward, choosing what to save and what to recompute."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch import config, partitioners
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.aten.decisions import mark_across
from compilebackend.passes.rewrites.aten.fused_random import fuse_random
from compilebackend.passes.rewrites.joint.cross_entropy import recompute_log_probabilities
from compilebackend.passes.rewrites.joint.duplicates import merge_duplicates
from compilebackend.passes.rewrites.joint.saved_copies import copy_exposed_activations, memory, read_by_eager
from compilebackend.passes.rewrites.joint.saving import save_less
from compilebackend.passes.rewrites.joint.tied_embedding import add_rows_directly
from compilebackend.torch_private.trees import tree_leaves

aten = torch.ops.aten

# The partitioner's lists suit graphs that have been decomposed, and ours have not.
_VIEWS = "transpose _unsafe_view split_with_sizes unbind"
_CHEAP = "masked_fill hardtanh hardswish hardsigmoid leaky_relu elu mish tril"
_OURS = "log_softmax_statistics log_softmax_backward philox probability"
_FUSED = """
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    native_group_norm native_group_norm_backward _native_batch_norm_legit_functional
    native_batch_norm_backward
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    hardtanh_backward hardswish_backward hardsigmoid_backward leaky_relu_backward elu_backward mish_backward
    softplus_backward silu_backward mse_loss mse_loss_backward
"""


def partition(
    joint: GraphModule, inputs: Any, *, fused_rng: bool = False, **details: Any
) -> tuple[GraphModule, GraphModule]:
    protected = read_by_eager(joint.graph, details["num_fwd_outputs"])
    _drop_aliases(joint.graph)
    merge_duplicates(joint.graph)
    if fused_rng:
        fuse_random(joint.graph)
    visible = [*joint.graph.find_nodes(op="placeholder"), *tree_leaves(joint.graph.output_node().args)]
    exposed = set(map(memory, visible)) - protected
    recompute_log_probabilities(joint.graph, lambda node: memory(node) in exposed)
    add_rows_directly(joint.graph)
    save_less(joint.graph)
    _forbid_second_draws(joint.graph)
    # A parameter is free to save only if it need not be copied.
    inputs_at = joint.graph.find_nodes(op="placeholder")
    free = [
        at for at in details.get("static_lifetime_input_indices") or () if memory(inputs_at[at]) in protected
    ]
    settings = {
        "cse": False,
        "graphsafe_rng_functionalization": False,  # it would draw from its own generator, not eager's stream
        "activation_memory_budget": config.activation_memory_budget or 1e-9,  # 0 ignores what must be saved
    }
    with _our_operator_lists(), config.patch(settings):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, inputs, **{**details, "static_lifetime_input_indices": free}
        )
    mark_across(forward.graph, backward.graph)
    copy_exposed_activations(forward, backward, details["num_fwd_outputs"], protected)
    return forward, backward


def _forbid_second_draws(joint: Graph) -> None:
    """A checkpoint's are tagged already, and get their generator's state back. A memory budget's do not."""
    for node in joint.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _drop_aliases(graph: Graph) -> None:
    """Autograd detaches each result that it saves, and the partitioner would not recompute across that."""
    for target in (aten.detach.default, aten.alias.default):
        for node in graph.find_nodes(op="call_function", target=target):
            if all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)


@functools.cache
def _operator_lists() -> Any:
    stock = partitioners.get_default_op_list()
    views, cheap, fused = (
        [getattr(aten, name) for name in text.split()] for text in (_VIEWS, _CHEAP, _FUSED)
    )
    fused += [getattr(torch.ops.cb, name) for name in _OURS.split()]
    return dataclasses.replace(
        stock,
        view_ops={*stock.view_ops, *views},
        recomputable_ops={*stock.recomputable_ops, *views, *cheap},
        fusible_ops={*stock.fusible_ops, *views, *cheap, *fused},
    )


@contextlib.contextmanager
def _our_operator_lists() -> Iterator[None]:
    """Dynamo's lock keeps other compiles out meanwhile."""
    lists, stock = _operator_lists(), partitioners.get_default_op_list
    partitioners.get_default_op_list = lambda: lists
    try:
        yield
    finally:
        partitioners.get_default_op_list = stock
