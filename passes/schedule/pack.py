"""Puts independent nests into one launch, by running each as late as memory allows."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.schedule.dependencies import Node, dependencies
from compilebackend.passes.schedule.liveness import kept_alive, memory_profile
from compilebackend.passes.schedule.traffic import bytes_moved
from compilebackend.passes.target import Targets

SMALL_BYTES = 8 << 20  # a nest that moves less takes about as long as its launch, so any such may share one
SLACK_SHARE = 1 / 40  # by how much running nests early or late may raise the peak of memory
LOOKAHEAD = 64  # ready nests considered for each launch, which keeps packing linear
MAX_WAITING = 128
HORIZON = 512  # steps: memory further ahead is taken to be at its peak


class _Packer:
    def __init__(self, graph: Graph[Nest], targets: Targets) -> None:
        self.targets = targets
        self.nodes = dependencies(graph.steps)
        self.steps: list[Kernel | Call] = []
        self.blockers = {node: len(node.before) for node in self.nodes}
        self.kinds = {node: self._kinds(node) for node in self.nodes if isinstance(node.step, Nest)}
        self.ready: dict[Hashable, dict[Node, None]] = defaultdict(dict)
        self.waiting: dict[Node, None] = {}  # their turn has come, and nothing has needed them yet
        self.early: dict[Node, int] = {}  # the bytes of those that ran before their turn
        self.uses = Counter(memory for step in graph.steps for memory in {b.memory for b in step.reads})
        self.uses.update(kept_alive(graph))
        self.allocated = {each for each in graph.inputs if isinstance(each, Buffer)}
        self.in_use, self.peak = memory_profile(graph)
        self.position = 0  # of the step whose turn it is
        self.slack = SLACK_SHARE * self.peak
        for node in self.kinds:
            if not node.before:
                self._make_ready(node)

    def _kinds(self, node: Node) -> tuple[Hashable, ...]:
        """A launch holds nests with a kind in common, since all get the same warps and registers.

        Large nests go only with their like, and small ones with each other too.
        """
        nest = node.step
        if self.targets(nest.device).max_nests == 1 or nest.parts:
            return (node,)
        like = nest.device, bool(nest.inner) and nest.inner_size, nest.has("scan")
        return (like, nest.device) if bytes_moved(nest) <= SMALL_BYTES else (like,)

    def _make_ready(self, node: Node) -> None:
        for kind in self.kinds[node]:
            self.ready[kind][node] = None

    def run(self) -> list[Kernel | Call]:
        for node in self.nodes:
            self.position = node.position
            if self.early.pop(node, None) is not None:
                continue
            for other in node.before:
                if other in self.waiting:
                    self._launch(other)
            if node in self.early:
                del self.early[node]
            elif isinstance(node.step, Call):
                self._release_memory()
                self.steps.append(node.step)
                self._finish(node)
            else:
                self.waiting[node] = None
                if node in self.kinds[node] or len(self.waiting) > MAX_WAITING:
                    self._launch(node if node in self.kinds[node] else next(iter(self.waiting)))
        while self.waiting:
            self._launch(next(iter(self.waiting)))
        return self.steps

    def _growth(self, node: Node) -> int:
        """By how many bytes the memory in use would grow if it ran now."""
        freed = {buffer.memory for buffer in node.step.reads if self.uses[buffer.memory] == 1}
        made = {buffer.memory for buffer in node.step.writes} - self.allocated
        return sum(b.bytes_hint for b in made) - sum(b.bytes_hint for b in freed)

    def _room(self, start: int, until: int) -> float:
        """The bytes that may be held between those steps without raising the graph's peak by much."""
        near = until - start < HORIZON
        highest = max(self.in_use[start : until + 1], default=self.peak) if near else self.peak
        return self.slack + max(self.peak - highest, 0) - sum(self.early.values())

    def _held(self) -> dict[Node, int]:
        return {node: max(-self._growth(node), 0) for node in self.waiting}

    def _release_memory(self) -> None:
        while self.waiting and sum((held := self._held()).values()) > max(
            self._room(self.position, self.position), 0
        ):
            self._launch(max(held, key=held.__getitem__))

    def _company(self, needed: Node, kind: Hashable) -> dict[Node, int]:
        """The nests that could share its launch, each with the bytes that running it now would add."""
        target = self.targets(needed.step.device)
        others = [node for node in self.waiting if kind in self.kinds[node]]
        others += itertools.islice(self.ready[kind], LOOKAHEAD)
        chosen: dict[Node, int] = {}
        pointers: set[Buffer] = set()
        size = held = 0
        for node in dict.fromkeys([needed, *others]):
            nest = node.step
            wanted = pointers.union(nest.reads, nest.writes)
            if chosen and (
                len(wanted) > target.max_pointers or size + len(nest.values) > 2 * target.max_values
            ):
                continue
            growth = 0 if node in self.waiting else max(self._growth(node), 0)
            if growth and held + growth > self._room(needed.position, node.position):
                continue
            chosen[node] = growth
            pointers, size, held = wanted, size + len(nest.values), held + growth
            if len(chosen) == target.max_nests:
                break
        return chosen

    def _launch(self, needed: Node) -> None:
        options = (self._company(needed, kind) for kind in self.kinds[needed])
        chosen = max(options, key=len)
        self.steps.append(Kernel(tuple(node.step for node in sorted(chosen, key=lambda n: n.position))))
        for node, growth in chosen.items():
            if self.waiting.pop(node, True):
                self.early[node] = growth
            for kind in self.kinds[node]:
                del self.ready[kind][node]
            self._finish(node)

    def _finish(self, node: Node) -> None:
        self.allocated.update(buffer.memory for buffer in node.step.writes)
        self.allocated.update(node.step.produces if isinstance(node.step, Call) else ())
        self.uses.subtract({buffer.memory for buffer in node.step.reads})
        for other in node.after:
            self.blockers[other] -= 1
            if not self.blockers[other] and other in self.kinds:
                self._make_ready(other)


def pack(graph: Graph[Nest], targets: Targets) -> Graph[Kernel]:
    if all(isinstance(step, Call) or targets(step.device).max_nests == 1 for step in graph.steps):
        return graph.with_steps([step if isinstance(step, Call) else Kernel((step,)) for step in graph.steps])
    return graph.with_steps(_Packer(graph, targets).run())
