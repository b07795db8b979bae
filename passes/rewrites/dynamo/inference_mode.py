"""Moves an `inference_mode()` that covers a whole graph from Dynamo out of it.

Traced inside, it gives results that are no inference tensors, and fails on views of those that are.
"""

from __future__ import annotations

from torch.fx import GraphModule

from compilebackend.torch_private.grad_state import ENTER_INFERENCE_MODE, EXIT_INFERENCE_MODE


def hoist_inference_mode(module: GraphModule) -> bool:
    """If true, the caller has to enter it."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if len(calls) < 2 or calls[0].target is not ENTER_INFERENCE_MODE or calls[0].args != (True,):
        return False
    if calls[-1].target is not EXIT_INFERENCE_MODE or list(calls[0].users) != [calls[-1]]:
        return False
    module.graph.erase_node(calls[-1])
    module.graph.erase_node(calls[0])
    module.recompile()
    return True
