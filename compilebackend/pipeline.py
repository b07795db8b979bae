"""From one graph of ATen operators to a program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from compilebackend import devices
from compilebackend.dump.folder import Dump
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, log, report_internal_error, timed
from compilebackend.passes.ir.blocks import all_steps, with_bodies
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.libraries.routines import build_routines
from compilebackend.passes.lowering.builder import Options
from compilebackend.passes.lowering.graph import lower_graph
from compilebackend.passes.lowering.invariance import warn_of_varying
from compilebackend.passes.products.fuse import fuse_products
from compilebackend.passes.products.route import route_products
from compilebackend.passes.regions import Region, Role
from compilebackend.passes.rewrites.order import rewrite_aten
from compilebackend.passes.schedule.fuse import RefusedFusion
from compilebackend.passes.schedule.scheduler import schedule
from compilebackend.program.program import Program
from compilebackend.program.writer import write_program
from compilebackend.settings import Settings

if TYPE_CHECKING:
    from compilebackend.cudagraphs.compiled.partition import Partition


lock = threading.RLock()  # IR nodes are interned in one table, and a backward compiles on any thread
observers: list[Callable[[Compiled], object]] = []


@dataclasses.dataclass(frozen=True)
class Compiled:
    region: Region
    settings: Settings
    graph: Graph[Kernel]
    refusals: list[RefusedFusion]
    artifacts: dict[Kernel, object]
    program: Program
    capture: Partition | None = None  # what CUDA graphs will hold

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in all_steps(self.graph) if isinstance(step, Kernel)]

    @property
    def fallbacks(self) -> list[Call]:
        """The operators that were left to ATen, library work apart."""
        return [step for step in self.graph.steps if isinstance(step, Call) and step.reason]


def compile_region(region: Region, context: Context) -> Compiled:
    settings, options = context.settings, options_for(context)
    with lock, context.active():
        dump = Dump(settings.dump, region.role.value)
        dump.traced(region.module)
        with timed("lower"):
            stages = lower_region(region, settings, options)
        dump.lowered(stages)
        with timed("schedule"):
            graph, refusals = schedule_graph(stages, options)
        with timed("build"):
            graph = build_routines(graph)
            capture = plan_capture(graph, region, settings)
            graph = capture.graph if capture else graph
            dump.scheduled(graph, refusals)
            artifacts = build_graph(graph, settings)
        dump.built(artifacts)
        with timed("write"):
            program = _write(graph, artifacts, region, capture)
        dump.written(program, region, graph)
        if settings.verify:
            from compilebackend.verify.checking import verified

            write = lambda watched: write_program(watched, artifacts, region.unguarded)
            program = verified(program, stages, graph, write, settings.dump)
        compiled = Compiled(region, settings, graph, refusals, artifacts, program, capture)
        _report(compiled)
    return compiled


def options_for(context: Context) -> Options:
    def compile_subgraph(module: GraphModule) -> Program:
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        return compile_region(Region(Role.SUBGRAPH, module, inputs), context).program

    on_error = functools.partial(report_internal_error, context.settings.strict)
    settings = context.settings
    library = (lambda device: {}) if settings.batch_invariant else devices.library  # its routes go by size
    return Options(devices.targets(settings), library, compile_subgraph, on_error, settings.batch_invariant)


def lower_region(region: Region, settings: Settings, options: Options) -> Graph[Stage]:
    rewrite_aten(region.module, region.input_aliases, settings.rng == "fused")
    stages = lower_graph(region.module, region.inputs, options, region.visible_outputs)
    if settings.batch_invariant:
        warn_of_varying(stages)
    stages.expendable.update(stages.inputs[at] for at in region.activations)  # type: ignore[misc]
    return stages


def schedule_graph(stages: Graph[Stage], options: Options) -> tuple[Graph[Kernel], list[RefusedFusion]]:
    targets: Any = options.target
    stages, stored = fuse_products(stages, options)
    stages = with_bodies(stages, lambda body: schedule(route_products(body, options), targets)[0])
    graph, refusals = schedule(route_products(stages, options), targets)
    return graph, stored + refusals


def build_graph(graph: Graph[Kernel], settings: Settings) -> dict[Kernel, object]:
    return devices.build((step for step in all_steps(graph) if isinstance(step, Kernel)), settings)


def plan_capture(graph: Graph[Kernel], region: Region, settings: Settings) -> Partition | None:
    """None if CUDA graphs are off or nothing runs on a GPU, and then their code is not even imported."""
    used = (
        each for step in graph.steps for each in (step.devices if isinstance(step, Call) else [step.device])
    )
    if settings.cudagraphs == "0" or not any(device.type == "cuda" for device in used):
        return None
    from compilebackend.cudagraphs.compiled.partition import partition

    return partition(graph, region, settings)


def _write(
    graph: Graph[Kernel], artifacts: dict[Kernel, object], region: Region, capture: Partition | None
) -> Program:
    if capture is None:
        return write_program(graph, artifacts, region.unguarded)
    from compilebackend.cudagraphs.compiled.segments import write_segments

    return write_segments(capture, artifacts)


@contextlib.contextmanager
def observing(after_each: Callable[[], object] = list) -> Iterator[list[Compiled]]:
    """Collects what any thread compiles meanwhile."""
    seen: list[Compiled] = []
    observers.append(observer := lambda compiled: (seen.append(compiled), after_each()))  # type: ignore[func-returns-value]
    try:
        yield seen
    finally:
        observers.remove(observer)


def _report(compiled: Compiled) -> None:
    counters.update(compiles=1, kernels=len(compiled.kernels), aten_calls=len(compiled.fallbacks))
    for call in compiled.fallbacks:
        log("fallback", f"{call.origin.operator}: {call.reason}  {call.origin.line}")
    for first, second, reason in compiled.refusals:
        log("fusion", f"{first.operator} and {second.operator} stay apart: {reason.value}  {second.line}")
    log("code", compiled.program.listing)
    for observer in observers:
        observer(compiled)
