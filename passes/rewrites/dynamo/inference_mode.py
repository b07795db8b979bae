"""Moves an `inference_mode()` that covers a whole graph from Dynamo out of it.

Traced inside, it gives results that are no inference tensors, and fails on views of those that are.
"""

from __future__ import annotations

from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import GraphModule


def hoist_inference_mode(module: GraphModule) -> bool:
    """If true, the caller has to enter it."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if len(calls) < 2 or calls[0].target is not _enter_inference_mode or calls[0].args != (True,):
        return False
    if calls[-1].target is not _exit_inference_mode or list(calls[0].users) != [calls[-1]]:
        return False
    module.graph.erase_node(calls[-1])
    module.graph.erase_node(calls[0])
    module.recompile()
    return True
