"""Where a tensor's elements lie, and tensors on memory that they do not own."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from compilebackend.passes.ir import sizes
from compilebackend.torch_private.storages import borrow_storage, set_lazy_flags


class View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # in elements
    conjugate: bool = False
    negative: bool = False

    @staticmethod
    def of(tensor: Tensor) -> View:
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return View(tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def on(self, storage: UntypedStorage, shift: int = 0) -> Tensor:
        """A tensor with this layout, `shift` bytes further into `storage`."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset + shift // self.dtype.itemsize, self.shape, self.strides)
        set_lazy_flags(tensor, self.conjugate, self.negative)
        return tensor


def span(tensor: Tensor) -> int:
    """The distance in elements from the first element to just past the last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0


def may_overlap(tensor: Tensor) -> bool:
    return sizes.may_overlap(tensor.shape, tensor.stride())


def is_plain(tensor: Tensor) -> bool:
    """Whether a pointer, sizes and strides say all there is to say about `tensor`."""
    ordinary = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def borrow(tensor: Tensor) -> Tensor:
    """The same bytes, without keeping them allocated."""
    return View.of(tensor).on(borrow_storage(tensor.untyped_storage()))
