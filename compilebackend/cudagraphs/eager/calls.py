"""One call of a graphed function, reduced to its tensors and a key for everything else."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from compilebackend.cudagraphs.eager.modules import ModuleState
from compilebackend.cudagraphs.eager.trees import Parts
from compilebackend.cudagraphs.engine import torch_state

_states: weakref.WeakKeyDictionary[nn.Module, ModuleState] = weakref.WeakKeyDictionary()


class Call:
    """`modules` are those that the function uses besides its arguments."""

    __slots__ = ("_args", "_kwargs", "_modules", "device", "function", "key", "parts", "states", "tensors")

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        modules: Sequence[nn.Module],
    ) -> None:
        self.function, self._args, self._kwargs, self._modules = function, args, kwargs, modules
        self.parts = parts = Parts()
        key: list[Any] = [parts.outline(args), parts.outline(kwargs) if kwargs else None]
        parts.modules += modules
        self.tensors = tensors = parts.tensors.copy()
        self.states: list[ModuleState] = []
        for module in parts.modules:
            state = _states.get(module) or _states.setdefault(module, ModuleState(module))
            own, token = state.read(module)
            tensors += own
            key.append(token)
            self.states.append(state)
        if tensors:
            self.device = tensors[0].get_device()
        else:  # -1 for a call on the CPU; with no tensor at all, a rehearsal will tell
            self.device = -1 if parts.on_host else torch.cuda.current_device()
        hooked = torch_state.saved_tensor_hooks() is not None
        self.key: tuple[Any, ...] = *key, torch_state.kernel_choices(), torch_state.operator_choices(), hooked

    def run(self) -> Any:
        return self.function(*self._args, **self._kwargs)

    def again(self) -> Call:
        """The same call as it would be seen now."""
        return Call(self.function, self._args, self._kwargs, self._modules)
