"""A product as the target of a call: what is compiled for it, and how a run launches that."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from compilebackend.cpu_kernels.build import build_as_given
from compilebackend.cpu_kernels.llvm.host import Linked
from compilebackend.cpu_kernels.products import epilogue, prologue
from compilebackend.cpu_kernels.products.problem import (
    Callee,
    Problem,
    RegisterTile,
    Table,
    blocking,
    mapped,
    words,
)
from compilebackend.cpu_kernels.products.routine import BLANK, MAX_ARGUMENTS, routine
from compilebackend.cpu_kernels.runtime import driver, runs
from compilebackend.cpu_kernels.runtime.runs import Argument, Artifact, Launch
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.sizes import Poly, Size, Symbol
from compilebackend.passes.ir.steps import Call, Strided
from compilebackend.passes.libraries.routines import Absorbing

MAX_PLANS = 256  # kept for each product: one for each set of sizes and number of threads


class ResultType(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype


class Attached(NamedTuple):
    """A kernel that computes rectangles of `a`, or finishes those of the result."""

    kernel: Kernel | None  # until it is built
    slots: tuple[int | Symbol, ...]  # its arguments: positions among the tensors and results, or symbols


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Absorbing):
    """Takes `a`, `b`, its kernels' operands and the values of `symbols`. The sums are its first result."""

    joins_runs = True
    plan_words: ClassVar[int] = len(words(BLANK))

    name: str
    dtype: torch.dtype
    tile: RegisterTile
    problem: Problem
    results: tuple[ResultType, ...]
    tensors: int = 2
    prologue: Attached | None = None
    epilogue: Attached | None = None
    code: tuple[Artifact, ...] = ()  # once it is built: of the routine, and of those two

    def built(self) -> Product:
        both = self.prologue, self.epilogue
        kernels = build_as_given([each.kernel for each in both if each and each.kernel])
        before, after = (each and each._replace(kernel=None) for each in both)
        code = routine(self.dtype, self.tile), *kernels
        return dataclasses.replace(self, prologue=before, epilogue=after, code=code)

    @property
    def slots(self) -> list[int | Symbol]:
        return [slot for each in (self.prologue, self.epilogue) if each for slot in each.slots]

    @functools.cached_property
    def sizes(self) -> list[Poly]:
        """A plan depends on these alone, and so serves every block of a loop."""
        return list(dict.fromkeys(size for size in words(self.problem) if isinstance(size, Poly)))

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        shaping = (s for size in words((self.problem, self.results)) for s in sizes.symbols(size))
        passed_on = (s for s in self.slots if isinstance(s, Symbol) and s not in prologue.PLACES)
        return list(dict.fromkeys([*shaping, *passed_on]))

    @property
    def source(self) -> str:
        return "".join(each.source for each in self.code[1:])

    def arguments(self, tensors: Sequence[Strided]) -> tuple[Any, ...]:
        return (*tensors, *(sizes.symbol(*symbol) for symbol in self.symbols))

    def followed_by(self, call: Call, nest: Nest, index: Index, alone: bool) -> Call | None:
        problem, sums = self.problem, call.produces[0]
        extents = [*(each.extent for each in problem.batches), problem.rows, problem.columns]
        steps = [*(each.c for each in problem.batches), problem.c_row, 1]
        if self.epilogue or not sizes.same_strides(extents, steps, sizes.dense_strides(extents)):
            return None
        rectangle = epilogue.over_rectangle(nest, index, sizes.product(extents[:-1]), problem.columns)
        if rectangle is None:
            return None
        results = [sums, *nest.writes]
        fitting = (n for n, s in enumerate(nest.stores) if s.index is index and s.buffer.dtype == sums.dtype)
        if alone and (position := next(fitting, None)) is not None:
            rectangle, results[0] = epilogue.in_place(rectangle, position, sums), results.pop(position + 1)
        kernel = Kernel((rectangle,))
        if len(self.slots) + len(kernel.pointers) + len(kernel.symbols) >= MAX_ARGUMENTS:
            return None
        operands = [buffer for buffer in nest.reads if buffer is not sums]
        storages = [each.storage for each in (*operands, sums, *results[1:])]
        pointers = (self.tensors + storages.index(storage) for storage, _ in kernel.pointers)
        merged = dataclasses.replace(
            self,
            name=f"{self.name}_{kernel.name.removeprefix('cb_')}",
            results=tuple(ResultType(each.shape, each.strides, each.dtype) for each in results),
            tensors=self.tensors + len(operands),
            epilogue=Attached(kernel, (*pointers, *kernel.symbols)),
        )
        args = merged.arguments([*call.args[: self.tensors], *map(whole_storage, operands)])
        return Call(merged, args, {}, results if len(results) > 1 else results[0], call.origin)

    def launch(self, pointers: Sequence[Argument], number: Callable[[Symbol], Argument]) -> Launch:
        """`pointers` are those of its tensors, and then of its results."""

        def argument(slot: int | Symbol) -> Argument:
            if isinstance(slot, int):
                return pointers[slot]
            return Argument(driver.ZERO) if slot in prologue.PLACES else number(slot)

        own = (*pointers[:2], pointers[self.tensors], Argument(driver.CLAIMS))
        artifact = dataclasses.replace(self.code[0], name=self.name)
        return Launch(artifact, (*own, *map(argument, self.slots)), self)

    def planner(self) -> Callable[..., Sequence[int]]:
        linked = [runs.linked(each.code, False) for each in self.code[1:]]  # they live as long as the planner
        return functools.lru_cache(MAX_PLANS)(functools.partial(self._plan, linked))

    def _callees(self, linked: Sequence[Linked]) -> list[Callee]:
        callees, first, code = [], 0, iter(linked)
        for each in (self.prologue, self.epilogue):
            slots, spare = each.slots if each else (), len(self.slots)
            places = tuple(first + slots.index(p) if p in slots else spare for p in prologue.PLACES)
            callees.append(Callee(next(code).addresses[0] if each else 0, first, places))
            first += len(slots)
        return callees

    def _plan(self, linked: Sequence[Linked], threads: int, *numbers: int) -> Sequence[int]:
        known, callees = dict(zip(self.sizes, numbers)), self._callees(linked)
        problem = mapped(self.problem, lambda size: known.get(size, size))
        blocks = blocking(problem, self.tile, self.dtype.itemsize, threads)
        return words(Table(problem, blocks, callees[0], callees[1], len(self.slots)))


def whole_storage(buffer: Buffer) -> Strided:
    """This version of the memory, as the tensor that owns it: kernels index from there."""
    owner = buffer.storage
    if buffer is owner:
        return Strided(Array.of(buffer))
    same = dataclasses.replace(owner, base=owner, version=buffer.version, alias_of=None)
    return Strided(Array.of(same))
