"""Presents one call of an eager function to the engine as a boxed function."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compilebackend.cudagraphs.eager.calls import CapturePlan, Invocation, describe_saved
from compilebackend.cudagraphs.eager.observer import Observer
from compilebackend.cudagraphs.eager.tape import Shelf, Tape, find_leaves
from compilebackend.cudagraphs.eager.trees import Assembler, outline_result
from compilebackend.cudagraphs.engine.recorder import Recorder
from compilebackend.cudagraphs.engine.skips import Reason, Uncapturable
from compilebackend.torch_private.gradients import next_node_number, saved_tensor_hooks
from compilebackend.torch_private.trees import tree_map_only


def stage(
    call: Invocation, plan: CapturePlan, recorder: Recorder, current: int, args: list[Tensor]
) -> list[Any]:
    """Runs during the capture. Returns the result's tensors, its outline, the tape, and what that saved.

    `current` is the caller's device, which is what "cuda" means to the function.
    """
    arguments = len(call.parts.tensors)
    # The real leaves belong to the caller's stream, which the captured backward may not touch.
    fresh = {*plan.differentiable, *(i for i in range(arguments) if call.tensors[i].requires_grad)}
    inputs = [arg.detach().requires_grad_() if i in fresh else arg for i, arg in enumerate(args)]
    builder = Assembler(inputs, call.parts.modules)
    positional, keywords = builder.build(call.key[0]), builder.build(call.key[1]) if call.key[1] else {}
    observer = Observer(inputs, builder.scalars, call.device, capturing=True)
    shelf = Shelf(observer)
    first_node = next_node_number()
    stand_ins = {id(args[i]): inputs[i] for i in fresh if i >= arguments}
    with torch.cuda.device(current), observer.watching(shelf), contextlib.ExitStack() as stack:
        if stand_ins:
            stack.enter_context(_Substitute(stand_ins))
        for state in call.states if plan.swap else ():
            stack.enter_context(state.substituted(stand_ins))
        result = call.function(*positional, **keywords)
    results, outline = outline_result(result, observer.made)
    leaves, _ = find_leaves(results.tensors, inputs, first_node)
    leaves = [leaf for leaf in leaves if not observer.made(leaf)]
    saved = shelf.take() if leaves else []
    written = {i for i, arg in enumerate(args) if arg.untyped_storage() in observer.written}
    if (
        len(results.tensors) != len(plan.facts.visible)
        or set(map(id, leaves)) != {id(inputs[i]) for i in plan.differentiable}
        or not written <= plan.facts.mutated
        or observer.cuda_outsiders()
    ):
        raise Uncapturable(Reason.SIDE_EFFECT, "the function does something else than on its last call")
    if saved_tensor_hooks() is not None and tuple(map(describe_saved, saved)) != plan.saved:
        raise Uncapturable(Reason.AUTOGRAD, "under saved-tensor hooks, a capture would save other tensors")
    tape = Tape(plan, results.tensors, inputs, shelf, recorder.for_backward()) if leaves else None
    originals = {id(given): arg for given, arg in zip(inputs, args)}
    returned = [originals[id(t)] if id(t) in originals else t.detach() for t in results.tensors]
    for i in fresh:
        inputs[i].data = inputs[i].new_empty(0)  # the tape holds these, and must not hold their memory
    places = {id(module): i for i, module in enumerate(call.parts.modules)}
    if not all(id(module) in places for module in results.modules):
        raise Uncapturable(Reason.UNSUPPORTED_VALUE, "a module as a result")
    return [*returned, (outline, [places[id(module)] for module in results.modules]), tape, *saved]


class _Substitute(TorchFunctionMode):
    """Unlike editing the modules, this reaches closures and does not show on other threads."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: self._stand_ins.get(id(t), t), (args, kwargs or {}))
        return function(*args, **kwargs)
