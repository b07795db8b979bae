"""Spells complex elementwise work as pairs of reals, which fuse, wherever only real results come of it.

That is how a rotary embedding multiplies by its phases. What anything else reads whole stays ATen's,
unless it is made straight from reals.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compilebackend.passes.rewrites.editing import Before, fake, is_view, replace

aten = torch.ops.aten


class Pair(NamedTuple):
    real: Any  # nodes, or numbers
    imag: Any


def _product(add: Before, a: Pair, b: Pair) -> Pair:
    if not isinstance(a.real, Node):
        return _product(add, b, a) if isinstance(b.real, Node) else _number(complex(*a) * complex(*b))
    times = lambda x, y: add(aten.mul.Tensor, x, y)
    real = add(aten.sub.Tensor, times(a.real, b.real), times(a.imag, b.imag))
    return Pair(real, add(aten.add.Tensor, times(a.real, b.imag), times(a.imag, b.real)))


def _number(z: complex) -> Pair:
    return Pair(float(z.real), float(z.imag))


def _sum(add: Before, a: Pair, b: Pair, alpha: complex = 1) -> Pair:
    """Eager multiplies by `alpha` even where it is 1, which makes NaN of an infinity's other part."""
    return Pair(*(add(aten.add.Tensor, *parts) for parts in zip(a, _product(add, b, _number(alpha)))))


def _difference(add: Before, a: Pair, b: Pair, alpha: complex = 1) -> Pair:
    return _sum(add, a, b, -alpha)


def _conjugate(add: Before, z: Pair) -> Pair:
    return Pair(z.real, add(aten.neg.default, z.imag))


def _same(add: Before, z: Pair, **_: Any) -> Pair:
    return z


def _each(target: Any) -> Callable[..., Pair]:
    return lambda add, z, *args, **_: Pair(*(add(target, part, *args) for part in z))


def _parts(add: Before, x: Node) -> Pair:
    return Pair(*(add(aten.select.int, x, -1, at) for at in range(2)))


def _polar(add: Before, size: Node, angle: Node) -> Pair:
    return Pair(
        *(add(aten.mul.Tensor, size, add(wave, angle)) for wave in (aten.cos.default, aten.sin.default))
    )


_MOVES = (
    *(
        aten.unsqueeze.default,
        aten.squeeze.dim,
        aten.expand.default,
        aten.permute.default,
        aten.transpose.int,
    ),
    *(aten.slice.Tensor, aten.select.int),
)
# All their operands become pairs, as eager promotes them.
_ARITHMETIC: dict[Any, Callable[..., Pair]] = {
    aten.mul.Tensor: _product,
    aten.add.Tensor: _sum,
    aten.sub.Tensor: _difference,
}
_RULES: dict[Any, Callable[..., Pair]] = {
    **_ARITHMETIC,
    **{target: _each(target) for target in _MOVES},
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), _each(aten._reshape_copy.default)),
    **dict.fromkeys((aten.clone.default, aten.alias.default, aten.detach.default), _same),
    **dict.fromkeys(
        (aten._conj.default, aten.conj_physical.default, aten._conj_physical.default), _conjugate
    ),
    aten.view_as_complex.default: _parts,
    aten.polar.default: _polar,
    aten.complex.default: lambda add, a, b: Pair(a, b),
}
_REAL_RESULTS: dict[Any, Callable[[Before, Pair], Node]] = {
    aten.view_as_real.default: lambda add, z: add(aten.stack.default, [*z], -1),
    aten.abs.default: lambda add, z: add(aten.hypot.default, *z),
    aten.angle.default: lambda add, z: add(aten.atan2.default, z.imag, z.real),
}


def _is_complex(node: Any) -> bool:
    value = fake(node) if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.dtype in (torch.complex64, torch.complex128)


def _has_rule(node: Node) -> bool:
    if node.target not in _RULES or not _is_complex(node):
        return False
    result, operands = fake(node), [fake(each) for each in node.all_input_nodes]
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    kind = lambda x: (x.dtype.to_real(), x.device, x.layout)
    if node.target is aten.complex.default and len({str(each.shape) for each in tensors}) > 1:
        return False
    if node.target in _ARITHMETIC and (len(tensors) < len(operands) or not isinstance(node.args[0], Node)):
        return False
    return all(kind(each) == kind(result) for each in tensors)


def _is_dense(x: torch.Tensor) -> bool:
    """Then a tensor of its own can stand in for the view."""
    return "0" not in map(str, x.stride()) and str(x.storage_offset()) == "0"


@dataclasses.dataclass
class _Splitter:
    unread: set[Node]  # complex results that no one needs whole, once their users are split
    pairs: dict[Node, Pair] = dataclasses.field(default_factory=dict)

    def is_computed(self, z: Node) -> bool:
        """Otherwise it is in memory, and a view of it has to stay one."""
        while z in self.unread and is_view(z):
            z = z.args[0]
        return z in self.unread

    def pair(self, z: Any, add: Before) -> Pair:
        if not isinstance(z, Node):
            return _number(z)
        if not _is_complex(z):
            return Pair(z, add(aten.zeros_like.default, z))
        if z not in self.pairs:
            add = Before(z.next, z)
            if z in self.unread or (is_view(z) and _has_rule(z)):
                promotes = z.target in _ARITHMETIC
                args = [self.pair(each, add) if promotes or _is_complex(each) else each for each in z.args]
                self.pairs[z] = _RULES[z.target](add, *args, **z.kwargs)
            else:
                conjugated = fake(z).is_conj()
                parts = _parts(
                    add, add(aten.view_as_real.default, add(aten._conj.default, z) if conjugated else z)
                )
                self.pairs[z] = _conjugate(add, parts) if conjugated else parts
        return self.pairs[z]


def _is_made_of_reals(z: Node) -> bool:
    if z.target not in (aten.polar.default, aten.complex.default, aten._to_copy.default):
        return False
    result, operands = fake(z), [fake(each) for each in z.all_input_nodes]
    plain = all((x.device, x.layout) == (result.device, torch.strided) for x in (result, *operands))
    if not (plain and result.is_complex() and result.device.type in ("cpu", "cuda")):
        return False
    if z.target is aten._to_copy.default:
        return not (operands[0].is_complex() or z.kwargs.get("pin_memory"))
    return _is_complex(z) and all(x.dtype == result.dtype.to_real() for x in operands)


def _memory_order(x: torch.Tensor) -> list[int] | None:
    """Its dimensions, the outermost first. None unless it is dense whatever its sizes are."""
    order, step = list[int](), 1
    while rest := [dim for dim in range(x.dim()) if dim not in order]:
        fitting = [dim for dim in rest if statically_known_true(x.stride(dim) == step)]
        if not fitting:
            return None
        order.insert(0, max(fitting, key=lambda dim: statically_known_true(x.shape[dim] == 1)))
        step *= x.shape[order[0]]
    return order


def _interleave(z: Node, order: list[int]) -> None:
    add, dtype = Before(z), fake(z).dtype
    if z.target is aten._to_copy.default:
        real = add(aten._to_copy.default, z.args[0], dtype=dtype.to_real())
        pair = Pair(real, add(aten.zeros_like.default, real))
    else:
        broadcast = add(aten.add.Tensor, *z.args)  # only its shape is used
        pair = _RULES[z.target](add, *(add(aten.copy.default, broadcast, each) for each in z.args))
    both = add(aten.stack.default, [add(aten.permute.default, part, order) for part in pair], -1)
    both = add(aten.clone.default, both, memory_format=torch.contiguous_format)
    result = add(aten.squeeze.dim, add(aten.view.dtype, both, dtype), -1)
    if order != sorted(order):
        result = add(aten.permute.default, result, [*map(order.index, sorted(order))])
    replace(z, add(aten.detach.default, result))  # autograd would refuse a write to a view


def split_complex_work(module: GraphModule) -> None:
    _split_before_real_results(module)
    for node in (made := [*filter(_is_made_of_reals, module.graph.nodes)]):
        if (order := _memory_order(fake(node))) is not None:
            _interleave(node, order)
    if made:
        module.recompile()


def _split_before_real_results(module: GraphModule) -> None:
    nodes = list(module.graph.nodes)
    ends = [node for node in nodes if node.target in _REAL_RESULTS and _is_complex(node.args[0])]
    if not (ends := [node for node in ends if _is_dense(fake(node))]):
        return
    unread: set[Node] = set()
    for node in reversed(nodes):
        if node.users and _has_rule(node) and all(user in unread or user in ends for user in node.users):
            unread.add(node)
    splitter = _Splitter(unread)
    for end in ends:
        if splitter.is_computed(end.args[0]):
            result = _REAL_RESULTS[end.target](Before(end), splitter.pair(end.args[0], Before(end)))
            result.meta.update(end.meta)
            replace(end, result)
    for node in reversed(nodes):
        if node in splitter.pairs and not node.users:
            module.graph.erase_node(node)
    module.recompile()
