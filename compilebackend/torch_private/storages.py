"""Tensors on memory that they do not own, who else holds them, and copies of many in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

copy_all = torch._foreach_copy_


def _clone_by_copy(tensors: list[Tensor]) -> list[Tensor]:
    copy_all(clones := list(map(torch.empty_like, tensors)), tensors)
    return clones


clone_all = getattr(torch, "_foreach_clone", _clone_by_copy)  # torch 2.11 lacks it


def borrow_storage(storage: UntypedStorage) -> UntypedStorage:
    """The same bytes, without keeping them allocated."""
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())


def set_lazy_flags(tensor: Tensor, conjugate: bool, negative: bool) -> None:
    """`conj()` would make a view, which keeps its base alive, and negation has no public form."""
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def holder_counter(tensors: Sequence[Tensor], storages: Sequence[UntypedStorage] = ()) -> Callable[[], int]:
    """Counts their references in C++, such as views and saved variables. The caller keeps them alive."""
    handles = [storage._cdata for storage in storages]
    return lambda: sum(map(Tensor._use_count, tensors)) + sum(map(torch._C._storage_Use_Count, handles))


def version(tensor: Tensor) -> int:
    """How often it has been written in place, as far as autograd knows."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
