"""Complex elementwise work is generated code."""

import pytest
import torch

from tests.checking import check
from tests.passes.lowering.tables import awkward, numbers

VIEWS = ("view_as_real", "view", "_conj")  # of an operand that arrives complex
RETYPING = ("view", "squeeze", "permute", "detach")  # of a result that leaves complex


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


@pytest.mark.parametrize("shapes", [((), ()), ((4, 1, 3, 21), (3, 1))])
@pytest.mark.parametrize("make", [torch.polar, torch.complex, lambda a, b: (a * b).cdouble()])
def test_a_complex_result_of_reals_is_generated(make, shapes, device):
    a, b = (numbers(*shape, 1, device=device)[..., 0].requires_grad_() for shape in shapes)
    fn = lambda a, b: make(a + 1, b)
    check(fn, a.detach(), b.detach(), fallbacks=RETYPING)
    compiled = torch.compile(fn, backend="cb")
    turn = torch.mul if make is torch.polar else torch.Tensor.mul_  # polar's backward reads its result
    slopes = (torch.autograd.grad(turn(each(a, b), 2j).imag.sum(), (a, b)) for each in (compiled, fn))
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_complex_result_has_eagers_strides(dynamic):
    x = numbers(4, 5, 6).permute(1, 2, 0)
    check(lambda x: (x.cfloat(), torch.polar(x, x)), x, fallbacks=RETYPING, dynamic=dynamic)
