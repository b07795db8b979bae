"""Writes a scheduled graph as straight-line Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch

from compilebackend.cpu_kernels.runtime.pages import MIN_ADVISED_BYTES
from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.blocks import Blocks
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.printing import comment
from compilebackend.passes.ir.steps import (
    CONTROL_FLOW,
    Binding,
    Call,
    Graph,
    Routine,
    Strided,
    Subgraph,
    Variable,
    leaves,
)
from compilebackend.passes.regions import Unguarded
from compilebackend.passes.rewrites.editing import starts_collective
from compilebackend.program import runtime
from compilebackend.program.blocks import BlockLoop, BodyInPython
from compilebackend.program.literals import Literals, scalar_of, sizes_of, tuple_of
from compilebackend.program.memory import Statement, as_one_run, joins_runs, plan_memory
from compilebackend.program.program import Loadable, Program
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload

aten = torch.ops.aten

_ALWAYS_CONTIGUOUS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
MAX_COMMENT_LINES = 4  # of the user's source, above each step


def write_program(
    graph: Graph[Kernel],
    artifacts: Mapping[Kernel, Any],
    unguarded: Unguarded,
    addressed: set[Buffer] | None = None,
) -> Program:
    """A part of a larger graph is given the `addressed_storages` of the whole."""
    return _Writer(graph, artifacts, addressed or addressed_storages(graph)).program(unguarded)


def addressed_storages(graph: Graph[Kernel]) -> set[Buffer]:
    """Those whose layout the program relies on."""
    addressed: set[Buffer] = set()
    arguments = [graph.outputs]
    for step in graph.steps:
        if isinstance(step, Kernel):
            addressed.update(storage for storage, _ in step.pointers)
        else:
            arguments.append([step.args, step.kwargs])
            # A custom operator gets the strides that it was traced with, and a routine relies on them.
            if not step.trusted or isinstance(step.target, (Routine, Blocks)):
                # An effect's token passes for an empty tensor, and may be None.
                laid_out = (each for each in step.reads if each not in graph.opaque and each.shape != (0,))
                addressed.update(each.storage for each in laid_out)
    views = (leaf for leaf in leaves(arguments) if isinstance(leaf, Strided) and _layout(leaf))
    addressed.update(leaf.array.buffer.storage for leaf in views)
    return addressed


def _layout(tensor: Strided) -> tuple[Sequence[sizes.Size], sizes.Size] | None:
    """Its strides and offset, or None if it is its storage's own tensor."""
    array, storage = tensor.array, tensor.array.buffer.storage
    layout = array.layout()
    assert layout is not None
    strides, offset = layout[0] if tensor.strides is None else tensor.strides, layout[1]
    same = (array.shape, tuple(strides), array.dtype) == (storage.shape, storage.strides, storage.dtype)
    return None if same and offset == 0 else (strides, offset)


class _Writer:
    def __init__(self, graph: Graph[Kernel], artifacts: Mapping[Kernel, Any], addressed: set[Buffer]) -> None:
        self.graph, self.artifacts = graph, artifacts
        self.literals = Literals()
        self.lines: list[str] = []
        self.loadables: dict[str, Loadable] = {}
        self.names: dict[Buffer, str] = {}
        self.uses: Counter[str] = Counter()
        self.gpus: list[int] = []
        self.gpu: int | None = None  # the current one
        self.addressed = addressed

    def program(self, unguarded: Unguarded) -> Program:
        self._receive(unguarded)
        for statement in plan_memory(self.graph):
            self._describe(statement)
            for storage in statement.allocates:
                self._allocate(storage, statement.frees)
            step = statement.steps[0]
            if isinstance(step, Call) and isinstance(step.target, Subgraph):
                self._enter(step, statement.frees)
                continue
            if joins_runs(step):
                self._run(statement)
            elif isinstance(step, Call):
                self._call(step)
            else:
                self._launch(step)
            if statement.frees:
                self.lines.append(f"del {', '.join(map(self._name, statement.frees))}")
        self._return()
        return self._finished()

    def _finished(self) -> Program:
        constants = dict(self.literals.constants)
        for name, value in self.graph.constants.items():
            if isinstance(value, Subgraph):
                self.loadables[name] = value.program
            else:
                constants[name] = value
        header = [f"import {module}" for module in sorted(self.literals.imports)]
        header += [f"from {runtime.__name__} import *", ""]
        header += [f"{name} = {expression}" for expression, name in self.literals.definitions.items()]
        header += ["", *(f"@on_device({index})" for index in self.gpus[:1]), "def call(args):"]
        body = [f"stream{index} = raw_stream({index})" for index in self.gpus] + self.lines
        source = "\n".join([*header, *(f"    {line}" for line in body), ""])
        return Program(source, self.loadables, constants)

    def _name(self, value: Buffer | Variable) -> str:
        if isinstance(value, Variable):
            return value.name
        if (storage := value.storage) not in self.names:
            count = self.uses[storage.name]
            self.names[storage] = f"{storage.name}_{count}" if count else storage.name
            self.uses[storage.name] += 1
        return self.names[storage]

    def _receive(self, unguarded: Unguarded) -> None:
        if self.graph.inputs:
            self.lines += [f"{tuple_of([*map(self._name, self.graph.inputs)])} = args", "args.clear()"]
        self._bind(self.graph.bindings)
        for position, each in enumerate(self.graph.inputs):
            if isinstance(each, Buffer) and each in self.addressed and position in unguarded.strides:
                name, device = self._name(each), self.literals.text(each.device)
                if position in unguarded.lazy:  # autograd has checked a gradient's sizes, dtype and device
                    self.lines.append(f"{name} = plain({name})")
                else:
                    test = f"{name}.device != {device} or {name}.is_neg()"
                    self.lines.append(f"if {test}: {name} = unpacked({name}, {device})")
                self._check_layout(each, thorough=position not in unguarded.lazy)

    def _bind(self, bindings: Iterable[Binding]) -> None:
        self.lines += [f"{symbol} = {source}" for symbol, source in bindings]

    def _check_layout(self, buffer: Buffer, thorough: bool) -> None:
        name, shape, strides = self._name(buffer), sizes_of(buffer.shape), sizes_of(buffer.strides)
        tests = [f"{name}.stride() != {strides}"] * bool(buffer.shape)
        tests += [f"{name}.shape != {shape}", f"{name}.dtype is not {buffer.dtype}"] * thorough
        if tests:
            repair = f"{name} = restride({name}, {shape}, {strides}, {buffer.dtype})"
            self.lines.append(f"if {' or '.join(tests)}: {repair}")

    def _describe(self, statement: Statement) -> None:
        origins: list[Origin] = []
        for step in statement.steps:
            origins += [step.origin, *step.absorbed] if isinstance(step, Call) else step.origins
        lines = list(dict.fromkeys(origin.line for origin in origins if origin.line))
        self.lines += map(comment, lines[:MAX_COMMENT_LINES])

    def _use_gpu(self, device: torch.device) -> int:
        index = device.index or 0
        if index not in self.gpus:
            self.gpus.append(index)
        if self.gpu not in (None, index):
            self.lines.append(f"set_device({index})")
        self.gpu = index
        return index

    def _allocate(self, storage: Buffer, dying: Sequence[Buffer] = ()) -> None:
        if (donor := storage.donor) and donor in dying:
            layout = f"{sizes_of(storage.shape)}, {sizes_of(storage.strides)}"
            self.lines.append(f"{self._name(storage)} = inherit({self._name(donor)}, {layout})")
            return
        if storage.device.type == "cuda":
            self._use_gpu(storage.device)
        layout = f"{sizes_of(storage.shape)}, {sizes_of(storage.strides)}, {storage.dtype}"
        fresh = f"empty_{storage.device.type}({layout})"
        if storage.device.type == "cpu" and storage.bytes_hint >= MIN_ADVISED_BYTES:
            fresh = f"on_huge_pages({fresh})"
        self.lines.append(f"{self._name(storage)} = {fresh}")

    def _loadable(self, hint: str, loadable: Loadable) -> str:
        self.loadables[name := f"{hint}_{len(self.loadables)}"] = loadable
        return name

    def _launch(self, kernel: Kernel) -> None:
        arguments = [f"stream{self._use_gpu(kernel.device)}"]
        arguments += [f"{self._name(storage)}.data_ptr()" for storage, _ in kernel.pointers]
        arguments += [
            *(each.text for each in kernel.symbols),
            *(scalar_of(each)[0] for each in kernel.scalars),
        ]
        self.lines.append(f"{self._loadable(kernel.name, self.artifacts[kernel])}({', '.join(arguments)})")

    def _run(self, statement: Statement) -> None:
        from compilebackend.program.native import run_of  # a GPU program never needs LLVM

        run, values = run_of(statement, self.artifacts, self._name)
        count = len(run.launches)
        name = self._loadable(run.launches[0].artifact.name if count == 1 else f"run_of_{count}", run)
        self.lines.append(f"{name}({', '.join([*values, *map(sizes.render, run.sizes)])})")

    def body(self, loop: Blocks) -> Loadable:
        """Of the loop whose body is this writer's graph."""
        if (statement := as_one_run(self.graph)) is None:
            return BodyInPython(self.program(Unguarded()))
        from compilebackend.program.native import run_of
        from compilebackend.program.native_blocks import NativeBody

        outputs = [each for each in self.graph.inputs if isinstance(each, Buffer)][: len(loop.outputs)]
        shifts = {each: sizes.symbol(f"{self._name(each)}_shift", 0) for each in outputs}
        run, values = run_of(statement, self.artifacts, self._name, shifts)
        names = [*map(sizes.render, shifts.values()), *map(self._name, self.graph.inputs)]
        self.lines += [f"{tuple_of(names)} = args", f"return {tuple_of(values)}, {sizes_of(run.sizes)}"]
        return NativeBody(run, self._finished(), loop.cut)

    def _tensor(self, tensor: Strided, function: str = "view") -> str:
        array, name = tensor.array, self._name(tensor.array.buffer)
        if (layout := _layout(tensor)) is None:
            return name
        geometry = f"{sizes_of(array.shape)}, {sizes_of(layout[0])}, {sizes.render(layout[1])}"
        if array.dtype != array.buffer.storage.dtype:
            return f"retyped({name}, {array.dtype}, {geometry})"
        return f"{function}({name}, {geometry})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Strided):
            return self._tensor(value)
        if isinstance(value, Variable):
            return value.name
        if type(value) in (list, tuple):
            items = [self._value(item) for item in value]
            return tuple_of(items) if type(value) is tuple else f"[{', '.join(items)}]"
        if type(value) is dict:
            return "{" + ", ".join(f"{self._value(k)}: {self._value(v)}" for k, v in value.items()) + "}"
        return self.literals.text(value)

    def _targets(self, results: Any) -> str:
        if isinstance(results, list):
            return f"[{', '.join(map(self._targets, results))}]"
        return "_" if results is None else self._name(results)

    def _enter(self, call: Call, dying: Sequence[Buffer]) -> None:
        """The nested program empties its list, and so frees each of `dying` as early as this one would."""
        self.lines.append(f"args = {self._value(list(call.args))}")
        self.lines += [f"del {', '.join(map(self._name, dying))}"] * bool(dying)
        self.lines.append(
            f"{self._targets(call.results)} = {self._loadable('segment', call.target.program)}(args)"
        )

    def _function(self, target: Any) -> str:
        if isinstance(target, Blocks):
            body = _Writer(target.body, self.artifacts, addressed_storages(target.body)).body(target)
            return self._loadable(target.name, BlockLoop(body, target.outputs, target.alarms))
        if isinstance(target, Routine):
            return self._loadable(target.name, cast(Loadable, target))  # it joins no run
        if isinstance(target, HigherOrderOperator) and target.name() in CONTROL_FLOW:
            return target.name()
        return self.literals.text(target)

    def _call(self, call: Call) -> None:
        target = call.target
        arguments = [self._value(each) for each in call.args]
        arguments += [f"**{self._value(call.kwargs)}"] * bool(call.kwargs)
        text = f"{self._function(target)}({', '.join(arguments)})"
        self.lines.append(text if call.results is None else f"{self._targets(call.results)} = {text}")
        self._bind(call.bindings)
        if starts_collective(target):  # its wait's result is checked instead
            return
        for position, buffer in enumerate(leaves(call.results)):
            if not isinstance(buffer, Buffer):
                continue
            custom = None if call.trusted else _custom_operator(call)
            if custom and buffer not in self.graph.opaque:
                declared = f"{sizes_of(buffer.shape)}, {sizes_of(buffer.strides)}, {buffer.dtype}"
                details = f"{custom!r}, {position}, {declared}, {self.literals.text(buffer.device)}"
                self.lines.append(f"{self._name(buffer)} = conform({self._name(buffer)}, {details})")
            elif buffer in self.addressed and not (
                isinstance(target, (Routine, Blocks)) or target in _ALWAYS_CONTIGUOUS
            ):
                if call.reason:
                    self.lines.append(f"{self._name(buffer)} = plain({self._name(buffer)})")
                self._check_layout(buffer, thorough=bool(call.reason))

    def _return(self) -> None:
        known = {each for each in self.graph.inputs if isinstance(each, Buffer)}
        for storage in dict.fromkeys(buffer.storage for buffer in self.graph.returned):
            if (
                storage not in self.names
                and storage not in known
                and storage.name not in self.graph.constants
            ):
                self._allocate(storage)  # it has no elements, so no kernel wrote it
        counts = Counter(buffer.storage for buffer in self.graph.returned)
        results = []
        for output in self.graph.outputs:
            if isinstance(output, Strided):
                storage = output.array.buffer.storage
                shared = storage in known or counts[storage] > 1
                results.append(self._tensor(output, "shared_view" if shared else "view"))
            else:
                results.append(self._value(output))
        self.lines.append(f"return [{', '.join(results)}]")


def _custom_operator(call: Call) -> str | None:
    """The name of the operator whose fake kernel declared the call's results."""
    operator = next((each for each in (call.target, *call.args[:2]) if isinstance(each, OpOverload)), None)
    return None if operator is None or operator.namespace in ("aten", "prims") else operator.name()
