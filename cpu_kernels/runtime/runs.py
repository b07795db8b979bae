"""Runs: consecutive kernels that Python starts with one native call."""

from __future__ import annotations

import array
import ctypes
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compilebackend.cpu_kernels.llvm.host import LIBM_PREFIX, link
from compilebackend.cpu_kernels.llvm.memory import OUT_OF_MEMORY
from compilebackend.cpu_kernels.runtime import driver
from compilebackend.passes.diagnostics import CompilerError
from compilebackend.passes.ir.values import Fault
from compilebackend.torch_private.native import IS_ON, named_range, profiling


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


class InArena(NamedTuple):
    """A pointer into the memory that lives for one call."""

    offset: int


Arguments = tuple[int | InArena, ...]


@dataclasses.dataclass(frozen=True)
class Run:
    artifacts: tuple[Artifact, ...]
    # For each kernel its pointers, symbols and scalars. An int is a position among the call's values.
    arguments: tuple[Arguments, ...]
    kinds: str  # a letter for each value: "t" for a tensor, "q" for an int and "d" for a float
    arena_bytes: int

    def load(self) -> Callable[..., None]:
        """A function of the values, which any number of threads may call at once."""
        kernels = list(zip(self.artifacts, self.arguments, strict=True))
        run = _native(kernels, self.kinds, len(self.kinds), self.arena_bytes)
        threads = torch.get_num_threads if any(each.threaded for each in self.artifacts) else int

        @functools.cache
        def one_by_one() -> list[Callable[..., int]]:
            return [_native([kernel], self.kinds + "t", len(self.kinds), 0) for kernel in kernels]

        def profiled(values: tuple[Any, ...]) -> int:
            arena = torch.empty(self.arena_bytes, dtype=torch.uint8, device="cpu")
            for artifact, single in zip(self.artifacts, one_by_one()):
                with named_range(artifact.name):
                    if status := single((*values, arena), threads()):
                        return status
            return 0

        def call(*values: Any) -> None:
            if status := profiled(values) if profiling[IS_ON] else run(values, threads()):
                raise _error(status)

        return call


def _error(status: int) -> Exception:
    if status == OUT_OF_MEMORY:
        return torch.OutOfMemoryError("not enough memory for the intermediate results of CPU kernels")
    return (IndexOutOfRange if status == Fault.INDEX else RuntimeError)(Fault(status).message)


def _native(
    kernels: Sequence[tuple[Artifact, Arguments]], kinds: str, arena: int, arena_bytes: int
) -> Callable[[tuple[Any, ...], int], int]:
    most = max((len(arguments) for _, arguments in kernels), default=0)
    table = [len(kinds), most, arena_bytes, len(kernels), *kinds.encode()]
    for artifact, arguments in kernels:
        table += [*entry_points(artifact.code, artifact.threaded), len(arguments)]
        for argument, offset in zip(arguments, itertools.chain(artifact.offsets, itertools.repeat(0))):
            slot, start = (arena, argument.offset) if isinstance(argument, InArena) else (argument, 0)
            table += slot, start + offset
    return driver.native(array.array("q", table).tobytes())


@functools.cache
def entry_points(code: bytes, threaded: bool) -> tuple[int, int]:
    """The addresses of its `kernel` and its `shares`, or 0 for the latter."""
    names = {name.decode() for name in re.findall(re.escape(LIBM_PREFIX).encode() + rb"(\w+)", code)}
    try:
        imports = {LIBM_PREFIX + name: driver.address_in(ctypes.CDLL(None), name) for name in names}
    except AttributeError as error:
        raise CompilerError(f"the C library lacks a function that a kernel calls: {error}") from None
    if threaded and driver.openmp():
        kernel, shares = link(code, ["kernel", "shares"], imports)
        return kernel, shares
    return link(code, ["kernel"], imports)[0], 0
