"""`cb bench` with the suites of this folder too, also in a checkout that is not installed."""

import sys

from benchmarks.suites import SUITES
from compilebackend.tools import cli

if __name__ == "__main__":
    sys.exit(cli.main(["bench", *sys.argv[1:]], SUITES))
