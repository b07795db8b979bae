"""What the scheduler needs to know about a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.passes.ir.nests import Nest


@dataclasses.dataclass(frozen=True)
class Target:
    instructions_per_byte: float  # per element: what recomputation may cost for each byte that it saves
    max_values: int  # in one nest, which bounds registers and compile time
    max_pointers: int  # in one kernel
    max_nests: int  # independent nests that one launch may hold
    # The matmuls that become reductions, from (batch, rows, columns, depth, bytes per element).
    inlines_matmul: Callable[[int, int, int, int, int], bool]
    # The chunk length to split a nest's reductions into, or None to keep them whole.
    split_length: Callable[[Nest], int | None]
    # `Nest.parts` for a nest that would also sum along its outer axes, or None if it should not.
    partial_groups: Callable[[Nest], int | None]
    wide_bytes: int  # a product of this size is kept out of memory, if it dwarfs its operands
    block_bytes: int  # and then this much of it exists at a time
    # From a Builder and a Matmul: its sums by the device's own routine, or None for the library.
    multiply: Callable[[Any, Any], Any] = lambda cx, matmul: None
    # Whether a block of this dtype has to call the library, from Python, and so had better be larger.
    needs_library: Callable[[torch.dtype], bool] = lambda dtype: False
    max_sorted: int = 1  # elements of a row that a kernel sorts whole
    launch_instructions: int = 0  # the redundant work that is worth doing to save one kernel
    # From a Builder, a Chain, its Hidden columns and the buffers needed later: whether it added the chain as
    # kernels of its own. Any other chain gets a loop over blocks, if its product has `loop_bytes`.
    tile_chain: Callable[[Any, Any, Any, Any], bool] | None = None
    tiled_depth_bytes: int = 0  # of a row of an operand, in the deepest product that it takes
    loop_bytes: int = 0
    invariant: bool = False  # no result's bits may depend on sizes, fusions or threads


Targets = Callable[[torch.device], Target]
