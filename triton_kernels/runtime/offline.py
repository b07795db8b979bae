"""Compiles a kernel for a named architecture, with no device, and reports what the binary uses."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton

from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import hint
from compilebackend.triton_kernels.emit.recipe import recipe_for
from compilebackend.triton_kernels.plan.gpu import gpu_of
from compilebackend.triton_kernels.plan.planner import plan_kernel
from compilebackend.triton_kernels.runtime.binaries import compile_variant

_AMD_LOAD_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


class Resources(NamedTuple):
    """For the hinted sizes and aligned pointers."""

    plans: tuple[str, ...]  # one for each nest
    programs: int
    warps: int  # per program
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared_bytes: int
    widths: dict[int, set[int]]  # by pointer: the bits of its load instructions
    resident_warps: int  # the most that one multiprocessor has registers for
    source: str

    @property
    def load_bits(self) -> set[int]:
        return set().union(*self.widths.values())


def compile_offline(kernel: Kernel, architecture: torch.device | str) -> Resources:
    gpu = gpu_of(architecture)
    plan, recipe = plan_kernel(kernel, gpu), recipe_for(kernel, gpu)
    binary = compile_variant(recipe, recipe.expected)
    source = recipe.codes[0].source
    if gpu.is_amd:
        registers, spilled = _read_amd(binary.asm["amdgcn"])
        room = 4 * min(512 // _rounded_up(registers, 8), 8)  # four units with 512 registers a lane
    else:
        registers, spilled = _read_nvidia(binary.asm["cubin"], binary.asm["ptx"])
        room = 4 * min(512 // _rounded_up(registers, 8), 16)
    return Resources(
        plans=tuple(map(str, plan.nests)),
        programs=hint(plan.programs),
        warps=plan.warps,
        registers=registers,
        spilled_bytes=spilled,
        shared_bytes=binary.metadata.shared,
        widths=_load_widths(binary.asm["amdgcn" if gpu.is_amd else "ptx"], source),
        resident_warps=min(room // plan.warps, 32) * plan.warps,
        source=source,
    )


def _rounded_up(count: int, unit: int) -> int:
    return max(-(-count // unit), 1) * unit


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern + r"\s*(\d+)", text)[0])


def _load_widths(assembly: str, source: str) -> dict[int, set[int]]:
    """The assembly names the line of the source that each instruction came from."""
    widths: dict[int, set[int]] = {}
    lines, pointer = dict(enumerate(source.splitlines(), 1)), None
    own = re.findall(r"\.file\s+(\d+)\s.*<cb kernel", assembly)
    # Within inline assembly, which Triton's loads are, each instruction claims to be one line further on.
    unmarked = lambda block: re.sub(r"\.loc\s.*", "", block[0])
    for text in re.sub(r"(?s)// begin inline asm.*?// end inline asm", unmarked, assembly).splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", text):
            line = lines.get(int(place[2]), "") if place[1] in own else ""
            load = re.search(r"tl\.load\((?:tl\.broadcast_to\()?p(\d+)", line)
            pointer = int(load[1]) if load else None
        elif pointer is None:
            continue
        elif nvidia := re.search(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", text):
            widths.setdefault(pointer, set()).add(int(nvidia[1] or 1) * int(nvidia[2]))
        elif staged := re.search(r"cp\.async\.c[ag]\.shared\.global.*\], (\w+)", text):
            widths.setdefault(pointer, set()).add(8 * int(staged[1], 0))
        elif amd := re.search(r"(?:global|buffer)_load_[us]?(byte|short|dword(?:x\d)?)", text):
            widths.setdefault(pointer, set()).add(_AMD_LOAD_BITS[amd[1]])
    return widths


def _read_amd(assembly: str) -> tuple[int, int]:
    spilled = 4 * _number(r"\.vgpr_spill_count:", assembly)
    return _number(r"\.vgpr_count:", assembly), spilled


def _read_nvidia(cubin: bytes, ptx: str) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # The slow path of sine and cosine declares an array on the stack, which is no spill.
    declared = sum(map(int, re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", ptx)))
    spilled = max(_number("STACK:", usage) - _rounded_up(declared, 16) * bool(declared), 0)
    return _number("REG:", usage), spilled
