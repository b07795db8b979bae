"""Fuses the nests that share memory, those that share the most bytes first."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.nests import Nest, Origin
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.schedule.both_axes import merge_across
from compilebackend.passes.schedule.dependencies import Node, dependencies, prepare_merge
from compilebackend.passes.schedule.legality import Refusal, Refused
from compilebackend.passes.schedule.merge import Needed, merge
from compilebackend.passes.schedule.traffic import bytes_by_buffer
from compilebackend.passes.target import Targets

MAX_ROUNDS = 8  # a fusion can clear the way for one refused earlier; real graphs settle in three or four
SIBLINGS = 4  # each reader of a buffer is tried with this many of the next
MIN_SHARED = 1 / 16  # of the smaller nest's bytes: siblings that share less would only crowd each other


class RefusedFusion(NamedTuple):
    first: Origin
    second: Origin
    reason: Refusal


Attempt = Callable[[Node, Node, Needed], Nest]


class _Fuser:
    def __init__(self, graph: Graph[Nest], targets: Targets) -> None:
        self.targets = targets
        self.nodes = dependencies(graph.steps)
        self.merged_into: dict[Node, Node] = {}
        self.tails: dict[Node, list[Nest]] = defaultdict(list)  # they run straight after the node
        self.refused: dict[tuple[Node, Node], tuple[Nest, Nest, Refusal]] = {}
        self.readers: dict[Buffer, dict[Node, None]] = defaultdict(dict)
        for node in self.nodes:
            for buffer in node.step.reads:
                self.readers[buffer][node] = None
        exposed = [buffer for step in graph.steps if isinstance(step, Call) for buffer in step.reads]
        self.stored = graph.stored | {buffer.storage for buffer in exposed + graph.returned}

    def find(self, node: Node) -> Node:
        root = node
        while root in self.merged_into:
            root = self.merged_into[root]
        if root is not node:
            self.merged_into[node] = root
        return root

    def candidates(self) -> list[tuple[Node, Node]]:
        sizes = {node: bytes_by_buffer(node.step) for node in self.nodes if isinstance(node.step, Nest)}
        totals = {node: sum(each.values()) for node, each in sizes.items()}
        scores: dict[tuple[Node, Node], tuple[bool, int]] = {}
        for first, second, dependent in self._neighbours(sizes):
            if (first, second) in scores or first.step.device != second.step.device:
                continue
            ours = {buffer.memory: size for buffer, size in sizes[first].items()}
            shared = sum(min(size, ours.get(buffer.memory, 0)) for buffer, size in sizes[second].items())
            if shared and (dependent or shared >= MIN_SHARED * min(totals[first], totals[second])):
                scores[first, second] = dependent, shared
        distance = lambda pair: pair[1].position - pair[0].position
        return sorted(scores, key=lambda pair: (not scores[pair][0], -scores[pair][1], distance(pair)))

    def _neighbours(self, nests: dict[Node, dict[Buffer, int]]) -> Iterator[tuple[Node, Node, bool]]:
        for node in nests:
            yield from ((other, node, True) for other in node.before if other in nests)
        for readers in self.readers.values():
            chosen = [node for node in readers if node in nests]
            for at, node in enumerate(chosen):
                yield from ((node, other, False) for other in chosen[at + 1 : at + 1 + SIBLINGS])

    def run(self, pairs: list[tuple[Node, Node]], attempt: Attempt) -> None:
        tried: dict[tuple[Nest, Nest], Refusal] = {}
        for _ in range(MAX_ROUNDS):
            count = len(self.merged_into)
            for pair in pairs:
                first, second = sorted(map(self.find, pair), key=lambda node: node.position)
                steps = first.step, second.step
                if first is second or tried.get(steps, Refusal.CYCLE) is not Refusal.CYCLE:
                    continue
                try:
                    self._fuse(first, second, attempt)
                except Refused as refusal:
                    tried[steps] = refusal.reason
                    self.refused.setdefault((first, second), (*steps, refusal.reason))
            if len(self.merged_into) == count:
                break

    def _fuse(self, first: Node, second: Node, attempt: Attempt) -> None:
        commit = prepare_merge(first, second)

        def needed(buffer: Buffer) -> bool:
            others = (node is not first and node is not second for node in self.readers[buffer])
            return buffer.storage in self.stored or buffer.base is not None or any(others)

        absorbed = second.step
        first.step = attempt(first, second, needed)
        commit()
        self.merged_into[second] = first
        for buffer in absorbed.reads:
            if self.readers[buffer].pop(second, True) is None:
                self.readers[buffer][first] = None

    def along(self, first: Node, second: Node, needed: Needed) -> Nest:
        return merge(first.step, second.step, needed, self.targets(first.step.device))

    def across(self, first: Node, second: Node, needed: Needed) -> Nest:
        earlier = self.tails[first] + self.tails[second]
        nest, tail = merge_across(first.step, second.step, earlier, needed, self.targets(first.step.device))
        self.tails[first] = [*earlier, tail]
        self.stored.update(buffer.storage for buffer in tail.reads)
        return nest

    def steps(self) -> list[Nest | Call]:
        left = sorted((node for node in self.nodes if node not in self.merged_into), key=lambda n: n.position)
        return list(itertools.chain.from_iterable([node.step, *self.tails[node]] for node in left))

    def refusals(self) -> list[RefusedFusion]:
        apart = {
            (self.find(first), self.find(second)): RefusedFusion(a.origins[-1], b.origins[-1], reason)
            for (first, second), (a, b, reason) in self.refused.items()
        }
        return [refusal for (first, second), refusal in apart.items() if first is not second]


def fuse(graph: Graph[Nest], targets: Targets) -> tuple[Graph[Nest], list[RefusedFusion]]:
    fuser = _Fuser(graph, targets)
    pairs = fuser.candidates()
    fuser.run(pairs, fuser.along)
    fuser.run([pair for pair in pairs if all(fuser.find(node).step.inner for node in pair)], fuser.across)
    return graph.with_steps(fuser.steps()), fuser.refusals()
