"""Shows on a terminal that a long compile is under way, and at which stage."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from compilebackend.passes.context import Context
from compilebackend.settings import Settings
from compilebackend.torch_private.dynamo import after_each_frame

PATIENCE_SECONDS = 3.0  # a shorter compile shows nothing
REFRESH_SECONDS = 0.25
PAUSE_SECONDS = 1.0  # compiles this close together, as at graph breaks, are one wait to the user

_ACTIVITIES = {
    "backend": "tracing to ATen",
    "lower": "lowering",
    "schedule": "fusing",
    "build": "building kernels",
    "write": "writing the program",
    "load": "loading",
}


def _is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # it is missing or closed
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], object]]:
    """Yields a function that rewrites one line of a terminal, which is erased at the end."""
    if not _is_terminal():
        yield lambda text: None
        return
    from rich import console, control, live, text

    terminal = console.Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
    with live.Live(
        console=terminal, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as line:
        terminal.show_cursor()  # a process that gets killed would leave it hidden

        def show(words: str) -> None:
            line.update(text.Text(words, no_wrap=True, overflow="crop"), refresh=True)
            terminal.control(control.Control.move_to_column(0))  # so that a warning starts on the left

        yield show


class _Line:
    """Drawn by a thread of its own, which lives only while some compile holds the line."""

    def __init__(self) -> None:
        self._lock, self._finished = threading.Lock(), threading.Event()
        self._holders: dict[object, Context] = {}
        self._began = self._ended = float("-inf")

    def hold(self, holder: object, context: Context) -> None:
        if context.settings.log or not _is_terminal():
            return
        with self._lock:
            if not self._holders:
                if time.monotonic() - self._ended > PAUSE_SECONDS:
                    self._began = time.monotonic()
                self._finished.clear()
                self._painter = threading.Thread(target=self._paint, name="cb progress", daemon=True)
                self._painter.start()
            self._holders[holder] = context

    def release(self, holder: object) -> None:
        with self._lock:
            if self._holders.pop(holder, None) and not self._holders:
                self._ended = time.monotonic()
                self._finished.set()
                self._painter.join()

    def _paint(self) -> None:
        if self._finished.wait(max(self._began + PATIENCE_SECONDS - time.monotonic(), REFRESH_SECONDS)):
            return
        # The terminal may go away, and a checkout that is not installed may lack rich.
        with contextlib.suppress(OSError, ValueError, ImportError), status_line() as show:
            while not self._finished.wait(REFRESH_SECONDS):
                stages = [stage for context in [*self._holders.values()] for stage in context.stages]
                stage = stages[-1] if stages else "tracing Python"
                elapsed = time.monotonic() - self._began
                show(f"cb: compiling for {elapsed:.0f} s, {_ACTIVITIES.get(stage, stage)}")


_line = _Line()


@contextlib.contextmanager
def showing(context: Context) -> Iterator[None]:
    try:
        _line.hold(context, context)
        yield
    finally:
        _line.release(context)


def show_while_dynamo_traces(settings: Settings) -> None:
    """Which takes longer than all that follows it. Call it from within the trace."""
    if _is_terminal():
        after_each_frame(_dynamo_finished)
        _line.hold(_dynamo_finished, Context(settings))


def _dynamo_finished(details: object) -> None:
    _line.release(_dynamo_finished)
