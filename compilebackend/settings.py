"""The settings: each is an environment variable and a key of `torch.compile`'s `options`."""

from __future__ import annotations

import dataclasses
import os
import re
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
_SWITCH = {
    **dict.fromkeys(("1", "true", "on", "yes", "y"), "1"),
    **dict.fromkeys(("0", "false", "off", "no", "n", "none"), "0"),
}

Given = dict[str, tuple[str, Any]]  # for each setting, the name that it was given under and its value


@dataclasses.dataclass(frozen=True)
class Settings:
    """The type of a field's default says how its value is read."""

    cudagraphs: str = "auto"
    cudagraphs_max: int = 16
    infer_fakes: bool = True
    rng: str = "eager"
    freeze: bool = False
    batch_invariant: bool = False
    keep_inputs: bool = False
    autotune: bool = False
    verify: bool = False
    strict: bool = False
    cache: bool = True
    cache_dir: Path | None = None
    log: frozenset[str] = frozenset()
    dump: Path | None = None


def read_settings(
    mode: str | None = None, options: Mapping[str, Any] | None = None, implied: Given | None = None
) -> Settings:
    """`options` win over the environment, which wins over the rest, so that it can switch graphs off."""
    keys = vars(Settings())
    if (mode or "default") not in MODES:
        raise ValueError(f"cb has no mode {mode!r}; valid modes are {', '.join(MODES)}")
    given: Given = {key: (key, value) for key, value in MODES[mode or "default"].items()} | (implied or {})
    for key in keys:
        if _word(value := os.environ.get(variable := f"CB_{key.upper()}", "")):
            given[key] = variable, value
    for key, value in (options or {}).items():
        if key not in keys:
            raise ValueError(f"cb has no option {key!r}; valid options are {', '.join(keys)}")
        if _word(value) and (value is not None or getattr(Settings, key) is None):
            given[key] = f"option {key}", value
    return Settings(**{key: _parsed(key, name, value) for key, (name, value) in given.items()})


def is_on(name: str, value: Any) -> bool:
    return _choice(name, value, ("0", "1")) == "1"


def _parsed(key: str, name: str, value: Any) -> Any:
    default, switch = getattr(Settings, key), _SWITCH.get(_word(value))
    if default is None:
        if switch == "0" and not isinstance(value, Path):
            return None
        if not isinstance(value, (str, os.PathLike)) or (switch and not isinstance(value, Path)):
            raise _invalid(name, value, "the path of a folder, such as ./cb, or 0")
        return Path(_bare(value) if isinstance(value, str) else value).expanduser()
    if type(default) is int:
        if not _word(value).isdecimal():
            raise _invalid(name, value, "the whole numbers from 0")
        return int(_word(value))
    if type(default) is frozenset:
        listed = ",".join(map(str, value)) if isinstance(value, (list, tuple, set, frozenset)) else value
        chosen = set() if switch == "0" else {*re.findall(r"[^,;\s]+", _word(listed))}
        if switch == "1" or "all" in chosen:
            chosen = chosen - {"all", _word(value)} | {*TOPICS}
        if not chosen <= {*TOPICS}:
            raise _invalid(name, value, f"all, or a comma-separated list of {', '.join(TOPICS)}")
        return frozenset(chosen)
    return _choice(name, value, _CHOICES[key]) if key in _CHOICES else is_on(name, value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if (word := _SWITCH.get(_word(value), _word(value))) not in choices:
        raise _invalid(name, value, ", ".join(choices))
    return word


def _bare(text: str) -> str:
    """Without the quotes that `set` on Windows and Docker's `--env-file` pass on."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _word(value: Any) -> str:
    return _bare(str(value)).lower()


def _invalid(name: str, value: Any, valid: str) -> ValueError:
    return ValueError(f"cb cannot use {name}={value!r}: valid values are {valid}")
