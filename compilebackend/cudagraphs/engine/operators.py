"""Which operator calls a CUDA graph cannot hold.

CUDA refuses a capture that waits, but does not notice work on the host or on a library's own streams, which a
replay would leave out. So an ATen operator that is not vetted stays out of graphs.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tag, Tensor

from compilebackend.cudagraphs.engine.skips import Reason
from compilebackend.torch_private.operators import OpOverload, by_name, name_of, schema_of
from compilebackend.torch_private.trees import tree_leaves

_INDEXING = re.compile(r"(_unsafe_)?index(_put_?)?|_index_put_impl_?")
_COLLECTIVES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"})
# Their forward returns the dropout seed on the GPU when captured, and on the CPU otherwise. They read it
# from where their own capture status says it is.
SEED_READERS = frozenset(
    {"_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward"}
)
SEED_ARGUMENTS = ("philox_seed", "philox_offset")


_TAGS = frozenset({Tag.pointwise, Tag.reduction, Tag.core, Tag.view_copy, Tag.inplace_view})
_VARIANT = re.compile(r"^_+|_(backward(_data)?|forward|functional|like)(?=_*$)|_+$")
_FAMILIES = re.compile(
    r"conv(olution|[123]d|_)|attention|(batch|layer|rms|weight)_norm|pool[123]d|pad[123]d|upsample_|softmax"
    r"|grid_(sampler|generator)|(?<!ctc)_loss|cross_entropy|embedding|rnn|_cell|fake_quantize|fft_|_window"
    r"|^(foreach|amp|new|empty|unsafe|assert|philox|sym)(_|$)|(?<!sparse)_mm(_v2)?$|^fused_(ada|sgd|dropout|sdp)"
)
_OTHERS = """
    addbmm addmm_activation addmv addr baddbmm dot vdot mv linear trilinear linalg_cross mixed_dtypes_linear
    cdist pdist dist euclidean_dist renorm trace transformer_encoder_layer_fwd transform_bias_rescale_qkv
    glu hardswish log_sigmoid prelu_kernel rrelu_with_noise floor_divide complex polar irshift masked_scale
    zero zeros ones eye linspace logspace efficientzerotensor tril_indices triu_indices
    bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson randint random
    uniform sample_dirichlet dirichlet_grad standard_gamma standard_gamma_grad
    cummax cummin cummax_helper cummin_helper cumprod logcumsumexp kthvalue median nanmedian
    bucketize searchsorted index_add index_copy index_fill index_reduce put take nonzero_static
    repeat_interleave as_strided_scatter diagonal_scatter diag_embed block_diag tril triu roll rot90 stack
    chunk_cat im2col channel_shuffle pixel_shuffle pixel_unshuffle reshape_copy
    record_stream is_same_size is_set_to has_same_storage_numel is_all_true is_any_true
"""


@functools.cache
def _is_vetted(name: str) -> bool:
    """The verdict on an operator holds for its in-place form and its backward too."""
    stem = _VARIANT.sub("", name)
    if stem in _OTHERS.split() or _FAMILIES.search(stem):
        return True
    packets = [getattr(torch.ops.aten, each, None) for each in (name, stem, f"_{stem}")]
    overloads = [getattr(packet, each) for packet in filter(None, packets) for each in packet.overloads()]
    return any(op.is_view or not _TAGS.isdisjoint(op.tags) for op in overloads)


@dataclasses.dataclass(frozen=True)
class TensorKind:
    """What `obstacle` has to know about a tensor, or about a compiled graph's buffer."""

    device: torch.device
    dtype: torch.dtype
    rank: int

    @staticmethod
    def of(tensor: Tensor) -> TensorKind:
        return TensorKind(tensor.device, tensor.dtype, tensor.dim())

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


def _operands(value: Any) -> list[TensorKind]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, TensorKind)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def written_by(op: OpOverload, arguments: Mapping[str, Any]) -> list[Tensor]:
    names = [a.name for a in schema_of(op).arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in name_of(op) and "backward" not in name_of(op) and arguments.get("training", True):
        names += ["running_mean", "running_var"]  # which most of their schemas do not admit to
    return tensors_in([arguments.get(name) for name in names])


def obstacle(op: OpOverload, arguments: dict[str, Any]) -> Reason | None:
    """For a call that involves the GPU, with a TensorKind in place of each tensor.

    A 0-d CPU operand passes: the caller answers for its value.
    """
    name = name_of(op)
    if Tag.cudagraph_unsafe in op.tags or op.namespace in _COLLECTIVES:
        return Reason.UNSAFE_OPERATOR
    if isinstance(arguments.get("generator"), torch.Generator):
        return Reason.UNSAFE_OPERATOR  # only the default generator is advanced by a replay
    if _INDEXING.fullmatch(name):
        return _indexing_obstacle(arguments)
    if "unique" in name or (Tag.dynamic_output_shape in op.tags and arguments.get("output_size") is None):
        return Reason.DATA_DEPENDENT
    if Tag.data_dependent_output in op.tags:
        return Reason.SYNC
    if op.namespace == "aten" and not _is_vetted(name):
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
    if isinstance(values, TensorKind) and values.is_cpu:
        filled = len(masks) == len(indices) == 1 and not arguments.get("accumulate")  # becomes masked_fill_
        return None if filled else Reason.HOST_WORK
    return Reason.DATA_DEPENDENT if masks else None


def call_with_seeds_placed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `SEED_READERS`, with its seed where this run of it will look."""
    arguments = by_name(op, args, kwargs)
    if arguments["dropout_p"] and not torch.cuda.is_current_stream_capturing():
        arguments |= {name: arguments[name].cpu() for name in SEED_ARGUMENTS}
    return op(**arguments)
