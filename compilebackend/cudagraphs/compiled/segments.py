"""Writes a partitioned graph as a program that calls one nested program for each run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from compilebackend.cudagraphs.compiled.loading import GraphedProgram, Segment
from compilebackend.cudagraphs.compiled.obstacles import Step, buffers, inlined_subgraph, symbol_names
from compilebackend.cudagraphs.compiled.partition import Partition, Stretch, describe
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.steps import Call, Strided, Subgraph, Variable, leaves
from compilebackend.passes.regions import Role, Unguarded
from compilebackend.passes.schedule.traffic import bytes_by_buffer
from compilebackend.program.program import Program
from compilebackend.program.writer import addressed_storages, write_program


def write_segments(partition: Partition, artifacts: Mapping[Kernel, Any]) -> Program:
    graph, region = partition.graph, partition.region
    cutter = _Cutter(partition, artifacts)
    steps = [cutter.cut(part) if isinstance(part, Stretch) else cutter.keep(part) for part in partition.parts]
    constants = _named_by(graph.constants, steps, cutter.outputs)
    outer = dataclasses.replace(graph, constants=constants, steps=steps, outputs=cutter.outputs)
    program = write_program(outer, artifacts, region.unguarded, cutter.addressed)
    whole = None
    if region.role is Role.SUBGRAPH and partition.whole:
        bare = dataclasses.replace(graph, constants=cutter.constants)
        whole = write_program(bare, artifacts, region.unguarded)
    name = f"the {region.role.value} graph"
    details = name, partition.policy.strict, partition.skips, whole, partition.whole
    return GraphedProgram(program.source, program.loadables, program.constants, *details)


def _tensors(tree: Any) -> list[Buffer]:
    return [leaf.array.buffer for leaf in leaves(tree) if isinstance(leaf, Strided)]


def _named_by(constants: Mapping[str, Any], steps: list[Step], outputs: list[Any]) -> dict[str, Any]:
    names = {buffer.storage.name for step in steps for buffer in buffers(step)}
    names.update(name for step in steps for name in step.variables)
    names.update(buffer.storage.name for buffer in _tensors(outputs))
    names.update(leaf.name for leaf in leaves(outputs) if isinstance(leaf, Variable))
    return {name: value for name, value in constants.items() if name in names}


def _traffic(step: Step) -> sizes.Size:
    """Bytes. What is only read in part counts as much as at the sizes that it was compiled for."""
    if isinstance(step, Call):
        arrays = [leaf.array for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, Strided)]
        return sum(each.numel * each.dtype.itemsize for each in (*arrays, *map(Array.of, step.produces)))
    moved = [pair for nest in step.nests for pair in bytes_by_buffer(nest).items()]
    whole = lambda buffer: sizes.product(buffer.shape) * buffer.dtype.itemsize
    return sum(whole(buffer) if size == sizes.hint(whole(buffer)) else size for buffer, size in moved)


class _Cutter:
    """Takes the parts in order, and replaces each run with a call of its segment."""

    def __init__(self, partition: Partition, artifacts: Mapping[Kernel, Any]) -> None:
        self.partition, self.artifacts = partition, artifacts
        self.graph = graph = partition.graph
        region = partition.region
        self.addressed = addressed_storages(graph)
        self.outputs = list(graph.outputs)
        self.constants = dict(graph.constants)  # as captured steps see them
        self.existing = {each for each in graph.inputs if isinstance(each, Buffer)}
        self.guarded = self.existing - {graph.inputs[i] for i in region.unguarded.strides}
        self.lazy = {graph.inputs[i] for i in region.unguarded.lazy}
        self.static = {each for i, each in enumerate(graph.inputs) if i in region.static_inputs}
        self.visible_count = len(graph.outputs) if region.visible_outputs is None else region.visible_outputs
        # Memory that somebody else may keep: the user, or a custom operator.
        self.escaping = {buffer.memory for buffer in _tensors(graph.outputs[: self.visible_count])}
        self.last_step: dict[Buffer, int] = {}  # of each storage
        self.last_touch: dict[Buffer, int] = {}  # of each memory
        for position, step in enumerate(graph.steps):
            for buffer in buffers(step):
                self.last_step[buffer.storage] = self.last_touch[buffer.memory] = position
            if isinstance(step, Call) and not step.trusted:
                self.escaping.update(buffer.memory for buffer in step.reads)
            if isinstance(step, Call) and (subgraph := inlined_subgraph(step, graph)):
                self.constants[step.args[0].name] = Subgraph(subgraph.whole)
            if isinstance(step, Call) and "as_strided" in step.origin.operator:
                # A copy holds only the elements of its tensor, at another offset.
                self.static.update(self.guarded.intersection(buffer.memory for buffer in step.reads))
        if any("as_strided" in str(node.target) for node in region.module.graph.nodes):
            self.static.update(each for each in self.guarded if not sizes.is_dense(each.shape, each.strides))
        self.position = 0  # of the next step

    def keep(self, step: Step) -> Step:
        self.existing.update(buffer.storage for buffer in buffers(step))
        self.position += 1
        return step

    def cut(self, run: Stretch) -> Call:
        self.position += len(run.steps)
        touched = dict.fromkeys(buffer.storage for step in run.steps for buffer in buffers(step))
        variables = [each for each in touched if each.name not in self.graph.constants]
        inputs = [each for each in variables if each in self.existing]
        made = [each for each in variables if each not in self.existing]
        self.existing.update(made)
        results, outputs, visible, saved = self._exports(made)

        bound = {binding.symbol for binding in self.graph.bindings}
        symbols = list(map(Variable, sorted(bound & symbol_names([*run.steps, *outputs]))))
        inner = dataclasses.replace(
            self.graph,
            inputs=[*inputs, *symbols, Variable("traffic")],
            bindings=[],
            constants=_named_by(self.constants, run.steps, outputs),
            steps=run.steps,
            outputs=outputs,
        )
        region, policy = self.partition.region, self.partition.policy
        written = {buffer.memory for step in run.steps for buffer in step.writes}
        facts = Facts(
            run.device.index or 0,
            static=frozenset(i for i, each in enumerate(inputs) if each in self.static),
            mutated=frozenset(i for i, each in enumerate(inputs) if each.memory in written),
            visible=frozenset(visible),
            leases=len(visible) < len(outputs),
            saved=tuple(saved),
            backward=region.role is Role.BACKWARD,
            launches=run.launches,
        )
        checked = self.guarded | self.addressed
        unchecked = [i for i, each in enumerate(inputs) if each not in checked]
        segment = Segment(
            write_program(inner, self.artifacts, Unguarded(), self.addressed),
            f"the {region.role.value} graph from {describe(run.steps[0])}",
            facts,
            policy,
            len(inputs),
            tuple(unchecked),
            tuple(i for i in unchecked if inputs[i] in self.lazy),
        )
        traffic = sum(map(_traffic, run.steps)) if policy.weigh else 0
        args = *(Strided(Array.of(each)) for each in inputs), *symbols, traffic
        return Call(Subgraph(segment), args, {}, results, Origin("cudagraphs.replay", ""))

    def _exports(self, made: list[Buffer]) -> tuple[list[Any], list[Strided], list[int], list[int]]:
        """The caller's name for each result of a segment, the results, the visible ones and the saved ones.

        A segment makes the graph's outputs itself where it can, so that a replay has no views to take.
        """
        own = set(made)
        finished = lambda buffer: buffer.storage in own and self.last_touch[buffer.memory] < self.position
        outputs = {i: each for i, each in enumerate(self.outputs) if isinstance(each, Strided)}
        direct = {
            i: output
            for i, output in outputs.items()
            if finished(output.array.buffer) and not symbol_names([output]) & self.partition.unpredictable
        }
        left = _tensors([each for i, each in enumerate(self.outputs) if i not in direct])
        needed, shared = {buffer.storage for buffer in left}, {buffer.memory for buffer in left}
        direct = {i: output for i, output in direct.items() if output.array.buffer.memory not in shared}
        needed.update(output.array.buffer.storage for i, output in outputs.items() if i not in direct)
        carried = [each for each in made if each in needed or self.last_step[each] >= self.position]
        for i in direct:
            self.outputs[i] = Variable(f"out{i}")

        tensors = [*direct.values(), *(Strided(Array.of(each)) for each in carried)]
        seen = [i < self.visible_count for i in direct] + [each.memory in self.escaping for each in carried]
        returned = {buffer.memory for buffer in self.graph.returned} - self.escaping
        saved = [i for i, each in enumerate(tensors) if each.array.buffer.memory in returned]
        visible = [i for i, flag in enumerate(seen) if flag]
        return [*(self.outputs[i] for i in direct), *carried], tensors, visible, saved
