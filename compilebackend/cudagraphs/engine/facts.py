"""What the engine has to know about a function, and what the user allows it to do."""

from __future__ import annotations

import dataclasses

from compilebackend.settings import Settings


@dataclasses.dataclass(frozen=True)
class Facts:
    """Plain data about a boxed function all of whose work can be captured. Numbers are positions."""

    device: int
    static: frozenset[int] = frozenset()  # inputs expected to stay where they are, such as parameters
    mutated: frozenset[int] = frozenset()
    visible: frozenset[int] = frozenset()  # outputs that the user may keep, which are copied out of the pool
    leases: bool = False  # there are other outputs: activations, or values for the rest of a program
    saved: tuple[int, ...] = ()  # those of them that a backward will read
    backward: bool = False
    launches: int = 0
    traffic: int = 0  # a lower bound on the bytes that the launches read and write


@dataclasses.dataclass(frozen=True)
class Policy:
    weigh: bool  # capture only where it pays
    strict: bool
    limit: int  # recordings per function
    topics: frozenset[str]

    @staticmethod
    def of(settings: Settings, weigh: bool = True) -> Policy:
        mode = settings.cudagraphs
        return Policy(weigh and mode == "auto", mode == "strict", settings.cudagraphs_max, settings.log)
