"""What a restart finds in the cache, and that it gives eager's results."""

import copy
import gc
import os
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline, stats
from compilebackend.cache import sources
from compilebackend.cache.fingerprint import Fingerprint
from compilebackend.passes import diagnostics, memo
from compilebackend.passes.diagnostics import CompilerWarning
from compilebackend.program.program import Program
from tests.cache.restarts import restart, store


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def increment(x):
    return x + 1


def test_training_skips_tracing_and_uses_the_new_weights(device):
    make = lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    assert restart(make(), leaf(3, 4, device=device)) == "compiled"
    x = leaf(3, 4, device=device)
    assert restart(make(), x, then=[(x,)] * 3) == "graph"


FUNCTIONS = {
    "mutation": (lambda x: x.add_(1) * 2, False),
    "view": (lambda x: (x.t(), x + 1), True),
    "constant": (lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]), True),
    "cond": (lambda x: torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a * 2, (x,)), False),
    "dropout": (lambda x: F.dropout(x, 0.5) + 1, True),
    "function": (lambda x: Square.apply(x) + 1, True),
    "checkpoint": (lambda x: checkpoint(lambda a: a * a, x, use_reentrant=False), True),
    "vmap": (torch.vmap(lambda row: row.sum()), False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_whole_graph_comes_back(name):
    fn, trains = FUNCTIONS[name]
    x = torch.randn(3, 4, requires_grad=trains)
    assert [restart(lambda x: fn(x), x, then=[(x,)]) for _ in range(2)] == ["compiled", "graph"]


def test_operators_with_effects_are_traced_again_and_still_have_them(capfd):
    def talk(x):
        torch.ops.aten._print("hello")
        return x + 1

    assert [restart(talk, torch.randn(4)) for _ in range(2)] == ["compiled", "regions"]
    assert capfd.readouterr().out.count("hello") == 4


def test_a_subclass_is_traced_again():
    x = TwoTensor(torch.randn(4), torch.randn(4))
    for hits in (0, 1):
        torch.compiler.reset()
        before = stats()["cache_hits"]
        result = torch.compile(increment, backend="cb")(x)
        torch.testing.assert_close((result.a, result.b), (x.a + 1, x.b + 1))
        assert stats()["cache_hits"] - before == hits
    assert "graph" not in store().usage()


def test_a_forward_whose_backward_never_runs_is_kept():
    x = leaf(4)
    for compiles in (1, 0):
        torch.compiler.reset()
        before = stats()["compiles"]
        torch.testing.assert_close(torch.compile(lambda x: x * x, backend="cb")(x), x * x)
        assert stats()["compiles"] - before == compiles


def test_a_cached_backward_allows_retain_graph():
    fn, x = lambda x: (x @ x @ x).sum(), leaf(128, 128)
    assert restart(fn, x, atol=1e-2, rtol=1e-3) == "compiled"
    torch.compiler.reset()
    before = stats()["compiles"]
    loss = torch.compile(fn, backend="cb", dynamic=False)(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert stats()["compiles"] == before


def test_compiled_autograd_finds_the_backward_of_a_cached_graph():
    fn, x = lambda x: (x * x).sum(), leaf(4)
    restart(fn, x)
    torch.compiler.reset()
    before = stats()["cache_hits"]
    loss = torch.compile(fn, backend="cb", dynamic=False)(x)
    assert stats()["cache_hits"] == before + 1
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="cb")):
        loss.backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_a_fault_in_making_a_key_costs_only_the_cache(monkeypatch):
    monkeypatch.setattr(Fingerprint, "digest", lambda self: 1 / 0)
    assert [restart(lambda x: x * x, leaf(4)) for _ in range(2)] == ["compiled"] * 2


def test_symbolic_sizes_serve_a_restart_at_a_similar_size():
    fn = lambda x: (x * x).sum(1)
    assert restart(fn, leaf(9, 3), dynamic=True) == "compiled"
    assert restart(fn, leaf(12, 3), then=[(leaf(70, 5),)], dynamic=True) == "graph"
    assert restart(fn, leaf(900, 3), dynamic=True) == "compiled"


def test_guards_on_symbolic_sizes_come_back():
    """Only the backward's trace asks whether the rows outnumber the columns."""
    fn = lambda x: torch.linalg.qr(x)[1].square().sum()
    tall, wide = (leaf(*shape).double().detach().requires_grad_() for shape in ((5, 3), (3, 5)))
    assert restart(fn, tall, dynamic=True) == "compiled"
    assert restart(fn, tall, then=[(wide,)], dynamic=True) == "compiled"
    assert restart(fn, wide, then=[(tall,)], dynamic=True) != "compiled"


def test_kernels_are_shared_between_graphs(device):
    x = torch.randn(41, device=device)
    memo.held["kernel"].clear()
    restart(lambda x: x * 41, x)
    memo.held["kernel"].clear()
    before = stats()["kernels_compiled"]
    assert restart(lambda x: (x * 41, x.view(1, 41)), x) == "compiled"
    assert stats()["kernels_compiled"] == before


def test_a_copied_cache_hits_without_tritons_own(device, tmp_path, monkeypatch):
    x = torch.randn(4, device=device)
    restart(increment, x)
    shutil.move(os.environ["CB_CACHE_DIR"], tmp_path / "copy")
    monkeypatch.setenv("CB_CACHE_DIR", str(tmp_path / "copy"))
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "empty"))
    assert restart(increment, x) == "graph"


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_damaged_entries_are_replaced(damage):
    fn, x = lambda x: x * x, leaf(4)
    restart(fn, x)
    for path in store().path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [restart(fn, x) for _ in range(2)] == ["compiled", "graph"]


def test_an_entry_that_cannot_be_unpickled_is_replaced():
    x = torch.randn(4)
    restart(increment, x)
    (path,) = store().path.glob("*.graph")
    store().write("graph", path.stem, b"cno_such_module\nname\n.")
    assert [restart(increment, x) for _ in range(2)] == ["compiled", "graph"]


def test_an_entry_that_cannot_be_loaded_is_compiled_again(monkeypatch):
    x, stock, failures = torch.randn(4), Program.load, [OSError("no such symbol")]
    restart(increment, x)

    def load(program):
        if failures:
            raise failures.pop()
        return stock(program)

    monkeypatch.setattr(Program, "load", load)
    assert restart(increment, x) == "compiled" and not failures


def test_an_unwritable_cache_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(CompilerWarning, match="cannot be written") as caught:
        results = [restart(increment, leaf(4), options={"cache_dir": tmp_path / "file"}) for _ in range(2)]
    assert results == ["compiled"] * 2 and sum(each.category is CompilerWarning for each in caught) == 1


@pytest.mark.parametrize("option", ["cache", "verify", "dump", "log", "freeze"])
def test_settings_that_a_hit_would_defeat_bypass_it(option, tmp_path):
    options = {option: {"cache": 0, "dump": tmp_path, "log": "fusion"}.get(option, 1)}
    x = torch.randn(4)
    restart(increment, x)
    assert [restart(increment, x, options=options) for _ in range(2)] == ["compiled"] * 2


def test_it_writes_nothing_when_off():
    restart(increment, torch.randn(7), options={"cache": 0})
    with torch.compiler.config.patch(force_disable_caches=True):
        restart(increment, torch.randn(9))
    assert not store().path.exists()


def test_an_observer_sees_every_compile():
    x = torch.randn(4)
    restart(increment, x)
    with pipeline.observing() as seen:
        restart(increment, x)
    assert len(seen) == 1


def test_the_log_tells_hits_and_times(capsys):
    for _ in range(2):
        restart(increment, torch.randn(4), options={"log": "cache,time"})
    log = capsys.readouterr().err
    assert log.count("graph miss") == log.count("graph hit") == log.count("[cb time] schedule") == 1


def test_a_region_that_recovered_from_an_error_is_not_kept(monkeypatch):
    from compilebackend.passes.lowering import graph

    x, options = torch.randn(4), {"strict": 0}
    with monkeypatch.context() as patch, pytest.warns(CompilerWarning, match="internal error"):
        patch.setattr(graph, "lower_operator", lambda *args: 1 / 0)
        restart(increment, x, options=options)
    assert restart(increment, x, options=options) == "compiled"


def test_nothing_is_kept_or_found_once_the_source_is_edited(tmp_path, monkeypatch):
    x = torch.randn(4)
    restart(increment, x)
    kept = store().usage()
    (tmp_path / "edited.py").touch()
    monkeypatch.setattr(diagnostics, "IMPORTED_AT", 1.0)
    monkeypatch.setattr(sources, "_files", lambda: {"edited.py": tmp_path / "edited.py"})
    assert restart(increment, x) == restart(lambda x: x - 1, x) == "compiled"
    assert store().usage() == kept


def test_it_keeps_no_input_alive():
    model = nn.Linear(4, 4)
    for _ in range(2):
        torch.compiler.reset()
        compiled, x = torch.compile(copy.deepcopy(model), backend="cb"), torch.randn(3, 4)
        compiled(x).sum().backward()
        reference = weakref.ref(x)
        del x
        gc.collect()
        assert reference() is None
