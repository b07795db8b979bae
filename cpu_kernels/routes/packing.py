"""Frozen weights in the panels that our routine multiplies, so that no call has to pack them."""

from __future__ import annotations

import math
from typing import Any

import torch

from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.plan.target import target_for
from compilebackend.cpu_kernels.products.problem import (
    MAX_TAPS,
    MIN_CHANNELS,
    MIN_COLUMNS,
    RegisterTile,
    block_channels,
)
from compilebackend.cpu_kernels.routes import winograd
from compilebackend.cpu_kernels.routes.choice import has_routine
from compilebackend.passes.freezing.arrange import Panels
from compilebackend.passes.freezing.layers import Layer, fake
from compilebackend.passes.rewrites.editing import is_static


def panels_for(layer: Layer) -> Panels | None:
    weight, tile = fake(layer.operand), RegisterTile.of(this_host())
    outputs, channels, *plane = weight.shape[::-1] if layer.is_linear else weight.shape
    rows: Any = fake(layer.x).shape[0]
    if weight.dtype != torch.float32 or outputs < MIN_COLUMNS or not has_routine(weight.dtype):
        return None
    if layer.is_linear:
        inline = isinstance(rows, int) and target_for().inlines_matmul(1, rows, outputs, channels, 4)
        return None if inline else Panels(tile.columns, channels)
    taps = math.prod(plane)
    if len(plane) != 2 or layer.node.args[8] != 1 or channels < MIN_CHANNELS or taps > MAX_TAPS:
        return None
    moves: Any = layer.node.args[3:6:2]  # the steps and the dilation
    if (
        plane == [3, 3]
        and {*moves[0], *moves[1]} == {1}
        and is_static(result := fake(layer.node))
        and winograd.pays(rows, result.shape[2:], channels, outputs, frozen=True)
    ):
        return Panels(tile.columns, channels, winograd=True)
    block = channels if taps == 1 else block_channels(channels, taps, tile)
    return None if channels % block else Panels(tile.columns, block)
