"""A GPU's target, with the hooks by which it computes products itself."""

from __future__ import annotations

import dataclasses
import functools

import torch

from compilebackend.passes.target import Target
from compilebackend.triton_kernels.plan import target
from compilebackend.triton_kernels.plan.gpu import gpu_of
from compilebackend.triton_kernels.plan.tiles import DEPTH_BYTES
from compilebackend.triton_kernels.products import chains, matmuls, tiling


def target_for(device: torch.device | str) -> Target:
    """For a device, or for an architecture such as "sm_90"."""
    gpu = gpu_of(device)
    return dataclasses.replace(
        target.target_for(device),
        multiply=functools.partial(matmuls.multiply, gpu),
        tile_chain=functools.partial(chains.tile_chain, gpu),
        tiled_depth_bytes=DEPTH_BYTES * tiling.has_tiles(gpu),
    )
