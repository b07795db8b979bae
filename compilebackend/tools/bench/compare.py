"""Runs contenders on one case: compiles each, checks it, and then times them all in turns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from compilebackend.frontend.progress import status_line
from compilebackend.tools.bench import meters
from compilebackend.tools.bench.accuracy import Judge
from compilebackend.tools.bench.cases import Case, Step, bytes_of
from compilebackend.tools.bench.contenders import CONTENDERS, Contender
from compilebackend.tools.bench.results import Comparison, Result
from compilebackend.torch_private import dynamo

ROUNDS = 15
ROUND_SECONDS = 0.02  # for each contender: long beside a synchronisation, short beside a machine's drift
WARM_UP_CALLS = 4  # after the first: enough to record and to replay every CUDA graph
RECOMPILE_LIMIT = 64  # each contender takes one of Dynamo's entries, and past the limit it would run eagerly
BAR_WIDTH = 24  # characters

Progress = Callable[[float, str], None]  # the share that is done, and what comes next


def compare(
    name: str,
    case: Case,
    contenders: Sequence[Contender],
    rounds: int = ROUNDS,
    dynamic: bool = False,
    progress: Progress = lambda share, text: None,
) -> Comparison:
    """All contenders share the case's tensors, and may change them."""
    device = case.device
    if device.type not in meters.COPY_BYTES:
        raise ValueError(f"cb can benchmark on cpu and cuda, and the tensors are on {device.type}")
    with (
        torch.random.fork_rng([device] * (device.type == "cuda")),
        torch.set_grad_enabled(case.trains),
        dynamo.configured(recompile_limit=RECOMPILE_LIMIT),
    ):
        progress(0, "computing the reference")
        judge = Judge(case)
        _import_dynamo()
        fused = CONTENDERS["cb:fused-rng"]
        if judge.is_random and CONTENDERS["cb"] in contenders and fused not in contenders:
            contenders = [*contenders, fused]
        results = {contender.name: Result() for contender in contenders}
        steps: dict[str, Step] = {}
        for position, contender in enumerate(contenders):
            progress(position / (len(contenders) + 1), f"compiling and checking {contender.name}")
            result = results[contender.name]
            try:
                step = _prepared(contender, case, dynamic, result)
                result.error, result.problem = judge.verdict(step, contender.has_own_random_stream)
            except Exception as error:
                result.problem = f"failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            if result.problem is None:
                steps[contender.name] = step
        least = _least_bytes(case, judge)
        del judge

        calls = [(key, step, _calls_per_round(step, device)) for key, step in steps.items()]
        for number in range(rounds):
            progress((len(contenders) + number / rounds) / (len(contenders) + 1), "timing")
            for key, step, count in calls:
                results[key].seconds.append(meters.seconds_per_call(step, count, device))
            calls = calls[1:] + calls[:1]  # each round starts with another contender
        for key, step in steps.items():  # last, since a profiler can leave launches slower
            if device.type == "cuda":
                results[key].launches = meters.gpu_launches(step, device)
            else:
                results[key].peak_bytes = bytes_of(case.tensors + step.state) + meters.cpu_memory_growth(step)
    return Comparison(name, case.kind, meters.hardware(device), results, least, meters.copy_bandwidth(device))


@functools.cache
def _import_dynamo() -> None:
    """Or the first compiler would be charged for modules that all of them load."""
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.zeros(1, device="cpu"))


def _prepared(contender: Contender, case: Case, dynamic: bool, result: Result) -> Step:
    device = case.device
    on_gpu = device.type == "cuda"
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    with contender.compiling():
        step = contender.step(case, dynamic)
        result.first_call_seconds = meters.seconds_per_call(step, 1, device)
        # A replay allocates nothing, so the peak is taken over the calls that record.
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        meters.seconds_per_call(step, WARM_UP_CALLS if on_gpu else 1, device)
    if on_gpu:
        result.peak_bytes = bytes_of(case.tensors) + torch.cuda.max_memory_allocated(device) - before
    return step


def _least_bytes(case: Case, judge: Judge) -> int | None:
    """Weights, inputs and outputs once. A backward reads as much again, and writes the gradients."""
    if case.optimizer:
        return None
    once = bytes_of(case.tensors) + judge.output_bytes
    return once + (once + judge.gradient_bytes) * case.backward


def _calls_per_round(step: Step, device: torch.device) -> int:
    calls = 1
    while (seconds := meters.seconds_per_call(step, calls, device)) * calls < ROUND_SECONDS / 4:
        calls *= 4
    return max(round(ROUND_SECONDS / seconds), 1)


@contextlib.contextmanager
def progress_bar(label: str, position: int = 0, count: int = 1) -> Iterator[Progress]:
    """For one of `count` comparisons."""

    def progress(share: float, text: str) -> None:
        done = (position + share) / count
        show(f"[{'#' * round(done * BAR_WIDTH):.<{BAR_WIDTH}}] {done:4.0%}  {label}: {text}")

    with status_line() as show:
        yield progress
