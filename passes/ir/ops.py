"""The primitive elementwise operations, and how each emitter spells them."""

from __future__ import annotations

from typing import NamedTuple


class Op(NamedTuple):
    """Operands share one dtype, which is also the result's unless `compares` is set.

    A spelling is one template, or one per kind of operand: `f`loat, signed `i`nteger, `u`nsigned or `b`ool.
    For LLVM it is an instruction, or `@name` for an intrinsic; None leaves it to the vector maths.
    """

    arity: int
    cost: int  # rough number of instructions, to weigh recomputation against memory traffic
    triton: str | dict[str, str]
    llvm: str | dict[str, str] | None = None
    compares: bool = False


def _extreme(name: str, logical: str, symbol: str) -> Op:
    """These propagate NaN."""
    plain = f"tl.{name}imum({{0}}, {{1}}"
    triton = {
        "f": plain + ", propagate_nan=tl.PropagateNan.ALL)",
        "iu": plain + ")",
        "b": f"{{0}} {symbol} {{1}}",
    }
    return Op(2, 1, triton, {"i": f"@s{name}", "u": f"@u{name}", "b": logical})


def _comparison(symbol: str, floats: str, signed: str, unsigned: str) -> Op:
    llvm = {"f": f"fcmp {floats}", "i": f"icmp {signed}", "ub": f"icmp {unsigned}"}
    return Op(2, 1, f"{{0}} {symbol} {{1}}", llvm, compares=True)


def _function(name: str, cost: int, arity: int = 1, llvm: str | None = None) -> Op:
    return Op(arity, cost, f"libdevice.{name}({', '.join(f'{{{i}}}' for i in range(arity))})", llvm)


OPS: dict[str, Op] = {
    "add": Op(2, 1, "{0} + {1}", {"f": "fadd", "iu": "add"}),
    "sub": Op(2, 1, "{0} - {1}", {"f": "fsub", "iu": "sub"}),
    "mul": Op(2, 1, "{0} * {1}", {"f": "fmul", "iu": "mul"}),
    "div": Op(2, 4, "divide({0}, {1})", "fdiv"),  # floats, correctly rounded
    # Integers, rounded towards zero. The divisor is neither 0 nor -1.
    "idiv": Op(2, 16, "truncated_quotient({0}, {1})", {"i": "sdiv", "u": "udiv"}),
    "irem": Op(2, 16, "truncated_remainder({0}, {1})", {"i": "srem", "u": "urem"}),
    # Its operand. A nest that has one is neither contracted nor approximated, so its bits are repeatable.
    "exact": Op(1, 0, "{0}"),
    "neg": Op(1, 1, "{0} * -1.0", "fneg"),  # floats; flips the sign of zero too
    "abs": Op(1, 1, "tl.abs({0})", "@fabs"),  # floats
    "fma": Op(3, 1, "tl.fma({0}, {1}, {2})", "@fmuladd"),
    "max": _extreme("max", "or", "|"),
    "min": _extreme("min", "and", "&"),
    "and": Op(2, 1, "{0} & {1}", "and"),
    "or": Op(2, 1, "{0} | {1}", "or"),
    "xor": Op(2, 1, "{0} ^ {1}", "xor"),
    # The count is below the width of the type.
    "shl": Op(2, 1, "{0} << {1}", "shl"),
    "shr": Op(2, 1, "{0} >> {1}", {"i": "ashr", "u": "lshr"}),
    "eq": _comparison("==", "oeq", "eq", "eq"),
    "ne": _comparison("!=", "une", "ne", "ne"),
    "lt": _comparison("<", "olt", "slt", "ult"),
    "le": _comparison("<=", "ole", "sle", "ule"),
    "sqrt": Op(1, 6, "square_root({0})", "@sqrt"),
    "copysign": _function("copysign", 1, 2, "@copysign"),
    **{name: _function(name, 1, llvm=f"@{name}") for name in ("floor", "ceil", "trunc")},
    "rint": _function("nearbyint", 1, llvm="@rint"),
    **{name: _function(name, 12) for name in ("rsqrt", "exp", "exp2")},
    **{name: _function(name, 20) for name in ("expm1", "log", "log2", "log10", "log1p", "tanh", "erf")},
    **{name: _function(name, 30) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{name: _function(name, 40) for name in ("asinh", "acosh", "atanh", "erfc", "lgamma")},
    "erfinv": _function("erfinv", 40),  # float32 alone, since libm lacks it
    **{name: _function(name, 50, 2) for name in ("pow", "atan2", "fmod", "hypot", "nextafter")},
}


def spelling(choices: str | dict[str, str] | None, kind: str) -> str | None:
    if isinstance(choices, dict):
        return next((text for kinds, text in choices.items() if kind in kinds), None)
    return choices
