"""The recordings of one function: finding the one that fits a call, and deciding when to make another."""

from __future__ import annotations

import dataclasses
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compilebackend.cudagraphs.engine import placement
from compilebackend.cudagraphs.engine.device import Device, get_device
from compilebackend.cudagraphs.engine.layouts import is_plain
from compilebackend.cudagraphs.engine.pools import Pool
from compilebackend.cudagraphs.engine.recording import Facts, Recording
from compilebackend.cudagraphs.engine.skips import Reason, Reporter, Skip, Uncapturable, user_line
from compilebackend.cudagraphs.engine.transfers import Inputs
from compilebackend.passes.diagnostics import counters
from compilebackend.program.program import Boxed
from compilebackend.settings import Settings
from compilebackend.torch_private.cuda import is_capturing
from compilebackend.torch_private.switches import clear_on_reset

PATIENCE = 4  # calls to wait for an input to settle at one address before copying it or giving up
REMEMBERED = 1024  # signatures without a recording; past this the oldest is forgotten
PAID_OFF_REPLAYS = 50  # a recording that goes stale sooner has cost more than it saved
FREE_LOSSES = 4  # such losses in a row that are forgiven; each further one doubles the wait for a capture

_NESTED = Skip(Reason.NESTED)


def calls_to_wait(losses: int) -> int:
    return 0 if losses <= FREE_LOSSES else PATIENCE << losses - FREE_LOSSES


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


@dataclasses.dataclass
class _Misses:
    """Of the calls with one signature that found no recording."""

    calls: int = 0
    waits: int = 0  # for inputs to settle
    # Library handles and plan caches are per thread, and cannot be created during a capture.
    warm_threads: set[int] = dataclasses.field(default_factory=set)
    copied_out: placement.Copies | None = None
    refusal: Skip | None = None  # for good
    postponed: Skip | None = None  # up to the call with the number `until`
    until: int = 0

    def refuse(self, skip: Skip) -> Skip:
        self.refusal = skip
        return skip

    def postpone(self, skip: Skip, calls: int) -> Skip:
        self.postponed, self.until, self.waits = skip, self.calls + calls, 0
        return skip


class Recorder:
    """A `key` stands for all that a recording freezes except addresses: sizes, scalars and settings."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name, self.policy = name, policy
        self.reporter = Reporter(name, policy.strict, policy.topics)
        self.full = Skip(Reason.FULL, f"CB_CUDAGRAPHS_MAX is {policy.limit}")
        self.clear()

    def clear(self) -> None:
        # Weak-reference callbacks drop recordings at any moment, so the table is replaced, never edited.
        self._table: dict[Hashable, tuple[Recording, ...]] = {}
        self._histories: dict[Hashable, _Misses] = {}
        self._addresses = placement.Addresses()
        self._losses = 0

    def replay(self, key: Hashable, facts: Facts, function: Boxed, args: list[Any]) -> list[Any] | None:
        """The results, or None if the caller has to run the function itself. Leaves `args` as they are."""
        found: Recording | Skip | None = _NESTED
        if not is_capturing():
            device = get_device(facts.device)
            with device.lock:
                for found in self._table.get(key, ()):
                    if found.fits(args):
                        break
                else:
                    found = self._consider(key, facts, function, args, device)
                if isinstance(found, Recording):
                    if device.take_turn(found.pool):
                        return found.replay(args)
                    found = _NESTED
        if isinstance(found, Skip):
            self.reporter.skip(found)
        return None

    def for_backward(self) -> Recorder:
        return Recorder(f"the backward of {self._name}", self.policy)

    def holds(self, key: Hashable) -> bool:
        return key in self._table

    def is_full(self) -> bool:
        return sum(map(len, self._table.values())) >= self.policy.limit

    def refusal(self, key: Hashable) -> Skip | None:
        """Why calls with this key will never be captured, if they will not."""
        history = self._histories.get(key)
        return history.refusal if history else None

    def warmed_up(self, key: Hashable, facts: Facts, args: Sequence[Any], threads: set[int]) -> None:
        """Credits a run that did not go through `replay`."""
        with get_device(facts.device).lock:
            self._history(key).warm_threads |= threads
            if args:
                self._addresses.choose(facts, args)

    def measure(self, key: Hashable, facts: Facts, results: Sequence[Any]) -> None:
        """Learns from an uncaptured run how much a replay would have to copy out."""
        history = self._histories.get(key)
        if history is not None and history.copied_out is None:
            visible = [results[i] for i in facts.visible if isinstance(results[i], Tensor)]
            history.copied_out = placement.Copies.of(filter(is_plain, visible))

    def evict(self, pool: Pool) -> None:
        self._keep_only(lambda recording: recording.pool is not pool)

    def _keep_only(self, wanted: Callable[[Recording], bool]) -> None:
        kept = {key: tuple(filter(wanted, recordings)) for key, recordings in self._table.items()}
        self._table = {key: recordings for key, recordings in kept.items() if recordings}

    def _drop_stale(self) -> None:
        stale = [(key, each) for key, group in self._table.items() for each in group if each.is_stale()]
        if not stale:
            return
        self._keep_only(lambda recording: not recording.is_stale())
        self._losses = 0 if any(each.replays >= PAID_OFF_REPLAYS for _, each in stale) else self._losses + 1
        skip = Skip(Reason.NO_REPEAT, "tensors that were read in place keep being replaced")
        for key, _ in stale:
            if history := self._histories.get(key):
                history.postpone(skip, calls_to_wait(self._losses))

    def _history(self, key: Hashable) -> _Misses:
        if key not in self._histories:
            if len(self._histories) >= REMEMBERED:
                del self._histories[next(iter(self._histories))]
            clear_on_reset(self)
            self._histories[key] = _Misses()
        return self._histories[key]

    def _consider(
        self, key: Hashable, facts: Facts, function: Boxed, args: list[Any], device: Device
    ) -> Recording | Skip | None:
        """A new recording, or why there is none. None means that this call is a warm-up.

        The cheap questions come first, since a call that stays uncaptured asks them every time.
        """
        if refusal := self.refusal(key):
            return refusal
        if self.is_full():
            return self.full
        history = self._history(key)
        history.calls += 1
        warm = threading.get_ident() in history.warm_threads
        history.warm_threads.add(threading.get_ident())
        if history.calls <= history.until:
            return history.postponed
        if not warm and len(self._histories) - len(self._table) > self.policy.limit:
            return Skip(Reason.NO_REPEAT)
        if warm and facts.backward and any(map(placement.is_loose, args)):
            return Skip(Reason.FORWARD_UNCAPTURED)
        siblings = [each.pool for each in self._table.get(key, ()) if each.takes(args)]
        if (pool := device.choose_pool(facts.leases, siblings)) is None:
            return Skip(Reason.POOLS_BUSY)
        if not all(is_plain(arg) for arg in args if isinstance(arg, Tensor)):
            return history.refuse(Skip(Reason.UNSUPPORTED_VALUE, "a subclass, or a sparse or nested tensor"))
        in_place = self._addresses.choose(facts, args)
        if not warm:
            return None
        inputs, out = Inputs(args, in_place, facts.mutated), history.copied_out or placement.Copies()
        objection = placement.objection(facts, args, inputs, out if self.policy.weigh else None)
        if objection or placement.Copies.of(args[i] for i in inputs.written).size >= placement.LARGE_BYTES:
            history.waits += 1
            if history.waits < PATIENCE:
                return None
            if objection:
                return history.postpone(objection, history.calls)
        history.waits = 0
        if not device.has_pools():
            return history.refuse(Skip(Reason.ALLOCATOR))
        if not device.take_turn(pool):
            return _NESTED
        try:
            recording = Recording(function, args, facts, inputs, device, pool)
        except Exception as error:  # if it is the function's own, the uncaptured run raises it again
            if isinstance(error, torch.OutOfMemoryError):
                device.close(pool)  # the uncaptured run needs what the attempt added to the pool
            return history.refuse(_explain(error))
        if self.policy.weigh and not device.has_room_beside(pool):
            device.close(pool)
            return history.refuse(Skip(Reason.OUT_OF_MEMORY, "too little would be left for uncaptured calls"))
        for i in in_place & facts.static:
            placement.mark_resident(args[i])
        recording.watch(args, functools.partial(_on_death, weakref.ref(self)))
        self._table = {**self._table, key: (*self._table.get(key, ()), recording)}
        device.tenants.add(self)
        counters["captures"] += 1
        self.reporter.log(f"captured, with {len(in_place)} inputs read in place")
        return recording


def _explain(error: Exception) -> Skip:
    if isinstance(error, Uncapturable):
        return error.skip
    if isinstance(error, torch.OutOfMemoryError):
        return Skip(Reason.OUT_OF_MEMORY)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return Skip(Reason.FAILED, f"{type(error).__name__}: {error}".splitlines()[0] + user_line(frames))


def _on_death(owner: weakref.ref[Recorder], _storage: object) -> None:
    if (recorder := owner()) is not None:
        recorder._drop_stale()
