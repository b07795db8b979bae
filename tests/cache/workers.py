"""What the other processes of `test_processes` do."""

import builtins
import os
import random
import signal

import torch

import compilebackend.backend  # noqa: F401  imported once, before the processes are forked
from compilebackend import stats
from compilebackend.cache import folder as store
from compilebackend.cache import sources
from compilebackend.cpu_kernels import build  # noqa: F401

_VERSION = sources._digest()  # the same in every process, even if a file is saved meanwhile


def train(folder, scales=(2,)):
    """Compares a training step with eager's, and gives this process's counters."""
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    for scale in scales:
        torch.compiler.reset()
        fn, x = lambda x, scale=scale: (x * x * scale).sum(), torch.randn(5, 3, requires_grad=True)
        options = {"cache": 1, "cache_dir": folder, "strict": 1}
        results = [each(x) for each in (fn, torch.compile(fn, backend="cb", dynamic=False, options=options))]
        torch.testing.assert_close(*[(each, torch.autograd.grad(each, x)) for each in results])
    return stats()


def run(job, arguments, barrier, results):
    sources.version = lambda: _VERSION
    barrier.wait()
    results.put(job(*arguments))


def churn(folder, seed):
    """Writes, reads, evicts and clears a few entries whose content follows from their key."""
    small, hits = store.Folder(folder, limit=200_000), 0
    for step in range(300):
        number = (step * 7 + seed) % 16
        key, content = f"{number:064x}", random.Random(number).randbytes(20_000)
        found = small.read("kernel", key)
        assert found in (None, content)
        hits += found is not None
        small.write("kernel", key, content)
        hits += small.read("kernel", key) == content
        if step % 97 == seed:
            small.clear()
    return hits


def die_while_writing_the_graph(folder):
    class HalfWritten:
        def __init__(self, descriptor):
            self.descriptor = descriptor

        def __enter__(self):
            return self

        def __exit__(self, *details):
            pass

        def write(self, content):
            os.write(self.descriptor, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

    def replace(path, content, stock=store._replace):
        store.open = (lambda file, mode: HalfWritten(file)) if path.suffix == ".graph" else builtins.open
        stock(path, content)

    store._replace = replace
    train(folder)
