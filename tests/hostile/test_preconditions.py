"""Values, sizes and layouts for which the obvious formula is not what eager computes."""

import functools
import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.checking import check

HUGE = sys.maxsize


def poisoned(*shape, value=math.nan):
    x = torch.randn(shape)
    x.view(-1)[x.numel() // 2] = value
    return x


def test_a_product_with_a_factor_of_zero(agree):
    def fn(c, a, b, nan):
        products = [
            lambda c, a, **factors: torch.addmm(c, a, b, **factors),
            lambda c, a, **factors: torch.baddbmm(c, a[None], b[None], **factors),
            lambda c, a, **factors: torch.addbmm(c, a[None], b[None], **factors),
            lambda c, a, **factors: torch.addmv(c[:3], a, b[:, 0], **factors),
            lambda c, a, **factors: torch.addr(c, a[:, 0], b[0], **factors),
        ]
        return [(each(c, nan, alpha=0), each(nan[0, :5], a, beta=0)) for each in products]

    args = torch.randn(5), torch.randn(3, 6), torch.randn(6, 5), torch.full((3, 6), math.nan)
    agree(fn, args, left=("addmm", "baddbmm", "addbmm", "addmv"))


def test_a_symbolic_factor_that_becomes_zero(agree_also):
    fn = lambda c, a, n: (torch.addmm(c, a, a, alpha=n - 2), torch.addmm(a, c, c, beta=n - 2))
    agree_also(fn, *[(torch.randn(4, 4), poisoned(4, 4), n) for n in (5, 2)], dynamic=True, left=("addmm",))


def test_a_half_precision_product_is_scaled_before_it_is_rounded(agree):
    q = torch.full((2, 64, 64), 40.0).half()
    agree(lambda q: torch.baddbmm(q, q, q.mT, beta=0, alpha=1 / 8), (q,), left=("baddbmm",))


@pytest.mark.parametrize("length", [3, 1000, 100_000])
def test_deviations_near_the_ends_of_the_range(length):
    x = torch.randn(length) * torch.tensor([[1e18], [1e-23], [3e37], [1]])
    check(lambda x: (x.std(-1).log(), torch.std_mean(x.T, 0)[0].log(), x[0].var(), x[1].std().log()), x)


def test_deviations_of_bfloat16_near_the_ends_of_the_range():
    check(lambda x: x.std(-1).log(), (torch.randn(500) * torch.tensor([[1e18], [1e-23]])).bfloat16())


def test_a_gpu_sums_squared_deviations_in_float32(cuda):
    check(lambda x: x.std(-1).log(), (torch.randn(1000) * torch.tensor([[1e18], [1e-24], [1]])).to(cuda))


def test_the_running_mean_of_an_infinite_value(agree_also):
    agree_also(lambda x: torch.var_mean(x, 1), (poisoned(3, 21, value=math.inf),))


def test_symbolic_integers_of_any_size(agree):
    fn = lambda x, n: (x.tril(n), x.triu(n), x.roll(n, 1), x[n:], x[:, :n] * 2)
    x = torch.randn(4, 5)
    agree(fn, *[(x, n) for n in (2, 2**32 + 1, HUGE, -(2**61))], dynamic=True)


def test_static_integers_of_any_size(agree_also):
    def fn(x):
        triangles = [each(n) for each in (x.tril, x.triu) for n in (HUGE, -HUGE, 2**32, -(2**31))]
        return triangles, x.roll(HUGE, 0), x.roll(-(2**40)), x[:: 2**40] + 1, x.unfold(1, 2, 2**40) + 1

    agree_also(fn, (torch.randn(4, 5),))


def test_resizing_bytes(agree):
    def fn(x):
        blends = [F.interpolate(x, (22, 22), mode=mode) for mode in ("bilinear", "bicubic")]
        recomputed = F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True)
        direct = torch.ops.aten.upsample_bilinear2d(x, [9, 11], False)
        return blends, recomputed, direct, F.interpolate(x, scale_factor=1.7)

    agree(fn, (torch.randint(256, (1, 3, 50, 37), dtype=torch.uint8),), left=("interpolate",))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_factor_that_adds_no_element(agree_also, dynamic):
    def fn(x):
        cases = itertools.product((x, x[..., :6]), ("nearest", "nearest-exact", "bilinear"), (1.2, 2.2))
        return [F.interpolate(x, scale_factor=(factor, 1.5), mode=mode) for x, mode, factor in cases]

    x = torch.randn(1, 2, 4, 100, requires_grad=True)
    agree_also(fn, (x,), dynamic=dynamic, left=("interpolate", "interpolate_backward"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_positions_that_fall_on_a_boundary(dtype):
    def fn(x):
        last = x.contiguous(memory_format=torch.channels_last)
        cases = [(x, (41, 3)), (x, (41, 82 * 2)), (last, (41, 82 * 2)), (x[0], 41), (x[0], 82)]
        return [F.interpolate(*case, mode=mode) for case in cases for mode in ("nearest", "nearest-exact")]

    check(fn, torch.randn(1, 4, 2, 2, dtype=dtype))


def test_an_infinity_does_not_spread_along_a_size_that_is_kept():
    fn = lambda x: [F.interpolate(x, size, mode="bilinear") for size in ((3, 5), (3, 8))]
    check(fn, poisoned(1, 1, 3, 5, value=math.inf))


def test_gradients_of_losses_at_nan_and_at_ties(agree_also):
    def fn(a, b, c, d, labels):
        signs = torch.ones_like(a)
        margins = F.multi_margin_loss(d, labels, reduction="none")
        return F.smooth_l1_loss(a, signs), F.soft_margin_loss(b * 100, signs), c.logit(0.1), margins

    scores = torch.tensor([[1.0, 0, 3], [math.nan, 2, 1]])
    leaves = [each.requires_grad_() for each in (poisoned(7), torch.tensor([-1.0] * 7), poisoned(7), scores)]
    agree_also(fn, (*leaves, torch.tensor([0, 1])))


def test_the_gradient_of_elu(agree_also):
    agree_also(lambda x: (F.elu(x, 0.5), F.selu(x * 2)), (torch.randn(9, requires_grad=True),))


@pytest.mark.parametrize("label, message", [(-1, "non-negative"), (3, "smaller than num_classes")])
def test_one_hot_checks_its_labels(label, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: F.one_hot(x, 3), backend="cb")(torch.tensor([0, label]))


def test_one_hot_of_transposed_labels_is_contiguous():
    check(lambda x: F.one_hot(x, 3).view(-1), torch.randint(3, (4, 5)).T, fallbacks=("_assert_async",))


def test_margin_losses_of_symbolic_sizes():
    fn = lambda x, y: F.multi_margin_loss(x, y[:, 0]) + F.multilabel_margin_loss(x, y)
    left = ("multilabel_margin_loss_forward", "multilabel_margin_loss_backward")
    check(fn, poisoned(4, 3).requires_grad_(), torch.tensor([[0, -1, 0]] * 4), dynamic=True, fallbacks=left)


def test_sampling_at_and_of_nan():
    sample = functools.partial(F.grid_sample, align_corners=False)
    volume, grid = torch.randn(1, 2, 3, 4, 5).requires_grad_(), poisoned(1, 2, 3, 2, 3)
    check(functools.partial(sample, padding_mode="border"), volume, grid)
    check(
        functools.partial(sample, mode="nearest"),
        volume[0] * math.nan,
        torch.rand(2, 3, 3, 2).requires_grad_(),
    )


def test_strides_of_elementwise_results_on_mixed_layouts(agree):
    def fn(a, b):
        binary = (torch.copysign, torch.floor_divide, torch.xlogy, torch.heaviside, torch.logical_xor)
        floored = a.div(2, rounding_mode="floor")
        return (
            [each(*pair) for each in binary for pair in ((a, b), (b, a))],
            floored,
            floored.T.view(-1),
            2**a,
        )

    agree(fn, (torch.rand(7, 4).T + 1, torch.rand(4, 7) + 1))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_strides_of_layers_on_unusual_layouts(dynamic):
    def fn(signal, image):
        norms = [
            F.batch_norm(x, None, None, training=True) for x in (signal.unfold(1, 4, 2).mT, image, image.mT)
        ]
        filled = image.mT[::2].index_fill(1, torch.tensor([1]), 3)
        return (
            norms,
            filled,
            F.logsigmoid(image),
            F.channel_shuffle(image, 2),
            F.pad(image, [1] * 6, "reflect"),
        )

    image = torch.randn(3, 5, 6, 4).permute(0, 3, 1, 2)
    check(fn, torch.randn(3, 20), image, dynamic=dynamic, atol=1e-4, rtol=1e-4)
