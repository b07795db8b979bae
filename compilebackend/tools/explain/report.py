"""The report, as text, as a page and as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

import jinja2

from compilebackend.tools.explain import picture
from compilebackend.tools.explain.facts import Fake, GraphBreak, GraphFacts, Recompile, StepFacts, totals_text
from compilebackend.tools.explain.overview import overview
from compilebackend.tools.text import amount, counted

MAX_POSITIONS = 4  # listed for a step that repeats


class Entry(NamedTuple):
    """One item of a report, in the text as on the page."""

    head: str
    details: Sequence[str] = ()
    step: StepFacts | None = None
    positions: Sequence[int] = ()  # at which the step occurs


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    name: str
    target: str | None
    graphs: list[GraphFacts] = dataclasses.field(default_factory=list)
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    recompiles: list[Recompile] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # of compiling, by stage
    fakes: list[Fake] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Just what JSON can hold."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page that loads nothing else and runs no script. The user's names and source are escaped."""
        source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        page = template.render(report=self, picture=picture, amount=amount)
        Path(path).write_text(page, encoding="utf-8", errors="replace")

    @property
    def title(self) -> str:
        return f"{self.name} for {self.target}" if self.target else self.name

    @property
    def summary(self) -> str:
        counts = f"{counted(len(self.graphs), 'graph')}, {counted(len(self.graph_breaks), 'graph break')}"
        return f"{counts}; {totals_text([step for graph in self.graphs for step in graph.steps])}"

    @property
    def overview(self) -> str:
        """One screen."""
        steps = [step for graph in self.graphs for step in graph.steps]
        lines = overview(self.recompiles, self.graph_breaks, steps, self.seconds)
        warned = [f"{counted(len(self.warnings), 'warning')}, in the whole report"] * bool(self.warnings)
        return _printable("\n".join([f"{self.title}: {self.summary}", *lines, *warned]))

    def __repr__(self) -> str:
        return f"<Report on {self.title}: {self.summary}>"

    def sections(self) -> list[tuple[str, list[Entry], GraphFacts | None]]:
        notes = {
            "Recompiles": [Entry(each.guard, [f"{each.function} ({each.line})"]) for each in self.recompiles],
            "Graph breaks": [Entry(each.reason, [each.line]) for each in self.graph_breaks],
            "Fake kernels": [Entry(f"{f.operator} {f.description}", [f.snippet]) for f in self.fakes],
            "Warnings": [Entry(text) for text in self.warnings],
        }
        return [
            *((f"Graph {at}, {graph}", list(_entries(graph)), graph) for at, graph in enumerate(self.graphs)),
            *((title, entries, None) for title, entries in notes.items() if entries),
        ]

    def __str__(self) -> str:
        parts = [self.overview]
        for title, entries, _ in self.sections():
            parts.append(f"\n{title}")
            for head, details, step, _ in entries:
                if not step or step.kind != "python":
                    parts += [indent(head, "  "), *(indent(text, " " * 6) for text in details if text)]
        kernels = {(s.name, s.loops): s for graph in self.graphs for s in graph.steps if s.kind == "kernel"}
        for step in kernels.values():
            code = step.code if step.binary else step.loops  # LLVM IR takes hundreds of lines to say the same
            parts += [f"\nCode of {step.name}", indent(code.rstrip(), "  ")]
        return _printable("\n".join(parts))


def _printable(text: str) -> str:
    """The user's text may hold escape sequences, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def _entries(graph: GraphFacts) -> Iterator[Entry]:
    repeats: dict[StepFacts, list[int]] = {}  # thirty layers have the steps of one
    for position, step in enumerate(graph.steps):
        repeats.setdefault(step, []).append(position)
    for step, positions in repeats.items():
        where = ", ".join(map(str, positions[:MAX_POSITIONS]))
        where += f", ... {len(positions)} in all" * (len(positions) > MAX_POSITIONS)
        head = f"[{where}] {step.label} {step.name} ({amount(step.bytes)}{', captured' * step.captured})"
        operators = ", ".join(step.operators) if step.kind == "kernel" or len(step.operators) > 1 else ""
        yield Entry(head, [step.reason, operators, str(step.binary or ""), *step.lines], step, positions)
    for each in graph.refused_fusions:
        yield Entry(f"Not fused: {each.first} and {each.second}: {each.reason}", [each.line])
    if capture := graph.cuda_graphs:
        yield Entry(f"CUDA graphs: {capture}", [f"left out: {skip}" for skip in capture.skips])
