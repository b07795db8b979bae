"""Turns stages into nests: each buffer gets its final strides, and coordinates become flat indices."""

from __future__ import annotations

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import flatten
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.schedule.axes import without_divisions
from compilebackend.passes.schedule.legality import conflicting_loads, place
from compilebackend.passes.schedule.traffic import touched


def to_nests(graph: Graph[Stage]) -> Graph[Nest]:
    steps: list[Nest | Call] = []
    final = Renaming()
    for step in graph.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        if (
            step.buffer in graph.flexible
            and (strides := _like_largest_read(step, final)) != step.buffer.strides
        ):
            final.change(step.buffer, strides=strides)
        runs = all(var.extent != 0 for var in step.outer + step.inner)
        if runs and not _changes_nothing(nest := _nest(step, final)):
            steps += map(without_divisions, _without_hazards(nest))
    return final.graph(graph, steps)


def _like_largest_read(stage: Stage, final: Renaming) -> tuple[sizes.Size, ...]:
    """A result laid out like its input needs no transpose."""
    loops = [var for var in stage.outer if var.extent != 1]
    reads = [value for value in postorder(stage.roots) if value.op == "read"] if len(loops) > 1 else []
    for read in sorted(reads, key=lambda read: -touched(read.buffer, stage.outer + stage.inner, read.free)):
        position = flatten(read.indices, final(read.buffer).strides)
        steps = {var: position.factor(var) for var in loops}
        if all(step != 0 for step in steps.values()):
            order = sizes.stride_order([steps.get(var, 1 << 62) for var in stage.outer])
            return sizes.dense_strides(stage.buffer.shape, order)
    return stage.buffer.strides


def _nest(stage: Stage, final: Renaming) -> Nest:
    def load(value: Expr) -> Expr:
        if value.op != "read":
            return value
        source = final(value.buffer)
        return values.access("load", source, flatten(value.indices, source.strides), value.mask)

    flat, buffer = stage.rewritten(Rewriter(visit=load)), final(stage.buffer)
    each = bool(stage.inner) and not stage.defines
    store = Store(
        buffer, flatten(flat.coords, buffer.strides), flat.value, each, flat.mask, stage.mode, stage.scatters
    )
    outer, inner = (tuple(var for var in group if var.extent != 1) for group in (stage.outer, stage.inner))
    nest = Nest(outer, inner, (store,), stage.origins)
    return nest if each or nest.has("reduce") else Nest(outer, (), (store,), stage.origins)


def _changes_nothing(nest: Nest) -> bool:
    """Such as the copy back into an input that was updated in place."""
    (store,), (load, *others) = nest.stores, nest.values
    return not others and load.op == "load" and store.mode == "set" and place(load) == place(store)


def _without_hazards(nest: Nest) -> list[Nest]:
    """An update that reads other elements of its own target reads them into a buffer first."""
    (store,) = nest.stores
    if not store.buffer.version or not (hazards := conflicting_loads(nest)):
        return [nest]
    shape = tuple(var.extent for var in nest.outer)
    strides = sizes.dense_strides(shape)
    position = flatten([var.index for var in nest.outer], strides)
    roots = [store.value] if hazards.isdisjoint(postorder(store.roots[1:])) else store.roots
    saved = {root: Buffer("saved", shape, strides, root.dtype, nest.device) for root in roots}
    first = Nest(
        nest.outer, (), tuple(Store(buffer, position, root) for root, buffer in saved.items()), nest.origins
    )
    rewriter = Rewriter()
    rewriter.done = {root: values.access("load", buffer, position) for root, buffer in saved.items()}
    return [first, nest.rewritten(rewriter)]
