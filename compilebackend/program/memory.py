"""Groups CPU kernels into runs, and decides when each step's memory is allocated and freed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.steps import Call, Graph

# A run's results are all allocated before it and its operands freed after it. That is worth it only while
# kernels are so small that a call from Python counts.
MAX_RUN_BYTES = 1 << 20
ARENA_ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclasses.dataclass
class Statement:
    """What one line of the program does: a call, a GPU kernel, or a run of CPU kernels."""

    steps: list[Kernel | Call]
    allocates: list[Buffer] = dataclasses.field(default_factory=list)
    frees: list[Buffer] = dataclasses.field(default_factory=list)
    arena: dict[Buffer, int] = dataclasses.field(default_factory=dict)  # offsets of what never leaves a run
    arena_bytes: int = 0


def storages(step: Kernel | Call) -> list[Buffer]:
    made = step.produces if isinstance(step, Call) else []
    return list(dict.fromkeys(buffer.storage for buffer in (*step.reads, *step.writes, *made)))


def plan_memory(graph: Graph[Kernel]) -> list[Statement]:
    statements = [Statement(steps) for steps in _grouped(graph.steps)]
    first: dict[Buffer, Statement] = {}
    last: dict[Buffer, Statement] = {}
    given = {each for each in graph.inputs if isinstance(each, Buffer)}
    for statement in statements:
        for step in statement.steps:
            given.update(step.produces if isinstance(step, Call) else ())
            for storage in storages(step):
                first.setdefault(storage, statement)
                last[storage] = statement
    returned = {buffer.storage for buffer in graph.returned}
    for storage, statement in first.items():
        if storage.name in graph.constants and not storage.version:
            continue
        brief = last[storage] is statement and storage not in returned
        if storage not in given and brief and _is_run(statement.steps[0]) and _fits_arena(storage):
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


def _is_run(step: Kernel | Call) -> bool:
    return isinstance(step, Kernel) and step.device.type == "cpu"


def _fits_arena(storage: Buffer) -> bool:
    return isinstance(storage.span, int) and storage.bytes_hint <= MAX_RUN_BYTES


def _grouped(steps: Sequence[Kernel | Call]) -> Iterator[list[Kernel | Call]]:
    run: list[Kernel | Call] = []
    size, written = 0, set[Buffer]()
    for step in steps:
        # The pieces of a concatenation share one result.
        if run and (not _is_run(step) or (size > MAX_RUN_BYTES and not written.issuperset(step.writes))):
            yield run
            run, size, written = [], 0, set()
        if _is_run(step):
            run.append(step)
            size += sum(buffer.bytes_hint for buffer in step.writes if buffer not in written)
            written.update(step.writes)
        else:
            yield [step]
    if run:
        yield run


def _fill_arena(statement: Statement) -> None:
    """Each buffer takes the first gap that is wide enough."""
    touched = [storages(step) for step in statement.steps]
    last = {storage: position for position, group in enumerate(touched) for storage in group}
    waiting = set(statement.arena)
    live: list[tuple[int, int, int]] = []  # start, end, and the last kernel that uses it
    for position, group in enumerate(touched):
        live = [each for each in live if each[2] >= position]
        for storage in (storage for storage in group if storage in waiting):
            waiting.remove(storage)
            assert isinstance(storage.span, int)
            size = -(-storage.span * storage.dtype.itemsize // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
            offset = 0
            for start, end, _ in sorted(live):
                if offset + size <= start:
                    break
                offset = max(offset, end)
            live.append((offset, offset + size, last[storage]))
            statement.arena[storage] = offset
            statement.arena_bytes = max(statement.arena_bytes, offset + size)
