"""Decoding, and the loss of `transformers`' own models."""

import pytest
import torch
import torch.nn.functional as F

from compilebackend.passes.ir.blocks import body_of
from tests.checking import check


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_query_against_a_cache_is_generated_code(dynamic):
    def fn(q, cache, mask):
        return F.scaled_dot_product_attention(q, cache[0], cache[1], mask, enable_gqa=True)

    mask = torch.rand(2, 1, 1, 300) < 0.8
    mask[1] = False
    (compiled,) = check(fn, torch.randn(2, 6, 1, 16), torch.randn(2, 2, 2, 300, 16), mask, dynamic=dynamic)
    assert dynamic or compiled.graph.steps == compiled.kernels


def test_a_model_with_its_own_loss_holds_neither_scores_nor_logits():
    import transformers

    sizes = dict(
        vocab_size=600, hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1
    )

    class Loss(transformers.LlamaForCausalLM):
        def forward(self, ids):
            return super().forward(ids, labels=ids, use_cache=False).loss

    model = Loss(transformers.LlamaConfig(**sizes, attn_implementation="eager"))
    model.loss_type = "ForCausalLM"
    for compiled in check(model, torch.randint(600, (2, 96)), atol=1e-5, rtol=1e-4):
        assert sum(body_of(step) is not None for step in compiled.graph.steps) == 2
