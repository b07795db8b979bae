"""Substitutes elementwise stages into their readers, where recomputing is cheaper than storing."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import NamedTuple

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.ops import OPS
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.ir.values import Expr, postorder
from compilebackend.passes.schedule.prune import reads_every_element
from compilebackend.passes.schedule.simplify import without_one_hot_sum
from compilebackend.passes.schedule.traffic import points, touched
from compilebackend.passes.target import Target, Targets

# A stored value usually fuses with one reader, so recomputing it wins only below twice its own bytes.
MAX_BYTES_RATIO = 1.5
BROADCAST_BYTES = 3  # per element of a reader: the part of its own traffic that may hide repeated arithmetic
BROADCAST_FACTOR = 8  # a buffer this many times smaller than its reader adds little traffic, however wide
INLINED_SHARE = 4  # one inlined value may fill this fraction of a nest, which leaves room to fuse


class _Use(NamedTuple):
    position: int
    stage: Stage
    read: Expr

    @property
    def evaluations(self) -> int:
        return points(self.stage.outer + self.stage.inner)

    @property
    def reach(self) -> int:
        """How many different elements it can read."""
        gathers = self.read.children[len(self.read.args) :]
        return 0 if gathers else points(self.stage.outer + self.stage.inner, self.read.free)


@dataclasses.dataclass
class _Expanded:
    """A stage with its inlined producers."""

    stage: Stage
    size: int  # an upper bound on its number of values
    deadline: float  # the position of the first step that overwrites something it reads
    checks: bool


def inline(graph: Graph[Stage], targets: Targets) -> Graph[Stage]:
    own = {step: postorder(step.roots) for step in graph.steps if isinstance(step, Stage)}
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    written_at: dict[tuple[Buffer, int], int] = {}
    for position, step in enumerate(graph.steps):
        for buffer in step.writes if isinstance(step, Call) else [step.buffer]:
            written_at.setdefault((buffer.memory, buffer.version), position)
        for value in own.get(step, ()):  # type: ignore[arg-type]
            if value.op == "read":
                uses[value.buffer].append(_Use(position, step, value))  # type: ignore[arg-type]

    # What computes a product decides how to get its operands.
    dots = (
        value for stage, parts in own.items() if stage.value.has_dot for value in parts if value.op == "dot"
    )
    operands = {read.buffer for dot in dots for read in dot.args}
    inlined: dict[Buffer, _Expanded] = {}
    reduced: set[Buffer] = set()
    steps: list[Stage | Call] = []
    widened = Renaming()
    for step in graph.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        expanded = _expand(step, own[step], inlined, widened, written_at)
        expanded.stage = without_one_hot_sum(expanded.stage)
        if step.value.has_dot or step.buffer in operands:
            steps.append(expanded.stage)
            continue
        stored = step.buffer in graph.stored
        eligible = step.defines and not expanded.stage.inner and step.buffer not in graph.apart
        eligible = eligible and not _joins_reductions(expanded.stage, uses[step.buffer], reduced)
        if eligible and _pays(expanded, uses[step.buffer], stored, targets(step.buffer.device)):
            inlined[step.buffer] = expanded
        elif step.defines and not stored and _is_narrow_broadcast(step, uses[step.buffer]):
            widened.change(step.buffer, dtype=values.compute_dtype(step.buffer.dtype))  # as exact as inlining
            expanded.stage = dataclasses.replace(expanded.stage, buffer=widened(step.buffer))
        if step.defines and expanded.stage.inner:
            reduced.add(expanded.stage.buffer)
        if stored or step.buffer not in inlined:
            steps.append(expanded.stage)
    return widened.graph(graph, steps)


def _expand(
    stage: Stage,
    own: list[Expr],
    inlined: dict[Buffer, _Expanded],
    widened: Renaming,
    written_at: dict[tuple[Buffer, int], int],
) -> _Expanded:
    result = _Expanded(stage, len(own), math.inf, any(value.op == "check" for value in own))
    origins: list[Origin] = []
    for value in own:
        if value.op == "read" and (source := inlined.get(value.buffer)):
            result.size += source.size
            result.deadline = min(result.deadline, source.deadline)
            result.checks |= source.checks
            origins += source.stage.origins
        elif value.op == "read":
            overwritten = written_at.get((value.buffer.memory, value.buffer.version + 1), math.inf)
            result.deadline = min(result.deadline, overwritten)
    if origins or any(value.op == "read" and value.buffer in widened.replaced for value in own):
        stage = stage.rewritten(Rewriter(visit=lambda value: _substituted(widened.value(value), inlined)))
        result.stage = dataclasses.replace(stage, origins=tuple(dict.fromkeys([*origins, *stage.origins])))
    return result


def _substituted(read: Expr, inlined: dict[Buffer, _Expanded]) -> Expr:
    if read.op != "read" or read.buffer not in inlined:
        return read
    source = inlined[read.buffer].stage
    if read.indices == source.coords and read.mask is None:
        return source.value
    value = Rewriter(dict(zip(source.outer, read.indices)), read.mask)(source.value)
    return value if read.mask is None or value.op == "read" else values.where(read.mask, value, 0)


def _is_narrow_broadcast(stage: Stage, uses: list[_Use]) -> bool:
    narrow = stage.buffer.dtype in values.NARROW_FLOATS
    return narrow and any(use.evaluations >= BROADCAST_FACTOR * points(stage.outer) for use in uses)


def _joins_reductions(stage: Stage, uses: list[_Use], reduced: set[Buffer]) -> bool:
    """Readers of its parts could not fuse with the reductions that it combines, as it can."""
    count = points(stage.outer)
    if len(uses) < 2 or any(use.reach >= count for use in uses):
        return False
    sources = {part.buffer for part in postorder([stage.value]) if part.op == "read"}
    return sum(sizes.hint(sizes.product(each.shape)) == count for each in sources & reduced) > 1


def _pays(expanded: _Expanded, uses: list[_Use], stored: bool, target: Target) -> bool:
    stage = expanded.stage
    count = points(stage.outer)
    if not uses or uses[-1].position > expanded.deadline:
        return False
    if expanded.checks and not any(reads_every_element(use.read) for use in uses):
        return False  # eager also checks the elements that no one reads
    if expanded.size > target.max_values // INLINED_SHARE:
        expanded.size = len(postorder([stage.value]))
        if expanded.size > target.max_values // INLINED_SHARE:
            return False
    evaluations = sum(use.evaluations for use in uses)
    if len(uses) == 1 and evaluations <= count and not stored:
        return True

    parts = postorder([stage.value])
    sources: dict[Buffer, int] = defaultdict(int)
    for read in (part for part in parts if part.op == "read"):
        sources[read.buffer] += touched(read.buffer, stage.outer, read.free)
    if stored and sources:
        return False
    readers = {use.stage: use.evaluations for use in uses}
    read_bytes = sum(min(size, buffer.bytes_hint) for buffer, size in sources.items())
    rereads = len(readers) > 1 and sum(readers.values()) > count
    if rereads and read_bytes > MAX_BYTES_RATIO * stage.buffer.bytes_hint:
        return False
    work = _work(parts)
    if len(readers) == 1 and work * (evaluations - count) <= target.launch_instructions:
        return True
    if evaluations <= count or all(part.op == "read" or not part.children for part in parts):
        return True
    hidden = 2 * stage.buffer.dtype.itemsize * count / (evaluations - count)  # by the store and load it saves
    return work <= target.instructions_per_byte * max(hidden, BROADCAST_BYTES)


def _work(parts: list[Expr]) -> int:
    """Instructions per element. Simple arithmetic on positions is left out, since most of it is hoisted."""
    loaded: set[Expr] = set()
    total = 0
    for part in parts:
        if part.op == "read" or not loaded.isdisjoint(part.children):
            loaded.add(part)
        if part in loaded or (part.op in OPS and OPS[part.op].cost > 1):
            total += values.cost([part])
    return total
