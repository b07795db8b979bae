"""Finds the stretches of Dynamo's graph that repeat, such as a model's layers."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from compilebackend.passes.lowering.graph import origin_of
from compilebackend.torch_private.dynamo import HARMLESS_CALLS, OPERATOR_MODULES
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.grad_state import is_written
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from compilebackend.torch_private.tensors import storage_id

MIN_USES = 3  # with gradients, the first use costs more to record than to trace
MIN_NODES = 3  # in a use: wrapping its inputs and results costs about as much as tracing one node
MIN_WINDOW = 12  # nodes; a shorter period is taken several times over
PERIODS_TRIED = 8  # the commonest distances between equal nodes

# Where these return their operand or a view of it, they have done nothing else.
_VIEWS = """
    view view_as reshape reshape_as flatten unflatten transpose swapaxes t permute movedim expand expand_as
    unsqueeze squeeze getitem select narrow split chunk unbind contiguous to type_as float half bfloat16
""".split()  # noqa: SIM905
# They write to an operand without a sign of it.
_UNSURE = ("batch_norm", "instance_norm", "rrelu", "fake_quant")
_LITERALS = (type(None), type(...), bool, int, float, str, Node)
_LITERALS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]


class _Sort(enum.Enum):
    FRESH = enum.auto()  # its results have memory of their own, and it writes to no other
    FREE = enum.auto()  # a view or a size, which may be taken twice
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Use:
    """Consecutive nodes. Their `results` share no memory, so no alias is hidden from AOTAutograd."""

    nodes: Sequence[Node]
    inputs: list[Node]
    results: list[Node]
    outside: set[Node]  # views and sizes that later nodes read. These are traced in the ordinary way too.
    kind: Hashable  # equal where the nodes are


def find_repeats(module: GraphModule) -> list[Use]:
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    if len(calls) < MIN_USES * MIN_WINDOW or not all(map(_is_understood, calls)):
        return []
    training = any(each.requires_grad for node in calls for each in _tensors(node))
    kinds: dict[Hashable, list[Use]] = defaultdict(list)
    for window in _windows(calls):
        sorts = {node: _sort(node, training) for node in window}
        for is_other, nodes in itertools.groupby(window, lambda node: sorts[node] is _Sort.OTHER):  # noqa: B023
            if not is_other and (use := _use(list(nodes), sorts)):
                kinds[use.kind].append(use)
    repeated = [uses for uses in kinds.values() if len(uses) >= MIN_USES]
    for uses in repeated:
        _equate_sizes(uses)
    return [dataclasses.replace(use, kind=number) for number, uses in enumerate(repeated) for use in uses]


def _equate_sizes(uses: Sequence[Use]) -> None:
    """Dynamo gives each layer's cache a symbol of its own, and each layer would then need its own trace.

    Sizes that agree in every use get a guard that says so. If it ever fails, the next compile has none.
    """

    def sizes_of(use: Use) -> list[Any]:
        values = (_value(each) for each in use.inputs)
        return [n for each in values for n in (each.shape if isinstance(each, torch.Tensor) else [each])]

    def is_plain_symbol(size: Any) -> bool:
        """An overridden hint is not the real size, so a guard on it might fail at once."""
        is_symbol = type(size) is torch.SymInt and size.node.expr.is_Symbol
        return is_symbol and size.node.expr not in size.node.shape_env.var_to_hint_override

    for first, *others in zip(*map(sizes_of, uses)):
        if all(map(is_plain_symbol, (first, *others))):
            facts = lambda size: (size.node.hint, size.node.shape_env.var_to_range[size.node.expr])
            if all(facts(each) == facts(first) for each in others):
                for each in others:
                    bool(each == first)


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _leaves(node: Node) -> Sequence[Any]:
    return value if isinstance(value := _value(node), (tuple, list)) else [value]


def _tensors(node: Node) -> list[torch.Tensor]:
    return [each for each in _leaves(node) if isinstance(each, torch.Tensor)]


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_torchs(node: Node) -> bool:
    if node.op == "call_method":
        method = inspect.getattr_static(torch.Tensor, str(node.target), None)
        return method is not None and getattr(method, "__module__", "torch") in OPERATOR_MODULES
    if isinstance(node.target, (OpOverload, OpOverloadPacket)):
        return str(node.target).startswith("aten.")
    return node.target is getattr or getattr(node.target, "__module__", None) in OPERATOR_MODULES


def _is_understood(node: Node) -> bool:
    """Other code may set a flag, or ask autograd about a tensor that a use hides from it."""
    name, home = _name(node), str(getattr(node.target, "__module__", ""))
    if isinstance(node.target, (OpOverload, OpOverloadPacket)) or home == "_operator":
        return True
    if name in HARMLESS_CALLS:
        return isinstance(node.target, HigherOrderOperator) or home.partition(".")[0] == "torch"
    return _is_torchs(node) and _value(node) is not None and "hook" not in name and "grad" not in name


def _windows(calls: list[Node]) -> Iterator[list[Node]]:
    """Each period of each run that repeats itself, the longest runs first."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_token(node), len(numbers)) for node in calls]
    latest: dict[int, int] = {}
    distances: Counter[int] = Counter()
    for at, token in enumerate(tokens):
        distances[at - latest.get(token, at)] += 1
        latest[token] = at
    del distances[0]
    runs = []
    for period, _ in distances.most_common(PERIODS_TRIED):
        start = 0
        for repeats, group in itertools.groupby(map(operator.eq, tokens, tokens[period:])):
            count = len(list(group))
            if repeats and count + period >= MIN_USES * max(period, MIN_WINDOW):
                runs.append((count, start, period))
            start += count
    taken, live = [False] * len(calls), _live_values(calls)
    for count, start, period in sorted(runs, reverse=True):
        size, end = period * -(-MIN_WINDOW // period), start + count + period
        first = min(range(start, start + (end - start) % size + 1), key=lambda at: live[at + size])
        for at in range(first, end - size + 1, size):
            if not any(taken[at : at + size]):
                taken[at : at + size] = [True] * size
                yield calls[at : at + size]


def _token(node: Node) -> Hashable:
    sizes = tuple(n if type(n) is int else None for each in _tensors(node) for n in each.shape)
    return _name(node), origin_of(node).line, sizes


def _live_values(calls: list[Node]) -> list[int]:
    """Before each position, how many earlier results are still to be read."""
    positions, changes = {node: at for at, node in enumerate(calls)}, [0] * (len(calls) + 2)
    for node, at in positions.items():
        changes[at + 1] += 1
        changes[max((positions.get(user, len(calls)) for user in node.users), default=at) + 1] -= 1
    return list(itertools.accumulate(changes))


def _is_plain(value: Any) -> bool:
    if type(value) is FakeTensor:
        usual = value.layout is torch.strided and not (value.is_complex() or value.is_quantized)
        if not usual or value.is_nested or value.is_neg():
            return False
        return all(map(_is_plain, value.shape))
    return type(value) is int or (type(value) is torch.SymInt and not free_unbacked_symbols(value))


def _sort(node: Node, training: bool) -> _Sort:
    name, involved = _name(node), (node, *node.all_input_nodes)
    literals: list[Any] = []
    map_aggregate((node.args, node.kwargs), literals.append)
    if (
        not _is_torchs(node)
        or name.endswith("_")
        or name.endswith(_UNSURE)
        or node.meta.get("custom")
        or any(node.kwargs.get(key) not in (None, False) for key in ("out", "inplace", "requires_grad"))
        or not all(type(each) in _LITERALS for each in literals)
        or not all(_is_plain(leaf) for each in involved for leaf in _leaves(each))
        or (training and any(is_written(tensor) for each in involved for tensor in _tensors(each)))
        or (name.startswith("embedding") and any(map(is_written, _tensors(involved[-1]))))  # `max_norm`
    ):
        return _Sort.OTHER
    if not _tensors(node):
        return _Sort.FREE
    if name == "getitem" and isinstance(_value(involved[1]), (tuple, list)):
        return _sort(involved[1], training)
    given = {storage_id(tensor) for each in involved[1:] for tensor in _tensors(each)}
    if given.isdisjoint(map(storage_id, _tensors(node))):
        return _Sort.FRESH
    is_idle = name == "dropout" and len(node.args) > 2 and (node.args[1] == 0 or node.args[2] is False)
    return _Sort.FREE if is_idle or name in _VIEWS else _Sort.OTHER


def _use(nodes: list[Node], sorts: dict[Node, _Sort]) -> Use | None:
    inside, outside, results = set(nodes), set(), []
    for node in reversed(nodes):
        if all(user in inside for user in node.users):
            continue
        if sorts[node] is _Sort.FRESH:
            results.append(node)
            continue
        if any(user in inside for user in node.users) and any(each.requires_grad for each in _tensors(node)):
            return None  # the backward would undo the view twice
        inside.remove(node)
        outside.add(node)
    names: dict[Node, Any] = {node: {at} for at, node in enumerate(nodes)}  # no literal prints as a set
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in names))
    names |= {node: {-1 - at} for at, node in enumerate(inputs)}
    are_single = all(
        isinstance(_value(each), (torch.Tensor, torch.SymInt, int)) for each in (*inputs, *results)
    )
    is_folded = any(getattr(_value(each), "constant", None) is not None for each in results)  # by tracing
    if is_folded or len(inside) < MIN_NODES or not results or not are_single:
        return None
    calls = tuple((node.target, repr(map_arg((node.args, node.kwargs), names.__getitem__))) for node in nodes)
    lines = tuple(origin_of(node).line for node in nodes)
    # Slices of one tensor would each need a trace of their own.
    offsets = tuple(str(tensor.storage_offset()) for each in inputs for tensor in _tensors(each))
    return Use(nodes, inputs, results, outside, (calls, lines, offsets, tuple(map(nodes.index, results))))
