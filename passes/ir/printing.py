"""The IR as text, for people, for tests, and as the key of a kernel."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.blocks import body_of
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Atom, Div, Index, Indirect, Mod
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Call, Graph, Stage, Variable, leaves
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.ir.values import Expr, postorder

if TYPE_CHECKING:
    from compilebackend.passes.ir.kernels import Kernel


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def comment(text: str) -> str:
    """A line break in the user's text would end the comment."""
    return "# " + "".join(c if c.isprintable() else " " for c in text).rstrip()


def graph_text(graph: Graph[Any], origins: bool = False) -> str:
    """With `origins`, comments give the operators and the user's lines of each step."""
    blocks = ["\n".join(f"input {_declared(each)}" for each in graph.inputs)]
    for step in graph.steps:
        notes = [comment(f"{origin.operator}  {origin.line}") for origin in step.origins if origins]
        blocks.append("\n".join([*notes, step_text(step)]))
    return "\n\n".join([*blocks, f"return {_names(graph.returned)}\n"])


def step_text(step: Stage | Nest | Kernel | Call) -> str:
    if isinstance(step, Call):
        results = ", ".join(map(_declared, [*leaves(step.results), *step.writes])) or "_"
        call = f"{results} = {step.origin.operator}({_names(step.reads)})"
        if body := body_of(step):
            return f"{call}, in blocks:\n{textwrap.indent(graph_text(body).rstrip(), '    ')}"
        return f"{call}  {comment(step.reason)}" if step.reason else call
    if isinstance(step, Stage):
        return f"{_declared(step.buffer)}\n{_Loops().stage(step)}"
    if isinstance(step, Nest):
        return f"{', '.join(map(_declared, step.writes))}\n{_Loops().nest(step)}"
    return f"{step.name}({_names(storage for storage, _ in step.pointers)})\n{step.text}"


def kernel_text(kernel: Kernel) -> str:
    """It names parameters by position, and has to hold all that the kernel's code depends on."""
    params = [f"p{position}: *{short_name(dtype)}" for (_, dtype), position in kernel.pointers.items()]
    params += [f"{name} ~ {s.hint} >= {s.lower}" for s, name in kernel.symbols.items()]
    params += [f"{name}: {short_name(value.dtype)}" for value, name in kernel.scalars.items()]
    return "\n".join([f"kernel({', '.join(params)})", *(_Loops(kernel).nest(nest) for nest in kernel.nests)])


def _names(buffers: Iterable[Buffer]) -> str:
    return ", ".join(each.name for each in buffers)


def _declared(value: Any) -> str:
    if isinstance(value, Buffer):
        return f"{value.name}: {short_name(value.dtype)}{list(value.shape)}"
    return value.name if isinstance(value, Variable) else "_"


class _Loops:
    """Prints one stage or nest, in the names of a kernel's parameters or else in the graph's."""

    def __init__(self, kernel: Kernel | None = None) -> None:
        self._kernel = kernel
        self._symbols, self._scalars = (kernel.symbols, kernel.scalars) if kernel else ({}, {})
        self._names: dict[Expr, str] = {}

    def stage(self, stage: Stage) -> str:
        lines = self._body(stage, postorder(stage.roots))
        store = f"{stage.mode} {self._element(stage.buffer, stage.coords)}, {self._names[stage.value]}"
        return "\n".join([*lines, f"    {store}{self._condition(stage.mask)}"])

    def nest(self, nest: Nest) -> str:
        lines = self._body(nest, nest.values, f" in {nest.parts} parts" if nest.parts else "")
        for store in nest.stores:
            notes = " each" * store.inner + " scattered" * store.scatters
            notes += f" over {self._buffer(store.buffer.donor)}" if store.buffer.donor else ""
            notes += self._condition(store.mask)
            notes += f" by {self._size(store.buffer.strides[0])}" if store.mode == "partial" else ""
            target = self._element(store.buffer, (store.index,))
            lines.append(f"    {store.mode} {target}, {self._names[store.value]}{notes}")
        if isinstance(nest, Tile):
            visible, alarms = (
                ", ".join(map(self._names.__getitem__, v)) for v in (nest.visible, nest.alarms)
            )
            lines.append(f"    as a tile{' in tf32' * nest.tf32}, within [{visible}] unless [{alarms}]")
        return "\n".join(lines)

    def _body(self, work: Stage | Nest, values: list[Expr], note: str = "") -> list[str]:
        loops = ", ".join(f"{var} < {self._size(var.extent)}" for var in work.outer + work.inner)
        lines, names = [f"  for {loops or 'once'}{note}:"], self._names
        for value in values:
            words = [names[arg] for arg in value.args]
            if value.op in ("read", "load"):
                words.insert(0, self._element(value.buffer, value.indices))
            elif value.indices:
                words.append(self._index(value.index))
            elif value.op == "reduce":
                reducer, which = value.attr
                words.append(f"{reducer}.{which}" if which else reducer)
            elif value.op == "dot":
                words += [f"{var} < {self._size(var.extent)}" for var in value.attr.over]
                words.append(short_name(value.attr.dtype))
            elif value.attr is not None:
                words.append(self._scalars.get(value) or str(value.attr))
            names[value] = f"v{len(names)}"
            lines.append(f"    {names[value]}: {short_name(value.dtype)} = {value.op} {', '.join(words)}")
        return lines

    def _condition(self, mask: Expr | None) -> str:
        return "" if mask is None else f" if {self._names[mask]}"

    def _element(self, buffer: Buffer, indices: tuple[Index, ...]) -> str:
        return f"{self._buffer(buffer)}[{', '.join(map(self._index, indices))}]"

    def _buffer(self, buffer: Buffer) -> str:
        return f"p{self._kernel.pointer(buffer)}" if self._kernel else buffer.name

    def _index(self, index: Index) -> str:
        return index.render(self._atom, self._size)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, (Div, Mod)):
            sign = "//" if isinstance(atom, Div) else "%"
            return f"(({self._index(atom.of)}) {sign} {self._size(atom.by)})"
        return self._names[atom.value] if isinstance(atom, Indirect) else repr(atom)

    def _size(self, size: sizes.Size) -> str:
        return sizes.render(size, self._symbols)
