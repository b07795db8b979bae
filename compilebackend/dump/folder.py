"""Writes a folder for each graph that is compiled."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend.dump import standalone
from compilebackend.passes import diagnostics
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.printing import graph_text
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.ir.steps import Graph, Stage
from compilebackend.passes.lowering.symbolic import Symbols
from compilebackend.passes.regions import Region
from compilebackend.passes.schedule.fuse import RefusedFusion
from compilebackend.program.program import Program
from compilebackend.torch_private.fakes import real_tensors

_ENDING = """

def example_inputs():
    return [
{inputs}
    ]


globals().update(load_parts(__file__))

if __name__ == "__main__":
    demonstrate(call, example_inputs)
"""


class Dump:
    """Each file is written as its stage ends, so a crash leaves those of the stages before it."""

    def __init__(self, root: Path | None, label: str) -> None:
        """With no `root` it does nothing."""
        try:
            self._folder = root and _new_folder(root, label)
        except OSError as error:
            self._give_up(error)

    def traced(self, module: GraphModule) -> None:
        self._write("1_traced.txt", lambda: module.print_readable(False, include_stride=True))

    def lowered(self, graph: Graph[Stage]) -> None:
        self._write("2_lowered.txt", lambda: graph_text(graph, origins=True))

    def scheduled(self, graph: Graph[Kernel], refusals: list[RefusedFusion]) -> None:
        notes = (f"# {a.operator} and {b.operator} stay apart: {why.value}\n" for a, b, why in refusals)
        self._write("3_scheduled.txt", lambda: graph_text(graph, origins=True) + "".join(notes))

    def built(self, artifacts: Mapping[Kernel, Any]) -> None:
        if not self._folder:
            return
        distinct = {(kernel.name, kernel.text): kernel for kernel in artifacts}
        for number, kernel in enumerate(distinct.values()):
            suffix = "ll" if kernel.device.type == "cpu" else "py"
            self._write(f"4_kernels/{number}_{kernel.name}.{suffix}", artifacts[kernel].source)

    def written(self, program: Program, region: Region, graph: Graph[Kernel]) -> None:
        if not self._folder:
            return
        self._write("5_program.txt", program.listing)  # with the parts that run as CUDA graphs
        inputs = "\n".join(f"        {_example(*each)}," for each in zip(graph.inputs, region.inputs))
        opening = f"from {standalone.__name__} import demonstrate, example, load_parts\n"
        self._write("program.py", opening + program.source + _ENDING.format(inputs=inputs))
        try:
            with real_tensors():  # a GPU constant is copied to the CPU
                self._write(standalone.PARTS, pickle.dumps(program))
        except Exception as error:  # a constant may be any object, with any `__reduce__`
            message = f"some programs in CB_DUMP will not run by themselves: {error}"
            diagnostics.warn_once((__name__, "pickle"), message)

    def _write(self, name: str, content: str | bytes | Callable[[], str]) -> None:
        if not self._folder:
            return
        data = content() if callable(content) else content
        try:
            (file := self._folder / name).parent.mkdir(exist_ok=True)
            file.write_bytes(data if isinstance(data, bytes) else data.encode(errors="backslashreplace"))
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._folder = None
        diagnostics.warn_once((__name__, "folder"), f"cannot write to the folder of CB_DUMP: {error}")


def _new_folder(root: Path, label: str) -> Path:
    """Numbered in order of compilation, after those of earlier runs. Other ranks may be racing for it."""
    root.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(len(list(root.iterdir())))
    while True:
        try:
            (folder := root / f"{next(numbers):03}_{label}").mkdir()
            return folder
        except FileExistsError:
            continue


def _example(name: Any, traced: Any) -> str:
    if isinstance(name, Buffer):
        shape, strides = tuple(map(hint, name.shape)), tuple(map(hint, name.strides))
        return f"example({shape}, {strides}, {name.dtype}, {str(name.device)!r})"
    if isinstance(traced, torch.SymInt):
        return str(hint(Symbols().size(traced)))
    if isinstance(traced, (torch.SymFloat, torch.SymBool)):
        return repr(traced.node.hint or 0)
    return repr(traced if isinstance(traced, (int, float)) else None)
