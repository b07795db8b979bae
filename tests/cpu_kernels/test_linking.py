"""Object code is mapped wherever the process has room."""

import gc
import pathlib
import subprocess
import sys

import pytest
import torch

# Leaves one free page above an 8 GB mapping, and all other room below it.
CROWDED = """
import ctypes, mmap
from compilebackend.cpu_kernels.llvm import host

scale = "define double @f(double %x) { %y = fmul double %x, 1.25\\n ret double %y }"
code = host.object_code(scale, host.this_host())
first = host.link(code, ["f"], {})

libc, word = ctypes.CDLL(None), ctypes.c_size_t
reserve = ctypes.CFUNCTYPE(word, *[word] * 6)(("mmap", libc))
release = ctypes.CFUNCTYPE(ctypes.c_int, word, word)(("munmap", libc))
anywhere = lambda size: reserve(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
wall = anywhere(size := 8 << 30)
while (size := size // 2) >= mmap.PAGESIZE:
    for _ in range(1000):
        if (last := anywhere(size)) < wall:
            release(last, size)
            break
release(wall + (8 << 30) - 2 * mmap.PAGESIZE, mmap.PAGESIZE)

linked = host.link(code, ["f"], {})
print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(linked.addresses[0])(4.0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a mapping")
def test_code_reaches_its_constants_in_a_crowded_address_space():
    done = subprocess.run([sys.executable, "-c", CROWDED], capture_output=True, text=True, check=False)
    assert done.stdout == "5.0\n", done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_mapped_for_as_long_as_its_program_lives():
    def pieces_of_code():
        gc.collect()
        rows = map(str.split, pathlib.Path("/proc/self/maps").read_text().splitlines())
        spans = (row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    def use(scale):
        fn = lambda x, w: (x @ w * scale).sin()
        compiled, args = torch.compile(fn, backend="cb", dynamic=False), torch.randn(2, 200, 200) / 30
        compiled(*args)
        gc.collect()
        torch.testing.assert_close(compiled(*args), fn(*args))
        during = pieces_of_code()
        torch.compiler.reset()
        return during

    use(2)
    before = pieces_of_code()
    assert use(3) > before
    assert pieces_of_code() <= before
