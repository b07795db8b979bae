"""The progress line, and Ctrl-C."""

import gc
import io
import signal
import sys
import threading

import pytest
import torch

from compilebackend import pipeline
from compilebackend.frontend import progress
from tests.cache.restarts import restart, store

PATIENCE_SECONDS = 60
UP_AND_ERASE = "\x1b[1A\x1b[2K"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.changed:
            super().write(text)
            self.changed.notify_all()

    def wait_for(self, text):
        with self.changed:
            assert self.changed.wait_for(lambda: text in self.getvalue(), PATIENCE_SECONDS)


@pytest.fixture
def attach(monkeypatch):
    """Called within the test, since pytest replaces `sys.stderr` after the fixtures have run."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)

    def attach(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return attach


def before_scheduling(monkeypatch, action):
    stock = pipeline.schedule
    monkeypatch.setattr(pipeline, "schedule", lambda *args: (action(), stock(*args))[1])


def is_clean():
    return not progress._line._holders and all(each.name != "cb progress" for each in threading.enumerate())


def test_a_long_compile_shows_its_stages_and_erases_them(attach, monkeypatch):
    terminal = attach(Terminal())
    slow = torch.compiler.allow_in_graph(lambda x: (terminal.wait_for("tracing Python"), x + 1)[1])
    before_scheduling(monkeypatch, lambda: terminal.wait_for("fusing"))
    restart(lambda x: slow(x), torch.randn(4))  # a backward would draw a line of its own if it is slow
    assert "cb: compiling for" in terminal.getvalue()
    assert terminal.getvalue().count("\n") == 1 and terminal.getvalue().endswith(UP_AND_ERASE) and is_clean()


def test_a_short_compile_shows_nothing(attach, monkeypatch):
    terminal = attach(Terminal())
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 3600)
    restart(lambda x: x + 1, torch.randn(4))
    assert not terminal.getvalue()


def test_a_log_file_stays_silent(attach):
    file = attach(io.StringIO())
    restart(lambda x: x + 1, torch.randn(4))
    assert not file.getvalue()


def test_the_line_gives_way_to_cb_log(attach):
    terminal = attach(Terminal())
    restart(lambda x: x + 1, torch.randn(4), options={"log": "time"})
    assert "[cb time] lower" in terminal.getvalue() and "\r" not in terminal.getvalue()


@pytest.mark.parametrize("strict", [0, 1])
def test_ctrl_c_ends_a_compile_and_leaves_nothing_behind(attach, monkeypatch, strict):
    attach(Terminal())
    thresholds, x = gc.get_threshold(), torch.randn(4)
    compiled = torch.compile(lambda x: x + 1, backend="cb", options={"strict": strict})
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_scheduling(patch, lambda: signal.raise_signal(signal.SIGINT))
            compiled(x)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert is_clean() and gc.get_threshold() == thresholds and not store().usage()
    torch.testing.assert_close(compiled(x), x + 1)
    assert store().usage()["graph"].entries == 1
