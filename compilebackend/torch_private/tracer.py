"""The trace that AOTAutograd has in progress: its graph, and the layers around each of its tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.proxy_tensor import get_proxy_mode, track_tensor
from torch.utils._python_dispatch import _disable_current_modes

fake_inside = from_fun  # which first traces the writes that a view has yet to catch up with


def traced_graph() -> Graph | None:
    """None during the first run, from which AOTAutograd only learns about inputs and results."""
    return mode.tracer.graph if (mode := get_proxy_mode()) else None


def _slot(fake: torch.Tensor) -> Any:
    return mode.tracer.tensor_tracker.get(fake) if (mode := get_proxy_mode()) else None


def node_of(fake: torch.Tensor) -> Node | None:
    return slot.proxy.node if (slot := _slot(fake)) else None


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Not in a subclass or a transform, and not a constant, whose values a trace may have read."""
    if type(tensor) is not FunctionalTensor or type(fake := fake_inside(tensor)) is not FakeTensor:
        return False
    if fake.constant is not None or fake.is_conj() or fake.is_neg() or tensor._is_zerotensor():
        return False
    return get_proxy_mode() is None or ((slot := _slot(fake)) is not None and slot.constant is None)


def as_traced(fake: torch.Tensor, node: Node | None) -> torch.Tensor:
    """What the traced function would hold, had `node` just given `fake`."""
    if node is not None and (mode := get_proxy_mode()):
        track_tensor(fake, Proxy(node, mode.tracer), constant=None, tracer=mode.tracer)
    return FunctionalTensor.to_functional(fake)


@contextlib.contextmanager
def making_fakes(mode: Any) -> Iterator[None]:
    """For `fake_like`. No mode sees its operators, or its arithmetic on sizes."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C.DisableTorchFunction(), torch.no_grad():  # noqa: SIM117
        with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
            yield


def fake_like(fake: Any, base: torch.Tensor | None) -> torch.Tensor:
    """With its layout, in the memory of `base` or else in its own."""
    if base is None:
        meta = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
    else:
        meta = base.as_strided(fake.shape, fake.stride(), fake.storage_offset())
    return FakeTensor(fake.fake_mode, meta, fake.fake_device)


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def keep_source_lines(results: Sequence[torch.Tensor]) -> None:
    """The nodes of their backward will get the lines of the forward."""
    setup_stacktrace_preservation_hooks([each.grad_fn for each in results if each.grad_fn is not None])
