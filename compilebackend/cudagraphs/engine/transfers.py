"""How a call's tensors reach a recording, and how its results reach the caller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from compilebackend.cudagraphs.engine.layouts import View, borrow, is_plain, may_overlap, span
from compilebackend.cudagraphs.engine.pools import Pool, is_leased
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.passes.ir.sizes import is_dense
from compilebackend.torch_private.storages import borrow_storage, clone_all, copy_all
from compilebackend.torch_private.tensors import is_zero_tensor, storage_id


class Inputs:
    """Each is read where it is, or copied into the pool."""

    def __init__(self, args: Sequence[Any], in_place: Collection[int], mutated: Collection[int]) -> None:
        self.in_place = sorted(in_place)
        self.addresses = [arg.data_ptr() if i in in_place else None for i, arg in enumerate(args)]
        self._loose = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and i not in in_place]
        self.copied = [i for i in self._loose if args[i].numel()]
        self.written = [i for i in self.copied if i in mutated]
        self._resident = {storage_id(args[i]) for i in in_place}
        self._resident_written = {storage_id(args[i]) for i in in_place if i in mutated}
        self.may_conflict = bool(self.copied and mutated)
        self._groups: list[tuple[list[Tensor], list[int]]] = []  # one launch per dtype
        self._spans: list[tuple[Tensor, int]] = []
        self._scalars: list[tuple[Tensor, int]] = []
        self._back: list[tuple[Tensor, int, bool]] = []

    @torch.inference_mode(False)
    def stand_in(self, args: Sequence[Any], device: int) -> list[Any]:
        """The arguments for the capture. Called inside it, so that the buffers come from the pool."""
        standing = [_buffer_like(arg, device) if i in self._loose else arg for i, arg in enumerate(args)]
        groups: dict[torch.dtype, tuple[list[Tensor], list[int]]] = defaultdict(lambda: ([], []))
        for i in self.copied:
            arg, target = args[i], borrow(standing[i])
            if arg.is_cpu:
                self._scalars.append((target, i))
            elif may_overlap(arg):
                self._spans.append((target := _flat(target), i))
            else:
                groups[arg.dtype][0].append(target)
                groups[arg.dtype][1].append(i)
            if i in self.written:
                self._back.append((target, i, may_overlap(arg)))
        self._groups = list(groups.values())
        return standing

    def conflict(self, args: Sequence[Any]) -> bool:
        """Whether copying would part a mutated tensor from another argument that shares its memory."""
        copied = [storage_id(args[i]) for i in self.copied]
        if not self._resident_written.isdisjoint(copied):
            return True
        written = [storage_id(args[i]) for i in self.written]
        return any(storage in self._resident or copied.count(storage) > 1 for storage in written)

    def load(self, args: Sequence[Any]) -> None:
        for targets, positions in self._groups:
            if len(targets) == 1:
                targets[0].copy_(args[positions[0]])
            else:
                copy_all(targets, [args[i] for i in positions])
        for target, i in self._spans:
            target.copy_(_flat(args[i]))
        for target, i in self._scalars:
            target.fill_(args[i])  # travels as a kernel parameter, where a copy would wait for the GPU

    def write_back(self, args: Sequence[Any]) -> None:
        for source, i, flat in self._back:
            target = args[i].data  # version counters are the caller's business, as for writes in place
            (_flat(target) if flat else target).copy_(source)


def _buffer_like(tensor: Tensor, device: int) -> Tensor:
    """Not `empty_strided`: in deterministic mode it fills the buffer, and the replay would do so too."""
    storage = torch.UntypedStorage(span(tensor) * tensor.element_size(), device=torch.device("cuda", device))
    return View.of(tensor)._replace(offset=0).on(storage)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor),), (1,))


class Outputs:
    """Each is copied out of the pool, leased in it, or taken from the inputs.

    Every replay gives them the captured results' identity, aliasing and strides.
    """

    @torch.inference_mode(False)
    def __init__(self, args: Sequence[Any], results: Sequence[Any], visible: Collection[int], pool: Pool):
        # One name for each distinct result. A tensor that is both visible and saved is copied and leased.
        names = [(id(result), i in visible) for i, result in enumerate(results)]
        tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor)}
        identical = {id(arg): i for i, arg in tensors.items()}
        bases = {storage_id(arg): i for i, arg in tensors.items()}
        constants, passed, views = {}, {}, {}
        leased: dict[Any, Tensor] = {}
        copied: dict[int, dict[Any, Tensor]] = defaultdict(dict)  # by storage
        for name, result in dict(zip(names, results)).items():
            if _is_constant(result, seen := name[1]):
                constants[name] = result
            elif storage_id(result) in bases and not (seen and is_leased(result.untyped_storage())):
                position = identical.get(id(result), bases[storage_id(result)])
                if View.of(result) == View.of(args[position]) and (id(result) in identical or not seen):
                    passed[name] = position
                else:
                    views[name] = position, _view_maker(args[position], result)
            else:
                (copied[storage_id(result)] if seen else leased)[name] = result
        dense: dict[torch.dtype, dict[Any, Tensor]] = defaultdict(dict)  # one launch for each
        self._shared: list[tuple[UntypedStorage, list[View]]] = []
        shared: list[Any] = []
        for sharing in copied.values():
            name, first = next(iter(sharing.items()))
            if len(sharing) == 1 and first.numel() and is_dense(first.shape, first.stride()):
                dense[first.dtype][name] = borrow(first)
            else:
                layouts = [View.of(tensor) for tensor in sharing.values()]
                self._shared.append((borrow_storage(first.untyped_storage()), layouts))
                shared += sharing
        self._constants, self._passed = list(constants.values()), list(passed.values())
        self._views = list(views.values())
        self._dense = [list(group.values()) for group in dense.values()]
        self.lease = pool.lease(list(leased.values())) if leased else None
        order = chain(constants, passed, views, leased, *dense.values(), shared)  # as `collect` makes them
        places = {name: place for place, name in enumerate(order)}
        self._places = [places[name] for name in names]

    def collect(self, args: Sequence[Any]) -> list[Any]:
        values = self._constants + [args[i] for i in self._passed]
        for position, view in self._views:
            values.append(view(args[position]))
        if self.lease is not None:
            values += self.lease.tensors
        for group in self._dense:
            values += clone_all(group) if len(group) > 1 else (group[0].clone(),)
        for storage, layouts in self._shared:
            copy = storage.clone()
            values += [layout.on(copy) for layout in layouts]
        return [values[place] for place in self._places]


def _is_constant(result: Any, visible: bool) -> bool:
    if not isinstance(result, Tensor) or is_zero_tensor(result):
        return True
    if not is_plain(result):
        raise Uncapturable(Reason.UNSUPPORTED_VALUE, f"a {result.layout} {type(result).__name__} result")
    if visible and not result.is_cuda:
        raise Uncapturable(Reason.HOST_WORK, f"a result on {result.device}")
    return not result.is_cuda


def _view_maker(base: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that takes the same view of a later call's argument."""
    source, target = View.of(base), View.of(view)
    shape, strides, shift = target.shape, target.strides, target.offset - source.offset
    if (source.dtype, source.conjugate, source.negative) == (target.dtype, target.conjugate, target.negative):
        # Autograd objects to a view made without gradients once its base is updated in place.
        return lambda arg: arg.as_strided(shape, strides, arg.storage_offset() + shift).detach()
    return lambda arg: target.on(arg.untyped_storage(), (arg.storage_offset() - source.offset) * arg.itemsize)
