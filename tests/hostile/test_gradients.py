"""Gradients at kinks and ties, through views, and where writes overlap."""

import torch
import torch.nn.functional as F


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_around_a_replaced_band(agree):
    agree(lambda field, band: field.slice_scatter(band, 1, 3, 7).sum(1), (leaf(5, 10), leaf(5, 4)))


def test_through_resizing_and_overlapping_pools(agree):
    def fn(photo, kernel):
        edges = F.conv2d(F.interpolate(photo, size=(9, 11), mode="bilinear"), kernel)
        return F.max_pool2d(edges, 3, 1, 1) - 0.5 * edges

    agree(fn, (leaf(1, 2, 6, 7), leaf(3, 2, 2, 2)))


def test_at_kinks_and_ties(agree_also):
    def fn(x, y):
        return (
            x.relu(),
            x.abs(),
            x.clamp(-1, 1),
            torch.maximum(x, y),
            x.amax(1),
            x.max(1).values,
            x.norm(dim=0),
        )

    whole = lambda: torch.randint(-1, 2, (3, 20)).float().requires_grad_()
    agree_also(fn, (whole(), whole()))


def test_through_repeated_indices_and_overlapping_windows(agree_also):
    def fn(table, ids):
        return (
            table[ids],
            F.embedding(ids, table, padding_idx=1),
            table.unfold(1, 3, 1) * 2,
            table[:, ids % 3],
        )

    agree_also(fn, (leaf(4, 9), torch.tensor([1, 3, 3, 0, 3, 1])))


def test_through_updates_of_views(agree_also):
    def fn(x, y):
        z = x * y
        z[1:, ::2].mul_(3)
        z.t()[0] = y[:, 1]
        z.diagonal().zero_()
        return z.tanh()

    agree_also(fn, (leaf(5, 6), leaf(5, 6)))


def test_a_second_backward_through_the_same_graph_gives_the_same(device):
    x = leaf(6, 40).to(device)
    y = torch.compile(lambda x: (x.exp() @ x.t()).softmax(1).square().sum(), backend="cb")(x)
    first, second = (torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
