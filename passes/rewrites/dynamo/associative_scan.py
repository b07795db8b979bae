"""Spells `associative_scan` out as a tree of combinations, whose operators then fuse like any others.

It runs on Dynamo's graph, so autograd derives the backward from the tree too. The operator's own backward
leaves out how one tensor of a tuple bears on another, which a linear recurrence such as Mamba's relies on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compilebackend.torch_private.higher_order import associative_scan_op

MIN_PADDED = 64  # elements: Dynamo's eight compiles of a function then reach 8,192

Combine = Callable[..., Sequence[Tensor]]


def spell_out_associative_scans(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=associative_scan_op):
        length = node.args[1][0].meta["example_value"].shape[0]
        if length > 1 if type(length) is int else not free_unbacked_symbols(length):
            node.target = scan_as_tree if type(length) is int else scan_as_padded_tree
            module.recompile()


def scan_as_padded_tree(combine: Combine, xs: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
    """One graph serves the lengths between two powers of two.

    Combining passes the padding over, since it might otherwise overflow, and make NaN of its zero gradient.
    """
    length, padded, count = xs[0].shape[0], MIN_PADDED, len(xs)
    while length > padded:
        padded *= 2
    places = torch.arange(padded, device=xs[0].device)

    def unless_padding(*args: Tensor) -> list[Tensor]:
        earlier, (*later, real) = args[:count], args[count + 1 :]
        both = zip(combine(*earlier, *later, *fixed), earlier)
        return [*(torch.where(real.view(-1, *[1] * (x.dim() - 1)), x, old) for x, old in both), args[count]]

    longer = [x.index_select(0, places.clamp(max=length - 1)) for x in xs]
    return [x[:length].clone() for x in scan_as_tree(unless_padding, [*longer, places < length], ())[:count]]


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
