"""Starts each collective as early, and waits for it as late, as the data and a bound on memory allow.

Collectives keep their order among themselves, so ranks agree on it whatever their sizes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.rewrites.editing import is_wait, starts_collective
from compilebackend.passes.schedule.dependencies import Node, dependencies
from compilebackend.passes.schedule.liveness import memory_profile

EXTRA_SHARE = 0.1  # of the graph's peak memory: what running ahead may add to it
EXTRA_BYTES = 32 << 20  # and this much in any case, which is about one bucket of gradients
LOOKAHEAD = 256  # steps: several layers, and a bound that keeps this linear


def overlap_collectives(graph: Graph[Nest]) -> Graph[Nest]:
    if not any(map(_starts, graph.steps)):
        return graph
    nodes, during = _dependencies(graph.steps), memory_profile(graph).during
    limit = max(during) + max(int(EXTRA_SHARE * max(during)), EXTRA_BYTES)
    pending, order = dict.fromkeys(nodes), []
    while pending:
        first = next(iter(pending))
        for node in _preferred(nodes[first.position : first.position + LOOKAHEAD], pending):
            # What a step makes ahead of its turn is in memory during all the steps that it passes.
            passed, extra = slice(first.position, node.position), _bytes_held(node.step)
            if max(during[passed], default=-extra) + extra <= limit:
                during[passed] = [each + extra for each in during[passed]]
                break
        else:
            node = first
        del pending[node]
        order.append(graph.steps[node.position])
    return graph.with_steps(order)


def _starts(step: Nest | Call) -> bool:
    return isinstance(step, Call) and starts_collective(step.target)


def _waits(step: Nest | Call) -> bool:
    return isinstance(step, Call) and is_wait(step.target)


def _dependencies(steps: Sequence[Nest | Call]) -> list[Node]:
    """A wait leaves the line of ordered calls, so that later collectives can start before it."""
    nodes = dependencies([dataclasses.replace(s, ordered=False) if _waits(s) else s for s in steps])  # type: ignore[arg-type]
    awaited: dict[Buffer, Node] = {}
    latest = None
    for node in nodes:
        step = node.step
        node.follow(awaited.get(buffer.memory) for buffer in step.reads)  # in-place collectives fill these
        unknown = isinstance(step, Call) and not step.trusted and not _starts(step)
        if unknown or any(buffer.version for buffer in step.writes):  # it may write what one still reads
            node.follow([latest])
        if _waits(step):
            latest = node
            awaited |= dict.fromkeys((buffer.memory for buffer in step.reads), node)
    return nodes


def _preferred(window: Sequence[Node], pending: dict[Node, None]) -> Iterator[Node]:
    """The next collective or a kernel that it lacks, and then the first step that is no wait."""
    left = [node for node in window if node in pending]
    is_ready = lambda node: not any(each in pending for each in node.before)
    if start := next((node for node in left if _starts(node.step)), None):
        feeding = (each for each in start.before if each in pending and isinstance(each.step, Nest))
        yield from filter(is_ready, [start, *feeding])
    if work := next((node for node in left if not _waits(node.step) and is_ready(node)), None):
        yield work


def _bytes_held(step: Nest | Call) -> int:
    """A collective also holds its operands until it is waited for."""
    made = step.produces if isinstance(step, Call) else [each for each in step.writes if not each.version]
    return sum(each.bytes_hint for each in (*made, *step.reads * _starts(step)))
