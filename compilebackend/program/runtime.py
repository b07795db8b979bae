"""What generated programs call, apart from kernels and operators. They import every name here."""

# ruff: noqa: F401
from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.cpu_kernels.runtime.pages import on_huge_pages
from compilebackend.passes.diagnostics import CompilerError
from compilebackend.passes.propagation.checks import conform, copy_with_strides
from compilebackend.program.program import Boxed
from compilebackend.torch_private.cuda import restore_device, set_device
from compilebackend.torch_private.cuda import stream_handle as raw_stream
from compilebackend.torch_private.fakes import real_tensors
from compilebackend.torch_private.per_call import empty_cpu, empty_cuda, holders, view
from compilebackend.torch_private.readers import has_readers, listen
from compilebackend.torch_private.tensors import is_zero_tensor

Ints = Sequence[int]


def on_device(index: int) -> Callable[[Boxed], Boxed]:
    listen()  # for `inherit`

    def decorate(call: Boxed) -> Boxed:
        @functools.wraps(call)
        def guarded(args: list[Any]) -> Sequence[Any]:
            previous = set_device(index)
            try:
                return call(args)
            finally:
                restore_device(previous)

        return guarded

    return decorate


def shared_view(base: Tensor, shape: Ints, strides: Ints, offset: int) -> Tensor:
    """Unlike `view`, it shares the version counter, by which autograd notices that a saved tensor changed."""
    return base.detach().as_strided(shape, strides, base.storage_offset() + offset)


def retyped(base: Tensor, dtype: torch.dtype, shape: Ints, strides: Ints, offset: int) -> Tensor:
    start = base.storage_offset() * base.itemsize // dtype.itemsize + offset
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def inherit(donor: Tensor, shape: Ints, strides: Ints) -> Tensor:
    """An empty tensor, in the donor's memory if only the caller's one variable can still reach that."""
    if holders(donor) == _ALONE and not has_readers(donor.untyped_storage()):
        return view(donor, shape, strides, 0)
    return torch.empty_strided(shape, strides, dtype=donor.dtype, device=donor.device)


def _count_alone() -> tuple[int, ...]:
    """Reference counts differ between versions of Python and torch, so they are measured on a like call."""
    with real_tensors():
        variable = empty_cpu((1,), (1,), torch.float32)
        return (lambda donor: holders(donor))(variable)


_ALONE = _count_alone()


def plain(tensor: Tensor) -> Tensor:
    """With its values in memory. A ZeroTensor has none, and a negated view holds their opposites."""
    return tensor.clone() if is_zero_tensor(tensor) or tensor.is_neg() else tensor


def unpacked(saved: Tensor, device: torch.device) -> Tensor:
    """A saved tensor that a hook or an assignment to `data` may have replaced."""
    if saved.device != device and saved.dim():
        raise RuntimeError(
            f"cb: a tensor that was saved for the backward on {device} came back on {saved.device}"
        )
    return plain(saved).to(device)


def restride(tensor: Tensor, shape: Ints, strides: Ints, dtype: torch.dtype) -> Tensor:
    """The same values, laid out as the kernels were compiled to find them."""
    if tuple(tensor.shape) != tuple(shape):
        raise CompilerError(f"cb expected a tensor of sizes {tuple(shape)}, and got {tuple(tensor.shape)}")
    same = all(n == 1 or a == b for n, a, b in zip(shape, strides, tensor.stride()))
    if tensor.dtype is dtype and (same or not tensor.numel()):
        return view(tensor, tuple(shape), tuple(strides), 0)
    return copy_with_strides(tensor, strides, dtype)


def cond(predicate: Any, if_true: Boxed, if_false: Boxed, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)([*operands])


def invoke_subgraph(subgraph: Boxed, name: str, *operands: Any) -> Sequence[Any]:
    return subgraph([*operands])


def scan(body: Boxed, carried: Sequence[Any], xs: Sequence[Tensor], fixed: Sequence[Any]) -> list[Any]:
    count, rows = len(carried), []
    if xs and not len(xs[0]):  # only a step can tell the sizes of the empty results
        row = body([*carried, *(x.new_zeros(x.shape[1:]) for x in xs), *fixed])[count:]
        return [*map(torch.clone, carried), *(y if y is None else y.new_empty(0, *y.shape) for y in row)]
    for slices in zip(*xs):
        results = body([*carried, *slices, *fixed])
        carried = results[:count]
        rows.append(results[count:])
    return [*carried, *(None if ys[0] is None else torch.stack(ys) for ys in zip(*rows))]


def while_loop(test: Boxed, body: Boxed, carried: Sequence[Any], fixed: Sequence[Any]) -> Sequence[Any]:
    state = carried
    while test([*state, *fixed])[0]:
        state = body([*state, *fixed])
    return (
        [each.clone() if isinstance(each, Tensor) else each for each in state] if state is carried else state
    )


def while_loop_stack_output(
    test: Boxed, body: Boxed, carried: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    states = [carried]
    while test([*states[-1], *fixed])[0]:
        states.append(body([*states[-1], *fixed]))
    return [torch.stack(history) for history in zip(*(states[1:] or states))]
