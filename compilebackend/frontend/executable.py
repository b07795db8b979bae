"""Executables: all that is left of a region once it is compiled, as data that the disk cache can keep."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from compilebackend.frontend import direct
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.regions import Role
from compilebackend.pipeline import Compiled
from compilebackend.program.program import Program


@dataclasses.dataclass(frozen=True)
class Executable:
    role: Role
    program: Program
    output_strides: tuple[tuple[int, ...] | None, ...]  # of a forward, where they are static
    chores: direct.Chores | None = None  # None: it needs AOTAutograd's wrappers

    @staticmethod
    def of(compiled: Compiled) -> Executable:
        role = compiled.region.role
        outputs = compiled.graph.outputs if role is Role.FORWARD else []
        return Executable(role, compiled.program, tuple(map(_static_strides, outputs)))

    def announce(self) -> None:
        """Tells AOTAutograd what it has to know about a forward before it goes on to the backward."""
        context = torch._guards.TracingContext.try_get()
        if self.role is not Role.FORWARD or context is None or context.output_strides is None:
            return
        # The backward receives saved tensors with these. AOTAutograd does not count the effect tokens.
        context.output_strides.extend(self.output_strides[len(context.fw_metadata.tokens) :])
        # No backward of cb overwrites them. With any donated, AOTAutograd would refuse `retain_graph`.
        context.fw_metadata.bw_donated_idxs = []


def _static_strides(output: Any) -> Any:
    strides = output.final_strides if isinstance(output, Strided) else None
    return strides if strides is not None and all(isinstance(step, int) for step in strides) else None
