"""Bad input raises as it does in eager, and the next call still works."""

import pytest
import torch
import torch.nn.functional as F

from compilebackend import pipeline
from tests.passes.lowering.tables import numbers

# Each takes a (4, 3) tensor and four indices. The second entry is a position that eager rejects.
INDEXED = {
    "index": (lambda x, i: x[i], -5),
    "index_of_a_discarded_row": (lambda x, i: x[i][0] + 1, 4),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "gather": (lambda x, i: x.gather(0, i[:, None]), 4),
    "take": (lambda x, i: x.take(i), 12),
    "embedding": (lambda x, i: F.embedding(i, x), 2**40),
    "embedding_bag": (lambda x, i: F.embedding_bag(i.view(2, 2), x), 4),
    "index_put": (lambda x, i: x.index_put((i,), x), 4),
    "index_add": (lambda x, i: x.index_add(0, i, x), -1),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1), -5),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 1), -1),
    "cross_entropy": (lambda x, i: F.cross_entropy(x, i), 3),
    "multi_margin_loss": (lambda x, i: F.multi_margin_loss(x, i), 3),
    "max_unpool": (lambda x, i: F.max_unpool1d(x.T[:1], i[None], 2), 8),
    "masked_scatter": (lambda x, i: x.masked_scatter(i[:, None] > 1, x[0]), 2),
    "repeat_interleave": (lambda x, i: x.repeat_interleave(i, 0, output_size=4), 3),
    "probability": (lambda x, i: F.binary_cross_entropy(i / 2, x[:, 0].sigmoid()), 3),
    "floor_divide": (lambda x, i: 7 // (i - 3), 3),
    "remainder": (lambda x, i: i % (i - 3), 3),
    "trunc_divide": (lambda x, i: torch.div(i, i - 3, rounding_mode="trunc"), 3),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_kernel_raises_what_eager_raises(name):
    fn, wrong = INDEXED[name]
    x, good, bad = numbers(4, 3), torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, wrong, 2])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(x, bad)
    compiled = torch.compile(fn, backend="cb", fullgraph=True)
    with pipeline.observing() as seen, pytest.raises(eager.type):
        compiled(x, bad)
    assert seen[0].kernels and not seen[0].fallbacks
    torch.testing.assert_close(compiled(x, good), fn(x, good))


def test_a_bad_index_trips_an_assertion_on_a_gpu(simulator):
    compiled = torch.compile(lambda x, i: x[i] + 1, backend="cb")
    with pytest.raises(Exception, match="index out of range"):
        compiled(numbers(4, device="cuda"), torch.tensor([1, 4], device="cuda"))
    simulator.reset_counts()


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.half().masked_fill(x > 0, 1e9), "overflow"),
        (lambda x: x.to(torch.int8).masked_fill(x > 0, 300), "overflow"),
        (lambda x: x.long() ** -1, "negative integer powers"),
    ],
    ids=["float", "integer", "power"],
)
def test_a_number_that_does_not_suit_its_tensor(fn, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(fn, backend="cb")(numbers(3))


REFUSED = {
    "a short row": lambda x, i: x.select_scatter(x[0, :2], 0, 1),
    "a short slice": lambda x, i: x.slice_scatter(x[:2], 0, 0, 3),
    "a narrow slice": lambda x, i: x.slice_scatter(x[:2, :2], 0, 0, 2),
    "a long diagonal": lambda x, i: x.diagonal_scatter(x[:, 0]),
    "a mask for indices": lambda x, i: x.index_select(0, i > 0),
    "floats for indices": lambda x, i: x.index_fill(0, i / 1, 0),
    "a table for indices": lambda x, i: x.index_select(0, i.view(2, 2)),
    "short labels": lambda x, i: F.cross_entropy(x, i.int()),
    "values of another dtype": lambda x, i: x.index_put((i,), x.double()),
    "a wider weight": lambda x, i: F.layer_norm(x, (3,), x[0].double()),
    "argmax of booleans": lambda x, i: (x > 0).argmax(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_tracing_accepts_and_eager_refuses(name):
    for fn in (REFUSED[name], torch.compile(REFUSED[name], backend="cb")):
        with pytest.raises((IndexError, RuntimeError)):
            fn(numbers(4, 3), torch.tensor([0, 1, 1, 2]))


@pytest.mark.parametrize(
    ("fn", "bad", "message"),
    [
        (lambda x, n: x.select_scatter(x[0] + 1, 0, n), -5, "out of range"),
        (lambda x, n: x.slice_scatter(x[:2] + 1, 0, 0, n), 3, "size equal to the slice"),
        (lambda x, n: x.int().clamp(min=n), 2**40, "overflow"),
        (lambda x, n: x.to(torch.int8).masked_fill(x > 0, n), 300, "overflow"),
    ],
    ids=["select", "slice", "clamp", "fill"],
)
def test_a_symbolic_number_is_checked_on_each_call(fn, bad, message):
    compiled, x = torch.compile(fn, backend="cb", dynamic=True), numbers(4, 3)
    with pipeline.observing() as seen:
        torch.testing.assert_close(compiled(x, 2), fn(x, 2))
    assert seen[0].kernels and not seen[0].fallbacks
    with pytest.raises((IndexError, RuntimeError), match=message):
        compiled(x, bad)
