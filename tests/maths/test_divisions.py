"""Quotients and remainders are exact, in vectors of float64 and in the lanes that those cannot hold."""

import numpy as np
import pytest
import torch

from compilebackend.cpu_kernels.emit import divisions
from tests.checking import check
from tests.cpu_kernels.handmade import SSE2, runnable
from tests.maths.test_ulp import arguments, generated

HOSTS = pytest.mark.parametrize("host", [None, SSE2], ids=["this processor", "without FMA"])


@HOSTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_remainder_of_floats(dtype, host):
    a, b = arguments("pow", dtype, 40_000)
    multiples = b * (2 ** (torch.rand_like(b) * 56)).round()
    a = torch.cat([a, multiples, multiples.nextafter(b * 0), multiples.nextafter(multiples * 2)])
    b = b.repeat(4)
    with np.errstate(all="ignore"):
        want = torch.from_numpy(np.fmod(a.numpy(), b.numpy()))
    got = generated("fmod", [a, b], host and runnable(host))
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@HOSTS
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
def test_integers_of_every_size(dtype, host):
    limits, shape = torch.iinfo(dtype), (20_003,)
    anything = lambda: torch.randint(limits.min, limits.max, shape, dtype=dtype)
    shifts = torch.randint(limits.bits - 1, shape, dtype=dtype)
    a, b = anything() >> shifts.sort().values, anything() >> shifts
    b[(b == 0) | (b == -1)] = 1
    a[::3] = (a // b * b - 1)[::3]
    for name, want in (("idiv", a.div(b, rounding_mode="trunc")), ("irem", a.fmod(b))):
        assert torch.equal(generated(name, [a, b], host and runnable(host)), want)


def test_a_remainder_that_is_the_same_along_a_row(monkeypatch):
    expanded, expand = [], divisions.expand
    monkeypatch.setattr(divisions, "expand", lambda op, *args: (expanded.append(op), expand(op, *args))[1])
    column = torch.tensor([[3.7], [1e20], [-5.0]])
    check(lambda x, column: (x % 1.5 + column % 3).softmax(1), torch.randn(3, 77), column, kernels=1)
    assert "fmod" in expanded
