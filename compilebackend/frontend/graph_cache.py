"""Keeps whole compiled graphs, forward and backward, so that a restart skips AOTAutograd's tracing.

AOTAutograd knows how to take its result apart and put it together again, and does so only for its own cache.
Three of that cache's functions are wrapped, so that for cb's graphs the key and the storage are cb's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._library import custom_ops, simple_registry
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_any_only

from compilebackend.cache import environment
from compilebackend.cache.fingerprint import Fingerprint, Uncacheable, giving_up, is_builtin, overloads_of
from compilebackend.frontend.direct import has_plain_tensors
from compilebackend.frontend.executable import Executable
from compilebackend.frontend.region_cache import guards, shape_env
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, log
from compilebackend.passes.memo import Memo
from compilebackend.passes.propagation.registrations import has_kernel
from compilebackend.program.program import Boxed
from compilebackend.settings import Settings
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, schema_of

HINT_BITS_PER_CLASS = 2  # code tuned for one symbolic size serves those in the same power of four

# All that these do is in their arguments. Others, such as a user's Triton kernel, name a row of some table.
_SELF_CONTAINED = frozenset(
    """
    associative_scan autograd_function_apply cond flex_attention invoke_subgraph map_impl scan while_loop
    tag_activation_checkpoint wrap wrap_with_autocast wrap_with_set_grad_enabled
    """.split()  # noqa: SIM905
)
_AUTOGRAD_KERNELS = ("Autograd", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView")
_TRACED_KERNELS = ("CompositeImplicitAutograd", "Functionalize", "AutocastCPU", "AutocastCUDA")
# The fields of AOTAutograd's entry that a hit does not need.
_UNUSED = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str", "sanitized_aot_config")

Loader = Callable[[Executable], Boxed]

_open: dict[int, GraphCache] = {}  # by the identity of the graph


class _Key(str):
    """AOTAutograd hands it back with the result, which may be as late as the first backward."""

    owner: GraphCache


@dataclasses.dataclass
class _Part:
    """Stands in AOTAutograd's entry where Inductor's forward or backward would."""

    executable: Executable
    backward_state_indices: Any = None
    num_symints_saved_for_bw_: Any = None
    call: Boxed | None = None  # once loaded

    def load(self, inputs: Any) -> Boxed | None:
        return self.call

    def post_compile(self, call: Boxed, options: Any) -> Boxed:
        return call


class GraphCache:
    """The entry of one graph from Dynamo."""

    def __init__(self, disk: Memo, settings: Settings, load: Loader) -> None:
        self._disk, self._settings, self._load = disk, settings, load
        self._fingerprint = Fingerprint(_refuse_user_code)
        self._flags = environment.flags(settings)
        self._slots: list[Any] = []  # the keys to try; a miss leaves the free one first
        self._symbols: list[torch.SymInt] = []
        self._known_guards = self._input_count = 0
        self._executables: list[Executable] = []
        self.facts: Any = None  # after a hit, AOTAutograd's metadata on the inputs and results

    @staticmethod
    def of(
        graph: GraphModule, inputs: Sequence[Any], disk: Memo, settings: Settings, load: Loader
    ) -> GraphCache | None:
        """None if the graph has to be traced in every process."""
        with giving_up("graph traced again"):
            _refuse_unusual_compiles(graph, inputs)
            _install()
            cache = GraphCache(disk, settings, load)
            cache._fingerprint.add(cache._flags, environment.tracing_state(), graph, [*graph.children()])
            return cache
        return None

    @contextlib.contextmanager
    def serving(self, graph: GraphModule) -> Iterator[None]:
        _open[id(graph)] = self
        try:
            yield
        finally:
            del _open[id(graph)], self._fingerprint  # which would keep the graph alive

    def may_be_kept(self) -> bool:
        """Known once AOTAutograd has traced it."""
        return bool(self._slots) and not self._obstacle()

    def offer(self, executable: Executable, call: Boxed) -> None:
        """The graph is kept once each of its regions has been offered, the forward first."""
        self._executables.append(executable)
        call._fx_graph_cache_key = "cb"  # type: ignore[attr-defined]

    def _key(self, fakes: Sequence[Any], config: Any) -> _Key:
        """Dynamo's own example values show each input as it is after the graph has run."""
        tensors = [each for each in fakes if isinstance(each, torch.Tensor)]
        history = [(t.is_leaf, t.is_inference(), t._is_view() and [t._base.requires_grad]) for t in tensors]
        self._fingerprint.add(list(fakes), history, config.static_input_indices)
        key = _Key(self._fingerprint.digest())
        hints = self._fingerprint.hints
        classes = {name: hint.bit_length() // HINT_BITS_PER_CLASS for name, hint in hints.items()}
        self._slots = [(key, "like", classes), (key, "exactly", hints)][: 1 + bool(hints)]
        self._symbols = [each for each in fakes if isinstance(each, torch.SymInt) and each.node.has_hint()]
        self._known_guards, self._input_count = len(guards()), len(fakes)
        key.owner = self
        return key

    def _find(self) -> Any | None:
        hints = [each.node.hint for each in self._symbols]
        while (entry := self._disk.get("graph", self._slots[0])) is not None:
            if not entry.guards_expr or shape_env().evaluate_guards_expression(entry.guards_expr, hints):
                return self._loaded(entry)
            if len(self._slots) == 1:
                break
            del self._slots[0]
        log("cache", "graph miss")
        return None

    def _loaded(self, entry: Any) -> Any:
        for part in filter(None, (entry.compiled_fw, entry.compiled_bw)):
            part.call = self._load(part.executable)
        self.facts = entry.runtime_metadata
        counters["cache_hits"] += 1
        log("cache", "graph hit")
        return entry

    def _keep(self, entry: Any) -> None:
        executables, self._executables = self._executables, []
        if reason := self._obstacle():
            raise Uncacheable(reason)
        parts = {"compiled_fw": _Part(executables[0])}
        if (backward := entry.compiled_bw) is not None:
            details = backward.backward_state_indices, backward.num_symints_saved_for_bw_
            parts["compiled_bw"] = _Part(executables[1], *details)
        self._disk.put("graph", self._slots[0], dataclasses.replace(entry, **parts, **dict.fromkeys(_UNUSED)))

    def _obstacle(self) -> str | None:
        """What a hit would fail to bring back."""
        context = torch._guards.TracingContext.get()
        facts = context.fw_metadata
        if facts.tokens or facts.num_backward_tokens:
            return "it has operators with effects"
        if context.guards_context.aotautograd_guards or len(facts.input_info) != self._input_count:
            return "it writes to inputs that share memory"
        given = {each.node.expr for each in self._symbols}
        if not all(guard.free_symbols <= given for guard in guards()[self._known_guards :]):
            return "it has a guard that its inputs do not express"
        if environment.flags(self._settings) != self._flags:
            return "torch's flags changed between the forward and the backward"
        return None


def _refuse_unusual_compiles(graph: GraphModule, inputs: Sequence[Any]) -> None:
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fakify_first_call or context.ddp_optimizer_ctx is not None:
        raise Uncacheable("it does not come straight from Dynamo")
    if autograd_cache.should_bundle_autograd_cache():
        raise Uncacheable("torch is precompiling")
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise Uncacheable("it runs inside a torch.func transform")
    if not has_plain_tensors(graph, inputs):
        raise Uncacheable("its inputs or results are not all plain tensors and numbers")


def _refuse_user_code(node: Node) -> None:
    target = node.target
    if isinstance(target, HigherOrderOperator) and target.name() not in _SELF_CONTAINED:
        raise Uncacheable(f"it calls {target.name()}")
    if str(getattr(target, "__module__", "")).startswith("torch.distributed"):
        raise Uncacheable(f"it calls {target.__name__}, which depends on the process group")
    for op in overloads_of(target):
        if not is_builtin(op) and not _is_opaque(op, node):
            raise Uncacheable(f"tracing runs code of {op.name()}")


def _is_opaque(op: OpOverload, node: Node) -> bool:
    """Whether tracing learns no more about it than its schema and its fake results, which are in the key."""
    values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    # Under `vmap` its batching rule is traced, and a batched tensor hides that it requires gradients.
    if tree_any_only(torch.Tensor, torch._C._functorch.is_functorch_wrapped_tensor, values):
        return False
    written = values if schema_of(op).is_mutable else values[:1]
    if tree_any_only(torch.Tensor, lambda tensor: tensor.requires_grad, written):
        return False
    rules = simple_registry.singleton.find(op.name()).torch_dispatch_rules._data
    if rules or op.py_kernels or op.python_key_table:
        return False
    # Without gradients, the autograd kernel that `custom_op` installs only passes the call on.
    kernels = _TRACED_KERNELS if custom_ops._maybe_get_opdef(op) else _TRACED_KERNELS + _AUTOGRAD_KERNELS
    return torch._C._dispatch_has_kernel(op.name()) and not any(has_kernel(op, key) for key in kernels)


@functools.cache
def _install() -> None:
    stock_key, stock_lookup, stock_save = (
        autograd_cache.autograd_cache_key,
        AOTAutogradCache._lookup,
        AOTAutogradCache.save,
    )

    def key(graph: Any, *args: Any, **kwargs: Any) -> tuple[str | None, list[str]]:
        if (cache := _open.get(id(graph))) is None:
            return stock_key(graph, *args, **kwargs)
        with giving_up("graph traced again"):
            return cache._key(*args[:2]), []
        return None, []

    def lookup(key: str | None, *args: Any, **kwargs: Any) -> tuple[Any, bytes] | None:
        if not isinstance(key, _Key):
            return None if key is None else stock_lookup(key, *args, **kwargs)
        with giving_up("graph entry ignored"):
            if (entry := key.owner._find()) is not None:
                return entry, b""
        return None

    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(key, _Key):
            return stock_save(key, entry, *args, **kwargs)
        with Context(key.owner._settings).active(), giving_up("graph not kept"):
            key.owner._keep(entry)

    autograd_cache.autograd_cache_key = key
    AOTAutogradCache._lookup, AOTAutogradCache.save = staticmethod(lookup), staticmethod(save)
