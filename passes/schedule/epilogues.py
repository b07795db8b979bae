"""Hands an elementwise nest to the matmul or convolution whose result it reads, if that can do its work."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.libraries.cublas import has_library_epilogues, with_library_epilogue
from compilebackend.passes.libraries.routines import Absorbing
from compilebackend.passes.rewrites.editing import is_wait
from compilebackend.passes.schedule.dependencies import Node, dependencies, prepare_merge
from compilebackend.passes.schedule.legality import Refused


def attach_epilogues(graph: Graph[Nest]) -> Graph[Nest]:
    if not any(map(_may_absorb, graph.steps)):
        return graph
    nodes = dependencies(graph.steps)
    uses, moved, absorbed = _Uses(graph, nodes), Renaming(), set()
    for node in nodes:
        if isinstance(node.step, Nest) and _is_elementwise(node.step) and uses.defines_results(node):
            producers = sorted(filter(lambda each: _may_absorb(each.step), node.before), key=_position)
            if any(_attach(producer, node, uses, moved) for producer in reversed(producers)):
                absorbed.add(node)
    steps = (node.step for node in sorted(nodes, key=_position) if node not in absorbed)
    return moved.graph(graph, [moved.nest(step) if isinstance(step, Nest) else step for step in steps])


def _position(node: Node) -> int:
    return node.position


def _may_absorb(step: Nest | Call) -> bool:
    if not (isinstance(step, Call) and step.produces):
        return False
    return isinstance(step.target, Absorbing) or has_library_epilogues(step)


class _Uses:
    """Who reads and who writes each piece of memory."""

    def __init__(self, graph: Graph[Nest], nodes: list[Node]) -> None:
        self.readers: dict[Buffer, list[Node]] = defaultdict(list)
        self.writers: dict[Buffer, list[tuple[Node, Buffer]]] = defaultdict(list)
        self.private: set[Buffer] = set()  # no one outside the program sees these
        for node in nodes:
            step = node.step
            for memory in dict.fromkeys(buffer.memory for buffer in step.reads):
                self.readers[memory].append(node)
            for buffer in step.writes:
                self.writers[buffer.memory].append((node, buffer))
            if isinstance(step, Call) and (step.reason or not step.trusted):
                self.private.difference_update(buffer.memory for buffer in step.reads)
            else:
                made = step.produces if isinstance(step, Call) else step.writes
                self.private.update(buffer for buffer in made if buffer.memory is buffer)
        self.private.difference_update(buffer.memory for buffer in graph.returned)

    def defines_results(self, node: Node) -> bool:
        """And not one piece of several, or a later version."""
        firsts = ([who for who, each in self.writers[b] if not each.version] for b in node.step.writes)
        return all(first == [node] for first in firsts)

    def is_unchanged(self, buffer: Buffer) -> bool:
        return not any(each.version for _, each in self.writers[buffer])

    def dies_at(self, buffer: Buffer, node: Node, producer: Node) -> bool:
        others = (each for each in self.readers[buffer] if each is not node)
        unread = all(each.position < producer.position for each in others)
        return buffer in self.private and self.is_unchanged(buffer) and unread


def _attach(producer: Node, node: Node, uses: _Uses, moved: Renaming) -> bool:
    call, nest = producer.step, node.step
    result = call.produces[0]
    if (index := _whole_read(nest, result)) is None:
        return False
    if _awaited(node) - _awaited(producer):  # the product can run while that collective does
        return False
    try:
        commit = prepare_merge(producer, node)
    except Refused:
        return False
    dying = {buffer for buffer in nest.reads if uses.dies_at(buffer, node, producer)} - moved.replaced.keys()
    merged = None
    if isinstance(call.target, Absorbing):
        merged = call.target.followed_by(call, nest, index, result in dying)
    elif uses.is_unchanged(nest.writes[0]) and (both := with_library_epilogue(call, nest, index, dying)):
        merged, moved.replaced[nest.writes[0]] = both
    if merged is None:
        return False
    commit()
    producer.step = dataclasses.replace(merged, absorbed=(*call.absorbed, *nest.origins))
    for buffer in nest.reads:
        readers = uses.readers[buffer.memory]
        readers[:] = [producer if each is node else each for each in readers]
    for buffer in merged.writes:
        producer.follow(uses.readers[buffer.memory])
    return True


def _awaited(node: Node) -> set[Node]:
    return {each for each in node.before if isinstance(each.step, Call) and is_wait(each.step.target)}


def _is_elementwise(nest: Nest) -> bool:
    def fills(store: Store) -> bool:
        return store.mask is None and nest.writes_once(store) and store.buffer.span == nest.outer_size

    plain = not (nest.inner or nest.parts or nest.has("check") or nest.has("scalar"))
    return plain and all(map(fills, nest.stores)) and len(nest.writes) == len(nest.stores)


def _whole_read(nest: Nest, result: Buffer) -> Index | None:
    """The index of the nest's only load of `result`, if that visits each element once."""
    loads = [load for load in nest.loads if load.buffer.memory is result]
    if len(loads) != 1 or loads[0].buffer is not result or loads[0].mask is not None:
        return None
    index = loads[0].index
    extents, steps = [var.extent for var in nest.outer], [index.factor(var) for var in nest.outer]
    whole = index.is_affine and index.offset == 0 and nest.outer_size == result.span
    return index if whole and sizes.is_dense(extents, steps) else None
