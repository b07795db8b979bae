"""With `batch_invariant`, a row has the same bits in any batch. No sum depends on the number of threads."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from compilebackend import pipeline
from compilebackend.passes.diagnostics import CompilerWarning
from tests.checking import check
from tests.cpu_kernels.compiled import threads

INVARIANT = {"batch_invariant": True}


@torch.no_grad()
def same_in_any_batch(function, rows, counts, dynamic=False, **tolerances):
    """The last row is alone, and then at the end of each batch."""
    compiled, found = torch.compile(function, backend="cb", dynamic=dynamic, options=INVARIANT), []
    with warnings.catch_warnings(), pipeline.observing() as seen:
        warnings.simplefilter("error", CompilerWarning)
        for turn, count in enumerate((1, *counts)):
            with threads(1 + turn % 2):
                found.append(compiled(rows[-count:].clone())[-1])
    assert all(each.kernels for each in seen)
    assert [torch.equal(each, found[0]) for each in found[1:]] == [True] * len(counts)
    assert_close(found[0], function(rows[-1:])[0], **tolerances)


def test_a_whole_sum_ignores_the_number_of_threads():
    x, found = torch.randn(2, 100_003) * 1e3, []
    for count in (1, 2, 3):
        torch.compiler.reset()
        with threads(count):
            function = lambda x: (x.sum(), x.sum(1), x.logsumexp(1))
            found.append(torch.compile(function, backend="cb", options={"cache": False})(x))
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_are_right_and_ignore_the_order_of_their_terms(device, dtype):
    x = (torch.randn(6, 300, dtype=dtype) * 10.0 ** torch.randint(-6, 6, (6, 300))).to(device)
    x[1], x[2, 3], x[3, 4], x[4, 4], x[4, 9] = -0.0, math.inf, math.nan, math.inf, -math.inf
    total = torch.compile(lambda x: x.sum(1), backend="cb", options=INVARIANT)
    assert_close(total(x[:, torch.randperm(300)]), total(x), rtol=0, atol=0, equal_nan=True)
    exact = [math.nan if at in (3, 4) else math.fsum(row) for at, row in enumerate(x.tolist())]
    assert_close(total(x).tolist(), exact, rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.long), torch.bfloat16])
def test_products_norms_softmax_and_attention(device, dtype):
    up, down, bias = (torch.randn(*each).to(device, dtype) / 8 for each in ((32, 600), (1, 32), (32,)))

    def function(x):
        heads = F.layer_norm(F.linear(x, up, bias), (32,)).view(-1, 3, 2, 16).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        mixed = F.rms_norm(mixed.transpose(1, 2).reshape(-1, 3, 32), (32,))
        return F.silu(mixed).log_softmax(-1) + F.linear(mixed[:, -1:], down)

    loose = {"atol": 1e-4 if dtype == torch.float32 else 0.2, "rtol": 0}
    same_in_any_batch(function, torch.randn(24, 3, 600).to(device, dtype), (24,), **loose)


def test_gradients_are_eagers():
    function = lambda x, weight: F.layer_norm(x @ weight, (9,)).softmax(-1).var(0)
    given = (torch.randn(each, requires_grad=True) for each in ((5, 7), (7, 9)))
    check(function, *given, options=INVARIANT)


def test_an_operator_that_cannot_promise_it_is_named():
    function = lambda x: F.conv1d(x.cumsum(-1), x).logdet()
    with pytest.warns(CompilerWarning) as shown:
        torch.compile(function, backend="cb", options=INVARIANT)(torch.rand(1, 2, 40))
    text = " ".join(str(each.message) for each in shown)
    assert all(
        f"does not hold for aten.{name}" in text for name in ("cumsum", "convolution", "_linalg_slogdet")
    )


@pytest.mark.long
def test_a_small_llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)).to(device).eval()
    tokens = torch.randint(64, (32, 5), device=device)
    same_in_any_batch(lambda ids: model(ids, use_cache=False).logits, tokens, (2, 7, 32))


@pytest.mark.long
def test_a_pretrained_model():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    logits = lambda ids: model(ids, use_cache=False).logits
    same_in_any_batch(logits, torch.randint(40_000, (32, 12)), (2, 7, 32), dynamic=None, atol=1e-3, rtol=0)
