"""The IR's elementwise operations and casts as LLVM instructions."""

from __future__ import annotations

import torch

from compilebackend.cpu_kernels.llvm.code import Code, Value, constant
from compilebackend.cpu_kernels.llvm.host import LIBM_PREFIX
from compilebackend.passes.ir.ops import OPS, spelling
from compilebackend.passes.ir.values import Expr, kind_of


def element_of(dtype: torch.dtype) -> str:
    """The type of a value in a register."""
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "i1" if dtype == torch.bool else f"i{8 * dtype.itemsize}"


def stored_as(dtype: torch.dtype) -> str:
    """The type of an element in memory."""
    return element_of(dtype) if dtype in (torch.float32, torch.float64) else f"i{8 * dtype.itemsize}"


def literal(value: Expr) -> Value:
    return constant(value.number, element_of(value.dtype))


def is_spelled(op: str, dtype: torch.dtype) -> bool:
    """Whether `operate` has instructions for it, and not only a call."""
    return op in ("max", "min") or spelling(OPS[op].llvm, kind_of(dtype)) is not None


def operate(code: Code, op: str, dtype: torch.dtype, *args: Value) -> Value:
    """An operation of `OPS` on operands of `dtype`."""
    if dtype == torch.bool:
        op = {"add": "or", "mul": "and"}.get(op, op)
    if dtype.is_floating_point and op in ("max", "min"):
        return _extreme(code, op, *args)
    if op == "exact":
        return args[0]
    if (instruction := spelling(OPS[op].llvm, kind_of(dtype))) is not None:
        # Not "fsub": fused, `x * s - max(x * s)` is the product's rounding error, and its `exp` may overflow.
        contracts = code.contracts and instruction in ("fadd", "fmul")
        return code.op(instruction + " contract" * contracts, *args)
    if op == "rsqrt":
        return code.op("fdiv", constant(1, args[0].element), code.op("@sqrt", *args))
    name = LIBM_PREFIX + op + "f" * (dtype == torch.float32)
    lanes = range(max(arg.lanes for arg in args))
    return code.pack(
        [code.call(name, args[0].element, 1, *(code.part(a, n, 1) for a in args)) for n in lanes]
    )


def _extreme(code: Code, op: str, a: Value, b: Value) -> Value:
    if code.host.is_arm:
        return code.op(f"@{op}imum", a, b)
    if a.is_constant or (a.depth < b.depth and not b.is_constant):  # so that the test for NaN is hoisted
        a, b = b, a
    # One x86 instruction, which keeps a NaN in `a`.
    best = code.select(code.op("fcmp ogt" if op == "max" else "fcmp olt", b, a), b, a)
    invalid = code.op("fcmp uno", b, b)
    if best.lanes == 1 or b.is_constant or code.host.has_mask_registers:
        return code.select(invalid, b, best)
    integer = "i32" if best.element == "float" else "i64"  # all ones are a NaN, and cheaper than a blend
    bits = code.op("or", code.convert("bitcast", best, integer), code.convert("sext", invalid, integer))
    return code.convert("bitcast", bits, best.element)


def cast(code: Code, value: Value, source: torch.dtype, to: torch.dtype) -> Value:
    element, widens = element_of(to), to.itemsize > source.itemsize or source == torch.bool
    if source.is_floating_point and to.is_floating_point:
        return code.convert("fpext" if widens else "fptrunc", value, element)
    if to.is_floating_point:
        return code.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if source.is_floating_point:
        # As eager's C++ does it. Out of range, `freeze` keeps the processor's answer from being poison.
        wide = to == torch.int64 or (to, source) == (torch.uint8, torch.float64)
        whole = code.op("freeze", code.convert("fptosi", value, "i64" if wide else "i32"))
        return code.convert("trunc", whole, element)
    return code.convert(("sext" if source.is_signed else "zext") if widens else "trunc", value, element)
