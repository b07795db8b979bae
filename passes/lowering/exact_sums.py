"""Sums whose bits do not depend on the order of their terms, and so on no plan, split or thread count.

Adding and then subtracting a large number rounds a term to a multiple of that number's last place. If the
number exceeds every partial sum, float64 adds such multiples without any rounding.
"""

from __future__ import annotations

import math

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.reducers import Primitive
from compilebackend.passes.ir.values import Expr, apply, where

# Terms: up to this many, zeros among them change nothing. Each keeps 38 bits below the largest.
USUAL_COUNT = 1 << 14


def in_any_order(over: Primitive, count: Expr) -> Primitive:
    """`over`, with such sums. `count` is the number of terms, as a float64."""
    room = 2 * apply("max", count, USUAL_COUNT)

    def reduce(name: str, value: Expr) -> Expr:
        value = values.exact(value, value.dtype)
        if name != "sum" or not value.dtype.is_floating_point:
            return over(name, value)
        term, bound = value.to(torch.float64), over("max", abs(value)).to(torch.float64) * room
        bound = where(bound < math.inf, bound, 0)  # infinity and NaN win in any order
        total = over("sum", high := _on_grid(term, bound))
        if value.dtype == torch.float64:  # 38 bits are too few, so the remainders are summed likewise
            total += over("sum", _on_grid(where(bound > 0, term - high, 0), bound * 2**-52 * room))
        return total.to(value.dtype)

    return reduce


def _on_grid(term: Expr, bound: Expr) -> Expr:
    return values.exact((term + bound) - bound, torch.float64)
