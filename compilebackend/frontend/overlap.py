"""Guards what Dynamo does not: whether an input that a graph writes overlaps another of its inputs.

AOTAutograd compiles for the overlaps of the first call, offsets included, and takes them for granted after.
It sees only those within a storage, and two storages may lie on the same memory.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from compilebackend.passes.diagnostics import warn_once
from compilebackend.torch_private.aot_autograd import overlapping
from compilebackend.torch_private.per_call import has_storage, storage_address

_address = Tensor.data_ptr


def guarding_overlaps(
    compiled: Callable[..., Any],
    uncompiled: Callable[..., Any],
    graph: Graph,
    inputs: Sequence[Any],
    written: Collection[int],
    apart: bool = False,
) -> Callable[..., Any]:
    """Calls whose inputs overlap otherwise than was compiled for go to `uncompiled`.

    That is as `inputs` do, or with `apart` not at all.
    """
    watched = [at for at, each in enumerate(inputs) if has_memory(each)]
    writes = [at in written for at in watched]
    if not any(writes) or len(watched) < 2:
        return compiled
    pick = operator.itemgetter(*watched)
    merged = [] if apart else _merged(pick(inputs), writes)
    fakes = pick([node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")])
    varying = [at for at, fake in enumerate(fakes) if not _is_static(fake)]
    first_extents = list(map(_extent, pick(inputs)))
    harmless: list[int] | None = None  # the addresses of the last call, if they alone settle the matter

    def call(*args: Any) -> Any:
        nonlocal harmless
        tensors = pick(args)
        starts = list(map(_address, tensors))
        if starts == harmless:
            return compiled(*args)
        extents = first_extents.copy()
        for at in varying:
            extents[at] = _extent(tensors[at])
        ends = list(map(operator.add, starts, extents))
        disjoint = all(map(operator.le, sorted(ends), sorted(starts)[1:]))
        if (disjoint and not merged) or _is_as_compiled(tensors, starts, ends, writes, merged):
            harmless = None if merged or varying else starts
            return compiled(*args)
        warn_once(
            __name__,
            "a compiled function writes to an input whose overlap with the others is not what it was compiled"
            " for. Such calls run uncompiled; pass tensors that do not overlap to avoid that.",
        )
        return uncompiled(*args)

    return call


def has_memory(x: Any) -> bool:
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return plain and has_storage(x) and not x.is_meta


def _is_static(fake: Any) -> bool:
    return isinstance(fake, Tensor) and all(type(each) is int for each in (*fake.shape, *fake.stride()))


def _extent(x: Tensor) -> int:
    """In bytes, from its first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))) * x.itemsize


def _is_as_compiled(
    tensors: Sequence[Tensor], starts: list[int], ends: list[int], writes: list[bool], merged: list[Any]
) -> bool:
    touched = False
    reaching: list[int] = []
    for at in sorted(range(len(starts)), key=starts.__getitem__):
        reaching = [other for other in reaching if ends[other] > starts[at]]
        for other in reaching:
            if writes[at] or writes[other]:
                a, b, touched = tensors[at], tensors[other], True
                # Torch compares offsets in elements.
                if storage_address(a) != storage_address(b) or a.itemsize != b.itemsize:
                    return False
        reaching.append(at)
    return not (touched or merged) or _merged(tensors, writes) == merged


def _merged(tensors: Sequence[Tensor], writes: list[bool]) -> list[list[tuple[int, int]]]:
    """The positions and offsets in each group of tensors that AOTAutograd would merge."""
    groups: dict[int, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[storage_address(tensor)].append(position)
    found = []
    for group in groups.values():
        if len(group) > 1 and any(writes[position] for position in group):
            members = [tensors[position] for position in group]
            chosen = sorted(overlapping(members, symbolic=False))
            found += [[(group[at], members[at].storage_offset()) for at in chosen]] * bool(chosen)
    return found
