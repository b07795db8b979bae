"""Follows the modules that a function uses: their tensors, their modes and their structure."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any

from torch import Tensor, nn

from compilebackend.cudagraphs.engine.layouts import is_plain
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.torch_private.modules import (
    BACKWARD_HOOKS,
    STRUCTURE_TABLES,
    TENSOR_TABLES,
    tensor_guards,
)


class ModuleState:
    """Reads a module's current state in a few passes at C speed. It does not keep the module alive."""

    def __init__(self, module: nn.Module) -> None:
        self._scan(module)

    def _scan(self, module: nn.Module) -> None:
        self.generation = object()
        self._tokens: dict[Hashable, object] = {}
        self._namespaces = [vars(child) for child in module.modules()]
        self._structure = [names[name] for names in self._namespaces for name in STRUCTURE_TABLES]
        self._members = self._read_structure()
        self._tables = [names[name] for names in self._namespaces for name in TENSOR_TABLES]
        loose = [(names, k) for names in self._namespaces for k, v in names.items() if isinstance(v, Tensor)]
        self._owners, self._attributes = [names for names, _ in loose], [name for _, name in loose]
        self._checked: tuple[Any, int, list[Any], object, bool] = None, -1, [], None, False
        shared = any(isinstance(child, nn.parallel.DistributedDataParallel) for child in module.modules())
        self.hooks_backward = shared or any(names[n] for names in self._namespaces for n in BACKWARD_HOOKS)

    def _read_structure(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._structure))))

    def _values(self) -> Iterator[Any]:
        registered = chain.from_iterable(map(dict.values, filter(None, self._tables)))
        return chain(registered, map(dict.get, self._owners, self._attributes))

    def read(self, module: nn.Module) -> tuple[list[Tensor], object]:
        """The CUDA tensors, and a token for all that a recording freezes about it except addresses."""
        structure = self._read_structure()
        if len(structure) != len(self._members) or not all(map(is_, structure, self._members)):
            self._scan(module)
        tensors = [value for value in self._values() if value is not None]
        training = list(map(dict.get, self._namespaces, repeat("training")))
        guards, count, modes, token, all_cuda = self._checked
        if count != len(tensors) or modes != training or (guards and not guards.check(*tensors)):
            for value in tensors:
                if not isinstance(value, Tensor):
                    self._scan(module)
                    return self.read(module)
                if not is_plain(value):
                    raise Uncapturable(Reason.UNSUPPORTED_VALUE, f"a module holds a {type(value).__name__}")
            layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
            token = self._tokens.setdefault((*layouts, *training), object())
            guards = tensor_guards(tensors)
            all_cuda = all(tensor.is_cuda for tensor in tensors)
            self._checked = guards, len(tensors), training, token, all_cuda
        return tensors if all_cuda else [tensor for tensor in tensors if tensor.is_cuda], token

    @contextlib.contextmanager
    def substituted(self, stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
        """Replaces, by `id`, the module's tensors for the length of the body."""
        places = chain(
            ((table, name) for table in self._tables for name in table), zip(self._owners, self._attributes)
        )
        originals = [(table, name, table[name]) for table, name in places if id(table.get(name)) in stand_ins]
        for table, name, original in originals:
            table[name] = stand_ins[id(original)]
        try:
            yield
        finally:
            for table, name, original in originals:
                table[name] = original


def modules_of(function: Callable[..., Any]) -> list[nn.Module]:
    """The modules that `function` is, is bound to, or names as a closure variable or a global."""
    if isinstance(function, nn.Module):
        return [function]
    named: Sequence[Any] = ()
    if isinstance(function, functools.partial):
        named = [*modules_of(function.func), *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        named = [function.__self__]
    elif inspect.isfunction(function):
        inner = inspect.unwrap(function)
        if not inspect.isfunction(inner):
            return modules_of(inner)
        in_globals = map(inner.__globals__.get, inner.__code__.co_names)
        named = [*map(_contents, inner.__closure__ or ()), *in_globals]
    return list(dict.fromkeys(value for value in named if isinstance(value, nn.Module)))


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # the variable is not assigned yet
        return cell.cell_contents
