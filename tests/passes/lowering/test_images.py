"""Pooling, padding, resizing and grid sampling agree with eager, forward and backward."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from compilebackend import pipeline
from tests.checking import check
from tests.passes.lowering.tables import check_gradients, numbers

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max_dilated": lambda x: F.max_pool2d(x, 2, 1, dilation=2, ceil_mode=True),
    "max_wide": lambda x: F.max_pool2d(x, 6, 1, 2),
    "avg": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "avg_3d": lambda x: F.avg_pool3d(x, 2, 1, divisor_override=3),
    "adaptive_avg": lambda x: F.adaptive_avg_pool2d(x, (4, 9)),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7)),
}
PADS = {
    f"{mode} {pads}": functools.partial(F.pad, pad=pads, mode=mode)
    for mode in ("constant", "reflect", "replicate")
    for pads in ((2, 3, 0, 1), (-1, 4, 3, -2))
} | {"replicate_far": lambda x: F.pad(x[0], (12, 1), mode="replicate")}
TARGETS = ({"scale_factor": 2}, {"scale_factor": (0.6, 2.3)}, {"size": (1, 17)}, {"size": (13, 3)})
MODES = [
    ("nearest", None),
    ("nearest-exact", None),
    *itertools.product(("bilinear", "bicubic"), (False, True)),
]
RESIZES = {
    f"{mode} {aligned} {target}": functools.partial(F.interpolate, mode=mode, align_corners=aligned, **target)
    for (mode, aligned), target in itertools.product(MODES, TARGETS)
}
SAMPLES = {
    f"{mode} {padding} {aligned}": functools.partial(
        F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned
    )
    for mode, padding, aligned in [
        ("bilinear", "zeros", True),
        ("bilinear", "border", False),
        ("nearest", "reflection", False),
        ("bicubic", "reflection", False),
    ]
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def some(table, step):
    return dict(list(table.items())[::step])


@pytest.mark.parametrize("table", [POOLS, PADS], ids=["pools", "pads"])
def test_windows_and_their_gradients(table, device):
    check_gradients(table, numbers(1, 2, 6, 7, device=device), **CLOSE)


def test_max_pooling_chooses_among_ties_and_nan_as_eager_does():
    x = torch.randint(2, (1, 2, 6, 7)).float()
    x[0, 0, 2, 2:4], x[0, 1, :3] = torch.nan, -torch.inf
    check_gradients({name: row for name, row in POOLS.items() if "max" in name}, x)


def test_resizing_and_its_gradients():
    check_gradients(some(RESIZES, 3), numbers(1, 2, 6, 7), **CLOSE)


def test_resizing_on_a_gpu(cuda):
    check_gradients(some(RESIZES, 9), numbers(1, 2, 6, 7, device=cuda), **CLOSE)


def test_resizing_signals_volumes_and_single_pixels():
    table = {
        "linear": lambda x: F.interpolate(x[0], scale_factor=1.1, mode="linear"),
        "trilinear": lambda x: F.interpolate(x[None], size=(3, 4, 9), mode="trilinear"),
        "pixel": lambda x: F.interpolate(x[..., :1, :1], size=5, mode="bilinear", align_corners=True),
        "channels_last": lambda x: F.interpolate(x.permute(0, 3, 1, 2), scale_factor=3),
    }
    check_gradients(table, numbers(1, 2, 6, 7), **CLOSE)


def test_the_gradient_of_a_resize_scatters_nothing():
    seen = check(RESIZES["bilinear False {'scale_factor': 2}"], numbers(1, 2, 6, 7).requires_grad_(), **CLOSE)
    stores = [
        store for each in seen for kernel in each.kernels for nest in kernel.nests for store in nest.stores
    ]
    assert not any(store.scatters for store in stores)


def test_one_graph_serves_images_of_any_size():
    rows = [
        POOLS["max"],
        lambda x: F.adaptive_avg_pool2d(x, (4, 9)),
        lambda x: F.pad(x, (2, 3, 0, 1), mode="replicate"),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, size=(5, 9), mode="bilinear"),
    ]
    every = lambda x: sum(torch.utils._pytree.tree_leaves(row(x))[0].square().sum() for row in rows)
    compiled = torch.compile(every, backend="cb", dynamic=True, fullgraph=True)
    with pipeline.observing() as seen:
        for size in ((6, 7), (20, 11)):  # torch 2.11 guards on whether a stride divides them
            x = numbers(2, 3, *size).requires_grad_()
            torch.testing.assert_close(*(torch.autograd.grad(fn(x), x) for fn in (compiled, every)), **CLOSE)
    assert [each.fallbacks for each in seen] == [[], []]


def test_grid_sampling_and_its_gradients():
    check_gradients(SAMPLES, numbers(2, 3, 4, 5), 1.5 * numbers(2, 3, 4, 2), **CLOSE)


def test_grid_sampling_of_a_volume():
    check_gradients(some(SAMPLES, 5), numbers(1, 2, 3, 4, 5), numbers(1, 2, 3, 2, 3), **CLOSE)


def test_grid_sampling_in_place_of_cudnn(cuda):
    check_gradients(
        some(SAMPLES, 5), numbers(1, 2, 4, 5, device=cuda), numbers(1, 3, 4, 2, device=cuda), **CLOSE
    )


def test_a_grid_far_outside_reads_nothing_out_of_bounds():
    grid = torch.tensor([1e30, -1e30, 3e9, 0, 0.5, -4e18]).view(1, 1, 3, 2)
    check(lambda x, grid: [row(x, grid) for row in list(SAMPLES.values())[:2]], numbers(1, 2, 4, 5), grid)
