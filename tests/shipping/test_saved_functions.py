"""`aot_compile` and the files that it saves."""

import contextlib
import io
import pickle
import pickletools
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import compilebackend
from compilebackend.cache import environment, saved, sources
from compilebackend.passes import diagnostics
from compilebackend.passes.diagnostics import CompilerWarning
from tests.cache.test_restarts import Square
from tests.checking import _run

STORED = Path(__file__).with_name("format1.cbgraph")


def aot(fn, *args, **keywords):
    return torch.compile(fn, backend="cb", fullgraph=True, **keywords).aot_compile((args, {}))


@pytest.fixture
def ship(tmp_path):
    def ship(fn, *args, **keywords):
        aot(fn, *args, **keywords).save_compiled_function(str(tmp_path / "model"))
        torch.compiler.reset()
        return compilebackend.load_compiled(tmp_path / "model")

    return ship


@contextlib.contextmanager
def as_built():
    before = Counter(diagnostics.counters)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CompilerWarning)
        yield
    counts = diagnostics.counters - before
    assert counts["cache_hits"] == 1 and not counts["compiles"]


@contextlib.contextmanager
def built_again(why):
    before = Counter(diagnostics.counters)
    diagnostics.forget_warnings()
    with pytest.warns(CompilerWarning, match=f"compiling a saved graph again, since .*{why}"):
        yield
    assert (diagnostics.counters - before)["kernels"]
    assert not torch._dynamo.utils.graph_break_reasons


def agree(loaded, fn, *args):
    torch.testing.assert_close(_run(loaded, args, []), _run(fn, args, []), atol=1e-5, rtol=1e-5)


def on_another_version():
    return mock.patch.object(sources, "version", lambda: "another")


def layer(x, w):
    return F.gelu(F.layer_norm(x, (4,)) @ w)[..., 1:].to(torch.float64) * 0.1


def test_a_training_step_runs_as_it_was_built(ship, device):
    x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    loaded = ship(layer, x, w)
    with as_built():
        for _ in range(3):
            agree(loaded, layer, torch.randn_like(x).requires_grad_(), w)
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(x[:2], w)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loaded(x, w).sum(), x, create_graph=True)[0].sum().backward()


def mutation(x):
    return x.add_(1).t(), x * 2


@torch.inference_mode()
def in_inference_mode(x):
    return x + 1


def with_inference_mode(x):
    return in_inference_mode(x)


def dropout(x):
    return F.dropout(x, 0.5) * torch.tensor([1.0, 2.0, float("inf"), 4.0]).clamp(max=9)


def function(x):
    return Square.apply(x) + 1


def recomputed(x):
    return checkpoint(lambda a: F.dropout(a, 0.5).sin(), x, use_reentrant=False)


def branch(x):
    return torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a * 2, (x,))


def lower_precision(x):
    with torch.autocast("cpu"), torch.no_grad():
        return (x @ x.T).relu()


def island(x):
    y = x.round()  # so that bfloat16 is exact
    with torch.autocast("cpu"):
        low = y @ y.T
        with torch.autocast("cpu", enabled=False):
            high = y @ y.T + low
        again = high @ y
    return low, high, again, y @ y.T


@pytest.mark.parametrize(
    "fn", [mutation, with_inference_mode, dropout, function, recomputed, branch, lower_precision, island]
)
def test_a_graph_runs_as_built_and_on_another_version(ship, tmp_path, fn):
    x = torch.randn(3, 4, requires_grad=fn in (dropout, function, recomputed))
    loaded = ship(fn, x)
    with as_built():
        agree(loaded, fn, x)
        agree(loaded, fn, x)
    with on_another_version(), built_again("version of cb"):
        agree(compilebackend.load_compiled(tmp_path / "model"), fn, x)


def test_symbolic_sizes_serve_other_sizes(ship, tmp_path):
    x, w = torch.randn(5, 4), torch.randn(4, 4)
    torch._dynamo.mark_dynamic(x, 0)
    loaded = ship(layer, x, w)
    with as_built():
        agree(loaded, layer, torch.randn(9, 4), w)
    with on_another_version(), built_again("version"):
        loaded = compilebackend.load_compiled(tmp_path / "model")
        agree(loaded, layer, torch.randn(7, 4), w)
        agree(loaded, layer, torch.randn(3, 4), w)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


@torch.no_grad()
def test_a_module_brings_its_own_weights(ship):
    x, other = torch.randn(3, 4), Model()
    loaded = ship(Model.forward, Model(), x)
    with as_built():
        torch.testing.assert_close(loaded(other, x), other(x))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="GuardManager check failed"):
        loaded(other, x)


def test_another_processor_never_loads_the_machine_code(ship, device):
    x = torch.randn(4, 4, device=device)
    with mock.patch.object(environment, "hardware", lambda device: "one with more instructions"):
        loaded = ship(layer, x, x + 1)
    with built_again("processor or GPU"), mock.patch("compilebackend.frontend.shipping._as_built") as load:
        agree(loaded, layer, x, x + 1)
    assert not load.called


def accumulate(total, x):
    total += 1
    return total + x


def test_overlapping_inputs_are_noticed_on_the_first_call(ship):
    loaded = ship(accumulate, torch.zeros(4), torch.zeros(4))
    ours, theirs = torch.arange(5.0), torch.arange(5.0)
    with pytest.warns(CompilerWarning, match="overlap"):
        torch.testing.assert_close(loaded(ours[:4], ours[1:]), accumulate(theirs[:4], theirs[1:]))


def through_data(x):
    x.data.mul_(2)
    return x + 1


def test_a_graph_may_be_saved_without_its_kernels(ship):
    with pytest.warns(CompilerWarning, match="saved without its kernels, since it writes"):
        loaded = ship(through_data, torch.ones(3))
    with built_again("without its kernels"):
        agree(loaded, through_data, torch.ones(3))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    local = torch.compiler.allow_in_graph(lambda x: x + 1)
    compiled = aot(lambda x: local(x) * 2, torch.ones(3))
    assert compiled(torch.ones(3)).tolist() == [4, 4, 4]
    (file := tmp_path / "model").write_bytes(b"old")
    with pytest.raises(RuntimeError, match=r"cannot be saved, since it refers to .*lambda"):
        compiled.save_compiled_function(str(file))
    assert file.read_bytes() == b"old" and list(tmp_path.iterdir()) == [file]


def test_a_file_names_only_the_public_loader_and_tells_when_it_is_not_whole(tmp_path):
    data = (
        aot(mutation, torch.ones(2, 2))
        .save_compiled_function(str(file := tmp_path / "model"))
        .serialized_data
    )
    pickled = data[data.index(pickle.PROTO) :]  # after the header of torch 2.15
    words = {str(word) for _, word, _ in pickletools.genops(pickled)}
    assert {word for word in words if word.startswith("compilebackend")} == {"compilebackend"}
    torch.save(torch.ones(3), archive := io.BytesIO())
    for content in (
        b"",
        data[:9],
        data[: len(data) // 2],
        data[:-1],
        b"hello",
        archive.getvalue(),
        pickle.dumps({}),
    ):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, or was not written by"):
            compilebackend.load_compiled(file)
    at = data.index(saved.MAGIC) + 80
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with file.open("rb") as opened, pytest.raises(ValueError, match="damaged"):
        torch.compiler.load_compiled_function(opened)


def test_every_release_opens_the_stored_graph():
    """Never write this file again. A new format gets another beside it."""
    x, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    loaded = compilebackend.load_graph(STORED.read_bytes())
    with built_again("version of cb"):
        agree(loaded, layer, x, w)


def test_what_is_not_a_whole_graph_is_refused():
    data = STORED.read_bytes()
    newer = data[:8] + (saved.VERSION + 1).to_bytes(4, "big") + data[12:]
    cases = [
        (data[:-1], "truncated"),
        (data[:20], "truncated"),
        (b"PK" * 99, "not a graph"),
        (newer, "Upgrade cb"),
    ]
    for content, message in cases:
        with pytest.raises(ValueError, match=message):
            compilebackend.load_graph(content)


@pytest.mark.long
def test_a_new_process_runs_a_file_without_the_compiler(tmp_path):
    x = torch.ones(4, 4)
    aot(layer, x, x + 1).save_compiled_function(str(tmp_path / "model"))
    script = f"""if True:
        import tests.conftest  # the same devices
        import sys, torch, torch.nn.functional as F
        torch.set_num_threads({torch.get_num_threads()})
        loaded = torch.compiler.load_compiled_function(open({str(tmp_path / "model")!r}, "rb"))
        x = torch.randn(4, 4)
        expected = F.gelu(F.layer_norm(x, (4,)) @ (x + 1))[:, 1:].double() * 0.1
        torch.testing.assert_close(loaded(x, x + 1), expected, atol=1e-5, rtol=1e-5)
        assert "compilebackend.pipeline" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
