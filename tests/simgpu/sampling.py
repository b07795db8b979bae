"""Estimates the bytes of a launch from a few of its programs, without touching memory."""

import functools
import itertools
import math
import random
from collections import Counter

from .ptx import machine

FIRST_SAMPLES = 4  # from a run of programs that take the same branch; if these all agree, so do the rest
SAMPLES = 48  # where they do not, as with masks


def estimate(call: machine.Call, pointers: list[machine.Pointer]) -> tuple[int, int]:
    """The bytes that its loads, and its stores, ask of each allocation, but no more than that holds."""
    asked: Counter[tuple[str, range]] = Counter()
    for (access, position), size in _asked(call, pointers).items():
        asked[access, pointers[position].allocation] += size
    moved: Counter[str] = Counter()
    for (access, allocation), size in asked.items():
        moved[access] += min(round(size), len(allocation))
    return moved["load"], moved["store"]


def _asked(call: machine.Call, pointers: list[machine.Pointer]) -> Counter[tuple[str, int]]:
    """Bytes by kind of access and by pointer."""

    @functools.cache
    def of(program: int) -> dict[tuple[str, int], int]:
        moved = machine.run(call, pointers, lambda _: range(0), 0, dry_program=program)
        return {
            (access, position): size
            for position, sizes in enumerate(moved)
            for access, size in zip(("load", "store"), sizes)
            if size
        }

    def branch_starts(low: int, high: int) -> list[int]:
        """By bisection: the pointers that a program uses tell which of a kernel's branches it took."""
        if of(low).keys() == of(high).keys():
            return []
        middle = (low + high) // 2
        return [high] if middle == low else branch_starts(low, middle) + branch_starts(middle, high)

    total: Counter[tuple[str, int]] = Counter()
    starts = [0, *branch_starts(0, math.prod(call.grid) - 1), math.prod(call.grid)]
    for programs in map(range, starts, starts[1:]):
        chance, count = random.Random(0), min(len(programs), SAMPLES)
        cuts = [len(programs) * part // count for part in range(count + 1)]
        chosen = [chance.choice(programs[low:high]) for low, high in itertools.pairwise(cuts)]
        chance.shuffle(chosen)
        if all(of(each) == of(programs[0]) for each in (*chosen[:FIRST_SAMPLES], programs[-1])):
            chosen = [programs[0]]
        for program in chosen:
            total.update({key: size * len(programs) / len(chosen) for key, size in of(program).items()})
    return total
