"""Reductions, scans and the norms agree with eager, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checking import check
from tests.passes.lowering.tables import check_gradients, check_table, numbers

SMOOTH = {
    "sum": lambda x: x.sum((0, 2)),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "amax": lambda x: x.amax(1),
    "max": lambda x: x.max(2).values,
    "var": lambda x: x.var(2),
    "std_mean": lambda x: torch.std_mean(x, (1, 2), correction=0),
    "norm": lambda x: x.norm(dim=2),
    "norm_3": lambda x: torch.linalg.vector_norm(x, 3),
    "logsumexp": lambda x: x.logsumexp(2),
    "softmax": lambda x: x.softmax(2),
    "log_softmax": lambda x: x.log_softmax(1),
    "cumsum": lambda x: x.cumsum(2),
}
SELECTING = {
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(),
    "min": lambda x: x.min(0),
    "aminmax": lambda x: x.aminmax(dim=1),
    "cummax": lambda x: x.cummax(1),
    "cummin": lambda x: x.cummin(0),
    "cumprod": lambda x: x.cumprod(1),
    "prod": lambda x: x.prod(1),
    "nansum": lambda x: x.nansum(1),
    "any": lambda x: x.any(1),
    "all": lambda x: x.all(),
    "count_nonzero": lambda x: x.count_nonzero(0),
}


def test_smooth_reductions_and_their_gradients(device):
    check_gradients(SMOOTH, numbers(2, 3, 10, device=device))


def test_smooth_reductions_of_symbolic_sizes():
    check_table(SMOOTH, numbers(2, 3, 10), dynamic=True)


def test_ties_and_nan_select_as_in_eager(device):
    x = torch.randint(-1, 2, (3, 12)).float()
    x[1, 4] = x[1, 7] = torch.nan
    check_table(SELECTING, x.to(device))


def test_reductions_of_nothing_and_of_a_single_number():
    table = {name: getattr(torch, name) for name in ("sum", "prod", "mean", "any", "all", "norm")}
    check(lambda *xs: [row(x) for row in table.values() for x in xs], numbers(0, 3), numbers())


def test_variance_far_from_zero():
    x = numbers(4, 1000) + 1e4
    actual = torch.compile(lambda x: x.var(1), backend="cb")(x)
    torch.testing.assert_close(actual, x.double().var(1).float(), rtol=1e-3, atol=0)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.BatchNorm2d(4),
                nn.BatchNorm2d(4).eval(),
                nn.InstanceNorm2d(4, affine=True),
                nn.GroupNorm(2, 4),
                nn.LayerNorm(6),
                nn.RMSNorm(6),
            ]
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_norm_layers_and_their_gradients(device):
    check(Norms().to(device), numbers(2, 4, 3, 6, device=device).requires_grad_(), rtol=1e-4, atol=1e-5)


def test_running_statistics_are_updated(device):
    step = lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True, momentum=0.3)
    check(step, numbers(5, 3, 4, device=device), numbers(3, device=device), torch.ones(3, device=device))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_and_its_gradients(dim):
    v = numbers(3, 4, 5)
    check_gradients({"norm": lambda v, g: torch._weight_norm(v, g, dim)}, v, torch.norm_except_dim(v, 2, dim))


LOSSES = {
    "cross_entropy": lambda x, y, labels: F.cross_entropy(x, labels, y[0].detach().abs(), ignore_index=1),
    "smoothed": lambda x, y, labels: F.cross_entropy(x, labels, label_smoothing=0.1, reduction="none"),
    "mse": lambda x, y, labels: F.mse_loss(x, y),
    "smooth_l1": lambda x, y, labels: F.smooth_l1_loss(x, y, reduction="sum"),
    "huber": lambda x, y, labels: F.huber_loss(x, y, delta=0.5),
    "bce": lambda x, y, labels: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
    "bce_with_logits": lambda x, y, labels: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "kl_div": lambda x, y, labels: F.kl_div(x, y.sigmoid(), reduction="batchmean"),
    "multi_margin": lambda x, y, labels: F.multi_margin_loss(x, labels, weight=y[0].detach()),
    "multi_margin_2": lambda x, y, labels: F.multi_margin_loss(x, labels, p=2, reduction="none"),
}


def test_losses_and_their_gradients(device):
    labels = torch.tensor([0, 4, 1, 2], device=device)
    check_gradients(LOSSES, numbers(4, 5, device=device), numbers(4, 5, device=device), labels)


def test_group_norm_keeps_a_channels_last_layout():
    x = numbers(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.silu(F.group_norm(x, 2)), x)


@pytest.mark.parametrize("channels", [4, 24])
def test_group_norm_of_channels_last_images_and_its_gradients(channels):
    x = (numbers(2, channels, 3, 5) + 3).contiguous(memory_format=torch.channels_last)
    table = {"norm": lambda x, weight, bias: F.group_norm(x * 2, 2, weight, bias)}
    check_gradients(table, x, numbers(channels), numbers(channels), rtol=1e-4, atol=1e-5)


def test_group_norm_of_symbolic_sizes():
    check(lambda x: F.group_norm(x, 2), numbers(3, 6, 5).requires_grad_(), dynamic=True)


@pytest.mark.parametrize("shape", [(), (1, 3), (6, 77)])
def test_running_log_sums(device, shape):
    x = 30 * numbers(*shape, 1, device=device)[..., 0]
    if x.numel() > 3:
        x[0, :5], x[1, 7], x[2, 9], x[3, 2:4] = -torch.inf, torch.inf, torch.nan, torch.inf
    check_table({dim: lambda x, dim=dim: x.logcumsumexp(dim) for dim in (0, -1)}, x)
