"""Gives fake results the strides of eager's kernels, where torch's fake kernels lay them out otherwise.

Many of those are decompositions, whose layout follows their last step. Only the order of the dimensions is
decided here, from hints, so no guard is added.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.propagation.signature import dense_strides
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.operators import OpOverload, name_of, schema_of
from compilebackend.torch_private.registrations import is_composite

Order = list[int]  # dimensions, from the fastest to the slowest


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def steps(self) -> list[int]:
        """The strides that affect an address."""
        return [step for extent, step in zip(self.shape, self.strides) if extent != 1]

    def dense(self, order: Order) -> Layout:
        return self._replace(strides=dense_strides(self.shape, order[::-1]))

    def is_dense(self, order: Order) -> bool:
        return self.steps == self.dense(order).steps


Rule = Callable[[Sequence[Layout], Layout, bool], Order]  # of the operands, a result, and being on a CPU


def _contiguous(operands: Sequence[Layout], result: Layout, on_cpu: bool = True) -> Order:
    return list(reversed(range(len(result.shape))))


def _sorted_by_strides(operands: Sequence[Layout], result: Layout) -> Order:
    """TensorIterator's insertion sort. The first operand that tells two dimensions apart decides."""
    shape, order = result.shape, _contiguous(operands, result)
    rows = []
    for each in operands:
        missing = len(shape) - len(each.shape)
        own = zip(each.shape, each.strides, shape[missing:])
        rows.append([0] * missing + [step if extent == full else 0 for extent, step, full in own])

    def excess(a: int, b: int) -> int:
        both = (row for row in rows if row[a] and row[b])
        return next(filter(None, (row[a] - row[b] or shape[a] > shape[b] for row in both)), 0)

    for moving in range(1, len(shape)):
        for before in reversed(range(moving)):
            if (difference := excess(order[before], order[moving])) < 0:
                break
            if difference:
                order[before], order[moving], moving = order[moving], order[before], before
    return order


def _like_input(operands: Sequence[Layout], result: Layout, on_cpu: bool = True) -> Order:
    """As `empty_like` lays it out."""
    x = operands[0]
    order = sorted(_contiguous(operands, x), key=x.strides.__getitem__)
    return order if x.is_dense(order) else _sorted_by_strides([x], x)


def _elementwise(operands: Sequence[Layout], result: Layout, on_cpu: bool) -> Order:
    if on_cpu:  # an operand of another dtype is converted first, into a dense copy
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in (result, *operands) if x.shape])
        operands = [x if x.dtype == dtype else x.dense(_like_input([x], x)) for x in operands]
    if all(x.shape == result.shape and x.steps == operands[0].steps for x in operands):
        return _like_input(operands, result)
    return _sorted_by_strides(operands, result)


def _suggested(operands: Sequence[Layout], result: Layout, on_cpu: bool = True) -> Order:
    """Channels-last if the first operand's strides grow in that order, and else contiguous."""
    (shape, strides, _), plain = operands[0], _contiguous(operands, operands[0])
    if len(shape) not in (4, 5) or not strides[1]:
        return plain
    order, least = [1, *plain[:-2], 0], 0
    for dim in order:
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return plain
        least = strides[dim] * shape[dim]
    return order


def _batch_norm(operands: Sequence[Layout], result: Layout, on_cpu: bool) -> Order:
    if not on_cpu:
        return _like_input(operands, result)
    plain = _contiguous(operands, operands[0])
    formats = [plain, [1, *plain[:-2], 0]] if len(plain) in (4, 5) else [plain]
    return next(filter(operands[0].is_dense, formats), None) or _suggested(operands, result)


def _ldexp(operands: Sequence[Layout], result: Layout, on_cpu: bool) -> Order:
    """It multiplies by a contiguous power of two, unless the exponents are whole."""
    x, n = operands
    whole = x.dtype.is_floating_point and not n.dtype.is_floating_point
    return _elementwise([x, n if whole else n.dense(_contiguous([], n))], result, on_cpu and not whole)


def _by_device(cpu: Rule, gpu: Rule) -> Rule:
    return lambda operands, result, on_cpu: (cpu if on_cpu else gpu)(operands, result, on_cpu)


def _from_second(rule: Rule) -> Rule:
    return lambda operands, *rest: rule([operands[1], operands[0]], *rest)


_ROWS: dict[str, Rule | None] = {
    """floor_divide hardswish_backward hardtanh_backward hardsigmoid_backward elu_backward softplus_backward
    mish_backward hardshrink_backward softshrink_backward _prelu_kernel""": _elementwise,
    "threshold_backward leaky_relu_backward": _from_second(_elementwise),
    "index_fill binary_cross_entropy huber_loss": _like_input,
    "binary_cross_entropy_backward": _from_second(_like_input),
    """pow.Scalar normal.Tensor_Tensor nll_loss2d_forward _log_softmax_backward_data mvlgamma
    native_layer_norm_backward mse_loss_backward huber_loss_backward smooth_l1_loss_backward
    glu_backward""": _contiguous,
    "log_sigmoid_forward": _by_device(_contiguous, _like_input),
    "ldexp": _ldexp,
    "channel_shuffle": _suggested,
    "native_group_norm reflection_pad3d replication_pad3d": _by_device(_suggested, _contiguous),
    """native_group_norm_backward reflection_pad3d_backward replication_pad2d_backward
    reflection_pad2d_backward replication_pad3d_backward""": _by_device(
        _from_second(_suggested), _contiguous
    ),
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training""": _batch_norm,
    "native_batch_norm_backward": _by_device(_from_second(_suggested), _from_second(_like_input)),
    "clone masked_fill where": None,  # tagged as pointwise, but with rules of their own, which torch follows
}
_RULES = {name: rule for names, rule in _ROWS.items() for name in names.split()}


@functools.cache
def _rule_for(op: Any) -> Rule | None:
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    if not is_aten or any(result.alias_info for result in schema_of(op).returns):
        return None
    usual = _elementwise if torch.Tag.pointwise in op.tags and not is_composite(op) else None
    return _RULES.get(op.__name__, _RULES.get(name_of(op), usual))


def _layout(x: torch.Tensor) -> Layout | None:
    """None if it has no strides, or if they depend on data."""
    if x.layout != torch.strided or x.is_nested:
        return None
    hints = [n if isinstance(n, int) else n.node.hint for n in (*x.shape, *x.stride())]
    return None if None in hints else Layout(tuple(hints[: x.dim()]), tuple(hints[x.dim() :]), x.dtype)


def with_eager_strides(op: Any, args: Sequence[Any], results: Any) -> Any:
    if (rule := _rule_for(op)) is None:
        return results

    def repaired(result: Any) -> Any:
        if type(result) is not FakeTensor or result.dim() < 2 or result.device.type not in ("cpu", "cuda"):
            return result
        layouts: list[Any] = [_layout(x) for x in (result, *args) if isinstance(x, torch.Tensor)]
        if None in layouts or 0 in layouts[0].shape:
            return result
        order = rule(layouts[1:], layouts[0], result.device.type == "cpu")
        if len(order) != result.dim() or layouts[0].is_dense(order):  # statistics have another rank
            return result
        with result.fake_mode:
            return result.new_empty_strided(result.shape, dense_strides(result.shape, order[::-1]))

    return tuple(map(repaired, results)) if isinstance(results, tuple) else repaired(results)
