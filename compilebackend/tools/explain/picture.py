"""Lays a graph's steps out on a grid, with data flowing downwards."""

from __future__ import annotations

import statistics
import textwrap
from typing import NamedTuple

from compilebackend.tools.explain.facts import StepFacts

# In pixels.
BOX_WIDTH, BOX_HEIGHT = 196, 62
GUTTER, ROW_GAP = 40, 30
LANES = 5  # side by side in a gutter, for edges that pass rows by
COLUMNS = 4  # as many as fit the page
LABEL_CHARACTERS, LABEL_LINES = 27, 2


class Box(NamedTuple):
    position: int
    step: StepFacts
    x: int
    y: int
    label: list[str]


class Picture(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    edges: list[str]  # SVG paths


def draw(steps: list[StepFacts]) -> Picture:
    """Each step takes the first row below its sources that has room, as nearly beneath them as it can."""
    boxes: list[Box] = []
    free: dict[int, list[int]] = {}  # the left edges of each row's empty places
    for position, step in enumerate(steps):
        sources = [boxes[source] for source in step.after]
        y = max((box.y + BOX_HEIGHT + ROW_GAP for box in sources), default=ROW_GAP // 2)
        while not free.setdefault(y, [GUTTER + column * (BOX_WIDTH + GUTTER) for column in range(COLUMNS)]):
            y += BOX_HEIGHT + ROW_GAP
        wanted = statistics.fmean(box.x for box in sources) if sources else 0
        free[y].remove(x := min(free[y], key=lambda x: abs(x - wanted)))
        boxes.append(Box(position, step, x, y, _label(step)))
    edges = [_edge(boxes[source], box) for box in boxes for source in box.step.after]
    width = max((box.x for box in boxes), default=0) + BOX_WIDTH + GUTTER
    return Picture(width, max((box.y for box in boxes), default=0) + BOX_HEIGHT + ROW_GAP // 2, boxes, edges)


def _label(step: StepFacts) -> list[str]:
    names = dict.fromkeys(operator.split(".")[1] for operator in step.operators)
    text = ", ".join(names) if step.kind == "kernel" else step.name.removeprefix("aten.")
    return textwrap.wrap(text, LABEL_CHARACTERS, max_lines=LABEL_LINES, placeholder=" …")


def _edge(source: Box, to: Box) -> str:
    x, y, end_x, end_y = source.x + BOX_WIDTH // 2, source.y + BOX_HEIGHT, to.x + BOX_WIDTH // 2, to.y
    if end_y - y == ROW_GAP:
        return f"M{x},{y} {_bend(x, y, end_x)}"
    offset = (source.position % LANES + 1) * GUTTER // (LANES + 1)
    lane = source.x + BOX_WIDTH + offset if to.x >= source.x else source.x - offset
    return f"M{x},{y} {_bend(x, y, lane)} V{end_y - ROW_GAP} {_bend(lane, end_y - ROW_GAP, end_x)}"


def _bend(x: int, y: int, to_x: int) -> str:
    """Across the gap between two rows."""
    return f"C{x},{y + ROW_GAP * 2 // 3} {to_x},{y + ROW_GAP // 3} {to_x},{y + ROW_GAP}"
