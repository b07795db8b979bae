"""Sorts and selections by rank are generated code, with eager's NaN, and its ties where it defines them."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from compilebackend.passes.lowering.ops.sorting import _exchanges
from tests.checking import check
from tests.passes.lowering.tables import awkward, check_gradients, check_table, numbers

EXACTLY = {"atol": 0, "rtol": 0}
OTHER_DTYPES = (torch.float64, torch.bfloat16, torch.int64, torch.uint8)
DEFINED = {
    "sort": lambda x: x.sort(stable=True),
    "descending": lambda x: x.sort(descending=True, stable=True),
    "values": lambda x: x.sort(0).values,
    "argsort": lambda x: x.argsort(dim=0, stable=True),
    "topk": lambda x: x.topk(3).values,
    "least": lambda x: x.topk(9, largest=False).values,
    "kthvalue": lambda x: x.kthvalue(4, 0).values,
    "median": lambda x: x.median(0),
    "long_median": lambda x: x.median(1, keepdim=True),
    "median_of_all": lambda x: x[:2].median(),
    "nanmedian": lambda x: x.nanmedian(1),
}


def tied(dtype, *shape):
    pool = awkward(dtype, "cpu")
    return pool[torch.randint(len(pool), shape)]


def first_of_ties(x, k, dim=-1, largest=True):
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))


def test_the_network_sorts_any_zeros_and_ones():
    for count in range(1, 12):
        rows = torch.tensor([*itertools.product((0, 1), repeat=count)]).T
        for a, b in _exchanges(count):
            rows[a], rows[b] = rows[a] & rows[b], rows[a] | rows[b]
        assert (rows.diff(dim=0) >= 0).all()


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(each, marks=pytest.mark.long) for each in OTHER_DTYPES),
    ],
    ids=str,
)
def test_ties_and_special_values(dtype):
    check_table(DEFINED, tied(dtype, 7, 37), **EXACTLY)


def test_elements_of_64_bits_keep_their_positions():
    check(DEFINED["descending"], tied(torch.int64, 7, 37), **EXACTLY)


@pytest.mark.long
def test_ties_and_special_values_on_a_gpu(cuda):
    table = {name: DEFINED[name] for name in ("descending", "values", "topk", "median")}
    check_table(table, tied(torch.float32, 5, 6).to(cuda), **EXACTLY)


def test_a_short_sort_on_a_gpu(cuda):
    check(DEFINED["descending"], tied(torch.float32, 5, 6).to(cuda), kernels=1, **EXACTLY)


def test_a_stable_sort_keeps_the_order_of_zeros():
    check(lambda x: 1 / x.sort(stable=True).values, numbers(3, 20) * 0, kernels=1, **EXACTLY)


def test_gradients():
    table = {
        "sort": lambda x: x.sort(1).values,
        "topk": lambda x: x.topk(2, 0).values,
        "kthvalue": lambda x: x.kthvalue(3).values,
        "kthvalue_by_sorting": lambda x: x.kthvalue(20).values,
        "median": lambda x: x.median(0).values,
        "median_of_all": lambda x: x.median(),
    }
    check_gradients(table, numbers(5, 34))


def test_rows_of_one_element_or_none():
    def fn(number, column, nothing):
        return (
            number.sort(),
            number.topk(1),
            column.median(1),
            column.topk(0),
            nothing.sort(0),
            nothing.sort(),
        )

    check(fn, numbers(), numbers(3, 1), numbers(0, 4))


@pytest.mark.parametrize("shape, dim", [((3, 1000), 1), ((50, 19), 0), ((70, 3), 1)])
def test_a_sort_fuses_with_its_neighbours(shape, dim):
    check(lambda x: (x * 2).sort(dim).values + 1, numbers(*shape), kernels=1, **EXACTLY)


def test_routing_is_one_kernel(device):
    check(lambda logits: logits.softmax(-1).topk(3), numbers(40, 24, device=device), kernels=1)


def test_a_median_filter_is_one_kernel():
    blur = lambda x: F.pad(x, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(-1).values
    check(blur, tied(torch.float32, 20, 30), kernels=1, **EXACTLY)


@pytest.mark.parametrize("length, k", [(20011, 50), (1200, 3)])
def test_the_best_of_a_long_row_wherever_they_lie(length, k):
    ramp = torch.arange(length).float()
    clustered = (ramp % -(-length // 16) == 5) + numbers(length) / 100
    x = torch.stack([numbers(length), ramp, -ramp, ramp * 0, clustered, tied(torch.float32, length)])
    check(lambda x: x.topk(k), x[:3], **EXACTLY)
    found = torch.compile(lambda x: x.T.topk(k, 0, largest=False), backend="cb")(x)
    torch.testing.assert_close(tuple(found), first_of_ties(x.T, k, 0, False), equal_nan=True, **EXACTLY)


@pytest.mark.long
def test_the_best_of_a_long_row_on_a_gpu(cuda):
    check(lambda x: x.topk(3), numbers(2, 601, device=cuda), **EXACTLY)


def test_any_number_of_rows_and_a_few_of_any_length():
    x = numbers(9, 20)
    check(lambda x: x.topk(3), x, dynamic=True, **EXACTLY)
    check(lambda x: (x[:, :1] + x[:, 1:2] * torch.arange(6)).sort(), x, dynamic=True)


def test_aten_breaks_the_ties_of_a_dtype_that_has_many():
    (compiled,) = check(lambda x: (x + 1).topk(5), torch.randint(3, (4, 30)), fallbacks=["topk"])
    assert "ties" in compiled.fallbacks[0].reason


def test_verification_accepts_either_of_equal_elements():
    fn = torch.compile(lambda x: (x.topk(5), x.kthvalue(9)), backend="cb", options={"verify": True})
    (_, positions), (_, ninth) = fn(torch.zeros(3, 40))
    assert positions[0].tolist() == [0, 1, 2, 3, 4] and ninth.tolist() == [8] * 3


@pytest.mark.parametrize("select", [lambda x: x.topk(6), lambda x: x.kthvalue(6), lambda x: x.kthvalue(0)])
def test_a_rank_outside_the_row_raises(select):
    with pytest.raises(RuntimeError, match=r"out of range|not in range"):
        torch.compile(select, backend="cb")(numbers(2, 5))
