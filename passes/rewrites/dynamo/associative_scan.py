"""Spells `associative_scan` out as a tree of combinations, whose operators then fuse like any others.

It runs on Dynamo's graph, so autograd derives the backward from the tree too. The operator's own backward
leaves out how one tensor of a tuple bears on another, which a linear recurrence such as Mamba's relies on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from compilebackend.torch_private.higher_order import associative_scan_op

Combine = Callable[..., Sequence[Tensor]]


def spell_out_associative_scans(module: GraphModule) -> None:
    """A symbolic length needs a compile for each value, so it stays with ATen unless that would be wrong."""
    for node in module.graph.find_nodes(op="call_function", target=associative_scan_op):
        xs = [each.meta["example_value"] for each in node.args[1]]
        length, has_cross_terms = xs[0].shape[0], len(xs) > 1 and any(x.requires_grad for x in xs)
        if length > 1 if type(length) is int else has_cross_terms:
            node.target = scan_as_tree
            module.recompile()


def scan_as_tree(combine: Combine, xs: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
    """Along the first dimension, in the order in which eager combines the elements."""
    if (length := len(xs[0])) < 2:
        return list(xs)
    pairs = combine(*(x[:-1:2] for x in xs), *(x[1::2] for x in xs), *fixed)
    odd = scan_as_tree(combine, pairs, fixed)
    even = combine(*(x[: (length - 1) // 2] for x in odd), *(x[2::2] for x in xs), *fixed)
    return [_interleaved(torch.cat([x[:1], evens]), odds) for x, evens, odds in zip(xs, even, odd)]


def _interleaved(even: Tensor, odd: Tensor) -> Tensor:
    return torch.cat([torch.stack([even[: len(odd)], odd], 1).flatten(0, 1), even[len(odd) :]])
