"""What an operator has registered with torch. `torch.library` can register each of these, and read none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import can_auto_functionalize
from torch._higher_order_ops.effects import has_effects
from torch._library import custom_ops, simple_registry
from torch._library import utils as library

from compilebackend.torch_private.operators import OpOverload

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "symm_mem")
_EVERY_DEVICE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_AUTOGRAD = ("Autograd", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView")
_TRACED = ("CompositeImplicitAutograd", "Functionalize", "AutocastCPU", "AutocastCUDA")

unregister = torch.library.Library._destroy
is_composite = OpOverload._can_decompose


def is_custom(op: Any) -> bool:
    """Composite operators are left out, because tracing sees the operators that they call."""
    return isinstance(op, OpOverload) and not library.is_builtin(op) and not is_composite(op)


def has_kernel(op: OpOverload, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def can_functionalize(op: OpOverload) -> bool:
    return can_auto_functionalize(op) or has_kernel(op, "Functionalize")


def declaration(op: OpOverload) -> object:
    """All that its author has told torch about it, kernels apart."""
    effects = has_effects(op), op in torch.fx.node._side_effectful_functions
    return str(op._schema), op.tags, library.get_layout_constraint_tag(op), effects


def has_traced_kernel(op: OpOverload) -> bool:
    """Whether tracing may run its author's code, the fake kernel apart, on tensors without gradients."""
    rules = simple_registry.singleton.find(op.name()).torch_dispatch_rules._data
    if rules or op.py_kernels or op.python_key_table or not torch._C._dispatch_has_kernel(op.name()):
        return True
    # Without gradients, the autograd kernel that `custom_op` installs only passes the call on.
    keys = _TRACED if custom_ops._maybe_get_opdef(op) else _TRACED + _AUTOGRAD
    return any(has_kernel(op, key) for key in keys)


def is_collective(op: OpOverload) -> bool:
    return op.namespace in _COLLECTIVES


def _has_registered_fake(op: OpOverload) -> bool:
    return simple_registry.singleton.find(op.name()).fake_impl.kernel is not None


def has_fake_kernel(op: OpOverload) -> bool:
    if library.can_generate_trivial_fake_impl(op):
        return True
    if (definition := custom_ops._maybe_get_opdef(op)) is not None:
        return definition._abstract_fn is not None
    if _has_registered_fake(op) or has_kernel(op, "Meta"):
        return True
    # torch runs a kernel for every device on meta tensors. A Python one is safer run with its effects mocked.
    return any(has_kernel(op, key) and not _is_python(op, key) for key in _EVERY_DEVICE)


def python_body(op: OpOverload, device: torch.device) -> tuple[Callable[..., Any], torch.device] | None:
    """The Python kernel that serves `device`, and the device that it expects its inputs on.

    The two devices differ only for meta inputs, which borrow another device's kernel. There is no answer for
    a C++ kernel, which would read a fake tensor's memory.
    """
    choices = [(torch._C._dispatch_key_for_device(device.type), device)] if device.type != "meta" else []
    choices += [(key, device) for key in _EVERY_DEVICE]
    if device.type == "meta":
        choices += [("CPU", torch.device("cpu")), ("CUDA", torch.device("cuda", 0))]
    for key, expected in choices:
        if not has_kernel(op, key):
            continue
        if (definition := custom_ops._maybe_get_opdef(op)) is not None:
            bodies = definition._backend_fns
            return bodies[None if key in _EVERY_DEVICE else expected.type], expected
        return (_kernel_for(op, expected.type), expected) if _is_python(op, key) else None
    return None


def python_meta_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """A kernel registered with `Library(..., "Meta")`, unless a fake kernel takes precedence."""
    return _kernel_for(op, "meta") if _is_python(op, "Meta") and not _has_registered_fake(op) else None


def _kernel_for(op: OpOverload, device_type: str) -> Callable[..., Any]:
    """Calls it directly: calling the operator would let the active modes intercept it again."""
    key = torch._C._dispatch_key_for_device(device_type)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(op, key).call_boxed, keys)


def _is_python(op: OpOverload, key: str) -> bool:
    return f"{op.name().replace('::', '/', 1)}/{key}" in torch.library._impls
