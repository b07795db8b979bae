"""Graphs leave alone what else uses the GPU: the user's graphs and streams, allocators and libraries."""

import gc
import os
import subprocess
import sys

import pytest
import torch

from compilebackend import graphed
from compilebackend.cudagraphs.engine import device
from compilebackend.torch_private import cuda as private_cuda
from tests.cudagraphs.conftest import compiled
from tests.cudagraphs.models import WARM, WIDTH, batch, close, grads, mlp, randn, twins, warm_up


def users_graph(function, stream=None):
    """Warmed up and captured on one stream, as torch's manual has it."""
    graph, stream = torch.cuda.CUDAGraph(), stream or torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def train_like_eager(fast, model, control):
    for _ in range(WARM + 1):
        x = batch()
        outputs = fast(x), control(x)
        (outputs[0].sum() + outputs[1].sum()).backward()
        close(*outputs)
        close(grads(model), grads(control))


def test_nothing_is_captured_while_caching_is_off(wrap, meter):
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        model, control = twins()
        train_like_eager(wrap(model), model, control)
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert not meter.captures and "allocator without pools" in meter.skips


@pytest.mark.long
@pytest.mark.parametrize(
    "setting", ["PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
)
def test_nothing_is_captured_with_an_allocator_that_has_no_pools(cuda, setting):
    script = f"""
import tests.conftest, compilebackend
from {__name__} import *
for wrap in graphed, compiled:
    model, control = twins()
    train_like_eager(wrap(model), model, control)
stats = compilebackend.stats()
assert stats["kernels"] and not stats["captures"] and stats["skips"]["allocator without pools"], stats
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | dict([setting.split("=")]), check=True)


def copy_late(simulator, tensors):
    """Copies made by a side stream that is far behind, and the values that they should get."""
    expected, side = [tensor.detach().cpu() for tensor in tensors], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    simulator.hold(side)
    with torch.cuda.stream(side):
        copies = [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        tensor.record_stream(side)
    return copies, expected


@pytest.mark.parametrize("through", ["hook", "node", "output"])
def test_a_replay_waits_for_a_recorded_stream(wrap, simulator, meter, through):
    model, saved = mlp(), []
    fast = wrap(model)

    def tensors():
        if through == "hook":
            with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
                fast(batch())
            return [saved.pop() for _ in range(len(saved))]
        output = fast(batch())
        return output.grad_fn.saved_tensors if through == "node" else [output]

    for _ in range(WARM - 1):
        fast(batch()) if through == "node" else tensors()
    meter.reset()
    copies, expected = copy_late(simulator, tensors())
    tensors()
    torch.cuda.synchronize()
    assert meter.replays == 2
    close(copies, expected)


def test_a_backward_does_not_overwrite_what_a_recorded_stream_reads(simulator):
    function = lambda x, w: (x @ w).sin()
    fast = torch.compile(function, backend="cb", options={"cudagraphs": "0"})
    output = fast(randn(256, 256), randn(256, 256, requires_grad=True))
    copies, expected = copy_late(simulator, output.grad_fn.saved_tensors)
    output.backward(torch.ones_like(output))
    torch.cuda.synchronize()
    close(copies, expected)


@pytest.fixture(params=["cleared", "kept"])
def workspaces(request, simulator, monkeypatch):
    """Both ways of providing a workspace. Torch 2.11 has only the second."""
    monkeypatch.setattr(device, "_devices", {})
    if request.param == "kept":
        monkeypatch.setattr(private_cuda, "clear_workspace", None)
    simulator.use_workspaces(True)
    yield
    simulator.use_workspaces(False)
    torch._C._cuda_clearCublasWorkspaces()


def test_the_users_graph_keeps_its_cublas_workspace(wrap, meter, workspaces):
    x, model = randn(WIDTH, WIDTH), mlp()
    graph, product = users_graph(lambda: x @ x)
    warm_up(wrap(model), model)
    assert meter.captures == 2
    torch.compiler.reset()
    gc.collect()
    graph.replay()
    close(product, x @ x)


def test_recordings_survive_the_clearing_of_workspaces(meter, workspaces):
    model, control = twins()
    fast = graphed(model)
    warm_up(fast, model)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    meter.reset()
    train_like_eager(fast, model, control)
    assert meter.replays == 2 * (WARM + 1)


def test_the_user_cannot_get_the_capture_stream(cuda):
    used = set()
    fast = graphed(lambda x: (used.add(torch.cuda.current_stream().cuda_stream), x + 1)[1])
    for _ in range(2 * WARM):
        fast(batch())
    assert len(used) == 2 and used.isdisjoint(torch.cuda.Stream().cuda_stream for _ in range(64))


@pytest.mark.parametrize("options", [{}, {"cudagraphs": "1"}, {"freeze": True}], ids=str)
@torch.no_grad()
def test_the_users_graph_outlives_a_reset(cuda, options):
    layer, x = torch.nn.Linear(WIDTH, WIDTH).cuda(), batch()
    function = lambda x: layer(x) * layer.bias.exp().sum() + torch.tensor([*range(100)], device=cuda)[:WIDTH]
    fast = torch.compile(function, backend="cb", options=options)
    graph, result = users_graph(lambda: fast(x))  # noqa: F821
    del fast
    torch.compiler.reset()
    gc.collect()
    x.normal_()
    graph.replay()
    close(result, function(x))


@pytest.mark.parametrize(
    "factor",
    [
        lambda a: torch.linalg.slogdet(a)[1],
        torch.linalg.det,
        lambda a: torch.linalg.inv_ex(a)[0],
        lambda a: torch.linalg.solve_ex(a, a)[0],
    ],
    ids=["slogdet", "det", "inv_ex", "solve_ex"],
)
def test_a_batched_factorisation_runs_between_segments(meter, factor):
    function = lambda a: factor(a @ a.mT + 1).tanh()
    fast = compiled(function)
    for _ in range(WARM):
        a = randn(3, 2, 2) / 8 + torch.eye(2, device="cuda")
        close(fast(a), function(a))
    assert (meter.captures, meter.skips) == (2, {"waits for the GPU"})


@pytest.mark.parametrize("inference", [False, True])
def test_graphed_captures_only_operators_known_to_be_safe(meter, inference):
    """The simulated device would capture this one, as CUDA does with work that it cannot see."""
    model = mlp().requires_grad_(False)
    with torch.inference_mode(inference):
        for function, replays in (lambda x: model(x).mode()[0], 0), (model, WARM - 2):
            fast = graphed(function)
            for _ in range(WARM):
                x = batch()
                close(fast(x), function(x))
            assert (meter.replays, meter.skips) == (replays, {"operator not known to be safe"})
