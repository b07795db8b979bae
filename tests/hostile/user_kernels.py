"""A user's own Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def increment(x, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(x + at, tl.load(x + at) + 1)
