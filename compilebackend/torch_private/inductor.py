"""Inductor's place in `torch.compile`, and the names of its options. Nothing here runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def has_option(key: str) -> bool:
    from torch._inductor import config

    return key in config._config


def serve_with(find_backend: Callable[[], Any]) -> None:
    """For the life of the process. It also reaches those who have imported `torch.compile` by name."""

    class Replaced(torch._TorchCompileInductorWrapper):  # a class, since torch passes it to `isinstance`
        def __new__(cls, mode: Any, options: Any, dynamic: Any, *name: Any) -> Any:
            return torch._TorchCompileWrapper(find_backend(), mode, options, dynamic)

    torch._TorchCompileInductorWrapper = Replaced
