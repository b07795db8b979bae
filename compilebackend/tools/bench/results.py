"""What a benchmark found, as data, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import math
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compilebackend.tools.bench.contenders import RIVALS
from compilebackend.tools.text import amount, duration, table

Record = dict[str, Any]  # what `Comparison.to_dict` returns

# The heading and the form of each figure.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "workloads": ("workloads", str),
    "median_seconds": ("time", duration),
    "spread": ("spread", "{:.1%}".format),
    "speedup_over_eager": ("vs eager", "{:.2f}x".format),
    "speedup_over_inductor": ("vs Inductor", "{:.2f}x".format),
    "bandwidth_share": ("bandwidth", "{:.0%}".format),
    "launches": ("launches", str),
    "peak_bytes": ("peak memory", amount),
    "first_call_seconds": ("first call", "{:.2f} s".format),
    "error": ("error", "{:.1e}".format),
}


@dataclasses.dataclass
class Result:
    """One contender's. It has no times if it has a `problem`."""

    problem: str | None = None
    error: float | None = None  # relative, against eager in a higher precision
    first_call_seconds: float | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)  # per call, one for each round
    peak_bytes: int | None = None
    launches: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The range of the middle half of the rounds, as a share of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / self.median


@dataclasses.dataclass
class Comparison:
    """Contenders side by side on one function."""

    name: str
    kind: str
    hardware: str
    results: dict[str, Result]
    least_bytes: int | None  # that one call has to move
    copy_bytes_per_second: float

    def speedup(self, name: str, rivals: Iterable[str] = ("eager",)) -> float | None:
        """Over the fastest of `rivals`. Rounds are paired, which cancels a drift in the machine's speed."""
        timed = [self.results[r] for r in rivals if r in self.results and self.results[r].seconds]
        if not timed or not (own := self.results[name].seconds):
            return None
        best = min(timed, key=lambda result: result.median)
        return statistics.median(theirs / ours for theirs, ours in zip(best.seconds, own))

    def to_dict(self) -> Record:
        found = dataclasses.asdict(self)
        for name, result in self.results.items():
            median = result.median if result.seconds else None
            rate = self.least_bytes / median if self.least_bytes and median else None
            found["results"][name] |= {
                "error": None if result.error == math.inf else result.error,  # JSON has no infinity
                "median_seconds": median,
                "spread": median and result.spread,
                "speedup_over_eager": self.speedup(name),
                "speedup_over_inductor": self.speedup(name, RIVALS),
                "bandwidth_share": rate and rate / self.copy_bytes_per_second,
            }
        return found

    def save_chart(self, path: str | os.PathLike[str]) -> None:
        """The suffix chooses the format. Needs matplotlib."""
        from compilebackend.tools.bench.chart import save_chart

        save_chart([self.to_dict()], path)

    def __repr__(self) -> str:
        problems = [f"  {name}: not timed, {r.problem}" for name, r in self.results.items() if r.problem]
        figures = figures_table("", self.to_dict()["results"])
        return "\n".join([f"{self.name}: {self.kind} on {self.hardware}", figures, *problems])


def figures_table(title: str, contenders: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [[title, *(heading for heading, _ in _COLUMNS.values())]]
    for name, figures in contenders.items():
        pairs = ((figures.get(key), form) for key, (_, form) in _COLUMNS.items())
        rows.append([f"  {name}", *("" if value is None else form(value) for value, form in pairs)])
    return table(rows)


def geomeans(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """Each contender's speedups, over the workloads on which it was timed."""
    found: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys(name for record in records for name in record["results"]):
        own = [record["results"][name] for record in records if name in record["results"]]
        found[name] = {"workloads": sum(bool(each["speedup_over_eager"]) for each in own)}
        for key in ("speedup_over_eager", "speedup_over_inductor"):
            ratios = [each[key] for each in own if each[key]]
            found[name][key] = statistics.geometric_mean(ratios) if ratios else None
    return found
