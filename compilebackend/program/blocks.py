"""Runs a loop over blocks: see `passes.ir.blocks.Blocks` for its arguments."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.passes.ir.blocks import Output
from compilebackend.program.program import Program

COLUMN_GRAIN = 16  # elements: whole cache lines, and whole panels of a product

Span = tuple[int, int]  # a start and a length


@dataclasses.dataclass(frozen=True)
class BlockLoop:
    body: Program
    outputs: tuple[Output, ...]
    alarms: int

    def load(self) -> Callable[..., list[Tensor]]:
        body = self.body.load()

        def run(blocks: Iterable[Sequence[Span]], outputs: list[Tensor], inputs: Sequence[Any]) -> None:
            for tensor, output in zip(outputs, self.outputs):
                if output.start is not None:
                    tensor.fill_(output.start)
            for spans in blocks:
                body([*itertools.chain(*spans), *outputs, *inputs])

        def call(axes: Sequence[Span], layouts: Sequence[Any], visible: Any, *inputs: Any) -> list[Tensor]:
            outputs = [
                torch.empty_strided(*layout, dtype=o.dtype, device=o.device)
                for layout, o in zip(layouts, self.outputs)
            ]
            spans = [[(at, min(step, end - at)) for at in range(0, end, step)] for end, step in axes]
            if visible is not None:
                rows = _with_columns(spans[-2], *(each.tolist() for each in visible), axes[-1][0])
                run(
                    ((*batch, *pair) for *batch, pair in itertools.product(*spans[:-2], rows)),
                    outputs,
                    inputs,
                )
            if visible is None or any(each.any() for each in outputs[len(outputs) - self.alarms :]):
                run(every_block(spans), outputs, inputs)
            return outputs

        return call


def every_block(spans: Sequence[Sequence[Span]]) -> Iterable[Sequence[Span]]:
    return itertools.product(*spans)


def _with_columns(rows: list[Span], first: list[int], last: list[int], width: int) -> list[tuple[Span, Span]]:
    found = []
    for start, length in rows:
        low, high = min(first[start : start + length]), max(last[start : start + length])
        low, high = low - low % COLUMN_GRAIN, min(high - high % COLUMN_GRAIN + COLUMN_GRAIN, width)
        found.append(((start, length), (low, high - low)))
    return found
