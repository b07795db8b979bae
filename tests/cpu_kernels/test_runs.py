"""Consecutive kernels run in one native call, with their intermediates in an arena of its own."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from compilebackend.cpu_kernels.runtime import pages
from compilebackend.cpu_kernels.runtime.runs import Run
from compilebackend.program.memory import MAX_RUN_BYTES, plan_memory, storages
from tests.checking import check
from tests.cpu_kernels.compiled import threads


def chain(x):
    for _ in range(3):
        x = x.softmax(0).softmax(1) * 9
    return x


def compiled(fn, *args):
    torch.compiler.reset()
    (region,) = check(fn, *args)
    return region


def runs(region):
    return [each for each in region.program.loadables.values() if isinstance(each, Run)]


@pytest.mark.parametrize("side", [20, 150], ids=["stack", "heap"])
def test_threads_that_share_a_run_have_arenas_of_their_own(side):
    inputs = torch.randn(4, side, side)
    region = compiled(chain, inputs[0])
    (run,) = runs(region)
    assert len(run.launches) > 1
    assert run.kinds == "tt"  # only the input and the result are tensors
    call = region.program.load()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: [call([x])[0] for _ in range(30)], inputs)
    for x, outputs in zip(inputs, results):
        assert_close(torch.stack(outputs), chain(x).expand(30, -1, -1))


def test_the_arena_reuses_memory_but_never_that_of_a_live_buffer():
    def fn(x):
        for _ in range(4):
            x = x.cumsum(0).flip(0).cumsum(1).flip(1) / 200
        return x

    (block,) = plan_memory(compiled(fn, torch.randn(30, 30)).graph)
    ranges = {b: range(at, at + b.bytes_hint) for b, at in block.arena.items()}
    assert block.arena_bytes < sum(map(len, ranges.values()))
    uses = {b: [n for n, step in enumerate(block.steps) if b in storages(step)] for b in ranges}
    for n in range(len(block.steps)):
        live = sorted((ranges[b] for b in ranges if uses[b][0] <= n <= uses[b][-1]), key=lambda r: r.start)
        assert all(a.stop <= b.start for a, b in itertools.pairwise(live))


def test_large_intermediates_are_freed_between_runs():
    region = compiled(lambda x: x.cumsum(0).flip(0).cumsum(1).flip(1).cumsum(0), torch.randint(3, (400, 400)))
    assert len(runs(region)) > 1
    assert all(run.arena_bytes <= MAX_RUN_BYTES for run in runs(region))


def test_a_fault_stops_the_run_and_leaves_it_usable():
    fn = lambda x, index: chain(chain(x)[index])
    x, index = torch.randn(20, 20), torch.arange(20)
    call = compiled(fn, x, index).program.load()
    with pytest.raises(IndexError, match="out of range"):
        call([x, index + 1])
    assert_close(call([x, index])[0], fn(x, index))


def test_other_threads_run_python_meanwhile():
    x = torch.randn(400_000, dtype=torch.float64)
    inside, seen, done = [False], [], threading.Event()

    def watch():
        while not done.is_set():
            seen.append(inside[0])
            time.sleep(1e-4)

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    (run,) = runs(compiled(lambda x: x.erfc().erfc().erfc(), x))
    kernel, out = run.load(), torch.empty_like(x)
    sys.setswitchinterval(100)  # so that only a release of the GIL lets the watcher in
    try:
        watcher.start()
        for _ in range(200):
            inside[0] = True
            kernel(x, out)
            inside[0] = False
            if any(seen):
                break
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert any(seen)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's list of threads")
def test_the_number_of_threads_is_torchs():
    x = torch.randn(2_000_000)
    call = compiled(lambda x: x.exp(), x).program.load()

    def started(count):
        """On a new thread, whose team does not exist yet."""
        torch.set_num_threads(count)
        before = set(Path("/proc/self/task").iterdir())
        call([x])
        return len(set(Path("/proc/self/task").iterdir()) - before)

    with threads(torch.get_num_threads()):
        for count in (1, 3):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(started, count).result() == count - 1


def test_the_profiler_sees_each_kernel_of_a_run():
    x = torch.randn(20, 20)
    region = compiled(chain, x)
    call = region.program.load()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (result,) = call([x])
    assert_close(result, chain(x))
    names = [event.name for event in profile.events() if event.name.startswith("cb_")]
    assert names == [kernel.name for kernel in region.kernels]


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="only Linux takes the advice")
@pytest.mark.parametrize("size", [1 << 20, 9 << 20])
def test_huge_pages_are_asked_for_only_within_a_large_tensor(size, monkeypatch):
    asked = []
    monkeypatch.setattr(pages, "_madvise", lambda: lambda *call: asked.append(call))
    tensor = pages.on_huge_pages(torch.empty(size, dtype=torch.uint8))
    assert len(asked) == (size >= pages.MIN_ADVISED_BYTES)
    for start, length, _ in asked:
        assert start % pages.HUGE_PAGE_BYTES == length % pages.HUGE_PAGE_BYTES == 0
        assert tensor.data_ptr() <= start < start + length <= tensor.data_ptr() + size


def test_the_steps_of_an_unrolled_loop_share_their_code():
    def fn(xs, h):
        for x in xs:
            h = (h.t() + x[1:]).cumsum(1).tanh()
        return h

    (run,) = runs(compiled(fn, torch.randn(6, 21, 20), torch.randn(20, 20)))
    assert len({launch.artifact.offsets for launch in run.launches}) >= 6
    assert len({launch.artifact.code for launch in run.launches}) <= 3


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's count of pages")
def test_ten_thousand_calls_leak_nothing():
    x = torch.randn(2, 9001)  # its arena and its scratch memory both come from the heap
    region = compiled(lambda x: x.softmax(1).flip(1).cumsum(1).flip(1).softmax(1), x)
    assert runs(region)[0].arena_bytes > 1 << 15
    assert any("@malloc" in artifact.source for artifact in region.artifacts.values())
    call = region.program.load()
    held = lambda: (int(Path("/proc/self/statm").read_text().split()[1]), sys.getallocatedblocks())
    with threads(1):
        call([x])
        before = held()
        for _ in range(10_000):
            call([x])
    assert all(now - then < 1000 for now, then in zip(held(), before))  # pages, and Python objects
