"""Runs an operator's Python body on fake tensors, with launches and device calls mocked."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from compilebackend.passes.propagation.rollback import Snapshot, is_library
from compilebackend.passes.propagation.signature import SYMBOLIC, tensors_in
from compilebackend.torch_private import mocking, trees
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.operators import OpOverload, by_name, schema_of
from compilebackend.torch_private.registrations import is_collective
from compilebackend.torch_private.tensors import storage_id

_MEMORY_ACCESS = {
    **dict.fromkeys(("numpy", "__array__"), "converts a tensor to NumPy"),
    **dict.fromkeys(("data_ptr", "const_data_ptr", "__dlpack__"), "takes a raw pointer"),
}


class CannotInfer(Exception):
    """The message completes "... because"."""


class _MockKernel:
    """What a mocked launch returns in place of the compiled kernel. It accepts any use."""

    def _absorb(self, *args: Any, **kwargs: Any) -> _MockKernel:
        return self

    __call__ = __getitem__ = _absorb


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not schema_of(op).is_mutable:
        return []
    pairs = zip(schema_of(op).arguments, by_name(op, args, kwargs).values())
    return tensors_in([value for a, value in pairs if a.alias_info is not None and a.alias_info.is_write])


class Sandbox(mocking.IsolatedMode):
    """A fake mode for one run."""

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[int, Any] = {}  # the storages, kept so that no address is used twice
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._refusal: CannotInfer | None = None
        self._imports = self._depth = 0  # how many imports and operators are running, which are not mocked

    def run(self, body: Callable[[], Any]) -> Any:
        try:
            with self._mocks(), self._taking_back() as snapshot, mocking.with_torch_functions():
                return self._watched(body, snapshot)
        finally:
            if self._refusal is not None:  # also when the body caught it and went another way
                raise self._refusal

    def _watched(self, body: Callable[[], Any], snapshot: Snapshot) -> Any:
        with _NoMemoryAccess(self), torch.no_grad(), self, self._watching(snapshot):
            return body()

    @contextlib.contextmanager
    def _taking_back(self) -> Iterator[Snapshot]:
        snapshot = Snapshot()
        try:
            yield snapshot
        finally:
            snapshot.leave()
            # A write that never happened must not be remembered as done, say by an `initialised` flag.
            skipped = any(storage_id(fake) in self.written for _, fake in self._stand_ins.values())
            if skipped or snapshot.gained(lambda v: isinstance(v, (FakeTensor, _MockKernel, *SYMBOLIC))):
                snapshot.restore()

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or CannotInfer(f"its body {reason}")
        raise self._refusal

    def dispatch(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._imports:
            return func(*args, **kwargs)
        if self._depth or not isinstance(func, OpOverload) or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        if is_collective(func):
            self.refuse(f"runs the collective {func.name()}")
        if func is torch.ops.aten.record_stream.default:
            return None
        if func not in self.lift_fns:
            # Left to itself, the fake mode runs `real.add_(1)` for real.
            args, kwargs = trees.tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        self._note_writes(written_by(func, args, kwargs))
        touched = tensors_in((args, kwargs))
        mocking.forbid_pointers(touched, False)  # making a view reads the pointer
        self._depth += 1
        try:
            results = super().dispatch(func, types, args, kwargs)
            touched += tensors_in(results)
            return results
        finally:
            self._depth -= 1
            mocking.forbid_pointers(touched, True)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_our_fake(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            with mocking.without_torch_functions():
                self._stand_ins[id(tensor)] = tensor, self.from_tensor(tensor, static_shapes=True)
        return self._stand_ins[id(tensor)][1]

    def _note_writes(self, tensors: list[torch.Tensor]) -> None:
        self.written.update(
            (storage_id(t), t.untyped_storage()) for t in tensors if t.layout is torch.strided
        )

    @contextlib.contextmanager
    def _watching(self, snapshot: Snapshot) -> Iterator[None]:
        """Shows `snapshot` each function as it is entered, and lets imports run for real."""

        def imported(frame: types.FrameType, event: str, result: Any) -> Any:
            self._imports -= event == "return"
            return imported

        def called(frame: types.FrameType, event: str, result: Any) -> Any:
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") and not self._depth:
                self._imports += 1
                return imported
            if not self._imports and not is_library(frame.f_globals.get("__name__")):
                snapshot.enter(frame)
            return None

        previous = sys.gettrace()
        sys.settrace(called)
        try:
            yield
        finally:
            sys.settrace(previous)

    @contextlib.contextmanager
    def _mocks(self) -> Iterator[None]:
        def launch(*args: Any, **kwargs: Any) -> _MockKernel:
            real = [t for t in tensors_in((args, kwargs)) if not self.is_our_fake(t)]
            self._note_writes([self._fake(tensor) for tensor in real])
            return _MockKernel()

        nothing = lambda *args, **kwargs: None
        waiters = torch.cuda, torch.accelerator, torch.cuda.Stream, torch.cuda.Event
        mocks: list[tuple[Any, str, Callable[..., Any]]] = [
            *((owner, "synchronize", nothing) for owner in waiters),
            (torch.cuda, "empty_cache", nothing),
            (torch.SymInt, "__hash__", lambda size: hash(int(size))),  # a cache key: fixes that one size
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, mock in mocks + mocking.triton_mocks(launch):
                stack.enter_context(self._replaced(owner, name, mock))
            yield

    @contextlib.contextmanager
    def _replaced(self, owner: Any, name: str, mock: Callable[..., Any]) -> Iterator[None]:
        """Other threads, and whoever keeps the replacement after the run, get the original."""
        original, threads = vars(owner)[name], {threading.get_ident()}

        def either(*args: Any, **kwargs: Any) -> Any:
            mocked = threading.get_ident() in threads and not self._imports and not self._depth
            return (mock if mocked else original)(*args, **kwargs)

        setattr(owner, name, either)
        try:
            yield
        finally:
            threads.clear()
            setattr(owner, name, original)


class _NoMemoryAccess(TorchFunctionMode):
    """Stops the ways to a tensor's memory that bypass the dispatcher, for real tensors as for fake ones."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not self.sandbox._imports and not self.sandbox._depth:
            if name in _MEMORY_ACCESS:
                self.sandbox.refuse(_MEMORY_ACCESS[name])
            if name == "__set__" and not self.sandbox.is_our_fake(args[0]):
                self.sandbox.refuse("assigns to an attribute of a tensor that is not an argument")
        return func(*args, **(kwargs or {}))
