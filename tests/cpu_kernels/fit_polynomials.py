"""Fits the polynomials of the vector maths. Run as a script, it prints cpu_kernels/emit/polynomials.py."""

import textwrap

import mpmath
import numpy as np

POINTS = 400
REWEIGHTINGS = 60
LN2 = np.log(np.longdouble(2))
TWO_PI = 8 * np.arctan(np.longdouble(1))
ROOT2 = 2**0.5


def erfc(x):
    return np.array([np.longdouble(str(mpmath.erfc(mpmath.mpf(str(each))))) for each in x])


def erf(x):
    return np.array([np.longdouble(str(mpmath.erf(mpmath.mpf(str(each))))) for each in x])


def _scaled_erfc(x):
    return mpmath.erfc(x) * mpmath.exp(x * x)


def grid(low, high):
    return (low + (high - low) * (1 - np.cos(np.linspace(1e-3, np.pi, POINTS))) / 2).astype(np.longdouble)


def minimax(basis, target):
    """Lawson's iteration: least squares, with weight moving to where the error is largest."""
    basis, target, weight = basis.astype(float), target.astype(float), np.ones(len(target))
    basis = basis / (scale := np.abs(basis).max(0))
    for _ in range(REWEIGHTINGS):
        root = np.sqrt(weight)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        weight = weight * np.abs(basis @ solution - target) + 1e-300
        weight /= weight.max()
    return solution / scale


def fit(count, dtype, rest, factor, variable, unit):
    """P such that `factor * P(variable)` is `rest`, with the error measured in `unit`.

    The coefficients are rounded one at a time, so that the later ones make up for the earlier ones' rounding.
    """
    basis = (factor / unit)[:, None] * variable[:, None] ** np.arange(count)
    found = np.zeros(count, np.longdouble)
    for first in (0, *range(count)):
        found[first:] += minimax(basis[:, first:], rest / unit - basis @ found)
        found[first] = dtype(found[first])
    return [dtype(each) for each in found], np.abs(rest / unit - basis @ found).max()


def problems():
    """Yields the form, the arguments of `fit`, and the tables as {name: (count, dtype)}."""
    f32, f64 = np.float32, np.float64
    x = grid(-0.694, 0.694)
    yield (
        "e^x = 1 + x P(x), |x| <= ln 2",
        (np.expm1(x), x, x, np.exp(x)),
        {"EXP": (7, f32), "EXP_64": (13, f64)},
    )
    x = grid(-0.5, 0.5)
    tables = {"EXP2": (6, f32), "EXP2_WIDE": (7, f64), "EXP2_64": (11, f64)}
    yield "2^x = 1 + x P(x), |x| <= 1/2", (np.expm1(x * LN2), x, x, np.exp2(x)), tables
    y = np.expm1(x := grid(-0.347, 0.347))
    tables = {"EXPM1": (5, f32), "EXPM1_64": (11, f64)}
    yield "e^x - 1 = x + x^2 P(x), |x| <= ln 2 / 2", (y - x, x * x, x, y), tables
    y = np.log1p(x := grid(1 / ROOT2 - 1, ROOT2 - 1))
    yield "log(1 + x) = x + x^2 P(x), 1/2 <= (1 + x)^2 <= 2", (y - x, x * x, x, y), {"LOG1P": (8, f32)}
    y = 2 * np.arctanh(x := grid(0, 3 - 2 * ROOT2))
    tables = {"ATANH_WIDE": (4, f64), "ATANH_64": (7, f64)}
    yield "2 atanh(x) = 2x + x^3 P(x^2), |x| <= 0.172", (y - 2 * x, x**3, x * x, y), tables
    y = erfc(x := grid(0, 4))
    yield "log(erfc(x)) = x P(x) - x, 0 <= x <= 4", (np.log(y) + x, x, x, (1 - y) / y), {"ERF": (8, f32)}
    y = erfc(x := grid(0, 10.1)) * np.exp(x * x)
    t = 1 / (x + 3)
    yield "erfc(x) e^(x^2) = t P(t), t = 1 / (x + 3), 0 <= x <= 10.1", (y, t, t, y), {"ERFC_WIDE": (10, f64)}
    y = np.sin(TWO_PI * (x := grid(0, 0.25)))
    yield "sin(2 pi x) = x P(x^2), |x| <= 1/4", (y, x, x * x, y), {"SIN_WIDE": (5, f64)}
    t = np.sqrt(6 - np.log2(erfc(y := grid(0, 3.84)) * (1 + (x := erf(y))))) - 4
    form = "erfinv(x) = x P(t), t = sqrt(6 - log2(1 - x^2)) - 4, for a float32"
    yield form, (y, x, t, y), {"ERFINV_WIDE": (16, f64)}
    y = erf(x := grid(0, 1))
    yield "erf(x) = x + x P(x^2), |x| <= 1", (y - x, x, x * x, y), {"ERF_64": (13, f64)}
    y = erfc(x := grid(1, 6))
    t = 1 / (x + 3)
    form = "erfc(x) e^(x^2) = t P(t - 1/4), t = 1 / (x + 3), 1 <= x <= 6, for the error in erf"
    yield form, (y, t * np.exp(-x * x), t - 0.25, 1 - y), {"ERFC_64": (12, f64)}
    x = 4 * (1 + (t := grid(-1, 0.75))) / (1 - t)
    y = (2 * x + 1) * np.array([np.longdouble(str(_scaled_erfc(mpmath.mpf(str(each))))) for each in x])
    form = "(2x + 1) erfc(x) e^(x^2) = 1 + P(t), t = (x - 4) / (x + 4), 0 <= x <= 28"
    yield form, (y - 1, np.ones_like(t), t, y), {"ERFCX_64": (23, f64)}
    for name, function, high, tables in (
        ("sinh", np.sinh, 1, {"SINH": (3, f32), "SINH_64": (7, f64)}),
        ("asin", np.arcsin, 0.5, {"ASIN": (5, f32), "ASIN_64": (12, f64)}),
        ("atan", np.arctan, 1, {"ATAN": (8, f32)}),
        ("atan", np.arctan, 0.5, {"ATAN_64": (13, f64)}),
        ("sin", np.sin, 1.571, {"SIN_64": (8, f64)}),
        ("tan", np.tan, 0.786, {"TAN_64": (15, f64)}),
    ):
        y = function(x := grid(0, high))
        yield f"{name}(x) = x + x^3 P(x^2), |x| <= {high}", (y - x, x**3, x * x, y), tables


def main():
    mpmath.mp.dps = 25
    print('"""Minimax coefficients, constant term first, printed by tests/cpu_kernels/fit_polynomials.py."""')
    print("\n# fmt: off")
    for form, problem, tables in problems():
        print(f"\n# {form}")
        for name, (count, dtype) in tables.items():
            coefficients, error = fit(count, dtype, *problem)
            body = textwrap.indent(
                textwrap.fill(" ".join(f"{each!s}," for each in coefficients), 104), "    "
            )
            print(f"{name} = (  # relative error {float(error):.1e}\n{body}\n)")


if __name__ == "__main__":
    main()
