"""A loop over blocks, whose body is a graph of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from compilebackend.passes.ir.reducers import neutral
from compilebackend.passes.ir.steps import Call, Graph


class Output(NamedTuple):
    """A tensor that the loop allocates, and that its body fills or adds to."""

    dtype: torch.dtype
    device: torch.device
    reducer: str | None = None  # if the body accumulates
    across: tuple[int, ...] = ()  # the axes along which blocks then reach the same elements

    @property
    def start(self) -> float | None:
        """Of every element."""
        return self.reducer and neutral(self.reducer, self.dtype).number  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A call's target. It is given the extent and the block length of each axis, the outputs' layouts, the
    first and the last visible column of each row or else None, and then the body's other inputs.
    If the batch is cut, each of its equal parts has a row of those columns.

    The body takes the start and the length of its block on each axis, the outputs, and those inputs. With
    visible columns, the axis before the last is the rows, and the last is the columns, cut to what its block
    of rows can see. The last `alarms` outputs then flag where that was wrong.
    """

    body: Graph[Any]
    outputs: tuple[Output, ...]
    alarms: int
    cut: int  # how many of the axes have blocks that never overlap: all but the visible columns
    name: str = "cb_blocks"


def body_of(step: object) -> Graph[Any] | None:
    return step.target.body if isinstance(step, Call) and isinstance(step.target, Blocks) else None


def all_steps(graph: Graph[Any]) -> Iterator[Any]:
    """Each loop is followed by the steps of its body."""
    for step in graph.steps:
        yield step
        yield from all_steps(body) if (body := body_of(step)) else ()


def with_bodies(graph: Graph[Any], change: Callable[[Graph[Any]], Graph[Any]]) -> Graph[Any]:
    """With `change` applied to the body of each loop."""
    steps = list(graph.steps)
    for at, step in enumerate(steps):
        if body := body_of(step):
            steps[at] = dataclasses.replace(step, target=dataclasses.replace(step.target, body=change(body)))
    return graph.with_steps(steps)
