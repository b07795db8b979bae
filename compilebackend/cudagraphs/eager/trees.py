"""Takes arguments and results apart into tensors, modules and a hashable outline, and puts them together."""

from __future__ import annotations

import enum
import functools
import numbers
import types
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from compilebackend.cudagraphs.engine.layouts import is_plain
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable

# An outline is a tuple whose first item is the function that rebuilds it from the whole tuple.
Outline = tuple[Any, ...]

_DEEPEST = 32  # levels of nesting; anything deeper refers to itself
_ATOMS = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size})
_IMMUTABLE = (
    *(enum.Enum, numbers.Number, str, range, frozenset, type, torch.layout, torch.memory_format),
    *(types.FunctionType, types.BuiltinFunctionType, types.EllipsisType),
)


class Parts:
    """The distinct CUDA tensors and the modules of a value, in the order met.

    A differentiable view of one of `bases`, which are ids, is outlined as such and its base is listed.
    """

    __slots__ = ("_bases", "_places", "_problem", "modules", "scalars", "tensors")

    def __init__(self, bases: Collection[int] = ()) -> None:
        self._bases = bases
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.scalars: list[Tensor] = []  # 0-d CPU tensors, whose values are in the outline
        self._places: dict[int, int] = {}
        self._problem: tuple[Reason, str] | None = None

    @property
    def on_host(self) -> bool:
        return bool(self.scalars) or (self._problem is not None and self._problem[0] is Reason.HOST_WORK)

    def check(self) -> None:
        """Raises if the outline does not stand for everything that was met."""
        if self._problem is not None:
            raise Uncapturable(*self._problem)

    def outline(self, value: Any, depth: int = 0) -> Outline:
        kind: Any = type(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if kind in _ATOMS:
            return _constant, value, kind
        if kind is float:
            return _float, value.hex()  # tells -0.0 from 0.0, and makes NaN equal itself
        if depth > _DEEPEST:
            raise Uncapturable(Reason.UNSUPPORTED_VALUE, f"a {kind.__name__} that contains itself")
        if kind is tuple or kind is list:
            return _sequence, kind, *[self.outline(item, depth + 1) for item in value]
        if kind is dict:
            return _dict, tuple(value), *[self.outline(item, depth + 1) for item in value.values()]
        if isinstance(value, nn.Module):
            self.modules.append(value)
            return _module, len(self.modules) - 1
        if isinstance(value, _IMMUTABLE):
            return _constant, value, kind
        if kind is slice:
            return _call, slice, *[self.outline(end) for end in (value.start, value.stop, value.step)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return _call, kind, *[self.outline(item, depth + 1) for item in value]
        if (node := _pytree.SUPPORTED_NODES.get(kind)) is not None:
            children, context = node.flatten_fn(value)
            return (
                _registered,
                kind,
                self.outline(list(children), depth + 1),
                self.outline(context, depth + 1),
            )
        if _is_record(kind):
            return _record, kind, self.outline(vars(value), depth + 1)
        return self._unsupported(Reason.UNSUPPORTED_VALUE, f"a {kind.__name__}")

    def _tensor(self, tensor: Tensor) -> Outline:
        if not is_plain(tensor):
            return self._unsupported(Reason.UNSUPPORTED_VALUE, f"a {tensor.layout} {type(tensor).__name__}")
        if not tensor.is_cuda:
            if not tensor.is_cpu or tensor.dim() or tensor.requires_grad:
                return self._unsupported(Reason.HOST_WORK, f"a tensor on {tensor.device}")
            self.scalars.append(tensor)
            return _scalar, tensor.dtype, self.outline(tensor.item())
        if self._bases and id(base := tensor._base) in self._bases and tensor.grad_fn is not None:
            if (base.dtype, base.is_conj()) != (tensor.dtype, tensor.is_conj()):
                return self._unsupported(
                    Reason.AUTOGRAD, "two results read the same memory as different types"
                )
            shift = tensor.storage_offset() - base.storage_offset()
            return _view, self._tensor(base), tensor.shape, tensor.stride(), shift
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        flags = tensor.get_device(), tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
        return _tensor, place, tensor.shape, tensor.stride(), tensor.dtype, flags

    def _unsupported(self, reason: Reason, detail: str) -> Outline:
        self._problem = self._problem or (reason, detail)
        return _constant, None, None


def outline_result(result: Any, made: Callable[[Tensor], bool]) -> tuple[Parts, Outline]:
    """Results that share memory stay views of each other, so that autograd follows a later write to one."""
    parts = Parts()
    outline = parts.outline(result)
    differentiable = [tensor for tensor in parts.tensors if tensor.grad_fn is not None and made(tensor)]
    owners = Counter(id(tensor if tensor._base is None else tensor._base) for tensor in differentiable)
    if bases := {owner for owner, count in owners.items() if count > 1}:
        parts = Parts(bases)
        outline = parts.outline(result)
    parts.check()
    return parts, outline


@functools.cache
def _is_record(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, like a dataclass or a key-value cache."""
    if kind is types.SimpleNamespace:
        return True
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not slots


class Builder:
    __slots__ = ("modules", "scalars", "tensors")

    def __init__(self, tensors: Sequence[Tensor], modules: Sequence[nn.Module]) -> None:
        self.tensors, self.modules = tensors, modules
        self.scalars: list[Tensor] = []

    def build(self, outline: Outline) -> Any:
        return outline[0](self, outline)


def _constant(_builder: Builder, outline: Outline) -> Hashable:
    return outline[1]


def _float(_builder: Builder, outline: Outline) -> float:
    return float.fromhex(outline[1])


def _tensor(builder: Builder, outline: Outline) -> Tensor:
    return builder.tensors[outline[1]]


def _view(builder: Builder, outline: Outline) -> Tensor:
    base = builder.build(outline[1])
    return base.as_strided(outline[2], outline[3], base.storage_offset() + outline[4])


def _scalar(builder: Builder, outline: Outline) -> Tensor:
    builder.scalars.append(torch.tensor(builder.build(outline[2]), dtype=outline[1], device="cpu"))
    return builder.scalars[-1]


def _module(builder: Builder, outline: Outline) -> nn.Module:
    return builder.modules[outline[1]]


def _sequence(builder: Builder, outline: Outline) -> Any:
    return outline[1](map(builder.build, outline[2:]))


def _dict(builder: Builder, outline: Outline) -> dict[Any, Any]:
    return dict(zip(outline[1], map(builder.build, outline[2:])))


def _call(builder: Builder, outline: Outline) -> Any:
    make: Callable[..., Any] = outline[1]
    return make(*map(builder.build, outline[2:]))


def _registered(builder: Builder, outline: Outline) -> Any:
    return _pytree.SUPPORTED_NODES[outline[1]].unflatten_fn(*map(builder.build, outline[2:]))


def _record(builder: Builder, outline: Outline) -> Any:
    record = outline[1].__new__(outline[1])
    vars(record).update(builder.build(outline[2]))
    return record
