"""Runs: consecutive kernels and products that Python starts with one native call."""

from __future__ import annotations

import array
import ctypes
import dataclasses
import functools
import itertools
import operator
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from compilebackend.cpu_kernels.llvm.host import LIBM_PREFIX, Linked, link
from compilebackend.cpu_kernels.llvm.memory import OUT_OF_MEMORY
from compilebackend.cpu_kernels.runtime import driver
from compilebackend.passes.diagnostics import CompilerError
from compilebackend.passes.ir.sizes import Poly, Size
from compilebackend.passes.ir.values import Fault
from compilebackend.torch_private.native import IS_ON, named_range, profiling

MAX_SCHEDULES = 64  # kept for each run: one for each set of sizes and number of threads

Numbers = tuple[int, ...]  # the values of a run's `sizes`


class IndexOutOfRange(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the operator."""


@dataclasses.dataclass(frozen=True)
class Artifact:
    """A compiled kernel. It can be loaded in any process with the same `host_key()`."""

    name: str
    source: str = dataclasses.field(repr=False)
    code: bytes = dataclasses.field(repr=False)
    threaded: bool
    offsets: tuple[int, ...] = ()  # bytes that its caller adds to each pointer


class Argument(NamedTuple):
    value: int  # a position among the call's values, or one of the driver's own
    offset: Size = 0


class Planned(Protocol):
    """A kernel whose first argument points to words that depend on the sizes and on the threads."""

    plan_words: ClassVar[int]

    @property
    def sizes(self) -> Sequence[Poly]: ...

    def planner(self) -> Callable[..., Sequence[int]]:
        """From the number of threads and the values of `sizes` to those words."""


class Launch(NamedTuple):
    artifact: Artifact
    arguments: tuple[Argument, ...]
    planned: Planned | None = None


@dataclasses.dataclass(frozen=True)
class Run:
    launches: tuple[Launch, ...]
    kinds: str  # a letter for each value: "t" for a tensor, "q" for an int and "d" for a float
    arena_bytes: Size = 0

    @functools.cached_property
    def sizes(self) -> list[Poly]:
        """The symbolic ones, on which a schedule depends."""
        found = [self.arena_bytes, *(each.offset for launch in self.launches for each in launch.arguments)]
        found += [size for launch in self.launches if launch.planned for size in launch.planned.sizes]
        return [size for size in dict.fromkeys(found) if isinstance(size, Poly)]

    def load(self) -> Callable[..., None]:
        """A function of the values and then those of `sizes`. Any number of threads may call it at once."""
        loaded, count = LoadedRun(self), len(self.kinds)
        run = loaded.native
        threads = torch.get_num_threads if any(each.artifact.threaded for each in self.launches) else int
        schedule = functools.lru_cache(MAX_SCHEDULES)(
            lambda team, numbers: loaded.schedule([[numbers]], team)
        )

        def call(*values: Any) -> None:
            team = threads()
            plan = schedule(team, values[count:])
            if status := (loaded.profiled if profiling[IS_ON] else run)(values, team, plan):
                raise error(status)

        return call


class LoadedRun:
    """Its tables for the driver, whose code lives as long as it does.

    A record is 0, the place of its plans, and its `Numbers`.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.positions = run, {size: at for at, size in enumerate(run.sizes)}
        planned = [launch.planned for launch in run.launches if launch.planned]
        self.planners = [(each.planner(), [self.positions[size] for size in each.sizes]) for each in planned]
        shaping = {at for _, positions in self.planners for at in positions}
        self.shape: Callable[[Numbers], Any] = operator.itemgetter(*shaping) if shaping else len
        self.linked = [linked(each.artifact.code, each.artifact.threaded) for each in run.launches]
        self.native = self._native(range(len(run.launches)), run.kinds, {})

    def arena_bytes(self, units: Sequence[Sequence[Numbers]]) -> int:
        if isinstance(size := self.run.arena_bytes, int):
            return size
        return max((numbers[self.positions[size]] for unit in units for numbers in unit), default=0)

    def schedule(self, units: Sequence[Sequence[Numbers]], threads: int, apart: bool = False) -> bytes:
        """A unit's records run in order. With `apart` each unit has one thread, and else they take turns."""
        stride, team = 8 * (2 + len(self.positions)), 1 if apart else max(threads, 1)
        starts = [*itertools.accumulate((stride * len(unit) for unit in units), initial=8 * (5 + len(units)))]
        words, plans, places = [self.arena_bytes(units), apart, stride, len(units), *starts], list[int](), {}
        for numbers in itertools.chain(*units):
            if (shape := self.shape(numbers)) not in places:
                places[shape] = starts[-1] + 8 * len(plans)
                for planner, positions in self.planners:
                    plans += planner(team, *(numbers[at] for at in positions))
            words += 0, places[shape], *numbers
        return array.array("q", words + plans).tobytes()

    def profiled(self, values: tuple[Any, ...], threads: int, schedule: bytes) -> int:
        """With a named range for each kernel."""
        arena = torch.empty(memoryview(schedule).cast("q")[0], dtype=torch.uint8, device="cpu")
        for launch, single in zip(self.run.launches, self._one_by_one):
            with named_range(launch.artifact.name):
                if status := single((*values[: len(self.run.kinds)], arena), threads, schedule):
                    return status
        return 0

    @functools.cached_property
    def _one_by_one(self) -> list[Callable[..., int]]:
        kinds, count = self.run.kinds, len(self.run.launches)
        return [self._native([at], kinds + "t", {driver.ARENA: len(kinds)}) for at in range(count)]

    def _native(self, chosen: Sequence[int], kinds: str, moved: Mapping[int, int]) -> Callable[..., int]:
        launches = self.run.launches
        most = max((len(launch.arguments) + 1 for launch in launches), default=0)
        lengths = (8 * launch.planned.plan_words if launch.planned else 0 for launch in launches)
        table, plans = [len(kinds), most, len(chosen), *kinds.encode()], [0, *itertools.accumulate(lengths)]
        for at in chosen:
            artifact, arguments, planned = launches[at]
            kernel, shares, *_ = *self.linked[at].addresses, 0
            table += [kernel, shares, len(arguments) + bool(planned)]
            table += [driver.SCHEDULE, plans[at], 1] * bool(planned)
            for (value, size), start in zip(
                arguments, itertools.chain(artifact.offsets, itertools.repeat(0))
            ):
                offset = (start + size, 0) if isinstance(size, int) else (start, 2 + self.positions[size])
                table += moved.get(value, value), *offset
        return driver.native(array.array("q", table).tobytes())


def error(status: int) -> Exception:
    if status == OUT_OF_MEMORY:
        return torch.OutOfMemoryError("not enough memory for the intermediate results of CPU kernels")
    return (IndexOutOfRange if status == Fault.INDEX else RuntimeError)(Fault(status).message)


_in_use: weakref.WeakValueDictionary[tuple[bytes, bool], Linked] = weakref.WeakValueDictionary()


def linked(code: bytes, threaded: bool) -> Linked:
    """With the address of its `kernel`, and that of its `shares` if threads can share it."""
    if known := _in_use.get((code, threaded)):
        return known
    names = {name.decode() for name in re.findall(re.escape(LIBM_PREFIX).encode() + rb"(\w+)", code)}
    try:
        imports = {LIBM_PREFIX + name: driver.address_in(ctypes.CDLL(None), name) for name in names}
    except AttributeError as error:
        raise CompilerError(f"the C library lacks a function that a kernel calls: {error}") from None
    exports = ["kernel", "shares"] if threaded and driver.openmp() else ["kernel"]
    return _in_use.setdefault((code, threaded), link(code, exports, imports))
