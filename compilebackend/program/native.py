"""Describes a statement's kernels and products as a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from compilebackend.cpu_kernels.runtime import driver
from compilebackend.cpu_kernels.runtime.runs import Argument, Launch, Run
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import Size, Symbol
from compilebackend.passes.ir.steps import Call, Strided
from compilebackend.program.literals import scalar_of
from compilebackend.program.memory import Statement


def run_of(
    statement: Statement,
    artifacts: Mapping[Kernel, Any],
    name: Callable[[Buffer], str],
    shifts: Mapping[Buffer, Size] | None = None,
) -> tuple[Run, list[str]]:
    """With the Python text of each of its values.

    The body of a loop has `shifts`: bytes to add to some pointers. Its symbols change from block to block, so
    they are among the run's sizes, and not its values.
    """
    values: dict[tuple[str, str], int] = {}

    def given(text: str, kind: str) -> int:
        return values.setdefault((text, kind), len(values))

    def pointer(storage: Buffer, offset: Size = 0) -> Argument:
        if storage in statement.arena:
            return Argument(driver.ARENA, statement.arena[storage] + offset)
        return Argument(given(name(storage), "t"), offset + (shifts or {}).get(storage, 0))

    def view(tensor: Strided) -> Argument:
        layout = tensor.array.layout()
        assert layout is not None
        return pointer(tensor.array.buffer.storage, layout[1] * tensor.array.dtype.itemsize)

    def number(symbol: Symbol) -> Argument:
        if shifts is None:
            return Argument(given(symbol.text, "q"))
        return Argument(driver.ZERO, sizes.symbol(*symbol))

    def launch(step: Kernel | Call) -> Launch:
        if isinstance(step, Call):
            tensors = [view(each) for each in step.args if isinstance(each, Strided)]
            return step.target.launch([*tensors, *(pointer(each.storage) for each in step.produces)], number)
        pointers = (pointer(storage) for storage, _ in step.pointers)
        scalars = (Argument(given(*scalar_of(each))) for each in step.scalars)
        return Launch(artifacts[step], (*pointers, *map(number, step.symbols), *scalars))

    launches = tuple(map(launch, statement.steps))
    return Run(launches, "".join(kind for _, kind in values), statement.arena_bytes), [
        text for text, _ in values
    ]
