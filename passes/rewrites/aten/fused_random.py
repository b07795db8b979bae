"""Writes random operators as arithmetic on Philox bits, which fuses, and which the backward computes again.

Each call of the graph draws one seed for each operator from torch's generator. So the numbers follow
`torch.manual_seed`, and the replay of a CUDA graph gets fresh ones.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from compilebackend.passes.rewrites.editing import Before, define, items
from compilebackend.passes.rewrites.tracing.effects import KEEP
from compilebackend.torch_private.operators import OpOverload, by_name

aten = torch.ops.aten

WORD = 0xFFFFFFFF
MAX_INTEGER_RANGE = 1 << 40  # of `randint`: the remainder of 63 bits then favours no value by more than 2^-23
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def philox(key: Any, counter: Any) -> Any:
    """The 64 bits of Philox2x32-10, keyed by the low word of `key`. Takes int64 tensors or IR values."""
    left, right = counter & WORD, counter >> 32
    for number in range(10):
        product = left * 0xD256D193
        left, right = ((product >> 32) ^ (key + number * 0x9E3779B9) ^ right) & WORD, product
    return (right << 32) | left


def _empty_bits(seeds: torch.Tensor, which: int, size: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """`order` lists the dimensions from the slowest in memory to the fastest."""
    return torch.empty_permuted(size, order, dtype=torch.int64, device=seeds.device)


def _bits(seeds: torch.Tensor, which: int, size: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """The counter starts at the seed, so that its high word tells apart the streams that share a key."""
    like = _empty_bits(seeds, which, size, order)
    counter = seeds[which] + torch.arange(like.numel(), device=seeds.device)
    return philox(seeds[which], counter).as_strided(size, like.stride())


def _probability(p: torch.Tensor) -> torch.Tensor:
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), "a probability is not between 0 and 1")
    return p.clone()


define("philox(Tensor seeds, int which, SymInt[] size, int[] order) -> Tensor", _bits, _empty_bits)
define("probability(Tensor p) -> Tensor", _probability, torch.empty_like)


class _Draw:
    """Adds the nodes that replace one random operator."""

    def __init__(self, node: Node, seeds: Node, first: int) -> None:
        self.node, self.seeds, self.next = node, seeds, first
        self.result = _result(node)
        self.wide = torch.promote_types(self.result.dtype, torch.float32)
        self.op = Before(node)

    def again(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A node that is never saved for the backward."""
        node = self.op(target, *args, **kwargs)
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.setdefault("ac_graph_id", 0)
        return node

    def to(self, node: Node, dtype: torch.dtype) -> Node:
        return (
            node if node.meta["val"].dtype == dtype else self.again(aten._to_copy.default, node, dtype=dtype)
        )

    def _shape(self) -> list[Any]:
        like = self.node.args[0]
        if not isinstance(like, Node) or not isinstance(like.meta["val"], torch.Tensor):
            return list(_named(self.node)["size"])
        return self.op.shape(like)

    def bits(self) -> Node:
        strides = self.result.stride()
        slower = lambda a, b: -1 if statically_known_true(strides[a] > strides[b]) else 0
        order = sorted(range(len(strides)), key=functools.cmp_to_key(slower))
        self.next += 1
        return self.again(torch.ops.cb.philox.default, self.seeds, self.next - 1, self._shape(), order)

    def fraction(self, bits: Node, dtype: torch.dtype) -> Node:
        """In [0, 1), also once rounded to `dtype`."""
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        word = self.to(bits, torch.int64 if digits > 31 else torch.int32)
        whole = self.again(aten.bitwise_and.Scalar, word, (1 << digits) - 1)
        return self.again(aten.mul.Tensor, self.to(whole, self.wide), 2.0**-digits)

    def below(self, p: Any) -> Node:
        compare = aten.lt.Tensor if isinstance(p, Node) else aten.lt.Scalar
        return self.again(compare, self.fraction(self.bits(), self.wide), p)

    def minus_log(self, bits: Node) -> Node:
        """Of a number in (0, 1), so it is finite and positive."""
        fraction = self.again(
            aten.clamp_min.default, self.fraction(bits, self.wide), torch.finfo(self.wide).eps / 4
        )
        return self.again(aten.neg.default, self.again(aten.log.default, fraction))

    def scaled(self, node: Node, scale: float, shift: Any = 0) -> Node:
        node = node if scale == 1 else self.again(aten.mul.Tensor, node, scale)
        return self.to(node if shift == 0 else self.op(aten.add.Tensor, node, shift), self.result.dtype)


def _result(node: Node) -> torch.Tensor:
    fake = node.meta["val"]
    return fake[0] if isinstance(fake, (list, tuple)) else fake


def _named(node: Node) -> dict[str, Any]:
    return by_name(node.target, node.args, node.kwargs)


def _uniform(draw: _Draw, given: dict[str, Any]) -> Node:
    low, high = given.get("from", 0), given.get("to", 1)
    value = draw.scaled(draw.fraction(draw.bits(), draw.result.dtype), high - low, low)
    if (low, high) == (0, 1):
        return value
    return draw.op(aten.masked_fill.Scalar, value, draw.op(aten.eq.Scalar, value, high), low)  # rounded up


def _normal(draw: _Draw, given: dict[str, Any]) -> Node:
    """Box and Muller's transform."""
    bits = draw.bits()
    more = draw.bits() if draw.wide == torch.float64 else draw.again(aten.__rshift__.Scalar, bits, 32)
    radius = draw.again(aten.sqrt.default, draw.again(aten.mul.Tensor, draw.minus_log(bits), 2))
    angle = draw.again(aten.mul.Tensor, draw.fraction(more, draw.wide), 2 * math.pi)
    value = draw.again(aten.mul.Tensor, radius, draw.again(aten.cos.default, angle))
    return draw.scaled(value, given.get("std", 1), given.get("mean", 0))


def _exponential(draw: _Draw, given: dict[str, Any]) -> Node:
    return draw.scaled(draw.minus_log(draw.bits()), 1 / given["lambd"])


def _integer(draw: _Draw, given: dict[str, Any]) -> Node:
    low = given.get("low", 0)
    positive = draw.again(aten.bitwise_and.Scalar, draw.bits(), (1 << 63) - 1)
    return draw.scaled(draw.again(aten.fmod.Scalar, positive, given["high"] - low), 1, low)


def _bernoulli(draw: _Draw, given: dict[str, Any]) -> Node:
    p = given.get("p", given["self"])
    p = draw.op(torch.ops.cb.probability.default, p) if isinstance(p, Node) else p
    return draw.to(draw.below(p), draw.result.dtype)


def _dropout(draw: _Draw, given: dict[str, Any]) -> list[Node]:
    kept = 1 - given["p"]
    mask = draw.below(kept)
    scaled = draw.op(aten.mul.Tensor, draw.op(aten.mul.Tensor, mask, given["input"]), kept and 1 / kept)
    return [scaled, mask]


def _is_number(*values: Any) -> bool:
    return all(isinstance(value, (int, float)) and math.isfinite(value) for value in values)


def _bounds_fit(given: dict[str, Any], dtype: torch.dtype) -> bool:
    low, high = given.get("from", 0), given.get("to", 1)
    return _is_number(low, high) and low <= high and max(-low, high, high - low) <= torch.finfo(dtype).max


def _range_fits(given: dict[str, Any], dtype: torch.dtype) -> bool:
    low, high = given.get("low", 0), given["high"]
    if not _is_number(low, high) or dtype not in (*_FLOATS, torch.int32, torch.int64, torch.uint8):
        return False
    most = 2 / torch.finfo(dtype).eps if dtype in _FLOATS else torch.iinfo(dtype).max
    return -most * dtype.is_signed <= low < high <= most + 1 and high - low <= MAX_INTEGER_RANGE


def _is_deviation(given: dict[str, Any], dtype: torch.dtype) -> bool:
    return _is_number(given.get("std", 1)) and given.get("std", 1) >= 0


def _is_probability(given: dict[str, Any], dtype: torch.dtype) -> bool:
    p: Any = given.get("p", given.get("self"))
    fits = p.meta["val"].is_floating_point() if isinstance(p, Node) else 0 <= p <= 1
    return fits and given.get("train") is not False


Rule = Callable[[_Draw, dict[str, Any]], Any]
Condition = Callable[[dict[str, Any], torch.dtype], bool]

# Each rule, with the arguments that it takes. The others stay with ATen, which raises for those that are bad.
_TABLE: dict[str, tuple[Rule, Condition]] = {
    "rand rand_like uniform": (_uniform, _bounds_fit),
    "randn randn_like normal.float_float normal.Tensor_float normal_functional": (_normal, _is_deviation),
    "exponential": (_exponential, lambda given, _: given["lambd"] > 0),
    "randint randint.low randint_like randint_like.low_dtype": (_integer, _range_fits),
    "bernoulli bernoulli.p bernoulli.Tensor": (_bernoulli, _is_probability),
    "native_dropout": (_dropout, _is_probability),
}
_RULES: dict[OpOverload, tuple[Rule, Condition]] = {
    operator.attrgetter(name if "." in name else f"{name}.default")(aten): row
    for names, row in _TABLE.items()
    for name in names.split()
}


def _fuses(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _RULES:
        return False
    given, result, (rule, condition) = _named(node), _result(node), _RULES[node.target]
    own_stream = given.get("generator") is not None or given.get("pin_memory")
    operands = [each.meta.get("val") for each in node.all_input_nodes]
    plain = result.device.type in ("cpu", "cuda") and result.layout == torch.strided
    plain = plain and all(each.device == result.device for each in operands if isinstance(each, torch.Tensor))
    typed = result.dtype in _FLOATS or (rule in (_integer, _bernoulli) and not result.is_complex())
    return not own_stream and plain and typed and condition(given, result.dtype)


def fuse_random(graph: Graph) -> None:
    groups: dict[tuple[torch.device, bool], list[Node]] = defaultdict(list)
    for node in filter(_fuses, graph.nodes):
        in_backward = "backward" in node.meta.get("partitioner_tag", "")
        groups[_result(node).device, in_backward].append(node)
    for (device, _), nodes in groups.items():
        count = sum(1 + (_RULES[n.target][0] is _normal and _result(n).dtype == torch.float64) for n in nodes)
        limits = torch.iinfo(torch.int64)
        seeds = Before(nodes[0])(aten.randint.low, limits.min, limits.max, [count], device=device)
        seeds.meta.pop("recompute", None)  # even under activation checkpointing, it is drawn once
        used = 0
        for node in nodes:
            draw = _Draw(node, seeds, used)
            _replace(node, _RULES[node.target][0](draw, _named(node)))
            used = draw.next


def _replace(node: Node, new: Node | list[Node]) -> None:
    for reader in [user for user in node.users if user.target is KEEP]:  # its seed is drawn in any case
        node.graph.erase_node(reader)
    if isinstance(new, list):
        for user in items(node):
            _replace(user, new[user.args[1]])
    else:
        node.replace_all_uses_with(new)
    node.graph.erase_node(node)
