"""Recurrent layers agree with eager, and the LSTM cell of a GPU with the CPU's."""

import copy

import pytest
import torch

from compilebackend import pipeline
from tests.checking import check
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


NETWORKS = {
    "stacked": lambda: torch.nn.LSTM(4, 6, 2, batch_first=True, dropout=0.5, bidirectional=True),
    "projected": lambda: torch.nn.LSTM(4, 6, bias=False, proj_size=3),
    "gru": lambda: torch.nn.GRU(4, 6, 2, dropout=0.5),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", NETWORKS)
@torch._dynamo.config.patch(allow_rnn=True)
def test_a_network_trains_as_in_eager_with_its_dropout(name):
    check(NETWORKS[name](), torch.randn(2, 2, 4), fallbacks=["native_dropout"])


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_weight_gets_its_gradient_from_one_product():
    _, backward = check(torch.nn.LSTM(4, 6), torch.randn(3, 2, 4))
    products = backward.region.module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert sum(node.meta["val"].numel() == 24 * 6 for node in products) == 1


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_second_derivative_of_an_lstm():
    layer, x = torch.nn.LSTM(2, 2).double(), torch.randn(2, 1, 2, dtype=torch.float64, requires_grad=True)

    def penalized(call):
        (slope,) = torch.autograd.grad(call(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight_hh_l0)

    torch.testing.assert_close(penalized(torch.compile(layer, backend="cb")), penalized(layer))


@torch._dynamo.config.patch(allow_rnn=True)
@torch.no_grad()
def test_inference_compiles_twice_for_any_lengths():
    compiled = torch.compile(layer := torch.nn.LSTM(4, 6), backend="cb")
    with pipeline.observing() as seen:
        for x in (torch.randn(steps, 2, 4) for steps in (3, 5, 70)):
            torch.testing.assert_close(compiled(x), layer(x))
    assert len(seen) == 2 and seen[0].kernels
