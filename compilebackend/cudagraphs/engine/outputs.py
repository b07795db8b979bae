"""How a replay's results reach the caller: copied out of the pool, leased in it, or taken from the inputs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from compilebackend.cudagraphs.engine.layouts import Layout, borrow, borrow_storage, is_dense, is_plain
from compilebackend.cudagraphs.engine.pools import Lease, Pool, is_leased
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.torch_private.tensors import is_zero_tensor, storage_id


def _clone_by_copy(tensors: list[Tensor]) -> list[Tensor]:
    clones = list(map(torch.empty_like, tensors))
    torch._foreach_copy_(clones, tensors)
    return clones


_clone_all = getattr(torch, "_foreach_clone", _clone_by_copy)


class Outputs:
    """Reproduces the captured results' identity, aliasing and strides on each replay."""

    def __init__(self, args: Sequence[Any], results: Sequence[Any], visible: Collection[int], pool: Pool):
        self._constants: list[Any] = []
        self._passed: list[int] = []
        self._views: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self._dense: list[list[Tensor]] = []  # one launch per dtype
        self._shared: list[tuple[UntypedStorage, list[Layout]]] = []
        # One name for each distinct result. A tensor that is both visible and saved is copied and leased.
        names = [(id(result), i in visible) for i, result in enumerate(results)]
        kinds: defaultdict[str, list[tuple[int, bool]]] = defaultdict(list)
        distinct = dict(zip(names, results))
        tensors = {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor)}
        identical = {id(arg): i for i, arg in tensors.items()}
        bases = {storage_id(arg): i for i, arg in tensors.items()}
        to_copy: defaultdict[int, list[tuple[int, bool]]] = defaultdict(list)
        for name, result in distinct.items():
            if _is_constant(result, name[1]):
                kinds["constant"].append(name)
                self._constants.append(result)
            elif storage_id(result) in bases and not (name[1] and is_leased(result.untyped_storage())):
                position = identical.get(id(result), bases[storage_id(result)])
                if Layout.of(result) == Layout.of(args[position]) and (name[0] in identical or not name[1]):
                    kinds["passed"].append(name)
                    self._passed.append(position)
                else:
                    kinds["view"].append(name)
                    self._views.append((position, _view_maker(args[position], result)))
            else:
                (to_copy[storage_id(result)] if name[1] else kinds["leased"]).append(name)
        with torch.inference_mode(False):
            leased = [distinct[name] for name in kinds["leased"]]
            self.lease: Lease | None = pool.lease(leased) if leased else None
            copied = self._plan_copies(
                [{name: distinct[name] for name in group} for group in to_copy.values()]
            )
        order = [*kinds["constant"], *kinds["passed"], *kinds["view"], *kinds["leased"], *copied]
        places = {name: place for place, name in enumerate(order)}
        self._places = [places[name] for name in names]

    def _plan_copies(self, storages: list[dict[Any, Tensor]]) -> list[Any]:
        """Returns the names in the order in which `collect` makes them."""
        dense: defaultdict[torch.dtype, dict[Any, Tensor]] = defaultdict(dict)
        shared: list[Any] = []
        for sharing in storages:
            name, first = next(iter(sharing.items()))
            if len(sharing) == 1 and is_dense(first) and first.numel():
                dense[first.dtype][name] = borrow(first)
            else:
                layouts = [Layout.of(tensor) for tensor in sharing.values()]
                self._shared.append((borrow_storage(first.untyped_storage()), layouts))
                shared += sharing
        self._dense = [list(group.values()) for group in dense.values()]
        return [name for group in dense.values() for name in group] + shared

    def collect(self, args: Sequence[Any]) -> list[Any]:
        values = self._constants + [args[i] for i in self._passed]
        for position, view in self._views:
            values.append(view(args[position]))
        if self.lease is not None:
            values += self.lease.tensors
        for group in self._dense:
            values += _clone_all(group) if len(group) > 1 else (group[0].clone(),)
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
    source, target = Layout.of(base), Layout.of(view)
    if (source.dtype, source.conjugate, source.negative) == (target.dtype, target.conjugate, target.negative):
        return functools.partial(_restride, target.shape, target.strides, target.offset - source.offset)
    return lambda arg: target.on(arg.untyped_storage(), (arg.storage_offset() - source.offset) * arg.itemsize)


def _restride(shape: tuple[int, ...], strides: tuple[int, ...], shift: int, base: Tensor) -> Tensor:
    # Autograd objects to a view made without gradients once its base is updated in place.
    return base.as_strided(shape, strides, base.storage_offset() + shift).detach()
