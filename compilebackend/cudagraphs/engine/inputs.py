"""How a call's tensors reach a recording: read where they are, or copied into its pool."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.cudagraphs.engine.layouts import Layout, borrow, may_overlap, span
from compilebackend.torch_private.tensors import storage_id


class Inputs:
    """Built inside the capture, so that the buffers come from the pool. `stand_in` gives the arguments."""

    def __init__(self, args: Sequence[Any], in_place: Collection[int], mutated: Collection[int]) -> None:
        self.in_place = sorted(in_place)
        self.addresses = [arg.data_ptr() if i in in_place else None for i, arg in enumerate(args)]
        self._copied = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and i not in in_place]
        self._written = [i for i in self._copied if i in mutated and args[i].numel()]
        self._resident = {storage_id(args[i]) for i in in_place}
        self._resident_written = {storage_id(args[i]) for i in in_place if i in mutated}
        self.may_conflict = bool(self._copied and mutated)
        self._groups: list[tuple[list[Tensor], list[int]]] = []  # one launch per dtype
        self._spans: list[tuple[Tensor, int]] = []
        self._scalars: list[tuple[Tensor, int]] = []
        self._back: list[tuple[Tensor, int]] = []

    def stand_in(self, args: Sequence[Any], device: int) -> list[Any]:
        standing = list(args)
        groups: defaultdict[torch.dtype, tuple[list[Tensor], list[int]]] = defaultdict(lambda: ([], []))
        with torch.inference_mode(False):
            for i in self._copied:
                arg = args[i]
                standing[i] = _buffer_like(arg, device)
                if not arg.numel():
                    continue
                target = borrow(standing[i])
                if arg.is_cpu:
                    self._scalars.append((target, i))
                elif may_overlap(arg):
                    target = _flat(target)
                    self._spans.append((target, i))
                else:
                    groups[arg.dtype][0].append(target)
                    groups[arg.dtype][1].append(i)
                if i in self._written:
                    self._back.append((target, i))
        self._groups = list(groups.values())
        return standing

    def conflict(self, args: Sequence[Any]) -> bool:
        """Whether copying would part a mutated tensor from another argument that shares its memory."""
        copied = [storage_id(args[i]) for i in self._copied]
        if not self._resident_written.isdisjoint(copied):
            return True
        written = [storage_id(args[i]) for i in self._written]
        return any(storage in self._resident or copied.count(storage) > 1 for storage in written)

    def load(self, args: Sequence[Any]) -> None:
        for targets, positions in self._groups:
            if len(targets) == 1:
                targets[0].copy_(args[positions[0]])
            else:
                torch._foreach_copy_(targets, [args[i] for i in positions])
        for target, i in self._spans:
            target.copy_(_flat(args[i]))
        for target, i in self._scalars:
            target.fill_(args[i])  # travels as a kernel parameter, where a copy would wait for the GPU

    def write_back(self, args: Sequence[Any]) -> None:
        for source, i in self._back:
            target = args[i].data  # version counters are the caller's business, as for writes in place
            (_flat(target) if may_overlap(target) else target).copy_(source)


def _buffer_like(tensor: Tensor, device: int) -> Tensor:
    """Not `empty_strided`: in deterministic mode it fills the buffer, and the replay would do so too."""
    storage = torch.UntypedStorage(span(tensor) * tensor.element_size(), device=torch.device("cuda", device))
    return dataclasses.replace(Layout.of(tensor), offset=0).on(storage)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,))
