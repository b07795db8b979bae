"""Identifies the code that is running: cb's own source, Python and torch."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
import time
from pathlib import Path

import torch

from compilebackend.passes import diagnostics

# An editable install keeps these in separate folders.
_PACKAGES = tuple(f"compilebackend{name}" for name in ("", ".passes", ".cpu_kernels", ".triton_kernels"))
_SUFFIXES = (".py", ".pyc")


def version() -> str | None:
    """None once a file has changed under this process, whose results then belong to no version."""
    try:
        digest, now = _digest(), time.time()
        edited = any(diagnostics.IMPORTED_AT < os.stat(path).st_mtime <= now for path in _files().values())
    except OSError:
        return None
    return None if edited or not _files() else digest


@functools.cache
def _files() -> dict[str, str]:
    """Paths, by names that do not depend on where cb is installed."""
    found: dict[str, str] = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            for folder, children, names in os.walk(root):
                children[:] = [child for child in children if child != "__pycache__"]
                module = ".".join((package, *Path(folder).relative_to(root).parts))
                found |= {f"{module}/{n}": os.path.join(folder, n) for n in names if n.endswith(_SUFFIXES)}
    return dict(sorted(found.items()))


@functools.cache
def _digest() -> str:
    facts: list[object] = [sys.implementation.cache_tag, torch.__version__, torch.version.git_version]
    facts += [(name, hashlib.sha256(Path(path).read_bytes()).digest()) for name, path in _files().items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
