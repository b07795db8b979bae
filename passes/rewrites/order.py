"""The rewrites of FX graphs, in the order in which they run, by the graph that each works on.

Those of frozen weights need the lowerings, and so have their order in `passes.freezing.order`.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch.fx import GraphModule

from compilebackend.passes.rewrites.aten.complex_pairs import split_complex_work
from compilebackend.passes.rewrites.aten.decisions import mark_across, mark_decisive
from compilebackend.passes.rewrites.aten.fused_random import fuse_random
from compilebackend.passes.rewrites.aten.overwrites import mark_dead_operands, mark_updates_in_place
from compilebackend.passes.rewrites.dynamo.associative_scan import spell_out_associative_scans
from compilebackend.passes.rewrites.dynamo.data_attribute import drop_self_assignments, respell_assignments
from compilebackend.passes.rewrites.dynamo.flex_attention import spell_out_flex_attention
from compilebackend.passes.rewrites.dynamo.inference_mode import hoist_inference_mode
from compilebackend.passes.rewrites.dynamo.recurrent import batch_weight_gradients, split_layers
from compilebackend.passes.rewrites.joint.cross_entropy import recompute_log_probabilities
from compilebackend.passes.rewrites.joint.duplicates import merge_duplicates
from compilebackend.passes.rewrites.joint.partition import drop_aliases, forbid_second_draws, partition
from compilebackend.passes.rewrites.joint.quantised import recompute_dequantised
from compilebackend.passes.rewrites.joint.saved_copies import (
    copy_exposed_activations,
    exposure,
    read_by_eager,
)
from compilebackend.passes.rewrites.joint.saving import save_less
from compilebackend.passes.rewrites.joint.tied_embedding import add_rows_directly
from compilebackend.passes.rewrites.joint.wide_products import recompute_wide_products
from compilebackend.passes.rewrites.tracing.effects import forget_checkpoints, keep_effects
from compilebackend.passes.target import Targets


def rewrite_received(module: GraphModule) -> bool:
    """Dynamo's graph, also where it goes on to run uncompiled. If true, the caller enters inference mode."""
    in_inference_mode = hoist_inference_mode(module)
    drop_self_assignments(module)
    respell_assignments(module)
    split_layers(module)
    return in_inference_mode


def rewrite_dynamo(module: GraphModule) -> None:
    """Dynamo's graph, before autograd derives a backward from it."""
    spell_out_associative_scans(module)
    batch_weight_gradients(module)
    spell_out_flex_attention(module)


def rewrite_traced(module: GraphModule) -> None:
    """Each graph that AOTAutograd has traced, before it removes any of it."""
    forget_checkpoints(module)
    keep_effects(module)


def rewrite_joint(
    joint: GraphModule, inputs: Any, *, targets: Targets, fused_rng: bool = False, **details: Any
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward as one graph. This is AOTAutograd's `partition_fn`."""
    graph, outputs = joint.graph, details["num_fwd_outputs"]
    protected = read_by_eager(graph, outputs)  # while the backward is still eager's
    drop_aliases(graph)
    merge_duplicates(graph)
    if fused_rng:
        fuse_random(graph)
    recompute_log_probabilities(graph, exposure(graph, protected))
    add_rows_directly(graph)
    save_less(graph)
    recompute_wide_products(graph, targets)  # after the loss, whose statistics it saves
    recompute_dequantised(graph)
    forbid_second_draws(graph)
    forward, backward = partition(joint, inputs, protected, details)
    mark_across(forward.graph, backward.graph)
    copy_exposed_activations(forward, backward, outputs, protected)
    return forward, backward


def rewrite_aten(module: GraphModule, input_aliases: Container[int], fused_rng: bool) -> None:
    """Each graph that is about to be lowered. `input_aliases` are the outputs that are views of an input."""
    if fused_rng:
        fuse_random(module.graph)
        module.recompile()
    split_complex_work(module)
    mark_updates_in_place(module.graph, input_aliases)
    mark_dead_operands(module.graph)  # among the updates that are left
    mark_decisive(module.graph)
