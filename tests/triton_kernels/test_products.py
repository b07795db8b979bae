"""Generated products give eager's values, keep weights and scores out of memory, and use tensor cores."""

import dataclasses
import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import compilebackend
from compilebackend import devices, pipeline
from compilebackend.passes.ir.blocks import Blocks
from compilebackend.passes.ir.steps import Call
from compilebackend.passes.ir.tiles import Tile
from compilebackend.triton_kernels.plan.totals import tile_passes
from compilebackend.triton_kernels.products import chains
from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.checking import check
from tests.passes.products.test_blocks import ATTENTIONS, largest

long = pytest.mark.long
HALF = {"atol": 2e-2, "rtol": 2e-2}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_90": "wgmma.mma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


@pytest.fixture
def small_products_are_wide(monkeypatch):
    usual, limits = devices.target, {"wide_bytes": 1 << 13, "block_bytes": 1 << 14, "loop_bytes": 0}
    monkeypatch.setattr(devices, "target", lambda device: dataclasses.replace(usual(device), **limits))


def tiles(*compiled):
    return [kernel for each in compiled for kernel in each.kernels if isinstance(kernel.nests[0], Tile)]


def calls(compiled):
    return [step for step in compiled.graph.steps if isinstance(step, Call)]


def randn(*shape, dtype=torch.float16, grad=False):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def codes(low, high, *shape, dtype=torch.uint8):
    return torch.randint(low, high, shape, device="cuda").to(dtype)


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(1)


def grouped(values, scales):
    return (values.view(*scales.shape[:2], -1) * scales).flatten(1)


def eights(packed):
    return (packed[..., None] >> torch.arange(0, 32, 4, device=packed.device) & 15).flatten(1)


# How a weight of `n` by `k` is stored, and how it is rebuilt from that and from a scale for each 32 elements.
FORMATS = {
    "int8": (
        lambda n, k: codes(-128, 128, n, k, dtype=torch.int8),
        lambda w, s: w.to(s.dtype) * s[:, 0] / 32,
    ),
    "int4": (lambda n, k: codes(0, 256, n, k // 2), lambda w, s: grouped(nibbles(w).to(s.dtype) - 8, s)),
    "int4 in int32": (
        lambda n, k: codes(-(2**31), 2**31, n, k // 8, dtype=torch.int32),
        lambda w, s: grouped((eights(w) - 8).to(s.dtype), s),
    ),
    "halves": (
        lambda n, k: codes(0, 256, n, k // 2),
        lambda w, s: grouped(torch.cat((w & 15, w >> 4), 1).to(s.dtype) - 8, s),
    ),
    "codebook": (
        lambda n, k: codes(0, 256, n, k // 2),
        lambda w, s: grouped(s.flatten()[:16][nibbles(w).long()] * 256, s),
    ),
    "float8": (
        lambda n, k: codes(-8, 8, n, k, dtype=torch.float8_e4m3fn).view(torch.uint8),
        lambda w, s: grouped(w.view(torch.float8_e4m3fn).to(s.dtype), s),
    ),
}


def quantised_layer(name, rows, columns, depth, dtype=torch.float16):
    stored, rebuilt = FORMATS[name]
    fn = lambda x, w, scales, bias: F.silu(F.linear(x, rebuilt(w, scales), bias)) + x[..., :1]
    scales = randn(columns, depth // 32, 1, dtype=dtype) / 64
    return fn, randn(1, rows, depth, dtype=dtype), stored(columns, depth), scales, randn(columns, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "rows", "depth"),
    [
        ("int4", 20, 96),
        pytest.param("int8", 20, 160, marks=long),
        *(pytest.param(name, 9, 256, marks=long) for name in FORMATS),
        pytest.param("int4", 150, 96, marks=long),
    ],
)
def test_a_quantised_weight_is_never_written_and_the_epilogue_joins(cuda, name, rows, depth):
    (compiled,) = check(*quantised_layer(name, rows, 200, depth), **HALF)
    assert tiles(compiled) == compiled.kernels[-1:] and not calls(compiled)
    assert largest(compiled) <= rows * max(200, depth) * 2


@long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_tokens_read_the_weights_once(simulator, name, rows, dtype):
    fn, *args = quantised_layer(name, rows, 600, 2048, dtype)
    (compiled,) = check(
        fn, *args, **({"atol": 1e-4, "rtol": 1e-4} if dtype.itemsize == 4 else {"atol": 0.2, "rtol": 0.05})
    )
    assert not calls(compiled) and largest(compiled) < args[1].nbytes / 8


def test_one_token_through_a_large_plain_weight_is_a_reduction_and_many_stay_with_the_library(cuda):
    weight = randn(520, 1024) / 32
    for rows, library_calls in ((1, 0), (16, 1)):
        torch.compiler.reset()
        (compiled,) = check(lambda x, w: F.linear(x, w).tanh(), randn(rows, 1024), weight, kernels=1, **HALF)
        assert len(calls(compiled)) == library_calls


@long
def test_any_number_of_rows_needs_one_compile(cuda):
    fn, x, *weights = quantised_layer("int4", 20, 72, 128)
    compiled = torch.compile(fn, backend="cb")
    torch._dynamo.mark_dynamic(x, 1)
    with pipeline.observing() as seen:
        for rows in (x, randn(1, 3, 128), randn(1, 130, 128)):
            torch.testing.assert_close(compiled(rows, *weights), fn(rows, *weights), **HALF)
    assert len(seen) == len(tiles(*seen)) == 1


@long
@pytest.mark.parametrize("rows", [1, 16])
def test_a_gathered_weight_keeps_its_range_check(simulator, rows):
    fn = lambda x, experts, chosen: x @ experts[chosen].to(x.dtype)
    x, experts = randn(2, rows, 1024) / 1024, codes(-128, 128, 3, 1024, 272, dtype=torch.int8)
    (compiled,) = check(fn, x, experts, torch.tensor([2, 1], device="cuda"), **HALF)
    assert not calls(compiled) and largest(compiled) < experts[0].nbytes / 2
    assert "device_assert" in compiled.artifacts[compiled.kernels[0]].source


@long
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_follows_torchs_setting(cuda, request, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision
    tolerance = 1e-5 if precision == "ieee" else 1e-2
    (compiled,) = check(*quantised_layer("int8", 16, 64, 64, torch.float32), atol=tolerance, rtol=tolerance)
    assert ("mma" in compile_offline(tiles(compiled)[0], "sm_90").assembly) == (precision == "tf32")


def by_hand(scores):
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


# What weighs the values, and the passes that it takes.
WEIGHTS = {
    "softmax in float32": (lambda s: s.softmax(-1, dtype=torch.float32).to(s.dtype), 1),
    "by hand": (by_hand, 1),
    "gated": (lambda s: s.softmax(-1) * s.sigmoid(), 1),
    "squared": (lambda s: s.softmax(-1).square(), 2),
    "standardised": (lambda s: F.layer_norm(s, s.shape[-1:]) / 16, 2),
}


@pytest.mark.usefixtures("small_products_are_wide")
@pytest.mark.parametrize("case", [pytest.param(c, marks=[] if c == "by hand" else long) for c in WEIGHTS])
def test_a_second_product_shares_the_pass_where_it_can_be_rescaled(cuda, case):
    weigh, passes = WEIGHTS[case]
    q, k, v = (randn(2, 100, 24) for _ in range(3))
    q[0, 3, 0], q[0, 70, 1], k[1, 90, 2] = math.inf, math.nan, -math.inf
    (compiled,) = check(lambda q, k, v: weigh((q @ k.mT).tanh() + q[..., :1]) @ v, q, k, v, kernels=1, **HALF)
    assert len(tile_passes(tiles(compiled)[0].nests[0])) == passes


@long
@pytest.mark.usefixtures("small_products_are_wide")
def test_few_rows_share_their_columns_among_programs(cuda, monkeypatch):
    monkeypatch.setattr(chains, "MIN_PART", 64)
    monkeypatch.setattr(chains, "PART_PER_HELD", 1)

    def fn(x, w, labels):
        logits = x @ w.T
        return F.cross_entropy(logits.float(), labels), logits.float().var(1)

    args = (
        randn(40, 16, grad=True),
        (randn(330, 16) / 4).requires_grad_(),
        codes(0, 330, 40, dtype=torch.int64),
    )
    forward, _ = check(lambda x, w, labels: fn(x, w, labels)[0], *args, **HALF)
    (inference,) = check(fn, *(each.detach() for each in args), **HALF)
    assert {kernel.nests[0].part.extent for kernel in tiles(forward, inference)} == {5}


def causal(q, k, v):
    later = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT).tanh().masked_fill(later, -math.inf).softmax(-1) @ v


@long
@pytest.mark.usefixtures("small_products_are_wide")
def test_hidden_blocks_are_not_loaded_and_a_cuda_graph_holds_the_decision(simulator):
    compiled = torch.compile(causal, backend="cb", options={"cudagraphs": 1})
    q, k, v = (randn(2, length, 16) for length in (128, 1024, 1024))

    def loaded():
        simulator.reset_counts()
        result, counts = compiled(q, k, v), simulator.counts()
        facts = counts.traffic[-1].loaded, counts.graph_replays
        torch.testing.assert_close(result, causal(q, k, v), equal_nan=True, **HALF)
        return facts

    (few, replays) = [loaded() for _ in range(4)][-1]
    v[0, -1, 0] = math.nan
    every, again = loaded()
    assert replays == again == 1 and few < every / 3


@long
@pytest.mark.usefixtures("small_products_are_wide")
def test_a_deep_head_loops_around_the_library_inside_a_cuda_graph(simulator):
    fn = lambda x, w, labels: F.cross_entropy(x @ w.T, labels)
    args = randn(400, 272), randn(2000, 272) / 16, codes(0, 2000, 400, dtype=torch.int64)
    compiled = torch.compile(fn, backend="cb", options={"cudagraphs": 1})
    with pipeline.observing() as seen:
        for _ in range(4):
            args[0].neg_()
            torch.testing.assert_close(compiled(*args), fn(*args), **HALF)
    assert (
        isinstance(calls(seen[0])[0].target, Blocks) and not tiles(*seen) and simulator.counts().graph_replays
    )


@long
@pytest.mark.usefixtures("small_products_are_wide")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_skips_by_each_sequences_documents(cuda):
    documents = torch.arange(320, device=cuda).view(2, 160) // 70
    keep = lambda b, h, i, j: (i >= j) & (documents[b, i] == documents[b, j])
    mask = create_block_mask(keep, 2, None, 160, 160, cuda)

    def fn(q, k, v, slopes):
        biased = lambda score, b, h, i, j: score - slopes[h] * (i - j) / 64
        return flex_attention(q, k, v, biased, mask, enable_gqa=True)

    qkv = [randn(2, count, 160, 16, grad=True) for count in (4, 2, 2)]
    for compiled in check(fn, *qkv, randn(4), **HALF):
        assert tiles(compiled)
        assert all(kernel.nests[0].visible for kernel in tiles(compiled))


@long
@pytest.mark.usefixtures("small_products_are_wide")
def test_a_language_model_trains_without_its_scores_or_its_logits(cuda):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=501, num_hidden_layers=1, attn_implementation="eager", **sizes
    )

    model, ids = transformers.LlamaForCausalLM(config).to(cuda), codes(0, 501, 2, 150, dtype=torch.int64)
    loss = torch.nn.Sequential(model)
    loss.forward = lambda ids: model(ids, labels=ids, use_cache=False).loss
    for compiled in check(loss, ids, atol=1e-4, rtol=1e-3):
        assert len(tiles(compiled)) >= 2 and largest(compiled) < 150 * 150 * 4


@long
@pytest.mark.usefixtures("small_products_are_wide")
def test_a_learned_bias_gathers_its_gradient_over_the_batch_in_float32(cuda):
    fn = ATTENTIONS["learned offsets"][0]
    args = [*(randn(4, 2, 80, 16, grad=True) for _ in range(3)), randn(2, 9, grad=True)]
    with pipeline.observing() as seen:
        (got,) = torch.autograd.grad(torch.compile(fn, backend="cb")(*args).square().sum(), args[3])
    (want,) = torch.autograd.grad(fn(*(each.float() for each in args)).square().sum(), args[3])
    torch.testing.assert_close(got, want, atol=0.2, rtol=5e-3)
    assert len(tiles(*seen)) == 3 and not any(map(calls, seen))


@long
def test_explain_and_the_dump_show_a_tile(cuda, tmp_path):
    fn, *args = quantised_layer("int8", 16, 64, 64)
    check(fn, *args, options={"dump": str(tmp_path), "verify": 1}, **HALF)
    assert any("tl.dot" in file.read_text() for file in tmp_path.glob("*/4_kernels/*.py"))
    report = compilebackend.explain(fn, *(each.cpu() for each in args), target="sm_80")
    assert "tl.dot" in report.graphs[0].steps[0].code


def attention(case, width):
    shapes = [*[(1, 4, 4096, width)] * 3, (4, 9)]
    return ATTENTIONS[case][0], *(randn(*shape, dtype=torch.bfloat16, grad=True) for shape in shapes)


def head_and_loss():
    x, w = (randn(rows, 128, dtype=torch.bfloat16, grad=True) for rows in (2048, 32000))
    return lambda x, w, y: F.cross_entropy(F.linear(x, w), y), x, w, codes(0, 9, 2048, dtype=torch.int64)


FULL_SIZE = {
    "int8": lambda: quantised_layer("int8", 16, 8192, 2048, torch.bfloat16),
    "int4": lambda: quantised_layer("int4", 16, 2048, 8192, torch.bfloat16),
    "int4 prefill": lambda: quantised_layer("int4", 2048, 8192, 2048),
    "nearest": lambda: (
        lambda x, c: (c.square().sum(1) - 2 * x @ c.T).amin(1),
        randn(20000, 32),
        randn(2048, 32),
    ),
    "capped window": lambda: attention("capped window", 128),
    "learned offsets": lambda: attention("learned offsets", 64),
    "loss": head_and_loss,
}


@long
@pytest.mark.parametrize("case", FULL_SIZE)
def test_full_sizes_use_tensor_cores_and_pipelined_loads_and_spill_nothing(simulator, case):
    fn, *args = FULL_SIZE[case]()
    simulator.set_compute(False)
    try:
        with pipeline.observing() as seen:
            if (result := torch.compile(fn, backend="cb")(*args)).requires_grad:
                result.backward(torch.empty_like(result))
    finally:
        simulator.set_compute(True)
    assert all(tiles(each) and not calls(each) for each in seen)
    for kernel in tiles(*seen):
        for architecture, instruction in TENSOR_CORES.items():
            used = compile_offline(kernel, architecture)
            assert instruction in used.assembly and not used.spilled_bytes, (architecture, used.plans)
            assert architecture == "gfx942" or re.search(r"cp\.async", used.assembly), architecture
