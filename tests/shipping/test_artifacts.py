"""`save_cache_artifacts`, and Dynamo's `caching_precompile`."""

import pytest
import torch
from torch._dynamo.precompile_context import PrecompileContext
from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

from compilebackend.passes import memo
from tests.cache.restarts import restart
from tests.shipping.test_saved_functions import agree, as_built, built_again, layer, on_another_version


@pytest.fixture
def another_machine(tmp_path, monkeypatch):
    def move(name):
        torch.compiler.reset()
        CacheArtifactManager.clear()
        PrecompileContext.clear()
        monkeypatch.setitem(memo.held, "kernel", {})
        for variable in ("CB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            monkeypatch.setenv(variable, str(tmp_path / name))

    move("first")
    yield move
    move("last")


@pytest.mark.long  # torch's loader imports much of Inductor
def test_cache_artifacts_carry_a_graph_to_empty_caches(another_machine, device):
    args = [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2)]
    assert restart(layer, *args) == "compiled"
    for name in ("second", "third"):  # what a process found, it passes on
        blob, info = torch.compiler.save_cache_artifacts()
        # So the loader need not have imported cb.
        assert all(
            CacheArtifactFactory._artifact_types[kind].__module__.startswith("torch.")
            for kind in info.artifacts
        )
        another_machine(name)
        assert torch.compiler.load_cache_artifacts(blob)
        assert restart(layer, *args) == "graph"


@torch._dynamo.config.patch(caching_precompile=True)
def test_caching_precompile_skips_dynamo_too(another_machine, device):
    args = [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2)]
    agree(torch.compile(layer, backend="cb"), layer, *args)
    blob, _ = torch.compiler.save_cache_artifacts()
    another_machine("second")
    torch.compiler.load_cache_artifacts(blob)
    compiled = torch.compile(layer, backend="cb")
    with as_built(), torch.compiler.set_stance("fail_on_recompile"):
        agree(compiled, layer, *args)
    torch.compiler.reset()
    with on_another_version(), built_again("version"):
        agree(torch.compile(layer, backend="cb"), layer, *args)
