"""Records the Python state that a mocked body can reach, so that what it cached can be taken back.

A body that fills a cache during a mocked run would leave a fake tensor there for later, real calls to find.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_MAX_DEPTH = 8  # references followed from a name that the body uses; caches sit within three or four
_MAX_OBJECTS = 200_000  # objects visited in one run, about 0.2 s; a body can name a whole vocabulary
_MAX_CACHE_DEPTH = 4  # references from an lru_cache to a tensor: dict, link, tuple, tensor
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy", "sympy", "mpmath", "compilebackend"}
_CACHE = type(functools.lru_cache(print))
_ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device)
_SEQUENCES = (list, collections.deque, set)
_STATE_HOLDERS = ("weakref", "collections", "threading", "_thread", "argparse", "types")
_EMPTY = object()
Names = tuple[str, ...]  # those that a function's code uses


def is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _rebinds_closure(code: types.CodeType) -> bool:
    steps = dis.get_instructions(code)
    return any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps)


class _Slots:
    """The named slots of an object that is not a dict: a class, a closure cell or one with `__slots__`."""

    def __init__(self, owner: Any, names: Iterable[str] | None) -> None:
        self.owner, self.names = owner, names

    def copy(self) -> dict[str, Any]:
        if self.names is None:
            return dict(vars(self.owner))
        found = {}
        for name in self.names:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                found[name] = object.__getattribute__(self.owner, name)
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if self.names is None else object.__setattr__)(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        (delattr if self.names is None else object.__delattr__)(self.owner, name)


def _entries(mapping: Any) -> dict[Any, Any]:
    return mapping.copy() if isinstance(mapping, _Slots) else dict(dict.items(mapping))


def _reaches(value: Any, wanted: Callable[[Any], bool], depth: int) -> bool:
    """Whether `value` is or holds a wanted object, without looking into code, classes or modules."""
    level = [value]
    seen: set[int] = set()
    for _ in range(depth + 1):
        if any(map(wanted, level)):
            return True
        opaque = (*_ATOMS, type, types.ModuleType, types.FunctionType, torch.Tensor)
        level = [item for item in level if not isinstance(item, opaque) and id(item) not in seen]
        seen.update(map(id, level))
        level = gc.get_referents(*level)[:_MAX_OBJECTS]
    return False


def _holds_tensors(value: Any) -> bool:
    is_tensor = lambda item: isinstance(item, torch.Tensor)
    return isinstance(value, _CACHE) and _reaches(value, is_tensor, _MAX_CACHE_DEPTH)


class Snapshot:
    """Shallow copies of every container that the frames given to `enter` can name."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # holds the objects too, so that their ids stay theirs
        self._mappings: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._sequences: list[tuple[Any, list[Any]]] = []
        self._caches: list[tuple[Any, int]] = []
        self._always: list[Callable[[], Any]] = []
        self._keep_random_state(random)
        self._keep_random_state(sys.modules.get("numpy.random"))
        self._keep_random_state(torch.default_generator)
        for generator in torch.cuda.default_generators:  # none until CUDA is initialised
            self._keep_random_state(generator)

    def enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self._namespace(frame.f_globals, frame.f_globals, _MAX_DEPTH, code.co_names, only=code.co_names)
        given = dict(frame.f_locals)
        if _rebinds_closure(code) or any(_holds_tensors(given.get(name)) for name in code.co_freevars):
            # A frame does not lead to its cells, and this search of the heap is too slow to do for all.
            for function in gc.get_referrers(code):
                for cell in getattr(function, "__closure__", None) or ():
                    self._visit(cell, _MAX_DEPTH, code.co_names)
        # Read again: up to Python 3.12, a trace function's last reading is written back into the cells.
        for value in dict(frame.f_locals).values():
            self._visit(value, _MAX_DEPTH, code.co_names)

    def leave(self) -> None:
        """Restores what no mocked run may change: random states, and the names of bypassed caches."""
        while self._always:
            self._always.pop()()

    def gained(self, is_mock: Callable[[Any], bool]) -> bool:
        """Whether any recorded container now holds something that only exists in the mocked run."""
        return any(_reaches(value, is_mock, _MAX_DEPTH) for value in self._additions())

    def restore(self) -> None:
        for mapping, before in self._mappings.values():
            now = _entries(mapping)
            for key in now.keys() - before.keys():
                if not isinstance(now[key], types.ModuleType):  # imports ran for real
                    del mapping[key]
            for key, value in before.items():
                if now.get(key, _EMPTY) is not value:
                    mapping[key] = value
        for sequence, items in self._sequences:
            if list(map(id, sequence)) != list(map(id, items)):
                sequence.clear()
                (sequence.update if isinstance(sequence, set) else sequence.extend)(items)
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:
                cache.cache_clear()

    def _additions(self) -> Iterator[Any]:
        for mapping, before in self._mappings.values():
            for key, value in _entries(mapping).items():
                if before.get(key, _EMPTY) is not value:
                    yield key, value
        for sequence, items in self._sequences:
            known = set(map(id, items))
            yield from (item for item in list(sequence) if id(item) not in known)
        yield from (cache for cache, misses in self._caches if cache.cache_info().misses != misses)

    def _namespace(
        self, owner: Any, mapping: Any, depth: int, names: Names, only: Names | None = None
    ) -> None:
        entries = _entries(mapping)
        self._mappings.setdefault(id(owner), (mapping, entries))
        for key in entries if only is None else entries.keys() & only:
            if _holds_tensors(value := entries[key]):
                # An lru_cache can only be emptied whole, which would lose its real tensors. Go around it.
                mapping[key] = value.__wrapped__
                self._always.append(functools.partial(mapping.__setitem__, key, value))
            else:
                self._visit(value, depth - 1, names)

    def _visit(self, value: Any, depth: int, names: Names) -> None:
        kind = type(value)
        if depth < 0 or kind in _ATOMS or len(self._seen) > _MAX_OBJECTS:
            return
        if issubclass(kind, types.ModuleType):  # not marked as seen: each frame uses other names of it
            if not is_library(value.__name__):
                self._namespace(vars(value), vars(value), depth, names, only=names)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if self._keep_random_state(value):
            return
        if kind is _CACHE:
            self._caches.append((value, value.cache_info().misses))
        elif kind is types.CellType:
            self._namespace(value, _Slots(value, ["cell_contents"]), depth, names)
        elif issubclass(kind, type):
            for base in value.__mro__:
                if not is_library(base.__module__):
                    self._namespace(base, _Slots(base, None), depth, names)
        elif issubclass(kind, dict):
            self._namespace(value, value, depth, names)
        else:
            if issubclass(kind, _SEQUENCES):
                self._sequences.append((value, list(value)))
            for part in self._parts(value, depth, names):
                self._visit(part, depth - 1, names)

    def _parts(self, value: Any, depth: int, names: Names) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, (*_SEQUENCES, tuple)):
            return list(value)
        if kind in (types.MethodType, functools.partial, staticmethod, classmethod):
            return gc.get_referents(value)
        holder = kind.__module__ in _STATE_HOLDERS or kind is types.FunctionType
        holder = holder or issubclass(kind, (torch.nn.Module, torch.Tensor))
        if is_library(kind.__module__) and not holder:
            return ()
        if issubclass(kind, torch.Tensor) and kind not in (torch.Tensor, torch.nn.Parameter):
            return ()  # a fake tensor leads into the tracing machinery
        members = [
            item for base in kind.__mro__ if not is_library(base.__module__) for item in vars(base).items()
        ]
        if slots := [name for name, member in members if type(member) is types.MemberDescriptorType]:
            self._namespace(value, _Slots(value, slots), depth, names)
        if issubclass(kind, threading.local):
            return [kind, value.__dict__]
        return [kind, vars(value)] if kind.__dictoffset__ else [kind]

    def _keep_random_state(self, value: Any) -> bool:
        kind, numpy = type(value), sys.modules.get("numpy.random")
        if kind is random.Random or value is random:
            self._always.append(functools.partial(value.setstate, value.getstate()))
        elif kind is torch.Generator or (numpy and (kind is numpy.RandomState or value is numpy)):
            self._always.append(functools.partial(value.set_state, value.get_state()))
        elif numpy and kind is numpy.Generator:
            bits = value.bit_generator
            self._always.append(functools.partial(setattr, bits, "state", bits.state))
        else:
            return False
        return True
