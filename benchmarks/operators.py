"""Times each operator of PyTorch's OpInfo database beside eager, on the CPU, and names those that are slower.

python -m benchmarks.operators [NAME ...] [--dtypes float32 bfloat16 float64] [--shard 0/8]

The database's samples are tiny, so each is repeated along its dimensions to a realistic size. A sample that
eager then refuses, or that cb leaves to ATen, is not timed. It needs `expecttest` and `hypothesis`.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import math
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from compilebackend import pipeline
from tests.opinfo.runner import Sweep, operators

ELEMENTS = 1 << 22  # of the first operand: with fewer, a memory-bound call is a third Dynamo's own cost
LIMIT = 1.3  # times eager's time
NEGLIGIBLE = 30e-6  # seconds: such a call is mostly Dynamo's guards
SAMPLES = 12  # that are tried, the largest first
ROUNDS, ROUND_SECONDS = 5, 0.005
MAX_GROWTH = 16  # times the elements asked for, in any operand or result
MAX_BYTES = 8 << 30  # a sample whose result is far larger than its operands then fails, and is passed over
FATAL = ("linalg.eig", "linalg.eigvals")  # on repeated rows, eager corrupts the heap. Neither is generated.
TRIAL_SHARE, TRIAL_SECONDS = 64, 0.02  # an operator that is this slow on a share of the elements gets no more


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _enlarged(call: Any, dims: slice, elements: int, channels_last: bool) -> Any:
    """Wherever an extent of the first operand's `dims` occurs, in any operand, it grows alike."""
    first = _tensors(call)[0]
    grown = {extent for extent in first.shape[dims] if extent > 1}
    count = sum(extent in grown for extent in first.shape)
    factor = math.ceil((elements / first.numel()) ** (1 / count))

    def larger(x: torch.Tensor) -> torch.Tensor:
        repeats = [factor if extent in grown else 1 for extent in x.shape]
        if x.numel() * math.prod(repeats) > MAX_GROWTH * elements:
            raise OverflowError
        large = x.detach().repeat(repeats)
        if channels_last and x.dim() == 4:
            large = large.contiguous(memory_format=torch.channels_last)
        return large.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, larger, call)


def _calls(op: Any, sweep: Sweep, elements: int, channels_last: bool) -> Iterator[Any]:
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", sweep.dtype, requires_grad=sweep.grad)
    calls = [((each.input, *each.args), each.kwargs) for each in samples]
    calls = [call for call in calls if any(x.numel() > 1 for x in _tensors(call)[:1])]
    calls = [call for call in calls if not channels_last or _tensors(call)[0].dim() == 4]
    for call in sorted(calls, key=lambda call: -_tensors(call)[0].numel())[:SAMPLES]:
        for dims in (slice(None), slice(1)):
            with contextlib.suppress(Exception):
                yield _enlarged(call, dims, elements, channels_last)


def _step(fn: Callable[..., Any], call: Any) -> Callable[[], Any]:
    leaves = [x for x in _tensors(call) if x.requires_grad]
    seeds: list[torch.Tensor] = []

    def step() -> Any:
        results = fn(*call[0], **call[1])
        if leaves and (roots := [x for x in _tensors(results) if x.requires_grad]):
            seeds[:] = seeds or map(torch.ones_like, roots)
            torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        return results

    return step


def _seconds(step: Callable[[], Any], calls: int = 1) -> float:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(calls):
        step()
    return (clock() - start) / calls


def _affordable(op: Any, sweep: Sweep, elements: int, channels_last: bool) -> int:
    """The work of some, such as `bilinear`, grows much faster than their first operand."""
    for call in _calls(op, sweep, few := max(elements // TRIAL_SHARE, 1), channels_last):
        with contextlib.suppress(Exception):
            return few if min(_seconds(_step(op.op, call)) for _ in range(2)) > TRIAL_SECONDS else elements
    return elements


def compare(op: Any, sweep: Sweep, elements: int, channels_last: bool) -> tuple[float, float] | None:
    """cb's time over eager's, and eager's seconds. None if there is nothing to time."""
    for call in _calls(op, sweep, _affordable(op, sweep, elements, channels_last), channels_last):
        try:
            results = (eager := _step(op.op, call))()
        except Exception:
            continue
        if any(x.numel() > MAX_GROWTH * elements for x in _tensors(results)):
            continue
        torch.compiler.reset()
        with pipeline.observing() as seen:
            (compiled := _step(torch.compile(lambda *a, **k: op.op(*a, **k), backend="cb"), call))()
        if any(each.fallbacks for each in seen) or not any(each.kernels for each in seen):
            return None
        calls = math.ceil(ROUND_SECONDS / max(_seconds(eager), NEGLIGIBLE))
        rounds = [(_seconds(compiled, calls), _seconds(eager, calls)) for _ in range(ROUNDS)]
        return statistics.median(a / b for a, b in rounds), statistics.median(b for _, b in rounds)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float64"])
    parser.add_argument(
        "--passes", nargs="+", default=["forward", "backward"], choices=["forward", "backward"]
    )
    parser.add_argument("--elements", type=int, default=ELEMENTS)
    parser.add_argument("--shard", default="0/1")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    shard, shards = map(int, options.shard.split("/"))
    timed, slow = 0, []
    for dtype, passes in itertools.product(options.dtypes, options.passes):
        sweep = Sweep(getattr(torch, dtype), grad=passes == "backward")
        for op, last in itertools.product(operators(sweep, options.names)[shard::shards], (False, True)):
            if op.name not in FATAL and (found := compare(op, sweep, options.elements, last)):
                case = f"{op.full_name} {dtype} {passes}{' channels-last' * last}"
                print(f"{case:72} {found[0]:6.2f}x eager's {found[1] * 1e3:8.3f} ms", flush=True)
                timed += 1
                slow += [case] * (found[0] > LIMIT and found[1] > NEGLIGIBLE)
    print(f"{len(slow)} of {timed} take over {LIMIT}x eager's time", *slow, sep="\n  ")
    sys.exit(bool(slow) or not timed)


if __name__ == "__main__":
    main()
