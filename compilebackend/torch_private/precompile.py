"""What torch's three ways of shipping compiled code ask of a backend, and what they offer it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = ["SerializableCallable"]


def is_serving_aot_compile() -> bool:
    return config.bundled_autograd_cache and config.strict_autograd_cache


def package_key(graph: Any) -> str | None:
    """The name under which Dynamo's package will look for this graph, if it is making one."""
    return getattr(graph, "_backend_id", None)


def add_to_package(key: str, content: Any) -> None:
    """Dynamo pickles `content`, and calls what comes back."""
    from torch._dynamo.precompile_context import EagerCacheArtifact, PrecompileContext

    PrecompileContext.record_artifact(EagerCacheArtifact(key, content))


def outside_packages() -> Any:
    return dynamo_config.patch(caching_precompile=False)


@contextlib.contextmanager
def making_an_entry() -> Iterator[None]:
    """AOTAutograd compiles the backward at once, and does not expect Inductor's results in its entry."""
    off = ("bundled_autograd_cache", "strict_autograd_cache", "force_autograd_cache")
    on = ("force_non_lazy_backward_lowering", "enable_autograd_cache")
    with outside_packages(), config.patch(dict.fromkeys(off, False) | dict.fromkeys(on, True)):
        yield


def with_wrappers(entry: Any) -> Callable[..., Any]:
    """What AOTAutograd returned when it made this entry, whose parts are loaded. Dynamo has the guards."""
    entry.guards_expr = None
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv()))):
        boxed = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    return lambda *args: boxed([*args])


def unpickling_guards() -> Any:
    """In torch 2.11, the guard on an imported module looks for a trace to join."""
    return tracing(TracingContext(None))


def record_artifact(key: str, content: bytes) -> None:
    """For `save_cache_artifacts`, under a type of torch's, whose loader only writes the bytes to a file.

    With a type of our own, a process that had not yet imported cb would drop the whole blob.
    """
    CacheArtifactManager.record_artifact("aot_autograd", f"cb-{key}", content)


def loaded_artifacts(key: str) -> list[Path]:
    """The files that `load_cache_artifacts` has made of it."""
    try:
        return sorted(Path(AOTAutogradCache._get_tmp_dir_for_key(f"cb-{key}")).iterdir())
    except OSError:
        return []


def opaque_to_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd still traces it."""
    return torch._dynamo.allow_in_graph(function)
