"""The library's attention as products and a softmax, which then run in blocks like any that a user wrote.

Arrays here are (batch, key head, query head of that, token, feature or key).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.cpu_kernels.products.problem import MIN_COLUMNS
from compilebackend.cpu_kernels.routes.choice import has_routine
from compilebackend.cpu_kernels.routes.matmul import MIN_ROWS
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.products import ProductShape
from compilebackend.passes.ir.reducers import softmax_shift
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import Expr, apply, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops.linear import as_reduction
from compilebackend.passes.lowering.ops.reductions import exponentials
from compilebackend.passes.lowering.registry import require

MAX_STORED = 8  # times their operands: scores that do not run in blocks stay below that, whatever the sizes
LIBRARY_KEYS = 512  # it skips hidden blocks of this many, even if they hold NaN


def _split(x: Array, key_heads: int) -> Array:
    return x.reshape([x.shape[0], key_heads, sizes.floor_div(x.shape[1], key_heads), *x.shape[2:]])


def _swapped(x: Array) -> Array:
    return x.permute([0, 1, 2, 4, 3])


def _by_token(shape: Sequence[Size]) -> tuple[Size, ...]:
    return sizes.dense_strides(shape, (0, 3, 1, 2, 4))


class _Attention:
    def __init__(
        self,
        cx: Builder,
        q: Array,
        k: Array,
        v: Array,
        dropout: Any,
        causal: bool,
        mask: Array | None,
        scale: Any,
    ) -> None:
        shapes: Any = q.shape, k.shape, v.shape
        require(
            all(len(shape) == 4 and all(sizes.known_le(1, n) for n in shape) for shape in shapes),
            "no elements",
        )
        (batch, heads, tokens, features), (_, key_heads, keys, _), _ = shapes
        require(k.shape == v.shape == (batch, key_heads, keys, features), "keys or values of other sizes")
        require(sizes.exact_div(heads, key_heads) is not None, "heads that may not divide")
        extents = [batch, heads, tokens, keys]
        blocked = ProductShape.of([*extents, features], sizes.hint).is_wide(cx.target.wide_bytes // 4)
        short = any(isinstance(n, int) and n <= MAX_STORED * sizes.hint(features) for n in (tokens, keys))
        static = all(isinstance(n, int) for n in extents)
        require(blocked or short or static, "scores that may outgrow memory")
        unread = causal and sizes.hint(keys) > max(sizes.hint(tokens), LIBRARY_KEYS)
        require(not unread, "keys that the library never reads")
        require(q.dtype == k.dtype == v.dtype and dropout == 0, "arguments that eager refuses")
        self.decodes = isinstance(tokens, int) and tokens < MIN_ROWS
        narrow = sizes.hint(tokens) < MIN_ROWS or min(map(sizes.hint, (keys, features))) < MIN_COLUMNS
        require(self.decodes or not narrow, "too narrow for a tile")
        require(has_routine(q.dtype), "the library multiplies faster")
        self.cx, self.key_heads, self.causal = cx, key_heads, causal
        self.q = _split(q, key_heads)
        self.k, self.v = (_split(x, key_heads).expand([*self.q.shape[:3], keys, features]) for x in (k, v))
        self.mask = mask and _split(mask.expand([batch, heads, tokens, keys]), key_heads)
        usual = features**-0.5 if isinstance(features, int) else apply("rsqrt", cx.value(features, q.dtype))
        self.scale = cx.value(usual if scale is None else scale, q.dtype)

    def product(self, a: Array, b: Array, strides: Sequence[Size] | None = None) -> Array:
        """A few queries only wait for the cache. As reductions, its keys are split among the threads."""
        return as_reduction(self.cx, a, b) if self.decodes else self.cx.matmul(a, b, torch.float32, strides)

    def scores(self) -> Array:
        products = self.product(self.q, _swapped(self.k))

        def score(at: list[Index]) -> Expr:
            value = products.at(at) * self.scale
            value = where(values.nonneg(at[3] - at[4]), value, -math.inf) if self.causal else value
            return value if self.mask is None else value + self.mask.at(at)

        return self.like(products, score)

    def like(self, x: Array, body: Any, dtype: torch.dtype | None = None) -> Array:
        return self.cx.compute(x.shape, dtype or x.dtype, body)

    def weighted(self, weights: Array, x: Array) -> Array:
        return self.product(weights, x, _by_token([*weights.shape[:4], x.shape[4]]))


def attention(cx: Builder, *args: Any) -> list[Array]:
    """As in the library, a row whose keys are all masked gives 0."""
    work = _Attention(cx, *args)
    scores = work.scores()
    peak, total = exponentials(cx, scores, [4])
    divisor = work.like(total, lambda at: where(total.at(at).eq(0), 1, total.at(at)))
    scales = work.like(total, lambda at: where(peak.at(at).eq(math.inf), math.nan, 1 / divisor.at(at)))
    weights = work.like(
        scores,
        lambda at: apply("exp", scores.at(at) - softmax_shift(peak.at(at))) * scales.at(at),
        work.q.dtype,
    )
    logsumexp = work.like(total, lambda at: softmax_shift(peak.at(at)) + apply("log", divisor.at(at)))
    return [_merged(work.weighted(weights, work.v)), logsumexp]


def attention_backward(
    cx: Builder, grad: Array, q: Array, k: Array, v: Array, out: Array, logsumexp: Array, *args: Any
) -> list[Array]:
    work = _Attention(cx, q, k, v, *args)
    grad, out, logsumexp = (_split(x, work.key_heads) for x in (grad, out, logsumexp))
    scores = work.scores()
    weights = work.like(scores, lambda at: apply("exp", scores.at(at) - logsumexp.at(at[:4])))
    of_v = work.weighted(
        _swapped(work.like(weights, weights.at, q.dtype) if q.dtype != weights.dtype else weights), grad
    )
    mean = cx.sum(out.shape, [4], lambda at: grad.at(at) * out.at(at))
    of_weights = work.product(grad, _swapped(work.v))
    of_scores = work.like(
        scores, lambda at: weights.at(at) * (of_weights.at(at) - mean.at(at)) * work.scale, q.dtype
    )
    of_q, of_k = work.weighted(of_scores, work.k), work.weighted(_swapped(of_scores), work.q)
    shared = (x if x.shape[2] == 1 else cx.sum(x.shape, [2], x.at) for x in (of_k, of_v))
    return [_merged(x) for x in (of_q, *shared)]


def _merged(x: Array) -> Array:
    return x.reshape([x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]])
