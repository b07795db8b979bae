"""The tables inside `nn.Module`. Its public iterators would take longer than the replay that they guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

# Keys of `vars(module)`.
TENSOR_TABLES = ("_parameters", "_buffers")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
STRUCTURE_TABLES = ("_modules", "_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOKS)


def tensor_guards(tensors: Sequence[Tensor]) -> Any:
    """Its `check(*tensors)` compares all their types, sizes, strides and flags with these, in one call."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class ModuleProxy(nn.Module):
    """Shares the wrapped module's parameters, buffers, children, mode and `state_dict` keys."""

    _module: nn.Module

    def __init__(self, module: nn.Module, **own: Any) -> None:
        shared = (*TENSOR_TABLES, "_non_persistent_buffers_set", "_modules")
        fields = vars(nn.Module()) | {name: vars(module)[name] for name in shared}
        del fields["training"]
        self.__dict__.update(fields, _module=module, **own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module,)

    def train(self, mode: bool = True) -> ModuleProxy:
        self._module.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> ModuleProxy:
        """What `to`, `cuda` and `half` call."""
        self._module._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.load_state_dict(*args, **kwargs)
