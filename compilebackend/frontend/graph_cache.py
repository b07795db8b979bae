"""Keeps whole compiled graphs, forward and backward, so that a restart skips AOTAutograd's tracing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compilebackend.cache import environment
from compilebackend.cache.fingerprint import Fingerprint, Uncacheable, giving_up, is_builtin, overloads_of
from compilebackend.frontend.direct import has_plain_tensors
from compilebackend.frontend.executable import Executable
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, log
from compilebackend.program.program import Boxed
from compilebackend.torch_private import autograd_cache, dynamo
from compilebackend.torch_private.flags import tracing_state
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, schema_of
from compilebackend.torch_private.registrations import has_traced_kernel
from compilebackend.torch_private.tensors import without_transforms
from compilebackend.torch_private.trees import tree_leaves

HINT_BITS_PER_CLASS = 2  # code tuned for one symbolic size serves those in the same power of four

# All that these do is in their arguments. Others, such as a user's Triton kernel, name a row of some table.
_SELF_CONTAINED = """
    associative_scan autograd_function_apply cond flex_attention invoke_subgraph map_impl scan while_loop
    tag_activation_checkpoint wrap wrap_with_autocast wrap_with_set_grad_enabled
""".split()  # noqa: SIM905


class GraphCache:
    """The entry of one graph from Dynamo. AOTAutograd calls `key`, `find` and `keep`."""

    def __init__(self, context: Context, load: Callable[[Executable], Boxed]) -> None:
        self._context, self._load = context, load
        self._fingerprint = Fingerprint(_refuse_user_code)
        self._flags = environment.flags(context.settings)
        self._slots: list[Any] = []  # the keys to try; a miss leaves the free one first
        self._executables: list[Executable] = []
        self.facts: Any = None  # after a hit, AOTAutograd's on the inputs and results

    @staticmethod
    @giving_up("graph traced again")
    def of(graph: GraphModule, inputs: Sequence[Any], context: Context, load: Any) -> GraphCache | None:
        """None if the graph has to be traced in every process."""
        if reason := autograd_cache.unusual_compile():
            raise Uncacheable(reason)
        if not has_plain_tensors(graph, inputs):
            raise Uncacheable("its inputs or results are not all plain tensors and numbers")
        autograd_cache.install()
        cache = GraphCache(context, load)
        cache._fingerprint.add(cache._flags, tracing_state(), graph, [*graph.children()])
        return cache

    @contextlib.contextmanager
    def serving(self, graph: GraphModule) -> Iterator[None]:
        graph.cb_cache = self
        try:
            yield
        finally:
            del graph.cb_cache, self._fingerprint  # which would keep the graph alive

    def may_be_kept(self) -> bool:
        """Known once AOTAutograd has traced it."""
        return bool(self._slots) and not self._obstacle()

    def offer(self, executable: Executable, call: Boxed, module: GraphModule) -> None:
        """The graph is kept once each of its regions has been offered, the forward first."""
        self._executables.append(executable)
        autograd_cache.mark_keepable(call)

    @giving_up("graph traced again")
    def key(self, fakes: Sequence[Any], static_inputs: Any) -> str:
        """Dynamo's own example values show each input as it is after the graph has run."""
        if self._slots:  # it is being traced a second time
            return self._slots[0][0]
        history = [autograd_cache.history(each) for each in fakes if isinstance(each, torch.Tensor)]
        self._fingerprint.add(list(fakes), history, static_inputs)
        key, hints = self._fingerprint.digest(), self._fingerprint.hints
        classes = {name: hint.bit_length() // HINT_BITS_PER_CLASS for name, hint in hints.items()}
        self._symbols = [n.node for n in fakes if isinstance(n, torch.SymInt) and n.node.has_hint()]
        self._given = {each.expr for each in self._symbols}  # a later guard may replace one by another
        self._known_guards, self._input_count = len(dynamo.size_guards()), len(fakes)
        self._slots = [(key, "like", classes), (key, "exactly", hints)][: 1 + bool(hints)]
        return key

    @giving_up("graph entry ignored")
    def find(self) -> Any | None:
        env, hints = dynamo.fake_mode().shape_env, [each.hint for each in self._symbols]
        for slot in self._slots:
            self._slots = [slot]
            if (entry := self._context.memo.get("graph", slot)) is None:
                break
            if not entry.guards_expr or env.evaluate_guards_expression(entry.guards_expr, hints):
                self.facts = autograd_cache.load_parts(entry, self._load)
                counters["cache_hits"] += 1
                log("cache", "graph hit")
                return entry
        log("cache", "graph miss")
        return None

    def keep(self, entry: Any) -> None:
        executables, self._executables = self._executables, []
        with self._context.active(), giving_up("graph not kept"):
            if reason := self._obstacle():
                raise Uncacheable(reason)
            self._context.memo.put("graph", self._slots[0], autograd_cache.with_parts(entry, executables))

    def _obstacle(self) -> str | None:
        if reason := autograd_cache.lost_on_a_hit(self._input_count):
            return reason
        if not all(guard.free_symbols <= self._given for guard in dynamo.size_guards()[self._known_guards :]):
            return "it has a guard that its inputs do not express"
        if environment.flags(self._context.settings) != self._flags:
            return "torch's flags changed between the forward and the backward"
        return None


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
    tensors = lambda tree: [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    # Under `vmap` its batching rule is traced, and a batched tensor hides that it requires gradients.
    batched = any(without_transforms(each) is not each for each in tensors(values))
    written = tensors(values if schema_of(op).is_mutable else values[:1])
    return not (batched or any(each.requires_grad for each in written) or has_traced_kernel(op))
