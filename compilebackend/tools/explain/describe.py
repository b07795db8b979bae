"""From a compiled graph to the facts of a report."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch

from compilebackend.passes.ir.blocks import Blocks, all_steps
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import hint, product
from compilebackend.passes.ir.steps import Call, Routine, Strided, Variable, leaves
from compilebackend.passes.schedule.traffic import bytes_moved
from compilebackend.pipeline import Compiled
from compilebackend.tools.explain.facts import Binary, Capture, GraphFacts, Kind, RefusalFacts, StepFacts
from compilebackend.tools.explain.retarget import plan_for


def describe_graph(compiled: Compiled, target: str | None) -> GraphFacts:
    if target is not None:
        compiled = plan_for(compiled, target, torch.device("cuda", 0))
    captured = {step for run in compiled.capture.runs for step in run.steps} if compiled.capture else set()
    codes: dict[tuple[str, str, torch.device], tuple[str, Binary | None]] = {}
    makers: dict[Any, list[int]] = {}  # by storage, or by the name of a variable
    steps = []
    for position, step in enumerate(all_steps(compiled.graph)):
        if isinstance(step, Kernel):
            if (key := (step.name, step.text, step.device)) not in codes:
                codes[key] = _code(step, compiled, target)
            described = _kernel(step, *codes[key])
        else:
            described = _call(step)
        reads = [*(buffer.storage for buffer in step.reads), *step.variables]
        after = tuple(sorted({maker for each in reads for maker in makers.get(each, ())}))
        steps.append(dataclasses.replace(described, captured=step in captured, after=after))
        for made in _made_by(step):
            # Several steps may each fill a part of one storage.
            makers[made] = [position] if made in reads else [*makers.get(made, ()), position]
    refusals = (RefusalFacts(a.operator, b.operator, why.value, b.line) for a, b, why in compiled.refusals)
    role, listing = compiled.region.role.value, compiled.program.listing
    return GraphFacts(role, steps, list(dict.fromkeys(refusals)), _capture(compiled, steps), listing)


def _made_by(step: Kernel | Call) -> list[Any]:
    results = [*step.writes, *(leaves(step.results) if isinstance(step, Call) else ())]
    names = [each.name for each in results if isinstance(each, Variable)]
    return [*dict.fromkeys(each.storage for each in results if isinstance(each, Buffer)), *names]


def _capture(compiled: Compiled, steps: list[StepFacts]) -> Capture | None:
    if (plan := compiled.capture) is not None:
        return Capture([run.launches for run in plan.runs], list(map(str, plan.skips)))
    on_gpu = any(step.device.startswith("cuda") for step in steps)
    return Capture([], ["the setting cudagraphs is 0"]) if on_gpu else None


def _code(kernel: Kernel, compiled: Compiled, target: str | None) -> tuple[str, Binary | None]:
    if kernel.device.type != "cuda":
        return getattr(compiled.artifacts.get(kernel), "source", ""), None
    from compilebackend.triton_kernels.runtime.offline import compile_offline

    resources = compile_offline(kernel, target or kernel.device)
    fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Binary)))
    return getattr(compiled.artifacts.get(kernel), "source", resources.source), Binary(*fields(resources))


def _origins(step: Kernel | Call) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The distinct operators, and the distinct lines."""
    operators, lines = (dict.fromkeys(filter(None, (each[at] for each in step.origins))) for at in (0, 1))
    return tuple(operators), tuple(lines)


def _kernel(kernel: Kernel, code: str, binary: Binary | None) -> StepFacts:
    size, device = sum(map(bytes_moved, kernel.nests)), str(kernel.device)
    return StepFacts("kernel", kernel.name, device, *_origins(kernel), size, "", kernel.text, code, binary)


def _call(call: Call) -> StepFacts:
    arrays = [leaf.array for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, Strided)]
    size = sum(min(hint(product(a.shape)) * a.dtype.itemsize, a.buffer.bytes_hint) for a in arrays)
    size += sum(buffer.bytes_hint for buffer in (*call.produces, *call.writes))
    kind: Kind = "aten" if call.reason else "library" if call.produces or call.writes else "python"
    name = call.origin.operator.removesuffix(".default").removeprefix("python.")
    device = max(map(str, call.devices), default="cpu")
    name, code = (call.target.name, call.target.source) if isinstance(call.target, Routine) else (name, "")
    name = call.target.name if isinstance(call.target, Blocks) else name
    return StepFacts(kind, name, device, *_origins(call), size, call.reason, code=code)
