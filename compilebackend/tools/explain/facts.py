"""What a report holds, as plain data. A line is `file:number: text`, from the user's source."""

from __future__ import annotations

import dataclasses
from typing import Literal

from compilebackend.tools.text import amount, counted

# Generated code; matmul, convolution or attention; an operator left to ATen; arithmetic on Python numbers.
Kind = Literal["kernel", "library", "aten", "python"]


@dataclasses.dataclass(frozen=True)
class Binary:
    """What a kernel uses once it is compiled for a GPU."""

    plans: tuple[str, ...]
    programs: int
    warps: int  # per program
    registers: int  # per thread
    spilled_bytes: int  # per thread
    shared_bytes: int

    def __str__(self) -> str:
        launch = f"{counted(self.programs, 'program')} of {counted(self.warps, 'warp')}"
        memory = f"{amount(self.spilled_bytes)} spilled, {amount(self.shared_bytes)} shared"
        return f"{launch}, {self.registers} registers, {memory}"


@dataclasses.dataclass(frozen=True)
class StepFacts:
    kind: Kind
    name: str
    device: str
    operators: tuple[str, ...]
    lines: tuple[str, ...]
    bytes: int  # read and written, at the sizes of the first call
    reason: str = ""  # why it was left to ATen
    loops: str = ""  # a kernel's loop IR
    code: str = ""  # a kernel's Triton source or LLVM IR
    binary: Binary | None = None
    captured: bool = False  # in a CUDA graph
    after: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # the steps whose results it reads

    @property
    def label(self) -> str:
        return {"aten": "ATen", "python": "Python"}.get(self.kind, self.kind)


@dataclasses.dataclass(frozen=True)
class RefusalFacts:
    first: str
    second: str
    reason: str
    line: str


@dataclasses.dataclass(frozen=True)
class Capture:
    segments: list[int]  # the launches of each CUDA graph
    skips: list[str]

    def __str__(self) -> str:
        if not self.segments:
            return "nothing is captured"
        return f"{counted(sum(self.segments), 'launch')} in {counted(len(self.segments), 'graph')}"


@dataclasses.dataclass(frozen=True)
class GraphFacts:
    role: str  # inference, forward, backward or subgraph
    steps: list[StepFacts]
    refused_fusions: list[RefusalFacts]
    cuda_graphs: Capture | None  # None if nothing runs on a GPU
    program: str  # empty for a named target, whose program is never built

    def __str__(self) -> str:
        return f"{self.role}: {totals_text(self.steps)}"


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    reason: str
    line: str


@dataclasses.dataclass(frozen=True)
class Recompile:
    function: str
    line: str
    guard: str  # that failed, of the code that was last used


@dataclasses.dataclass(frozen=True)
class Fake:
    """A custom operator whose fake kernel was inferred or repaired."""

    operator: str
    description: str
    snippet: str


def totals_text(steps: list[StepFacts]) -> str:
    nouns = {"kernel": "kernel", "library": "library call", "aten": "ATen call"}
    parts = [counted(sum(step.kind == kind for step in steps), noun) for kind, noun in nouns.items()]
    return f"{', '.join(parts)}, {amount(sum(step.bytes for step in steps))} moved"
