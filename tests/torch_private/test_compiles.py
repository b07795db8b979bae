"""What cb assumes of Dynamo and AOTAutograd, and that its patches leave other backends alone."""

import contextlib
import dataclasses
import inspect
import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import output_graph
from torch._dynamo.backends.common import aot_autograd as stock_backend
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd import aot_autograd_result, graph_capture
from torch._subclasses.functional_tensor import FunctionalTensorMode

from compilebackend.torch_private import aot_autograd, autograd_cache, dynamo, flags

aten = torch.ops.aten


def during_backend(action, fn=lambda x: x + 1, **keywords):
    """`fn`, compiled by a backend that only calls `action`."""
    return torch.compile(fn, backend=lambda graph, inputs: (action(), graph.forward)[1], **keywords)


def test_a_backend_finds_the_fake_mode_and_its_guards():
    seen = []
    fn = lambda x: x + 1 if len(x) > 5 else x
    during_backend(lambda: seen.extend(map(str, dynamo.size_guards())), fn, dynamic=True)(torch.ones(9))
    assert any("> 5" in each for each in seen) and dynamo.fake_mode() is None


def test_an_added_guard_is_checked_on_each_call():
    state, compiles = [0], []
    guard = lambda: (compiles.append(1), dynamo.add_guard(lambda _, was=state[0]: state[0] == was, "same"))
    compiled = during_backend(guard)
    for state[0] in (0, 0, 1):
        compiled(torch.ones(1))
    assert len(compiles) == 2


def test_the_end_of_a_frame_runs_cleanup_hooks_and_callbacks():
    seen, config = [], torch._dynamo.config
    dynamo.after_each_frame(lambda _: seen.append(config.record_runtime_overhead))
    action = lambda: (dynamo.omit_profiler_marks(), seen.append(config.record_runtime_overhead))
    during_backend(action)(torch.ones(1))
    assert seen == [False, True]


def test_graph_breaks_are_listed_and_can_be_caused():
    fn = lambda x: (x + 1, torch._dynamo.graph_break(), x + 2)
    torch.compile(fn, backend="eager")(torch.ones(1))
    assert dynamo.resumed_breaks[0].reason and dynamo.resumed_breaks[0].user_stack
    with pytest.raises(torch._dynamo.exc.Unsupported, match="because"):
        dynamo.break_graph("op", "because")
    assert dynamo.is_steered_by(torch._dynamo.exc.RestartAnalysis()) and not dynamo.is_steered_by(KeyError())


def test_a_compiled_module_holds_its_original():
    assert dynamo.before_compile(torch.compile(module := torch.nn.ReLU(), backend="eager")) is module


def test_every_setting_that_is_read_or_patched_exists():
    for path in flags._FLAGS:
        operator.attrgetter(path)(torch)
    assert flags.tracing_state()
    with dynamo.configured(recompile_limit=1), dynamo.inductor_configured({"freezing": True}):
        assert aot_autograd.compiling_backwards_at_once()


@pytest.mark.parametrize("trains", [False, True])
def test_aot_autograd_tells_of_writes_views_and_saved_results(trains):
    seen = []

    def backend(graph, inputs):
        def compiler(module, fakes):
            facts = aot_autograd.facts()
            seen.extend((aot_autograd.layout_of_results(facts), aot_autograd.written_inputs(facts, 2)))
            seen.extend((aot_autograd.versions_to_advance(graph, 2), autograd_cache.lost_on_a_hit(2)))
            seen.append(autograd_cache.unusual_compile())
            return aot_autograd.boxed(lambda args: module(*args))

        return aot_autograd.trace(graph, inputs, compiler, cached=False)

    fn = (lambda x, y: (x.add_(1) * y, y.t())) if trains else (lambda x, y: x.add_(1) * y)
    torch.compile(fn, backend=backend)(torch.ones(2, 2), torch.ones(2, 2, requires_grad=trains))
    assert seen == [(2, {1}) if trains else (1, set()), {0}, None if trains else (0,), None, None]


def test_the_patched_functions_and_the_cache_entry_have_the_shape_that_cb_expects():
    names = lambda function: list(inspect.signature(function).parameters)
    assert {"compiler_fn", "one_graph"} <= set(names(output_graph.OutputGraph.__init__))
    assert names(FunctionalTensorMode.__torch_dispatch__)[1:] == ["func", "types", "args", "kwargs"]
    assert callable(graph_capture._create_graph)
    assert aten.upsample_bilinear2d.vec.py_kernels
    fields = {each.name for each in dataclasses.fields(aot_autograd_result.GenericAOTAutogradResult)}
    assert {
        *autograd_cache._UNUSED,
        "compiled_fw",
        "compiled_bw",
        "runtime_metadata",
        "guards_expr",
    } <= fields


def touched_by_each_patch(x):
    torch.rand(2)  # cb keeps an unused draw
    return F.interpolate(x.clone().addcmul_(x, x), scale_factor=2.0, mode="bilinear")


@contextlib.contextmanager
def unpatched():
    owners = [(FunctionalTensorMode, "__torch_dispatch__"), (graph_capture, "_create_graph")]
    kernels = aten.upsample_bilinear2d.vec.py_kernels
    with contextlib.ExitStack() as stack:
        for owner, name in owners:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        stock = {key: each.args[1] for key, each in kernels.items() if hasattr(each, "args")}
        stack.enter_context(mock.patch.dict(kernels, stock))
        stack.callback(clear := aten.upsample_bilinear2d.vec._dispatch_cache.clear)
        clear()
        yield


def test_another_backend_gets_the_graph_that_unpatched_torch_gives():
    x, codes = torch.ones(1, 1, 2, 2), []
    torch.compile(lambda x: x + 1, backend="cb")(x)
    other = stock_backend(fw_compiler=lambda module, _: (codes.append(module.code), module.forward)[1])
    for state in (contextlib.nullcontext(), unpatched()):
        torch.compiler.reset()
        with state:
            torch.compile(touched_by_each_patch, backend=other)(x)
    assert len(codes) == 2 and codes[0] == codes[1]


@pytest.mark.long
def test_inductor_still_fills_and_finds_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, fn, before = torch.randn(8, 8), lambda x: x @ x, counters["aot_autograd"]["autograd_cache_hit"]
    hits = []
    for backend in ("cb", "inductor", "inductor"):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(fn, backend=backend)(x), x @ x)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"] - before)
    assert hits == [0, 0, 1]
