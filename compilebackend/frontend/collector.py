"""Keeps Python's garbage collector from walking the whole heap again and again while a graph is compiled."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

YOUNG_OBJECTS = 20_000  # between young collections: most of tracing's objects are gone by then
NEVER = 2**31 - 1  # young collections before a full one

_lock = threading.Lock()


@contextlib.contextmanager
def full_collections_postponed() -> Iterator[None]:
    """They find next to nothing, and took a fifth of the time on 20,000 nodes. Young ones go on."""
    if not _lock.acquire(blocking=False):  # an enclosing compile, or another thread's, has seen to it
        yield
        return
    before = gc.get_threshold()
    try:
        gc.set_threshold(before[0] and max(before[0], YOUNG_OBJECTS), before[1], NEVER)
        yield
    finally:
        gc.set_threshold(*before)
        _lock.release()
