"""Torch's global state that changes what a graph compiles to. Torch keeps no list of it."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.fx.experimental._config
from torch._functorch import config

# Attributes of `torch`, or functions that are called. Not every version has them all.
_FLAGS = """
    get_default_dtype get_num_threads is_anomaly_enabled compiler.config.cache_key_tag
    are_deterministic_algorithms_enabled is_deterministic_algorithms_warn_only_enabled
    utils.deterministic.fill_uninitialized_memory fx.experimental._config.backed_size_oblivious
    backends.fp32_precision backends.cuda.matmul.fp32_precision
    backends.cudnn.conv.fp32_precision backends.cudnn.rnn.fp32_precision
    backends.mkldnn.matmul.fp32_precision backends.mkldnn.conv.fp32_precision
    backends.mkldnn.rnn.fp32_precision
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction backends.cuda.matmul.allow_fp16_accumulation
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    backends.cudnn.enabled backends.cudnn.benchmark backends.cudnn.deterministic
    backends.mkldnn.enabled backends.mkldnn.deterministic backends.cpu.get_cpu_capability
    backends.opt_einsum.enabled backends.opt_einsum.strategy backends.mha.get_fastpath_enabled
    backends.cuda.flash_sdp_enabled backends.cuda.mem_efficient_sdp_enabled backends.cuda.math_sdp_enabled
    backends.cuda.cudnn_sdp_enabled backends.cuda.fp16_bf16_reduction_math_sdp_allowed
    _C._get_sdp_priority_order _C._get_nnpack_enabled
    _inductor.config.emulate_precision_casts _inductor.config.post_grad_fusion_options
""".split()  # noqa: SIM905  AOTAutograd reads the last two, whatever the backend


def torch_flags() -> list[Any]:
    """These hold for a forward and its backward alike."""
    return [_flag(path) for path in _FLAGS]


def tracing_state() -> list[Any]:
    """What decides how AOTAutograd traces a graph."""
    kinds = torch._C._autocast_supported_devices()
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    options = {name: getattr(config, name) for name in config._config}
    return [modes, autocast, torch.get_default_device(), torch.autograd.forward_ad._current_level, options]


def _flag(path: str) -> Any:
    try:
        value = operator.attrgetter(path)(torch)
    except AttributeError:
        return None
    return value() if callable(value) else value
