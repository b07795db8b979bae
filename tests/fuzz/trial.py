"""Compiles one program and judges what it does."""

import contextlib
import dataclasses
import functools
import traceback
from collections import Counter
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from compilebackend import devices, pipeline
from compilebackend.passes.ir.blocks import Blocks
from compilebackend.passes.ir.sizes import hint
from compilebackend.passes.products import loops
from compilebackend.verify.reference import as_declared
from tests.fuzz.direct import OPTIONS, Recording
from tests.fuzz.oracle import oracle_for
from tests.fuzz.outcomes import Difference, differences, observe
from tests.fuzz.shrink import shrink

THREADS = 3  # divides few sizes evenly
WIDE_BYTES = 512
TORCHS = "differs from eager without cb too"


@contextlib.contextmanager
def conditions(chunk=None, block=None):
    """Several threads, and a target that treats small tensors as large ones: see `Program`."""
    usual, threads, changes = devices.target, torch.get_num_threads(), {}

    def split_length(nest):
        whole = nest.parts or nest.has("scan") or not nest.has("reduce") or hint(nest.inner_size) <= chunk
        return None if whole else max(chunk, hint(nest.inner_size) // 20)

    def changed(*device):
        return usual(*device) and dataclasses.replace(usual(*device), **changes)

    if chunk:
        changes.update(split_length=split_length)
    if block:
        changes.update(
            wide_bytes=WIDE_BYTES, block_bytes=block[0], loop_bytes=0, inlines_matmul=lambda *_: False
        )
    torch.set_num_threads(THREADS)
    try:
        with (
            mock.patch.object(devices, "target", changed if changes else usual),
            mock.patch.object(loops, "MIN_LENGTH", block[1] if block else loops.MIN_LENGTH),
        ):
            yield
    finally:
        torch.set_num_threads(threads)


def features(seen):
    """The rarer paths that some compiles took."""
    kernels = [kernel for each in seen for kernel in each.kernels]
    nests = [nest for kernel in kernels for nest in kernel.nests]
    stores = [store for nest in nests for store in nest.stores]
    artifacts = [artifact for each in seen for artifact in each.artifacts.values()]
    steps = [step for each in seen for step in each.graph.steps]
    in_blocks = [step for step in steps if isinstance(getattr(step, "target", None), Blocks)]
    found = {
        "products in blocks": bool(in_blocks),
        "skipped columns": any(call.args[2] is not None for call in in_blocks),
        "generated code": bool(kernels),
        "split reductions": any(store.buffer.name == "chunks" for store in stores),
        "sums along both axes": any(nest.parts for nest in nests),
        "packed launches": len(nests) > len(kernels),
        "reused operands": any(s.buffer.base and s.buffer.name != s.buffer.storage.name for s in stores),
        "scatters": any(store.scatters for store in stores),
        "scans": any(nest.has("scan") for nest in nests),
        "threads": any(getattr(artifact, "threaded", False) for artifact in artifacts),
        "symbolic sizes": any(kernel.symbols for kernel in kernels),
    }
    left = {f"ATen: {call.origin.operator}" for each in seen for call in each.fallbacks}
    return [name for name, present in found.items() if present] + sorted(left)


def _as_declared(module, inputs):
    """ATen runs the graph, and each result gets the layout that its fake kernel declared."""

    class Declared(torch.fx.Interpreter):
        def run_node(self, node):
            return as_declared(node, super().run_node(node))

    return make_boxed_func(Declared(module).run)


def _observers(program, device, oracles):
    """From a call's number to what cb shows, and to what its graph shows when ATen runs it."""
    function, arguments = program.function(), functools.partial(program.arguments, device=device)
    if program.direct:
        recording = Recording(function, arguments(0))
        return lambda call: recording.observe_compiled(arguments(call)), lambda call: recording.plain
    torch.compiler.reset()
    compile_with = functools.partial(torch.compile, fullgraph=True, dynamic=program.dynamic)
    ours = compile_with(function, backend="cb", options=OPTIONS)
    plain = compile_with(
        program.function(),
        backend=aot_autograd(fw_compiler=_as_declared, keep_inference_input_mutations=True),
    )
    return (
        lambda call: observe(ours, arguments(call), oracles[call].unread),
        lambda call: observe(plain, arguments(call)),
    )


def _attempt(observer, call):
    try:
        return observer(call)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        cause = cause.__cause__ or cause
        return Difference(type(cause).__name__, "all", "".join(traceback.format_exception(cause, limit=-4)))


def first_difference(program, device, tally=None):
    """None if every call agrees with eager on the same device.

    Tracing itself changes some strides and aliases. Where it does, cb has to agree with the traced graph.
    """
    tally = Counter() if tally is None else tally
    oracles = [oracle_for(program, call) for call in range(program.calls)]
    try:
        ours, plain = _observers(program, device, oracles)
    except RuntimeError:  # the recording failed, before cb had any part; Dynamo traces it instead
        program = dataclasses.replace(program, direct=False)
        ours, plain = _observers(program, device, oracles)
    with conditions(program.chunk, program.block), pipeline.observing() as seen:
        outcomes = [_attempt(ours, call) for call in range(program.calls)]
    tally.update(features(seen) + ["torch.compile"] * (not program.direct))
    tally["several shapes"] += program.dynamic
    for call, (oracle, actual) in enumerate(zip(oracles, outcomes)):
        if isinstance(actual, Difference):
            traced = _attempt(plain, call)
            if not (isinstance(traced, Difference) and traced.kind == actual.kind):
                return actual
            tally[f"{TORCHS}: an error"] += 1
            return None
        on_cpu = device == "cpu"
        expected = oracle.expected if on_cpu else observe(program.function(), program.arguments(call, device))
        tally["gradients"] += not call and any(label.startswith("gradient") for label in expected)
        if found := list(differences(expected, actual, oracle.agree)):
            traced = _attempt(plain, call)
            others = found if isinstance(traced, Difference) else differences(traced, actual, oracle.agree)
            confirmed = {each[:2] for each in others}
            if own := [each for each in found if each[:2] in confirmed]:
                return own[0]
            tally.update({f"{TORCHS}: {each.kind}" for each in found})
    return None


def report(program, device, found):
    """A short script that fails as `program` does."""
    latest = [found]

    def still_fails(candidate):
        other = first_difference(candidate, device)
        if other is None or other.kind != found.kind:
            return False
        latest.append(other)
        return True

    script = shrink(program, still_fails).script(device)
    return "".join(f"# {line}\n" for line in ": ".join(latest[-1]).splitlines()) + script
