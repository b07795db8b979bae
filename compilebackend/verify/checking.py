"""CB_VERIFY: a program's first run compares each kernel with ATen, and names the first that is wrong.

ATen starts from the very values that the kernel read, so rounding does not add up from kernel to kernel, and
random numbers and custom operators need not be repeated.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compilebackend.passes.diagnostics import CompilerError
from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.steps import Call, Graph, Stage, Strided
from compilebackend.passes.rewrites.editing import is_view
from compilebackend.program.program import Boxed, Program
from compilebackend.verify.reference import Excerpt, as_declared

_ORIGIN = Origin("python.verify", "")

_SCRIPT = '''"""Compares the operators of the kernel {name} with ATen, on the inputs that it had."""

from pathlib import Path

import compilebackend.backend
import torch
from torch import device, inf, nan

{function}

def inputs():
    return torch.load(Path(__file__).with_name("inputs.pt"))


compiled = torch.compile(forward, backend="cb", fullgraph=True, dynamic={dynamic}, options={{"verify": True}})
compiled(None, *inputs())
print("cb agrees with ATen")
'''


@dataclasses.dataclass(frozen=True)
class _Sighting:
    """A node's value, once a step has left it in memory."""

    node: Node
    excerpt: Excerpt | None  # None if there is nothing to compare
    suspects: tuple[Kernel, ...]  # those that led to it and have not been compared yet, the last first
    copies: bool  # the program may overwrite it


class _Checker:
    """The state of the one run that is watched."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.uses: Counter[Node] = Counter()  # by excerpts
        self.restart()

    def restart(self) -> None:
        self.values: dict[Node, Any] = {}
        self.left = self.uses.copy()

    def see(self, sighting: _Sighting, value: Any) -> None:
        node, excerpt = sighting.node, sighting.excerpt
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if isinstance(value, Tensor) and node.op == "call_function":
                value = value.to(node.meta["val"].dtype)  # half precision may be stored as float32
            if excerpt is not None:
                inputs = [self.values[each] for each in excerpt.given]
                wrong, expected = excerpt.wrong_elements(inputs, value)
                if wrong.any():
                    raise CompilerError(self._report(sighting, inputs, wrong, value, expected))
                self.left.subtract(excerpt.given)
                for each in (each for each in excerpt.given if not self.left[each]):
                    del self.values[each]
            if self.left[node] and node not in self.values:
                self.values[node] = as_declared(node, _copied(value) if sighting.copies else value)

    def _report(
        self, sighting: _Sighting, inputs: list[Any], wrong: Tensor, got: Tensor, want: Tensor
    ) -> str:
        assert sighting.excerpt is not None
        kernel, *feeders = sighting.suspects
        origins = dict.fromkeys(origin for each in sighting.suspects[::-1] for origin in each.origins)
        at = tuple(wrong.nonzero()[0].tolist())
        helpers = f", or in {', '.join(each.name for each in feeders)} before it" if feeders else ""
        lines = [
            f"cb: CB_VERIFY found a wrong result in the kernel {kernel.name}{helpers}.",
            f"{int(wrong.sum())} of the {wrong.numel()} elements of {sighting.node.name} differ from ATen's."
            f" The first, at {list(at)}, is {got[at].item()} and should be {want[at].item()}.",
            f"Operators: {', '.join(dict.fromkeys(origin.operator for origin in origins))}",
            *dict.fromkeys(f"From {origin.line}" for origin in origins if origin.line),
        ]
        try:
            script = _write_reproducer(self.folder, sighting.suspects, sighting.excerpt, inputs)
        except OSError as error:
            return "\n".join([*lines, f"No reproducer could be written: {error}"])
        return "\n".join([*lines, f"To reproduce it: python {script}"])


def _copied(value: Any) -> Any:
    """With its offset and gaps too, where `as_strided` might look into them."""
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided or value.is_quantized or value.is_conj() or value.is_neg():
        return value.clone()
    memory = value.untyped_storage().clone()
    return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())


def _write_reproducer(
    parent: Path | None, kernels: Sequence[Kernel], excerpt: Excerpt, inputs: list[Any]
) -> Path:
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="cb-verify-", dir=parent))
    torch.save([each.detach() if isinstance(each, Tensor) else each for each in inputs], folder / "inputs.pt")
    function = excerpt.graph.python_code("self").src.strip() + "\n"
    dynamic = any(kernel.symbols for kernel in kernels)
    script = folder / "reproduce.py"
    script.write_text(_SCRIPT.format(name=kernels[0].name, function=function, dynamic=dynamic))
    return script


def _holders(stages: Graph[Stage], graph: Graph[Kernel]) -> dict[Buffer, list[tuple[Node, Strided]]]:
    """The nodes whose values each buffer holds, also as a copy in another layout."""
    found: dict[Buffer, list[tuple[Node, Strided]]] = defaultdict(list)
    named: dict[Array, Node] = {}
    for node, array in stages.sources.items():
        if isinstance(array, Array):
            named.setdefault(array, node)
            array = dataclasses.replace(array, buffer=graph.successor(array.buffer))
            if not is_view(node) and node.op == "call_function" and array.layout() is not None:
                found[array.buffer].append((node, Strided(array)))
    for stage in stages.steps:
        if (
            isinstance(stage, Stage)
            and stage.defines
            and (buffer := graph.successor(stage.buffer)) not in found
        ):
            read = stage.value
            copies = read.op == "read" and not read.children and read.buffer.dtype == stage.buffer.dtype
            if copies and (source := named.get(Array(read.buffer, stage.buffer.shape, read.indices))):
                found[buffer].append((source, Strided(Array.of(buffer))))
    return found


class _Planner:
    """Puts a call of the checker after each step that finishes the value of a node."""

    def __init__(self, stages: Graph[Stage], graph: Graph[Kernel], checker: _Checker) -> None:
        self.sources, self.graph, self.checker = stages.sources, graph, checker
        self.order = {node: position for position, node in enumerate(stages.sources)}
        self.holders = _holders(stages, graph)
        self.known: set[Node] = set()
        self.steps: list[Kernel | Call] = []

    def _watch(self, node: Node, value: Any, suspects: tuple[Kernel, ...] = (), copies: bool = True) -> bool:
        """Returns whether the value is compared."""
        excerpt = Excerpt.of(node, self.known, self.order) if suspects else None
        self.checker.uses.update(excerpt.given if excerpt else ())
        see = functools.partial(self.checker.see, _Sighting(node, excerpt, suspects, copies))
        self.steps.append(Call(see, (value,), {}, None, _ORIGIN, ordered=True))
        return excerpt is not None

    def _watch_inputs(self) -> None:
        written = {buffer.memory for step in self.graph.steps for buffer in step.writes}
        written.update([buffer.donor for buffer in written if buffer.donor])
        for node, value in self.sources.items():
            if node.op not in ("placeholder", "get_attr"):
                continue
            if not isinstance(value, Array):
                self._watch(node, value, copies=False)
            elif node.op == "get_attr":  # a constant of one element has no buffer, being built into kernels
                self._watch(node, operator.attrgetter(node.target)(node.graph.owning_module), copies=False)
            else:
                self._watch(node, Strided(value), copies=value.buffer in written)
            self.known.add(node)

    def plan(self) -> Graph[Kernel]:
        self._watch_inputs()
        made = [[*step.writes, *getattr(step, "produces", ())] for step in self.graph.steps]
        last = {buffer: position for position, buffers in enumerate(made) for buffer in buffers}
        unchecked: dict[Buffer, tuple[Kernel, ...]] = defaultdict(tuple)  # by storage
        for position, step in enumerate(self.graph.steps):
            self.steps.append(step)
            touched = (buffer.storage for buffer in (*step.reads, *step.writes))
            earlier = (kernel for storage in touched for kernel in unchecked[storage])
            own = [step] if isinstance(step, Kernel) else []
            suspects = tuple(dict.fromkeys([*own, *earlier]))
            unchecked.update((buffer.storage, suspects) for buffer in made[position])
            finished = [buffer for buffer in made[position] if last[buffer] == position]
            sightings = [(*each, buffer) for buffer in finished for each in self.holders.get(buffer, ())]
            for node, value, buffer in sightings:
                if self._watch(node, value, () if buffer in self.graph.opaque else suspects):
                    unchecked[buffer.storage] = ()
            # Within a kernel, a value may be used before it is rounded for its store.
            self.known.update(node for node, _, _ in sightings)
        return self.graph.with_steps(self.steps)


@dataclasses.dataclass(frozen=True)
class _Verified(Program):
    watched: Program
    checker: _Checker

    def load(self) -> Boxed:
        watched, plain = self.watched.load(), super().load()
        lock, passed = threading.RLock(), threading.Event()

        def call(args: list[Any]) -> Sequence[Any]:
            if passed.is_set() or _is_capturing():
                return plain(args)
            with lock:
                self.checker.restart()
                results = watched(args)
                passed.set()
            return results

        return call


def _is_capturing() -> bool:
    """A comparison would have to wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def verified(
    program: Program,
    stages: Graph[Stage],
    graph: Graph[Kernel],
    write: Callable[[Graph[Kernel]], Program],
    folder: Path | None,
) -> Program:
    """`program`, except that until one run has passed, the same kernels run with comparisons between them."""
    checker = _Checker(folder)
    watched = write(_Planner(stages, graph, checker).plan())
    return _Verified(program.source, program.loadables, program.constants, watched, checker)
