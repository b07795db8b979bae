"""Makes a replayed eager function differentiable.

The autograd graph built during the capture is kept as a tape that owns no tensor. The tensors it saved are
results of the recording, and come back to it as arguments, just as for a compiled backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from compilebackend.cudagraphs.eager.calls import CapturePlan
from compilebackend.cudagraphs.eager.observer import Observer
from compilebackend.cudagraphs.engine.device import get_device
from compilebackend.cudagraphs.engine.operators import tensors_in
from compilebackend.cudagraphs.engine.recorder import Recorder
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.torch_private.gradients import AccumulateGrad, node_number, saved_tensor_hooks
from compilebackend.torch_private.storages import version
from compilebackend.torch_private.switches import kernel_choices


def find_leaves(
    results: Sequence[Tensor], inputs: Sequence[Tensor], first_node: int
) -> tuple[list[Tensor], bool]:
    """The inputs and other leaves that gradients reach, and whether a Python node takes a leaf directly."""
    given = set(map(id, inputs))
    stops = {(tensor.grad_fn, tensor.output_nr): tensor for tensor in inputs if tensor.grad_fn is not None}
    edges = [(t.grad_fn, t.output_nr, False) for t in results if t.grad_fn is not None and id(t) not in given]
    leaves: dict[int, Tensor] = {}
    visited: set[Node] = set()
    direct = False
    while edges:
        node, number, from_python = edges.pop()
        leaf = stops.get((node, number))
        if leaf is None and isinstance(node, AccumulateGrad):
            leaf, direct = node.variable, direct or from_python
        if leaf is not None:
            leaves[id(leaf)] = leaf
        elif node not in visited:
            visited.add(node)
            python = isinstance(node, torch.autograd.function.BackwardCFunction)
            _check_node(node, python, first_node)
            edges += [(child, slot, python) for child, slot in node.next_functions if child is not None]
    if not all(leaf.is_cuda for leaf in leaves.values()):
        raise Uncapturable(Reason.HOST_WORK, "a CPU tensor needs a gradient")
    return list(leaves.values()), direct


def _check_node(node: Node, python: bool, first_node: int) -> None:
    if node_number(node) < first_node:
        raise Uncapturable(Reason.AUTOGRAD, "a global or closure tensor has a gradient history")
    if python and (hasattr(node, "run_function") or tensors_in(vars(node))):
        raise Uncapturable(Reason.AUTOGRAD, f"{node.name()} keeps state outside save_for_backward")


class Shelf:
    """Saved-tensor hooks under which the autograd graph holds positions in `tensors` and nothing else."""

    def __init__(self, observer: Observer) -> None:
        self.tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._observer: Observer | None = observer

    def pack(self, tensor: Tensor) -> int:
        assert self._observer is not None
        with self._observer.pause():
            self.tensors.append(tensor.detach())
        self._versions.append(version(tensor))
        return len(self.tensors) - 1

    def unpack(self, position: int) -> Tensor:
        return self.tensors[position]

    def take(self) -> list[Tensor]:
        saved, self.tensors, self._observer = self.tensors, [], None
        if list(map(version, saved)) != self._versions:
            raise Uncapturable(Reason.AUTOGRAD, "a tensor is modified after autograd saved it")
        return saved


class Tape:
    def __init__(
        self, plan: CapturePlan, results: list[Tensor], inputs: list[Tensor], shelf: Shelf, recorder: Recorder
    ) -> None:
        given = set(map(id, inputs))
        self.outputs = [i for i, t in enumerate(results) if t.grad_fn is not None and id(t) not in given]
        self.roots = [get_gradient_edge(results[i]) for i in self.outputs]
        self.leaves = [get_gradient_edge(inputs[i]) for i in plan.differentiable]
        self._hooked = saved_tensor_hooks() is not None  # which may change the strides
        self._plan, self._shelf, self._recorder = plan, shelf, recorder
        self._facts = Facts(plan.facts.device, visible=frozenset(range(len(self.leaves))), backward=True)

    def attach(self, results: list[Tensor], saved: list[Tensor], inputs: list[Any]) -> None:
        """Connects one replay's `results` to the caller's autograd graph."""
        sources = [_history_of(inputs[i]) for i in self._plan.differentiable]
        connected = _Replayed.apply((self, [results[i] for i in self.outputs], saved), *sources)
        for i, result in zip(self.outputs, connected):
            results[i] = result

    def backward(self, grads: Sequence[Tensor | None], saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        on_host = {i: tensor for i, tensor in enumerate(saved) if not tensor.is_cuda}
        args: list[Any] = [*grads, *saved]
        for i in on_host:
            args[len(grads) + i] = None
        strided = args if self._hooked else grads
        key = *[None if tensor is None else tensor.stride() for tensor in strided], kernel_choices()
        facts = self._facts
        if not self._recorder.holds(key):
            self._recorder.warmed_up(key, facts, (), self._plan.backward_threads)
        results = self._recorder.replay(key, facts, lambda args: self._run(args, on_host, True), args)
        if results is not None:
            return results
        self._plan.refusal = self._recorder.refusal(key)
        device = get_device(facts.device)
        with device.lock, device.side_stream():  # autograd runs each node on the stream of its forward
            return self._run(args, on_host, False)

    def _run(self, args: list[Any], on_host: dict[int, Tensor], capturing: bool) -> Sequence[Tensor | None]:
        observer = Observer(tensors_in(args), list(on_host.values()), self._facts.device, capturing)
        saved = [on_host.get(i, arg) for i, arg in enumerate(args[len(self.roots) :])]
        with observer.watching():
            results = self._grad(self.roots, self.leaves, args, saved, retain_graph=True)
        if capturing:
            observer.check_nothing_kept(tensors_in(results))
        return results

    def differentiate(self, roots: Sequence[Any], leaves: Sequence[Any], grads: Any, saved: Any) -> Any:
        """Uncaptured, and with the history that a further derivative needs."""
        device = get_device(self._facts.device)
        with device.lock, device.side_stream():
            return self._grad(roots, leaves, grads, list(saved), create_graph=True)

    def _grad(self, roots: Any, leaves: Any, grads: Any, saved: list[Tensor], **how: bool) -> Any:
        if not (pairs := [(root, grad) for root, grad in zip(roots, grads) if grad is not None]):
            return [None] * len(leaves)
        (edges, grads), self._shelf.tensors = zip(*pairs), saved
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(edges, leaves, grads, allow_unused=True, **how)
        finally:
            self._shelf.tensors = []


def _history_of(tensor: Tensor) -> Tensor:
    """A tensor through which gradients reach `tensor`, and which keeps no activation alive."""
    return tensor if tensor.is_leaf else _Hollow.apply(tensor)


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _Derivative(torch.autograd.Function):
    """The tape's derivative at `roots` for `leaves`. The first tensors are what those leaves stand for."""

    @staticmethod
    def forward(ctx: Any, payload: tuple[Tape, Any, Any, Any], *tensors: Tensor | None) -> Any:
        ctx.tape, roots, leaves, saved = payload
        sources, grads = tensors[: len(leaves)], tensors[len(leaves) :]
        seeds = [None if grad is None else grad.detach().requires_grad_() for grad in grads]
        with torch.enable_grad():
            found = ctx.tape.differentiate(roots, leaves, seeds, saved)
        ctx.roots = [each if each is not None and each.requires_grad else None for each in found]
        ctx.leaves = [*leaves, *(seed for seed in seeds if seed is not None)]
        ctx.sources = [*sources, *(grad for grad in grads if grad is not None)]
        ctx.given = [each is not None for each in tensors]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(None if each is None else each.detach().clone() for each in found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        wanted = [None if root is None else grad for root, grad in zip(ctx.roots, grads)]
        payload = ctx.tape, ctx.roots, ctx.leaves, ctx.saved_tensors
        found = iter(_Derivative.apply(payload, *ctx.sources, *wanted))
        return None, *(next(found) if given else None for given in ctx.given)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[Tape, list[Tensor], list[Tensor]], *sources: Tensor) -> Any:
        ctx.tape, results, saved = payload
        ctx.sources = sources
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():  # create_graph=True
            payload = ctx.tape, ctx.tape.roots, ctx.tape.leaves, ctx.saved_tensors
            return None, *_Derivative.apply(payload, *ctx.sources, *grads)
        return None, *ctx.tape.backward(grads, ctx.saved_tensors)
