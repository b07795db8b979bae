"""Special functions, built from the elementary ones with series whose coefficients are known exactly."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from compilebackend.passes.ir.values import Expr, apply, bitcast, const, where
from compilebackend.passes.lowering.ops import formulas as f

T = TypeVar("T")

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B(2), B(4), ...
ERFCX_TERMS = 7  # of the asymptotic series: enough for either precision, from where it takes over
WINITZKI = 0.147  # the constant of his closed form for erfinv, which is good to three digits


def _by_precision(x: Expr, single: T, double: T) -> T:
    return double if x.dtype == torch.float64 else single


def series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The sum of `coefficients[k] * x**k`."""
    *rest, last = coefficients
    return functools.reduce(lambda total, each: total * x + each, reversed(rest), const(last, x.dtype))


def digamma(x: Expr) -> Expr:
    """psi(z) = psi(z + 1) - 1/z moves the argument to where the asymptotic series holds."""
    shift, terms = _by_precision(x, (6, 4), (10, 7))
    z = where(x < 0, 1 - x, x)
    far = z + shift
    square = 1 / (far * far)
    tail = square * series(square, [b / (2 * k + 2) for k, b in enumerate(BERNOULLI[:terms])])
    value = f.log(far) - 0.5 / far - tail - f.total([1 / (z + k) for k in reversed(range(shift))])
    rest = x - apply("rint", x)
    reflected = where(rest.eq(0), math.nan, value - math.pi / apply("tan", rest * math.pi))
    return where(x < 0, reflected, where(x.eq(0), -1 / x, value))


def trigamma(x: Expr) -> Expr:
    shift, terms = _by_precision(x, (6, 4), (10, 7))
    z = where(x < 0.5, 1 - x, x)
    inverse = 1 / (z + shift)
    tail = inverse * (1 + inverse * (0.5 + inverse * series(inverse * inverse, BERNOULLI[:terms])))
    value = f.total([tail, *(1 / ((z + k) * (z + k)) for k in reversed(range(shift)))])
    sine = apply("sin", x * math.pi)
    return where(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def zeta(s: Expr, q: Expr, dtype: torch.dtype, power: Callable[[Expr], Expr]) -> Expr:
    """The sum of `(q + k) ** -s` over all k, to the precision of `dtype`. `power` takes a positive base."""
    shift, terms = (10, 7) if dtype == torch.float64 else (6, 4)
    ratios = [(s + 2 * k + 1) * (s + 2 * k + 2) / ((2 * k + 3) * (2 * k + 4)) for k in range(terms - 1)]

    def onwards(start: Expr) -> Expr:
        """The rest after a few terms is Euler and Maclaurin's."""
        far, rest = start + shift, const(BERNOULLI[terms - 1], q.dtype)
        for k in reversed(range(terms - 1)):
            rest = BERNOULLI[k] + rest * ratios[k] * (1 / far * (1 / far))
        tail = power(far) * (far / (s - 1) + 0.5 + 0.5 * s * rest * (1 / far))
        return f.total([tail, *(power(start + k) for k in reversed(range(shift)))])

    floor, is_odd = apply("floor", q), apply("floor", s * 0.5).ne(s * 0.5)
    below = onwards(apply("ceil", q) - q) - onwards(1 - q)  # the terms with a negative base
    below = where(s.eq(apply("floor", s)), where(is_odd, -below, below), math.nan)
    value = onwards(where(q > 0, q, q - floor)) + where(q > 0, 0, below)
    return where(s < 1, math.nan, where(s.eq(1) | ((q <= 0) & q.eq(floor)), math.inf, value))


def polygamma(order: int, x: Expr, dtype: torch.dtype) -> Expr:
    total = zeta(const(order + 1, x.dtype), x, dtype, lambda base: f.whole_power(1 / base, order + 1))
    return total * float(math.factorial(order) * (-1) ** (order + 1))


def _inverse_erf(p: Expr, q: Expr) -> Expr:
    """The `y` with `erf(y) = p` and `erfc(y) = q`. The smaller of the two holds the digits."""
    w = -f.log(q * (1 + p))
    t = 2 / (math.pi * WINITZKI) - w * 0.5
    root = apply("sqrt", t * t + w / WINITZKI)
    y = apply("sqrt", f.maximum(where(t > 0, w / WINITZKI / (root + t), root - t), 0))
    for _ in range(_by_precision(p, 2, 3)):  # Halley's method triples the correct digits each time
        error = where(p < 0.5, apply("erf", y) - p, q - apply("erfc", y))
        step = error / f.exp(-y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return where(q.eq(0), math.inf, y)


def erfinv(x: Expr) -> Expr:
    if x.dtype == torch.float32:
        return apply("erfinv", x)
    return apply("copysign", _inverse_erf(abs(x), 1 - abs(x)), x)


def ndtri(x: Expr) -> Expr:
    centred = 2 * x - 1
    return apply("copysign", _inverse_erf(abs(centred), 2 * f.minimum(x, 1 - x)), centred) * math.sqrt(2)


def erfcx(x: Expr) -> Expr:
    square = x * x
    growth, lost = f.exp(square), apply("fma", x, x, -square)  # exp would magnify what the square rounds off
    near = where(f.isinf(growth), growth, growth * (1 + lost) * apply("erfc", x))
    terms = [math.prod(0.5 - j for j in range(1, k + 1)) for k in range(ERFCX_TERMS)]
    far = series(1 / square, terms) / x * (1 / math.sqrt(math.pi))
    return where(x < _by_precision(x, 8, 25), near, far)


def log_ndtr(x: Expr) -> Expr:
    t = x * math.sqrt(0.5)
    return where(x < -1, f.log(erfcx(-t) * 0.5) - t * t, apply("log1p", apply("erfc", t) * -0.5))


def bessel_i(x: Expr, order: int, scaled: bool) -> Expr:
    """The modified function of the first kind, of order 0 or 1; if `scaled`, times `exp(-abs(x))`."""
    limit, near_terms, far_terms = _by_precision(x, (9, 16, 11), (20, 35, 25))
    size = abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)]
    near = series(x * x * 0.25, powers) * (size * 0.5 if order else 1)
    ratios = [((2 * j - 1) ** 2 - 4 * order**2) / (8 * j) for j in range(1, far_terms)]
    far = series(1 / size, [math.prod(ratios[:k]) / math.sqrt(2 * math.pi) for k in range(far_terms)])
    far = far * apply("rsqrt", size)
    near, far = (near * f.exp(-size), far) if scaled else (near, far * f.exp(size))
    value = where(size < limit, near, far)
    return apply("copysign", value, x) if order else value


def frexp(x: Expr) -> tuple[Expr, Expr]:
    """A fraction of magnitude in [0.5, 1), and its power of two."""
    bits_type, fraction_bits, bias = _by_precision(x, (torch.int32, 23, 127), (torch.int64, 52, 1023))
    denormal = abs(x) < torch.finfo(x.dtype).tiny
    bits = bitcast(where(denormal, x * 2.0**fraction_bits, x), bits_type)
    exponent = ((bits >> fraction_bits) & 2 * bias + 1) - (bias - 1)
    fraction = bitcast(bits - (exponent << fraction_bits), x.dtype)
    exponent = where(denormal, exponent - fraction_bits, exponent)
    regular = x.ne(0) & (abs(x) < math.inf)
    return where(regular, fraction, x), where(regular, exponent, 0)


def ldexp(x: Expr, n: Expr) -> Expr:
    """For a whole `n`. In thirds, since 2^n alone may overflow where the product does not."""
    limit = 3 * (math.frexp(torch.finfo(x.dtype).max)[1] - 2)
    n = apply("min", apply("max", n, -limit), limit)
    third = apply("trunc", n / 3)
    return x * apply("exp2", n - 2 * third) * apply("exp2", third) * apply("exp2", third)
