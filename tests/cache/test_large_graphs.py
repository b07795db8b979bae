"""Graphs deeper and wider than Python's recursion limit."""

import sys

import pytest
import torch

from compilebackend.frontend.region_cache import region_key
from compilebackend.passes.context import Context
from compilebackend.pipeline import compile_region
from compilebackend.settings import Settings
from tests.cache.large_graphs import SHAPES, region_of


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("nodes", [1200, pytest.param(20_000, marks=pytest.mark.long)])
def test_it_compiles_and_runs(shape, nodes):
    region, settings = region_of(shape, nodes, rows=2, width=8), Settings(strict=True)
    inputs = [torch.randn(each.shape) / 8 for each in region.inputs]
    expected = region.module(*inputs)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)  # Python's default, which other code may have raised
    try:
        assert region_key(region, settings)
        compiled = compile_region(region, Context(settings))
        results = compiled.program.load()(inputs)
    finally:
        sys.setrecursionlimit(limit)
    assert not compiled.fallbacks
    torch.testing.assert_close(list(results), list(expected), rtol=1e-2, atol=1e-2)
