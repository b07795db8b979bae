"""What a tensor knows about itself, and has no public accessor for."""

from __future__ import annotations

import torch

# Whether it has sizes but no memory, as autograd's stand-in for a gradient of zeros does.
is_zero_tensor = torch.Tensor._is_zerotensor


def storage_id(tensor: torch.Tensor) -> int:
    """The same for all views of a storage. Fake tensors have no address to tell that by."""
    return tensor.untyped_storage()._cdata


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """What `vmap` and the other transforms of `torch.func` have wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
