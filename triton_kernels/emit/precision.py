"""Where a kernel may use cheaper arithmetic, and where it may not."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.values import Expr, postorder

_HALVES = (torch.float16, torch.bfloat16)
_SMOOTH = frozenset(("add", "sub", "mul", "div", "neg", "abs", "fma", "exp", "log", "sqrt", "rsqrt", "where"))


def approximable(nest: Nest) -> frozenset[Expr]:
    """The divisions and exponentials that end only in 16 bits, which hide an error of a few float32 ULP.

    At two bytes an element, the exact ones would make a softmax or an activation wait for arithmetic.
    """
    if nest.has("exact"):
        return frozenset()
    inexact = [value for value in nest.values if value.op in ("div", "exp") and value.dtype == torch.float32]
    if nest.has("dot"):  # eager has its scores in 16 bits, wherever they end
        coarse = all(value.attr.dtype in _HALVES for value in nest.values if value.op == "dot")
        return frozenset(value for value in inexact if coarse and value.has_dot)
    exact = {root for s in nest.stores for root in s.roots if s.buffer.dtype not in _HALVES}
    for value in reversed(nest.values):
        smooth = value.op in _SMOOTH or (value.op == "reduce" and value.attr[0] in ("sum", "softmax"))
        if not (value.op == "round" and value.attr in _HALVES) and (value in exact or not smooth):
            exact.update(value.children)
    return frozenset(inexact).difference(exact)


def summed_exponentials(state: Iterable[Expr], nest: Nest) -> frozenset[Expr]:
    """Those that an online softmax adds to the nest's own values.

    The fast `exp` is off by about |x| ULP, and a term weighs `exp(x)` with x <= 0, so the sum
    stays within a few ULP.
    """
    added = set(postorder(state)).difference(nest.values)
    return frozenset(value for value in added if value.op == "exp" and value.dtype == torch.float32)


def may_contract(kernel: Kernel) -> bool:
    """`fma(x, scale, -max(x * scale))` is not 0 at the maximum, and for large x its `exp` overflows."""
    return not any(
        value.op == "exact"
        or (value.op == "dot" and len(nest.inner) > 1)  # the maximum may be another kernel's
        or (value.op == "reduce" and value.attr[0] in ("max", "softmax") and value.args[0].op == "mul")
        for nest in kernel.nests
        for value in nest.values
    )
