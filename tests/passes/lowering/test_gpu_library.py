"""What a GPU's matmuls absorb, and when their sizes are padded."""

import math

import pytest
import torch
import torch.nn.functional as F

from compilebackend.passes.lowering.ops import padding
from tests.checking import check

aten = torch.ops.aten
CLOSE = {"atol": 1e-2, "rtol": 1e-2}


def halves(*shapes, grad=False):
    return [(torch.randn(shape, device="cuda").half() / 4).requires_grad_(grad) for shape in shapes]


def calls(seen):
    return [step for each in seen for step in each.graph.steps if step not in each.kernels]


def by_hand(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


GELUS = {
    "operator": lambda x: F.gelu(x, approximate="tanh"),
    "by hand": by_hand,
    "factored": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
}
OTHERS = {"exact": F.gelu, "another constant": lambda x: by_hand(x, 0.05), "relu": F.relu}


@pytest.mark.parametrize("name", [*GELUS, *OTHERS])
def test_only_the_tanh_gelu_is_left_to_the_library(cuda, name):
    activation = (GELUS | OTHERS)[name]
    fn = lambda x, weight, bias: activation(F.linear(x, weight, bias))
    check(fn, *halves((2, 16, 24), (32, 24), (32,)), kernels=int(name in OTHERS), **CLOSE)


def test_a_sum_of_products_accumulates_in_place(cuda):
    fn = lambda x, a, b: x @ a + x @ b
    seen = check(fn, *halves((2, 16, 24), *[(24, 32)] * 2), kernels=0, **CLOSE)
    assert [call.target for call in calls(seen)] == [aten.mm.default, aten.addmm.out]


def test_nothing_that_is_still_needed_is_overwritten(cuda):
    def fn(x, a, b):
        hidden, kept = x @ a, x @ b
        return x + x @ b.t(), hidden + hidden @ a, kept + x @ a.t(), kept

    seen = check(fn, *halves((16, 24), (24, 24), (24, 24)), **CLOSE)
    assert [call.target for call in calls(seen)] == [aten.mm.default] * 5


def test_an_odd_vocabulary_is_padded_forward_and_backward(cuda, monkeypatch):
    monkeypatch.setattr(padding, "pays", lambda *_: True)
    labels = torch.randint(37, (16,), device=cuda)
    fn = lambda x, weight, bias: F.cross_entropy(F.linear(x, weight, bias), labels)
    seen = check(fn, *halves((16, 24), (37, 24), (37,), grad=True), options={"cudagraphs": "0"}, **CLOSE)
    assert {extent for call in calls(seen) for each in call.args for extent in each.array.shape} == {
        16,
        24,
        40,
    }


def test_padding_is_for_products_that_outweigh_the_copies():
    assert padding.pays(4096 * 768 * 50257, 2 * 50257 * (768 + 4096))
    assert not padding.pays(8 * 768 * 50257, 2 * 50257 * (768 + 8))
    assert not padding.pays(1001**3, 3 * 2 * 1001**2)
