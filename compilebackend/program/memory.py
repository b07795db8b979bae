"""Groups CPU kernels and products into runs, and decides when each step's memory is allocated and freed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Call, Graph, Routine

# A run's results are all allocated before it and its operands freed after it. That is worth it only while
# kernels are so small that a call from Python counts.
MAX_RUN_BYTES = 1 << 20
ARENA_ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclasses.dataclass
class Statement:
    """What one line of the program does: a call, a GPU kernel, or a run."""

    steps: list[Kernel | Call]
    allocates: list[Buffer] = dataclasses.field(default_factory=list)
    frees: list[Buffer] = dataclasses.field(default_factory=list)
    arena: dict[Buffer, Size] = dataclasses.field(default_factory=dict)  # offsets of what never leaves a run
    arena_bytes: Size = 0


def written(step: Kernel | Call) -> list[Buffer]:
    return [*step.writes, *(step.produces if isinstance(step, Call) else ())]


def storages(step: Kernel | Call) -> list[Buffer]:
    return list(dict.fromkeys(buffer.storage for buffer in (*step.reads, *written(step))))


def as_one_run(graph: Graph[Kernel]) -> Statement | None:
    """For a graph that returns nothing. None if some step needs Python."""
    if graph.constants or not all(map(joins_runs, graph.steps)):
        return None
    made = (each for step in graph.steps for each in storages(step) if each not in graph.inputs)
    _fill_arena(statement := Statement([*graph.steps], arena=dict.fromkeys(made, 0)))
    return statement


def plan_memory(graph: Graph[Kernel]) -> list[Statement]:
    statements = [Statement(steps) for steps in _grouped(graph.steps)]
    first: dict[Buffer, Statement] = {}
    last: dict[Buffer, Statement] = {}
    given = {each for each in graph.inputs if isinstance(each, Buffer)}
    for statement in statements:
        for step in statement.steps:
            given.update(step.produces if isinstance(step, Call) and not joins_runs(step) else ())
            for storage in storages(step):
                first.setdefault(storage, statement)
                last[storage] = statement
    returned = {buffer.storage for buffer in graph.returned}
    for storage, statement in first.items():
        if storage.name in graph.constants and not storage.version:
            continue
        brief = last[storage] is statement and storage not in returned
        if storage not in given and brief and joins_runs(statement.steps[0]) and _fits_arena(storage):
            statement.arena[storage] = 0  # placed below
            continue
        if storage not in given:
            statement.allocates.append(storage)
        if storage not in returned:
            last[storage].frees.append(storage)
    for statement in statements:
        if statement.arena:
            _fill_arena(statement)
    return statements


def joins_runs(step: Kernel | Call) -> bool:
    if isinstance(step, Kernel):
        return step.device.type == "cpu"
    return isinstance(step.target, Routine) and step.target.joins_runs


def _fits_arena(storage: Buffer) -> bool:
    return isinstance(storage.span, int) and storage.bytes_hint <= MAX_RUN_BYTES


def _grouped(steps: Sequence[Kernel | Call]) -> Iterator[list[Kernel | Call]]:
    run: list[Kernel | Call] = []
    is_full, size, seen = False, 0, set[Buffer]()
    for step in steps:
        # The pieces of a concatenation share one result.
        if run and (not joins_runs(step) or (is_full and not seen.issuperset(written(step)))):
            yield run
            run, is_full, size, seen = [], False, 0, set()
        if joins_runs(step):
            run.append(step)
            size += sum(buffer.bytes_hint for buffer in written(step) if buffer not in seen)
            seen.update(written(step))
            # Symbolic sizes may far exceed their hints, so such a run must not span many layers.
            may_grow = isinstance(step, Call) and not isinstance(step.produces[0].span, int)
            is_full |= size > MAX_RUN_BYTES or may_grow
        else:
            yield [step]
    if run:
        yield run


def _fill_arena(statement: Statement) -> None:
    """Each buffer takes the free slot that is nearest in size, or a new one."""
    touched = [[each for each in storages(step) if each in statement.arena] for step in statement.steps]
    last = {storage: position for position, group in enumerate(touched) for storage in group}
    slots: list[list[Buffer]] = []  # the buffers that follow each other in each
    for position, group in enumerate(touched):
        for storage in (each for each in group if all(each is not slot[-1] for slot in slots)):
            free = (slot for slot in slots if last[slot[-1]] < position)
            slot = min(free, key=lambda slot: abs(slot[0].bytes_hint - storage.bytes_hint), default=[])
            slots += [slot] * (not slot)
            slot.append(storage)
    for slot in slots:
        statement.arena |= dict.fromkeys(slot, statement.arena_bytes)
        size = functools.reduce(
            sizes.maximum, dict.fromkeys(each.span * each.dtype.itemsize for each in slot)
        )
        statement.arena_bytes += sizes.ceil_div(size, ARENA_ALIGNMENT) * ARENA_ALIGNMENT
