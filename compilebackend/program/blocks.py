"""Runs a loop over blocks: see `passes.ir.blocks.Blocks` for its arguments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.passes.ir.blocks import Output
from compilebackend.program.program import Loadable, Program

COLUMN_GRAIN = 16  # elements: whole cache lines, and whole panels of a product

Span = tuple[int, int]  # a start and a length
Block = tuple[Span, ...]


@dataclasses.dataclass(frozen=True)
class BodyInPython:
    """It calls a library, or launches kernels on a GPU."""

    program: Program

    def load(self) -> Callable[..., None]:
        body = self.program.load()

        def run(blocks: Iterable[Block], _: Sequence[Output], outputs: list[Tensor], inputs: Any) -> None:
            for spans in blocks:
                body([*itertools.chain(*spans), *outputs, *inputs])

        return run


@dataclasses.dataclass(frozen=True)
class BlockLoop:
    body: Loadable  # as a function of the blocks, what the outputs are, those tensors, and the other inputs
    outputs: tuple[Output, ...]
    alarms: int

    def load(self) -> Callable[..., list[Tensor]]:
        body = self.body.load()

        def run(blocks: Iterable[Block], outputs: list[Tensor], inputs: Sequence[Any]) -> None:
            for tensor, output in zip(outputs, self.outputs):
                if output.start is not None:
                    tensor.fill_(output.start)
            body(blocks, self.outputs, outputs, inputs)

        def call(axes: Sequence[Span], layouts: Sequence[Any], visible: Any, *inputs: Any) -> list[Tensor]:
            outputs = [
                torch.empty_strided(*layout, dtype=o.dtype, device=o.device)
                for layout, o in zip(layouts, self.outputs)
            ]
            spans = [[(at, min(step, end - at)) for at in range(0, end, step)] for end, step in axes]
            if visible is not None:
                run(_visible_blocks(spans, axes, *(each.tolist() for each in visible)), outputs, inputs)
            if visible is None or any(each.any() for each in outputs[len(outputs) - self.alarms :]):
                run(every_block(spans), outputs, inputs)
            return outputs

        return call


def every_block(spans: Sequence[Sequence[Span]]) -> Iterable[Block]:
    return itertools.product(*spans)


def _visible_blocks(
    spans: Sequence[list[Span]], axes: Sequence[Span], first: list[Any], last: list[Any]
) -> Iterator[Block]:
    rows, width = spans[-2], axes[-1][0]
    if len(spans) == 2:
        yield from _with_columns(rows, first, last, width)
        return

    @functools.cache
    def blocks_of(start: int, end: int) -> list[tuple[Span, Span]]:
        bounds = ((min, first[start:end]), (max, last[start:end]))
        low, high = (list(map(pick, *parts)) if len(parts) > 1 else parts[0] for pick, parts in bounds)
        return _with_columns(rows, low, high, width)

    parts, batch = len(first), axes[0][0]
    for start, length in spans[0]:
        for block in blocks_of(start * parts // batch, -(-(start + length) * parts // batch)):
            yield (start, length), *block


def _with_columns(rows: list[Span], first: list[int], last: list[int], width: int) -> list[tuple[Span, Span]]:
    found = []
    for start, length in rows:
        low, high = min(first[start : start + length]), max(last[start : start + length])
        low, high = low - low % COLUMN_GRAIN, min(high - high % COLUMN_GRAIN + COLUMN_GRAIN, width)
        found.append(((start, length), (low, high - low)))
    return found
