"""Short attention as products and a softmax."""

import pytest
import torch.nn.functional as F
from torch import randn

from tests.checking import check
from tests.cpu_kernels.products.conftest import products

CLOSE = {"atol": 1e-5, "rtol": 1e-4}


def operands(heads=4, key_heads=4, tokens=9, keys=19):
    shapes = (heads, tokens), (key_heads, keys), (key_heads, keys)
    return [randn(2, n, h, 16).transpose(1, 2).requires_grad_() for h, n in shapes]


@pytest.mark.parametrize("key_heads", [4, 2])
def test_causal_attention_with_shared_heads(key_heads):
    attend = lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3, enable_gqa=True)
    assert len(products(check(attend, *operands(key_heads=key_heads), **CLOSE))) == 7


def test_a_row_whose_keys_are_all_masked_gives_zeros():
    mask = randn(2, 1, 9, 19) > 0
    mask[0, 0, 3] = False
    assert products(check(F.scaled_dot_product_attention, *operands(), mask, **CLOSE))
