"""Which nodes are merged before partitioning."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from compilebackend.passes.rewrites.joint.duplicates import merge_duplicates


def around_a_write(x):
    before = x.exp()
    x.add_(1)
    return before + x.exp()


CASES = {
    "repeats": (lambda x: x.exp().sin() + x.exp().sin(), 2),
    "pieces": (lambda x: x.max(0)[0] + x.max(0)[0], 3),
    "types": (lambda x: (x.int() * 1) + (x.int() * 1.0), 1),
    "zeros": (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), 0),
    "random": (lambda x: torch.rand_like(x) - torch.rand_like(x), 0),
    "results": (lambda x: (x.exp(), x.exp().view(-1)), 0),
    "write": (around_a_write, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_only_equal_values_merge(name):
    fn, merged = CASES[name]
    x = torch.rand(3, 3) + 1
    module = make_fx(fn, tracing_mode="fake")(x)
    before = len(module.graph.nodes)
    merge_duplicates(module.graph)
    module.recompile()
    assert before - len(module.graph.nodes) == merged
    results = [(torch.manual_seed(0), each(x.clone()))[1] for each in (module, fn)]
    torch.testing.assert_close(*results)
