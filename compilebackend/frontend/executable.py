"""What is left of a compiled region, and how it becomes a function. Loading one imports no compiler."""

from __future__ import annotations

import dataclasses

import torch

from compilebackend.frontend import direct
from compilebackend.passes.diagnostics import timed
from compilebackend.passes.regions import Role
from compilebackend.program.program import Boxed, Program, kept_once_captured
from compilebackend.torch_private import aot_autograd


@dataclasses.dataclass(frozen=True)
class Executable:
    role: Role
    program: Program
    output_strides: tuple[tuple[int, ...] | None, ...]  # of a forward, where they are static
    shortcut: direct.Shortcut | None = None  # None: it needs AOTAutograd's wrappers

    def load(self) -> Boxed:
        with timed("load"):
            call = self.program.load()
        return for_aot_autograd(self.role, kept_once_captured(call) if self.program.owns_gpu_memory else call)


def for_aot_autograd(role: Role, call: Boxed) -> Boxed:
    if role is Role.BACKWARD:
        # No guard covers a backward's modes: Dynamo may still be on, and autocast would change dtypes.
        call = torch.compiler.disable(direct.without_autocast(call))
    return aot_autograd.boxed(call)
