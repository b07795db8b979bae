"""Builds and loads the executor's C files, when they are first needed."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

_FLAGS = "-std=gnu11 -O2 -ftree-vectorize -march=native -shared -fPIC -Wl,-Bsymbolic"
_SEMANTICS = (
    "-fwrapv -fno-strict-aliasing -ffp-contract=off -frounding-math -fno-math-errno -fno-trapping-math"
)


@functools.cache
def library() -> ctypes.CDLL:
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    processor = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]
    key = "".join([_FLAGS, _SEMANTICS, *processor, *(source.read_text() for source in sources)])
    cache = os.environ.get("SIMGPU_CACHE_DIR") or Path.home() / ".cache" / "simgpu"
    path = Path(cache, f"ptx-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so").absolute()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial.{os.getpid()}")
        files = [source for source in sources if source.suffix == ".c"]
        subprocess.run(["cc", *_FLAGS.split(), *_SEMANTICS.split(), *files, "-lm", "-o", partial], check=True)
        partial.replace(path)
    return ctypes.CDLL(str(path))


@functools.cache
def operation(name: str) -> int:
    if not hasattr(library(), f"op_{name}"):
        raise LookupError(f"no operation {name}")
    return ctypes.cast(getattr(library(), f"op_{name}"), ctypes.c_void_p).value or 0
