"""Bessel's functions J, Y and K of orders 0 and 1, and Airy's, in float32.

Near zero they are power series. Further out each is an exponential or a wave, times a slowly changing
envelope that all of them share, and for which a polynomial in 1/x is fitted here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.values import Expr, apply, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.pointwise import elementwise
from compilebackend.passes.lowering.ops.special import series
from compilebackend.passes.lowering.registry import Lowering, lowers, require

NEAR_TERMS, FAR_TERMS = 8, 11
WAVE_START, DECAY_START = 2, 1  # of the far forms. The series of K cancels more, so it ends sooner.
STEP = 0.25  # of the trapezoid rule, whose error falls as exp(-pi**2 / STEP)
EULER = 0.5772156649015329


def _envelope(order: float, z: complex) -> complex:
    """K(1/z) over its leading term, by Hankel's integral."""
    points = (math.exp(STEP * k) for k in range(-180, 17))
    terms = (math.exp(-u) * u ** (order + 0.5) * (1 + u * z / 2) ** (order - 0.5) for u in points)
    return STEP * sum(terms) / math.gamma(order + 0.5)


@functools.cache
def _fitted(order: float, direction: complex, start: float) -> list[complex]:
    """The polynomial in 1/x that meets `_envelope(direction / x)` at Chebyshev's points, from `start` on."""
    points = [(1 - math.cos(math.pi * (k + 0.5) / FAR_TERMS)) / (2 * start) for k in range(FAR_TERMS)]
    found = [_envelope(order, direction * each) for each in points]
    for level in range(1, FAR_TERMS):  # Newton's divided differences
        for k in reversed(range(level, FAR_TERMS)):
            found[k] = (found[k] - found[k - 1]) / (points[k] - points[k - level])
    for level in reversed(range(FAR_TERMS - 1)):  # and from his form to powers
        for k in range(level, FAR_TERMS - 1):
            found[k] -= points[level] * found[k + 1]
    return found


def _wave(order: float, x: Expr, lag: float) -> tuple[Expr, Expr]:
    """The two parts of exp(i * (x - lag)) times the envelope. The phase is rounded as eager rounds it."""
    terms, cosine, sine = _fitted(order, 1j, WAVE_START), apply("cos", x - lag), apply("sin", x - lag)
    real, imag = series(1 / x, [each.real for each in terms]), series(1 / x, [each.imag for each in terms])
    return real * cosine - imag * sine, real * sine + imag * cosine


def _decay(order: float, x: Expr) -> Expr:
    return series(1 / x, [each.real for each in _fitted(order, 1, DECAY_START)])


def _near(order: int, x: Expr, sign: int) -> tuple[Expr, Expr]:
    """J, or I if `sign` is positive; and the logarithmic series that Y, or K, is made of."""
    terms = [(sign / 4) ** k / (math.factorial(k) * math.factorial(k + order)) for k in range(NEAR_TERMS)]
    digamma = lambda k: sum(1 / n for n in range(1, k + 1)) - EULER
    weighted = [each * ((digamma(k) + digamma(k + order)) / 2 + math.log(2)) for k, each in enumerate(terms)]
    first, rest = (series(x * x, each) * (x * 0.5 if order else 1) for each in (terms, weighted))
    return first, f.log(x) * first - rest


def _far(order: int, x: Expr, part: int) -> Expr:
    return _wave(order, x, (2 * order + 1) * math.pi / 4)[part] * math.sqrt(2 / math.pi) * apply("rsqrt", x)


def bessel_j(order: int, x: Expr) -> Expr:
    far = _far(order, abs(x), 0)
    return where(abs(x) < WAVE_START, _near(order, x, -1)[0], where(x < 0, -far, far) if order else far)


def bessel_y(order: int, x: Expr) -> Expr:
    near = (_near(order, x, -1)[1] - (1 / x if order else 0)) * (2 / math.pi)
    return where(x.eq(0), -math.inf, where(x < WAVE_START, near, _far(order, x, 1)))


def bessel_k(order: int, x: Expr, scaled: bool = False) -> Expr:
    """If `scaled`, times `exp(x)`."""
    logarithmic = _near(order, x, 1)[1]
    near = 1 / x + logarithmic if order else -logarithmic
    far = _decay(order, x) * math.sqrt(math.pi / 2) * apply("rsqrt", x)
    near, far = (near * f.exp(x), far) if scaled else (near, far * f.exp(-x))
    return where(x.eq(0), math.inf, where(x < DECAY_START, near, far))


def airy(x: Expr) -> Expr:
    def powers(first: int, scale: float) -> Expr:
        ratios = [1 / ((3 * k + first) * (3 * k + first - 1)) for k in range(1, NEAR_TERMS)]
        return series(x * x * x, [scale * math.prod(ratios[:k]) for k in range(NEAR_TERMS)])

    at_zero, slope = (3**-each / math.gamma(each) for each in (2 / 3, 1 / 3))
    root = apply("sqrt", abs(x))
    phase, size = 2 * abs(x) * root / 3, apply("rsqrt", root) * (1 / math.sqrt(math.pi))
    far = where(x < 0, _wave(1 / 3, phase, math.pi / 4)[0], 0.5 * f.exp(-phase) * _decay(1 / 3, phase)) * size
    is_near = where(x < 0, phase < WAVE_START, phase < DECAY_START)
    return where(is_near, powers(0, at_zero) - x * powers(1, slope), where(f.isinf(x), math.nan, far))


FORMULAS: dict[str, Callable[[Expr], Expr]] = {
    **{f"special_bessel_j{n}": functools.partial(bessel_j, n) for n in range(2)},
    **{f"special_bessel_y{n}": functools.partial(bessel_y, n) for n in range(2)},
    **{f"special_modified_bessel_k{n}": functools.partial(bessel_k, n) for n in range(2)},
    **{f"special_scaled_modified_bessel_k{n}": functools.partial(bessel_k, n, scaled=True) for n in range(2)},
    "special_spherical_bessel_j0": lambda x: where(x.eq(0), 1, where(f.isinf(x), 0, apply("sin", x) / x)),
    "special_airy_ai": airy,
}


def _in_float32(formula: Callable[[Expr], Expr]) -> Lowering:
    def lower(cx: Builder, x: Array) -> Array:
        require(cx.out.dtype == torch.float32, "another precision than the polynomials were fitted for")
        return elementwise(cx, formula, torch.float32, False, [x])

    return lower


for _name, _formula in FORMULAS.items():
    lowers(_name)(_in_float32(_formula))
