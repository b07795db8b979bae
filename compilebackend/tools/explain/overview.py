"""The first screen of a report: what cost time or stayed slow, and what to change."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from compilebackend.tools.explain.facts import GraphBreak, Recompile, StepFacts
from compilebackend.tools.text import amount, counted, duration

MAX_LISTED = 4  # under each heading
MAX_CHARACTERS = 150  # of a line

# For each recompile or break, the first that matches Dynamo's words.
_FOR_RECOMPILES = {
    "size mismatch|size\\(\\)": "Sizes vary: compile with dynamic=True, or pad the inputs to one size.",
    "GLOBAL_STATE|\\.training": "Training and evaluation, or autocast on and off, each take one compile.",
    "mismatch": "Give an input the same dtype, device, rank, strides and requires_grad in each call.",
    "check_obj_id|check_type_id": "Pass the same object or function in each call, not a new one.",
    "^len\\(": "Keep the lengths of lists and dictionaries the same.",
    " == -?\\d": "Pass a number that changes as a tensor, or keep it out of the compiled function.",
    "": "Keep what the failed guard names the same between calls.",
}
_FOR_BREAKS = {
    "RNN": "Set torch._dynamo.config.allow_rnn = True.",
    "branching": "Replace a branch on a tensor's value with torch.where or torch.cond.",
    "item\\(\\)|tolist": "Move .item() out, or set torch._dynamo.config.capture_scalar_outputs = True.",
    "autograd\\.grad": "Set torch._dynamo.config.trace_autograd_ops = True.",
    "": "Move the line that breaks the graph out of the compiled function.",
}
_STAGES = {
    "dynamo": "Dynamo",
    "backend": "tracing to ATen",
    "lower": "lowering",
    "schedule": "fusing",
    "build": "building kernels",
}


def overview(
    recompiles: Sequence[Recompile],
    breaks: Sequence[GraphBreak],
    steps: Sequence[StepFacts],
    seconds: dict[str, float],
) -> Iterator[str]:
    yield from _listed("Recompiles", (f"{each.function} ({each.line}): {each.guard}" for each in recompiles))
    yield from _listed("Graph breaks", (f"{_place(each.line)}{each.reason}" for each in breaks))
    unfused = (step for step in steps if step.kind == "aten")
    yield from _listed("Unfused", (f"{_place(*s.lines[:1])}{s.name}: {s.reason}" for s in unfused))
    if total := sum(seconds.values()):
        parts = (f"{name} {duration(seconds[key])}" for key, name in _STAGES.items() if seconds.get(key))
        yield f"Compiling took {duration(total)}: {', '.join(parts)}"
    moved: Counter[str] = Counter()
    for step in steps:
        moved[step.name] += step.bytes
    if heaviest := [f"{name} {amount(size)}" for name, size in moved.most_common(3) if size]:
        yield _cut(f"Most memory traffic: {', '.join(heaviest)}")
    advice = [_advice(_FOR_RECOMPILES, each.guard) for each in recompiles]
    advice += [_advice(_FOR_BREAKS, each.reason) for each in breaks]
    yield from _listed("What to change", [*dict.fromkeys(advice)])


def _listed(heading: str, lines: Iterable[str]) -> Iterator[str]:
    if counts := Counter(lines):
        yield f"{heading}:"
    for line, count in counts.most_common(MAX_LISTED):
        yield _cut(f"  {f'{count} x ' * (count > 1)}{line}")
    if len(counts) > MAX_LISTED:
        yield f"  and {counted(len(counts) - MAX_LISTED, 'other')}"


def _place(line: str = "") -> str:
    """The file's name and the number, from a source line."""
    return f"{found[0]}: " if (found := re.search(r"[^/\\]*:\d+(?=: |$)", line.partition(": ")[0])) else ""


def _cut(line: str) -> str:
    line = line.partition("\n")[0]
    return line if len(line) <= MAX_CHARACTERS else f"{line[: MAX_CHARACTERS - 3]}..."


def _advice(table: dict[str, str], text: str) -> str:
    return next(advice for pattern, advice in table.items() if re.search(pattern, text))
