"""The ATen operators known to do nothing but queue work on the current stream.

CUDA refuses a capture that waits, but does not notice work on the host or on a library's own streams, which a
replay would leave out. So an operator that is not known stays out of graphs.
"""

from __future__ import annotations

import functools
import re

import torch
from torch import Tag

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
def is_vetted(name: str) -> bool:
    """The verdict on an operator holds for its in-place form and its backward too."""
    stem = _VARIANT.sub("", name)
    if stem in _OTHERS.split() or _FAMILIES.search(stem):
        return True
    packets = [getattr(torch.ops.aten, each, None) for each in (name, stem, f"_{stem}")]
    overloads = [getattr(packet, each) for packet in filter(None, packets) for each in packet.overloads()]
    return any(op.is_view or not _TAGS.isdisjoint(op.tags) for op in overloads)
