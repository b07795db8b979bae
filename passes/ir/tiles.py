"""Tiles: nests that hold products, for a device that multiplies blocks in its registers."""

from __future__ import annotations

import dataclasses
import functools

from compilebackend.passes.ir.index import Var
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.values import Expr, postorder


@dataclasses.dataclass(frozen=True, eq=False)
class Tile(Nest):
    """A program owns a block of one axis, and streams along another, the first of the inner ones.

    A `reduce` runs over the streamed axis. So does a `dot` that binds it, whose operands come in pairs: the
    first of each varies along the owned axis, and the second along the held one. Any other `dot` binds a
    later inner axis, and its second operand varies along the streamed one. With several parts, each sums a
    stretch of the streamed axis.
    """

    visible: tuple[Expr, ...] = ()  # the first and the last streamed point that an owned one needs,
    alarms: tuple[Expr, ...] = ()  # unless one of these turns out true
    tf32: bool = False

    @property
    def part(self) -> Var:
        return self.outer[-3]

    @property
    def owned(self) -> Var:
        return self.outer[-2]

    @property
    def held(self) -> Var:
        return self.outer[-1]

    @property
    def streamed(self) -> Var:
        return self.inner[0]

    @functools.cached_property
    def values(self) -> list[Expr]:
        roots = [root for store in self.stores for root in store.roots]
        return postorder([*roots, *self.visible, *self.alarms])

    def is_total(self, value: Expr) -> bool:
        """Whether it is known only after a pass along the streamed axis."""
        return value.op == "reduce" or (value.op == "dot" and value.attr.over[0] is self.streamed)

    def rewritten(self, rewriter: Rewriter) -> Tile:
        stores = super().rewritten(rewriter).stores
        visible, alarms = (tuple(map(rewriter, each)) for each in (self.visible, self.alarms))
        return dataclasses.replace(self, stores=stores, visible=visible, alarms=alarms)
