"""Attention as products and a softmax, since the libraries' kernels divide their work by the batch's size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilebackend.passes.rewrites.editing import calls


@contextlib.contextmanager
def attention_spelled_out(module: GraphModule) -> Iterator[None]:
    """While AOTAutograd traces. A result keeps the fused kernel's layout, on which a `view` may rely."""
    for each in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in calls(each.graph, torch.nn.functional.scaled_dot_product_attention):
            if (example := node.meta["example_value"]).dim() == 4 and not example.is_contiguous():
                users, last = [*node.users], node
                for method, *args in (("transpose", 1, 2), ("contiguous",), ("transpose", 1, 2)):
                    with each.graph.inserting_after(last):
                        last = each.graph.call_method(method, (last, *args))
                last.meta.update(node.meta)
                for user in users:
                    user.replace_input_with(node, last)
        each.recompile()
    with sdpa_kernel(SDPBackend.MATH):
        yield
