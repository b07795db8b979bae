"""Splits the joint graph into a forward and a backward, choosing what to save and what to recompute."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.editing import calls, replace
from compilebackend.passes.rewrites.joint.saved_copies import memory
from compilebackend.torch_private.partitioner import min_cut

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
    joint: GraphModule, inputs: Any, protected: set[int | None], details: dict[str, Any]
) -> tuple[GraphModule, GraphModule]:
    """A parameter is free to save only if its memory is `protected`, so that it need not be copied."""
    given, key = joint.graph.find_nodes(op="placeholder"), "static_lifetime_input_indices"
    free = [at for at in details.get(key) or () if memory(given[at]) in protected]
    views, cheap, fused = (
        [getattr(aten, name) for name in text.split()] for text in (_VIEWS, _CHEAP, _FUSED)
    )
    fused += [getattr(torch.ops.cb, name) for name in _OURS.split()]
    return min_cut(joint, inputs, {**details, key: free}, views, cheap, fused)


def forbid_second_draws(joint: Graph) -> None:
    """A checkpoint's are tagged already, and get their generator's state back. A memory budget's do not."""
    for node in joint.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def drop_aliases(graph: Graph) -> None:
    """Autograd detaches each result that it saves, and the partitioner would not recompute across that."""
    for node in calls(graph, aten.detach.default, aten.alias.default):
        if all(user.op != "output" for user in node.users):
            replace(node, node.args[0])
