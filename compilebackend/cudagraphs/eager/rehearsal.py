"""Runs an eager function once for real, under observation, to learn whether and how it can be captured."""

from __future__ import annotations

import gc
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from compilebackend.cudagraphs.eager.calls import CapturePlan, Invocation, describe_saved
from compilebackend.cudagraphs.eager.observer import Observer
from compilebackend.cudagraphs.eager.tape import find_leaves
from compilebackend.cudagraphs.eager.trees import Assembler, Parts, outline_result
from compilebackend.cudagraphs.engine.layouts import View
from compilebackend.cudagraphs.engine.recording import Facts
from compilebackend.cudagraphs.engine.skips import Reason, Skip, Uncapturable
from compilebackend.torch_private.gradients import next_node_number, saved_tensor_hooks
from compilebackend.torch_private.storages import holder_counter, version


class _Spy:
    """Saved-tensor hooks that note what is saved and otherwise behave like those in force, or like none."""

    def __init__(self, observer: Observer) -> None:
        self.saved: list[tuple[Any, ...]] = []
        self.threads: set[int] = set()
        self._observer, self._outer = observer, saved_tensor_hooks()

    def pack(self, tensor: Tensor) -> Any:
        self.saved.append(describe_saved(tensor))
        with self._observer.pause():
            kept = tensor.detach()
            return self._outer[0](kept) if self._outer else (kept, version(kept))

    def unpack(self, packed: Any) -> Tensor:
        self.threads.add(threading.get_ident())
        if self._outer:
            return self._outer[1](packed)
        if version(packed[0]) != packed[1]:  # autograd leaves this check to the hooks
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace operation: "
                f"it is at version {version(packed[0])} and was saved at version {packed[1]}"
            )
        return packed[0]


def rehearse(call: Invocation) -> tuple[Any, CapturePlan | Skip | None]:
    """The call's result, and the plan for capturing it or the reason against. None if it used no GPU."""
    observer = Observer(call.tensors, call.parts.scalars, call.device, capturing=False)
    spy = _Spy(observer)
    versions, nodes = list(map(version, call.tensors)), [tensor.grad_fn for tensor in call.tensors]
    first_node = next_node_number()
    drawn = _host_generators()
    with observer.watching(spy):
        result = call.run()
    if not observer.launches:
        return result, None
    try:
        _check_effects(call, observer, nodes)
        if _host_generators() != drawn:
            raise Uncapturable(Reason.HOST_WORK, "the function draws from Python's or NumPy's generator")
        results = Parts()
        outline = results.outline(result)
        results.check()
        observer.check_nothing_kept(results.tensors)
        del result  # so that whatever still refers to its tensors is the function's doing
        if kept := _any_kept(results.tensors, observer):
            gc.collect()  # the reference may only be waiting in a dead cycle
            kept = _any_kept(results.tensors, observer)
        result = Assembler(results.tensors, results.modules).build(outline)
        if kept:
            raise Uncapturable(Reason.SIDE_EFFECT, "the function stores a tensor that it also returns")
        results, _ = outline_result(result, observer.made)
        return result, _plan(call, observer, spy, results.tensors, versions, first_node)
    except Uncapturable as problem:
        return result, problem.skip


def _host_generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state(legacy=False)))


def _check_effects(call: Invocation, observer: Observer, nodes: Sequence[Any]) -> None:
    if observer.ran_backward:
        raise Uncapturable(Reason.AUTOGRAD, "the function runs a backward itself")
    if not all(tensor.grad_fn is node for tensor, node in zip(call.tensors, nodes)):
        raise Uncapturable(Reason.AUTOGRAD, "the function writes a differentiable value into an argument")
    again = call.again()
    if again.key != call.key[: len(again.key)] or not all(map(is_, again.tensors, call.tensors)):
        raise Uncapturable(Reason.SIDE_EFFECT, "the function changes its arguments' or a module's members")


def _any_kept(results: list[Tensor], observer: Observer) -> bool:
    """A result that is also stored, as by `self.state = out`, has a reference more than a fresh tensor."""
    control = [torch.empty(0, device="cpu")]
    counts = [sys.getrefcount(tensor) - (holder_counter([tensor])() > 1) for tensor in (*results, *control)]
    return any(count > counts[-1] and observer.made(tensor) for tensor, count in zip(results, counts))


def _plan(
    call: Invocation,
    observer: Observer,
    spy: _Spy,
    results: list[Tensor],
    versions: list[int],
    first_node: int,
) -> CapturePlan:
    leaves, swap = find_leaves(results, call.tensors, first_node)
    if leaves and any(state.hooks_backward for state in call.states):
        raise Uncapturable(Reason.AUTOGRAD, "a module has backward hooks, or is a DistributedDataParallel")
    if any(result.requires_grad and result.is_leaf and observer.made(result) for result in results):
        raise Uncapturable(Reason.AUTOGRAD, "the function returns a new leaf that needs a gradient")
    given = set(map(id, call.tensors))
    if any(t.grad_fn is not None and id(t) not in given and not observer.made(t) for t in results):
        raise Uncapturable(Reason.AUTOGRAD, "the function returns a differentiable view of an input")
    leaves = [leaf for leaf in leaves if not observer.made(leaf)]
    outside = _outside(call, observer, [*leaves, *(t for t in results if not observer.knows(t))])
    inputs: list[Any] = [*call.tensors, *(reference() for reference in outside)]
    if any(tensor.get_device() != call.device for tensor in inputs):
        raise Uncapturable(Reason.DEVICES)
    arguments = len(call.parts.tensors)
    bumped = {i for i, before in enumerate([*versions, *outside.values()]) if version(inputs[i]) != before}
    written = {i for i, tensor in enumerate(inputs) if tensor.untyped_storage() in observer.written}
    # A copy holds only the elements of its tensor, at another offset.
    pinned = {i for i in range(arguments) if inputs[i].untyped_storage() in observer.restrided}
    facts = Facts(
        call.device,
        static=frozenset({*pinned, *range(arguments, len(inputs))}),
        mutated=frozenset({*written, *bumped, *range(arguments if observer.opaque_writes else 0)}),
        visible=frozenset(range(len(results))),
        leases=bool(leaves),
        launches=observer.launches,
    )
    places = {id(tensor): i for i, tensor in reversed(list(enumerate(inputs)))}
    differentiable = tuple(sorted(places[id(leaf)] for leaf in leaves))
    return CapturePlan(
        facts, tuple(outside), tuple(bumped), differentiable, tuple(spy.saved), swap, spy.threads
    )


def _outside(call: Invocation, observer: Observer, others: list[Tensor]) -> dict[Callable[[], Any], int]:
    """The CUDA tensors that the function reached by itself, and the version that each had."""
    found: dict[int, tuple[Callable[[], Any], int]] = {}
    # A method, since weak references to tensors would compare their elements as dictionary keys.
    weakly = lambda tensor: weakref.ref(tensor).__call__
    for storage, (reference, before) in observer.cuda_outsiders().items():
        if (tensor := reference()) is not None:
            found[id(tensor)] = weakly(tensor), before
        else:  # reached through a temporary such as `.data`, so there is nothing to follow: keep it
            whole = View(torch.uint8, (storage.nbytes(),), (1,)).on(storage)
            found[id(whole)] = repeat(whole).__next__, version(whole)
    given = set(map(id, call.tensors))
    for tensor in others:
        if id(tensor) not in given:
            found.setdefault(id(tensor), (weakly(tensor), version(tensor)))
    return dict(found.values())
