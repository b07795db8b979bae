"""One call of a graphed function, reduced to its tensors and a key, and what is known of its signature."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compilebackend.cudagraphs.eager.modules import ModuleState
from compilebackend.cudagraphs.eager.trees import Parts
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import Skip
from compilebackend.torch_private.gradients import saved_tensor_hooks
from compilebackend.torch_private.switches import kernel_choices, operator_choices

States = weakref.WeakKeyDictionary[nn.Module, ModuleState]


class Invocation:
    """`modules` are those that the function uses besides its arguments."""

    __slots__ = ("_given", "device", "function", "key", "parts", "states", "tensors")

    def __init__(
        self, function: Callable[..., Any], args: tuple, kwargs: dict, modules: list[nn.Module], known: States
    ) -> None:
        self.function, self._given = function, (args, kwargs, modules, known)
        self.parts = parts = Parts()
        key: list[Any] = [parts.outline(args), parts.outline(kwargs) if kwargs else None]
        parts.modules += modules
        self.tensors = tensors = parts.tensors.copy()
        self.states: list[ModuleState] = []
        for module in parts.modules:
            state = known.get(module) or known.setdefault(module, ModuleState(module))
            own, token = state.read(module)
            tensors += own
            key.append(token)
            self.states.append(state)
        if tensors:
            self.device = tensors[0].get_device()
        else:  # -1 for a call on the CPU; with no tensor at all, a rehearsal will tell
            self.device = -1 if parts.on_host else torch.cuda.current_device()
        hooked = saved_tensor_hooks() is not None
        self.key: tuple[Any, ...] = *key, kernel_choices(), operator_choices(), hooked

    def run(self) -> Any:
        return self.function(*self._given[0], **self._given[1])

    def again(self) -> Invocation:
        """The same call as it would be seen now."""
        return Invocation(self.function, *self._given)


@dataclasses.dataclass(eq=False)
class CapturePlan:
    """Positions count through the arguments' tensors, then the modules' tensors, then `outside`."""

    facts: Facts
    outside: tuple[Callable[[], Tensor | None], ...]  # tensors of globals and closures, held weakly
    bumped: tuple[int, ...]  # inputs whose version counter the function advances
    differentiable: tuple[int, ...]  # inputs that a result's gradient reaches
    saved: tuple[tuple[Any, ...], ...]  # what autograd saves, which a checkpoint's second run has to match
    swap: bool  # an `autograd.Function` takes a parameter, where no torch function mode can see it
    backward_threads: set[int]  # those that have run the backward, and so have warmed up for it
    refusal: Skip | None = None  # set if the backward turns out not to be capturable


def describe_saved(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
