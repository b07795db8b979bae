"""The run-time check of a custom operator's result against what its fake kernel declared."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir.sizes import may_overlap
from compilebackend.passes.ir.steps import leaves
from compilebackend.passes.propagation import inference
from compilebackend.passes.propagation.aliasing import to_call
from compilebackend.passes.propagation.findings import Finding, Kind, report
from compilebackend.passes.propagation.signature import TensorSpec, dense_strides, describe
from compilebackend.passes.propagation.snippet import corrected_fake_kernel
from compilebackend.torch_private.operators import OpOverload
from compilebackend.torch_private.tensors import is_zero_tensor
from compilebackend.torch_private.trees import tree_map

Declared = tuple[int | None, ...]  # None depends on data and is not checked


class FakeKernelMismatch(RuntimeError):
    """A custom operator returned something that its fake kernel rules out."""


def checked_call(op: OpOverload, declared: Any, written: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `op`, and raises unless it returns what `declared` outlines and resizes no `written` keyword.

    In `declared`, `...` stands for a tensor or a symbolic number. Tracing has baked in everything else.
    """
    tensors = [leaf for leaf in leaves([kwargs[name] for name in written]) if leaf is not None]
    before = [(tensor.shape, tensor.stride()) for tensor in tensors]
    results = to_call(op)(*args, **kwargs)
    if not _has_outline(results, declared):
        shown = tree_map(lambda leaf: "Tensor" if isinstance(leaf, torch.Tensor) else repr(leaf), results)
        wanted, got = str(declared).replace("Ellipsis", "Tensor"), str(shown).replace("'", "")
        raise _refuted(f"the results of {op.name()} do not match its fake kernel.", wanted, got)
    for (shape, strides), tensor in zip(before, tensors):
        if tensor.shape != shape or tensor.stride() != strides:
            show = lambda shape, strides: f"sizes {tuple(shape)}, strides {strides}"
            problem = f"{op.name()} resizes an argument, which its fake kernel does not."
            raise _refuted(problem, show(shape, strides), show(tensor.shape, tensor.stride()))
    return results


def _has_outline(results: Any, declared: Any) -> bool:
    if isinstance(declared, (list, tuple)):
        same_length = isinstance(results, (list, tuple)) and len(results) == len(declared)
        return same_length and all(map(_has_outline, results, declared))
    return declared is ... or (not isinstance(results, torch.Tensor) and results == declared)


def _refuted(problem: str, declared: str, actual: str) -> FakeKernelMismatch:
    inference.forget()  # if the declaration was inferred, the body has been switched to another behaviour
    return FakeKernelMismatch(f"cb: {problem}\n  declared: {declared}\n  actual:   {actual}")


def conform(
    actual: Any,
    op_name: str,
    position: int,
    sizes: Declared,
    strides: Declared,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """Returns `actual`'s values in plain memory with the declared metadata, or raises.

    Only strides can be repaired. Sizes, dtype and device have already steered tracing, so no conversion
    would give eager's result.
    """
    strided = isinstance(actual, torch.Tensor) and actual.layout is torch.strided
    if not strided or actual.dtype is not dtype or actual.device != device or not _agree(sizes, actual.shape):
        raise _mismatch(actual, op_name, position, sizes, strides, dtype, device)
    if is_zero_tensor(actual) or actual.is_neg() or actual.is_conj():
        actual = actual.clone()
    if _agree(strides, actual.stride()):
        return actual

    shape, steps = tuple(actual.shape), actual.stride()
    pairs = list(zip(strides, steps))
    if not actual.numel() or all(
        size == 1 or want in (None, step) for size, (want, step) in zip(shape, pairs)
    ):
        # The same addresses: strides of an empty tensor, or along a size of 1, mean nothing.
        return actual.as_strided(shape, tuple(step if want is None else want for want, step in pairs))
    if (wanted := _layout_for_copy(shape, strides)) is None:
        raise _mismatch(actual, op_name, position, sizes, strides, dtype, device)
    report(_stride_repair(op_name, position, describe(actual)))
    return copy_with_strides(actual, wanted, dtype)


def copy_with_strides(tensor: torch.Tensor, strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(
        slice(None) if step else slice(1) for step in strides
    )  # copy_ refuses an expanded target
    copy[distinct].copy_(tensor[distinct])
    return copy


def _agree(declared: Declared, actual: tuple[int, ...]) -> bool:
    if declared == actual:
        return True
    return len(declared) == len(actual) and all(want in (None, got) for want, got in zip(declared, actual))


def _layout_for_copy(shape: tuple[int, ...], strides: Declared) -> tuple[int, ...] | None:
    """The declared strides, completed. None if elements would overlap, so that a copy would lose values."""
    unknown = [axis for axis, stride in enumerate(strides) if stride is None]
    known = sorted(set(range(len(shape))) - set(unknown), key=lambda axis: -(strides[axis] or 0))
    dense = dense_strides(shape, unknown + known)
    layout = tuple(step if want is None else want for want, step in zip(strides, dense))
    return None if may_overlap(shape, layout) else layout


@functools.lru_cache(maxsize=256)
def _stride_repair(op_name: str, position: int, actual: TensorSpec) -> Finding:
    description = (
        f"returns result {position} with other strides than its fake kernel declares, "
        "so every call copies that result."
    )
    return Finding(op_name, Kind.STRIDES, description, corrected_fake_kernel(op_name, position, actual))


def _mismatch(actual: Any, op_name: str, position: int, *declared: Any) -> FakeKernelMismatch:
    def show(sizes: Declared, strides: Declared, dtype: torch.dtype, device: torch.device) -> str:
        return f"sizes {tuple(sizes)}, strides {tuple(strides)}, {dtype}, on {device}".replace("None", "any")

    if not isinstance(actual, torch.Tensor):
        found = repr(actual)
    elif actual.layout is not torch.strided:
        found = f"a tensor with layout {actual.layout}"
    else:
        found = (
            f"{show(actual.shape, actual.stride(), actual.dtype, actual.device)}\n"
            f"For these inputs its fake kernel should look like this:\n\n"
            f"{corrected_fake_kernel(op_name, position, describe(actual))}"
        )
    return _refuted(f"result {position} of {op_name} does not match its fake kernel.", show(*declared), found)
