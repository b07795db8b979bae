"""What native kernels need: torch's own library, its profiler, and LLVM without llvmlite's lock."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.autograd import profiler

# A lookup in it goes on to the libraries that it depends on, such as torch's OpenMP and CUDA runtimes.
library = ctypes.CDLL(torch._C.__file__)

# A range in a profile. The public `record_function` is an operator, which takes longer than many kernels.
named_range = torch._C._profiler._RecordFunctionFast
# `profiling[IS_ON]` costs no call, which matters to a kernel of a microsecond.
profiling, IS_ON = vars(profiler), "_is_profiler_enabled"


def unlocked(function: Any) -> Any:
    """llvmlite takes one lock around every call, for the sake of a global context that cb does not use."""
    return getattr(function, "_cfn", function)
