"""Measures how the time and memory of cb's own stages grow with the size of a graph.

python -m benchmarks.compile_scaling [SHAPE ...] [--nodes 2000 20000] [--device cpu]
"""

from __future__ import annotations

import argparse
import gc
import time
import tracemalloc

from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.frontend.region_cache import region_key
from compilebackend.passes.context import Context
from compilebackend.passes.regions import Region
from compilebackend.pipeline import compile_region
from compilebackend.settings import Settings
from tests.cache.large_graphs import SHAPES, region_of


def _compile(region: Region) -> None:
    settings = Settings(strict=True)
    with full_collections_postponed():  # as the backend does
        region_key(region, settings)
        compile_region(region, Context(settings)).program.load()


def measure(region: Region) -> tuple[float, float]:
    """Seconds of processor time, and the peak of what Python allocated, in megabytes."""
    gc.collect()
    start = time.process_time()
    _compile(region)
    seconds = time.process_time() - start
    gc.collect()
    tracemalloc.start()
    _compile(region)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--nodes", type=int, nargs=2, default=[2000, 20000])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"there is no shape {min(unknown)!r}; valid ones are {', '.join(SHAPES)}")
    for shape in options.shapes:
        # Imports and the kernels themselves are paid for once, which would flatter the ratio.
        _compile(region_of(shape, options.nodes[0], options.device))
        small, large = (measure(region_of(shape, count, options.device)) for count in options.nodes)
        seconds = f"{small[0]:.2f} s -> {large[0]:.2f} s ({large[0] / small[0]:.1f}x)"
        memory = f"{small[1]:.1f} MB -> {large[1]:.1f} MB ({large[1] / small[1]:.1f}x)"
        print(f"{shape:8} {seconds}, {memory}", flush=True)


if __name__ == "__main__":
    main()
