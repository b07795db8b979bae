"""Symbolic sizes agree with Python's integers, and what they claim to know is true."""

import itertools
import operator
import pickle
import random

import pytest
import torch

from compilebackend.passes.ir import sizes
from tests.passes.ir.brute_force import SIGNED, A, B, C, bindings, size_at

DIVISIONS = {sizes.floor_div: operator.floordiv, sizes.ceil_div: lambda a, b: -(-a // b)}
OPERATIONS = {
    **{op: op for op in (operator.add, operator.sub, operator.mul)},
    sizes.minimum: min,
    sizes.maximum: max,
    **DIVISIONS,
}


def random_size(rng, points, depth=3):
    """A size, and its true value at each of `points`."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([A, A, B, B, C, SIGNED, rng.randint(-2, 6), rng.randint(1, 4)])
        return leaf, [size_at(leaf, bound) for bound in points]
    (a, a_values), (b, b_values) = (random_size(rng, points, depth - 1) for _ in range(2))
    op = rng.choice([op for op in OPERATIONS if op not in DIVISIONS or min(b_values) > 0])
    return op(a, b), list(map(OPERATIONS[op], a_values, b_values))


def samples(count=400):
    rng = random.Random(0)
    for _ in range(count):
        points = [bindings(rng) for _ in range(6)]
        yield points, random_size(rng, points), random_size(rng, points, 2)


def test_arithmetic_matches_python():
    for points, (size, expected), _ in samples():
        assert [size_at(size, bound) for bound in points] == expected, size


def test_known_inequalities_hold():
    claims = 0
    for _, (a, a_values), (b, b_values) in samples():
        assert not sizes.known_nonnegative(a) or min(a_values) >= 0, a
        if sizes.known_le(b, a):
            claims += 1
            assert all(map(operator.le, b_values, a_values)), (b, a)
    assert claims > 20


def test_exact_division_undoes_multiplication():
    for _, (a, _), (b, _) in samples():
        assert b == 0 or sizes.exact_div(a * b, b) == a, (a, b)
        quotient = sizes.exact_div(a, b)
        assert quotient is None or quotient * b == a, (a, b)


def test_equal_polynomials_are_one_value():
    assert (A + B) * (A - B) + B * B == A * A
    assert hash(A * B) == hash(B * A)
    assert type(A + 3 - A) is int
    assert pickle.loads(pickle.dumps(A * B + 1)) == A * B + 1


def test_lower_bounds_are_used_and_hints_are_not():
    assert sizes.known_le(2 * A, A * B)
    assert not sizes.known_le(B, A)
    assert not sizes.known_le(1, C)
    with pytest.raises(TypeError, match="not known"):
        bool(A)


def test_dense_strides_match_torch():
    rng = random.Random(0)
    for _ in range(100):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 4))]
        order = rng.sample(range(len(shape)), len(shape))
        strides = sizes.dense_strides(shape, order)
        assert strides == torch.empty_permuted(shape, order).stride()
        assert sizes.is_dense(shape, strides)
        assert sizes.is_dense(shape, [2 * step for step in strides]) == (sizes.product(shape) == 1)


def test_a_layout_that_is_said_not_to_overlap_reaches_each_element_once():
    for shape, strides in itertools.product(*(itertools.product(range(n), repeat=3) for n in (4, 5))):
        places = [sum(map(operator.mul, at, strides)) for at in itertools.product(*map(range, shape))]
        assert sizes.may_overlap(shape, strides) or len(set(places)) == len(places)
    n = sizes.symbol("n", 5, 2)
    assert not sizes.may_overlap((3, n), (n, 1)) and not sizes.may_overlap((0, 3), (0, 0))
    assert sizes.may_overlap((3, n), (8, 1))
