"""Reads Inductor's options as cb's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from compilebackend.settings import Given, Settings, is_on, read_settings
from compilebackend.torch_private import inductor

# Each switch of Inductor with the setting that it stands for, and that one's value when it is off and on.
# Among those for one setting, the last that is on decides.
_EQUIVALENTS = {
    "triton.cudagraphs": ("cudagraphs", "0", "1"),
    "triton.cudagraph_or_error": ("cudagraphs", None, "strict"),
    "max_autotune": ("autotune", "0", "1"),
    "max_autotune_gemm": ("autotune", "0", "1"),
    "max_autotune_pointwise": ("autotune", "0", "1"),
    "coordinate_descent_tuning": ("autotune", "0", "1"),
    "freezing": ("freeze", "0", "1"),
    "fallback_random": ("rng", "fused", "eager"),
    "fx_graph_cache": ("cache", "0", "1"),
    "force_disable_caches": ("cache", None, "0"),
}


def settings_for(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Settings, list[str]]:
    """With the options of Inductor that mean nothing to cb. The others count as a mode does."""
    own = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    theirs = {key: own.pop(key) for key in [*own] if key not in vars(Settings()) and inductor.has_option(key)}
    implied: Given = {}
    for key, (setting, off, on) in _EQUIVALENTS.items():
        if (value := theirs.pop(key, None)) is None:
            continue
        if is_on(f"option {key}", value):
            implied[setting] = f"option {key}", on
        elif off:
            implied.setdefault(setting, (f"option {key}", off))
    return read_settings(mode, own, implied), [*theirs]
