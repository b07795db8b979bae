"""Object code is mapped wherever the process has room."""

import subprocess
import sys

import pytest

# Leaves one free page above an 8 GB mapping, and all other room below it.
CROWDED = """
import ctypes, mmap
from compilebackend.cpu_kernels.llvm import host

scale = "define double @f(double %x) { %y = fmul double %x, 1.25\\n ret double %y }"
code = host.object_code(scale, host.this_host())
host.link(code, ["f"], {})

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

(address,) = host.link(code, ["f"], {})
print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(address)(4.0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a mapping")
def test_code_reaches_its_constants_in_a_crowded_address_space():
    done = subprocess.run([sys.executable, "-c", CROWDED], capture_output=True, text=True, check=False)
    assert done.stdout == "5.0\n", done.stderr
