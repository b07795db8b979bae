"""Complex elementwise work with real results is generated code."""

import torch

from tests.checking import check
from tests.passes.lowering.tables import awkward, numbers

VIEWS = ("view_as_real", "view", "_conj")  # of an operand that arrives complex


def rotated(x, phases):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * phases.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


def phases_of(device="cpu"):
    return torch.polar(torch.ones(5, 4), numbers(5, 4)).to(device)


def test_a_rotary_embedding_is_one_kernel(device):
    x = numbers(2, 5, 3, 8, device=device, dtype=torch.bfloat16)
    check(rotated, x, phases_of(device), kernels=1, fallbacks=VIEWS)


def test_a_rotary_embedding_of_any_size_and_its_gradient():
    x = numbers(2, 5, 3, 8).requires_grad_()
    check(rotated, x, phases_of(), kernels=2, fallbacks=VIEWS, dynamic=True)


def test_arithmetic_with_reals_numbers_and_special_values():
    def fn(a, b):
        z = torch.complex(a, b)
        w = (z.conj() * b - z * 2j).sub(z, alpha=3) + 1
        return torch.view_as_real(w), z.abs(), z.angle(), torch.polar(a, b.tanh()).real

    values = awkward(torch.float32, "cpu")
    check(fn, *(each.contiguous() for each in torch.cartesian_prod(values, values).T))


def test_a_complex_result_and_its_views_stay_one_tensor():
    def fn(z):
        doubled = z * 2
        return doubled, torch.view_as_real(doubled), torch.view_as_real(z[:2]), (doubled * z).abs()

    z = phases_of()
    check(fn, z, fallbacks=("mul", "slice", *VIEWS))
    doubled, parts, own, _ = torch.compile(fn, backend="cb")(z)
    assert parts.data_ptr() == doubled.data_ptr() and own.data_ptr() == z.data_ptr()
