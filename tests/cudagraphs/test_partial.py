"""The backend captures around what it cannot capture, and says what it left out."""

import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline
from compilebackend.cudagraphs.engine.skips import CaptureError, Reason
from tests.cudagraphs.conftest import compiled
from tests.cudagraphs.models import WARM, WIDTH, batch, close, grads, randn, twins

kept = []


@torch.library.custom_op("test_partial::keep", mutates_args=())
def keep(x: Tensor) -> Tensor:
    kept.append((x, x.cpu()))
    return x * x.sum().item()


keep.register_fake(lambda x: torch.empty_like(x))
keep.register_autograd(lambda ctx, grad: keep(grad))


def visits_the_cpu(x):
    return (x @ x.T).cpu().cumsum(0).cuda() @ x


def reads_a_number(x):
    y = x @ x.T
    number = y[0, 0].item()
    return (y + math.floor(number)).cumsum(0).cumsum(1)


def selects(x):
    y = x @ x.T
    return (y + y[y > 0].sum()) @ x


def calls_an_operator(x):
    return keep(x @ x.T) @ x


def branches(x):
    y = x @ x.T
    return torch.cond(y[0, 1] > 0, lambda y: y @ y, lambda y: y.t() @ y, (y,)) @ x


@pytest.mark.parametrize(
    ("function", "reasons", "replays"),
    [
        (visits_the_cpu, {Reason.HOST_WORK}, 2),
        (reads_a_number, {Reason.SYNC, Reason.DATA_DEPENDENT}, 2),
        (selects, {Reason.DATA_DEPENDENT}, 2),
        (calls_an_operator, {Reason.UNSAFE_OPERATOR}, 2),
        (branches, {Reason.SYNC}, 3),
    ],
)
def test_the_rest_is_captured(meter, function, reasons, replays):
    fast, inputs = compiled(function, fullgraph=True), [batch() for _ in range(2 * WARM)]
    close([fast(x) for x in inputs], [function(x) for x in inputs])
    assert meter.skips == {reason.value for reason in reasons}
    meter.reset()
    fast(inputs[0])
    assert (meter.replays, meter.captures) == (replays, 0)


def test_what_an_operator_keeps_is_not_overwritten(cuda):
    fast = compiled(calls_an_operator)
    kept.clear()
    for _ in range(WARM):
        fast(batch())
    close(*zip(*kept))


@pytest.mark.parametrize("between", [keep, lambda x: x.cpu().cuda()], ids=["operator", "cpu"])
def test_training_through_several_segments(meter, between):
    model, control = twins()
    step = lambda model, x: model(between(model(x)))
    fast = compiled(step)
    for _ in range(WARM):
        meter.reset()
        inputs = [batch(), batch()]
        for function, module in ((fast, model), (step, control)):
            for loss in [function(module, x).mean() for x in inputs]:
                loss.backward()
        close(grads(model), grads(control))
    assert (meter.replays, meter.captures) == (8, 0)


def test_one_buffer_is_mutated_on_both_sides_of_a_split(meter):
    def function(state, x):
        state.add_(x)
        pieces = torch.cat([state @ x.T, keep(x @ x.T) @ x @ x.T])
        state.mul_(0.5)
        return pieces, pieces[4:]

    fast, state = compiled(function), batch()
    expected = state.clone()
    for _ in range(WARM):
        x = batch()
        found = fast(state, x)
        close([found, state], [function(expected, x), expected])
        assert found[1].data_ptr() == found[0][4:].data_ptr()
    assert meter.replays


def test_independent_cpu_work_does_not_split(meter):
    def function(x, mask):
        y = x @ x.T @ x
        return (y @ (mask * 2).cuda()) @ x.T

    fast = compiled(function)
    for _ in range(WARM):
        meter.reset()
        x, mask = batch(), torch.randn(WIDTH, WIDTH)
        close(fast(x, mask), function(x, mask))
    assert meter.replays == 1


@pytest.mark.parametrize("make", [float, torch.tensor], ids=["float", "cpu_tensor"])
def test_changing_numbers_share_one_recording(meter, make):
    def function(x, scale, shift):
        return (x @ x.T @ x) * scale * 2 + shift

    fast, x = torch.compile(function, backend="cb", options={"cudagraphs": "strict"}, dynamic=True), batch()
    for call in range(WARM):
        numbers = make(call + 1.5), make(call / 4 + 0.25)
        close(fast(x, *numbers), function(x, *numbers))
    assert (meter.captures, meter.replays) == (1, WARM - 1)


def test_a_library_call_on_a_changing_number_is_left_out(meter):
    def function(x, scale):
        return torch.view_as_real(torch.view_as_complex((x @ x.T).view(4, 2, 2)) * scale).view(4, 4) @ x

    fast, x = compiled(function), batch()
    for call in range(WARM):
        scale = torch.tensor(call + 0.5)
        close(fast(x, scale), function(x, scale))
    assert meter.skips == {Reason.CHANGING_NUMBER.value} and meter.replays


def test_a_changing_integer_is_never_frozen(meter):
    def function(x, shift):
        return x @ x.T + shift

    fast, x = compiled(function, dynamic=True), batch()
    for shift in [2, 2, 2, 3, 3, 2]:
        close(fast(x, shift), function(x, shift))
    assert meter.captures == 2


def test_a_nested_region_joins_its_callers_graph(meter):
    layer = torch.compiler.nested_compile_region(lambda x: x @ x.t() @ x)
    function = lambda x: layer(layer(x))
    fast = compiled(function, fullgraph=True)
    for _ in range(WARM):
        meter.reset()
        x = batch() / 4
        close(fast(x), function(x))
    assert (meter.replays, meter.skips) == (1, set())


def test_a_view_beyond_an_inputs_elements_is_read_where_it_is(cuda):
    def function(x):
        return x.as_strided((4, WIDTH), (WIDTH, 1)) @ x.T

    fast = compiled(function)
    for _ in range(2 * WARM):
        x = randn(4, 2 * WIDTH)[:, ::2]
        close(fast(x), function(x))


def test_gradients_may_come_in_any_layout(meter):
    fast, weight = compiled(lambda x, weight: x @ weight), batch(WIDTH, requires_grad=True)
    x, zero = batch(WIDTH), torch._efficientzerotensor(WIDTH, WIDTH, device="cuda")
    for grad in [batch(WIDTH)] * WARM + [batch(WIDTH).T, zero, torch._neg_view(batch(WIDTH))]:
        close(torch.autograd.grad(fast(x, weight), weight, grad)[0], x.T @ grad.clone())
    assert meter.replays > WARM


def test_attention_with_dropout_finds_its_seed(meter):
    def function(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)

    fast, q = compiled(function), randn(1, 2, 8, 8, requires_grad=True)
    for call in range(WARM):
        results = []
        for each in (fast, function):
            torch.manual_seed(call)
            results.append(torch.autograd.grad(each(q).sum(), q))
        close(*results)
    assert meter.captures == 2


def test_recomputed_dropout_draws_the_same_numbers(meter):
    weight = batch(WIDTH, requires_grad=True)
    function = lambda x: checkpoint(lambda x: F.dropout(x @ weight) @ weight, x, use_reentrant=False)
    fast = compiled(function)
    for call in range(WARM):
        x, results = batch(), []
        for each in (fast, function):
            torch.manual_seed(call)
            results.append([torch.autograd.grad(each(x).sum(), weight), batch()])
        close(*results)
    assert meter.replays and meter.skips == {Reason.UNSAFE_OPERATOR.value}


def test_empty_tensors_pass_through_a_recording(meter):
    def function(x, nothing):
        return x @ x.T, nothing @ x.T, nothing.T @ nothing, nothing

    fast = compiled(function)
    for _ in range(WARM):
        x, nothing = batch(), batch(0)
        close(fast(x, nothing), function(x, nothing))
    assert meter.replays


def chain(x, links):
    for _ in range(links):
        x = x @ x
    return x


@pytest.mark.parametrize(
    ("width", "links", "skips"), [(128, 12, set()), (128, 2, {Reason.TOO_SMALL}), (2048, 12, {Reason.COPIES})]
)
def test_auto_captures_only_where_it_pays(meter, simulator, width, links, skips):
    fast = torch.compile(chain, backend="cb", dynamic=False)
    simulator.set_compute(False)
    try:
        for _ in range(2 * WARM):
            fast(torch.empty(width, width, device="cuda"), links)
    finally:
        simulator.set_compute(True)
    assert meter.skips == {reason.value for reason in skips} and bool(meter.replays) != bool(skips)


def test_auto_leaves_room_for_calls_that_are_not_captured(meter, monkeypatch):
    fast, x = torch.compile(chain, backend="cb"), torch.eye(128, device="cuda")
    before, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, total))
    # Nor is there room in the segments that earlier tests left partly used.
    monkeypatch.setattr(torch.cuda, "memory_allocated", torch.cuda.memory_reserved)
    for _ in range(WARM):
        close(fast(x, 12), x)
    assert (meter.replays, meter.skips) == (0, {Reason.OUT_OF_MEMORY.value})
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_strict_names_the_operator_and_the_line(cuda):
    fast = torch.compile(calls_an_operator, backend="cb", options={"cudagraphs": "strict"})
    line = f"test_partial.py:{calls_an_operator.__code__.co_firstlineno + 1}"
    with pytest.raises(CaptureError, match=f"not known to be safe.*keep.*{line}"):
        fast(batch())


def test_the_log_has_each_skip_and_capture(cuda, capsys):
    fast = torch.compile(calls_an_operator, backend="cb", options={"cudagraphs": "1", "log": "cudagraphs"})
    for _ in range(WARM):
        fast(batch())
    log = capsys.readouterr().err
    assert (log.count("not captured: operator not known to be safe"), log.count(": captured")) == (1, 2)


def test_a_stored_program_replays_and_reports(meter):
    with pipeline.observing() as seen:
        compiled(calls_an_operator)(batch())
    assert seen[0].capture.to_dict()["segments"] == [1, 1]
    meter.reset()
    call = pickle.loads(pickle.dumps(seen[0].program)).load()
    for _ in range(WARM):
        x = batch()
        close(call([x])[0], calls_an_operator(x))
    assert meter.captures == 2 and meter.skips == {Reason.UNSAFE_OPERATOR.value}


def test_an_uncaptured_segment_frees_its_activations_as_it_goes(cuda):
    def peak(cudagraphs):
        torch.compiler.reset()
        weights = [randn(64, 64, requires_grad=True) for _ in range(4)]
        options = {"cudagraphs": cudagraphs, "cudagraphs_max": 0}
        fast = torch.compile(lambda x, ws: x @ ws[0] @ ws[1] @ ws[2] @ ws[3], backend="cb", options=options)
        loss = fast(randn(64, 64), weights).sum()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss.backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak("1") == peak("0")


@pytest.mark.long
def test_a_cpu_program_imports_none_of_it():
    script = (
        "import sys, torch; torch.compile(torch.sin, backend='cb', mode='reduce-overhead')(torch.ones(3));"
        "assert not [name for name in sys.modules if name.startswith('compilebackend.cudagraphs')]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_that_returns_its_lengths_is_captured(meter, kind, dynamic):
    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(-x, x, x, is_causal=True).relu()

    fast = compiled(function, dynamic=dynamic)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kind)):
        for _ in range(WARM):
            meter.reset()
            x = torch.randn(2, 3, 4, 16, device="cuda", dtype=torch.float16, requires_grad=True)
            ours, eagers = ([y := f(x), *torch.autograd.grad(y, x, x.detach())] for f in (fast, function))
            torch.testing.assert_close(ours, eagers, atol=1e-2, rtol=1e-2)
    assert (meter.replays, meter.skips) == (2, set())
