"""Takes arguments and results apart into tensors, modules and a hashable outline, and puts them together."""

from __future__ import annotations

import enum
import functools
import numbers
import types
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilebackend.cudagraphs.engine.layouts import is_plain
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.torch_private.storages import view_base
from compilebackend.torch_private.trees import SUPPORTED_NODES

# An outline is a tuple whose first item is its kind, as `Assembler.build` lists them.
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
            return "constant", value, kind
        if kind is float:
            return "float", value.hex()  # tells -0.0 from 0.0, and makes NaN equal itself
        if depth > _DEEPEST:
            raise Uncapturable(Reason.UNSUPPORTED_VALUE, f"a {kind.__name__} that contains itself")
        if kind is tuple or kind is list:
            return "sequence", kind, *[self.outline(item, depth + 1) for item in value]
        if kind is dict:
            return "dict", tuple(value), *[self.outline(item, depth + 1) for item in value.values()]
        if isinstance(value, nn.Module):
            self.modules.append(value)
            return "module", len(self.modules) - 1
        if isinstance(value, _IMMUTABLE):
            return "constant", value, kind
        if kind is slice:
            return "call", slice, *[self.outline(end) for end in (value.start, value.stop, value.step)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "call", kind, *[self.outline(item, depth + 1) for item in value]
        if (node := SUPPORTED_NODES.get(kind)) is not None:
            children, context = node.flatten_fn(value)
            return "registered", kind, *[self.outline(each, depth + 1) for each in (list(children), context)]
        if _is_record(kind):
            return "record", kind, self.outline(vars(value), depth + 1)
        return self._unsupported(Reason.UNSUPPORTED_VALUE, f"a {kind.__name__}")

    def _tensor(self, tensor: Tensor) -> Outline:
        if not is_plain(tensor):
            return self._unsupported(Reason.UNSUPPORTED_VALUE, f"a {tensor.layout} {type(tensor).__name__}")
        if not tensor.is_cuda:
            if not tensor.is_cpu or tensor.dim() or tensor.requires_grad:
                return self._unsupported(Reason.HOST_WORK, f"a tensor on {tensor.device}")
            self.scalars.append(tensor)
            return "scalar", tensor.dtype, self.outline(tensor.item())
        base = view_base(tensor) if self._bases and tensor.grad_fn is not None else tensor
        if base is not tensor and id(base) in self._bases:
            if (base.dtype, base.is_conj()) != (tensor.dtype, tensor.is_conj()):
                return self._unsupported(
                    Reason.AUTOGRAD, "two results read the same memory as different types"
                )
            shift = tensor.storage_offset() - base.storage_offset()
            return "view", self._tensor(base), tensor.shape, tensor.stride(), shift
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        flags = tensor.get_device(), tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
        return "tensor", place, tensor.shape, tensor.stride(), tensor.dtype, flags

    def _unsupported(self, reason: Reason, detail: str) -> Outline:
        self._problem = self._problem or (reason, detail)
        return "constant", None, None


def outline_result(result: Any, made: Callable[[Tensor], bool]) -> tuple[Parts, Outline]:
    """Results that share memory stay views of each other, so that autograd follows a later write to one."""
    parts = Parts()
    outline = parts.outline(result)
    differentiable = [tensor for tensor in parts.tensors if tensor.grad_fn is not None and made(tensor)]
    owners = Counter(id(view_base(tensor)) for tensor in differentiable)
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


class Assembler:
    __slots__ = ("modules", "scalars", "tensors")

    def __init__(self, tensors: Sequence[Tensor], modules: Sequence[nn.Module]) -> None:
        self.tensors, self.modules = tensors, modules
        self.scalars: list[Tensor] = []

    def build(self, outline: Outline) -> Any:
        kind, first = outline[0], outline[1]
        if kind == "tensor":
            return self.tensors[first]
        if kind == "sequence":
            return first(map(self.build, outline[2:]))
        if kind == "constant":
            return first
        if kind == "dict":
            return dict(zip(first, map(self.build, outline[2:])))
        if kind == "float":
            return float.fromhex(first)
        if kind == "module":
            return self.modules[first]
        if kind == "view":
            base = self.build(first)
            return base.as_strided(outline[2], outline[3], base.storage_offset() + outline[4])
        if kind == "scalar":
            self.scalars.append(torch.tensor(self.build(outline[2]), dtype=first, device="cpu"))
            return self.scalars[-1]
        if kind == "record":
            vars(record := first.__new__(first)).update(self.build(outline[2]))
            return record
        make = SUPPORTED_NODES[first].unflatten_fn if kind == "registered" else first  # or a "call"
        return make(*map(self.build, outline[2:]))
