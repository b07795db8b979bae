"""The one keyed store for all that is remembered: in this process's memory, and on disk for later ones."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# The kinds of entry, and where each is kept. Dynamo itself holds on to a process's graphs.
ON_DISK = ("graph", "region", "kernel", "tuning")
MAX_HELD = {"kernel": 4096, "tuning": 1 << 14, "inference": 4096, "declaration": 4096}  # entries in memory

held: dict[str, dict[Any, Any]] = {kind: {} for kind in MAX_HELD}  # the least recently used first
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Memo:
    """Any thread may use it. What goes to disk has to be picklable, and its key's `repr` the same everywhere.

    The versions of cb, Python and torch are part of every key. The hardware is the caller's to add.
    """

    disk: Any = None  # a `cache.disk.Disk`

    def get(self, kind: str, key: Any) -> Any | None:
        value = held[kind].get(key) if kind in held else None
        if value is None and self.disk and kind in ON_DISK:
            value = self.disk.get(kind, key)
        _hold(kind, key, value)
        return value

    def put(self, kind: str, key: Any, value: object) -> None:
        _hold(kind, key, value)
        if self.disk and kind in ON_DISK:
            self.disk.put(kind, key, value)

    def remembered(self, kind: str, key: Any, make: Callable[[], T]) -> T:
        if (value := self.get(kind, key)) is None:
            self.put(kind, key, value := make())
        return value


def _hold(kind: str, key: Any, value: object) -> None:
    if value is not None and (entries := held.get(kind)) is not None:
        with _lock:
            entries.pop(key, None)
            entries[key] = value
            if len(entries) > MAX_HELD[kind]:
                del entries[next(iter(entries))]
