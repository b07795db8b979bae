"""Lends cb the cache of AOTAutograd, which takes its result apart and puts it together only for that.

Three of its functions are patched. They call the originals, unless the graph has the attribute `cb_cache`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext

# The fields of an entry that a hit does not need.
_UNUSED = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")


class _Key(str):
    """AOTAutograd hands it back with the result, which may be as late as the first backward."""

    cache: Any


@dataclasses.dataclass
class _Part:
    """Stands in an entry where Inductor's forward or backward would."""

    executable: Any
    backward_state_indices: Any = None
    num_symints_saved_for_bw_: Any = None
    call: Any = None  # once loaded

    def load(self, inputs: Any) -> Any:
        return self.call

    def post_compile(self, call: Any, options: Any) -> Any:
        return call


def mark_keepable(call: Any) -> None:
    """AOTAutograd makes an entry only of functions that name a key."""
    call._fx_graph_cache_key = "cb"


def with_parts(entry: Any, executables: Sequence[Any]) -> Any:
    parts = {"compiled_fw": _Part(executables[0])}
    if (bw := entry.compiled_bw) is not None:
        parts["compiled_bw"] = _Part(executables[1], bw.backward_state_indices, bw.num_symints_saved_for_bw_)
    return dataclasses.replace(entry, **parts, **dict.fromkeys(_UNUSED))


def load_parts(entry: Any, load: Callable[[Any], Any]) -> Any:
    """Gives the entry's facts on the inputs and results."""
    for part in filter(None, (entry.compiled_fw, entry.compiled_bw)):
        part.call = load(part.executable)
    return entry.runtime_metadata


def history(tensor: torch.Tensor) -> object:
    """What steers the trace of an input, apart from its metadata."""
    return tensor.is_leaf, tensor.is_inference(), tensor._is_view() and [tensor._base.requires_grad]


def unusual_compile() -> str | None:
    context = TracingContext.try_get()
    if context is None or context.fakify_first_call or context.ddp_optimizer_ctx is not None:
        return "it does not come straight from Dynamo"
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "it runs inside a torch.func transform"
    return "torch is precompiling" if autograd_cache.should_bundle_autograd_cache() else None


def lost_on_a_hit(input_count: int) -> str | None:
    """What an entry would fail to bring back of the graph that has just been traced."""
    context = TracingContext.get()
    if context.fw_metadata.tokens or context.fw_metadata.num_backward_tokens:
        return "it has operators with effects"
    merged = context.guards_context.aotautograd_guards or len(context.fw_metadata.input_info) != input_count
    return "it writes to inputs that share memory" if merged else None


@functools.cache
def install() -> None:
    stock = autograd_cache.AOTAutogradCache
    stock_key, stock_lookup, stock_save = autograd_cache.autograd_cache_key, stock._lookup, stock.save

    def key(graph: Any, *args: Any, **kwargs: Any) -> tuple[str | None, Sequence[str]]:
        if (cache := getattr(graph, "cb_cache", None)) is None:
            return stock_key(graph, *args, **kwargs)
        if text := cache.key(args[0], args[1].static_input_indices):
            (text := _Key(text)).cache = cache
        return text, []

    def lookup(key: str | None, *args: Any, **kwargs: Any) -> tuple[Any, bytes] | None:
        if isinstance(key, _Key):
            return (entry, b"") if (entry := key.cache.find()) else None
        return None if key is None else stock_lookup(key, *args, **kwargs)

    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        return key.cache.keep(entry) if isinstance(key, _Key) else stock_save(key, entry, *args, **kwargs)

    autograd_cache.autograd_cache_key = key
    stock._lookup, stock.save = staticmethod(lookup), staticmethod(save)
