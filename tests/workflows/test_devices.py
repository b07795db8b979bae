"""Work goes to its tensors' device and the user's stream, and what cb cannot compile still runs."""

import collections
import contextlib
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

from compilebackend import devices, pipeline
from compilebackend.passes.diagnostics import CompilerWarning
from compilebackend.passes.regions import Unguarded
from compilebackend.program.writer import write_program
from tests.checking import check


@pytest.fixture
def streams_used(simulator, monkeypatch):
    """The stream of each piece of work that the host gives the device."""
    used, submit = [], simulator.stream.submit

    def spy(stream, work):
        used.append((work.name, stream or 0))
        submit(stream, work)

    monkeypatch.setattr(simulator.stream, "submit", spy)
    return used


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(CompilerWarning, match=pattern) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(each.category is CompilerWarning for each in caught) == 1


def test_each_call_runs_on_the_stream_that_is_current(streams_used):
    x = torch.randn(16, 16, device="cuda", requires_grad=True)
    compiled = torch.compile(lambda x: x.sin() * x, backend="cb")
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            streams_used.clear()
            torch.autograd.grad(compiled(x), x, x.detach())
            assert [on for name, on in streams_used if name.startswith("cb_")] == [stream.cuda_stream] * 2


streams_noted = []


@torch.library.custom_op("workflows::note_stream", mutates_args=())
def note_stream(x: torch.Tensor) -> torch.Tensor:
    streams_noted.append(torch.cuda.current_stream())
    return x.clone()


note_stream.register_fake(torch.empty_like)


def test_streams_chosen_inside_the_function_are_kept(cuda):
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), torch.randn(4, 4, device=cuda)

    def fn(x):
        first = note_stream(x.sin())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = note_stream(first.cos())
        torch.cuda.current_stream().wait_stream(side)
        return note_stream(first * second)

    expected = fn(x)
    streams_noted.clear()
    with warns_once("switches streams"):
        assert_close(torch.compile(fn, backend="cb")(x), expected)
    assert streams_noted == [main, side, main]


def test_a_program_for_the_second_gpu_never_names_the_first():
    """What can be checked with one GPU or none."""
    pytest.importorskip("triton")
    from compilebackend.tools.explain.retarget import plan_for

    (compiled,) = check(lambda x: (x.sin() @ x).softmax(0), torch.randn(32, 32))
    graph = plan_for(compiled, "sm_90", torch.device("cuda", 1)).graph
    source = write_program(graph, collections.defaultdict(object), Unguarded()).source
    assert "@on_device(1)" in source and "stream1 = raw_stream(1)" in source
    assert re.findall(r"cb_\w+\((\w+),", source) == ["stream1", "stream1"]


def test_a_device_with_no_code_generator_runs_through_aten_with_one_warning(monkeypatch):
    monkeypatch.setattr(devices, "_target", lambda *_: None)  # this machine has no such device
    fn = lambda x: (x.sin().t() @ x).softmax(0)[1:]
    x = torch.randn(5, 3, requires_grad=True)
    with warns_once("cpu tensors run as ATen calls"), pipeline.observing() as seen:
        result = torch.compile(fn, backend="cb")(x)
        assert_close(torch.autograd.grad(result[0, 1], x), torch.autograd.grad(fn(x)[0, 1], x))
    assert len(seen) == 2 and not any(each.kernels for each in seen)


def test_meta_tensors():
    result = torch.compile(lambda x: (x.sin() @ x).sum(0), backend="cb")(torch.empty(4, 4, device="meta"))
    assert result.is_meta and result.shape == (4,)


def test_jagged_tensors(seen):
    rows = [torch.randn(3, 4), torch.randn(2, 4)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
    fn = lambda x: torch.nn.functional.layer_norm(x.sin(), (4,)).values().exp()
    actual, expected = torch.compile(fn, backend="cb")(x), fn(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0].values() for each in (actual, expected)))
