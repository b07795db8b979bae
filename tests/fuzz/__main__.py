"""Compares random programs with eager, and prints a short script for each that differs."""

import argparse
import dataclasses
import faulthandler
import gc
import multiprocessing
import os
import sys
import time
import warnings
from collections import Counter


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="programs to try")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="with no GPU, cuda is simulated"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="of the first program; the others count up from it"
    )
    parser.add_argument("--chains", action="store_true", help="draw chains of products, such as attention")
    parser.add_argument("--dynamo", action="store_true", help="send every program through torch.compile")
    parser.add_argument("--dynamic", action="store_true", help="give every program symbolic sizes")
    parser.add_argument(
        "--shrink", type=int, default=10, metavar="N", help="shrink only the first N failures"
    )
    return parser.parse_args()


def _work(options, seeds, pipe):
    """Sends the tally of each program, in which `failed` marks a difference."""
    if options.device == "cuda":
        import tests.conftest  # noqa: F401  installs the simulated device, which has to come before torch

    from tests.fuzz import chains, generate
    from tests.fuzz.programs import FENCES
    from tests.fuzz.trial import first_difference, report

    os.environ[FENCES] = "1"
    faulthandler.enable()
    warnings.simplefilter("ignore")
    gc.freeze()  # or else every full collection walks torch's own objects
    failures = 0
    for seed in seeds:
        start = time.process_time()
        program = (chains if options.chains else generate).generate(
            seed, **{"dynamic": 1} if options.dynamic else {}
        )
        program = dataclasses.replace(program, direct=program.direct and not options.dynamo)
        found = first_difference(program, options.device, tally := Counter())
        if found:
            failures += 1
            shown = report(program, options.device, found) if failures <= options.shrink else f"# {found}\n"
            print(f"# seed {seed}\n{shown}", flush=True)
        pipe.send({**tally, "failed": bool(found), "CPU seconds": time.process_time() - start})


def main():
    """The programs run in a child process, so that a crash is one more failure."""
    options, total = _arguments(), Counter()
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # there may be more threads than cores
    context = multiprocessing.get_context("fork")
    seed, end = options.seed, options.seed + options.count
    while seed < end:
        results, pipe = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(options, range(seed, end), pipe))
        child.start()
        pipe.close()
        try:
            while seed < end:
                total.update(results.recv())
                seed += 1
                if (seed - options.seed) % 500 == 0:
                    print(f"# {seed - options.seed} done, {total['failed']} failed", flush=True)
        except EOFError:
            print(f"# seed {seed}\n# the process died\n", flush=True)
            total["failed"] += 1
            seed += 1
        child.join()
    failed = total.pop("failed", 0)
    for name, count in sorted(total.items()):
        print(f"{count:8.0f}  {name}")
    print(f"{options.count - failed} of {options.count} programs agree with eager on {options.device}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
