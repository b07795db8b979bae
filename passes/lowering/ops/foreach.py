"""Operators on lists of tensors, as optimizers use them: each element is lowered alone, to be fused again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import Expr, apply, where
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import creation, pointwise, reductions
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.registry import LOWERINGS, Lowering, lowers, overloads
from compilebackend.torch_private.operators import name_of

_ELEMENTWISE = """add sub mul div neg abs reciprocal pow maximum minimum addcmul addcdiv lerp sigmoid floor
    ceil trunc round frac sign clamp_min clamp_max"""


def _for_each(single: Lowering) -> Lowering:
    """Lists go element by element; any other argument is shared."""

    def lowering(cx: Builder, *args: Any) -> list[Array]:
        outs, results = cx.outs, []
        for position, meta in enumerate(outs):
            cx.outs = [meta]
            results.append(single(cx, *(arg[position] if isinstance(arg, list) else arg for arg in args)))
        cx.outs = outs
        return results

    return lowering


for _name in (*pointwise.FUNCTIONS, *_ELEMENTWISE.split()):
    _single = next(LOWERINGS[op] for op in overloads(_name) if op in LOWERINGS)
    lowers(f"_foreach_{_name}")(_for_each(_single))
for _op in overloads("_foreach_addcmul.Tensor _foreach_addcdiv.Tensor"):
    del LOWERINGS[_op]  # their tensor is a list of numbers on the host

lowers("_foreach_copy")(_for_each(creation.copy))
lowers("_foreach_clone")(_for_each(creation.clone))
lowers("_foreach_zero")(_for_each(creation.zeros))
lowers("_foreach_max")(_for_each(reductions.extreme))
lowers("_foreach_norm")(_for_each(lambda cx, x, order, _: reductions.vector_norm(cx, x, order, None)))
lowers("_foreach_powsum")(_for_each(lambda cx, x, order, _: reductions.power_sum(cx, x, order, None)))


def _adam_update(
    cx: Builder, decoupled: bool, tensors: Sequence[Array], step: Array, options: Sequence[Any]
) -> list[Array]:
    """The new parameter, gradient and moments. `tensors` has them in that order."""
    rate, beta1, beta2, decay, eps, amsgrad, maximize, grad_scale, found_inf = options
    dtype = tensors[0].dtype
    number = lambda value: cx.value(value, dtype)
    # 1 - beta**step cancels, so it is computed as eager does, from the Python float.
    wide = lambda value: cx.value(value, torch.float64)
    correction = lambda beta: 1 - apply("pow", wide(beta), wide(step.reshape([])))
    step_size = cx.compute((), torch.float64, lambda _: wide(rate) / correction(beta1))
    root = cx.compute((), torch.float64, lambda _: apply("sqrt", correction(beta2)))

    def update(at: list[Index]) -> list[Expr]:
        parameter, unscaled, mean, square, *peak = (cx.value(each, dtype, at) for each in tensors)
        unscaled = unscaled if grad_scale is None else unscaled / number(grad_scale.reshape([]))
        grad = -unscaled if maximize else unscaled
        if decay != 0 and decoupled:
            parameter = parameter * number(1 - wide(rate) * wide(decay))
        elif decay != 0:
            grad = grad + parameter * number(decay)
        mean = f.lerp(mean, grad, number(1 - wide(beta1)))
        square = square * number(beta2) + number(1 - wide(beta2)) * grad * grad
        peak = [f.maximum(each, square) for each in peak]
        scale = apply("sqrt", peak[0] if amsgrad else square) / number(root) + number(eps)
        return [parameter - number(step_size) * mean / scale, unscaled, mean, square, *peak]

    def element(which: int, at: list[Index]) -> Expr:
        new, old = update(at)[which], cx.value(tensors[which], dtype, at)
        return new if found_inf is None else where(number(found_inf.reshape([])).eq(1), old, new)

    return [cx.compute(x.shape, x.dtype, functools.partial(element, n)) for n, x in enumerate(tensors)]


@lowers("_fused_adam _fused_adamw")
def fused_adam(cx: Builder, *args: Any) -> list[Array]:
    """Left to ATen, its functional form would copy every tensor twice."""
    lists, steps, options = [each for each in args[:5] if each], args[5], args[6:]
    decoupled = name_of(cx.op).endswith("w")
    rate = options[0].reshape([]) if isinstance(options[0], Array) else options[0]
    rows = [_adam_update(cx, decoupled, row, step, (rate, *options[1:])) for *row, step in zip(*lists, steps)]
    return [each for column in zip(*rows) for each in column]
