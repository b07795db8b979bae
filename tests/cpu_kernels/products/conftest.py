import pytest

from compilebackend.cpu_kernels.products.product import Product
from compilebackend.cpu_kernels.routes import choice as library_choice
from compilebackend.cpu_kernels.routes.choice import Multiplier
from compilebackend.passes import memo
from compilebackend.passes.lowering.ops import linear
from compilebackend.passes.products import route


def measure_as(monkeypatch, multiplier):
    """As if the measurement had chosen it. Call it before the test compiles anything."""
    monkeypatch.setitem(memo.held, "tuning", {})
    monkeypatch.setattr(library_choice, "_measure", lambda onednn: multiplier)


@pytest.fixture(autouse=True)
def own_products(monkeypatch):
    """Whatever this host would choose, and for sizes that are quick to test."""
    measure_as(monkeypatch, Multiplier.OWN)
    monkeypatch.setattr(library_choice, "_NATIVE", {dtype: set() for dtype in library_choice._NATIVE})
    for module in (linear, route):
        monkeypatch.setattr(module, "is_small", lambda cx, a, b: 0 in (*a.shape, *b.shape))


def calls(seen):
    return [step for each in seen for step in each.graph.steps if step not in each.kernels]


def products(seen):
    """Asserts that nothing else is called."""
    targets = [call.target for call in calls(seen)]
    assert targets and all(isinstance(target, Product) for target in targets), targets
    return targets
