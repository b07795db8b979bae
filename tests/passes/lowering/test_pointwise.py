"""Elementwise operators agree with eager, at the awkward values above all."""

import pytest
import torch
import torch.nn.functional as F
from torch import special

from tests.checking import check
from tests.passes.lowering.tables import awkward, check_gradients, check_table, named, numbers

ACTIVATIONS = named(
    F,
    """relu relu6 elu selu celu silu gelu mish softplus softsign leaky_relu hardtanh hardsigmoid hardswish
    hardshrink softshrink tanhshrink logsigmoid""",
) | {"gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "glu": F.glu}
UNARY = named(
    torch,
    """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc sigmoid neg abs reciprocal floor ceil trunc round frac sign signbit angle deg2rad isnan
    isinf isposinf isneginf isfinite nan_to_num logical_not frexp""",
)
BINARY = named(
    torch,
    """add sub mul div maximum minimum fmax fmin copysign atan2 hypot logaddexp logaddexp2 xlogy remainder
    fmod floor_divide heaviside nextafter eq ne lt le gt ge logical_and logical_xor""",
)
INTEGER = named(
    torch, "add sub mul maximum minimum bitwise_and bitwise_xor bitwise_left_shift bitwise_right_shift lt"
) | {
    "floor_divide": lambda a, b: a // (b | 1).abs(),
    "remainder": lambda a, b: a % (b | 1).abs(),
    "pow": lambda a, b: a**3,
    "abs": lambda a, b: a.abs(),
}
SPECIAL = named(special, "digamma erfinv erfcx ndtri log_ndtr ndtr i0 i0e i1 i1e entr logit") | {
    "trigamma": lambda x: torch.polygamma(1, x.abs())
}


def test_functions_of_one_float(device):
    check_table(UNARY, awkward(torch.float32, device))


def test_functions_of_two_floats(device):
    x = awkward(torch.float32, device)
    check_table(BINARY, x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_integers_wrap_and_round_as_in_eager(dtype):
    x = awkward(dtype, "cpu")
    check_table(INTEGER, x[:, None], x)


def test_division_in_half_precision_rounds_where_eager_does():
    table = {
        "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "trunc_by_a_number": lambda a, b: torch.div(a, 0.1, rounding_mode="trunc"),
        "floor_by_a_number": lambda a, b: a // 0.1,
    }
    check_table(table, *(numbers(2, 2000, dtype=torch.bfloat16) * 3), rtol=0, atol=0)


def test_activations_and_their_gradients(device):
    check_gradients(ACTIVATIONS, 3 * numbers(32, device=device))


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [(torch.float32, 2e-5, 1e-6), (torch.float64, 1e-8, 1e-14)]
)
def test_special_functions_over_their_whole_range(dtype, rtol, atol):
    tiny = torch.logspace(-30, -0.01, 200)
    x = torch.cat(
        [torch.linspace(-8.9, 40, 1001), tiny, 1 - tiny[-30:], -tiny, awkward(torch.float32, "cpu")]
    )
    check_table(SPECIAL, x.to(dtype), rtol=rtol, atol=atol)


def test_special_functions_on_a_gpu(cuda):
    check_table(SPECIAL, torch.linspace(-1.55, 12, 64, device=cuda), rtol=2e-5, atol=1e-6)


def test_gradients_of_special_functions():
    table = named(special, "gammaln digamma erfinv erfcx ndtri log_ndtr i0 i1e logit")
    check_gradients(table, torch.linspace(0.05, 0.95, 19), rtol=1e-4, atol=1e-5)


def test_frexp_of_denormals():
    check(
        lambda x, y: (*x.frexp(), *y.frexp()), torch.tensor([1e-42, -1e-45]), torch.tensor([5e-324]).double()
    )


def test_operands_of_mixed_dtypes(device):
    table = {
        "int_float": lambda i, h, b: i * 0.5 + h,
        "true_divide": lambda i, h, b: i / 3,
        "bool_sum": lambda i, h, b: b + b * True,
        "compare_rounds_the_number": lambda i, h, b: h == 0.1,
        "where": lambda i, h, b: torch.where(b, i, h),
        "zero_dim": lambda i, h, b: h * i[1].double(),
        "cast_is_performed": lambda i, h, b: (i / 3).bfloat16().float(),
        "cast_truncates": lambda i, h, b: (h * -9).to(torch.int16),
    }
    ints = torch.tensor([-7, 2, 300], device=device)
    check_table(table, ints, torch.tensor([0.1, 1.5, -2], dtype=torch.float16, device=device), ints > 0)


def test_float8_casts_round_and_saturate_as_in_eager(device):
    def round_trips(x, codes):
        kinds = (torch.float8_e4m3fn, torch.float8_e5m2)
        return [(x.to(kind).float(), codes.view(kind).float()) for kind in kinds]

    x = torch.cat(
        [awkward(torch.float32, device), numbers(48, device=device) * 200, numbers(64, device=device) / 99]
    )
    check(round_trips, x, torch.arange(256, device=device).to(torch.uint8), rtol=0, atol=0)


def test_a_soft_margin_overflows_in_half_precision_as_in_eager():
    x, target = torch.tensor([[4.0, 0.5, -2.0], [-4.0, 1.0, 1.0]], dtype=torch.float16)
    check(lambda x, y: torch.nn.functional.soft_margin_loss(x, y, reduction="none"), x, target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_floor_division_rounds_each_step_in_half_precision(device, dtype):
    a, b = (torch.randn(2, 1000) * torch.tensor([[3000.0], [5.0]])).to(device, dtype)
    check(lambda a, b: (a // b, a // 4.5), a, b, atol=0, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 17])
def test_float64_narrows_to_float16_through_float32(count):
    x = torch.full((count,), 1 + 2**-11 + 2**-30, dtype=torch.float64)  # in one step it would round up
    check(lambda x: (x.half().tanh(), x.half() * 2), x, atol=0, rtol=0)
