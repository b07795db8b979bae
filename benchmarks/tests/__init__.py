"""Tests of the scripts. They lie here so that `tests` never imports `benchmarks`."""
