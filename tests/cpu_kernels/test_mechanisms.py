"""Each way of making a kernel faster is chosen where it should be, and keeps eager's values."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from compilebackend.cpu_kernels.emit.blocks import transposed
from compilebackend.cpu_kernels.llvm.code import Code
from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.plan.interleaving import store_groups
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.values import apply
from tests.cpu_kernels.compiled import plans, threads
from tests.cpu_kernels.handmade import SSE2, Loops, Memory, runnable

TINY_CACHE = dataclasses.replace(this_host(), cache_bytes=1 << 12)
x86_only = pytest.mark.skipif(this_host().is_arm, reason="AArch64 needs no streaming stores")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kept(plan):
    return {value.op for sweep in plan.sweeps for value in sweep.keeps}


@pytest.mark.parametrize(
    ("shape", "dim", "dynamic"),
    [((37, 203), 1, False), ((3, 21, 75), 1, False), ((5, 9001), 1, False), ((37, 203), 1, True)],
)
def test_softmax_computes_each_exponential_once(shape, dim, dynamic):
    (plan,) = plans(lambda x: x.softmax(dim), torch.randn(shape), dynamic=dynamic)
    assert kept(plan) == {"exp"}


def test_cheap_values_are_computed_again():
    (plan,) = plans(lambda x: x - x.amax(1, keepdim=True), torch.randn(9, 100))
    assert not kept(plan)


def test_rows_are_kept_over_several_inner_axes():
    def fn(x, scale):
        y = (x * scale).tanh()
        return y / y.abs().sum((1, 2), keepdim=True)

    (plan,) = plans(fn, torch.randn(5, 7, 45), torch.randn(7, 1))
    assert len(plan.nest.inner) == 2
    assert kept(plan) == {"tanh"}


def test_a_later_pass_prefetches_the_next_row():
    (plan,) = plans(lambda x, w: F.layer_norm(x, (512,), w), torch.randn(300, 512), torch.randn(512))
    first, *later = plan.sweeps
    assert not first.prefetches
    assert [each.at.offset for sweep in later for each in sweep.prefetches] == [512]


class Shuffler(Code):
    """Its registers are lists."""

    def shuffle(self, a, b, picks):
        return [(a + b)[pick] for pick in picks]


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_registers_of_any_width_are_transposed(lanes, bits):
    square = torch.arange(lanes * lanes).view(lanes, lanes)
    assert transposed(Shuffler(this_host()), square.tolist(), bits) == square.t().tolist()


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [(torch.float32, True), (torch.bfloat16, False), (torch.int64, False), (torch.bool, False)],
)
def test_transposed_operands_go_through_blocks(dtype, dynamic):
    x, y = (torch.randint(2, shape).to(dtype) for shape in ((2, 75, 301), (2, 301, 75)))
    (plan,) = plans(lambda x, y: x * y.mT, x, y, dynamic=dynamic)
    assert len(plan.blocks.transposed) == 1


def test_a_masked_operand_is_transposed_too():
    (plan,) = plans(lambda x, y: x + F.pad(y.t(), (3, 1, 0, 2)), torch.randn(72, 94), torch.randn(90, 70))
    assert plan.blocks.transposed[0].mask is not None


def test_blocks_grow_where_memory_is_far():
    x = torch.randn(300, 270)
    near, far = (plans(lambda x: x.t().contiguous(), x, host=host)[0] for host in (None, TINY_CACHE))
    assert far.blocks.rows > near.blocks.rows


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_all_rows_share_is_computed_once_for_a_block(dynamic):
    fn = lambda a, b: torch.min(a[:, :1], b[:, 3]) - b[:, 1]
    (plan,) = plans(fn, torch.randn(70, 4), torch.randn(2101, 4), dynamic=dynamic)
    assert len(plan.blocks.common) == 2


def stencil(u):
    p = F.pad(u, (1, 1, 1, 1))
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]


def causal_softmax(x):
    at = torch.arange(x.shape[0])
    return x.masked_fill(at[:, None] < at, -torch.inf).softmax(1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("fn", "shape", "count"),
    [
        (stencil, (67, 203), 1),
        (lambda x: torch.cat((-x[:, 40:], x[:, :40].exp()), 1) * x, (50, 100), 2),
        (lambda x: torch.cat((x.exp(), x.tanh())) + 1, (50, 100), 2),
        (lambda x: F.pad(x, (100, 0), value=2.0).sum(1), (30, 300), 2),
        (causal_softmax, (150, 150), 2),
    ],
    ids=["stencil", "rotation", "rows", "sum", "causal"],
)
def test_loops_are_split_where_conditions_change(fn, shape, count, dynamic):
    found = plans(fn, torch.randn(shape), dynamic=dynamic, atol=1e-4, rtol=1e-5)
    assert max(len(plan.cases) for plan in found) == count


def test_cases_hold_at_sizes_far_from_their_hints():
    first, second = sizes.symbol("a", 100), sizes.symbol("b", 100)
    m, x, y, out = Memory(), torch.randn(400), torch.randn(1), torch.zeros(800)
    loops = Loops([first + second])
    (i,) = loops.coords
    left, right = values.nonneg(first - 1 - i), values.nonneg(i - first)
    # Out of bounds, wherever its own condition does not guard it.
    far = m.load(y, (second - 7) * (1 << 40), mask=right)
    nest = loops.nest(m.store(out, [i], values.where(left, m.load(x, i, mask=left), far)))
    for a, b in [(0, 7), (5, 0), (400, 0), (33, 7), (64, 7)]:
        out.zero_()
        m.run(nest, {"a": a, "b": b})
        assert_close(out, torch.cat((x[:a], y.expand(b), torch.zeros(800 - a - b))))


def test_an_index_is_checked_even_where_its_element_is_dropped():
    def fn(table, index):
        return torch.where(torch.arange(4096) < 2048, table[index], 0)

    table, index = torch.randn(9), torch.randint(9, (4096,))
    assert plans(fn, table, index)[0].cases
    index[3000] = 9
    with pytest.raises(IndexError):
        torch.compile(fn, backend="cb")(table, index)


@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "count"),
    [
        (lambda x: x.permute(0, 2, 1).contiguous(), (2, 3, 1001), torch.uint8, 3),
        (lambda x: torch.stack((x.exp(), -x), -1), (5, 203), torch.float32, 2),
        (lambda x: x.t().contiguous(), (4, 1003), torch.bfloat16, 4),
    ],
    ids=["pixels", "pairs", "quadruples"],
)
def test_a_short_last_axis_is_stored_as_whole_vectors(fn, shape, dtype, count):
    (plan,) = plans(fn, torch.rand(shape).mul(9).to(dtype))
    assert [len(group) for group in store_groups(plan.nest.stores, plan.axis)] == [count]


def test_masked_loads_may_have_a_stride():
    (plan,) = plans(lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(3, 4, 21, 43))
    assert {load.index.stride(plan.axis) for load in plan.nest.loads} == {2}


@pytest.mark.parametrize("fn", [lambda x: x.roll(5, 1) + x, lambda x: F.pad(x, (9, 20), mode="reflect")])
def test_indices_that_wrap_load_whole_vectors_elsewhere(fn):
    plans(fn, torch.randn(3, 150))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
def test_rows_are_scanned_in_registers(dtype):
    (plan,) = plans(lambda x: x.cumsum(1), torch.randn(3, 1003).to(dtype))
    assert plan.axis.inner


def test_a_running_product_of_floats_keeps_its_order():
    x = torch.tensor([0, *[1e300] * 40], dtype=torch.float64)
    assert plans(lambda x: x.cumprod(0), x)[0].axis is None


@pytest.mark.parametrize(("factor", "narrow"), [(3, True), (1 << 30, False)])
def test_positions_are_computed_in_32_bits_only_where_they_fit(factor, narrow):
    def fn(x):
        distance = (torch.arange(40)[:, None] - torch.arange(50)).abs()
        return x + (distance * factor).clamp(min=4)

    (plan,) = plans(fn, torch.randn(40, 50))
    dtypes = {value.dtype for value in plan.nest.values if value.op == "mul"}
    assert dtypes and (dtypes == {torch.int32}) == narrow


@x86_only
@pytest.mark.parametrize("offset", [0, 1])
def test_results_larger_than_the_cache_are_streamed(offset):
    m, x, room = Memory(TINY_CACHE), torch.randn(60, 1003), torch.zeros(60 * 1003 + 2)
    out, loops = room[offset : offset + x.numel()].view_as(x), Loops(x.shape)
    with threads(3):
        artifact = m.run(loops.nest(m.store(out, loops.coords, m.load(x, *loops.coords) * 2)))
    assert "nontemporal" in artifact.source
    assert "sfence" in artifact.source
    assert_close(room, F.pad((x * 2).flatten(), (offset, 2 - offset)))


@pytest.mark.parametrize(("host", "in_place"), [(None, False), (TINY_CACHE, True)])
def test_results_that_are_in_cache_are_not_streamed(host, in_place):
    m, x, loops = Memory(host), torch.randn(5000), Loops([5000])
    store = m.store(x if in_place else torch.empty(5000), loops.coords, m.load(x, *loops.coords) * 2)
    assert "nontemporal" not in m.run(loops.nest(store)).source


@pytest.mark.parametrize("op", ["max", "min"])
def test_extremes_keep_nan_from_either_side(op):
    x = torch.tensor([torch.nan, -torch.inf, 1, torch.inf]).repeat(9)
    m, out, loops = Memory(), torch.empty(36, 36), Loops([36, 36])
    i, j = loops.coords
    m.run(loops.nest(m.store(out, (i, j), apply(op, m.load(x, i), m.load(x, j)))))
    assert_close(out, getattr(torch, op)(x[:, None], x), equal_nan=True)


def test_many_products_take_turns_at_the_registers():
    def fn(xs, w):
        return [(x[:, :, None] * w).sum(1) for x in xs]

    (plan,) = plans(
        fn, torch.randn(10, 4, 32), torch.randn(32, 96), host=runnable(SSE2), atol=1e-4, rtol=1e-4
    )
    assert [len(sweep.work.reductions) for sweep in plan.sweeps] == [1] * 10
    assert list(plan.copies.values()) == [4]


def test_groups_of_channels_last_pixels_are_reduced_in_chunks():
    x = torch.randn(1, 3000, 8, 8).transpose(1, 2)
    assert len(plans(lambda x: x.amax((2, 3)), x)) == 2


@pytest.mark.parametrize(("size", "threaded"), [(1000, False), (1_000_000, True)])
def test_threads_start_only_where_they_pay(size, threaded):
    (plan,) = plans(lambda x: x + 1, torch.randn(size))
    assert (plan.points_per_thread is not None) == threaded
