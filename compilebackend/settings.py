"""The settings: each is an environment variable and a key of `torch.compile`'s `options`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

TOPICS = ("time", "fusion", "fallback", "fakes", "cudagraphs", "cache", "autotune", "code")
MODES: dict[str, dict[str, str]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cudagraphs": "1"},
    "max-autotune": {"cudagraphs": "1", "autotune": "1"},
    "max-autotune-no-cudagraphs": {"cudagraphs": "0", "autotune": "1"},
}
_CHOICES = {"cudagraphs": ("auto", "1", "0", "strict"), "rng": ("eager", "fused")}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The type of a field's default says how its value is read."""

    cudagraphs: str = "auto"
    cudagraphs_max: int = 16
    infer_fakes: bool = True
    rng: str = "eager"
    freeze: bool = False
    autotune: bool = False
    verify: bool = False
    strict: bool = False
    cache: bool = True
    cache_dir: Path | None = None
    log: frozenset[str] = frozenset()
    dump: Path | None = None


def read_settings(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Settings:
    """`options` win over the environment, which wins over `mode`, so that it can switch graphs off."""
    keys = vars(Settings())
    if (mode or "default") not in MODES:
        raise ValueError(f"cb has no mode {mode!r}; valid modes are {', '.join(MODES)}")
    given: dict[str, tuple[str, Any]] = {key: (key, value) for key, value in MODES[mode or "default"].items()}
    for key in keys:
        if value := os.environ.get(variable := f"CB_{key.upper()}"):
            given[key] = variable, value
    for key, value in (options or {}).items():
        if key not in keys:
            raise ValueError(f"cb has no option {key!r}; valid options are {', '.join(keys)}")
        given[key] = f"option {key}", value
    return Settings(**{key: _parsed(key, name, value) for key, (name, value) in given.items()})


def _parsed(key: str, name: str, value: Any) -> Any:
    def require(holds: bool, valid: str) -> None:
        if not holds:
            raise ValueError(f"cb cannot use {name}={value!r}: {valid}")

    default = getattr(Settings, key)
    if default is None:
        require(
            value is None or isinstance(value, (str, os.PathLike)), "a valid value is the path of a folder"
        )
        return Path(value).expanduser() if value else None
    if type(default) is int:
        require(str(value).isdecimal(), "valid values are the whole numbers from 0")
        return int(value)
    if type(default) is frozenset:
        words = value if isinstance(value, (list, tuple, set, frozenset)) else str(value).split(",")
        chosen, listed = {str(word).strip() for word in words} - {""}, ", ".join(TOPICS)
        require(chosen <= {*TOPICS, "all"}, f"valid values are all, or a comma-separated list of {listed}")
        return frozenset(TOPICS if "all" in chosen else chosen)
    text, choices = str(int(value) if isinstance(value, bool) else value), _CHOICES.get(key, ("0", "1"))
    require(text in choices, f"valid values are {', '.join(choices)}")
    return text if key in _CHOICES else text == "1"
