"""Convolutions and their gradients through our own routine."""

import itertools
import random

import pytest
import torch
from torch import nn, randn

from compilebackend import pipeline
from compilebackend.cpu_kernels.products.problem import RegisterTile
from tests.checking import check
from tests.cpu_kernels.products.conftest import calls, choose, products

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
LAYERS = {
    "several blocks": (lambda: nn.Conv2d(72, 24, 3, padding=1), (2, 72, 7, 6)),
    "pointwise": (lambda: nn.Conv2d(12, 20, 1), (2, 12, 5, 6)),
    "strided": (lambda: nn.Conv2d(9, 10, 3, 2, 1), (2, 9, 9, 8)),
    "strided pointwise": (lambda: nn.Conv2d(8, 16, 1, 2, bias=False), (1, 8, 7, 8)),
    "dilated groups": (
        lambda: nn.Conv2d(20, 18, (2, 3), padding=(3, 1), dilation=2, groups=2),
        (2, 20, 6, 7),
    ),
    "sequence": (lambda: nn.Conv1d(8, 8, 5, 3, 2), (3, 8, 20)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 12, 3, 2, 1, output_padding=1), (2, 8, 4, 5)),
}


def assert_own(layer, x, **details):
    with torch.no_grad():
        layer.weight.normal_(std=0.1)
    return products(check(layer, x, **CLOSE, **details))


@pytest.mark.parametrize("name", LAYERS)
def test_forward_and_backward(name):
    make, shape = LAYERS[name]
    assert len(assert_own(make(), randn(shape, requires_grad=True))) >= 3


@pytest.mark.parametrize("geometry", [(7, 2, 3), (4, 4, 0)])
def test_few_channels(geometry):
    assert len(assert_own(nn.Conv2d(3, 16, *geometry), randn(2, 3, 17, 20))) == 2


@pytest.mark.parametrize(
    ("layer", "shape"),
    [((4, 8, 1, 2), (32, 4, 32, 32)), ((64, 1, (125, 1), 2, 63), (2, 64, 1, 1))],
    ids=["strided with few channels", "windows of padding"],
)
def test_what_crashes_onednn_when_channels_last_keeps_its_layout(layer, shape):
    layer, left = nn.Conv2d(*layer), ["convolution", "convolution_backward"]
    check(lambda x, w: nn.functional.conv2d(x, w, None, layer.stride, layer.padding).sin(),
          randn(shape), layer.weight, fallbacks=left, atol=1e-2, rtol=1e-3)  # fmt: skip


def test_symbolic_sizes_and_channels_last_weights():
    layer = nn.Conv2d(8, 16, 3, 2, 1).to(memory_format=torch.channels_last)
    assert_own(layer, randn(2, 8, 9, 11, requires_grad=True), dynamic=True)


def value_and_gradients(fn, *args):
    leaves = [each.detach().requires_grad_() for each in args[:2]]
    return (y := fn(*leaves)), *torch.autograd.grad(y, leaves, args[2])


@pytest.mark.parametrize(("op", "padding"), [(torch.conv2d, (1, 0)), (torch.conv_transpose2d, (2, 1))])
def test_winograd_is_as_exact_as_eager_and_keeps_its_infinities(op, padding):
    fn = lambda x, w: op(x, w, padding=padding)
    args = [randn(4, 40, 15, 18).relu(), randn(*(44, 40)[:: 1 if op is torch.conv2d else -1], 3, 3)]
    args.append(torch.randn_like(fn(*args)))
    compiled = torch.compile(fn, backend="cb")
    with pipeline.observing() as seen:
        actual = value_and_gradients(compiled, *args)
    assert [call.target.name for call in calls(seen)].count("cb_winograd") == 3
    exact = value_and_gradients(fn, *(each.double() for each in args))
    for ours, eager, truth in zip(actual, value_and_gradients(fn, *args), exact):
        assert (ours - truth).norm() <= 2 * (eager - truth).norm()
    for at, value in itertools.product(range(3), (torch.inf, torch.nan, 1e30)):
        odd = [each.clone() for each in args]
        odd[at][1, 2, 1, 2] = value
        both = (value_and_gradients(f, *odd) for f in (compiled, fn))
        torch.testing.assert_close(*both, equal_nan=True, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("outputs", "channels"), [(40, 40), (1, 40), (40, 1)])
@torch.no_grad()
def test_a_masked_tap_lets_nothing_through(outputs, channels, freeze):
    x, layer = randn(4, 40, 16, 16), torch.nn.Conv2d(40, 40, 3, padding=1)
    layer.weight[:outputs, :channels, 2] = 0
    compiled = torch.compile(layer, backend="cb", options={"freeze": freeze})
    with pipeline.observing() as seen:
        before = compiled(x)
    assert "cb_winograd" in [call.target.name for call in calls(seen)]
    x[:, :channels, 7:] *= 1e6
    assert torch.equal(compiled(x)[:, :outputs, :7], before[:, :outputs, :7])


def test_the_tiles_of_avx512(monkeypatch):
    monkeypatch.setattr(RegisterTile, "of", lambda host: RegisterTile(4, 16))
    assert_own(nn.Conv2d(40, 48, 3, padding=1), randn(2, 40, 6, 5, requires_grad=True))


def test_a_residual_block_is_two_calls_and_no_copy_of_a_weight():
    layers = [m for _ in range(2) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    body = nn.Sequential(*layers[:-1]).eval().requires_grad_(False)
    x = randn(2, 16, 9, 9).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(lambda x: (body(x) + x).relu(), backend="cb")
    with pipeline.observing() as seen:
        torch.testing.assert_close(compiled(x), (body(x) + x).relu(), **CLOSE)
    assert [bool(each.slots) for each in products(seen)] == [True, True]
    assert max(buffer.bytes_hint for kernel in seen[0].kernels for buffer in kernel.writes) <= 64


def test_depthwise_layers_stay_with_the_library():
    seen = check(nn.Conv2d(16, 16, 3, groups=16), randn(2, 16, 6, 6), **CLOSE)
    assert calls(seen)[0].target is torch.ops.aten.convolution.default


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(seed):
    pick = random.Random(seed).choice
    pair = lambda *options: (pick(options), pick(options))
    groups, kind = pick([1, 1, 2]), pick([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
    channels = [groups * pick([3, 8, 17, 70]) for _ in range(2)]
    layer = kind(
        *channels, pair(1, 2, 3, 5), pair(1, 1, 2), pair(0, 1, 3), groups=groups, dilation=pair(1, 1, 2)
    )
    check(
        nn.Sequential(layer, nn.Tanh()),
        randn(pick([1, 3]), channels[0], *pair(9, 12), requires_grad=True),
        **CLOSE,
    )


def test_the_library_gets_no_copy_of_a_weight_that_dwarfs_the_image(monkeypatch):
    choose(monkeypatch, own=False)
    check(nn.Conv2d(32, 32, 3, padding=1, bias=False), randn(1, 32, 3, 3), kernels=0, **CLOSE)
