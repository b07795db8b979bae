"""Autograd's modes and wrappers, as they show in Dynamo's graph and during tracing."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

# The targets that Dynamo gives `tensor.data`, and the two ends of an `inference_mode()`.
DATA_ATTRIBUTE = torch._C._autograd._get_data_attr
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
# The context manager that each such beginning stands for.
MANAGERS: dict[Any, Any] = {
    ENTER_INFERENCE_MODE: torch.inference_mode,
    torch.amp.autocast_mode._enter_autocast: torch.autocast,
}

# Around a write that eager makes through `.data`, which advances no version counter.
versions_kept = torch.autograd._unsafe_preserve_version_counter


def is_written(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The fake tensor inside one that AOTAutograd is functionalizing."""
    return torch._from_functional_tensor(tensor.elem) if isinstance(tensor, FunctionalTensor) else tensor


def functional_storage(value: object) -> int | None:
    """The same for all views among the tensors that are being functionalized, and None for anything else."""
    return torch._C._storage_address(value.elem) if isinstance(value, FunctionalTensor) else None
