"""Turns kernels into object code, once for each distinct one."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from compilebackend.cpu_kernels.emit.kernel import emit
from compilebackend.cpu_kernels.llvm.host import Host, host_key, object_code, this_host
from compilebackend.cpu_kernels.plan.planner import plan
from compilebackend.cpu_kernels.runtime.runs import Artifact
from compilebackend.passes import context, diagnostics
from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Store
from compilebackend.passes.ir.values import Expr

MAX_WORKERS = 6  # LLVM takes about five times as long as printing, which one thread does

_ARGUMENTS = ("pointers", "symbols", "scalars")


def build(kernels: Sequence[Kernel], host: Host | None = None) -> list[Artifact]:
    """For a `Run`. Kernels that differ only in where they start share code, as an unrolled loop's do."""
    rebased = [_rebased(kernel) for kernel in kernels]
    artifacts = build_as_given([kernel for kernel, _ in rebased], host)
    return [dataclasses.replace(each, offsets=offsets) for each, (_, offsets) in zip(artifacts, rebased)]


def _rebased(kernel: Kernel) -> tuple[Kernel, tuple[int, ...]]:
    """With the first access through each pointer at offset 0, and the bytes that this moves each pointer."""
    (nest,) = kernel.nests
    starts: dict[int, int] = {}
    accesses: list[Expr | Store] = [*nest.loads, *nest.stores]
    for access in accesses:
        offset = access.index.offset
        starts.setdefault(kernel.pointer(access.buffer), offset if isinstance(offset, int) else 0)
    if not any(starts.values()):
        return kernel, ()

    def moved(access: Expr | Store) -> Index:
        return access.index - starts[kernel.pointer(access.buffer)]

    nest = nest.visited(lambda v: values.access("load", v.buffer, moved(v), v.mask) if v.op == "load" else v)
    stores = tuple(dataclasses.replace(store, index=moved(store)) for store in nest.stores)
    rebased = Kernel((dataclasses.replace(nest, stores=stores),))
    # Rewriting simplifies too, which could drop an argument.
    if any(list(getattr(rebased, part)) != list(getattr(kernel, part)) for part in _ARGUMENTS):
        return kernel, ()
    return rebased, tuple(starts[at] * dtype.itemsize for (_, dtype), at in kernel.pointers.items())


def build_as_given(kernels: Sequence[Kernel], host: Host | None = None) -> list[Artifact]:
    host, memo = host or this_host(), context.current().memo
    distinct = {kernel.text: kernel for kernel in kernels}
    found: dict[str, Any] = {text: memo.get("kernel", (host_key(host), text)) for text in distinct}
    missing = [kernel for text, kernel in distinct.items() if found[text] is None]
    for kernel, artifact in zip(missing, _compile(missing, host)):
        found[kernel.text] = artifact
        memo.put("kernel", (host_key(host), kernel.text), artifact)
    diagnostics.counters["kernels_compiled"] += len(missing)
    return [_named(found[kernel.text], kernel) for kernel in kernels]


def _compile(kernels: Sequence[Kernel], host: Host) -> list[Artifact]:
    """This thread prints the kernels, while others run LLVM on those that are printed."""
    workers = min(len(kernels), torch.get_num_threads(), MAX_WORKERS)
    # An executor takes no work once the main thread has ended.
    if workers <= 1 or not threading.main_thread().is_alive():
        return [_assembled(*_printed(kernel, host), host) for kernel in kernels]
    with ThreadPoolExecutor(workers, "cb-llvm") as pool:
        jobs = [pool.submit(_assembled, *_printed(kernel, host), host) for kernel in kernels]
        return [job.result() for job in jobs]


def _printed(kernel: Kernel, host: Host) -> tuple[str, bool]:
    (nest,) = kernel.nests
    chosen = plan(nest, host)
    return emit(kernel, chosen, host), chosen.points_per_thread is not None


def _assembled(source: str, threaded: bool, host: Host) -> Artifact:
    return Artifact("", source, object_code(source, host), threaded)


def _named(shared: Artifact, kernel: Kernel) -> Artifact:
    notes = [kernel.name, *(f"{origin.operator}  {origin.line}".rstrip() for origin in kernel.origins)]
    # A line break in the user's text would end the comment.
    header = "".join(f"; {''.join(c if c.isprintable() else ' ' for c in note)}\n" for note in notes)
    return dataclasses.replace(shared, name=kernel.name, source=header + shared.source)
