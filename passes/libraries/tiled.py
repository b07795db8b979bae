"""Takes a tile through the scheduler as a call, which only an epilogue can join, and then as a kernel."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index, unflatten
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Strided, Variable
from compilebackend.passes.ir.tiles import Tile
from compilebackend.passes.libraries.routines import Absorbing

MAX_EPILOGUE_LOADS = 6  # each takes as many registers as the sums


@dataclasses.dataclass(frozen=True)
class Tiled(Absorbing):
    """The call names the tile's buffers by position, since passes put others in their place."""

    tile: Tile
    name: str = "cb_tile"

    def load(self) -> NoReturn:
        raise TypeError("a tile runs as a kernel: see `tiles_as_kernels`")

    def of(self, call: Call) -> Tile:
        renaming, before = Renaming(), call_of(self.tile)
        pairs = zip(*((*each.reads, *each.produces, *each.writes) for each in (before, call)), strict=True)
        renaming.replaced.update(pairs)
        tile: Any = renaming.nest(self.tile)
        return dataclasses.replace(tile, origins=tuple(dict.fromkeys(call.origins)))

    def followed_by(self, call: Call, nest: Nest, index: Index, alone: bool) -> Call | None:
        tile, result = self.of(call), call.produces[0]
        store = next(each for each in tile.stores if each.buffer is result)
        others = [load for load in nest.loads if load.buffer is not result]
        own = {buffer.memory for buffer in tile.writes}
        if len(others) > MAX_EPILOGUE_LOADS or any(load.buffer.memory in own for load in others):
            return None
        loops = sorted(nest.outer, key=lambda var: -sizes.hint(index.factor(var)))
        coords = unflatten(store.index, [var.extent for var in loops])
        in_registers = lambda value: store.value if value.op == "load" and value.buffer is result else value
        stores = nest.rewritten(Rewriter(dict(zip(loops, coords)), visit=in_registers)).stores
        kept = (each for each in tile.stores if each is not store or not alone)
        return call_of(dataclasses.replace(tile, stores=(*stores, *kept)))


def call_of(tile: Tile) -> Call:
    """An epilogue can follow the tile's first result."""
    added_to = tuple(buffer for buffer in tile.writes if buffer.version)
    results = [buffer for buffer in tile.writes if not buffer.version]
    tensors = (Strided(Array.of(buffer)) for buffer in (*tile.reads, *(each.storage for each in added_to)))
    return Call(
        Tiled(tile),
        (*tensors, *map(Variable, tile.variables)),
        {},
        results[0] if len(results) == 1 else results,
        tile.origins[0],
        writes=added_to,
        ordered=bool(added_to),
        absorbed=tile.origins[1:],
    )


def tiles_as_kernels(graph: Graph[Kernel]) -> Graph[Kernel]:
    is_tiled = lambda step: isinstance(step, Call) and isinstance(step.target, Tiled)
    steps: list[Any] = graph.steps
    return graph.with_steps([Kernel((each.target.of(each),)) if is_tiled(each) else each for each in steps])
