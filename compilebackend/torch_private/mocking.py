"""The insides of fake modes and of Triton's launchers, for running a custom operator's body with no data."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv

from compilebackend.torch_private.tensors import storage_id

UnsupportedOperator = fake_tensor.UnsupportedOperatorException  # Dynamo answers it by running eagerly
NEEDS_DATA = (GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException)
# A fake kernel raises these on purpose, and Dynamo knows what to do with them.
DELIBERATE = (*NEEDS_DATA, fake_tensor.DynamicOutputShapeException, TorchDynamoException)

# A dispatch mode may be running without torch functions, and `with device:` is one.
with_torch_functions = torch._C._EnableTorchFunction
without_torch_functions = torch._C.DisableTorchFunction

_LAUNCHERS = (
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.autotuner", "Autotuner"),
    ("triton.runtime.autotuner", "Heuristics"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)


class IsolatedMode(fake_tensor.FakeTensorMode):
    """It runs no real kernel. Its shape environment is its own, so a failed run leaves no guard behind."""

    def __init__(self) -> None:
        env = ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)
        super().__init__(
            shape_env=env, static_shapes=True, allow_fallback_kernels=False, allow_non_fake_inputs=True
        )
        self._allow_unsafe_data_ptr_access = False


def forbid_pointers(tensors: list[torch.Tensor], forbid: bool) -> None:
    """Makes C++ code raise where it would be handed a null pointer to read."""
    if not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):
        return  # older releases only refuse pointers that can be written through
    for tensor in tensors:
        if isinstance(tensor, fake_tensor.FakeTensor) and tensor.layout is torch.strided:
            if forbid:
                message = "cb: a fake tensor has no memory to point to"
                torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
            else:
                torch._C._clear_storage_data_ptr_access_error_msg(storage_id(tensor))


def triton_mocks(launch: Any) -> list[tuple[Any, str, Any]]:
    """Each method that launches a kernel, as a class and a name, with a mock that calls `launch`."""
    if not importlib.util.find_spec("triton"):
        return []
    compiled = importlib.import_module("triton.compiler").CompiledKernel
    classes = [getattr(sys.modules[module], name) for module, name in _LAUNCHERS if module in sys.modules]
    return [(compiled, "__getitem__", lambda kernel, grid: launch), *((c, "run", launch) for c in classes)]


def new_symbol(env: ShapeEnv, name: str, hint: int | None, is_size: bool) -> Any:
    """With no hint it depends on data."""
    if hint is not None:
        create = env.create_symbol if is_size else env.create_unspecified_symbol
        return create(int(hint), ConstantSource(name), DimDynamic.DYNAMIC)
    unknown = env.create_unbacked_symint()
    if is_size:
        torch._check(unknown >= 0)
    return unknown.node.expr


@contextlib.contextmanager
def attempt(mode: fake_tensor.FakeTensorMode) -> Iterator[None]:
    """A fake kernel that fails meanwhile leaves no trace, since its failure is either repaired or raised."""
    pending = getattr(mode.shape_env, "pending_fresh_unbacked_symbols", [])
    count, quiet = len(pending), lambda record: record.exc_info is None
    fake_tensor.log.addFilter(quiet)
    try:
        yield
    except Exception:
        del pending[count:]  # Dynamo insists on finding each of these in the results
        raise
    finally:
        fake_tensor.log.removeFilter(quiet)
