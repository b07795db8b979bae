"""Workloads by suite and name. Each has three sizes: tiny for tests, small for a CPU, large for a GPU."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.tools.bench.cases import Case

SIZES = ("tiny", "small", "large")
Pick = Callable[[Any, Any, Any], Any]  # takes a value for each size, and returns one


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    build: Callable[[Pick], Case]
    package: str | None = None  # that it needs

    def case(self, size: str, device: torch.device, dtype: torch.dtype) -> Case:
        torch.manual_seed(0)
        with device:
            return self.build(lambda *choices: choices[SIZES.index(size)]).cast(dtype)


class Suites(dict[str, dict[str, Workload]]):
    def add(
        self, suite: str, name: str, build: Callable[..., Case], *, needs: str | None = None, **options: Any
    ) -> None:
        """`build` is called with a `Pick` and the `options`."""
        self.setdefault(suite, {})[name] = Workload(name, suite, functools.partial(build, **options), needs)

    def member(self, suite: str) -> Callable[[Callable[[Pick], Case]], None]:
        """A decorator that adds a function under its own name."""
        return lambda build: self.add(suite, build.__name__, build)

    def select(self, words: Sequence[str]) -> list[Workload]:
        """By name or by suite."""
        known = {name: [each] for suite in self.values() for name, each in suite.items()}
        known |= {name: list(suite.values()) for name, suite in self.items()}
        for word in words:
            if word not in known:
                raise ValueError(f"there is no workload or suite {word!r}; valid ones are {', '.join(known)}")
            for each in known[word]:
                if each.package and not importlib.util.find_spec(each.package):
                    raise ValueError(f"{each.name} needs {each.package}: pip install 'compilebackend[bench]'")
        return list(dict.fromkeys(each for word in words for each in known[word]))
