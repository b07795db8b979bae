"""The steps of a graph between lowering and code generation: stages of computation, and calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index, Var
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.values import TRUE, Expr, postorder

Work = TypeVar("Work")

# The higher-order operators whose subgraphs are compiled. The program's runtime has a function for each.
CONTROL_FLOW = ("cond", "scan", "while_loop", "while_loop_stack_output", "invoke_subgraph")


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """`buffer[coords] = value`, at each point of `outer` and, for a scan, of `inner`."""

    buffer: Buffer
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    coords: tuple[Index, ...]
    value: Expr
    origins: tuple[Origin, ...]
    defines: bool = True  # it gives every element of a new buffer, by its coordinates
    mask: Expr | None = None
    mode: str = "set"
    scatters: bool = False

    @property
    def roots(self) -> list[Expr]:
        indirect = [value for coord in self.coords for value in coord.values]
        return [self.value, *indirect, *([] if self.mask is None else [self.mask])]

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(value.buffer for value in postorder(self.roots) if value.op == "read"))

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]

    @property
    def variables(self) -> list[str]:
        return [value.attr for value in postorder(self.roots) if value.op == "scalar"]

    def rewritten(self, rewriter: Rewriter) -> Stage:
        coords, value = tuple(map(rewriter.index, self.coords)), rewriter(self.value)
        mask = None if self.mask is None else rewriter(self.mask)
        return dataclasses.replace(self, coords=coords, value=value, mask=None if mask is TRUE else mask)


class Variable(NamedTuple):
    """A Python value of the program that is no tensor: a float, a bool, a process group."""

    name: str
    dtype: torch.dtype | None = None  # for a number: bool, int64 or float64


class Strided(NamedTuple):
    """A tensor argument with its exact strides. They matter to some libraries even along a size of 1."""

    array: Array
    strides: tuple[Size, ...] | None = None  # None: whatever layout the buffer gets

    @property
    def final_strides(self) -> tuple[Size, ...]:
        """Once the graph is scheduled."""
        layout = self.array.layout()
        assert layout is not None
        return layout[0] if self.strides is None else self.strides


class Subgraph(NamedTuple):
    """A constant that is a compiled program, such as a branch of `cond`."""

    program: Any


class Routine:
    """A call's target that is compiled code, and returns just what was declared.

    A program calls what its `load()` gives, unless it joins runs.
    """

    name: str
    joins_runs = False  # it is native code on the host, which one call can start among kernels

    @property
    def source(self) -> str:
        """Of the code that was generated for this call alone."""
        return ""

    def built(self) -> Routine:
        """With its code compiled. Lowering and scheduling only describe a routine."""
        return self


class Binding(NamedTuple):
    """`symbol = source`, in Python text."""

    symbol: str
    source: str


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """`results = target(*args, **kwargs)`. Arguments nest in lists, tuples and dicts."""

    target: Any
    args: tuple
    kwargs: dict[str, Any]
    results: Any  # a Buffer, a Variable, None, or a list of such
    origin: Origin
    reason: str = ""  # why no kernel was generated; empty for library work and for plain Python
    writes: tuple[Buffer, ...] = ()  # the new versions of the arguments that it mutates
    ordered: bool = False  # it has effects, or draws random numbers, so it stays in line and is never dropped
    bindings: tuple[Binding, ...] = ()  # sizes that depend on its results
    trusted: bool = True  # it keeps no reference to its arguments, and its results are fresh or `alias_of`
    absorbed: tuple[Origin, ...] = ()  # of the elementwise work that it does on the way out

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return [leaf.array.buffer for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Strided)]

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin, *self.absorbed)

    @property
    def produces(self) -> list[Buffer]:
        return [leaf for leaf in leaves(self.results) if isinstance(leaf, Buffer)]

    @property
    def variables(self) -> list[str]:
        """The names of those that it reads."""
        return [leaf.name for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Variable)]

    @property
    def devices(self) -> set[torch.device]:
        return {buffer.device for buffer in self.reads + self.produces}


@dataclasses.dataclass(frozen=True)
class Graph(Generic[Work]):
    """Steps in an order that can run: Stages and Calls once lowered, Kernels and Calls once scheduled."""

    inputs: list[Buffer | Variable]
    bindings: list[Binding]  # sizes that depend on the inputs
    constants: dict[str, Any]  # by the name of their Buffer or Variable
    steps: list[Work | Call]
    outputs: list[Any]
    stored: set[Buffer]  # these must exist in memory
    flexible: set[Buffer]  # these may still get other strides
    apart: set[Buffer]  # these are never inlined, though fusion may still keep them out of memory
    opaque: set[Buffer]  # tensors that kernels cannot read: complex, sparse and the like
    expendable: set[Buffer] = dataclasses.field(default_factory=set)  # inputs that the caller lets go of
    eager_strides: dict[Buffer, tuple[Size, ...]] = dataclasses.field(default_factory=dict)
    # Frozen weights, as panels and what else was computed of them.
    packed: dict[Array, tuple[Array, ...]] = dataclasses.field(default_factory=dict)
    sources: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what each FX node was lowered to
    replaced: dict[Buffer, Buffer] = dataclasses.field(default_factory=dict)  # by the passes so far

    @property
    def returned(self) -> list[Buffer]:
        return [leaf.array.buffer for leaf in leaves(self.outputs) if isinstance(leaf, Strided)]

    def successor(self, buffer: Buffer) -> Buffer:
        """What stands in this graph for a buffer of one that it was made from."""
        return self.successor(self.replaced[buffer]) if buffer in self.replaced else buffer

    def with_steps(self, steps: list[Any]) -> Graph[Any]:
        return dataclasses.replace(self, steps=steps)


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple):
        for item in tree:
            yield from leaves(item)
    elif type(tree) is dict:
        yield from leaves(list(tree.values()))
    else:
        yield tree
