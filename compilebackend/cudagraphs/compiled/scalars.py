"""Moves the run-time numbers of kernels into memory, since a CUDA graph would freeze them as arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import as_index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin, Store
from compilebackend.passes.ir.steps import Call
from compilebackend.passes.ir.values import Expr

MAX_UPLOADED = 128  # numbers in one launch: a quarter of the 4 KB that a kernel's parameters may take

_ORIGIN = Origin("aten.scalar_tensor", "")


def upload_scalars(
    steps: Sequence[Kernel | Call], device: torch.device, name: str
) -> tuple[list[Kernel], list[Kernel | Call]]:
    """The kernels that store the numbers in buffers called `name`, and `steps` loading them from there."""
    scalars = list(dict.fromkeys(s for step in steps if isinstance(step, Kernel) for s in step.scalars))
    loads: dict[Expr, Expr] = {}
    stores = []
    for dtype in dict.fromkeys(scalar.dtype for scalar in scalars):
        group = [scalar for scalar in scalars if scalar.dtype == dtype]
        buffer = Buffer(name, (len(group),), (1,), dtype, device)
        for position, scalar in enumerate(group):
            stores.append(Store(buffer, as_index(position), scalar))
            loads[scalar] = values.access("load", buffer, as_index(position), None)

    def loading(kernel: Kernel) -> Kernel:
        return Kernel(tuple(nest.visited(lambda value: loads.get(value, value)) for nest in kernel.nests))

    chunks = [tuple(stores[start : start + MAX_UPLOADED]) for start in range(0, len(stores), MAX_UPLOADED)]
    uploads = [Kernel((Nest((), (), chunk, (_ORIGIN,)),)) for chunk in chunks]
    return uploads, [loading(step) if isinstance(step, Kernel) and step.scalars else step for step in steps]
