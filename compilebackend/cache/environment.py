"""What changes the compiled code apart from the graph: settings, torch's flags and the hardware."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.cache import sources
from compilebackend.settings import Settings
from compilebackend.torch_private.flags import torch_flags

_SETTINGS_WITHOUT_EFFECT = ("cache", "cache_dir", "log", "dump", "keep_inputs")
# Variables that steer Triton's compiler, or torch's choice among its libraries.
_VARIABLES = re.compile(
    "TRITON_|DISABLE_LLVM|PTXAS_|ATEN_|ONEDNN_|DNNL_|MKL_ENABLE|"
    "TORCH_CUDNN|TORCH_LINEAR|TORCH_ALLOW_TF32|PYTORCH_MIOPEN"
)
_PLACES = ("_DIR", "_HOME")  # where files are does not change the code


def flags(settings: Settings) -> list[Any]:
    """These hold for a forward and its backward alike."""
    return [{k: v for k, v in vars(settings).items() if k not in _SETTINGS_WITHOUT_EFFECT}, torch_flags()]


def described(settings: Settings, devices: Sequence[str]) -> dict[str, str]:
    """All that a shipped program takes for granted, under the names that a warning gives."""
    chosen, of_torch = flags(dataclasses.replace(settings, strict=False))
    current = torch.cuda.current_device() if any(each.startswith("cuda") for each in devices) else None
    return {
        "the version of cb, torch or Python": str(sources.version()),
        "the processor or GPU": repr([current, *(hardware(torch.device(each)) for each in devices)]),
        "cb's settings": repr(chosen),
        "torch's flags": hashlib.sha256(ascii([of_torch, variables()]).encode()).hexdigest(),
    }


def variables() -> list[tuple[str, str]]:
    return sorted((k, v) for k, v in os.environ.items() if _VARIABLES.match(k) and not k.endswith(_PLACES))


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
