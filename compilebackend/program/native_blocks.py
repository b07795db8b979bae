"""Runs all the blocks of a loop in one native call, in which each thread takes whole blocks.

A block then stays in one core's cache, and no thread waits for another between its kernels. Blocks that add
to the same elements form a unit, and run in order. To make more units, they add to copies of the output,
which are joined afterwards. The number of threads has no say in that, and so none in the result.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.cpu_kernels.runtime import driver
from compilebackend.cpu_kernels.runtime.runs import LoadedRun, Run, error
from compilebackend.passes.ir.blocks import Output
from compilebackend.program.blocks import Block
from compilebackend.program.program import Program
from compilebackend.torch_private.native import named_range

WANTED_UNITS = 8  # each copy has to be cleared and joined
MAX_COPIED_BYTES = 8 << 20  # of all the copies of one output
MAX_ARENA_BYTES = 8 << 20  # a larger block outlasts its caches anyway, and threads share it at little cost
MIN_BUSY = 0.7  # the share of the threads' time that units have to fill
MAX_SCHEDULES = 16

_JOINS: dict[str | None, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@dataclasses.dataclass(frozen=True)
class NativeBody:
    run: Run
    # From a shift for each output and the body's inputs, to the run's values and those of its sizes.
    describe: Program
    cut: int  # as in `Blocks`

    def load(self) -> Callable[..., None]:
        loaded, describe = LoadedRun(self.run), self.describe.load()

        @functools.lru_cache(MAX_SCHEDULES)
        def schedule(
            blocks: Sequence[Block], threads: int, shared: Sequence[tuple[tuple[int, ...], int]], *others: Any
        ) -> tuple[bytes, list[int]]:
            """`shared` has, for each output, the axes whose blocks add to it, and its bytes."""
            axes = [dict.fromkeys(start for start, _ in spans) for spans in [*zip(*blocks)][: self.cut]]
            ways = _ways([*map(len, axes)], shared)
            classes = [dict(zip(starts, itertools.cycle(range(n)))) for starts, n in zip(axes, ways)]
            units = collections.defaultdict(list)
            for number, block in enumerate(blocks):
                unit = tuple(each[start] for each, (start, _) in zip(classes, block))
                shifts = [_flattened(unit, ways, across) * size for across, size in shared]
                numbers = describe([*shifts, *itertools.chain(*block), *others])[1]
                units[unit if any(across for across, _ in shared) else number].append(numbers)
            work = [*units.values()]
            busy = len(work) / (-(-len(work) // threads) * threads or 1)
            apart = threads > 1 and busy >= MIN_BUSY and loaded.arena_bytes(work) <= MAX_ARENA_BYTES
            copies = [math.prod(ways[axis] for axis in across) for across, _ in shared]
            return loaded.schedule(work, threads, apart and bool(driver.openmp())), copies

        def run(blocks: Iterable[Block], kinds: Sequence[Output], outputs: list[Tensor], inputs: Any) -> None:
            if not (blocks := tuple(blocks)):
                return
            shared = tuple(
                (kind.across, each.untyped_storage().nbytes()) for kind, each in zip(kinds, outputs)
            )
            numbers = (0 if isinstance(each, Tensor) else each for each in (*outputs, *inputs))
            plan, counts = schedule(blocks, threads := torch.get_num_threads(), shared, *numbers)
            targets = [*map(_with_copies, outputs, kinds, counts)]
            values = describe([*[0] * len(outputs), *itertools.chain(*blocks[0]), *targets, *inputs])[0]
            with named_range("cb_blocks"):
                if status := loaded.native(values, threads, plan):
                    raise error(status)
            for output, kind, target in zip(outputs, kinds, targets):
                for copy in () if target is output else target:
                    _JOINS[kind.reducer](output, copy, out=output)

        return run


def _ways(counts: Sequence[int], shared: Sequence[tuple[tuple[int, ...], int]]) -> list[int]:
    """Into how many classes the blocks along each axis fall. Those that differ in a class may run at once."""
    crossed = sorted({axis for across, _ in shared for axis in across})
    ways = [1 if axis in crossed else count for axis, count in enumerate(counts)]
    for axis in crossed:
        held = (size * math.prod(ways[n] for n in across) for across, size in shared if axis in across)
        room = MAX_COPIED_BYTES // max(*held, 1)
        ways[axis] = max(min(counts[axis], room, -(-WANTED_UNITS // math.prod(ways))), 1)
    return ways


def _flattened(unit: Sequence[int], ways: Sequence[int], axes: Iterable[int]) -> int:
    return functools.reduce(lambda total, axis: total * ways[axis] + unit[axis], axes, 0)


def _with_copies(output: Tensor, kind: Output, count: int) -> Tensor:
    if count == 1:
        return output
    step = output.untyped_storage().nbytes() // output.itemsize
    return output.new_empty_strided((count, *output.shape), (step, *output.stride())).fill_(kind.start or 0)
