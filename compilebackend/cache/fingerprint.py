"""Describes graphs and values as text that is equal, in any process, only if they compile to the same code.

Whatever is not known to be described in full raises `Uncacheable`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from compilebackend.cache import environment
from compilebackend.passes.diagnostics import log
from compilebackend.torch_private.fakes import FakeTensor, real_tensors
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, OpOverloadPacket
from compilebackend.torch_private.registrations import declaration
from compilebackend.torch_private.tensors import is_zero_tensor, storage_id, without_transforms

_PRINTED = (type(None), type(...), bool, int, str, bytes, torch.dtype, torch.layout, torch.memory_format)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BUILTIN_NAMESPACES = ("aten", "prims", "prim", "cb")
_STANDARD_MODULES = ("builtins", "math", "operator", "_operator")
_TORCH_FOLDER = torch.__path__[0]
# Where a node came from, and what other notes imply. A note that is not listed here is part of the key.
_IGNORED_NOTES = frozenset(
    """
    stack_trace nn_module_stack source_fn_stack fwd_nn_module_stack fwd_source_fn_stack fwd_stack_trace
    from_node torch_fn seq_nr desc tensor_meta grapharg creation_timestamp ac_graph_id backend_id
    dynamo_compile_id dynamo_flat_name_to_original_fqn
    """.split()  # noqa: SIM905
)


class Uncacheable(Exception):
    """Says why."""


@contextlib.contextmanager
def giving_up(outcome: str) -> Iterator[None]:
    """Whatever keeps something out of the cache is logged, and the compile goes on without the cache."""
    try:
        yield
    except Exception as error:
        log("cache", f"{outcome}: {error if isinstance(error, Uncacheable) else repr(error)}")


def is_builtin(op: OpOverload) -> bool:
    return op.namespace in _BUILTIN_NAMESPACES


def overloads_of(value: Any) -> list[OpOverload]:
    if isinstance(value, OpOverloadPacket):
        return [getattr(value, name) for name in value.overloads()]
    return [value] if isinstance(value, OpOverload) else []


class Fingerprint:
    """`inspect_node` may refuse a node, by raising."""

    def __init__(self, inspect_node: Callable[[Node], None] = lambda node: None) -> None:
        self._inspect_node = inspect_node
        self._hash = hashlib.sha256()
        self._nodes: dict[Node, str] = {}
        self._storages: dict[int, int] = {}
        self._expressions: dict[sympy.Basic, str] = {}
        self._devices: set[torch.device] = set()
        self._shape_env: Any = None
        self.hints: dict[str, int] = {}  # of each symbolic size; they are left out of the digest

    def add(self, *values: Any) -> None:
        self._hash.update(f"{self._text(values)}\n".encode(errors="backslashreplace"))

    def digest(self) -> str:
        """Of all that was added, the hardware that it names, and what is known about its symbols."""
        self.add([(device, environment.hardware(device)) for device in sorted(self._devices, key=str)])
        if (env := self._shape_env) is not None:
            symbols = sorted({s for each in self._expressions for s in each.free_symbols}, key=str)
            self.add([(symbol, str(env.var_to_range.get(symbol))) for symbol in symbols], str(env.settings))
            assertions = (each for group in env.deferred_runtime_asserts.values() for each in group)
            self.add(sorted(str(each.expr) for each in (*env.guards, *assertions)))
        return self._hash.hexdigest()

    def _text(self, value: Any) -> str:
        kind = type(value)
        if kind is Node:
            return self._nodes[value]
        if kind in _PRINTED or kind is torch.device:
            return repr(value)
        if isinstance(value, (tuple, list)):
            return f"{kind.__name__}({','.join(map(self._text, value))})"
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind is float:
            return f"{value!r}{'-' * (math.copysign(1, value) < 0)}"  # a NaN prints without its sign
        if isinstance(value, dict):
            return f"dict {self._text(list(value.items()))}"
        if isinstance(value, _SYMBOLIC):
            return self._symbolic(value)
        if overloads := overloads_of(value):
            return f"{value} {[declaration(op) for op in overloads if not is_builtin(op)]}"
        if kind is complex:
            return f"complex {self._text((value.real, value.imag))}"
        if kind in (slice, range):
            return f"{kind.__name__} {self._text((value.start, value.stop, value.step))}"
        if kind in (set, frozenset):
            return f"set {sorted(map(self._text, value))}"
        if isinstance(value, sympy.Basic):
            return self._expression(value)
        if isinstance(value, GraphModule):
            return self._module(value)
        if isinstance(value, HigherOrderOperator):
            return f"higher_order.{value.name()}"
        if isinstance(value, enum.Enum) or hasattr(kind, "__members__"):  # the second is pybind's
            return f"{kind.__module__}.{kind.__qualname__}.{value.name} {self._text(value.value)}"
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith(("torch.", "compilebackend.")):
            fields = [getattr(value, field.name) for field in dataclasses.fields(kind)]
            return f"{kind.__qualname__} {self._text(fields)}"
        return _function_name(value)

    def _expression(self, expression: sympy.Basic) -> str:
        if expression not in self._expressions:
            self._expressions[expression] = f"<{expression}>"
        return self._expressions[expression]

    def _symbolic(self, value: Any) -> str:
        node = value.node
        if not hasattr(node, "expr"):
            raise Uncacheable("it has a nested tensor's size")
        self._shape_env = node.shape_env
        text = self._expression(node.expr)
        if node.expr.is_Symbol and type(node.hint) is int:
            self.hints[text] = node.hint
        return text

    def _tensor(self, tensor: torch.Tensor) -> str:
        if type(tensor) not in (FakeTensor, torch.Tensor):
            raise Uncacheable(f"it has a {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Uncacheable("it has a sparse, nested or quantized tensor")
        device = tensor.fake_device if type(tensor) is FakeTensor else tensor.device
        self._devices.add(device)
        tensor = without_transforms(tensor)
        storage = self._storages.setdefault(storage_id(tensor), len(self._storages))
        layout = self._text((*tensor.shape, *tensor.stride(), tensor.storage_offset()))
        bits = tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), is_zero_tensor(tensor)
        text = f"tensor {device} {tensor.dtype} {storage} {layout} {bits}"
        return text if type(tensor) is FakeTensor else f"{text} {_contents(tensor)}"

    def _module(self, module: GraphModule) -> str:
        """It is hashed as it goes, since the text of a large graph would take more memory than the graph."""
        self.add("graph", _notes(module.meta.items()))
        for node in module.graph.nodes:
            self._inspect_node(node)
            self._nodes[node] = f"%{len(self._nodes)}"
            self.add(node.op, _target(module, node), node.args, node.kwargs, _notes(node.meta.items()))
        return "end of graph"


def _notes(notes: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in notes if name not in _IGNORED_NOTES]


def _target(module: GraphModule, node: Node) -> Any:
    if node.op == "placeholder":
        return None  # its name comes from the user's variables
    if node.op == "call_method":
        method = inspect.getattr_static(torch.Tensor, node.target, None)
        return node.target, method if inspect.isfunction(method) and _is_foreign(method) else None
    if node.op not in ("get_attr", "call_module"):
        return node.target
    value = operator.attrgetter(node.target)(module)
    is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    if isinstance(value, torch.Tensor) and not is_literal:
        raise Uncacheable("it holds a tensor that its owner may change")
    return value


def _contents(tensor: torch.Tensor) -> str:
    with real_tensors():
        return repr(tensor.cpu().contiguous().view(-1).view(torch.uint8).tolist())


def _is_foreign(function: Any) -> bool:
    return not function.__code__.co_filename.startswith(_TORCH_FOLDER)


def _function_name(value: Any) -> str:
    """Only for the functions and classes of Python and torch, whose code the versions pin down."""
    owner = getattr(value, "__objclass__", None)  # of a method written in C
    module, name = str(getattr(owner or value, "__module__", "")), str(getattr(value, "__name__", ""))
    if module.startswith("compilebackend.passes.") and getattr(sys.modules[module], name, None) is value:
        return f"{module}.{name}"  # a rewrite put it there, and our source is in every key
    if module.partition(".")[0] in ("torch", *_STANDARD_MODULES):
        if inspect.isbuiltin(value) or (owner and inspect.ismethoddescriptor(value)):
            return f"{module}.{value.__qualname__}"
        homes = sys.modules.get(module), torch.Tensor
        named = any(getattr(home, name, None) is value for home in homes)
        if named and (inspect.isclass(value) or (inspect.isfunction(value) and not _is_foreign(value))):
            return f"{module}.{value.__qualname__}"
    raise Uncacheable(f"it refers to {getattr(value, '__qualname__', None) or f'a {type(value).__name__}'}")
