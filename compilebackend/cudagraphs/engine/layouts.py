"""Where a tensor's elements lie, and tensors on memory that they do not own."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, UntypedStorage

from compilebackend.torch_private.storages import borrow_storage, set_lazy_flags


@dataclasses.dataclass(frozen=True)
class Geometry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # in elements
    conjugate: bool = False
    negative: bool = False

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Geometry(tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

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
    """Whether two indices may reach one element, as after `expand` or `unfold`."""
    reach = 0
    for step, n in sorted(zip(tensor.stride(), tensor.shape)):
        if n > 1 and step <= reach:
            return True
        reach += (n - 1) * step
    return False


def is_dense(tensor: Tensor) -> bool:
    return span(tensor) == tensor.numel() and not may_overlap(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether a pointer, sizes and strides say all there is to say about `tensor`."""
    ordinary = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def borrow(tensor: Tensor) -> Tensor:
    """The same bytes, without keeping them allocated."""
    return Geometry.of(tensor).on(borrow_storage(tensor.untyped_storage()))
