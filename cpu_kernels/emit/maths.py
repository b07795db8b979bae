"""Elementary functions as IR arithmetic, which LLVM would otherwise compute one lane at a time.

Each is right over the whole range, NaN, infinities, signed zeros and denormals included, and none relies on
`fma` being fused. docs/numerics.md has the bounds of their errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compilebackend.cpu_kernels.emit import polynomials as fit
from compilebackend.passes.ir.values import TRUE, Expr, apply, bitcast, const, where

LN2, LOG2E = math.log(2), math.log2(math.e)
# 1 / (2 pi) in pieces of 28 bits, whose products with a float32 are exact, and then the rest.
_PIECES = (0xA2F9836, 0xE4E4415, 0x29FC275, 0x7D1F534, 0xDDC0DB6)
TURNS_PER_RADIAN = (*(piece / 2 ** (30 + 28 * i) for i, piece in enumerate(_PIECES)), 2.897178338357036e-44)
# pi / 2 in pieces of 32 bits, whose products with a count of quarter turns are exact, and then the rest.
QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
MAX_ANGLE = 2.0**21  # up to here, that count has 21 bits
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
EIGHTH_TURN = (math.pi / 4, 3.061616997868383e-17)


class Formula(NamedTuple):
    value: Expr
    holds: Expr = TRUE  # for the rare operands where it does not, libm or the processor takes over


class Format(NamedTuple):
    """A float type, and the polynomials that are as accurate as it is."""

    integer: torch.dtype
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # a head short enough to multiply exactly by any exponent, and the rest
    exp: Sequence[float]
    exp2: Sequence[float]
    expm1: Sequence[float]
    sinh: Sequence[float]
    asin: Sequence[float]

    @property
    def saturation(self) -> float:
        """Below `e ** -saturation`, a term is lost in a sum with 1."""
        return (self.fraction_bits + 3) * LN2


_LN2_32, _LN2_64 = (0.693145751953125, 1.4286068203094173e-06), (0.6931471805592082, 7.371002565167799e-13)
FORMATS = {
    torch.float32: Format(torch.int32, 23, 127, _LN2_32, fit.EXP, fit.EXP2, fit.EXPM1, fit.SINH, fit.ASIN),
    torch.float64: Format(
        torch.int64, 52, 1023, _LN2_64, fit.EXP_64, fit.EXP2_64, fit.EXPM1_64, fit.SINH_64, fit.ASIN_64
    ),
}

_fma, _copysign = functools.partial(apply, "fma"), functools.partial(apply, "copysign")


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    square = x * x
    return _fma(x * square, _horner(square, coefficients), x)


def _at_most(x: Expr, high: float) -> Expr:
    """One instruction, which lets NaN through."""
    return where(x > high, high, x)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return _at_most(where(x < low, low, x), high)


def _extreme(a: Expr, b: Expr, beats: Callable[[Expr, Expr], Expr]) -> Expr:
    if a.op == "const":
        a, b = b, a
    chosen = where(beats(b, a), b, a)
    return chosen if b.op == "const" and not math.isnan(b.number) else where(b.ne(b), b, chosen)


def _nearest(x: Expr, factor: float, offset: int) -> tuple[Expr, Expr]:
    """n = rint(x * factor), and an integer whose low bits are n + offset.

    Adding a number whose last place is worth 1 does both the rounding and the conversion.
    """
    form = FORMATS[x.dtype]
    shifter = 1.5 * 2**form.fraction_bits + offset
    shifted = _fma(x, factor, shifter)
    return shifted - shifter, bitcast(shifted, form.integer)


def _from_exponent(biased: Expr, dtype: torch.dtype) -> Expr:
    return bitcast(biased << FORMATS[dtype].fraction_bits, dtype)


def _exp_factors(x: Expr) -> tuple[Expr, Expr]:
    """e^x as p * s * s, where the power of two s stays normal while the product overflows or is denormal."""
    form = FORMATS[x.dtype]
    # At the lower limit s is 0, so that a masked softmax never pays for a product that underflows.
    limit = 2 * LN2 * form.bias
    x = _clamp(x, -limit, limit)
    n, biased = _nearest(x, LOG2E / 2, form.bias)
    rest = _fma(n, -2 * form.ln2[1], _fma(n, -2 * form.ln2[0], x))
    return _horner(rest, (1, *form.exp)), _from_exponent(biased, x.dtype)


def _exp(x: Expr) -> Expr:
    p, s = _exp_factors(x)
    return p * s * s


def _exp2(x: Expr) -> Expr:
    """Exact at whole numbers."""
    form = FORMATS[x.dtype]
    x = _clamp(x, -2 * form.bias, 2 * form.bias)
    n, biased = _nearest(x, 1, 2 * form.bias)
    half = biased >> 1
    p = _horner(x - n, (1, *form.exp2))
    return p * _from_exponent(half, x.dtype) * _from_exponent(biased - half, x.dtype)


def _expm1_factors(x: Expr, ln2: Sequence[float] = (LN2,), exponent: int = 0) -> tuple[Expr, Expr]:
    """e^x * 2^exponent as s * (1 + q). One piece of ln 2 is enough where only a small x needs every bit."""
    form = FORMATS[x.dtype]
    n, biased = _nearest(x, LOG2E, form.bias + exponent)
    for piece in ln2:
        x = _fma(n, -piece, x)
    return _fma(x * x, _horner(x, form.expm1), x), _from_exponent(biased, x.dtype)


def _expm1(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    q, s = _expm1_factors(_clamp(x, -form.saturation, (form.bias + 1.25) * LN2), form.ln2, exponent=-1)
    return where(abs(x) < math.exp(-form.saturation), x, _fma(s, q, s - 0.5) * 2)


def _tanh(x: Expr) -> Expr:
    q, s = _expm1_factors(_at_most(abs(x) * 2, FORMATS[x.dtype].saturation + 1))
    grown = _fma(s, q, s - 1)
    return _copysign(grown / (grown + 2), x)


def _erf(x: Expr) -> Expr:
    """-expm1(log(erfc(x))) is accurate both near 0 and near 1, with no division."""
    a = _at_most(abs(x), 4)
    q, s = _expm1_factors(_fma(a, _horner(a, fit.ERF), -a))
    return _copysign(_fma(s, q, s - 1), x)


def _cosh(x: Expr, sign: int = 1) -> Expr:
    p, s = _exp_factors(abs(x))
    half = p * s * (s * 0.5)
    return half + sign * 0.25 / half


def _sinh(x: Expr) -> Expr:
    return _copysign(where(abs(x) < 1, _odd_series(x, FORMATS[x.dtype].sinh), _cosh(x, -1)), x)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """A normal, positive x as 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.dtype]
    bits = bitcast(x, form.integer)
    n = (bits - bitcast(const(math.sqrt(0.5), x.dtype), form.integer)) >> form.fraction_bits
    return n.to(torch.int32), bitcast(bits - (n << form.fraction_bits), x.dtype) - 1


def _log1p_near_zero(f: Expr, wide: bool = False) -> Expr:
    if f.dtype == torch.float32:
        return _fma(f * f, _horner(f, fit.LOG1P), f)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f.
    s = f / (f + 2)
    series = _horner(s * s, fit.ATANH_WIDE if wide else fit.ATANH_64)
    return _fma(s, _fma(s * s, series, -f), f)


def _log_limits(x: Expr, result: Expr) -> Expr:
    return where(x > 0, where(x < math.inf, result, x), where(x.eq(0), const(-math.inf, x.dtype), math.nan))


def _log_terms(x: Expr) -> tuple[Expr, Expr]:
    """log(x) as n ln 2 + rest."""
    form = FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    n, f = _split(where(denormal, x * 2.0**form.fraction_bits, x))
    return where(denormal, n - form.fraction_bits, n).to(x.dtype), _log1p_near_zero(f)


def _log(x: Expr) -> Expr:
    n, rest = _log_terms(x)
    return _log_limits(x, _fma(n, LN2, rest))


def _log2(x: Expr) -> Expr:
    n, rest = _log_terms(x)
    return _log_limits(x, _fma(rest, LOG2E, n))


def _log1p(x: Expr, wide: bool = False) -> Expr:
    form = FORMATS[x.dtype]
    total = x + 1
    n, f = _split(total)
    # What the sum lost goes back into f. It is 0 long before 2^-n would underflow.
    scale = _from_exponent((form.bias - apply("min", n, 64)).to(form.integer), x.dtype)
    rest = _log1p_near_zero(_fma(x - (total - 1), scale, f), wide)
    return where(x.eq(0), x, _log_limits(total, _fma(n.to(x.dtype), LN2, rest)))


def _arctangent(y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    even = low.ne(0).to(y.dtype)  # the ratio of equals: 0 / 0 is 0 here, and inf / inf is 1
    if x.dtype == torch.float32:
        angle = _odd_series(where(low.eq(high), even, low / high), fit.ATAN)
    else:
        angle = where(low.eq(high), even * (math.pi / 4), _first_octant(low, high))
    angle = where(steep, math.pi / 2 - angle, angle)
    return _copysign(where(bitcast(x, FORMATS[x.dtype].integer) < 0, math.pi - angle, angle), y)


def _first_octant(low: Expr, high: Expr) -> Expr:
    """atan(t) = pi / 4 + atan((t - 1) / (t + 1)) shortens the series."""
    upper, half = low > high * 0.5, where(high > 1, const(0.5, high.dtype), 1)  # the sum must not overflow
    ratio = where(upper, (low - high) * half, low) / where(upper, low * half + high * half, high)
    angle = _odd_series(ratio, fit.ATAN_64)
    return where(upper, angle + EIGHTH_TURN[1] + EIGHTH_TURN[0], angle)


def _arcsine_terms(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is above 1/2, and then acos(|x|) / 2, or else asin(|x|)."""
    outer = abs(x) > 0.5
    sine = where(outer, apply("sqrt", _fma(abs(x), -0.5, 0.5)), abs(x))
    return outer, _odd_series(sine, FORMATS[x.dtype].asin)


def _asin(x: Expr) -> Expr:
    outer, angle = _arcsine_terms(x)
    return _copysign(where(outer, _fma(angle, -2, math.pi / 2), angle), x)


def _acos(x: Expr) -> Expr:
    outer, angle = _arcsine_terms(x)
    return where(outer, where(x < 0, _fma(angle, -2, math.pi), angle * 2), math.pi / 2 - _copysign(angle, x))


def _less_quarter_turns(x: Expr, count: Expr) -> Expr:
    exact = _fma(count, -QUARTER_TURN[0], x)
    rest = _fma(count, -QUARTER_TURN[1], exact)
    lost = _fma(count, -QUARTER_TURN[1], exact - rest)
    return _fma(count, -QUARTER_TURN[3], rest + _fma(count, -QUARTER_TURN[2], lost))


def _flipped(x: Expr, count: Expr) -> Expr:
    """Negated where the integer is odd."""
    return bitcast(bitcast(x, torch.int64) ^ (count << 63), x.dtype)


def _sin64(x: Expr) -> Formula:
    n, count = _nearest(x, 1 / math.pi, 0)
    sine = _flipped(_odd_series(_less_quarter_turns(x, n * 2), fit.SIN_64), count)
    return Formula(where(x.eq(0), x, sine), abs(x) < MAX_ANGLE)


def _cos64(x: Expr) -> Formula:
    n, count = _nearest(abs(x) + math.pi / 2, 1 / math.pi, 0)
    cosine = _flipped(_odd_series(_less_quarter_turns(abs(x), n * 2 - 1), fit.SIN_64), count)
    return Formula(where(abs(x) < 2.0**-27, 1, cosine), abs(x) < MAX_ANGLE)


def _tan64(x: Expr) -> Formula:
    n, count = _nearest(x, 2 / math.pi, 0)
    tangent = _odd_series(_less_quarter_turns(x, n), fit.TAN_64)
    return Formula(where(x.eq(0), x, where((count & 1).eq(0), tangent, -1 / tangent)), abs(x) < MAX_ANGLE)


def _erf64(x: Expr) -> Expr:
    a = _at_most(abs(x), 6)
    t = 1 / (a + 3)
    far = _fma(-t * _horner(t - 0.25, fit.ERFC_64), _exp(-a * a), 1)
    return _copysign(where(a < 1, _fma(a, _horner(a * a, fit.ERF_64), a), far), x)


def _erfc64(x: Expr) -> Expr:
    a = _at_most(abs(x), 28)
    head = bitcast(bitcast(a, torch.int64) & -(1 << 27), x.dtype)  # short enough for an exact square
    rest = (head - a) * (head + a)
    excess = _horner((a - 4) / (a + 4), fit.ERFCX_64)
    excess = _fma(rest * _horner(rest, (1, 1 / 2, 1 / 6)), excess + 1, excess)
    p, s = _exp_factors(-head * head)
    tail = _fma(p, excess, p) / _fma(a, 2, 1) * s * s
    return where(a < 0.5, 1 - _fma(x, _horner(x * x, fit.ERF_64), x), where(x < 0, 2 - tail, tail))


def _log10_64(x: Expr) -> Expr:
    n, rest = _log_terms(x)
    return _log_limits(x, _fma(rest, math.log10(math.e), n * math.log10(2)))


def _area(x: Expr, excess: Expr) -> Expr:
    """log1p(excess), which is log(2x) long before `excess` overflows."""
    huge = x > 2.0**60
    size = _log1p(where(huge, x, excess))
    return where(huge, size + LN2, size)


def _asinh64(x: Expr) -> Expr:
    return _copysign(_area(abs(x), abs(x) + x * x / (1 + apply("sqrt", _fma(x, x, 1)))), x)


def _acosh64(x: Expr) -> Expr:
    t = x - 1
    return where(x < 1, math.nan, _area(x, t + apply("sqrt", _fma(t, t, t * 2))))


def _atanh64(x: Expr) -> Expr:
    a = abs(x)
    return _copysign(_log1p(where(a > 1, math.nan, (a + a * a / (1 - a)) * 2)) * 0.5, x)


def _hypot64(x: Expr, y: Expr) -> Formula:
    square = _fma(x, x, y * y)
    return Formula(apply("sqrt", square), ((square > 2.0**-900) & (square < math.inf)) | (x.eq(0) & y.eq(0)))


# The wide functions take and give float32 values but compute in float64, to about 30 bits.


def _wide_log2(x: Expr) -> Expr:
    n, f = _split(x)
    return _log_limits(x, _fma(_log1p_near_zero(f, wide=True), LOG2E, n.to(x.dtype)))


def _wide_exp2(x: Expr) -> Expr:
    x = _clamp(x, -200, 200)
    n, biased = _nearest(x, 1, FORMATS[x.dtype].bias)
    return _horner(x - n, (1, *fit.EXP2_WIDE)) * _from_exponent(biased, x.dtype)


def _wide_pow(x: Expr, y: Expr) -> Expr:
    whole = apply("rint", y).eq(y)
    odd = whole & apply("rint", y * 0.5).ne(y * 0.5)
    size = _wide_exp2(y * _wide_log2(abs(x)))
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, where(odd, _copysign(size, x), size))
    return where(y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf)), 1, result)


def _wide_erfc(x: Expr) -> Expr:
    t = 1 / (abs(x) + 3)
    tail = t * _horner(t, fit.ERFC_WIDE) * _wide_exp2(x * x * -LOG2E)
    return where(x < 0, 2 - tail, tail)


def _wide_erfinv(x: Expr) -> Expr:
    t = apply("sqrt", 6 - _wide_log2(1 - x * x)) - 4
    return x * where(abs(x).eq(1), math.inf, _horner(t, fit.ERFINV_WIDE))


def _turns(x: Expr) -> Expr:
    """|x| / (2 pi) less the nearest whole number. Whole turns are dropped while the sums are still exact."""
    turns = abs(x) * TURNS_PER_RADIAN[0]
    for piece in TURNS_PER_RADIAN[1:]:
        turns = _fma(abs(x), piece, turns - apply("rint", turns))
    return turns


def _sine_of_turns(turns: Expr) -> Expr:
    return turns * _horner(turns * turns, fit.SIN_WIDE)


def _wide_sin(x: Expr) -> Expr:
    turns = _turns(x)
    folded = where(abs(turns) > 0.25, _copysign(0.5, turns) - turns, turns)
    return _sine_of_turns(folded) * _copysign(1, x)


def _wide_cos(x: Expr) -> Expr:
    return _sine_of_turns(0.25 - abs(_turns(x)))


def _wide_asinh(x: Expr) -> Expr:
    a = abs(x)
    size = _log1p(a + a * a / (1 + apply("sqrt", _fma(a, a, 1))), wide=True)
    return where(abs(x).eq(math.inf), x, _copysign(size, x))


def _wide_hypot(x: Expr, y: Expr) -> Expr:
    return where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, apply("sqrt", _fma(x, x, y * y)))


def _wide_lgamma(x: Expr) -> Expr:
    """Stirling's series, from 8 on. Smaller numbers are shifted there, and negative ones reflected."""
    a = abs(x)
    near = a < 8
    z, rising = where(near, a + 8, a), functools.reduce(Expr.__mul__, (a + n for n in range(1, 8)), a)
    rising, inverse = where(near, rising, 1), 1 / z
    series = _fma(z - 0.5, _log(z), math.log(2 * math.pi) / 2 - z) + inverse * _horner(
        inverse * inverse, STIRLING
    )
    sine = apply("sin", abs(x - apply("rint", x)) * math.pi)
    rest = _log(where(x < 0, math.pi * rising / (a * sine), rising))
    value = where(x < 0, rest - series, series - rest)
    return where(a.eq(math.inf), a, where(x.eq(1) | x.eq(2), 0, value))


def _nextafter(x: Expr, y: Expr) -> Expr:
    integer = FORMATS[x.dtype].integer
    moved = bitcast(x, integer) + where((x < y) ^ (x < 0), const(1, integer), -1)
    step = where(x.eq(0), _copysign(bitcast(const(1, integer), x.dtype), y), bitcast(moved, x.dtype))
    return where(x.ne(x) | y.ne(y), x + y, where(x.eq(y), y, step))


def _wide(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: function(*(arg.to(torch.float64) for arg in args)).to(torch.float32)


_ANY_FLOAT: dict[str, Callable[..., Expr]] = {
    "max": lambda a, b: _extreme(a, b, Expr.__gt__),
    "min": lambda a, b: _extreme(a, b, Expr.__lt__),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "tanh": _tanh,
    "cosh": _cosh,
    "sinh": _sinh,
    "asin": _asin,
    "acos": _acos,
    "atan": lambda x: _arctangent(x, const(1, x.dtype)),
    "atan2": _arctangent,
    "nextafter": _nextafter,
}
FUNCTIONS: dict[torch.dtype, dict[str, Callable[..., Expr | Formula]]] = {
    torch.float64: {
        **_ANY_FLOAT,
        "erf": _erf64,
        "erfc": _erfc64,
        "log10": _log10_64,
        "sin": _sin64,
        "cos": _cos64,
        "tan": _tan64,
        "asinh": _asinh64,
        "acosh": _acosh64,
        "atanh": _atanh64,
        "hypot": _hypot64,
    },
    torch.float32: {
        **_ANY_FLOAT,
        "erf": _erf,
        "log10": _wide(lambda x: _wide_log2(x) * math.log10(2)),
        "pow": _wide(_wide_pow),
        "erfc": _wide(_wide_erfc),
        "lgamma": _wide(_wide_lgamma),
        "erfinv": _wide(_wide_erfinv),
        "sin": _wide(_wide_sin),
        "cos": _wide(_wide_cos),
        "tan": _wide(lambda x: _wide_sin(x) / _wide_cos(x)),
        "asinh": _wide(_wide_asinh),
        "acosh": _wide(lambda x: _wide_log2(where(x < 1, math.nan, x + apply("sqrt", _fma(x, x, -1)))) * LN2),
        "atanh": _wide(lambda x: _copysign(_log1p(2 * abs(x) / (1 - abs(x)), wide=True) * 0.5, x)),
        "hypot": _wide(_wide_hypot),
    },
}


def expand(op: str, args: tuple[Expr, ...]) -> Formula | None:
    """`op` in operations that LLVM can spell, or None where only libm has it."""
    function = FUNCTIONS.get(args[0].dtype, {}).get(op)
    found = function(*args) if function else None
    return Formula(found) if isinstance(found, Expr) else found
