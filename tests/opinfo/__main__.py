"""Runs PyTorch's operator samples through cb. With no options, every sweep runs. Exits 1 on a failure."""

import argparse
import collections
import logging
import os
import sys
import warnings

import torch

from tests.opinfo.runner import Sweep, check_operator, operators

DTYPES = ("float32", "float64", "bfloat16", "float16", "int64", "uint8", "bool")


def _sweeps(options):
    common = {"device": options.device, "samples": options.samples, "seed": options.seed}
    if options.dtype or options.grad or options.dynamic:
        return [Sweep(getattr(torch, options.dtype or "float32"), options.grad, options.dynamic, **common)]
    plain = [Sweep(getattr(torch, name), **common) for name in DTYPES]
    return [*plain, Sweep(grad=True, **common), Sweep(dynamic=True, **common)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, as OpInfo names them; by default all")
    parser.add_argument("--dtype", choices=(*DTYPES, "int8", "int16", "int32"))
    parser.add_argument("--grad", action="store_true", help="compare gradients too")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=3, help="per operator")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(CB_STRICT="1", CB_CACHE="0")
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)

    tallies = {sweep: collections.Counter() for sweep in _sweeps(options)}
    for sweep, tally in tallies.items():
        for op in operators(sweep, options.names):
            outcome = check_operator(op, sweep)
            tally[outcome.verdict] += 1
            print(f"{outcome.verdict:10}{op.full_name} {outcome.detail}", flush=True)
    if not any(tallies.values()):
        parser.error("no operator has such a name and supports such a dtype")
    for sweep, tally in tallies.items():
        print(f"{sweep}: {', '.join(f'{count} {verdict}' for verdict, count in tally.most_common())}")
    return int(any(tally["FAILED"] for tally in tallies.values()))


if __name__ == "__main__":
    sys.exit(main())
