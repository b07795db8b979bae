"""Products that run on compiled code of our own: the work that they can take on, and their building."""

from __future__ import annotations

import abc
import dataclasses

from compilebackend.passes.ir.blocks import with_bodies
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Call, Graph, Routine


class Absorbing(Routine):
    """A routine with one dense result, which can run a nest on each part of that while it is in cache."""

    @abc.abstractmethod
    def followed_by(self, call: Call, nest: Nest, index: Index, alone: bool) -> Call | None:
        """One call that does the work of both. The nest reads each element of the result once, at `index`.

        If it is `alone` in reading the result, that may be overwritten.
        """


def build_routines(graph: Graph[Kernel]) -> Graph[Kernel]:
    """For the build stage: this is where their code is compiled."""
    steps = list(with_bodies(graph, build_routines).steps)
    for at, step in enumerate(steps):
        if isinstance(step, Call) and isinstance(step.target, Routine):
            steps[at] = dataclasses.replace(step, target=step.target.built())
    return graph.with_steps(steps)
