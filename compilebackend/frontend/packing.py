"""Compiles a graph for `aot_compile` or for a package of Dynamo's, and packs it for another process."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend.cache import environment, portable, sources
from compilebackend.cache.saved import Saved
from compilebackend.frontend import shipping
from compilebackend.frontend.direct import has_plain_tensors
from compilebackend.frontend.executable import Executable
from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.rewrites.dynamo.data_attribute import hidden_writes
from compilebackend.passes.rewrites.editing import calls, is_static
from compilebackend.program.program import Boxed
from compilebackend.settings import Settings
from compilebackend.torch_private import autograd_cache, precompile
from compilebackend.torch_private.fakes import real_tensors
from compilebackend.torch_private.grad_state import ENTER_INFERENCE_MODE
from compilebackend.torch_private.tensors import is_zero_tensor
from compilebackend.torch_private.trees import tree_leaves


def is_wanted(graph: GraphModule) -> bool:
    return precompile.is_serving_aot_compile() or precompile.package_key(graph) is not None


def packed(graph: GraphModule, inputs: list[Any], settings: Settings, compile: Any) -> Callable[..., Any]:
    try:
        packer = Packer(graph, inputs, settings)
    except portable.Unportable as error:
        problem = f"this graph cannot be saved, since {error}."
        pack: Callable[[], bytes] = lambda: _refuse(problem)
    else:
        problem, pack = "", packer.pack
        graph.cb_cache = packer
    with precompile.making_an_entry():
        compiled = compile(graph, inputs, settings)
    if not problem:
        del graph.cb_cache
        packer.finish(graph)
    if precompile.is_serving_aot_compile():
        return shipping.ShippedGraph(pack, lambda args: compiled)
    if problem:
        warn_once(problem, f"{problem} Later processes will trace it again.")
    elif key := precompile.package_key(graph):
        precompile.add_to_package(key, shipping.load_graph(pack()))
    return compiled


def _refuse(problem: str) -> bytes:
    raise RuntimeError(f"cb: {problem}")


class Packer:
    """Stands in for a `GraphCache`. It finds nothing, and takes the entry that AOTAutograd makes."""

    facts = None

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], settings: Settings) -> None:
        autograd_cache.install()
        self._rows, self._settings = portable.encode(graph), settings
        self._options = shipping.options_of(settings)
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        devices = {each.device for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
        self._devices = {str(each) for each in devices}
        self._static = list(map(is_static, values[: len(inputs)]))
        self._inference_modes = len(calls(graph.graph, ENTER_INFERENCE_MODE))
        self._executables: list[Executable] = []
        self._entry, self._built = None, b""
        self._built_for: dict[str, str] = {}
        self._obstacle = _obstacle(graph, inputs, settings)

    def key(self, fakes: Sequence[Any], static_inputs: Any) -> str:
        return "shipped"

    def find(self) -> None:
        return None

    def may_be_kept(self) -> bool:
        """In the disk cache, which therefore keeps its regions."""
        return False

    def offer(self, executable: Executable, call: Boxed, module: GraphModule) -> None:
        graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
        if any("triton_kernel_wrapper" in str(node.target) for each in graphs for node in each.nodes):
            self._obstacle = "it launches Triton kernels of your own"
        self._executables.append(executable)
        autograd_cache.mark_keepable(call)

    def keep(self, entry: Any) -> None:
        self._obstacle = self._obstacle or autograd_cache.lost_on_a_hit(len(self._static))
        self._entry = autograd_cache.with_parts(entry, self._executables)

    def finish(self, graph: GraphModule) -> None:
        """While torch's flags are still those of the compile."""
        hoisted = len(calls(graph.graph, ENTER_INFERENCE_MODE)) < self._inference_modes
        if self._entry is None:
            self._obstacle = self._obstacle or "it did not compile to plain programs"
        if not self._obstacle:
            try:
                with real_tensors():
                    self._built = pickle.dumps(shipping.Built(self._entry, self._static, hoisted))
            except Exception as error:  # whatever a constant's class raises
                self._obstacle = f"its programs cannot be pickled ({error})"
        if b"cpu_kernels" in self._built:
            self._devices.add("cpu")
        self._built_for = environment.described(self._settings, sorted(self._devices))

    def pack(self) -> bytes:
        if self._obstacle:
            warn_once(
                (__name__, self._obstacle),
                f"a graph is saved without its kernels, since {self._obstacle}. Its first call compiles.",
            )
        return Saved(
            self._rows, self._options, sorted(self._devices), self._built_for, self._built
        ).to_bytes()


def _obstacle(graph: GraphModule, inputs: Sequence[Any], settings: Settings) -> str | None:
    if not has_plain_tensors(graph, inputs) or any(torch.is_tensor(x) and is_zero_tensor(x) for x in inputs):
        return "its inputs or results are not all plain tensors and numbers"
    if hidden_writes(graph.graph):
        return "it writes to an input through `.data`"
    if settings.freeze or settings.verify:
        return "freezing and verifying need the real inputs"
    return None if sources.version() else "cb's source has changed since this process imported it"
