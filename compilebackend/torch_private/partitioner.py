"""Torch's min-cut partitioner, which has no public name and takes no lists of operators."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from torch._functorch import config, partitioners
from torch.fx import GraphModule

Packets = Collection[Any]


def min_cut(
    joint: GraphModule, inputs: Any, details: dict[str, Any], views: Packets, cheap: Packets, fused: Packets
) -> tuple[GraphModule, GraphModule]:
    """With more operators that cost nothing, that may be computed again, and that fuse.

    The patch lasts for this call, and Dynamo's lock keeps other compiles out meanwhile.
    """
    stock = partitioners.get_default_op_list
    usual = stock()
    ours = dataclasses.replace(
        usual,
        view_ops={*usual.view_ops, *views},
        recomputable_ops={*usual.recomputable_ops, *views, *cheap},
        fusible_ops={*usual.fusible_ops, *views, *cheap, *fused},
    )
    settings = {
        "cse": False,  # it imports Inductor's lowerings, which takes a second
        "graphsafe_rng_functionalization": False,  # it would draw from its own generator, not eager's stream
        "activation_memory_budget": config.activation_memory_budget or 1e-9,  # 0 ignores what must be saved
    }
    partitioners.get_default_op_list = lambda: ours
    try:
        with config.patch(settings):
            return partitioners.min_cut_rematerialization_partition(joint, inputs, **details)
    finally:
        partitioners.get_default_op_list = stock
