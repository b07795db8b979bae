"""Drops the steps whose results nothing needs, unless eager's errors would go with them."""

from __future__ import annotations

import dataclasses
import itertools

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Var, flatten
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Stage, Variable, leaves
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.rewrites.tracing.effects import may_raise

MAX_PERMUTED_RANK = 4  # of a buffer whose every order of dimensions is tried: 24 of them


def prune(graph: Graph[Stage]) -> Graph[Stage]:
    needed: set[Buffer | str] = set()
    checked: set[Expr | int] = set()  # the checks that stay, and the identities of their operators' origins

    def need(buffer: Buffer) -> None:
        needed.update((buffer.storage, buffer.memory))

    for buffer in graph.returned:
        need(buffer)
    needed.update(leaf.name for leaf in leaves(graph.outputs) if isinstance(leaf, Variable))
    needed.update(each for each in graph.inputs if isinstance(each, Buffer))  # the caller sees a mutation
    kept: list[Stage | Call] = []
    stored = set(graph.stored)
    for step in reversed(graph.steps):
        if isinstance(step, Call):
            results = (leaf.name if isinstance(leaf, Variable) else leaf for leaf in leaves(step.results))
            if not step.ordered and needed.isdisjoint(results) and not _may_raise(step):
                continue
            needed.update(step.variables)
            checked.update(map(id, step.absorbed))
            reads = step.reads
        else:
            values = postorder(step.roots)
            checks = [value for value in values if value.op == "check"]
            if step.buffer.memory not in needed and step.buffer.memory.name not in graph.constants:
                if checked.issuperset(checks) or id(step.origins[-1]) in checked:
                    continue
                stored.add(step.buffer.storage)
            if checks:
                checked.update(checks, map(id, step.origins))
            need(step.buffer)
            needed.update(value.attr for value in values if value.op == "scalar")
            reads = [value.buffer for value in values if value.op == "read"]
        for buffer in reads:
            need(buffer)
        kept.append(step)
    return dataclasses.replace(graph, steps=kept[::-1], stored=stored)


def _may_raise(call: Call) -> bool:
    return any(may_raise(call.target, buffer.dtype) for buffer in call.produces[:1])


def reads_every_element(read: Expr) -> bool:
    """Only then does it run all the checks of a stage that is inlined into it."""
    shape, rank = read.buffer.shape, len(read.buffer.shape)
    read = read if read.mask is None else _within_its_buffer(read)
    orders = itertools.permutations(range(rank)) if rank <= MAX_PERMUTED_RANK else [tuple(range(rank))]
    for order in orders if read.op == "read" and read.mask is None else ():
        position = flatten(read.indices, sizes.dense_strides(shape, order))
        if position.is_affine:
            extents = [var.extent for var, _ in position.terms if isinstance(var, Var)]
            steps = [step if sizes.known_nonnegative(step) else -step for _, step in position.terms]
            if sizes.product(extents) == sizes.product(shape) and sizes.is_dense(extents, steps):
                return True
    return False


def _within_its_buffer(read: Expr) -> Expr:
    """Over the stretch of each loop that the buffer fills. There a pad or a cat needs no mask."""
    stretches = {}
    for index, extent in zip(read.indices, read.buffer.shape):
        for var, step in index.terms if len(index.terms) == 1 else ():
            if isinstance(var, Var) and step == 1:
                stretch = Var(var.slot, extent, var.inner).index - index.offset
                if stretch.within(var.extent):
                    stretches[var] = stretch
    return Rewriter(stretches)(read)
