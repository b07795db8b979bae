"""Puts cb's fake propagation, and its repairs of tracing, into the compiles that use cb and into no others.

Dynamo propagates fake tensors before it calls a backend, and torch offers no public way in to either.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from compilebackend.frontend import progress
from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.passes import diagnostics
from compilebackend.passes.propagation.aliasing import call_twin, needs_twin
from compilebackend.passes.propagation.propagator import is_instrumented
from compilebackend.passes.rewrites.dynamo.interpolation import UPSAMPLING
from compilebackend.passes.rewrites.dynamo.margin_losses import MARGIN_LOSSES
from compilebackend.passes.rewrites.order import rewrite_traced
from compilebackend.passes.rewrites.tracing.updates import respelling
from compilebackend.settings import Settings, read_settings
from compilebackend.torch_private.fakes import FakeTensor

_MAX_WRAPPERS = 8  # Dynamo puts up to five around a backend, with DDP; the limit only ends a cycle
_MOVED = (ImportError, AttributeError, KeyError, TypeError)


def install() -> None:
    try:
        from torch._dynamo.output_graph import OutputGraph
        from torch._functorch._aot_autograd import graph_capture
        from torch._subclasses.functional_tensor import FunctionalTensorMode

        _wrap_once(OutputGraph, "__init__", _instrumenting_init)
        _wrap_once(FunctionalTensorMode, "__torch_dispatch__", _respelling_dispatch)
        _wrap_once(graph_capture, "_create_graph", _keeping_effects)
        _replace_python_kernels()
    except _MOVED as problem:
        _give_up(problem)


def instrument_backend(settings: Settings) -> None:
    """Dynamo hands the backend a fresh fake mode, which AOTAutograd uses for the backward too."""
    try:
        from compilebackend.passes.propagation.propagator import Stage, instrument

        context = torch._guards.TracingContext.try_get()
        if context is not None and context.fake_mode is not None:
            instrument(context.fake_mode, Stage.BACKEND, settings.infer_fakes)
    except _MOVED as problem:
        _give_up(problem)


def _give_up(problem: Exception) -> None:
    diagnostics.warn_once(
        __name__,
        f"torch {torch.__version__} has moved a private name that fake propagation relies on ({problem!r}). "
        "Compiling still works, but missing or wrong fake kernels will not be inferred or repaired.",
    )


def _wrap_once(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    if not getattr(original, "_wrapped_by_cb", False):
        wrapper = functools.wraps(original)(wrap(original))
        wrapper._wrapped_by_cb = True  # type: ignore[attr-defined]
        setattr(owner, name, wrapper)


def _replace_python_kernels() -> None:
    """Torch decomposes these operators before any backend sees them, and not quite into what eager does."""
    one_hot = lambda *args, **kwargs: torch._decomp.decompositions.one_hot(*args, **kwargs).contiguous()
    kernels: dict[Any, Any] = {**UPSAMPLING, **MARGIN_LOSSES, torch.ops.aten.one_hot.default: one_hot}
    for op, ours in kernels.items():
        for key in (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd):
            if key in op.py_kernels:
                op.py_kernels[key] = functools.partial(_ours_if_tracing, ours, op.py_kernels[key])
        op._dispatch_cache.clear()


def _ours_if_tracing(ours: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch._subclasses.functional_tensor import FunctionalTensor

    plain = args and type(args[0]) in (FakeTensor, FunctionalTensor)
    usable = plain and args[0].device.type in ("cpu", "cuda") and _traces_for_cb()
    result = ours(*args, **kwargs) if usable else NotImplemented
    return stock(*args, **kwargs) if result is NotImplemented else result


def _instrumenting_init(original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)

    def init(graph: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, *args, **kwargs)
        try:
            if (keywords := _keywords_for_cb(graph.compiler_fn)) is not None:
                fullgraph = signature.bind(graph, *args, **kwargs).arguments.get("one_graph", False)
                _instrument_dynamo(graph.tracing_context.fake_mode, keywords, fullgraph)
                tracing = contextlib.ExitStack()
                graph.add_cleanup_hook(tracing.close)
                tracing.enter_context(full_collections_postponed())
        except _MOVED as problem:
            _give_up(problem)

    return init


def _instrument_dynamo(mode: Any, keywords: Mapping[str, Any], fullgraph: bool) -> None:
    from compilebackend.passes.propagation import inference
    from compilebackend.passes.propagation.propagator import Stage, instrument

    vars(_backend()).setdefault("reset", inference.forget)  # `torch.compiler.reset()` calls it
    try:
        settings = read_settings(keywords.get("mode"), keywords.get("options"))
    except ValueError:  # the backend raises it; from here it would pass for an internal error of Dynamo
        settings = Settings()
    progress.show_while_dynamo_traces(settings)
    instrument(mode, Stage.DYNAMO_FULLGRAPH if fullgraph else Stage.DYNAMO, settings.infer_fakes)


def _backend() -> Any:
    return sys.modules["compilebackend.backend"].backend  # it imports this module


def _keywords_for_cb(compiler: Any) -> Mapping[str, Any] | None:
    """The `mode` and `options` that cb will be called with, or None if `compiler` is not a wrapped cb."""
    keywords: dict[str, Any] = {}
    for _ in range(_MAX_WRAPPERS):
        if compiler is _backend():
            return keywords
        if isinstance(compiler, torch._TorchCompileWrapper):
            keywords, compiler = {**compiler.kwargs, **keywords}, compiler.compiler_fn
        elif isinstance(compiler, functools.partial):
            keywords, compiler = {**compiler.keywords, **keywords}, compiler.func
        elif inspect.ismethod(compiler):  # DDPOptimizer.compile_fn
            compiler = getattr(compiler.__self__, "backend_compile_fn", None)
        else:
            compiler = getattr(compiler, "_torchdynamo_orig_backend", None)
    return None


def _traces_for_cb() -> bool:
    context = torch._guards.TracingContext.try_get()
    return context is not None and is_instrumented(context.fake_mode)


def _respelling_dispatch(original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _traces_for_cb():
            if needs_twin(op):
                with mode:
                    return call_twin(op, args, kwargs or {})
            if respelled := respelling(op, args, kwargs or {}):
                with mode:
                    return respelled()
        return original(mode, op, types, args, kwargs)

    return dispatch


def _keeping_effects(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_graph(*args: Any, **kwargs: Any) -> Any:
        module = original(*args, **kwargs)
        if _traces_for_cb():
            rewrite_traced(module)
        return module

    return create_graph
