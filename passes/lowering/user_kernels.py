"""Launches the `@triton.jit` kernels that a user's code calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compilebackend.passes.ir.steps import Routine
from compilebackend.torch_private.higher_order import kernel_side_table, tensor_descriptor


@dataclasses.dataclass(frozen=True)
class UserKernel(Routine):
    """The numbers are places in the table where tracing left the kernel and its constant arguments."""

    name: str
    kernel: int
    constants: int
    descriptors: tuple[tuple[str, tuple[int, ...]], ...]  # the block shape of each TMA argument

    @staticmethod
    def of(call: Mapping[str, Any]) -> UserKernel | None:
        """From a traced launch. None if it has TMA descriptors of the kind that Triton has dropped."""
        descriptors = call["tma_descriptor_metadata"]
        if any(kind != "stable" for kind, _ in descriptors.values()):
            return None
        function = kernel_side_table.get_kernel(call["kernel_idx"])
        while hasattr(function, "fn"):
            function = function.fn
        blocks = tuple((name, tuple(details[0])) for name, (_, details) in descriptors.items())
        return UserKernel(function.__name__, call["kernel_idx"], call["constant_args_idx"], blocks)

    def load(self) -> Callable[..., None]:
        kernel = kernel_side_table.get_kernel(self.kernel)
        constants = kernel_side_table.get_constant_args(self.constants)

        def launch(grids: Sequence[Any], arguments: dict[str, Any]) -> None:
            for name, block in self.descriptors:
                arguments[name] = tensor_descriptor(arguments[name], block)
            arguments |= constants
            positional = []  # an autotuner's hooks may look for them there
            for name in kernel.arg_names:
                if name not in arguments:
                    break
                positional.append(arguments.pop(name))
            grid = grids[0] if len(grids) == 1 else lambda chosen: _grid_for(chosen, kernel.configs, grids)
            kernel[grid](*positional, **arguments)

        return launch


def _grid_for(chosen: Mapping[str, Any], configs: Sequence[Any], grids: Sequence[Any]) -> Any:
    """Tracing has evaluated the user's grid function for each of an autotuner's configurations."""
    fitting = [
        (len(config.kwargs), grid)
        for config, grid in zip(configs, grids)
        if all(chosen.get(name, value) == value for name, value in config.kwargs.items())
    ]
    return max(fitting, key=lambda pair: pair[0])[1]
