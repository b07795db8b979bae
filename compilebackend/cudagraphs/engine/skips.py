"""The reasons for running without a CUDA graph, and how they are counted, logged or raised."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from compilebackend.passes import diagnostics

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))


class Reason(enum.Enum):
    """The value is the key in `stats()["skips"]` and in docs/cuda-graphs.md."""

    HOST_WORK = "CPU work"
    SYNC = "waits for the GPU"
    DATA_DEPENDENT = "data-dependent size"
    UNSAFE_OPERATOR = "operator not known to be safe"
    CHANGING_NUMBER = "library call on a changing number"
    DEVICES = "several devices"
    UNSUPPORTED_VALUE = "unsupported argument or result"
    SIDE_EFFECT = "Python side effect"
    AUTOGRAD = "unsupported use of autograd"
    ALIASED = "mutated input shares memory"
    ALLOCATOR = "allocator without pools"
    FAILED = "capture failed"
    OUT_OF_MEMORY = "out of memory"
    FULL = "too many recordings"
    POOLS_BUSY = "all pools hold activations"
    TOO_SMALL = "too few launches"
    COPIES = "copies cost more than launches"
    NO_REPEAT = "inputs do not repeat"
    FORWARD_UNCAPTURED = "forward ran uncaptured"
    NESTED = "inside another capture or transform"


# Nothing in the function is at fault, so `strict` lets these pass.
_CIRCUMSTANCES = {Reason.NO_REPEAT, Reason.FORWARD_UNCAPTURED, Reason.NESTED}


@dataclasses.dataclass(frozen=True)
class Skip:
    reason: Reason
    detail: str = ""  # the operator and the user's line, where there are such

    def __str__(self) -> str:
        return f"{self.reason.value} ({self.detail})" if self.detail else self.reason.value


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Names the first of `frames` that is outside torch and this package, for the end of a detail."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


class CaptureError(RuntimeError):
    """Raised under `CB_CUDAGRAPHS=strict` for work that cannot be captured."""


class Uncapturable(Exception):
    """Abandons an attempt to capture; the call then runs uncaptured."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        self.skip = Skip(reason, detail)
        super().__init__(str(self.skip))


class Reporter:
    """Counts every skip of one function, and logs the first of each kind."""

    def __init__(self, name: str, strict: bool, topics: frozenset[str]) -> None:
        self._name, self._strict, self._topics = name, strict, topics
        self._logged: set[Skip] = set()

    def log(self, message: str) -> None:
        diagnostics.log("cudagraphs", f"{self._name}: {message}", self._topics)

    def skip(self, skip: Skip) -> None:
        diagnostics.skip_reasons[skip.reason.value] += 1
        if self._strict and skip.reason not in _CIRCUMSTANCES:
            raise CaptureError(f"cb cannot capture {self._name} and CB_CUDAGRAPHS is strict: {skip}")
        if self._topics and skip not in self._logged:
            self._logged.add(skip)
            self.log(f"not captured: {skip}")
