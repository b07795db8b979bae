"""Cases: a function with its arguments, and the step of inference or training that is measured on it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from compilebackend.passes.propagation.signature import tensors_in
from compilebackend.torch_private.trees import tree_map_only

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """A broadcast tensor counts for the memory that it has."""
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    backward: bool = False
    optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None  # then `fn` returns a loss

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.fn.parameters()) if isinstance(self.fn, nn.Module) else []

    @property
    def buffers(self) -> list[Tensor]:
        return list(self.fn.buffers()) if isinstance(self.fn, nn.Module) else []

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def tensors(self) -> list[Tensor]:
        return self.parameters + self.buffers + self.inputs

    @property
    def device(self) -> torch.device:
        devices = [tensor.device for tensor in self.tensors]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def trains(self) -> bool:
        return self.backward or self.optimizer is not None

    @property
    def kind(self) -> str:
        return "training step" if self.optimizer else "forward and backward" if self.backward else "forward"

    def copied(self, share_parameters: bool = False) -> Case:
        """Tensors keep their strides, and share memory where the originals do."""
        memo: dict[Any, Any] = {id(p): p for p in self.parameters} if share_parameters else {}
        for tensor in self.inputs:
            if id(tensor) not in memo:
                memo[id(tensor)] = copy.deepcopy(tensor.detach(), memo).requires_grad_(tensor.requires_grad)
        fn = copy.deepcopy(self.fn, memo) if isinstance(self.fn, nn.Module) else self.fn
        args, kwargs = tree_map_only(Tensor, lambda tensor: memo[id(tensor)], (self.args, self.kwargs))
        return dataclasses.replace(self, fn=fn, args=args, kwargs=kwargs)

    def cast(self, dtype: torch.dtype) -> Case:
        """Converts a module in place."""

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(wanted).requires_grad_(tensor.requires_grad)

        fn = self.fn.to(dtype) if isinstance(self.fn, nn.Module) else self.fn
        args, kwargs = tree_map_only(Tensor, convert, (self.args, self.kwargs))
        return dataclasses.replace(self, fn=fn, args=args, kwargs=kwargs)


class Step:
    """Calling it runs the case once, and returns the outputs and the gradients."""

    def __init__(self, case: Case, compiler: Compiler = lambda fn: fn) -> None:
        self.case, self.call = case, compiler(case.fn)
        self.leaves = [t for t in case.parameters + case.inputs if t.requires_grad]
        self.seeds: list[Tensor] = []
        self.optimizer = case.optimizer(case.parameters) if case.optimizer else None
        self.update = compiler(self.optimizer.step) if self.optimizer else None

    @property
    def state(self) -> list[Tensor]:
        """The optimizer's. With zeros in it, the next step is like a first one."""
        return tensors_in(list(self.optimizer.state.values())) if self.optimizer else []

    def __call__(self) -> tuple[Any, list[Tensor]]:
        case = self.case
        outputs = self.call(*case.args, **case.kwargs)
        if self.optimizer and self.update:
            outputs.backward()
            self.update()
            gradients = [leaf.grad for leaf in self.leaves]
            self.optimizer.zero_grad()
        elif case.backward:
            roots = [output for output in tensors_in(outputs) if output.requires_grad]
            self.seeds = self.seeds or [_seed_like(root) for root in roots]
            gradients = torch.autograd.grad(roots, self.leaves, self.seeds, allow_unused=True)
        else:
            return outputs, []
        return outputs, gradients


def _seed_like(output: Tensor) -> Tensor:
    """The same values in every precision, and for every contender."""
    generator = torch.Generator(output.device).manual_seed(1)
    values = torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.float32)
    return values.bfloat16().to(output.dtype)
