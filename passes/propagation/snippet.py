"""Writes the `register_fake` function that describes an operator call."""

from __future__ import annotations

import keyword
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from compilebackend.passes.memo import Memo
from compilebackend.passes.propagation.signature import Size, TensorSpec, axis_order, returned_argument
from compilebackend.torch_private import trees
from compilebackend.torch_private.operators import OpOverload, schema_of

_FUNCTIONS = {"Max": "torch.sym_max", "Min": "torch.sym_min"}
_OPERATORS = {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "PowByNatural": "**"}


def remember(op: OpOverload, arguments: Any, results: Any) -> None:
    """An operator's latest traced call and its declared results, for repairs that happen at run time."""
    plain = trees.tree_map_only(torch.Tensor, lambda _: None, arguments)  # a sparse one has no spec
    Memo().put("declaration", op.name(), (op, plain, results))


def fake_kernel(op: OpOverload, arguments: Any, results: Any) -> str:
    """`arguments` follow the schema's order. Both are described as by `signature.describe`."""
    writer = _SnippetWriter(op, arguments)
    returned = writer.results(results)
    return _function(op, [*writer.lines, f"return {returned}"])


def blank_fake_kernel(op: OpOverload) -> str:
    """For an operator whose results are unknown: the author fills in the sizes."""
    tensors = [_name(a) for a in schema_of(op).arguments if str(a.type) == "Tensor"]
    tensor = f"{tensors[0]}.new_empty(...)" if tensors else "torch.empty(..., device=...)"
    blanks = {"Tensor": tensor, "Optional[Tensor]": tensor, "List[Tensor]": f"[{tensor}, ...]"}
    returned = ", ".join(blanks.get(str(result.type), "...") for result in schema_of(op).returns)
    advice = "# Give each result's sizes; torch.library.get_ctx().new_dynamic_size() if they depend on data."
    return _function(op, [advice, f"return {returned}"] if returned else ["return None"])


def _name(argument: torch.Argument) -> str:
    return argument.name + "_" * keyword.iskeyword(argument.name)


def _function(op: OpOverload, body: list[str]) -> str:
    parameters = []
    for argument in schema_of(op).arguments:
        if argument.kwarg_only and "*" not in parameters:
            parameters.append("*")
        default = f"={argument.default_value!r}" if argument.has_default_value() else ""
        parameters.append(_name(argument) + default)
    head = [f'@torch.library.register_fake("{op.name()}")', f"def _({', '.join(parameters)}):"]
    return "\n".join(head + [f"    {line}" for line in body]) + "\n"


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _named(f"{name}[{index}]", item)
    else:
        yield name, value


class _SnippetWriter:
    def __init__(self, op: OpOverload, arguments: Any) -> None:
        self.op, self.schema = op, schema_of(op)
        pairs = zip(self.schema.arguments, arguments)
        self.named = [pair for argument, value in pairs for pair in _named(_name(argument), value)]
        self.tensors = [(name, value) for name, value in self.named if isinstance(value, TensorSpec)]
        self.lines: list[str] = []
        self.dynamic: dict[sympy.Symbol, str] = {}

    def results(self, results: Any) -> str:
        declared = self.schema.returns
        each = zip(declared, results if len(declared) > 1 else [results])
        return ", ".join(self.mutated(result) or self.value(value) for result, value in each)

    def mutated(self, result: torch.Argument) -> str | None:
        position = returned_argument(self.op, result)
        return None if position is None else _name(self.schema.arguments[position])

    def value(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, TensorSpec):
            return self.tensor(value)
        if isinstance(value, type):  # a number that is only known at run time
            return "torch.library.get_ctx().new_dynamic_size()" if value is int else "..."
        return self.expression(value) if isinstance(value, sympy.Basic) else repr(value)

    def tensor(self, spec: TensorSpec) -> str:
        sizes = [self.size(size, axis) for axis, size in enumerate(spec.sizes)]
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        neighbours = [pair for pair in self.tensors if pair[1].device == spec.device]
        like = next((name for name, given in neighbours if given.dtype == spec.dtype), None)
        source = like or next((name for name, _ in neighbours), None)
        if source is not None and "[" in source:  # any entry of a list may be None
            source = self.first_of(source.partition("[")[0])
        dtype = f"{source}.dtype" if like else str(spec.dtype)
        given = next((name for name, value in self.named if value == spec.device), repr(spec.device.type))
        placement = f"dtype={dtype}, device={f'{source}.device' if source else given}"
        order = axis_order(spec)
        if order != tuple(sorted(order)):
            return f"torch.empty_permuted({shape}, {order}, {placement})"
        if source is None:
            return f"torch.empty({shape}, {placement})"
        return f"{source}.new_empty({shape}{'' if like else f', dtype={dtype}'})"

    def first_of(self, name: str) -> str:
        line = f"first_of_{name} = next(t for t in {name} if t is not None)"
        if line not in self.lines:
            self.lines.append(line)
        return f"first_of_{name}"

    def size(self, size: Size, axis: int) -> str:
        """A constant is taken for the input size that equals it, on the same axis if there is one."""
        if isinstance(size, int) and size < 2:
            return str(size)
        return self.source_of(size, axis) or self.expression(size)

    def source_of(self, size: Size, axis: int) -> str | None:
        matches = [
            (position != axis, f"{name}.shape[{position}]")
            for name, spec in self.tensors
            for position, given in enumerate(spec.sizes)
            if given == size
        ]
        numbers = [name for name, value in self.named if isinstance(value, Size) and value == size]
        return min(matches, key=lambda match: match[0])[1] if matches else next(iter(numbers), None)

    def expression(self, size: Size) -> str:
        if not isinstance(size, sympy.Basic) or size.is_number:
            return str(size)
        if source := self.source_of(size, 0):
            return source
        if size.is_Symbol:
            if size not in self.dynamic:
                self.dynamic[size] = f"size{len(self.dynamic)}"
                self.lines.append(f"{self.dynamic[size]} = torch.library.get_ctx().new_dynamic_size()")
            return self.dynamic[size]
        kind, parts = type(size).__name__, [self.expression(part) for part in size.args]
        if operator := {"Add": "+", "Mul": "*", "Pow": "**", **_OPERATORS}.get(kind):
            return f"({f' {operator} '.join(parts)})"
        return f"{_FUNCTIONS.get(kind, kind)}({', '.join(parts)})"


def corrected_fake_kernel(name: str, position: int, actual: TensorSpec) -> str:
    """The declared fake kernel with the result at `position` made to describe `actual`."""
    if (traced := Memo().get("declaration", name)) is None:  # the graph came from a cache
        made = f"torch.empty_strided({actual.sizes}, {actual.strides}, dtype={actual.dtype}, device=...)"
        return f"# Result {position} of the fake kernel of {name}, for these inputs:\n{made}\n"
    op, arguments, results = traced
    leaves, structure = trees.tree_flatten(results)
    if position < len(leaves):
        declared = leaves[position]
        if isinstance(declared, TensorSpec) and len(declared.sizes) == len(actual.sizes):
            pairs = zip(declared.sizes, actual.sizes)
            sizes = tuple(real if isinstance(size, int) else size for size, real in pairs)
            actual = TensorSpec(sizes, actual.strides, actual.dtype, actual.device)
        leaves[position] = actual
    return fake_kernel(op, arguments, trees.tree_unflatten(leaves, structure))
