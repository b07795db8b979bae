"""Divides a scheduled graph into the runs of steps that one CUDA graph can hold, and the steps between."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compilebackend.cudagraphs.compiled.obstacles import Step, buffers, gpu_of, inlined_subgraph, obstacle
from compilebackend.cudagraphs.engine import operators, placement
from compilebackend.cudagraphs.engine.recorder import Policy
from compilebackend.cudagraphs.engine.skips import Reason, Skip
from compilebackend.passes.ir import values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import as_index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Origin, Store
from compilebackend.passes.ir.steps import Call, Graph
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.regions import Region, Role
from compilebackend.settings import Settings
from compilebackend.torch_private.operators import name_of

MAX_UPLOADED = 128  # numbers in one launch: a quarter of the 4 KB that a kernel's parameters may take


@dataclasses.dataclass(eq=False)
class Stretch:
    device: torch.device
    steps: list[Step] = dataclasses.field(default_factory=list)
    launches: int = 0


@dataclasses.dataclass(frozen=True)
class Partition:
    """What will be captured, and why the rest will not."""

    region: Region
    policy: Policy
    graph: Graph[Kernel]  # the steps of `parts`, in their order
    parts: list[Stretch | Step]
    skips: tuple[Skip, ...]
    unpredictable: set[str]  # the sizes that depend on data
    whole: int  # launches, if the graph can be captured as it stands, and otherwise 0

    @property
    def runs(self) -> list[Stretch]:
        return [part for part in self.parts if isinstance(part, Stretch)]

    def to_dict(self) -> dict[str, Any]:
        """`segments` has the launches of each CUDA graph. Under `auto`, a call's sizes may still veto one."""
        skips = [{"reason": skip.reason.value, "detail": skip.detail} for skip in self.skips]
        return {"segments": [run.launches for run in self.runs], "skips": skips}


def partition(graph: Graph[Kernel], region: Region, settings: Settings) -> Partition:
    policy, unpredictable = Policy.of(settings), _unpredictable(graph, region)
    skips: list[Skip] = []
    found = list(_divide(graph, unpredictable, skips))
    whole = found[0].launches if len(found) == 1 and isinstance(found[0], Stretch) else 0
    parts: list[Stretch | Step] = []
    for part in found:
        if not isinstance(part, Stretch):
            parts.append(_placing_seeds(part))
        elif policy.weigh and not placement.can_pay(part.launches):
            skips.append(Skip(Reason.TOO_SMALL, f"{part.launches}, from {describe(part.steps[0])}"))
            parts += map(_placing_seeds, part.steps)
            whole *= not any(step.scalars for step in part.steps if isinstance(step, Kernel))
        else:
            uploads, steps = _upload_scalars(part.steps, part.device, f"numbers{len(parts)}")
            parts += [*uploads, Stretch(part.device, list(map(_placing_seeds, steps)), part.launches)]
            whole *= not uploads
    steps = [step for part in parts for step in (part.steps if isinstance(part, Stretch) else [part])]
    distinct = tuple(dict.fromkeys(skips))
    return Partition(region, policy, graph.with_steps(steps), parts, distinct, unpredictable, whole)


def describe(step: Step) -> str:
    origins = [step.origin] if isinstance(step, Call) else step.origins
    name, line = next((origin for origin in origins if origin.line), origins[0])
    return f"{name} at {line.partition(': ')[0]}" if line else name


def _unpredictable(graph: Graph[Kernel], region: Region) -> set[str]:
    """A backward receives those that its forward found."""
    names = {binding.symbol for step in graph.steps if isinstance(step, Call) for binding in step.bindings}
    for size in region.inputs if region.role is Role.BACKWARD else ():
        if isinstance(size, torch.SymInt):
            given = getattr(size.node.shape_env, "unbacked_inputs", ())  # by `mark_unbacked`
            names.update(symbol.name for symbol in free_unbacked_symbols(size) if symbol not in given)
    return names


def _divide(graph: Graph[Kernel], unpredictable: set[str], skips: list[Skip]) -> Iterator[Stretch | Step]:
    """A run is yielded once it has ended, so the steps yielded meanwhile move in front of it."""
    run: Stretch | None = None
    for step in graph.steps:
        device = gpu_of(step)
        reason = _host_reason(step) if device is None else obstacle(step, graph, unpredictable)
        captured = device is not None and reason is None
        unpacks = isinstance(step, Call) and step.target is operator.getitem  # its source has the reason
        if reason is not None and not unpacks:
            skips.append(Skip(reason, describe(step)))
        if run is not None and (device != run.device if captured else not _may_go_first(step)):
            yield run
            run = None
        if device is None or not captured:
            yield step
            continue
        run = run or Stretch(device)
        run.steps.append(step)
        subgraph = inlined_subgraph(step, graph) if isinstance(step, Call) else None
        run.launches += subgraph.launches if subgraph else 1
    if run is not None:
        yield run


def _host_reason(step: Step) -> Reason | None:
    """Arithmetic on numbers is how changing floats reach the GPU, and no cause for complaint."""
    if isinstance(step, Call) and not step.trusted:
        return Reason.UNSAFE_OPERATOR
    return Reason.HOST_WORK if any(buffer.shape for buffer in buffers(step)) else None


def _may_go_first(step: Step) -> bool:
    """Whether it is independent of all captured work, as CPU work and uploads of its results are."""
    if any(buffer.device.type == "cuda" for buffer in (*step.reads, *step.writes)):
        return False
    return isinstance(step, Kernel) or (step.trusted and not (step.ordered and gpu_of(step)))


def _placing_seeds(step: Step) -> Step:
    """A forward and its backward may not both be captured."""
    if isinstance(step, Kernel) or name_of(step.target) not in operators.SEED_READERS:
        return step
    return dataclasses.replace(step, target=operators.call_with_seeds_placed, args=(step.target, *step.args))


def _upload_scalars(steps: list[Step], device: torch.device, name: str) -> tuple[list[Kernel], list[Step]]:
    """The kernels that store the numbers in buffers called `name`, and `steps` loading them from there.

    A CUDA graph would freeze them as arguments.
    """
    scalars = list(dict.fromkeys(s for step in steps if isinstance(step, Kernel) for s in step.scalars))
    loads: dict[Expr, Expr] = {}
    stores = []
    for dtype in dict.fromkeys(scalar.dtype for scalar in scalars):
        group = [scalar for scalar in scalars if scalar.dtype == dtype]
        buffer = Buffer(name, (len(group),), (1,), dtype, device)
        for position, scalar in enumerate(group):
            stores.append(Store(buffer, as_index(position), scalar))
            loads[scalar] = values.access("load", buffer, as_index(position), None)

    def loading(kernel: Kernel) -> Kernel:
        return Kernel(tuple(nest.visited(lambda value: loads.get(value, value)) for nest in kernel.nests))

    chunks = [tuple(stores[start : start + MAX_UPLOADED]) for start in range(0, len(stores), MAX_UPLOADED)]
    uploads = [Kernel((Nest((), (), chunk, (Origin("aten.scalar_tensor", ""),)),)) for chunk in chunks]
    return uploads, [loading(step) if isinstance(step, Kernel) and step.scalars else step for step in steps]
