"""Suites in which a matrix product, or a sort, sits in the middle of work that could fuse with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import randn as rand
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compilebackend.tools.bench.cases import Case
from compilebackend.tools.bench.suites import Pick, Suites
from compilebackend.tools.bench.workloads import leaf

SUITES = Suites()
attention, chains, select = map(SUITES.member, ("attention", "chains", "select"))
GROUP = 64  # int4 weights that share a scale


# Attention, whose scores need never reach memory.


def _offsets(q: Tensor) -> Tensor:
    """Query position less key position."""
    at = torch.arange(q.shape[-2], device=q.device)
    return at[:, None] - at


def _heads(pick: Pick, key_heads: int = 8, trains: bool = False) -> tuple[Tensor, ...]:
    """Queries, keys and values."""
    length = pick(16, 1024, 2048) if trains else pick(16, 2048, 4096)
    counts = (8, key_heads, key_heads)
    return tuple(rand(pick(1, 1, 4), count, length, 64, requires_grad=trains) for count in counts)


def _flex(heads: tuple[Tensor, ...], keep: Callable[..., Tensor], score: Any = None) -> Case:
    length = heads[0].shape[-2]
    mask = create_block_mask(keep, None, None, length, length, heads[0].device)
    return Case(lambda q, k, v: flex_attention(q, k, v, score, mask, enable_gqa=True), heads)


@attention
def softcap_window(pick: Pick) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        scores = 30 * torch.tanh(q @ k.mT / (8 * 30))
        return scores.masked_fill((_offsets(q) < 0) | (_offsets(q) >= 256), -torch.inf).softmax(-1) @ v

    return Case(attend, _heads(pick, key_heads=2))


@attention
def alibi_train(pick: Pick) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        scores = q @ k.mT / 8 - slopes[:, None, None] * _offsets(q)
        return torch.where(_offsets(q) >= 0, scores, -torch.inf).softmax(-1) @ v

    return Case(attend, (*_heads(pick, trains=True), 2.0 ** -torch.arange(1, 9)), backward=True)


@attention
def learned_offsets_train(pick: Pick) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return (q @ k.mT / 8 + table[:, _offsets(q).clamp(-64, 64) + 64]).softmax(-1) @ v

    return Case(attend, (*_heads(pick, trains=True), leaf(8, 129)), backward=True)


@attention
def sigmoid_attention(pick: Pick) -> Case:
    return Case(lambda q, k, v: torch.sigmoid(q @ k.mT / 8 - 7).tril() @ v, _heads(pick))


@attention
def flex_window(pick: Pick) -> Case:
    window = lambda b, h, i, j: (i >= j) & (i - j < 256)
    return _flex(_heads(pick, key_heads=2), window, lambda score, *_: 30 * torch.tanh(score / 30))


@attention
def flex_documents(pick: Pick) -> Case:
    return _flex(_heads(pick), lambda b, h, i, j: (i >= j) & (i // 700 == j // 700))


# Chains in which a large product is reduced at once.


@chains
def head_and_loss_train(pick: Pick) -> Case:
    rows, classes = pick(8, 2048, 16384), pick(500, 32000, 32000)
    args = (leaf(rows, 128), (rand(classes, 128) / 11).requires_grad_(), torch.randint(classes, (rows,)))
    return Case(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels), args, backward=True)


@chains
def nearest_centre(pick: Pick) -> Case:
    args = (rand(pick(20, 20000, 200000), 32), rand(2048, 32))
    return Case(lambda points, centres: (centres.square().sum(1) - 2 * points @ centres.T).amin(1), args)


@chains
def late_interaction(pick: Pick) -> Case:
    args = (rand(16, 32, 64), rand(pick(2, 400, 4000), 180, 64))
    return Case(lambda queries, pages: torch.einsum("qid,pjd->qpij", queries, pages).amax(-1).sum(-1), args)


@chains
def kernel_regression(pick: Pick) -> Case:
    def regress(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        distances = x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
        return torch.exp(-distances / 32) @ weights

    count = pick(24, 6000, 24000)
    return Case(regress, (rand(count, 16), rand(count, 16), rand(count, 8)))


# A gated MLP that is bound by the bytes of its quantised weights.


def _int8_weights(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return torch.randint(-127, 128, (rows, columns), dtype=torch.int8), (torch.rand(rows) + 1) / 4000


def _int4_weights(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    scales = (torch.rand(rows, columns // GROUP, 1) + 1) / 300
    return torch.randint(256, (rows, columns // 2), dtype=torch.uint8), scales


def _int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype)) * scales


def _int4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, GROUP)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))


def _quantised(pick: Pick, rows: int, linear: Callable[..., Tensor], weights: Callable[..., Any]) -> Case:
    width = pick(64, 2048, 4096)
    args = (
        rand(rows, width),
        weights(4 * width, width),
        weights(4 * width, width),
        weights(width, 4 * width),
    )
    return Case(lambda x, gate, up, down: linear(F.silu(linear(x, *gate)) * linear(x, *up), *down), args)


SUITES.add("quantised", "int8_one_token", _quantised, rows=1, linear=_int8_linear, weights=_int8_weights)
SUITES.add("quantised", "int8_batch", _quantised, rows=16, linear=_int8_linear, weights=_int8_weights)
SUITES.add("quantised", "int4_one_token", _quantised, rows=1, linear=_int4_linear, weights=_int4_weights)
SUITES.add("quantised", "int4_batch", _quantised, rows=16, linear=_int4_linear, weights=_int4_weights)


# Sorting and picking.


@select
def expert_routing(pick: Pick) -> Case:
    def route(logits: Tensor) -> Tensor:
        weights, experts = logits.softmax(-1).topk(4)
        return torch.zeros_like(logits).scatter(1, experts, weights / weights.sum(-1, keepdim=True))

    return Case(route, (rand(pick(8, 8192, 131072), 64),))


@select
def top_k_filter(pick: Pick) -> Case:
    def keep_best(logits: Tensor) -> Tensor:
        logits = logits / 0.7
        return logits.masked_fill(logits < logits.topk(50).values[:, -1:], -torch.inf).softmax(-1)

    return Case(keep_best, (rand(pick(2, 16, 256), pick(500, 128256, 128256)),))


@select
def median_filter(pick: Pick) -> Case:
    def smooth(image: Tensor) -> Tensor:
        return F.pad(image, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(-1).values

    side = pick(12, 700, 4096)
    return Case(smooth, (rand(side, side),))
