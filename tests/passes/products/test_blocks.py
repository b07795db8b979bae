"""Wide products run in blocks with all that reads them, and give eager's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from compilebackend import pipeline
from compilebackend.cpu_kernels.runtime.runs import LoadedRun
from compilebackend.passes.ir.blocks import Blocks
from compilebackend.passes.ir.steps import Call
from compilebackend.passes.ir.tiles import Tile
from compilebackend.program import blocks
from tests.checking import check
from tests.cpu_kernels.compiled import threads

LENGTH, LOWEST = 112, torch.finfo(torch.float32).min
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def loops(compiled):
    """Over blocks: the host's on a CPU, and those within kernels on a GPU."""
    calls = [step for step in compiled.graph.steps if isinstance(getattr(step, "target", None), Blocks)]
    on_gpu = any(kernel.device.type == "cuda" for kernel in compiled.kernels)
    return [k.nests[0] for k in compiled.kernels if isinstance(k.nests[0], Tile)] if on_gpu else calls


def on_both(cases, quick=()):
    """Triton takes seconds for each case."""
    slow = lambda case: [] if case in quick else pytest.mark.long
    on_gpu = [pytest.param("cuda", case, marks=slow(case)) for case in cases if case != "library"]
    return pytest.mark.parametrize(
        ("device", "case"), [("cpu", case) for case in cases] + on_gpu, indirect=["device"]
    )


def largest(compiled):
    made = [
        b for step in compiled.graph.steps for b in (step.produces if isinstance(step, Call) else step.writes)
    ]
    return max(buffer.bytes_hint for buffer in made)


def skips(compiled):
    return all(each.visible if isinstance(each, Tile) else each.args[2] for each in loops(compiled))


def offsets(q):
    at = torch.arange(q.shape[-2], device=q.device)
    return at[:, None] - at


def capped_window(q, k, v, table):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    scores = 30 * torch.tanh(q @ k.mT / 90)
    return scores.masked_fill((offsets(q) < 0) | (offsets(q) >= 20), -math.inf).softmax(-1) @ v


def alibi(q, k, v, table):
    scores = q @ k.mT / 3 - table.detach()[:, :1, None].abs() * offsets(q)
    return torch.where(offsets(q) >= 0, scores, -math.inf).softmax(-1) @ v


def added_mask(q, k, v, table):
    return (q @ k.mT / 3 + torch.where(offsets(q) >= 0, 0.0, LOWEST)).softmax(-1) @ v


def learned_offsets(q, k, v, table):
    return (q @ k.mT / 3 + table[:, offsets(q).clamp(-4, 4) + 4]).softmax(-1) @ v


def sinks(q, k, v, table):
    sink = table[None, :, :1, None].expand(len(q), -1, q.shape[2], 1)
    return torch.cat([q @ k.mT / 3, sink], -1).softmax(-1)[..., :-1] @ v


def retention(q, k, v, table):
    return (q @ k.mT * torch.where(offsets(q) >= 0, 0.9 ** offsets(q).clamp(min=0), 0)) @ v


# The formula, and whether hidden columns are skipped.
ATTENTIONS = {
    "plain": (lambda q, k, v, table: (q @ k.mT / 3).softmax(-1) @ v, False),
    "capped window": (capped_window, True),
    "alibi": (alibi, True),
    "added mask": (added_mask, True),
    "learned offsets": (learned_offsets, False),
    "sinks": (sinks, False),
    "sigmoid": (lambda q, k, v, table: torch.sigmoid(q @ k.mT / 3 - 2).tril() @ v, True),
    "retention": (retention, True),
    "library": (lambda q, k, v, table: F.scaled_dot_product_attention(q, k, v, is_causal=True), True),
}


def heads(length=LENGTH, grad=True, device="cpu"):
    return [
        torch.randn(shape, requires_grad=grad, device=device) for shape in [*[(2, 4, length, 8)] * 3, (4, 9)]
    ]


@on_both(ATTENTIONS, quick=["capped window"])
def test_the_scores_never_reach_memory(device, case, monkeypatch):
    fn, hides = ATTENTIONS[case]
    if hides:
        monkeypatch.delattr(blocks, "every_block")
    for compiled in check(fn, *heads(device=device), **CLOSE):
        assert loops(compiled) and largest(compiled) < LENGTH * LENGTH * 4
        assert skips(compiled) == hides


@pytest.mark.parametrize("case", ["alibi", "learned offsets"])
def test_threads_take_whole_blocks_and_change_no_bit(case, monkeypatch):
    fn, args, apart, usual = ATTENTIONS[case][0], heads(), [], LoadedRun.schedule
    monkeypatch.setattr(LoadedRun, "schedule", lambda *call: apart.extend(call[3:]) or usual(*call))

    def step(f, count):
        with threads(count):
            return (y := f(*args)), *torch.autograd.grad(y.square().sum(), args, materialize_grads=True)

    first, *others = (step(torch.compile(fn, backend="cb"), count) for count in (1, 2, 4, 64))
    torch.testing.assert_close(first, step(fn, 1), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(others, [first] * 3, atol=0, rtol=0)
    assert {*apart} == {False, True}


@on_both(["alibi", "library"])
def test_one_compile_serves_every_length(device, case):
    fn = ATTENTIONS[case][0]
    assert all(loops(each) for each in check(fn, *heads(device=device), dynamic=True, **CLOSE))
    compiled = torch.compile(fn, backend="cb", dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (5, 33, 200):
            args = heads(length, device=device)
            got, want = (
                (y, torch.autograd.grad(y.square().sum(), args[:3])) for y in (compiled(*args), fn(*args))
            )
            torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


@on_both([-math.inf, -1e9, LOWEST])
def test_skipping_keeps_eagers_answer_for_any_operands(device, case):
    fn = lambda q, k, v, mask: (q @ k.mT * 0.35).masked_fill(mask, case).softmax(-1) @ v
    compiled = torch.compile(fn, backend="cb")
    oddities = [
        (0, (0, 0, 0, 0), 1.0),
        (1, (0, 0, -1, 0), math.nan),
        (1, (0, 1, 3, 0), -math.inf),
        (0, (1, 0, 7, 2), math.inf),
        (2, (0, 0, -1, 0), math.nan),
        (0, (0, 0, 0), -1e12),
        (3, slice(5), True),
        (3, slice(40, 100), True),
        (4, (0, 0, 3, 1), math.inf),
    ]
    for position, place, value in oddities:
        q, k, v, grad = torch.randn(4, 2, 2, LENGTH, 8, device=device).clone().unbind()
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
        (q, k, v, mask, grad)[position][place] = value
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        got, want = (
            (y, torch.autograd.grad(y, leaves, grad)) for y in (f(*leaves, mask) for f in (compiled, fn))
        )
        torch.testing.assert_close(got, want, equal_nan=True, **CLOSE, msg=f"{value} at {position, place}")


def test_dropout_keeps_only_its_mask():
    fn = lambda q, k, v, _: F.dropout((q @ k.mT / 3).softmax(-1), 0.25) @ v
    for compiled in check(fn, *heads(), fallbacks=["native_dropout"], **CLOSE):
        assert loops(compiled) and largest(compiled) <= 8 * LENGTH * LENGTH


REDUCTIONS = {
    "nearest": (lambda x, c: (c.square().sum(1) - 2 * x @ c.T).amin(1), (300, 8), (100, 8)),
    "which": (lambda x, c: (c.square().sum(1) - 2 * x @ c.T).argmin(1), (300, 8), (100, 8)),
    "columns": (lambda x, c: (x @ c.T).logsumexp(0), (300, 8), (100, 8)),
    "both ways": (lambda x, c: [(x @ c.T).exp().sum(dim) for dim in (0, 1)], (300, 8), (100, 8)),
    "late": (lambda q, p: torch.einsum("qid,pjd->qpij", q, p).amax(-1).sum(-1), (4, 8, 8), (30, 18, 8)),
    "regression": (lambda x, y: (x @ y.T / 8).exp() @ y, (300, 8), (100, 8)),
}


@on_both(REDUCTIONS, quick=["which", "late"])
def test_a_reduction_over_a_product_never_stores_it(device, case):
    fn, *shapes = REDUCTIONS[case]
    (compiled,) = check(fn, *(torch.randn(shape, device=device) for shape in shapes), **CLOSE)
    assert loops(compiled) and largest(compiled) < 20_000


LOSSES = {
    "plain": lambda z, y, w: F.cross_entropy(z, y),
    "smoothed and weighted": lambda z, y, w: F.cross_entropy(z, y, w, label_smoothing=0.1, ignore_index=3),
    "capped": lambda z, y, w: F.cross_entropy(5 * torch.tanh(z / 5), y, reduction="none"),
    "log-probabilities": lambda z, y, w: z.log_softmax(-1).gather(1, y[:, None]),
}


@on_both(LOSSES)
def test_a_loss_never_holds_all_the_logits(device, case):
    fn = lambda x, w, b, *rest: LOSSES[case](F.linear(x, w, b).flatten(0, 1).float(), *rest)
    operands = [
        torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 50, 8), (300, 8), (300,))
    ]
    labels, weights = torch.randint(5, (100,), device=device), torch.rand(300, device=device)
    for compiled in check(fn, *operands, labels, weights, **CLOSE):
        assert loops(compiled) and largest(compiled) < 100 * 300


def test_scores_that_are_returned_are_stored_and_right():
    def fn(q, k, v, _):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert not loops(check(fn, *heads(), **CLOSE)[0])


def test_a_column_that_no_row_sees_has_the_fill_as_its_peak():
    fn = lambda q, k, *_: (q @ k.mT).masked_fill((offsets(q) < 0) | (offsets(q)[0] <= -48), -1e9).amax(-2)
    (compiled,) = check(fn, *heads(grad=False), **CLOSE)
    assert loops(compiled) and not skips(compiled)


def test_a_result_with_every_row_and_column_is_written_where_it_is_hidden():
    def fn(q, k, *_):
        scores = q @ k.mT
        shifted = scores.tril().sum(-1, keepdim=True) + offsets(q)
        return shifted, (scores * shifted).tril().sum(-1)

    assert loops(check(fn, *heads(grad=False), atol=1e-2, rtol=1e-3)[0])


def test_a_peak_and_its_weights_see_the_same_rounding_of_a_score():
    fn = lambda q, k, v: (q @ k.mT).masked_fill(offsets(q) < 0, -1e4).softmax(-1) @ v
    q, k = torch.full((96, 8), 0.875), torch.zeros(96, 8)
    k[0] = 3.5625  # its scores lie half way between two numbers, and far above the others
    check(fn, *(x.bfloat16() for x in (q, k, torch.ones(96, 3))))


def test_the_backward_finds_the_logits_that_the_forward_did_in_half_precision():
    fn = lambda x, w, b, y: F.cross_entropy((x @ w.T + b)[:-1], y[1:], reduction="sum")
    x, w = torch.full((258, 8), 0.875), torch.zeros(64, 8)
    w[0] = 3.5625  # its logits lie half way between two numbers, and far above the others
    operands = (each.bfloat16().requires_grad_() for each in (x, w, torch.full((64,), 0.03)))
    assert any(map(loops, check(fn, *operands, torch.ones(258, dtype=torch.int64), atol=0.01, rtol=0.02)))


def test_a_sum_over_the_batch_in_blocks_of_one_matrix():
    def fn(q, k):
        weights = (q @ k.mT).sigmoid()
        return weights.sum(-1), weights.sum((0, 1))

    (compiled,) = check(fn, *(torch.randn(3, 6, 128, 8) for _ in range(2)), **CLOSE)
    assert loops(compiled)[0].args[0][0] == (18, 1)


def test_a_window_may_come_from_a_float_in_a_tensor():
    def fn(q, k, v, table, share):
        far = offsets(q).abs() > int(share.item() * LENGTH)
        return (q @ k.mT).masked_fill(far, -math.inf).softmax(-1) @ v

    (compiled,) = check(fn, *heads(grad=False), torch.tensor(0.3), fallbacks=["_local_scalar_dense"], **CLOSE)
    assert loops(compiled)


def test_blocks_stay_small_when_a_length_outgrows_the_first_one(monkeypatch):
    fn = lambda x: (x @ x.T).softmax(-1) @ x
    compiled, short, long = torch.compile(fn, backend="cb"), torch.randn(6, 4), torch.randn(1000, 4)
    torch._dynamo.mark_dynamic(short, 0)
    compiled(short)
    seen, every_block = [], blocks.every_block
    monkeypatch.setattr(blocks, "every_block", lambda spans: seen.extend(spans[0]) or every_block(spans))
    torch.testing.assert_close(compiled(long), fn(long), **CLOSE)
    assert max(rows for _, rows in seen) == 32


def test_the_librarys_attention_never_stores_scores_that_grow_far_beyond_its_operands():
    q, cache = torch.randn(1, 1, 6, 16), torch.randn(1, 1, 512, 16)
    compiled = torch.compile(lambda q, k: F.scaled_dot_product_attention(q, k, k), backend="cb")
    torch._dynamo.mark_dynamic(q, 2)
    with pipeline.observing() as seen:
        torch.testing.assert_close(compiled(q, cache), F.scaled_dot_product_attention(q, cache, cache))
    assert largest(seen[0]) < 6 * 512 * 4


def test_the_librarys_causal_attention_ignores_the_far_end_of_a_cache():
    q, k, v = (torch.randn(1, 2, length, 16) for length in (40, 600, 600))
    v[:, :, 512:] = math.nan
    fn = lambda *args: F.scaled_dot_product_attention(*args, is_causal=True)
    torch.testing.assert_close(torch.compile(fn, backend="cb")(q, k, v), fn(q, k, v), **CLOSE)


def test_a_number_that_the_backward_is_given_reaches_its_loop():
    fn = lambda q, k, v, table, heat: (q @ k.mT * torch.full((), heat.item() / 3)).softmax(-1) @ v
    compiled = check(fn, *heads(), torch.tensor(0.3), fallbacks=["_local_scalar_dense"], **CLOSE)
    assert all(map(loops, compiled))
