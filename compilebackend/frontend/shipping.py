"""Runs a graph that another process saved: as it was built if that suits this one, and else built anew."""

from __future__ import annotations

import dataclasses
import importlib
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from compilebackend.cache import environment, portable
from compilebackend.cache.saved import Saved
from compilebackend.frontend import direct
from compilebackend.frontend.overlap import guarding_overlaps
from compilebackend.frontend.retracing import for_dynamo
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, warn_once
from compilebackend.settings import Settings, read_settings
from compilebackend.torch_private import aot_autograd, autograd_cache, patches, precompile
from compilebackend.torch_private.fakes import real_tensors

Function = Callable[..., Any]
_OWN_TO_A_PROCESS = ("cache", "cache_dir", "log", "dump", "strict", "verify")


@dataclasses.dataclass(frozen=True)
class Built:
    """Only the version of cb that pickled it ever reads it."""

    entry: Any  # AOTAutograd's, with our executables
    static: list[bool]  # for each input, whether it is a tensor with no symbol in its layout
    in_inference_mode: bool


def load_graph(data: bytes) -> ShippedGraph:
    """Saved files call it as `compilebackend.load_graph`, so that name has to stay."""
    saved = Saved.from_bytes(data)
    return ShippedGraph(lambda: data, torch.compiler.disable(lambda args: _prepared(saved, args)))


load_graph.__module__ = "compilebackend"


class ShippedGraph(precompile.SerializableCallable):
    """It is made ready by its first call, since the modes and flags that matter are those of the calls."""

    def __init__(self, pack: Callable[[], bytes], prepare: Callable[[Sequence[Any]], Function]) -> None:
        self.pack, self._prepare, self._lock = pack, prepare, threading.Lock()
        self._call: Function | None = None
        patches.keep_old_file_until_saved(ShippedGraph)

    def __call__(self, *args: Any) -> Any:
        if self._call is None:
            with self._lock:
                self._call = self._call or self._prepare(args)
        return self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_graph, (self.pack(),)

    @classmethod
    def serialize_compile_artifacts(cls, graph: ShippedGraph) -> bytes:
        return graph.pack()

    deserialize_compile_artifacts = staticmethod(load_graph)  # type: ignore[assignment]


def load_compiled(path: str | os.PathLike[str], **keywords: Any) -> Function:
    """`torch.compiler.load_compiled_function` for a path, with a clear error for what is no such file."""
    with open(path, "rb") as file, precompile.unpickling_guards():
        try:
            return torch.compiler.load_compiled_function(file, **keywords)
        except (
            pickle.UnpicklingError,
            EOFError,
            LookupError,
            TypeError,
            UnicodeError,
            RuntimeError,
        ) as error:
            if isinstance(error, RuntimeError) and "unsupported serialization format" not in str(error):
                raise  # a whole file, for another torch or GPU
            raise ValueError(
                f"cb: {path} is truncated, or was not written by this torch's `save_compiled_function`"
                f" ({error!r})"
            ) from error


def options_of(settings: Settings) -> dict[str, Any]:
    chosen = {key: value for key, value in vars(settings).items() if value != getattr(Settings, key)}
    return {key: value for key, value in chosen.items() if key not in _OWN_TO_A_PROCESS}


def _prepared(saved: Saved, args: Sequence[Any]) -> Function:
    """This process's variables win over the saved options. One that this release lacks is dropped."""
    applies = lambda key: hasattr(Settings, key) and not os.environ.get(f"CB_{key.upper()}")
    options = {key: value for key, value in saved.options.items() if applies(key)}
    settings = read_settings(None, options)
    here = environment.described(settings, saved.devices)
    if not saved.built:
        reason = "it was saved without its kernels"
    elif differing := [name for name, value in here.items() if saved.built_for.get(name) != value]:
        reason = f"this process differs in {' and in '.join(differing)}"
    else:
        try:
            with Context(settings).active():
                return _as_built(saved, args)
        except Exception as error:  # an operator that is not defined here, for one
            reason = f"its programs cannot be loaded ({error!r})"
    module = for_dynamo(portable.decode(saved.graph))
    warn_once((__name__, reason), f"compiling a saved graph again, since {reason}.")
    with precompile.outside_packages():  # which would know every such graph by the same name
        backend = importlib.import_module("compilebackend.backend").backend
        return torch.compile(module.forward, backend=backend, options=options)


def _as_built(saved: Saved, args: Sequence[Any]) -> Function:
    if b"torch.ops.cb." in saved.built:
        importlib.import_module("compilebackend.backend")  # which defines those operators
    with real_tensors():
        built = pickle.loads(saved.built)
    facts = autograd_cache.load_parts(built.entry, lambda executable: executable.load())
    call, forward = precompile.with_wrappers(built.entry), built.entry.compiled_fw
    if shortcut := forward.executable.shortcut:
        call = direct.call_directly(forward.call, shortcut, call)
    if written := aot_autograd.written_inputs(facts, len(args)):
        layouts, module = Graph(), portable.decode(saved.graph)
        for at, (each, static) in enumerate(zip(args, built.static)):
            layouts.placeholder(f"input{at}").meta["example_value"] = each if static else None
        call = guarding_overlaps(call, for_dynamo(module).forward, layouts, args, written, apart=True)
    counters["cache_hits"] += 1
    return torch.inference_mode()(call) if built.in_inference_mode else call
