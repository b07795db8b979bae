"""Which operator calls a CUDA graph cannot hold."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor

from compilebackend.cudagraphs.engine.skips import Reason
from compilebackend.cudagraphs.engine.vetted import is_vetted
from compilebackend.torch_private.operators import OpOverload, name_of, schema_of
from compilebackend.torch_private.trees import tree_leaves

_PUTS = frozenset({"index_put", "index_put_", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put"})
_GATHERS = frozenset({"index", "_unsafe_index"})
_COLLECTIVES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"})
# Their forward returns the dropout seed on the GPU when captured, and on the CPU otherwise. They read it
# from where their own capture status says it is.
SEED_READERS = frozenset(
    {"_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward"}
)
SEED_ARGUMENTS = ("philox_seed", "philox_offset")


@dataclasses.dataclass(frozen=True)
class Operand:
    """What `obstacle` has to know about a tensor, or about a compiled graph's buffer."""

    device: torch.device
    dtype: torch.dtype
    rank: int

    @staticmethod
    def of(tensor: Tensor) -> Operand:
        return Operand(tensor.device, tensor.dtype, tensor.dim())

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


def _operands(value: Any) -> list[Operand]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Operand)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in schema_of(op).arguments), args)), **kwargs}


def written_by(op: OpOverload, arguments: Mapping[str, Any]) -> list[Tensor]:
    names = [a.name for a in schema_of(op).arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in name_of(op) and "backward" not in name_of(op) and arguments.get("training", True):
        names += ["running_mean", "running_var"]  # which most of their schemas do not admit to
    return tensors_in([arguments.get(name) for name in names])


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether its only kernel calls other operators."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CUDA", "CPU")
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    implicit, *others = (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return implicit and not any(others)


def obstacle(op: OpOverload, arguments: dict[str, Any]) -> Reason | None:
    """For a call that involves the GPU, with an Operand in place of each tensor.

    A 0-d CPU operand passes: the caller answers for its value.
    """
    name = name_of(op)
    if Tag.cudagraph_unsafe in op.tags or op.namespace in _COLLECTIVES:
        return Reason.UNSAFE_OPERATOR
    if isinstance(arguments.get("generator"), torch.Generator):
        return Reason.UNSAFE_OPERATOR  # only the default generator is advanced by a replay
    if name in _PUTS or name in _GATHERS:
        return _indexing_obstacle(arguments)
    if "unique" in name or (Tag.dynamic_output_shape in op.tags and arguments.get("output_size") is None):
        return Reason.DATA_DEPENDENT
    if Tag.data_dependent_output in op.tags:
        return Reason.SYNC
    if op.namespace == "aten" and not is_vetted(name):
        return Reason.SYNC if "linalg" in name else Reason.UNSAFE_OPERATOR
    copies = name in ("copy", "copy_", "_to_copy")
    devices = {each.device for each in _operands(arguments) if each.rank or not each.is_cpu or copies}
    target = arguments.get("device")
    if isinstance(target, torch.device) and (target.index is not None or target.type != "cuda"):
        devices.add(target)
    if any(device.type != "cuda" for device in devices):
        return Reason.HOST_WORK
    return Reason.DEVICES if len(devices) > 1 else None


def _indexing_obstacle(arguments: Mapping[str, Any]) -> Reason | None:
    indices, values = _operands(arguments["indices"]), arguments.get("values")
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if any(operand.is_cpu for operand in (arguments["self"], *indices)):
        return Reason.HOST_WORK
    if isinstance(values, Operand) and values.is_cpu:
        filled = len(masks) == len(indices) == 1 and not arguments.get("accumulate")  # becomes masked_fill_
        return None if filled else Reason.HOST_WORK
    return Reason.DATA_DEPENDENT if masks else None


def call_with_seeds_placed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `SEED_READERS`, with its seed where this run of it will look."""
    arguments = named_arguments(op, args, kwargs)
    if arguments["dropout_p"] and not torch.cuda.is_current_stream_capturing():
        arguments |= {name: arguments[name].cpu() for name in SEED_ARGUMENTS}
    return op(**arguments)
