"""Putting other buffers in the place of some, which is how a pass changes a layout or shares memory."""

from __future__ import annotations

import dataclasses
from typing import Any

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Strided
from compilebackend.passes.ir.values import Expr


class Renaming:
    """A buffer that shares the memory of a replaced one is replaced too, so replace that one first."""

    def __init__(self) -> None:
        self.replaced: dict[Buffer, Buffer] = {}

    def change(self, buffer: Buffer, **fields: Any) -> None:
        self.replaced[buffer] = dataclasses.replace(buffer, **fields)

    def __call__(self, buffer: Buffer) -> Buffer:
        if buffer in self.replaced:
            return self.replaced[buffer]
        if self.replaced and (buffer.base or buffer.alias_of):
            base, alias_of = (link and self(link) for link in (buffer.base, buffer.alias_of))
            if (base, alias_of) != (buffer.base, buffer.alias_of):
                self.change(buffer, base=base, alias_of=alias_of)
                return self.replaced[buffer]
        return buffer

    def value(self, value: Expr) -> Expr:
        """For a `Rewriter` to visit with."""
        if value.op in ("read", "load") and (buffer := self(value.buffer)) is not value.buffer:
            return Expr(value.op, value.dtype, value.args, (buffer, value.attr[1]))
        return value

    def nest(self, nest: Nest) -> Nest:
        if any(self(buffer) is not buffer for buffer in nest.reads):
            nest = nest.rewritten(Rewriter(visit=self.value))
        if all(self(store.buffer) is store.buffer for store in nest.stores):
            return nest
        stores = tuple(dataclasses.replace(store, buffer=self(store.buffer)) for store in nest.stores)
        return dataclasses.replace(nest, stores=stores)

    def graph(self, graph: Graph[Any], steps: list[Any]) -> Graph[Any]:
        """With `steps`, of which all but the calls have been renamed, in the walk that made them."""
        if not self.replaced:
            return graph.with_steps(steps)
        steps = [self._call(step) if isinstance(step, Call) else step for step in steps]
        sets: Any = {
            name: {*map(self, getattr(graph, name))} for name in ("stored", "flexible", "apart", "opaque")
        }
        outputs, replaced = self._tree(graph.outputs), graph.replaced | self.replaced
        return dataclasses.replace(graph, steps=steps, outputs=outputs, replaced=replaced, **sets)

    def _call(self, call: Call) -> Call:
        if all(self(buffer) is buffer for buffer in (*call.reads, *call.writes, *call.produces)):
            return call
        parts = {name: self._tree(getattr(call, name)) for name in ("args", "kwargs", "results", "writes")}
        return dataclasses.replace(call, **parts)

    def _tree(self, tree: Any) -> Any:
        if type(tree) in (list, tuple):
            return type(tree)(map(self._tree, tree))
        if type(tree) is dict:
            return {key: self._tree(item) for key, item in tree.items()}
        if isinstance(tree, Strided):
            return Strided(dataclasses.replace(tree.array, buffer=self(tree.array.buffer)), tree.strides)
        return self(tree) if isinstance(tree, Buffer) else tree
