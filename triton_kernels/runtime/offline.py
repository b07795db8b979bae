"""Compiles a kernel for a named architecture, with no device, and reports what the binary uses."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch

from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import hint
from compilebackend.torch_private.triton import cuobjdump
from compilebackend.triton_kernels.emit.recipe import recipe_for
from compilebackend.triton_kernels.plan.gpu import gpu_of
from compilebackend.triton_kernels.plan.planner import plan_kernel
from compilebackend.triton_kernels.runtime.launcher import compile_variant


class Resources(NamedTuple):
    """For the hinted sizes and aligned pointers."""

    plans: tuple[str, ...]  # one for each nest
    programs: int
    warps: int  # per program
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared_bytes: int
    resident_warps: int  # the most that one multiprocessor has registers for
    source: str
    assembly: str


def compile_offline(kernel: Kernel, architecture: torch.device | str) -> Resources:
    gpu = gpu_of(architecture)
    plan, recipe = plan_kernel(kernel, gpu), recipe_for(kernel, gpu)
    binary = compile_variant(recipe, recipe.expected)
    assembly = binary.asm["amdgcn" if gpu.is_amd else "ptx"]
    registers, spilled = _read_amd(assembly) if gpu.is_amd else _read_nvidia(binary.asm["cubin"], assembly)
    room = 4 * min(
        512 // _rounded_up(registers, 8), 8 if gpu.is_amd else 16
    )  # four units, 512 registers a lane
    return Resources(
        plans=tuple(map(str, plan.nests)),
        programs=hint(plan.programs),
        warps=plan.warps,
        registers=registers,
        spilled_bytes=spilled,
        shared_bytes=binary.metadata.shared,
        resident_warps=min(room // plan.warps, 32) * plan.warps,
        source=recipe.codes[0].source,
        assembly=assembly,
    )


def _rounded_up(count: int, unit: int) -> int:
    return max(-(-count // unit), 1) * unit


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern + r"\s*(\d+)", text)[0])


def _read_amd(assembly: str) -> tuple[int, int]:
    spilled = 4 * _number(r"\.vgpr_spill_count:", assembly)
    return _number(r"\.vgpr_count:", assembly), spilled


def _read_nvidia(cubin: bytes, ptx: str) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [cuobjdump(), "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # The slow path of sine and cosine declares an array on the stack, which is no spill.
    declared = sum(map(int, re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", ptx)))
    spilled = max(_number("STACK:", usage) - _rounded_up(declared, 16) * bool(declared), 0)
    return _number("REG:", usage), spilled
