"""Has the backward compute attention's scores and a loss's logits again, so that they are never stored."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.ir.products import ProductShape
from compilebackend.passes.ir.values import NARROW_FLOATS
from compilebackend.passes.rewrites.aten.decisions import decided_by
from compilebackend.passes.rewrites.editing import insert, is_view
from compilebackend.passes.target import Target
from compilebackend.torch_private.operators import name_of

aten = torch.ops.aten

MAX_CHEAP_DEPTH = 256  # a deeper product is worth repeating only for a loss, whose logits are all the memory
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_LOSSES = ("log_softmax_statistics", "_log_softmax", "logsumexp")
_STATISTICS = ("softmax_statistics", "log_softmax_statistics", "logsumexp")
# Beside views and pointwise operators.
_REPEATABLE = (
    *("_softmax", "_safe_softmax", "_log_softmax", "_to_copy", "clone", "masked_fill", "tril", "triu", "cat"),
    *("index", "embedding", "ones", "zeros", "full", "zeros_like", "philox", *_PRODUCTS),
)
_NARROWING = (*_PRODUCTS, *_LOSSES, "sum", "mean", "amax", "gather", "index", "nll_loss_forward", "sym_size")


_library = torch.library.Library("cb", "FRAGMENT")
_library.define("softmax_statistics(Tensor x, int dim, bool safe) -> (Tensor, Tensor)")
_library.define("softmax_from(Tensor x, Tensor peak, Tensor scale) -> Tensor")


def _statistics(x: torch.Tensor, dim: int, safe: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """If `safe`, a row that is hidden altogether gets two zeros, and so has no weights."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = wide.amax(dim, keepdim=True)
    empty = peak.isneginf() & safe
    return peak.masked_fill(empty, 0), (1 / (wide - peak).exp().sum(dim, keepdim=True)).masked_fill(empty, 0)


for _key in ("CompositeExplicitAutograd", "Meta"):
    _library.impl("softmax_statistics", _statistics, _key)
    _library.impl(
        "softmax_from", lambda x, peak, scale: ((x - peak).exp() * scale).to(x.dtype).contiguous(), _key
    )


def recompute_wide_products(joint: Graph, targets: Callable[[torch.device], Target | None]) -> None:
    for node in list(joint.nodes):
        if _name(node) in _PRODUCTS and _in_forward(node) and "recompute" not in node.meta:
            fake, depth = node.meta["val"], _right_operand(node).meta["val"].shape[-2]
            shape, target = ProductShape.of([*fake.shape, depth], _hint), targets(fake.device)
            if target and not target.invariant and shape.is_wide(target.wide_bytes // fake.itemsize):
                region = _region(node, shape)
                has_loss = any(_name(user) in _LOSSES for each in region for user in each.users)
                looped = shape.is_wide(target.loop_bytes // fake.itemsize)
                tiled = shape.depth * _right_operand(node).meta["val"].itemsize <= target.tiled_depth_bytes
                if tiled or (looped and (has_loss or shape.depth <= MAX_CHEAP_DEPTH)):
                    _recompute(joint, region, shape)


def _right_operand(product: Node) -> Node:
    return [each for each in product.args if isinstance(each, Node)][-1]


def _hint(size: Any) -> int:
    return size if type(size) is int else size.node.hint or 0


def _name(node: Node) -> str:
    return name_of(node.target)


def _in_forward(node: Node) -> bool:
    return "backward" not in node.meta.get("partitioner_tag", "") and node.op == "call_function"


def _count(node: Node) -> int:
    fake = node.meta.get("val")
    fake = fake[0] if _name(node) == "native_dropout" else fake
    return _hint(fake.numel()) if isinstance(fake, torch.Tensor) else 0


def _is_repeatable(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    pure = (
        torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and not node.is_impure()
    )
    return _in_forward(node) and (pure or is_view(node) or _name(node) in _REPEATABLE)


def _is_dropout(node: Node) -> bool:
    """Only a CPU draws the mask without reading the operand."""
    return (
        _name(node) == "native_dropout" and node.meta["val"][0].is_cpu and node.args[2] and node.args[1] < 1
    )


def _region(product: Node, shape: ProductShape) -> list[Node]:
    """The forward's values that follow from the product and are as large. Empty if one has to be stored."""
    found = [product]
    for node in found:
        for user in node.users:
            large = _count(user) * 2 > shape.results
            if user.op == "output" or node in decided_by(user):
                return []
            if not _in_forward(user) or user in found or (_is_dropout(node) and user.args[1] == 1):
                continue
            if large and (_is_repeatable(user) or _is_dropout(user) or _is_dropout(node)):
                found.append(user)
            elif large or _name(user) not in _NARROWING:
                return []
    return [] if any("recompute" in each.meta for each in found) else found


def _from_statistics(joint: Graph, node: Node) -> Node:
    """A softmax becomes elementwise, given two numbers for each row, which are saved."""
    safe = node.target is aten._safe_softmax.default
    if not (safe or node.target is aten._softmax.default) or any(node.args[2:]) or node.kwargs:
        return node
    with joint.inserting_before(node):
        statistics = insert(joint, node, torch.ops.cb.softmax_statistics.default, *node.args[:2], safe)
        parts = [insert(joint, node, operator.getitem, statistics, which) for which in range(2)]
        result = insert(joint, node, torch.ops.cb.softmax_from.default, node.args[0], *parts)
    node.replace_all_uses_with(result)
    joint.erase_node(node)
    return result


def _recompute(joint: Graph, region: list[Node], shape: ProductShape) -> None:
    """With the masks and biases that it reads, which are quadratic too."""
    for node in [each for each in region if _is_dropout(each)]:
        items = {user.args[1]: user for user in node.users}
        if len(items) < 2:
            return
        with joint.inserting_after(max(items.values())):
            arguments = (node.args[0], items[1], 1 / (1 - node.args[1]))
            region.append(insert(joint, node, aten.native_dropout_backward.default, *arguments))
        items[0].replace_all_uses_with(region[-1])
        joint.erase_node(items[0])
        region = [each for each in region if each not in (node, items[0])]
    region = [_from_statistics(joint, node) for node in region]
    for node in region:
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        for source in () if _name(node) in _PRODUCTS else node.all_input_nodes:
            quadratic = _count(source) >= shape.rows * shape.columns and source.target is not operator.getitem
            if quadratic and _is_repeatable(source) and _name(source) not in _PRODUCTS:
                region += [source] * (source not in region and "recompute" not in source.meta)
    _round_scores(region)


def _round_scores(region: list[Node]) -> None:
    """The backward has to find the very scores that the saved statistics are of. A value in half precision is
    otherwise rounded only in a pass that happens to store it, which moves a weight by several per cent."""
    scores = [node for node in region if any(_name(user) in _STATISTICS for user in node.users)]
    for node in scores:
        moves = is_view(node) or _name(node) in ("where", "masked_fill", "clone")
        if not moves and node.meta["val"].dtype in NARROW_FLOATS:
            node.meta["rounded"] = True
        scores += [each for each in node.all_input_nodes if each in region and each not in scores]
