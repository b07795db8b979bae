"""`cb doctor`: what is installed, whether it works, and how to mend it."""

from __future__ import annotations

import dataclasses
import difflib
import os
import platform
import re
import shutil
import sysconfig
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from compilebackend.cache.folder import Folder
from compilebackend.settings import Settings, read_settings

OLDEST = {"torch": (2, 11), "llvmlite": (0, 44), "triton": (3, 6)}
_REINSTALL = "run `pip install .` in cb's source folder"


class Diagnosis(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f"\n{'':19}To mend it: {self.remedy}." if self.remedy else ""
        return f"{self.verdict:6}{self.subject:13}{self.text}{remedy}"


def examine() -> Iterator[Diagnosis]:
    yield Diagnosis(
        "ok", "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    basics = [_entry_point(), _package("torch"), _package("llvmlite"), *_settings()]
    yield from basics
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Diagnosis("FAIL", "import", f"torch does not load: {error}", "reinstall torch with pip")
        return
    devices = ["cpu"]
    if torch.cuda.is_available():
        yield from (tools := [_package("triton"), _c_compiler()])
        if all(each.verdict == "ok" for each in tools):
            devices += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    else:
        yield _package("triton", needed=False)
        has_gpu_code = torch.version.cuda or torch.version.hip
        cause = "torch finds none; if there is one, check its driver" if has_gpu_code else "torch is for CPUs"
        yield Diagnosis("note", "gpu", cause)
    if any(each.verdict == "FAIL" for each in basics):
        yield Diagnosis("note", "self-check", "skipped until the above is mended")
    else:
        yield from map(_self_check, devices)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _entry_point() -> Diagnosis:
    if not metadata.entry_points(group="torch_dynamo_backends", name="cb"):
        return Diagnosis("FAIL", "cb", 'not installed, so torch does not know backend="cb"', _REINSTALL)
    return Diagnosis("ok", "cb", f"{_version('compilebackend')} in {Path(__file__).parents[1]}")


def _package(name: str, needed: bool = True) -> Diagnosis:
    # Builds of torch for other GPUs bring Triton under names of their own.
    names = [name, "pytorch-triton", "triton-rocm", "pytorch-triton-rocm"] if name == "triton" else [name]
    version, oldest = next(filter(None, map(_version, names)), None), ".".join(map(str, OLDEST[name]))
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST[name]:
        return Diagnosis("ok", name, version)
    text = f"{version} is older than {oldest}" if version else "not installed"
    if not needed:
        return Diagnosis("note", name, f"{text}; only GPUs and `cb explain --target` need it")
    return Diagnosis("FAIL", name, text, f"pip install '{name}>={oldest}'")


def _c_compiler() -> Diagnosis:
    if not (compiler := shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")):
        return Diagnosis("FAIL", "C compiler", "Triton's launcher needs one", "install gcc, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        remedy = "install Python's headers (python3-dev on Debian)"
        return Diagnosis(
            "FAIL", "C compiler", "Python.h is missing, and Triton's launcher includes it", remedy
        )
    return Diagnosis("ok", "C compiler", f"{compiler}, for Triton's launcher")


def _settings() -> Iterator[Diagnosis]:
    known = [f"CB_{field.name.upper()}" for field in dataclasses.fields(Settings)]
    for name in sorted(name for name in os.environ if name.startswith("CB_") and name not in known):
        guesses = "".join(f"; {guess} is one" for guess in difflib.get_close_matches(name, known, 1))
        yield Diagnosis("note", "settings", f"{name} is not a setting{guesses}")
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(name) == "1":
            yield Diagnosis("FAIL", "settings", f"{name}=1 switches torch.compile off", f"unset {name}")
    try:
        settings = read_settings()
    except ValueError as error:
        yield Diagnosis("FAIL", "settings", str(error), "correct or unset that variable")
        return
    given = [f"{name}={os.environ[name]}" for name in known if os.environ.get(name)]
    yield Diagnosis("ok", "settings", " ".join(given) + ", and otherwise " * bool(given) + "the defaults")
    if dump := settings.dump and settings.dump.absolute():
        nearest = next(filter(Path.exists, (dump, *dump.parents)))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            yield Diagnosis("note", "settings", f"cannot write to {dump}", "set CB_DUMP to another folder")
    store = Folder.at(settings.cache_dir)
    if settings.cache and (problem := store.problem()):
        remedy = "set CB_CACHE_DIR to a folder that only you can write"
        yield Diagnosis("note", "cache", f"{store.path} {problem}, so each process compiles anew", remedy)
    else:
        yield Diagnosis("ok", "cache", str(store.path) if settings.cache else "off")


def _self_check(device: str) -> Diagnosis:
    start = time.perf_counter()
    try:
        name, work = _describe(device), _train_briefly(device)
    except Exception as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        remedy = f"{_REINSTALL}; if it still fails, report this output"
        return Diagnosis(
            "FAIL", device, f"the self-check failed with {type(error).__name__}: {cause}", remedy
        )
    return Diagnosis("ok", device, f"{name}: {work} matched eager ({time.perf_counter() - start:.1f} s)")


def _describe(device: str) -> str:
    import torch

    if device != "cpu":
        from compilebackend.triton_kernels.plan.gpu import gpu_of

        return f"{torch.cuda.get_device_name(device)}, {gpu_of(torch.device(device)).architecture}"
    from compilebackend.cpu_kernels.llvm.host import this_host
    from compilebackend.cpu_kernels.runtime.driver import openmp

    threads = f"threads: {torch.get_num_threads()}" if openmp() else "one thread, as this torch has no OpenMP"
    return f"{this_host().cpu}, {8 * this_host().vector_bytes}-bit vectors, {threads}"


def _train_briefly(device: str) -> str:
    """Raises unless generated kernels give eager's results and gradients."""
    import torch

    from compilebackend import pipeline, stats

    def loss(x: torch.Tensor) -> torch.Tensor:
        return (torch.nn.functional.gelu(x).softmax(-1) * x).sum()

    options = {"strict": True, "cache": False, "cudagraphs": "strict", "verify": False, "dump": None}
    compiled = torch.compile(loss, backend="cb", fullgraph=True, dynamic=False, options=options)
    replays = stats()["replays"]
    with pipeline.observing() as seen:
        for step in range(4):  # enough to warm up, capture and replay
            x = torch.linspace(-3, step, 4 * 40, device=device).view(4, 40).requires_grad_()
            actual, expected = ((y, torch.autograd.grad(y, x)) for y in (compiled(x), loss(x)))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if not (kernels := sum(len(each.kernels) for each in seen)):
        raise RuntimeError("no kernel was generated")
    replays = stats()["replays"] - replays
    return f"{kernels} kernels" + f" and {replays} CUDA graph replays" * (replays > 0)
