import pytest

from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.products.product import Product
from compilebackend.cpu_kernels.routes import choice
from compilebackend.passes.lowering.ops import linear
from compilebackend.passes.products import route


def choose(monkeypatch, own):
    """As on a host where our routine, or else the library, multiplies everything."""
    features = frozenset(["avx2", "fma", "f16c"] if own else [])
    monkeypatch.setattr(choice, "this_host", lambda: Host("x86_64-linux-gnu", "znver3", features))


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    """Whatever this host would choose, and for sizes that are quick to test."""
    choose(monkeypatch, own=True)
    for module in (linear, route):
        monkeypatch.setattr(module, "is_small", lambda cx, a, b: 0 in (*a.shape, *b.shape))


def calls(seen):
    return [step for each in seen for step in each.graph.steps if step not in each.kernels]


def products(seen):
    """Asserts that nothing else is called."""
    targets = [call.target for call in calls(seen)]
    assert targets and all(isinstance(target, Product) for target in targets), targets
    return targets
