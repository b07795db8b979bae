"""Programs: generated Python, with the kernels and constants that it names."""

from __future__ import annotations

import dataclasses
import hashlib
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from compilebackend.torch_private.cuda import is_capturing

Boxed = Callable[[list[Any]], Sequence[Any]]  # may empty the list that it is given


class Loadable(Protocol):
    """Data that becomes a function: a kernel, a run of kernels, or another program."""

    def load(self) -> Callable[..., Any]: ...


@dataclasses.dataclass(frozen=True)
class Program:
    """`source` defines `call(args)`. It can be pickled if its constants can."""

    source: str
    loadables: Mapping[str, Loadable]
    constants: Mapping[str, Any]

    @property
    def listing(self) -> str:
        """The source, and then that of each part which runs as a CUDA graph."""
        return self.source

    @property
    def owns_gpu_memory(self) -> bool:
        nested = (getattr(each, "program", each) for each in self.loadables.values())
        own = any(isinstance(each, torch.Tensor) and each.is_cuda for each in self.constants.values())
        return own or any(each.owns_gpu_memory for each in nested if isinstance(each, Program))

    def load(self) -> Boxed:
        distinct = {id(each): each for each in self.loadables.values()}
        loaded = {key: each.load() for key, each in distinct.items()}
        scope = {**self.constants, **{name: loaded[id(each)] for name, each in self.loadables.items()}}
        file = f"<cb program {hashlib.sha256(self.source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file  # for tracebacks
        exec(compile(self.source, file, "exec"), scope)
        return scope.pop("call")


_captured: set[Boxed] = set()


def kept_once_captured(program: Boxed) -> Boxed:
    """For one that owns GPU memory: nothing tells when the user's CUDA graph stops pointing into that."""

    def call(args: list[Any]) -> Sequence[Any]:
        if is_capturing():
            _captured.add(program)
        return program(args)

    return call
