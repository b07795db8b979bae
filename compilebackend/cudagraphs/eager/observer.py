"""Watches the operators of an eager function: what it reads, writes and keeps, and what stops a capture."""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from compilebackend.cudagraphs.engine import operators
from compilebackend.cudagraphs.engine.layouts import is_plain
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable, user_line
from compilebackend.torch_private.fakes import TorchDispatchMode
from compilebackend.torch_private.gradients import running_backward
from compilebackend.torch_private.operators import OpOverload, by_name, composite_kernel, name_of
from compilebackend.torch_private.storages import version, view_base
from compilebackend.torch_private.trees import tree_map_only
from compilebackend.torch_private.triton import on_each_launch

_RESTRIDING = frozenset({"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_"})


# A tensor that the function was not given and did not make, and its version when it was first seen.
Outsider = tuple[weakref.ref[Tensor], int]


class Observer(TorchDispatchMode):
    """When `capturing`, it raises before an operator that CUDA would refuse or a replay would leave out."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Iterable[Tensor], scalars: Sequence[Tensor], device: int, capturing: bool):
        super().__init__()
        self.launches = 0
        self.written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.restrided: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # read beyond a tensor's bounds
        self._outside: weakref.WeakKeyDictionary[UntypedStorage, Outsider] = weakref.WeakKeyDictionary()
        self.opaque_writes = False
        self.ran_backward = False
        self._paused = False
        self._device, self._capturing = device, capturing
        self._task = running_backward()
        self._given = weakref.WeakSet(tensor.untyped_storage() for tensor in (*inputs, *scalars))
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._results: list[tuple[weakref.ref[Tensor], OpOverload]] = []
        self._refusal: tuple[Reason, str] | None = None

    @contextlib.contextmanager
    def watching(self, saver: Any = None) -> Iterator[None]:
        """Autograd saves through `saver.pack` and `saver.unpack` meanwhile."""
        saves = saver and torch.is_grad_enabled()
        saving = saved_tensors_hooks(saver.pack, saver.unpack) if saves else contextlib.nullcontext()
        # A cast that autocast has cached would be missing from the graph, and would go stale.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self, saving, on_each_launch(self._on_triton_launch):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
        if self._refusal is not None:  # the function caught the exception
            raise Uncapturable(*self._refusal)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _on_triton_launch(self, _metadata: object) -> None:
        self.launches += 1
        self.opaque_writes = True

    def made(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._made

    def knows(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage in self._given or storage in self._made or storage in self._outside

    def cuda_outsiders(self) -> dict[UntypedStorage, Outsider]:
        return {storage: seen for storage, seen in self._outside.items() if storage.device.type == "cuda"}

    def check_nothing_kept(self, returned: Sequence[Tensor]) -> None:
        """Raises if a tensor made during the call outlives it, other than by being returned."""
        allowed = {id(tensor) for tensor in returned} | {id(view_base(tensor)) for tensor in returned}
        for result, op in self._results:
            if result() is not None and id(result()) not in allowed and not self._capturing:
                gc.collect()  # it may only be waiting in a dead cycle
            if result() is not None and id(result()) not in allowed:
                raise Uncapturable(Reason.SIDE_EFFECT, f"the function stores a result of {op}")

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or not isinstance(op, OpOverload):
            if self._capturing and not self._paused:
                self._refuse(Reason.UNSAFE_OPERATOR, op)
            return op(*args, **kwargs)
        if kernel := composite_kernel(op):  # under inference mode, it arrives whole
            with self:
                return kernel(*args, **kwargs)
        arguments = by_name(op, args, kwargs)
        tensors = operators.tensors_in(arguments)
        if self._capturing and (reason := self._obstacle(op, arguments, tensors)):
            self._refuse(reason, op)
        self._note_arguments(op, arguments, list(filter(is_plain, tensors)))
        reads_seed = name_of(op) in operators.SEED_READERS
        results = operators.call_with_seeds_placed(op, *args, **kwargs) if reads_seed else op(*args, **kwargs)
        for tensor in filter(is_plain, operators.tensors_in(results)):
            storage = tensor.untyped_storage()
            if storage not in self._given and storage not in self._outside:
                self._made.add(storage)
                if tensor.is_cuda:
                    self._results.append((weakref.ref(tensor), op))
        on_gpu = any(tensor.is_cuda for tensor in (*tensors, *operators.tensors_in(results)))
        self.launches += on_gpu and not op.is_view
        return results

    def _note_arguments(self, op: OpOverload, arguments: dict[str, Any], tensors: list[Tensor]) -> None:
        self.ran_backward |= running_backward() != self._task
        if name_of(op) == "lift_fresh":  # `torch.tensor` made its argument out of sight
            return
        for tensor in tensors:
            if not self.knows(tensor):
                owner = view_base(tensor)
                self._outside[tensor.untyped_storage()] = weakref.ref(owner), version(owner)
            if name_of(op) in _RESTRIDING:
                self.restrided.add(tensor.untyped_storage())
        self.written.update(t.untyped_storage() for t in operators.written_by(op, arguments) if is_plain(t))

    def _obstacle(self, op: OpOverload, arguments: dict[str, Any], tensors: list[Tensor]) -> Reason | None:
        if not all(map(is_plain, tensors)):
            return Reason.UNSUPPORTED_VALUE
        target = arguments.get("device")
        gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
        if target is not None and target.type == "cuda":
            gpus.add(torch.cuda.current_device() if target.index is None else target.index)
        if name_of(op) == "lift_fresh":
            return Reason.HOST_WORK if gpus and tensors[0].numel() else None
        if gpus - {self._device}:
            return Reason.DEVICES
        # CPU values may be frozen as long as they follow from the outline alone.
        host = [tensor.untyped_storage() for tensor in tensors if not tensor.is_cuda]
        if not all(storage in self._made or storage in self._given for storage in host):
            return Reason.HOST_WORK
        if gpus:
            return operators.obstacle(op, tree_map_only(Tensor, operators.TensorKind.of, arguments))
        own = all(map(self.made, operators.written_by(op, arguments)))
        return None if own and torch.Tag.nondeterministic_seeded not in op.tags else Reason.HOST_WORK

    def _refuse(self, reason: Reason, op: object) -> NoReturn:
        self._refusal = self._refusal or (reason, f"{op}{user_line(traceback.walk_stack(None))}")
        raise Uncapturable(*self._refusal)
