"""What ends up in one kernel, and what has to stay apart."""

import pytest
import torch
import torch.nn.functional as F

from compilebackend.passes.schedule.legality import Refusal
from compilebackend.passes.schedule.traffic import bytes_moved
from tests.checking import check


def nests(compiled):
    return [nest for kernel in compiled.kernels for nest in kernel.nests]


def test_a_reduction_fuses_with_its_producers_and_consumers(device):
    def fn(x, bias):
        y = (x + bias).relu()
        return y, y / y.sum(-1, keepdim=True).add(1), y.amax(-1)

    check(fn, torch.randn(6, 40, device=device), torch.randn(40, device=device), kernels=1)


def test_views_cat_and_pad_cost_no_kernel(device):
    def fn(x):
        joined = torch.cat([x.t()[::2], -x.t()[1::2]], 1)
        return F.pad(joined, (1, 2)).reshape(-1).exp()

    check(fn, torch.randn(5, 8, device=device), kernels=1)


def test_a_gather_and_its_consumer_fuse_into_a_scan(device):
    index = torch.randint(9, (20,), device=device)
    check(lambda x, i: (x[:, i] * 2).cumsum(1) + 1, torch.randn(3, 9, device=device), index, kernels=1)


def test_reductions_along_different_axes_stay_apart_with_a_reason():
    (compiled,) = check(lambda x: (x - x.amax(0)).amax(1), torch.randn(40, 50), kernels=2)
    assert [each.reason for each in compiled.refusals] in ([Refusal.AXES], [Refusal.INDEX])


def test_the_backward_of_a_norm_reads_its_operands_once(device):
    x, weight, bias = (torch.randn(n, device=device, requires_grad=True) for n in ((128, 48), 48, 48))
    _, backward = check(lambda *a: F.layer_norm(a[0], (48,), *a[1:]), x, weight, bias, atol=1e-4, rtol=1e-4)
    assert [bool(nest.parts) for nest in nests(backward)] == [True, False]


def test_a_long_reduction_with_one_row_is_split(device, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # one thread has no use for chunks
    x = torch.randn(70_001, device=device)
    check(lambda x: (x.mean(), x.argmax(), x.var()), x, kernels=2)


def test_the_halves_of_a_gradient_are_written_by_one_loop(device):
    def fn(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    _, backward = check(fn, torch.randn(4, 32, device=device, requires_grad=True), kernels=2)
    (nest,) = nests(backward)
    assert (len(nest.stores), sum(value.op == "exp" for value in nest.values)) == (2, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_reads_the_logits_once_in_each_direction(dtype):
    logits = torch.randn(4, 5000, dtype=dtype, requires_grad=True)
    labels = torch.tensor([3, -100, 4999, 0])
    forward, backward = check(lambda x, y: F.cross_entropy(x.float(), y), logits, labels)
    # The forward saves as much again: the caller may overwrite an input that eager's backward never reads.
    assert sum(map(bytes_moved, nests(forward))) < 2.1 * logits.nbytes
    assert sum(map(bytes_moved, nests(backward))) < 2.1 * logits.nbytes
    assert not any(nest.inner for nest in nests(backward))


def test_a_repeated_operand_of_library_calls_is_computed_once():
    def fn(x, w):
        return x.tril().exp() @ w, x.tril().exp() @ w.t()

    (compiled,) = check(fn, torch.randn(128, 128), torch.randn(128, 128), atol=1e-3, rtol=1e-3)
    assert sum(nest.has("exp") for nest in nests(compiled)) == 1


def test_equal_results_do_not_share_memory():
    first, second = torch.compile(lambda x: (x + 1, x + 1), backend="cb")(torch.zeros(3))
    first.add_(1)
    assert second.tolist() == [1, 1, 1]


def test_independent_work_shares_a_launch(cuda):
    shapes = [(3, 5), (70,), (4, 40)]
    fn = lambda a, b, c: (a.sin(), b.sum(), c.softmax(-1))
    (compiled,) = check(fn, *(torch.randn(shape, device=cuda) for shape in shapes), kernels=1)
    assert len(nests(compiled)) == 3


def test_a_result_overwrites_an_operand_that_is_dead():
    (compiled,) = check(lambda x: x.cumsum(0).softmax(1), torch.randn(20, 50), kernels=2)
    assert nests(compiled)[-1].stores[0].buffer.base is not None


def test_an_update_that_reads_other_elements_of_its_target_sees_the_old_ones(device):
    check(lambda x: x.copy_(x.flip(0) + x.roll(1)), torch.randn(50, device=device), kernels=2)


def test_a_few_rows_of_an_input_are_updated_in_place(device):
    def fn(cache, rows, new):
        cache[rows] = new
        cache[0] += 1

    cache, rows = torch.randn(100, 8, device=device), torch.tensor([7, 0], device=device)
    (compiled,) = check(fn, cache, rows, torch.randn(2, 8, device=device))
    assert max(nest.outer_size for nest in nests(compiled)) == 16


def test_updates_of_a_dead_intermediate_copy_nothing():
    def fn(x, rows, new):
        total = x * 2
        for scale in (1, 2, 3):
            total = total.index_add(0, rows, new * scale)
        return total

    (compiled,) = check(fn, torch.randn(100, 8), torch.tensor([7, 0, 7]), torch.randn(3, 8))
    assert [nest.outer_size for nest in nests(compiled)] == [800, 24, 24, 24]


def test_an_intermediate_that_is_read_later_is_not_overwritten():
    def fn(x, rows):
        doubled = x * 2
        view = doubled[1:]
        return doubled.index_put((rows,), torch.zeros(())), view.sum(), doubled.t()

    check(fn, torch.randn(10, 4), torch.tensor([7, 1]))


@pytest.mark.parametrize("padding", [None, 3])
def test_a_tied_embedding_adds_its_rows_to_the_other_gradient(padding):
    def fn(table, ids):
        return F.embedding(ids, table, padding_idx=padding).tanh() @ table.t()

    table, ids = torch.randn(3000, 32, requires_grad=True), torch.tensor([[3, 9, 9, 0] * 4])
    _, backward = check(fn, table, ids, atol=1e-2, rtol=1e-3)
    assert max(nest.outer_size for nest in nests(backward) if not nest.has("reduce")) < table.numel()
