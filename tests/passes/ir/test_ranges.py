"""A comparison is decided only if every value of its operands agrees."""

import operator
import random

import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import ZERO
from compilebackend.passes.ir.ranges import decided

EVERY = torch.arange(-128, 128).to(torch.int8)
LOADED = values.access("load", Buffer("x", (1,), (1,), torch.int8, torch.device("cpu")), ZERO)
STEPS = (
    lambda x, n, where: x + n,
    lambda x, n, where: x - n,
    lambda x, n, where: x * (n % 5 - 2),
    lambda x, n, where: x & n,
    lambda x, n, where: x >> n % 8,
    lambda x, n, where: where(x < n, n, x),
    lambda x, n, where: where(x <= n, x, n),
    lambda x, n, where: where(x > n, x, 3),
    lambda x, n, where: x.to(torch.int32),
    lambda x, n, where: x.to(torch.int8),
)


def test_what_is_decided_holds_for_every_operand():
    rng, settled = random.Random(0), 0
    for _ in range(1500):
        value, tensor = LOADED, EVERY
        for step in rng.choices(STEPS, k=4):
            number = rng.randint(-100, 100)
            value, tensor = step(value, number, values.where), step(tensor, number, torch.where)
        compare, limit = rng.choice((operator.lt, operator.le, operator.ge)), rng.randint(-100, 100)
        if (answer := decided(compare(value, limit))).op == "const":
            settled += 1
            assert (compare(tensor, limit) == answer.number).all()
    assert settled > 300
