"""AOTAutograd makes regions of one graph from Dynamo, and each is compiled or found."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend import devices, pipeline
from compilebackend.cache.disk import open_disk
from compilebackend.frontend import direct, progress, recovery, streams
from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.frontend.executable import Executable, for_aot_autograd
from compilebackend.frontend.graph_cache import GraphCache
from compilebackend.frontend.packing import Packer
from compilebackend.frontend.pasting import Paster, Unsure
from compilebackend.frontend.region_cache import compiled_or_found
from compilebackend.frontend.repeats import find_repeats
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import log, report_internal_error, timed
from compilebackend.passes.memo import Memo
from compilebackend.passes.regions import Region, Role
from compilebackend.passes.rewrites.order import rewrite_dynamo, rewrite_joint
from compilebackend.passes.rewrites.tracing.expanded_targets import INTO_COPIES
from compilebackend.program.program import Boxed
from compilebackend.settings import Settings
from compilebackend.torch_private import aot_autograd, dynamo

_QUIET_TOPICS = frozenset({"time", "cache"})  # the others describe work that a hit skips


class Compilation:
    """It outlives the backend's call, since a backward is compiled when it first runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.memo = settings, Memo(open_disk(settings))
        self.cache: GraphCache | Packer | None = None  # until something rules an entry out
        self.find_shortcut: Callable[[], direct.Shortcut | None] = lambda: None
        self.direct: tuple[Boxed, direct.Shortcut] | None = None
        self.facts: Any = None  # AOTAutograd's, on the inputs and results

    def run(self, graph: GraphModule, inputs: list[Any]) -> tuple[Callable[..., Any], Collection[int]]:
        """The compiled graph, and the positions of the inputs that it writes."""
        with self._working() as context, timed("backend"):
            if any(isinstance(each, (list, tuple, dict)) for each in inputs):
                return aot_autograd.with_flat_inputs(graph, inputs, self._trace), ()
            rewrite_dynamo(graph)
            packer, cache = getattr(graph, "cb_cache", None), None
            if not packer and self._may_reuse():
                cache = GraphCache.of(graph, inputs, context, self._load)
            self.cache = packer or cache
            self.find_shortcut = functools.partial(direct.find, graph, inputs, direct.modes_are_on())
            try:
                with cache.serving(graph) if cache else contextlib.nullcontext():
                    wrapped = self._trace_repeats_once(graph, inputs)
            finally:
                self.find_shortcut = lambda: None  # it would keep the user's tensors alive
        facts, self.facts = self.facts or (cache and cache.facts), None
        compiled = direct.call_directly(*self.direct, wrapped) if self.direct else wrapped
        return compiled, aot_autograd.written_inputs(facts, len(inputs))

    def _trace_repeats_once(self, graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        uses = functools.cache(lambda: find_repeats(graph))  # a hit in the cache never asks
        graph.cb_runner = lambda interpreter, run_node: Paster(uses(), interpreter, run_node)
        try:
            return self._trace(graph, inputs)
        except Exception as error:
            is_fault = self.settings.strict and not isinstance(error, Unsure)
            if is_fault or self.facts or dynamo.is_steered_by(error):
                raise
            log("fallback", f"tracing again with no repeat pasted: {str(error).partition(chr(10))[0]}")
        finally:
            del graph.cb_runner
        return self._trace(graph, inputs)

    def _trace(self, graph: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        return aot_autograd.trace(
            graph,
            inputs,
            cached=self.cache is not None,
            inference_compiler=functools.partial(self._compile, Role.INFERENCE),
            fw_compiler=functools.partial(self._compile, Role.FORWARD),
            bw_compiler=torch.compiler.disable(functools.partial(self._compile, Role.BACKWARD)),
            partition_fn=functools.partial(
                rewrite_joint, targets=devices.targets(self.settings), fused_rng=self.settings.rng == "fused"
            ),
            decompositions=INTO_COPIES,
        )

    def _may_reuse(self) -> bool:
        """Not if a hit would hide what the user asked to see, or would skip freezing."""
        settings = self.settings
        watched = pipeline.observers or settings.verify or settings.dump or settings.log - _QUIET_TOPICS
        return bool(self.memo.disk and not watched and not settings.freeze)

    def _compile(self, role: Role, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        if role is not Role.BACKWARD:
            self.facts = aot_autograd.facts()
        if on_streams := streams.with_streams_applied(module):
            return self._uncompiled(role, on_streams)
        with self._working() as context:
            try:
                return self._compiled(Region.of(role, module, inputs), context)
            except Exception as error:
                report_internal_error(self.settings.strict, recovery.blame(error, module), error)
                return self._uncompiled(role, module)

    def _compiled(self, region: Region, context: Context) -> Boxed:
        if region.role is Role.INFERENCE and self.settings.freeze:
            from compilebackend.frontend.freezing import compile_frozen  # only then is its code imported

            if frozen := compile_frozen(region, context):
                return aot_autograd.boxed(frozen)
        # The graph's entry covers its regions, but for a forward whose backward may never run.
        covered = self.cache and self.cache.may_be_kept() and region.role is not Role.FORWARD
        executable = compiled_or_found(region, context, self._may_reuse() and not covered)
        if context.warnings and isinstance(self.cache, GraphCache):  # a hit would not repeat them
            self.cache = None
        if region.role is Role.INFERENCE:
            executable = dataclasses.replace(executable, shortcut=self.find_shortcut())
        call = self._load(executable)
        if region.role is Role.FORWARD:
            aot_autograd.announce_forward(executable.output_strides)
        if self.cache:
            self.cache.offer(executable, call, region.module)
        return call

    def _uncompiled(self, role: Role, module: GraphModule) -> Boxed:
        self.cache = None
        return for_aot_autograd(role, recovery.as_aten_calls(module))

    def _load(self, executable: Executable) -> Boxed:
        call = executable.load()
        if executable.shortcut:
            self.direct = call, executable.shortcut
        return call

    @contextlib.contextmanager
    def _working(self) -> Iterator[Context]:
        context = Context(self.settings, self.memo)
        with context.active(), progress.showing(context), full_collections_postponed():
            yield context
