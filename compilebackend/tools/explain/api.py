"""`compilebackend.explain`, and the watch over compiles that it shares with `cb explain`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compilebackend import pipeline
from compilebackend.backend import backend
from compilebackend.passes import diagnostics
from compilebackend.passes.propagation.findings import findings
from compilebackend.tools.explain import retarget
from compilebackend.tools.explain.describe import describe_graph
from compilebackend.tools.explain.facts import Fake, GraphBreak, Recompile
from compilebackend.tools.explain.report import Report
from compilebackend.torch_private import aot_autograd, dynamo

_NOTHING_COMPILED = (
    "cb compiled nothing. The function does no work on tensors that Dynamo can trace, or it or its `forward`"
    " is already compiled with another backend."
)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `function`, calls it once, and reports on every graph, those of the backward too.

    `target="sm_90"` reports on the code for that GPU, which need not be present. Every other argument is
    passed on, and so is a `target` that is not a string. It calls `torch.compiler.reset()`.
    """
    if not callable(function):
        raise TypeError(f"explain needs a function or a module, not {type(function).__name__}")
    target = kwargs.pop("target") if isinstance(kwargs.get("target"), str) else None
    original = dynamo.before_compile(function)
    compiled = function if _keeps_its_options(function) else torch.compile(original, backend=backend)
    report = Report(getattr(original, "__name__", type(original).__name__), target)
    torch.compiler.reset()
    try:
        with watching(report), aot_autograd.compiling_backwards_at_once():
            compiled(*args, **kwargs)
    finally:
        torch.compiler.reset()
    if not report.graphs:
        report.warnings.append(_NOTHING_COMPILED)
    return report


def _keeps_its_options(function: Any) -> bool:
    """Whether it came from `torch.compile`, unless with Inductor, which alone has a configuration to show."""
    inner = function.forward if isinstance(function, torch.nn.Module) else function
    return hasattr(inner, "get_compiler_config") and inner.get_compiler_config() is None


@contextlib.contextmanager
def watching(report: Report) -> Iterator[None]:
    """Fills the report with what is compiled meanwhile."""
    if report.target is not None:
        retarget.check_target(report.target)
    findings.clear()
    listed = {id(each): each for each in dynamo.resumed_breaks}
    earlier, given_up = len(listed), dynamo.abandoned_frames()
    collect = lambda: listed.update((id(each), each) for each in dynamo.resumed_breaks)
    before = diagnostics.seconds.copy()
    with (
        pipeline.observing(after_each=collect) as compiled,  # since a reset would empty Dynamo's list
        diagnostics.noting_warnings() as warnings,
        dynamo.noting_frames() as frames,
    ):
        yield
    report.seconds.update(diagnostics.seconds - before, dynamo=sum(each.seconds for each in frames))
    report.recompiles.extend(_recompile(each) for each in frames if each.failed_guard)
    collect()
    breaks = [_located(each) for each in list(listed.values())[earlier:]]
    located = tuple(each.reason for each in breaks)
    unlocated = map(_summary, dynamo.abandoned_frames() - given_up)
    breaks += [GraphBreak(text, "") for text in unlocated if not text.startswith(located)]
    report.graph_breaks.extend(dict.fromkeys(breaks))
    report.fakes.extend(Fake(each.operator, each.description, each.snippet) for each in findings)
    report.warnings.extend(text for text in warnings if text not in map(str, findings))
    report.graphs.extend(describe_graph(each, report.target) for each in compiled)


def _recompile(frame: dynamo.TracedFrame) -> Recompile:
    """Without the number of the compile that owns the guard, and without Dynamo's notes on it."""
    guard = re.sub(r"^[\d/!]+: |\s+#.*|\s*\(HINT.*", "", frame.failed_guard.strip().partition("\n")[0])
    return Recompile(frame.function, f"{os.path.basename(frame.file)}:{frame.line}", guard)


def _located(found: Any) -> GraphBreak:
    frames = [frame for frame in found.user_stack if not frame.filename.startswith(torch.__path__[0])]
    lines = [f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in frames or found.user_stack]
    reason = "Data-dependent branching" if found.reason.startswith("generic_jump") else found.reason
    return GraphBreak(_summary(reason), "".join(lines[-1:]))


def _summary(message: str) -> str:
    """Dynamo's headline and explanation, without its hints and links."""
    headline, *rest = [line.strip() for line in message.strip().splitlines()] or [""]
    details = [line.removeprefix("Explanation:") for line in rest if line.startswith("Explanation:")]
    return f"{headline.rstrip('.')}.{''.join(details[:1])}"
