"""A convolution with few outputs for each group is generated code on a CPU, forward and backward."""

import pytest
import torch.nn.functional as F

from compilebackend.passes.ir.steps import Call
from tests.checking import check
from tests.passes.lowering.tables import numbers

CASES = {
    "causal": (F.conv1d, (2, 6, 37), (6, 1, 4), {"padding": 3, "groups": 6}),
    "long": (F.conv1d, (2, 4, 90), (4, 2, 31), {"padding": 7, "dilation": 2, "groups": 2}),
    "cropped": (F.conv1d, (1, 2, 20), (2, 1, 2), {"padding": 3, "groups": 2}),
    "image": (F.conv2d, (2, 1, 9, 21), (1, 1, 3, 5), {"padding": (2, 1)}),
}


def calls_in(seen):
    return [step.origin.operator for each in seen for step in each.graph.steps if isinstance(step, Call)]


@pytest.mark.parametrize("name", CASES)
def test_it_fuses_and_has_eagers_gradients(name):
    convolve, image, weight, options = CASES[name]
    operands = [numbers(*shape).requires_grad_() for shape in (image, weight, weight[:1])]
    seen = check(lambda *args: F.silu(convolve(*args, **options)), *operands, atol=1e-4, rtol=1e-4)
    assert not calls_in(seen)


def test_a_lone_shallow_convolution_converts_no_image():
    convolve = lambda x, weight: F.conv2d(x, weight, padding=1)
    seen = check(convolve, numbers(1, 16, 64, 64), numbers(8, 16, 3, 3), kernels=0, atol=1e-4, rtol=1e-4)
    assert calls_in(seen) == ["aten.convolution.default"]
    assert not calls_in(check(convolve, numbers(1, 3, 150, 150), numbers(8, 3, 3, 3), atol=1e-4, rtol=1e-4))
