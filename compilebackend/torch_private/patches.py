"""Ways into what comes before and after a backend, to which torch offers no public one.

Each patch stays for the life of the process, since other threads may be compiling, and acts only on cb's
compiles. It knows those by their fake mode, which `intercept` has marked. Each imports what it patches,
so that its caller can go on if a release has moved that.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.torch_private.dynamo import fake_mode
from compilebackend.torch_private.fakes import FakeTensor

Function = Callable[..., Any]
_MAX_WRAPPERS = 8  # Dynamo puts up to five around a backend, with DDP; the limit only ends a cycle


def intercept(mode: Any, around: Callable[[Function], Function]) -> None:
    """Wraps the dispatch of this one fake mode."""
    if not hasattr(mode, "traces_for_cb"):
        mode.dispatch, mode.traces_for_cb = around(mode.dispatch), True


def _traces_for_cb() -> bool:
    return hasattr(fake_mode(), "traces_for_cb")


def _patch(owner: Any, name: str, ours: Function, applies: Callable[[], bool] = _traces_for_cb) -> None:
    """`ours` gets the original as its first argument."""
    stock = vars(owner)[name]

    @functools.wraps(stock)
    def either(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs) if applies() else stock(*args, **kwargs)

    if not hasattr(stock, "is_patched_by_cb"):
        vars(either)["is_patched_by_cb"] = True
        setattr(owner, name, either)


def on_each_frame(backend: Function, begin: Function, guarded: Function) -> None:
    """Calls `begin(output_graph, fake_mode, keywords, fullgraph)` as Dynamo starts a frame for `backend`."""
    from torch._dynamo.output_graph import OutputGraph

    def init(stock: Function, graph: Any, *args: Any, **kwargs: Any) -> None:
        stock(graph, *args, **kwargs)
        with guarded():
            if (keywords := _keywords_for(backend, graph.compiler_fn)) is not None:
                given = inspect.signature(stock).bind(graph, *args, **kwargs).arguments
                begin(graph, graph.tracing_context.fake_mode, keywords, given.get("one_graph", False))

    _patch(OutputGraph, "__init__", init, lambda: True)


def _keywords_for(backend: Function, compiler: Any) -> dict[str, Any] | None:
    """The `mode` and `options` that it will be called with, or None if `compiler` does not wrap it."""
    keywords: dict[str, Any] = {}
    for _ in range(_MAX_WRAPPERS):
        if compiler is backend:
            return keywords
        if isinstance(compiler, torch._TorchCompileWrapper):
            keywords, compiler = {**compiler.kwargs, **keywords}, compiler.compiler_fn
        elif isinstance(compiler, functools.partial):
            keywords, compiler = {**compiler.keywords, **keywords}, compiler.func
        elif getattr(compiler, "__name__", "") == "fullgraph_compiler":  # `aot_compile` calls ours later
            frames = (frame for frame, _ in traceback.walk_stack(None))
            callers = (frame for frame in frames if frame.f_code.co_name == "aot_compile_fullgraph")
            compiler = next((frame.f_locals["backend"] for frame in callers), None)
        elif inspect.ismethod(compiler):  # DDPOptimizer.compile_fn
            compiler = getattr(compiler.__self__, "backend_compile_fn", None)
        else:
            compiler = getattr(compiler, "_torchdynamo_orig_backend", None)
    return None


def on_skipping_recurrent(tell: Function) -> None:
    """Calls `tell(module)` where Dynamo is about to refuse an RNN, a GRU or an LSTM."""
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap_module(stock: Function, builder: Any, module: Any) -> Any:
        if isinstance(module, (torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM)) and not config.allow_rnn:
            tell(module)
        return stock(builder, module)

    _patch(VariableBuilder, "wrap_module", wrap_module)


def before_functionalizing(respelling: Function) -> None:
    """`respelling(op, args, kwargs)` may give a function to trace in the operator's place."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    def dispatch(stock: Function, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (respelled := respelling(op, args, kwargs or {})):
            return stock(mode, op, types, args, kwargs)
        with mode:
            return respelled()

    _patch(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def after_tracing(mend: Function) -> None:
    """`mend` gets each of AOTAutograd's graphs before dead code is removed from it."""
    from torch._functorch._aot_autograd import graph_capture

    def create_graph(stock: Function, *args: Any, **kwargs: Any) -> Any:
        mend(module := stock(*args, **kwargs))
        return module

    _patch(graph_capture, "_create_graph", create_graph)


def around_each_node() -> None:
    """A graph may have `cb_runner(interpreter, run_node)`, whose result runs its nodes for AOTAutograd."""
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    def run_node(stock: Function, interpreter: Any, node: Any) -> Any:
        if (make := getattr(interpreter.module, "cb_runner", None)) is None:
            return stock(interpreter, node)
        if not hasattr(interpreter, "cb_run"):
            interpreter.cb_run = make(interpreter, functools.partial(stock, interpreter))
        return interpreter.cb_run(node)

    _patch(PropagateUnbackedSymInts, "run_node", run_node)


def skip_unread_listings() -> None:
    """AOTAutograd prints each graph for a log that is off, and for its cache. Ours keeps no such text."""
    from torch._logging._internal import trace_log

    def print_readable(stock: Function, *args: Any, **kwargs: Any) -> str:
        caller = sys._getframe(2).f_code
        is_for_log = caller.co_name.startswith("_log_") and caller.co_filename.endswith("graph_compile.py")
        return "" if is_for_log and not trace_log.handlers else stock(*args, **kwargs)

    _patch(torch.fx.GraphModule, "print_readable", print_readable)


def keep_old_file_until_saved(kind: type) -> None:
    """Torch 2.11 empties it before pickling. This acts on the functions whose graph is a `kind`."""
    from torch._dynamo import aot_compile

    def save(stock: Function, function: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function._artifacts.compiled_fn, kind):
            return stock(function, path, *args, **kwargs)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path) or ".") as folder:
            result = stock(function, partial := os.path.join(folder, "partial"), *args, **kwargs)
            with open(partial, "r+b") as file:
                os.fsync(file)
            os.replace(partial, path)
        return result

    if not hasattr(aot_compile, "atomic_write_binary"):
        _patch(aot_compile.AOTCompiledFunction, "save_compiled_function", save, lambda: True)


def replace_decompositions(kernels: dict[Any, Function]) -> None:
    """Those that torch applies before any backend sees the operator. Ours may return NotImplemented."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    def either(ours: Function, stock: Function, *args: Any, **kwargs: Any) -> Any:
        plain = args and type(args[0]) in (FakeTensor, FunctionalTensor)
        usable = plain and args[0].device.type in ("cpu", "cuda") and _traces_for_cb()
        result = ours(*args, **kwargs) if usable else NotImplemented
        return stock(*args, **kwargs) if result is NotImplemented else result

    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    for op, ours in kernels.items():
        if composite not in op.py_kernels and op.has_kernel_for_dispatch_key(composite):  # it is in C++
            op.py_kernels[composite] = functools.partial(op._op_dk, composite)
        for key in (torch._C.DispatchKey.Autograd, composite):
            if key in op.py_kernels:
                op.py_kernels[key] = functools.partial(either, ours, op.py_kernels[key])
        op._dispatch_cache.clear()
