"""An operator call and its results as plain, hashable data that holds no tensor and no shape environment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import sympy
import torch

from compilebackend.torch_private import trees
from compilebackend.torch_private.operators import OpOverload, schema_of

Size: TypeAlias = int | sympy.Expr
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TYPICAL_SIZE = 64  # elements; any value above 1 orders the strides of a dense tensor correctly


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    def map(self, change: Callable[[Any], Any]) -> TensorSpec:
        sizes, strides = tuple(map(change, self.sizes)), tuple(map(change, self.strides))
        return dataclasses.replace(self, sizes=sizes, strides=strides)


def describe(value: Any) -> Any:
    """Replaces tensors by their specs, symbolic numbers by their expressions and lists by tuples."""
    if isinstance(value, (list, tuple)):
        return tuple(map(describe, value))
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return TensorSpec(describe(value.shape), describe(value.stride()), value.dtype, value.device)
    if isinstance(value, SYMBOLIC):
        return plain(value.node.expr)
    return value


def plain(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def unbind(op: OpOverload, values: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
    """From a value for each argument of the schema."""
    pairs = list(zip(schema_of(op).arguments, values))
    return [v for a, v in pairs if not a.kwarg_only], {a.name: v for a, v in pairs if a.kwarg_only}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in trees.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def dense_strides(sizes: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """The strides of a tensor without gaps whose axes lie in `order`, outermost first."""
    strides, step = [1] * len(sizes), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * sizes[axis]
    return tuple(strides)


def axis_order(spec: TensorSpec) -> tuple[int, ...]:
    """The axes from outermost to innermost. Those of size 1 stay where they are."""

    def magnitude(axis: int) -> int:
        stride = sympy.sympify(spec.strides[axis])
        return int(stride.xreplace(dict.fromkeys(stride.free_symbols, sympy.Integer(_TYPICAL_SIZE))))

    by_stride = iter(
        sorted((a for a, size in enumerate(spec.sizes) if size != 1), key=magnitude, reverse=True)
    )
    return tuple(axis if size == 1 else next(by_stride) for axis, size in enumerate(spec.sizes))


def home_device(arguments: Any) -> torch.device:
    """The device whose kernel serves a call: any other wins over the CPU, and tensors over `device=`."""
    leaves = trees.tree_leaves(arguments)
    devices = [t.device for t in tensors_in(leaves)] or [d for d in leaves if isinstance(d, torch.device)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def returned_argument(op: OpOverload, result: torch.Argument) -> int | None:
    """The position of the mutated argument that the schema says `result` is."""
    if result.alias_info is None or not result.alias_info.is_write:
        return None
    marks = [argument.alias_info and argument.alias_info.before_set for argument in schema_of(op).arguments]
    return marks.index(result.alias_info.before_set) if result.alias_info.before_set in marks else None
