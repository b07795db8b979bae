"""Holds a kernel's sm_90 binary to the rules that a fast memory-bound kernel keeps."""

from __future__ import annotations

import re

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.schedule.traffic import points, touched
from compilebackend.triton_kernels.plan.access import step
from compilebackend.triton_kernels.plan.blocks import VECTOR_BYTES
from compilebackend.triton_kernels.plan.gpu import NAMED
from compilebackend.triton_kernels.runtime.offline import Resources

ARCHITECTURE = "sm_90"
LARGE_ELEMENTS = 1_000_000  # a kernel over this size has to occupy half of the multiprocessors
STREAM_BYTES = 1 << 18  # a smaller operand stays in the caches, where the width of a load hardly counts
RESIDENT_WARPS = 16
_AMD_LOAD_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


def contiguous_streams(nest: Nest) -> list[Buffer]:
    """The large operands that it reads in aligned runs of 16 bytes, unless it transposes."""
    loops = nest.outer + nest.inner
    large = lambda access: touched(access.buffer, loops, access.index.free) >= STREAM_BYTES
    loads, stores = list(filter(large, nest.loads)), list(filter(large, nest.stores))
    indices = [load.index for load in loads] + [store.index for store in stores]
    fastest = {var for index in indices for var in loops if step(index, var) == 1}
    if len(fastest) != 1:
        return []
    (along,) = fastest

    def is_aligned(load: Expr) -> bool:
        numbers = [along.extent, load.index.offset, *(step(load.index, v) for v in loops if v is not along)]
        return all(hint(number) * load.buffer.dtype.itemsize % VECTOR_BYTES == 0 for number in numbers)

    return [load.buffer for load in loads if step(load.index, along) == 1 and is_aligned(load)]


def load_widths(used: Resources) -> dict[int, set[int]]:
    """By pointer, the bits of its loads. The assembly names the line that each instruction came from."""
    assembly, source = used.assembly, used.source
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


def load_bits(used: Resources) -> set[int]:
    return set().union(*load_widths(used).values())


def broken_rules(kernel: Kernel, used: Resources) -> list[str]:
    broken = []
    if used.spilled_bytes:
        broken.append(f"spills {used.spilled_bytes} bytes")
    for pointer in sorted(
        {kernel.pointer(each) for nest in kernel.nests for each in contiguous_streams(nest)}
    ):
        if (bits := max(load_widths(used).get(pointer, [0]))) < 8 * VECTOR_BYTES:
            broken.append(f"loads the contiguous p{pointer} {bits} bits at a time")
    elements = sum(points(nest.outer + nest.inner) for nest in kernel.nests)
    if elements > LARGE_ELEMENTS and used.programs < NAMED[ARCHITECTURE].multiprocessors / 2:
        broken.append(f"has {used.programs} programs for {elements} elements")
    if any(plan.startswith("persistent") for plan in used.plans) and used.resident_warps < RESIDENT_WARPS:
        broken.append(f"leaves room for {used.resident_warps} warps")
    return broken
