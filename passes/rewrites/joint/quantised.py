"""Has the backward dequantise a weight again, so that the forward need not write it out to save it."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.editing import calls, is_static, is_view
from compilebackend.torch_private.operators import name_of

aten = torch.ops.aten

MIN_BYTES = 64 << 10  # a smaller weight costs little to save
MAX_STEPS = 32  # from the codes to the weight
_MOVES = ("_to_copy", "cat", "stack", "index", "clone", "__rshift__")


def recompute_dequantised(joint: Graph) -> None:
    for product in calls(joint, aten.mm.default, aten.addmm.default, aten.bmm.default):
        weight: Node = product.args[-1]  # type: ignore[assignment]
        if "backward" in product.meta.get("partitioner_tag", "") or not is_static(weight.meta.get("val")):
            continue
        steps, inputs = _behind(weight)
        codes = max(inputs, key=lambda fake: fake.nbytes, default=None)
        is_code = codes is not None and codes.itemsize == 1 and codes.dtype != torch.bool
        if is_code and weight.meta["val"].nbytes >= max(2 * codes.nbytes, MIN_BYTES):  # type: ignore[union-attr]
            for node in steps:
                node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def _behind(weight: Node) -> tuple[list[Node], list[torch.Tensor]]:
    """The steps from inputs of the graph to the weight, and those inputs. Nothing unless all can repeat."""
    steps: list[Node] = []
    inputs: list[torch.Tensor] = []
    for node in (found := [weight]):
        if len(steps) > MAX_STEPS or "recompute" in node.meta or not is_static(node.meta.get("val")):
            return [], []
        tags = getattr(node.target, "tags", ())
        if node.op in ("placeholder", "get_attr"):
            inputs.append(node.meta["val"])
        elif torch.Tag.nondeterministic_seeded in tags or node.is_impure():
            return [], []
        elif torch.Tag.pointwise in tags or is_view(node) or name_of(node.target) in _MOVES:
            steps.append(node)
            found += [each for each in node.all_input_nodes if each not in found]
        else:
            return [], []
    return steps, inputs
