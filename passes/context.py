"""What one compile carries along: its settings, its memo, the stages that it is in and what it warned of."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from compilebackend.passes.memo import Memo
from compilebackend.settings import Settings

_active: contextvars.ContextVar[Context] = contextvars.ContextVar("context")


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    settings: Settings = dataclasses.field(default_factory=Settings)
    memo: Memo = dataclasses.field(default_factory=Memo)
    stages: list[str] = dataclasses.field(default_factory=list)  # innermost last
    warnings: list[str] = dataclasses.field(default_factory=list)  # also those that were not shown again

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def current() -> Context:
    """That of this thread's compile, for code that torch or a table of rules calls with no room for it.

    Outside a compile it is a new one, which logs nothing and has no disk.
    """
    return _active.get(None) or Context()
