"""The error of each vector maths function on the CPU, in units of the last place.

`python -m tests.maths.test_ulp` prints the worst errors, with and without FMA, from many more points.
"""

import math
import re
from pathlib import Path

import mpmath
import pytest
import torch

from compilebackend.cpu_kernels.emit import maths
from compilebackend.passes.ir.values import apply
from tests.cpu_kernels.handmade import AVX2, SSE2, Loops, Memory, runnable

# The most that each may be off, with fused multiply-add or without.
BOUNDS = {
    torch.float32: {
        **dict.fromkeys(("max", "min"), 0),
        **dict.fromkeys(("acosh", "asinh", "atanh", "cos", "erfc", "hypot", "log10", "pow", "sin", "tan"), 1),
        "lgamma": 2,
        **dict.fromkeys(("acos", "erfinv", "exp", "exp2", "expm1", "log", "log1p", "rsqrt"), 2),
        **dict.fromkeys(("asin", "atan", "atan2", "cosh", "erf", "log2", "sinh", "tanh"), 3),
    },
    torch.float64: {
        **dict.fromkeys(("max", "min"), 0),
        **dict.fromkeys(("acos", "erf", "exp", "exp2", "expm1", "hypot", "log", "log1p", "rsqrt"), 2),
        **dict.fromkeys(("acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh"), 3),
        **dict.fromkeys(("log10", "log2", "sin", "sinh", "tan", "tanh"), 3),
        "erfc": 4,
    },
}
BINARY = ("atan2", "pow", "hypot", "max", "min", "nextafter")
IN_TORCH = {"max": "maximum", "min": "minimum"}
EXACTLY = {
    "exp2": lambda x: mpmath.mpf(2) ** x,
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "max": max,
    "min": min,
}
CASES = [(name, dtype) for dtype, bounds in BOUNDS.items() for name in bounds]


def special(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny, 0.5, 1 - limits.eps / 2, 1, 1 + limits.eps, 2, 3]
    sizes = torch.tensor([*sizes, limits.max, math.inf, math.nan], dtype=dtype)
    return torch.cat([sizes, -sizes])


def points(dtype, count, seed):
    """Any bits at all, and more where functions turn, overflow or change their formula."""
    generator = torch.Generator().manual_seed(seed)
    share = count // 8
    uniform = lambda: torch.rand(share, generator=generator, dtype=torch.float64) * 2 - 1
    anything = torch.randint(256, (2 * share * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    overflow = math.log(torch.finfo(dtype).max)
    near_one = (1 + uniform() * 2 ** (-24 * uniform().abs())) * uniform().sign()
    near_zero = uniform() * 2 ** (-40 * uniform().abs())
    quarter_turns = (uniform() * 1e5).round() * (math.pi / 2)
    chosen = [uniform() * 1.2, uniform() * 12, uniform() * overflow * 1.7, near_one, near_zero, quarter_turns]
    return torch.cat([anything.view(dtype), *(each.to(dtype) for each in chosen)])


def arguments(name, dtype, count):
    x = points(dtype, count, 0)
    if name not in BINARY:
        return [torch.cat([special(dtype), x])]
    y = points(dtype, count, 1)[torch.randperm(len(x), generator=torch.Generator().manual_seed(2))]
    y[::5] = y[::5].round()
    pairs = torch.cartesian_prod(special(dtype), special(dtype))
    return [torch.cat([pairs[:, 0], x]), torch.cat([pairs[:, 1], y])]


def generated(name, args, host):
    memory, loops, result = Memory(host), Loops(args[0].shape), torch.empty_like(args[0])
    value = apply(name, *(memory.load(each, *loops.coords) for each in args))
    memory.run(loops.nest(memory.store(result, loops.coords, value)))
    return result


def residuals(name, args, rounded):
    """The true values less `rounded`, in units of `rounded`, where float64 is no judge of itself."""
    function = EXACTLY.get(name) or getattr(mpmath, name)
    with mpmath.workprec(90):
        rows = zip(rounded.tolist(), *(each.tolist() for each in args))
        found = [
            function(*map(mpmath.mpf, row)) / near - 1
            if all(0 < abs(each) < math.inf for each in (near, *row))
            else 0
            for near, *row in rows
        ]
    return torch.tensor([float(each) for each in found], dtype=torch.float64)


def worst_error(name, dtype, count, host=None):
    """With the arguments at which it occurs. A wrong NaN or a wrong sign of zero is infinitely far off."""
    args, limits = arguments(name, dtype, count), torch.finfo(dtype)
    got = generated(name, args, host).double()
    want = getattr(torch, IN_TORCH.get(name, name))(*(each.double() for each in args))
    if name in ("cosh", "sinh"):  # ATen's overflow too early
        root = (args[0].double().abs() / 2).exp()
        want = torch.where(want.isinf(), root / 2 * root * want.sign(), want)
    # An infinity counts as the number after the largest.
    size = want.abs().clamp(limits.tiny, limits.max)
    unit = (size.frexp().exponent - 1).double().exp2() * limits.eps
    steps = lambda x: torch.where(x.abs() > limits.max, x.sign() * (limits.max / unit + 1), x / unit)
    errors = steps(got) - steps(want)
    if dtype == torch.float64:
        errors -= residuals(name, args, want) * steps(want)
    errors = torch.where(got.isnan() & want.isnan(), 0, errors.abs().nan_to_num(math.inf, math.inf))
    if name not in ("max", "min"):  # of two zeros they may give either
        errors[(got == 0) & (want == 0) & (got.signbit() != want.signbit())] = math.inf
    return errors.max().item(), [each[errors.argmax()].item() for each in args]


def test_every_function_has_a_bound():
    assert {dtype: set(names) for dtype, names in maths.FUNCTIONS.items()} == {
        dtype: {*bounds, "nextafter"} for dtype, bounds in BOUNDS.items()
    }


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_nextafter_is_exact(dtype):
    args = arguments("nextafter", dtype, 2000)
    got, want = generated("nextafter", args, None), torch.nextafter(*args)
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize("name, dtype", CASES, ids=str)
def test_the_error_is_within_its_bound(name, dtype):
    error, where = worst_error(name, dtype, 200_000 if dtype == torch.float32 else 2000)
    assert error <= BOUNDS[dtype][name], where


@pytest.mark.long
@pytest.mark.parametrize("host", [SSE2, AVX2], ids=["without FMA", "AVX2"])
@pytest.mark.parametrize("name, dtype", CASES, ids=str)
def test_the_bounds_hold_on_other_processors(name, dtype, host):
    error, where = worst_error(name, dtype, 1_000_000 if dtype == torch.float32 else 5000, runnable(host))
    assert error <= BOUNDS[dtype][name], where


def test_the_manual_gives_the_bounds():
    manual = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
    rows = re.findall(r"^\| (\d) \|(.*)\|(.*)\|$", manual, re.MULTILINE)
    for column, dtype in enumerate((torch.float32, torch.float64), 1):
        listed = {name: int(row[0]) for row in rows for name in re.findall(r"\w+", row[column])}
        assert listed == {name: ulp for name, ulp in BOUNDS[dtype].items() if name not in ("max", "min")}


if __name__ == "__main__":
    for name in sorted(set(BOUNDS[torch.float32]) - {"max", "min"}):
        cells = []
        for dtype, count in ((torch.float32, 1_000_000), (torch.float64, 8000)):
            if name not in BOUNDS[dtype]:
                cells += ["C library", ""]
                continue
            errors = [worst_error(name, dtype, count, host)[0] for host in (None, runnable(SSE2))]
            cells += [str(BOUNDS[dtype][name]), "{:.2f} / {:.2f}".format(*errors)]
        print(f"| `{name}` | {' | '.join(cells)} |")
