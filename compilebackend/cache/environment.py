"""What changes the compiled code apart from the graph: settings, torch's flags and the hardware."""

from __future__ import annotations

import dataclasses
import importlib.util
import operator
import os
from typing import Any

import torch
import torch.fx.experimental._config
from torch._functorch import config as aot_config

from compilebackend.settings import Settings

_SETTINGS_WITHOUT_EFFECT = ("cache", "cache_dir", "log", "dump")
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
# Variables that steer Triton's compiler, or torch's choice among its libraries.
_VARIABLES: tuple[str, ...] = (
    "TRITON_",
    "DISABLE_LLVM",
    "PTXAS_",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "MKL_ENABLE",
    "TORCH_CUDNN",
)
_VARIABLES += ("TORCH_LINEAR", "TORCH_ALLOW_TF32", "PYTORCH_MIOPEN")
_PLACES = ("_DIR", "_HOME")  # where files are does not change the code


def flags(settings: Settings) -> list[Any]:
    """These hold for a forward and its backward alike."""
    chosen = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _SETTINGS_WITHOUT_EFFECT}
    return [chosen, [_flag(path) for path in _FLAGS]]


def variables() -> list[tuple[str, str]]:
    named = ((name, value) for name, value in os.environ.items() if name.startswith(_VARIABLES))
    return sorted((name, value) for name, value in named if not name.endswith(_PLACES))


def tracing_state() -> list[Any]:
    """What decides how AOTAutograd traces a graph."""
    kinds = torch._C._autocast_supported_devices()
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    options = {name: getattr(aot_config, name) for name in aot_config._config}
    return [modes, autocast, torch.get_default_device(), torch.autograd.forward_ad._current_level, options]


def hardware(device: torch.device) -> object:
    """With the version of the compiler that serves it."""
    if device.type == "cpu" and importlib.util.find_spec("llvmlite"):
        from compilebackend.cpu_kernels.llvm.host import host_key

        return host_key()
    if device.type != "cuda":
        return None
    facts = torch.cuda.get_device_properties(device)
    model = facts.name, facts.major, facts.minor, facts.multi_processor_count
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None
    return model, triton, torch.version.cuda, torch.version.hip


def _flag(path: str) -> Any:
    try:
        value = operator.attrgetter(path)(torch)
    except AttributeError:
        return None
    return value() if callable(value) else value
