"""Stages that hold a `dot`, seen as matrices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array, identity
from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Stage
from compilebackend.passes.ir.values import Expr, postorder

# A feed-forward layer is narrower than this, in multiples of its depth, and a vocabulary is wider.
MIN_COLUMNS_PER_DEPTH = 7


class ProductShape(NamedTuple):
    """Of a batch of products, by size hints."""

    batch: int
    rows: int
    columns: int
    depth: int
    is_quadratic: bool  # in a symbolic length, so that it may turn out wide whatever the hints

    @staticmethod
    def of(extents: Sequence[Any], hint: Callable[[Any], int]) -> ProductShape:
        """From the batch's extents, the rows, the columns and the depth."""
        *batch, rows, columns, depth = map(hint, extents)
        fixed = [type(extent) is int for extent in extents[-3:]]
        shallow = fixed[2] or (math.prod(batch) > 1 and depth < columns)
        return ProductShape(math.prod(batch), rows, columns, depth, shallow and not any(fixed[:2]))

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    def is_wide(self, least: int = 0) -> bool:
        """Whether it has that many results and dwarfs its operands, as attention's scores and logits do."""
        outweighs = self.rows * self.columns >= (self.rows + self.columns) * self.depth
        broad = self.batch > 1 or self.columns >= MIN_COLUMNS_PER_DEPTH * self.depth
        return self.is_quadratic or (outweighs and broad and self.results >= least)


class Matmul(NamedTuple):
    """The stage's outer axes are its batch's, its rows and its columns."""

    stage: Stage
    dot: Expr

    @staticmethod
    def of(step: Stage | Call) -> Matmul | None:
        if isinstance(step, Call) or not step.value.has_dot:
            return None
        return Matmul(step, next(value for value in postorder([step.value]) if value.op == "dot"))

    @property
    def depth(self) -> Var:
        return self.dot.attr.over[0]

    @property
    def dtype(self) -> torch.dtype:
        """Of the operands in memory."""
        return self.dot.attr.dtype

    @property
    def shape(self) -> ProductShape:
        return ProductShape.of([var.extent for var in (*self.stage.outer, self.depth)], sizes.hint)

    @property
    def operand_axes(self) -> tuple[Sequence[Var], Sequence[Var]]:
        *batch, row, column = self.stage.outer
        return (*batch, row, self.depth), (*batch, self.depth, column)

    @property
    def operands(self) -> list[Array]:
        """Lowering gives each a stage of its own, so they are reads until a route fuses that."""
        return [as_array(*pair) for pair in zip(self.dot.args, self.operand_axes)]

    def finished(self, sums: Expr) -> Stage:
        """The stage, with `sums` in place of its `dot`."""
        rewriter = Rewriter()
        rewriter.done[self.dot] = sums
        return dataclasses.replace(self.stage, value=rewriter(self.stage.value))


def as_array(read: Expr, over: Sequence[Var]) -> Array:
    shape = tuple(var.extent for var in over)
    return Array(read.buffer, shape, Rewriter(dict(zip(over, identity(shape))))(read).indices)
