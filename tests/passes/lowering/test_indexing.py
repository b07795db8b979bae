"""Gathers, scatters, searches and embeddings agree with eager, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.checking import check
from tests.passes.lowering.tables import awkward, check_gradients, check_table, numbers

MOVES = {
    "index": lambda x, y, i: x[i - 5],
    "index_two": lambda x, y, i: x[i[:, None], i % 3],
    "index_select": lambda x, y, i: x.index_select(0, i),
    "gather": lambda x, y, i: x.gather(0, i.view(2, 2)),
    "take": lambda x, y, i: x.take(i * 2),
    "embedding": lambda x, y, i: F.embedding(i, x, padding_idx=0),
    "embedding_by_frequency": lambda x, y, i: F.embedding(i, x, scale_grad_by_freq=True),
    "index_put": lambda x, y, i: x.index_put((i[:3],), y[:3]),
    "index_put_accumulate": lambda x, y, i: x.index_put((i,), y, accumulate=True),
    "index_put_mask": lambda x, y, i: y.index_put((i > 1,), x[0].detach()),
    "index_add": lambda x, y, i: x.index_add(0, i, y, alpha=2),
    "index_copy": lambda x, y, i: x.index_copy(0, i[:3], y[:3]),
    "index_fill": lambda x, y, i: x.index_fill(0, i, 7),
    "scatter": lambda x, y, i: x.scatter(0, i[:3].view(1, 3), y[:1]),
    "scatter_add": lambda x, y, i: x.scatter_add(0, i[:, None].expand(4, 3), y),
    "scatter_mean": lambda x, y, i: x.scatter_reduce(
        0, i[:, None].expand(4, 3), y, "mean", include_self=False
    ),
    "put": lambda x, y, i: x.put(i, y[:, 0], accumulate=True),
    "masked_scatter": lambda x, y, i: y.masked_scatter(i[:, None] > 1, x),
}


def operands(device):
    return (
        numbers(5, 3, device=device),
        numbers(4, 3, device=device),
        torch.tensor([4, 0, 2, 4], device=device),
    )


def test_gathers_and_scatters_and_their_gradients(device):
    check_gradients(MOVES, *operands(device))


def test_gathers_and_scatters_of_symbolic_sizes():
    check_table(MOVES, *operands("cpu"), dynamic=True)


def test_scatters_that_keep_an_extreme():
    table = {
        "amax": lambda x, y, i: x.scatter_reduce(0, i[:, None].expand(4, 3), y, "amax"),
        "amin": lambda x, y, i: x.index_reduce(0, i, y, "amin", include_self=False),
        "integer_mean": lambda x, y, i: (x * 9).long().index_reduce(0, i, (y * 9).long(), "mean"),
    }
    check_table(table, *operands("cpu"))


def test_searches(device):
    table = {
        "left": lambda x, edges: torch.searchsorted(edges, x),
        "right": lambda x, edges: torch.bucketize(x, edges, right=True, out_int32=True),
        "rows": lambda x, edges: torch.searchsorted(edges[:4].view(2, 2), x.view(2, 8)),
        "sorter": lambda x, edges: torch.searchsorted(
            -edges, x, sorter=torch.arange(4, -1, -1, device=device)
        ),
        "isin": lambda x, edges: torch.isin(x, edges, invert=True),
        "histc": lambda x, edges: torch.histc(x[:13], 4, -1, 3),
        "repeat": lambda x, edges: x[:5].repeat_interleave(edges.abs().long(), output_size=6),
    }
    check_table(table, awkward(torch.float32, device), torch.tensor([-1, 0, 1, 1, 3.0], device=device))


BAGS = {
    "sum": lambda table, scales, i, starts: F.embedding_bag(i, table, starts, mode="sum"),
    "mean": lambda table, scales, i, starts: F.embedding_bag(i, table, starts, padding_idx=2),
    "scaled": lambda table, scales, i, starts: F.embedding_bag(
        i, table, starts, mode="sum", per_sample_weights=scales
    ),
    "closed": lambda table, scales, i, starts: F.embedding_bag(
        i[:5], table, starts, include_last_offset=True
    ),
    "matrix_sum": lambda table, scales, i, starts: F.embedding_bag(i.view(2, 3), table, mode="sum"),
    "matrix_mean": lambda table, scales, i, starts: F.embedding_bag(i.view(3, 2), table, padding_idx=4),
    "matrix_max": lambda table, scales, i, starts: F.embedding_bag(i.view(2, 3), table, mode="max"),
}


def test_bags_and_their_gradients(device):
    index, starts = (torch.tensor(each, device=device) for each in ([1, 2, 4, 4, 0, 2], [0, 2, 2, 5]))
    args = numbers(5, 3, device=device), numbers(6, device=device), index, starts
    forward, backward = check_gradients(BAGS, *args, fallbacks=["_embedding_bag"])
    assert ["different lengths" in call.reason for call in forward.fallbacks] == [True] * 4
    assert not backward.fallbacks


def test_bags_of_one_length_are_one_kernel():
    check(lambda i, table: F.embedding_bag(i, table), torch.randint(9, (4, 12)), numbers(9, 16), kernels=1)


ASSEMBLY = {
    "cat": lambda x: torch.cat([x, x[:1] * 2, x.new_empty(0)]),
    "cat_many": lambda x: torch.cat([x * n for n in range(6)], 1),
    "stack": lambda x: torch.stack([x, -x], -1),
    "flip_roll": lambda x: x.flip(0).roll((1, -7), (0, 1)),
    "repeat": lambda x: x.repeat(2, 1, 2),
    "slices": lambda x: x[1:, ::2] * x[0, :3],
    "triangles": lambda x: x.tril(1) + x.triu(-1),
    "diagonal": lambda x: x.diagonal(1).diag_embed(),
    "unfold": lambda x: x.unfold(1, 3, 2) * 2,
    "shuffle": lambda x: F.pixel_shuffle(x.view(4, 2, 3), 2),
}


def test_assembly_and_its_gradients(device):
    check_gradients(ASSEMBLY, numbers(4, 6, device=device))


def test_updates_through_strided_views():
    def update(x):
        y = x * 2
        y.as_strided((2, 2), (7, 2), 3).add_(1)
        return y, (x + 1).as_strided((3,), (5,), 2) * 2

    check(update, numbers(4, 6))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_leaves_racing_writes_to_aten(cuda, deterministic):
    seen = check(lambda x, y, i: x.index_add(0, i, y) + 1, *operands(cuda), fallbacks=["index_add"])
    assert ["deterministic" in call.reason for call in seen[0].fallbacks] == [True]


def test_deterministic_mode_keeps_ordered_writes_on_a_cpu(deterministic):
    index, terms = torch.randint(4, (200_000,)), numbers(200_000)
    check(lambda x, i, y: x.index_add(0, i, y), torch.zeros(4), index, terms, rtol=0, atol=0)


def test_deterministic_mode_refuses_what_eager_refuses(deterministic):
    with pytest.raises(RuntimeError, match="deterministic"):
        torch.compile(lambda x, y, i: x.put(i, y[:, 0]), backend="cb")(*operands("cpu"))


def test_a_half_precision_table_sums_its_few_used_rows_in_float32(device):
    table = torch.zeros(4096, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    index = torch.tensor([7] * 600 + [9], device=device)
    torch.compile(lambda table: F.embedding(index, table), backend="cb")(table).sum().backward()
    assert table.grad[:, 1].nonzero().tolist() == [[7], [9]]
    assert table.grad[7].tolist() == [600, 600]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_scatters_that_multiply(dtype):
    table = {
        "with": lambda x, y, i: x.index_reduce(0, i, y, "prod"),
        "without": lambda x, y, i: x.scatter_reduce(
            0, i[:, None].expand_as(y), y, "prod", include_self=False
        ),
        "number": lambda x, y, i: x.scatter(1, i[None], 3, reduce="multiply"),
    }
    x, y = (3 * numbers(rows, 20) for rows in (4, 6))
    check_table(table, x.to(dtype), y.to(dtype), torch.tensor([0, 2, 2, 0, 2, 1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nonzero_of_a_fixed_size(dynamic):
    table = {n: lambda x, n=n: x.nonzero_static(size=n, fill_value=-7) for n in (0, 1, 20, 200)}
    x = numbers(3, 5, 9).relu().transpose(0, 2)
    x[0, 0, 0] = torch.nan
    check_table(table, x, dynamic=dynamic)


@pytest.mark.parametrize("x", [numbers(7, 30), torch.full((5,), 3.0)])
def test_a_histogram_finds_its_own_range(x):
    check(histogram := lambda x: torch.histc(x, 7), x)
    with pytest.raises(RuntimeError, match="not finite"):
        torch.compile(histogram, backend="cb")(x / 0)


def test_rows_that_are_looked_up_are_renormalised_once(device):
    index = torch.tensor([[1, 4, 1], [1, 0, 4]], device=device)
    table = numbers(6, 40, device=device) * torch.tensor([0.01, 1, 1, 1, 5, 1], device=device)[:, None]
    check(lambda table, index: torch.nn.functional.embedding(index, table, max_norm=1.5), table, index)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padding", [None, 2])
def test_gradients_of_summed_bags_of_different_lengths(dtype, padding):
    table, scales = (torch.randint(4, shape).to(dtype).requires_grad_() for shape in ((10, 8), (12,)))
    index, offsets = torch.randint(10, (12,)), torch.tensor([0, 3, 7])

    def bags(table, scales, index, offsets):
        return F.embedding_bag(
            index, table, offsets, mode="sum", per_sample_weights=scales, padding_idx=padding
        )

    check(bags, table, scales, index, offsets, fallbacks=("_embedding_bag",), atol=0.1, rtol=0.05)
