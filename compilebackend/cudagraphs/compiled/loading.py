"""The compiled form of a graph that uses CUDA graphs. It is plain data until it is loaded."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from compilebackend.cudagraphs.engine import placement
from compilebackend.cudagraphs.engine.recorder import Policy, Recorder
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import CaptureError, Reason, Reporter, Skip
from compilebackend.passes import diagnostics
from compilebackend.program.program import Boxed, Program
from compilebackend.program.runtime import plain
from compilebackend.torch_private.switches import kernel_choices, transformed


@dataclasses.dataclass(frozen=True)
class Segment:
    """A program that can be captured whole. It takes tensors, then sizes, then the bytes that it moves."""

    program: Program
    name: str
    facts: Facts
    policy: Policy
    tensors: int
    unchecked: tuple[int, ...]  # the tensors whose strides nothing has checked
    lazy: tuple[int, ...]  # those of them that may be ZeroTensors or negated views

    def load(self) -> Boxed:
        function, facts = self.program.load(), self.facts
        recorder = Recorder(self.name, dataclasses.replace(self.policy, topics=diagnostics.topics()))
        tensors, unchecked, lazy = self.tensors, self.unchecked, self.lazy

        def call(args: list[Any]) -> Sequence[Any]:
            for i in lazy:
                args[i] = plain(args[i])
            key = kernel_choices(), *args[tensors:], *[args[i].stride() for i in unchecked]
            current = facts if recorder.holds(key) else dataclasses.replace(facts, traffic=args[-1])
            if not transformed():
                if (replayed := recorder.replay(key, current, function, args)) is not None:
                    args.clear()
                    return replayed
            elif recorder.holds(key):
                recorder.reporter.skip(Skip(Reason.NESTED))
            else:  # AOTAutograd watches every graph's first run through a dispatch mode
                recorder.warmed_up(key, facts, args, {threading.get_ident()})
            results = function(args)
            recorder.measure(key, facts, results)
            for i in facts.saved:
                placement.mark_loose(results[i])
            return results

        return call


@dataclasses.dataclass(frozen=True)
class GraphedProgram(Program):
    """It reports what was left out of its segments when it is loaded, which a cached one is too."""

    name: str
    strict: bool
    skips: tuple[Skip, ...]
    whole: Program | None  # a subgraph without its segments, if its caller can capture all of it
    launches: int

    @property
    def listing(self) -> str:
        segments = {name: each for name, each in self.loadables.items() if isinstance(each, Segment)}
        parts = [f"# {name}, one CUDA graph\n{each.program.source}" for name, each in segments.items()]
        return "\n\n".join([self.source, *parts])

    def load(self) -> Boxed:
        reporter = Reporter(self.name, self.strict, diagnostics.topics())
        try:
            for skip in self.skips:
                reporter.skip(skip)
        except CaptureError as error:
            message = str(error)

            def refuse(_args: list[Any]) -> NoReturn:  # raised now, it would pass for an internal error
                raise CaptureError(message)

            return refuse
        return super().load()
