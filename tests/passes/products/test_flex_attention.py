"""FlexAttention runs in blocks, skips what its mask hides, and gives eager's values and gradients."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from compilebackend import pipeline
from compilebackend.program import blocks
from tests.checking import check
from tests.passes.products.test_blocks import CLOSE, LENGTH, largest, loops, skips

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is")

DOCUMENTS = torch.arange(2 * LENGTH).view(2, -1) // 45


def causal(b, h, i, j):
    return i >= j


def capped(score, *_):
    return 5 * torch.tanh(score / 5)


def heads(rows=LENGTH, columns=LENGTH, groups=4, **options):
    return [torch.randn(2, *shape, 8, **options) for shape in ((4, rows), *[(groups, columns)] * 2)]


def mask_of(keep, rows=LENGTH, columns=LENGTH, device="cpu"):
    return create_block_mask(keep, 2, 4, rows, columns, device, BLOCK_SIZE=32)


def assert_in_blocks(seen, hides=True):
    for compiled in seen:
        assert loops(compiled) and largest(compiled) < LENGTH * LENGTH * 8
        assert skips(compiled) == hides


@pytest.fixture
def trains_on_a_cpu(monkeypatch):
    """Torch refuses that for the sake of its own kernels. Its eager backward works anywhere."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


MASKS = {
    "window": flex.and_masks(causal, lambda b, h, i, j: i - j < 20),
    "documents": lambda b, h, i, j: (i >= j) & (DOCUMENTS[b, i] == DOCUMENTS[b, j]),
    "prefix by head": flex.or_masks(causal, lambda b, h, i, j: j < 8 * h),
    "rows that see nothing": lambda b, h, i, j: i - 40 > j,
}


@pytest.mark.parametrize("case", MASKS)
def test_hidden_blocks_are_skipped(case, monkeypatch):
    monkeypatch.delattr(blocks, "every_block")
    mask = mask_of(MASKS[case])
    fn = lambda *qkv: flex_attention(*qkv, capped, mask, 0.3, enable_gqa=True, return_lse=True)
    assert_in_blocks(check(fn, *heads(groups=2), **CLOSE))


def test_gradients_reach_the_operands_and_what_was_captured(trains_on_a_cpu, monkeypatch):
    monkeypatch.delattr(blocks, "every_block")
    mask = mask_of(MASKS["rows that see nothing"])

    def fn(q, k, v, table, gain):
        scaled = lambda score: score * (gain[0] if gain.dim() else gain)
        biased = lambda score, b, h, i, j: scaled(score) + table[h, (i - j).clamp(0, 8)] + table[0][h]
        result, extra = flex_attention(
            q, k, v, biased, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return result, extra.lse

    scalar = () if torch.__version__ >= "2.14" else (1,)  # earlier, eager has no gradient for the first
    captured = [torch.randn(shape, requires_grad=True) for shape in ((4, 9), scalar)]
    assert_in_blocks(check(fn, *heads(groups=2, requires_grad=True), *captured, atol=1e-3, rtol=1e-3))


def test_a_score_that_is_undefined_where_it_is_hidden_has_gradients(trains_on_a_cpu):
    mask = mask_of(causal)
    fn = lambda *qkv: flex_attention(*qkv, lambda score, b, h, i, j: score * (i - j + 1).rsqrt(), mask)
    assert_in_blocks(check(fn, *heads(requires_grad=True), **CLOSE))


def test_the_result_is_laid_out_like_the_queries_without_a_mask_too():
    q, k, v = heads(rows=70)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert_in_blocks(check(lambda *qkv: flex_attention(*qkv), q, k, torch.cat([v, v], -1), **CLOSE), False)


@pytest.mark.parametrize("keep", [None, causal])
def test_lists_of_blocks_that_disagree_with_the_mask_mod_mean_what_they_do_in_eager(keep):
    counts, first = torch.ones(1, 1, 4, dtype=torch.int32), torch.zeros(1, 1, 4, 4, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(counts, first, counts, first + 3, LENGTH // 4, keep)
    assert_in_blocks(check(lambda *qkv: flex_attention(*qkv, block_mask=mask), *heads(), **CLOSE), bool(keep))


def test_a_step_of_decoding_never_copies_the_cache():
    offset = torch.tensor([50, 7])
    mask = mask_of(lambda b, h, i, j: i + offset[b] >= j, rows=1)
    fn = lambda *qkv: flex_attention(*qkv, block_mask=mask, enable_gqa=True)
    q, k, v = heads(rows=1, groups=1)
    (compiled,) = check(fn, q, k, v, **CLOSE)
    assert largest(compiled) < k.nbytes


@pytest.mark.long
def test_one_compile_serves_every_length():
    fn = lambda q, k, v, mask: flex_attention(q, k, v, capped, mask, enable_gqa=True)
    compiled = torch.compile(fn, backend="cb", dynamic=True)
    calls = [(*heads(*shape, 2), mask_of(causal, *shape)) for shape in ((150, 170), (70, 200), (133, 99))]
    with pipeline.observing() as seen:
        results = [compiled(*args) for args in calls]
    torch.testing.assert_close(results, [fn(*args) for args in calls], **CLOSE)
    assert len(seen) == 1 and loops(seen[0]) and skips(seen[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.long)])
def test_other_precisions(trains_on_a_cpu, dtype):
    mask, error = mask_of(causal), 4e-2 if dtype == torch.bfloat16 else 1e-10
    fn = lambda *qkv: flex_attention(*qkv, block_mask=mask, return_lse=True)
    assert_in_blocks(check(fn, *heads(dtype=dtype, requires_grad=True), atol=error, rtol=error))


@pytest.mark.long
def test_under_a_checkpoint(trains_on_a_cpu):
    """Eager's own gradients are wrong there, so it goes without."""
    plain = lambda *qkv: flex_attention(*qkv, capped)
    fn = lambda *qkv: (
        checkpoint(plain, *qkv, use_reentrant=False) if torch.compiler.is_compiling() else plain(*qkv)
    )
    assert_in_blocks(check(fn, *heads(requires_grad=True), **CLOSE), False)


def test_under_autocast():
    with torch.autocast("cpu"):
        assert_in_blocks(check(lambda *qkv: flex_attention(*qkv), *heads(), atol=2e-2, rtol=2e-2), False)


def test_what_a_mask_hides_may_be_nan():
    mask, (q, k, v) = mask_of(causal), heads()
    k[0, 0, -1], v[1, 1, -1, 0] = math.nan, math.inf
    assert_in_blocks(check(lambda *qkv: flex_attention(*qkv, block_mask=mask), q, k, v, **CLOSE))


@pytest.mark.long
def test_training_on_a_gpu(cuda):
    mask = mask_of(causal, 48, 48, cuda)

    def fn(q, k, v, slopes):
        alibi = lambda score, b, h, i, j: score + slopes[h] * (j - i) / 16
        wanted = AuxRequest(lse=True, max_scores=True)
        return flex_attention(q, k, v, alibi, mask, enable_gqa=True, return_aux=wanted)

    options = {"device": cuda, "requires_grad": True}
    for compiled in check(fn, *heads(48, 48, 2, **options), torch.rand(4, **options), **CLOSE):
        assert largest(compiled) < 8 * 48 * 48 * 4


@pytest.mark.parametrize("length", [300, pytest.param(256, marks=pytest.mark.long)])
def test_making_a_block_mask_never_stores_the_whole_mask(length):
    ids = torch.arange(length) // 70

    def fn(ids):
        keep = lambda b, h, i, j: (i >= j) & (ids[i] == ids[j])
        mask = create_block_mask(keep, None, None, length, length, "cpu", BLOCK_SIZE=32)
        return [each for each in mask.as_tuple() if torch.is_tensor(each)]

    (compiled,) = check(fn, ids, fallbacks=["sort"])
    assert largest(compiled) < length * length / 4


def test_each_sequence_skips_by_its_own_mask(monkeypatch):
    ran, usual = [], blocks._visible_blocks
    monkeypatch.setattr(blocks, "_visible_blocks", lambda *args: ran.extend(usual(*args)) or ran)
    starts = torch.tensor([0, 96])
    mask = mask_of(lambda b, h, i, j: (j >= starts[b]) & (j - starts[b] <= i % 16))
    check(lambda *qkv: flex_attention(*qkv, block_mask=mask), *heads(), **CLOSE)
    assert {columns for *_, columns in ran} == {(0, 16), (96, 16)}


def test_the_log_sum_exp_alone_gives_the_values_a_gradient_of_zero(trains_on_a_cpu):
    fn = lambda *qkv: flex_attention(*qkv, return_lse=True)[1]
    assert_in_blocks(check(fn, *heads(requires_grad=True), **CLOSE), False)


@pytest.mark.parametrize("rows", [2, pytest.param(48, marks=pytest.mark.long)])
def test_a_gpu_multiplies_half_precision_operands_without_widening_them(cuda, rows):
    mask = mask_of(lambda b, h, i, j: i + 20 >= j, rows, 48, cuda)
    fn = lambda *qkv: flex_attention(*qkv, block_mask=mask, enable_gqa=True, return_lse=True)
    operands = heads(rows, 48, 2, device=cuda, dtype=torch.float16, requires_grad=rows > 2)
    forward, *_ = check(fn, *operands, atol=5e-3, rtol=5e-3)
    assert forward.region.module.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.dtype)
    assert largest(forward) < 8 * 48 * 48 * 2
