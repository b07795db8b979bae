"""Follows the Python values that a graphed function can reach, which a recording would freeze.

They are found by name: the globals and closure variables of the user's code, and each attribute that any of
the code mentions, on every object that is found on the way.
"""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compilebackend.cudagraphs.eager.modules import ModuleState
from compilebackend.cudagraphs.engine.recorder import calls_to_wait
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable

MAX_ITEMS = 1024  # of a container; of a larger one, such as a vocabulary, only the length is followed

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_IMPLICIT = ("__call__", "__getattr__", "__getitem__", "__iter__", "__enter__", "__exit__", "__wrapped__")
_BUILT_IN = frozenset(vars(nn.Module()))  # a module's tables of members and hooks, and its mode
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parents[1])),
)


class Watch:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._getters: list[Callable[[], Any]] = []
        self._kept: list[Any] = []  # so that no other object gets their ids
        self._ids: list[int] | None = None
        self._epoch = object()
        self._token: Hashable = None
        self._scans = self._rest = 0

    def read(self, root: Any, known: dict[nn.Module, ModuleState], names: Collection[str] = ()) -> Hashable:
        """A token that is equal for two calls only if the values are.

        The tensors, children, hooks and modes of the `known` modules are left to their states.
        """
        if self._rest:
            self._rest -= 1
            raise Uncapturable(Reason.SIDE_EFFECT, "objects that the function can reach keep changing")
        generations = [state.generation for state in known.values()]
        values = self._values() + generations
        if list(map(id, values)) == self._ids:
            self._scans = 0
            return self._token
        if self._ids is None or _objects(values, map(id, values)) != _objects(self._kept, self._ids):
            walk = _Walk(root, known, names)
            self.names, self._getters, self._epoch = walk.names, walk.getters, object()
            self._scans += 1
            self._rest = calls_to_wait(self._scans)
            values = self._values() + generations
        else:
            self._scans = 0
        self._ids = list(map(id, values))
        self._kept = [... if isinstance(value, Tensor) else value for value in values]
        self._token = self._epoch, repr([value for value in values if type(value) in _SCALARS])
        return self._token

    def _values(self) -> list[Any]:
        try:
            return [get() for get in self._getters]
        except (IndexError, ValueError):  # a list has shrunk, or a closure variable was deleted
            return []


def _objects(values: Iterable[Any], ids: Iterable[int]) -> list[int | None]:
    return [None if type(value) in _SCALARS else each for value, each in zip(values, ids)]


def _has_length(container: Any, length: int) -> Any:
    """Not a scalar once it differs, so that the new items are looked at."""
    return None if len(container) == length else ...


class _Walk:
    def __init__(self, root: Any, known: Iterable[nn.Module], names: Collection[str]) -> None:
        self.names = {*_IMPLICIT, *names}
        self.getters: list[Callable[[], Any]] = []
        self._known = {id(child) for module in known for child in module.modules()}
        self._seen: dict[int, Any] = {}
        self._pending = [root]
        self._objects: list[tuple[Any, set[str]]] = []  # with the attributes that were not mentioned so far
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for owner, unread in self._objects:
                for name in sorted(unread & self.names):
                    unread.remove(name)
                    self._attribute(owner, name)

    def _follow(self, get: Callable[[], Any]) -> None:
        self._pending.append(get())
        self.getters.append(get)

    def _count(self, container: Any) -> None:
        self.getters.append(partial(_has_length, container, len(container)))

    def _visit(self, value: Any) -> None:
        if type(value) in _SCALARS or isinstance(value, Tensor) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            self._pending += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, tuple):
            self._pending += value[:MAX_ITEMS]
        elif isinstance(value, (dict, list, set)):
            self._container(value)
        elif type(value).__name__ == "ndarray" and value.size <= MAX_ITEMS:
            self.getters.append(value.tobytes)
        if _has_attributes(value):
            self._objects.append((value, set(vars(value))))
            if isinstance(value, type):
                self._pending += value.__bases__
            elif not isinstance(value, types.ModuleType):
                self._pending.append(type(value))
                self._count(vars(value))
        if id(value) in self._known:
            self._pending += value.children()

    def _container(self, value: Any) -> None:
        self._count(value)
        if len(value) <= MAX_ITEMS and isinstance(value, dict):
            for key in list(value):
                self._follow(partial(dict.get, value, key, ...))
        elif len(value) <= MAX_ITEMS and isinstance(value, list):
            for position in range(len(value)):
                self._follow(partial(getitem, value, position))

    def _function(self, function: types.FunctionType) -> None:
        names, variables = _mentioned(function.__code__)
        self.names |= names
        self._pending += [vars(function).get("__wrapped__"), function.__defaults__]
        for name in variables:
            if name in function.__globals__:
                self._follow(partial(function.__globals__.get, name, ...))
        for cell in function.__closure__ or ():
            try:
                if _is_installed(function.__code__):  # a decorator, which leads to the user's code
                    self._pending += filter(callable, [cell.cell_contents])
                else:
                    self._follow(partial(getattr, cell, "cell_contents"))
            except ValueError:  # the variable is not assigned yet
                continue

    def _attribute(self, owner: Any, name: str) -> None:
        value = vars(owner).get(name)
        if isinstance(owner, type) and (hasattr(type(value), "__get__") or _is_library(owner)):
            self._pending += [value] * hasattr(type(value), "__get__")
        elif id(owner) in self._known and (name in _BUILT_IN or isinstance(value, Tensor)):
            self._pending += vars(owner)[name].values() if name.endswith("_hooks") else ()
        else:
            self._follow(partial(vars(owner).get, name, ...))


def _is_installed(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_INSTALLED) or "site-packages" in code.co_filename


def _is_library(value: type | types.ModuleType) -> bool:
    name = value.__module__ if isinstance(value, type) else value.__name__
    package = str(name).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "triton", "numpy", "compilebackend")


def _has_attributes(value: Any) -> bool:
    """That are the user's, unlike those of a logger or of a compiler."""
    if not (isinstance(value, type) or type(value).__dictoffset__):
        return False
    if isinstance(value, types.ModuleType):
        return not _is_library(value)
    kind = value if isinstance(value, type) else type(value)
    stateful = issubclass(kind, (nn.Module, torch.optim.Optimizer)) or kind.__name__.endswith("Namespace")
    return stateful or not _is_library(kind)


@functools.lru_cache(maxsize=4096)
def _mentioned(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that may be attributes, and the globals unless the code is a library's."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    steps = () if _is_installed(code) else dis.get_instructions(code)
    variables = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names |= _mentioned(inner)[0]
            variables |= _mentioned(inner)[1]
    return frozenset(names), frozenset(variables)
