"""Who computes what, by the shape of the work."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from compilebackend.passes.ir.steps import Call
from tests.checking import check
from tests.cpu_kernels.compiled import threads

CLOSE = {"atol": 1e-3, "rtol": 1e-4}


def called(seen):
    return [step for each in seen for step in each.graph.steps if isinstance(step, Call)]


HANDED_OVER = {
    "uneven pools": lambda n: (lambda x: F.adaptive_avg_pool2d(x, 7), randn(n // 8, 4, 30, 30)),
    "float64 powers": lambda n: (torch.pow, randn(n, n).double().exp(), randn(n, n).double()),
    "a float64 power": lambda n: (lambda x: x**1.7, randn(n, n).double().exp()),
    "float64 erfinv": lambda n: (torch.erfinv, randn(n, n).double().tanh()),
    "uneven volumes": lambda n: (lambda x: F.adaptive_avg_pool3d(x, 3), randn(n // 8, 4, 10, 10, 10)),
    "columns": lambda n: (lambda x, i: x.scatter_add(0, i, x), randn(n, n), randint(n, (n, n))),
    "runs": lambda n: (lambda r: torch.repeat_interleave(r, output_size=n * n), torch.full((n,), n)),
}


@pytest.mark.parametrize("case", HANDED_OVER)
@pytest.mark.parametrize("size", [16, 256])
def test_aten_gets_only_the_large_cases_that_it_is_faster_at(case, size):
    fn, *args = HANDED_OVER[case](size)
    assert len(called(check(lambda *given: fn(*given) + 1, *args, **CLOSE))) == (size > 16)


@pytest.mark.parametrize("learned", [0, 1])
def test_aten_gets_a_large_volume_s_sampling_and_its_gradients(learned):
    args = [randn(64, 2, 8, 8, 8), randn(64, 8, 8, 8, 3)]
    args[learned].requires_grad_()
    seen = check(lambda x, grid: F.grid_sample(x * 2, grid, align_corners=False), *args, **CLOSE)
    assert len(called(seen)) == 2


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (randn(20000, 16), randn(16, 3)),
        (randn(2, 700).double(), randn(700, 900).double()),
        (randn(9000, 4, 4), randn(9000, 4, 4)),
        (randint(9, (90, 100)), randint(9, (100, 80))),
    ],
    ids=["few columns", "few rows", "small matrices", "integers"],
)
def test_a_skinny_product_is_a_kernel(a, b):
    assert not called(check(torch.matmul, a, b, **CLOSE))


@pytest.mark.parametrize("length", [5, 67])
def test_a_vector_adds_to_places_that_its_lanes_share(length):
    def fn(table, x):
        at = torch.arange(length)
        return table.index_put(((at[:, None] - at).clamp(-20, 3) + 20,), x, accumulate=True)

    (compiled,) = check(fn, randn(24), randn(length, length), **CLOSE)
    assert length == 5 or any("extractelement <" in each.source for each in compiled.artifacts.values())


def test_pixels_are_shuffled_for_any_channels():
    assert not called(check(lambda x: F.pixel_shuffle(x, 2), randn(3, 8, 5, 7), dynamic=True))


@pytest.mark.parametrize("count", [2, 3, 5])
def test_threads_do_each_piece_of_a_kernel_once(count):
    x, compiled = torch.zeros(8_000_003), torch.compile(lambda x: x.add_(1), backend="cb")
    with threads(count):
        for _ in range(3):
            compiled(x)
    assert x.eq(3).all()
