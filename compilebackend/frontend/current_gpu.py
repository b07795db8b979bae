"""Gives "cuda" its index. It means the GPU that is current at the call, which Dynamo does not guard."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from compilebackend.torch_private.cuda import current_device
from compilebackend.torch_private.dynamo import add_guard


def spell_out_current_gpu(module: GraphModule) -> None:
    if not torch.cuda.is_initialized() or torch.cuda.device_count() < 2:
        return
    current = torch.device("cuda", index := current_device())
    graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
    changed = {each for each in graphs for node in each.graph.nodes if _spell_out(node, current)}
    for each in changed:
        each.recompile()
    if changed:
        add_guard(lambda _: current_device() == index, f"torch.cuda.current_device() == {index}")


def _spell_out(node: Node, current: torch.device) -> bool:
    if not getattr(node.meta.get("example_value"), "is_cuda", False):
        return False
    is_vague = lambda value: isinstance(value, (str, torch.device)) and str(value) == "cuda"
    if node.target == "cuda" and len(node.args) == 1 and node.kwargs.get("device") is None:
        node.update_kwarg("device", "cuda")
    if not any(map(is_vague, (*node.args, *node.kwargs.values()))):
        return False
    node.args, node.kwargs = torch.fx.node.map_aggregate(
        (node.args, node.kwargs), lambda value: current if is_vague(value) else value
    )
    return True
