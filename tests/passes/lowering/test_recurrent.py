"""The LSTM cell of a GPU agrees with the CPU's, which is written in plain operators."""

import copy

import pytest
import torch

from compilebackend import pipeline
from tests.passes.lowering.tables import numbers


def _step(cell, call, x, state):
    device = cell.weight_ih.device
    x, state = (each.detach().to(device).requires_grad_() for each in (x, state))
    hidden, new = call(x, (state.tanh(), state))
    gradients = torch.autograd.grad((hidden * 2 + new.square()).sum(), [x, state, *cell.parameters()])
    return [each.cpu() for each in (hidden, new, *gradients)]


def test_lstm_cell_and_its_gradients(cuda):
    cell, x, state = torch.nn.LSTMCell(3, 4), numbers(2, 3), numbers(2, 4)
    moved = copy.deepcopy(cell).to(cuda)
    with pipeline.observing() as seen:
        actual = _step(moved, torch.compile(moved, backend="cb", fullgraph=True), x, state)
    torch.testing.assert_close(actual, _step(cell, cell, x, state))
    assert [each.fallbacks for each in seen] == [[], []]


def test_a_layer_that_dynamo_skips_is_named_once_with_the_remedy():
    layer, x = torch.nn.GRU(4, 4), torch.randn(3, 2, 4)
    with pytest.warns(UserWarning, match=r"nn\.GRU.*allow_rnn = True") as shown:
        for function in (layer, lambda x: layer(x.sin())):
            torch.testing.assert_close(torch.compile(function, backend="cb")(x), function(x))
    assert sum("allow_rnn" in str(each.message) for each in shown) == 1
