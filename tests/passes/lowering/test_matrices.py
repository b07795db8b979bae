"""Distances, unusual products and factors."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.checking import check
from tests.passes.lowering.tables import check_table, numbers

ORDERS = (0, 0.5, 1, 2, 3, math.inf)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("dynamic", [False, True])
def test_distances_between_two_sets(device, dynamic):
    a, b = numbers(2, 1, 7, 19, device=device), numbers(3, 5, 19, device=device)
    b[0, 0], b[1, 1, 2], b[2, 2, 3] = a[0, 0, 0], torch.nan, torch.inf
    check_table({p: lambda a, b, p=p: torch.cdist(a, b, p) for p in ORDERS}, a, b, dynamic=dynamic, **CLOSE)


@pytest.mark.parametrize(("rows", "dynamic"), [(2, False), (9, True), (300, False)])
def test_distances_within_a_set(rows, dynamic):
    x = numbers(rows, 19)
    x[1, 2] = torch.nan
    check_table({p: lambda x, p=p: F.pdist(x, p) for p in ORDERS}, x, dynamic=dynamic, **CLOSE)


def test_a_distance_keeps_its_gradient():
    a, b = numbers(7, 19).requires_grad_(), numbers(5, 19).requires_grad_()
    check(lambda a, b: torch.cdist(a, b, math.inf), a, b, fallbacks=["_cdist_backward"])


@pytest.mark.parametrize("batch", [0, 3])
def test_a_sum_of_products(device, batch):
    shapes = (5,), (batch, 4, 6), (batch, 6, 5)
    args = [numbers(*shape, device=device).requires_grad_() for shape in shapes]
    check(lambda *args: torch.addbmm(*args, beta=0.5, alpha=2), *args, **CLOSE)


def test_a_bilinear_layer(device):
    args = [numbers(*shape, device=device) for shape in ((2, 9, 6), (2, 9, 7), (5, 6, 7), (5,))]
    check(F.bilinear, *args, **CLOSE)


@pytest.mark.parametrize("shape", [(3, 5, 5), (7, 3), (2, 3, 6)])
def test_lu_unpack(shape):
    check(torch.lu_unpack, *torch.linalg.lu_factor(numbers(*shape)))


def test_a_bad_pivot_raises():
    with pytest.raises(RuntimeError, match="pivots"):
        torch.compile(torch.lu_unpack, backend="cb")(numbers(2, 2), torch.tensor([1, 3], dtype=torch.int32))
