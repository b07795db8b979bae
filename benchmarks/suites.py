"""Every suite that the scripts of this folder can run."""

from benchmarks import pretrained, products
from compilebackend.tools.bench import workloads
from compilebackend.tools.bench.suites import Suites

SUITES = Suites(workloads.SUITES | pretrained.SUITES | products.SUITES)
