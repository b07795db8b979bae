"""The `autograd.Function` that AOTAutograd makes of a training graph, and the state of its backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # `retain_graph`
_transform = torch._C._functorch.peek_interpreter_stack
_is_batched = torch._C._functorch.is_legacy_batchedtensor


def defined() -> set[Any]:
    """Those not yet diverted. AOTAutograd defines one in each compile or cache hit, and returns none."""
    functions = torch.autograd.Function.__subclasses__()
    return {
        each for each in functions if hasattr(each, "_lazy_backward_info") and not hasattr(each, "diverted")
    }


def inputs_of(function: Any) -> tuple[int, set[int], set[int]]:
    """Their number, the positions that it changes, and those of parameters and buffers."""
    given = function.metadata.input_info
    written = {at for at, each in enumerate(given) if each.mutates_data or each.mutates_metadata}
    return len(given), written, set(function.metadata.static_input_indices)


def results_of(function: Any) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """What it returns, given the inputs and the results of Dynamo's graph after a run."""
    facts = function.metadata
    updated = facts.mutated_inp_runtime_indices
    kinds = [each.output_type.name for each in facts.output_info]
    views = [at for at, kind in enumerate(kinds) if kind == "alias_of_intermediate_save_as_output"]
    return lambda inputs, results: [
        *(inputs[at] for at in updated),
        *results,
        *(results[at]._base for at in views),
    ]


def divert_backward(function: Any, before: Callable[[Any], None], instead: Callable[..., Any]) -> None:
    """`instead(ctx, gradients)` serves `create_graph` and batched gradients. The others get `before(ctx)`."""
    stock, boxed = function.backward, getattr(function, "boxed_grads_call", False)
    instead = torch.compiler.disable(instead)

    def backward(ctx: Any, *given: Any) -> Any:
        if torch.is_grad_enabled() or are_batched(given[0] if boxed else given):
            return instead(ctx, given[0] if boxed else given)
        before(ctx)
        return stock(ctx, *given)

    for each in (backward, before, are_batched):  # Dynamo may still be on
        skip_code(each.__code__)
    function.backward, function.diverted = staticmethod(backward), True


def are_batched(gradients: Sequence[Any]) -> bool:
    for each in gradients:
        if each is not None and _is_batched(each):
            return True
    return _transform() is not None


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Both kinds of `vmap` refuse to draw random numbers."""
    legacy = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with torch._C._ExcludeDispatchKeyGuard(legacy), temporarily_clear_interpreter_stack():
        yield


def is_asked_for(node: Any) -> bool:
    """Whether the running backward needs the gradient that flows into this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses just the leaves that `autograd.grad` was asked for
        return True
