"""The entry point that Dynamo calls: AOTAutograd makes regions of a graph, and each is compiled or found."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch.fx import GraphModule

from compilebackend import pipeline
from compilebackend.cache.disk import open_disk
from compilebackend.frontend import direct, hook, progress, recovery, streams
from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.frontend.current_gpu import spell_out_current_gpu
from compilebackend.frontend.executable import Executable
from compilebackend.frontend.graph_cache import GraphCache
from compilebackend.frontend.overlap import guarding_overlaps, written_inputs
from compilebackend.frontend.region_cache import guards, region_key
from compilebackend.passes import memo
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, log, timed, warn_once
from compilebackend.passes.lowering.graph import origin_of
from compilebackend.passes.regions import Region, Role
from compilebackend.passes.rewrites.dynamo import data_attribute
from compilebackend.passes.rewrites.order import rewrite_dynamo, rewrite_joint, rewrite_received
from compilebackend.passes.rewrites.tracing.expanded_targets import INTO_COPIES
from compilebackend.program.program import Boxed, kept_once_captured
from compilebackend.settings import Settings, read_settings
from compilebackend.torch_private.tensors import is_zero_tensor

_QUIET_TOPICS = frozenset({"time", "cache"})  # the others describe work that a hit skips


def backend(
    graph: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = read_settings(mode, options)
    if functorch_config.bundled_autograd_cache and functorch_config.strict_autograd_cache:
        raise NotImplementedError(
            "cb does not support aot_compile. Its disk cache serves later processes instead."
        )
    hook.instrument_backend(settings)
    direct.omit_profiler_marks()
    spell_out_current_gpu(graph)
    if rewrite_received(graph):
        with torch.no_grad():
            return torch.inference_mode()(_compiled_or_not(graph, inputs, settings))
    return _compiled_or_not(graph, inputs, settings)


def _compiled_or_not(graph: GraphModule, inputs: list[Any], settings: Settings) -> Callable[..., Any]:
    original = copy.deepcopy(graph.graph)  # the rewrites change it
    uncompiled = recovery.as_dynamo_traced(graph, original)
    if assignment := data_attribute.untraceable_assignment(graph):
        line = origin_of(assignment).line
        warn_once(
            line, f"a graph that replaces `.data` which it also writes or saves ({line}) runs uncompiled."
        )
        return uncompiled
    compilation = _Compilation(settings)
    try:
        compiled = data_attribute.keeping_versions(compilation.run(graph, inputs), original)
    except Exception as error:
        recovery.report_tracing(settings.strict, graph, error)
        return uncompiled
    guarded = guarding_overlaps(compiled, uncompiled, original, inputs, compilation.written)
    return _with_zeros_filled(guarded, inputs)


class _Compilation:
    """Of one graph. It outlives `backend`, since a backward is compiled when it first runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with Context(settings).active():
            self.disk = open_disk(settings)
        self.context = Context(settings, memo.Memo(self.disk))
        self.graph_cache: GraphCache | None = None
        self.find_chores: Callable[[], direct.Chores | None] = lambda: None
        self.shortcut: tuple[Boxed, direct.Chores] | None = None
        self.facts: Any = None  # AOTAutograd's, on the inputs and results
        self.written: Collection[int] = ()

    def run(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        with self._working(), timed("backend"), _backward_outside_autocast():
            return self._run(graph, inputs)

    def _run(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if any(isinstance(each, (list, tuple, dict)) for each in inputs):  # from compiled autograd
            return flatten_graph_inputs(graph, inputs, self._trace)
        rewrite_dynamo(graph)
        self.find_chores = functools.partial(direct.chores_for, graph, inputs, direct.modes_are_on())
        if disk := self._disk_for_programs():
            self.graph_cache = GraphCache.of(graph, inputs, disk, self.settings, self._load)
        cache = self.graph_cache
        try:
            with cache.serving(graph) if cache else contextlib.nullcontext():
                wrapped = self._trace(graph, inputs)
        finally:
            self.find_chores = lambda: None  # it would keep the user's tensors alive
        facts, self.facts = self.facts or (cache and cache.facts), None
        self.written = written_inputs(facts, len(inputs))
        return direct.call_directly(*self.shortcut, wrapped) if self.shortcut else wrapped

    def _trace(self, graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        torch._dynamo.utils.counters["aot_autograd"]["total"] += 1  # by which DDP tells that it ran
        forward: Any = functools.partial(self._compile, Role.FORWARD)
        if self.graph_cache:  # AOTAutograd takes this class as leave to use its cache
            forward = SerializableAOTDispatchCompiler(Executable, forward)
        # Not `aot_autograd`, which imports much of Inductor in order to set up a log.
        return aot_module_simplified(
            graph,
            inputs,
            inference_compiler=functools.partial(self._compile, Role.INFERENCE),
            fw_compiler=forward,
            bw_compiler=torch.compiler.disable(functools.partial(self._compile, Role.BACKWARD)),
            partition_fn=functools.partial(rewrite_joint, fused_rng=self.settings.rng == "fused"),
            decompositions=INTO_COPIES,
            keep_inference_input_mutations=True,
        )

    def _disk_for_programs(self) -> memo.Memo | None:
        """None if a hit would hide what the user asked to see, or would skip freezing."""
        settings = self.settings
        watched = pipeline.is_observed() or settings.verify or settings.dump or settings.log - _QUIET_TOPICS
        return None if watched or settings.freeze or not self.disk else self.context.memo

    def _compile(self, role: Role, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        if role is not Role.BACKWARD:
            self.facts = torch._guards.TracingContext.get().fw_metadata
        if streams.switches_streams(module):
            return self._uncompiled(role, streams.with_streams_applied(module))
        with self._working():
            try:
                region = Region.of(role, module, inputs)
                if frozen := self._frozen(region):
                    return _for_aot_autograd(role, frozen)
                executable, reusable = self._executable(region)
                if role is Role.INFERENCE:
                    executable = dataclasses.replace(executable, chores=self.find_chores())
                call = self._load(executable)
            except Exception as error:
                recovery.report(self.settings.strict, recovery.blame(error, module), error)
                return self._uncompiled(role, module)
        executable.announce()
        if not reusable:
            self.graph_cache = None
        elif self.graph_cache:
            self.graph_cache.offer(executable, call)
        return call

    def _frozen(self, region: Region) -> Boxed | None:
        if region.role is not Role.INFERENCE or not self.settings.freeze:
            return None
        from compilebackend.frontend.freezing import compile_frozen  # only then is its code imported

        return compile_frozen(region, self.settings)

    def _uncompiled(self, role: Role, module: GraphModule) -> Boxed:
        self.graph_cache = None
        return _for_aot_autograd(role, recovery.Uncompiled(module).load())

    def _executable(self, region: Region) -> tuple[Executable, bool]:
        """And whether it may serve again: a hit would not repeat a warning."""
        disk = self._disk_for_programs()
        # The graph's entry covers its regions, but for a forward whose backward may never run.
        covered = self.graph_cache and self.graph_cache.may_be_kept() and region.role is not Role.FORWARD
        key = region_key(region, self.settings) if disk and not covered else None
        if disk and key and (found := disk.get("region", key)):
            counters["cache_hits"] += 1
            log("cache", f"{region.role.value} region hit")
            return found, True
        warnings, relied_on = len(self.context.warnings), len(guards())
        executable = Executable.of(pipeline.compile_region(region, self.settings))
        reusable = len(self.context.warnings) == warnings
        if disk and key and reusable and len(guards()) == relied_on:
            disk.put("region", key, executable)
        return executable, reusable

    def _load(self, executable: Executable) -> Boxed:
        with timed("load"):
            call = executable.program.load()
        if executable.program.owns_gpu_memory:
            call = kept_once_captured(call)
        if executable.chores:
            self.shortcut = call, executable.chores
        return _for_aot_autograd(executable.role, call)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with (
            self.context.active(),
            progress.showing(self.context),
            full_collections_postponed(),
        ):
            yield


def _backward_outside_autocast() -> Any:
    """Where `backward()` belongs. Torch would take it to be under the autocast of the call."""
    chosen = functorch_config.backward_pass_autocast
    return functorch_config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


def _for_aot_autograd(role: Role, call: Boxed) -> Boxed:
    if role is Role.BACKWARD:  # Dynamo shields the forward itself, but may still be on when a backward runs
        call = torch.compiler.disable(_without_autocast(call))
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _without_autocast(program: Boxed) -> Boxed:
    """No guard covers a backward's modes, and its kernels read a library's results in the traced dtype."""

    def call(args: list[Any]) -> Sequence[Any]:
        with torch._C._DisableAutocast():
            return program(args)

    return call


def _with_zeros_filled(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A ZeroTensor has sizes but no memory. Dynamo guards on which inputs are such."""
    zeros = {at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and is_zero_tensor(each)}
    if not zeros:
        return compiled
    return lambda *args: compiled(*(each.clone() if at in zeros else each for at, each in enumerate(args)))


hook.install()
