"""Programs whose Triton source looks right, and which Triton's compiler could make into something else."""

import pytest
import torch

from tests.checking import check


def test_float64_compares_with_a_float64_constant(cuda):
    x = torch.tensor([0.1, 0.10000000149011612, 1e-300, 0.0, 1 + 1e-12], dtype=torch.float64, device=cuda)
    check(lambda x: (x == 0.1, x != 0.1, x <= 0.1, x > 1e-300, x < 1 + 2e-12, x * 0.1), x, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_negative_positions_divide_element_by_element(cuda, dtype):
    def fn(x):
        at = torch.arange(1024, dtype=dtype, device=x.device) - 512
        return x[at % 64], x[at.fmod(64) + 63], x[at.div(64, rounding_mode="trunc") + 8], x[at // 64 + 8]

    check(fn, torch.arange(1024.0, device=cuda))


def test_a_gradient_waits_for_every_reader_of_the_value_that_it_overwrites(cuda):
    def fn(u, v, x, t):
        s = (u @ v).view(-1)
        return x * s[:, None], s * t

    shapes = (256, 128), (128, 256), (65536, 64), (65536,)
    operands = [torch.randn(shape, device=cuda, requires_grad=True) for shape in shapes]
    _, backward = check(fn, *operands, atol=1e-2, rtol=1e-3)
    assert any(buffer.donor for kernel in backward.kernels for buffer in kernel.writes)
