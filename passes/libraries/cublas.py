"""The nests that cuBLAS can do as part of a matmul: GELU after a bias, and adding into a dead tensor.

Its ReLU is not among them, since that turns NaN into 0.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Call, Strided
from compilebackend.passes.ir.values import Expr

aten = torch.ops.aten

# Its tanh is an approximation, which only these dtypes round away.
_GELU_DTYPES = (torch.float16, torch.bfloat16)
_GELU_ARGUMENT = {1: math.sqrt(2 / math.pi), 3: math.sqrt(2 / math.pi) * 0.044715}  # of tanh, by power
GELU_TOLERANCE = 1e-6  # relative: constants are often typed to 8 digits

# Factors by the powers of `x` and of one function's value.
Polynomial = dict[tuple[int, int], float]


def has_library_epilogues(call: Call) -> bool:
    is_product = call.target in (aten.mm.default, aten.addmm.default) and not call.reason and not call.kwargs
    return is_product and call.produces[0].device.type == "cuda"


def with_library_epilogue(
    call: Call, nest: Nest, index: Index, dying: Collection[Buffer]
) -> tuple[Call, Buffer] | None:
    """One call for both, and the nest's result in the memory where that leaves it.

    `index` is where the nest reads the product. The `dying` buffers have no later reader.
    """
    (product,), (store, *others) = call.produces, nest.stores
    if others or product not in dying or store.index is not index or store.buffer.dtype != product.dtype:
        return None
    if call.target is aten.addmm.default:
        if product.dtype not in _GELU_DTYPES or len(nest.loads) > 1 or not is_tanh_gelu(store.value):
            return None
        merged = dataclasses.replace(call, target=aten._addmm_activation.default, kwargs={"use_gelu": True})
        return merged, dataclasses.replace(store.buffer, base=product)
    if store.value.op != "add" or {*store.value.args} != {*nest.loads} or len(nest.loads) != 2:
        return None
    (addend,) = (load for load in nest.loads if load.buffer is not product)
    total = addend.buffer
    alike = (total.dtype, total.span) == (product.dtype, product.span) and sizes.is_dense(
        total.shape, total.strides
    )
    if not (alike and addend.index is index and addend.mask is None and total in dying):
        return None
    result = dataclasses.replace(store.buffer, base=total, version=1)
    into = Strided(Array.of(dataclasses.replace(product, base=total)))
    return Call(
        aten.addmm.out, (into, *call.args), {"out": into}, None, call.origin, writes=(result,)
    ), result


def is_tanh_gelu(value: Expr) -> bool:
    """Of the value's one load, however the products are arranged, with tanh or as the operator is lowered."""
    functions: list[Expr] = []
    if (outer := _polynomial(value, functions)) is None or len(functions) != 1:
        return False
    function = functions[0]
    if function.op == "tanh":
        argument, factor, expected = function.args[0], 1, {(1, 0): 0.5, (1, 1): 0.5}
    else:  # x / (1 + exp(-2u))
        terms = function.args[1].args if function.args[1].op == "add" else ()
        powers = [term for term in terms if term.op == "exp"]
        if function.args[0].number != 1 or len(powers) != 1 or not any(term.number == 1 for term in terms):
            return False
        argument, factor, expected = powers[0].args[0], -2, {(1, 1): 1}
    inner = {(power, 0): factor * each for power, each in _GELU_ARGUMENT.items()}
    return _is_close(outer, expected) and _is_close(_polynomial(argument, []) or {}, inner)


def _is_close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=GELU_TOLERANCE) for key in a)


def _polynomial(value: Expr, functions: list[Expr], depth: int = 8) -> Polynomial | None:
    """`functions` collects the calls of tanh and the quotients in it."""
    if value.op in ("const", "load"):
        return {(0, 0): value.number} if value.op == "const" else {(1, 0): 1}
    if value.op in ("tanh", "div"):
        functions += [value] * (value not in functions)
        return {(0, 1): 1}
    if value.op not in ("add", "sub", "mul") or not depth:
        return None
    a, b = (_polynomial(each, functions, depth - 1) for each in value.args)
    if a is None or b is None:
        return None
    total: Polynomial = defaultdict(float, {} if value.op == "mul" else a)
    for (i, j), factor in b.items():
        if value.op != "mul":
            total[i, j] += factor if value.op == "add" else -factor
            continue
        for (k, m), other in a.items():
            total[i + k, j + m] += factor * other
    return total
