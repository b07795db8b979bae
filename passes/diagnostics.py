"""Logging by topic, warnings that appear once, and the counters behind `compilebackend.stats()`."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from compilebackend.passes.context import current

IMPORTED_AT = time.time()  # a source file edited later may not be the code that is running

# These belong to the process, as `stats()` and "once" do. What belongs to a compile is in its context.
counters: Counter[str] = Counter()
skip_reasons: Counter[str] = Counter()  # why CUDA graphs were not used
seconds: Counter[str] = Counter()  # in each stage, without the stages inside it
_warned: set[object] = set()
_warned_lock = threading.Lock()
_notes: list[list[str]] = []


class CompilerWarning(UserWarning):
    """Something the user can act on; the result is still right."""


class CompilerError(RuntimeError):
    """A fault of the compiler itself."""


def topics() -> frozenset[str]:
    return current().settings.log


def log(topic: str, message: str, topics: frozenset[str] | None = None) -> None:
    """Code that runs outside a compile passes its own `topics`."""
    if topic in (current().settings.log if topics is None else topics):
        print(f"[cb {topic}] {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def timed(stage: str) -> Iterator[None]:
    start, stages = time.perf_counter(), current().stages
    stages.append(stage)
    counted = seconds.total()
    try:
        yield
    finally:
        stages.remove(stage)
    seconds[stage] += time.perf_counter() - start - (seconds.total() - counted)  # type: ignore[assignment]
    log("time", f"{stage}: {time.perf_counter() - start:.3f} s")


def warn_once(key: object, message: str) -> None:
    current().warnings.append(message)
    with _warned_lock:
        if key in _warned:
            return
        _warned.add(key)
    if _notes:
        _notes[-1].append(message)
    else:
        warnings.warn(f"cb: {message}", CompilerWarning, stacklevel=2)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """They go into the list and are not shown, whatever the filters, and even if they were given before."""
    forget_warnings()
    _notes.append([])
    try:
        yield _notes[-1]
    finally:
        _notes.pop()


def forget_warnings() -> None:
    _warned.clear()


def report_internal_error(strict: bool, origin: Any, error: Exception) -> None:
    """If it returns, the caller leaves the work at `origin` to ATen."""
    if isinstance(error, CompilerError) and strict:
        raise error
    cause = f"{type(error).__name__}: {error}".strip()
    message = f"internal error at {origin.operator}{f' ({origin.line})' if origin.line else ''}: {cause}"
    if strict:
        raise CompilerError(f"cb: {message}") from error
    advice = "That region runs as ATen calls, which is right but slower. CB_STRICT=1 raises instead."
    warn_once((origin.operator, type(error)), f"{message}\n{advice}")
