"""Keeps what a graph needs in order to run again in its backward, without costing ordinary training memory.

Parameters, and inputs that the backward saves anyway, are free. So, nearly, are small ones. The others are
held until the graph's first ordinary backward shows that they are not needed, and from then on only weakly,
unless the process has asked for a higher derivative.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from compilebackend.frontend.overlap import has_memory
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.gradients import saved_tensor_hooks
from compilebackend.torch_private.per_call import storage_address, version_of

SMALL_BYTES = 1 << 18  # no memory plan notices an input of this size

# With these, a later call may draw where the first did not.
_BRANCHING = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
_AGAIN = "cb runs a compiled function again for create_graph=True and for batched gradients"


class _Loose(NamedTuple):
    """An input that may die or change before the backward."""

    find: Callable[[], Tensor | None]
    witness: Tensor | None = None  # shares the input's version counter, where `find` gives one that does not
    version: int | None = None


@dataclasses.dataclass(slots=True)
class Kept:
    inputs: list[Any]
    versions: list[int]
    generators: list[Tensor]  # their states before the forward


class Keeper:
    """For one graph. Its first call shows which inputs are saved, and whether it draws random numbers."""

    asked = False  # whether any graph of this process has had to run again

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        written: Collection[int],
        static: Collection[int],
        always: bool,
    ) -> None:
        nodes = graph.find_nodes(op="placeholder")
        tensors = [at for at, each in enumerate(inputs) if isinstance(each, Tensor)]
        fixed = [at for at in tensors if at in static or isinstance(inputs[at], torch.nn.Parameter)]
        self._always, self.is_untried = always, True
        self._copied = [at for at in written if inputs[at].requires_grad or not _is_only_a_tally(nodes[at])]
        self._checked = [at for at in fixed if at not in written and not inputs[at].is_inference()]
        self._loose = [at for at in tensors if at not in fixed and at not in written]
        self._plain: set[int] = set()
        self._saved: dict[int, int] | None = None  # from a position among the inputs to one among those
        self._shared: set[int] = set()  # the inputs of which a view is saved
        self._branches = any(node.target in _BRANCHING for node in graph.nodes)
        fakes = (node.meta.get("example_value") for node in graph.nodes)
        devices = {each.device for each in (*inputs, *fakes) if isinstance(each, Tensor)}
        self.generators = [torch.default_generator]
        self.generators += [
            torch.cuda.default_generators[each.index] for each in devices if each.type == "cuda"
        ]

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def keeping(ctx: Any, *args: Any) -> Any:
            if self._saved is None:
                if any(isinstance(each, FakeTensor) for each in args):  # DDP's, while it compiles
                    return forward(ctx, *args)
                self._plain = {at for at, each in enumerate(args) if has_memory(each)}
            inputs, hooked = [*args], saved_tensor_hooks() is not None  # hooks are there to save memory
            holds = self._always or Keeper.asked or (self.is_untried and not hooked)
            for at in self._copied:
                inputs[at] = _copy(args[at]) if holds or self._is_small(args, at) else _Loose(lambda: None)
            states = [each.get_state() for each in self.generators] if self.generators and _may_ask() else []
            results = forward(ctx, *args)
            if self._saved is None:
                states = self._learn(args, ctx.to_save or (), states)
            for at in self._loose:
                free = at in self._shared and not hooked
                inputs[at] = (
                    self._held(args, at) if holds or free or self._is_small(args, at) else _weak(args[at])
                )
            for at, position in (self._saved or {}).items():
                # Torch 2.11 saves a view without its history, and the first call may have had none.
                inputs[at] = None if ctx.to_save[position] is args[at] else self._held(args, at)
            ctx.kept = Kept(inputs, [version_of(args[at]) for at in self._checked], states)
            return results

        return keeping

    def inputs(self, ctx: Any) -> list[Any]:
        """As they were at the forward, each with its history."""
        Keeper.asked = True
        saved, kept = ctx.saved_tensors, ctx.kept
        if kept is None:
            raise RuntimeError(
                "cb: an earlier backward has freed this graph. Give that one retain_graph=True."
            )
        if len(kept.generators) != len(self.generators):
            raise RuntimeError(
                "cb cannot draw again the random numbers of a call that a CUDA graph captured."
            )
        inputs = [*kept.inputs]
        for at, position in (self._saved or {}).items():
            if inputs[at] is None:
                inputs[at] = saved[position]
        for at, version in zip(self._checked, kept.versions):
            _require_unchanged(inputs[at], version)
        return [_found(each) if isinstance(each, _Loose) else each for each in inputs]

    def _learn(self, args: Sequence[Any], saved: Sequence[Any], states: list[Tensor]) -> list[Tensor]:
        positions = {id(each): position for position, each in enumerate(saved)}
        memory = {storage_address(each) for each in saved if has_memory(each)}
        self._saved = {at: positions[id(args[at])] for at in self._loose if id(args[at]) in positions}
        self._loose = [at for at in self._loose if at not in self._saved]
        self._shared = {at for at in self._plain if storage_address(args[at]) in memory}
        if states and not self._branches:
            drawn = [pair for pair in zip(self.generators, states) if not pair[0].get_state().equal(pair[1])]
            self.generators, states = [each for each, _ in drawn], [state for _, state in drawn]
        return states

    def _is_small(self, args: Sequence[Any], at: int) -> bool:
        return at in self._plain and args[at].untyped_storage().nbytes() <= SMALL_BYTES

    def _held(self, args: Sequence[Any], at: int) -> _Loose:
        """Never an activation itself: after `x += f(x)` the two would keep each other alive."""
        x = args[at]
        if x.is_inference():
            return _Loose(lambda: x)
        stand_in = witness = x.detach()
        if x.requires_grad and (x.is_leaf or at not in self._plain):
            stand_in = x
        elif x.requires_grad:
            with torch.enable_grad():
                stand_in = torch.ops.aten._unsafe_view.default(x, x.shape)
        return _Loose(lambda: stand_in, witness, version_of(x))


def _may_ask() -> bool:
    """A generator does not tell its state during a capture."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _copy(x: Tensor) -> Tensor:
    with torch.enable_grad():
        return x.clone()


def _weak(x: Tensor) -> _Loose:
    return _Loose(weakref.ref(x), None, None if x.is_inference() else version_of(x))


def _found(loose: _Loose) -> Tensor:
    if (x := loose.find()) is None:
        raise RuntimeError(
            f"{_AGAIN}, and has let go of an input that ordinary training does not need. Set CB_KEEP_INPUTS=1"
            " to keep all inputs until the backward."
        )
    if loose.version is not None:
        _require_unchanged(x if loose.witness is None else loose.witness, loose.version)
    return x


def _require_unchanged(x: Tensor, version: int) -> None:
    if version_of(x) != version:
        raise RuntimeError(
            f"{_AGAIN}, and its input of sizes {tuple(x.shape)} has since been modified by an inplace"
            " operation. Pass it a clone."
        )


def _is_only_a_tally(node: Node) -> bool:
    """Whether no result depends on this written input, as with a batch norm's statistics and count."""

    def is_statistic(user: Node) -> bool:
        return user.target is F.batch_norm and node in user.args[1:3] and user.args[5:6] == (True,)

    def is_count(user: Node) -> bool:
        return user.target == "add_" and user.all_input_nodes == [node] and not user.users

    return all(map(is_statistic, node.users)) or all(map(is_count, node.users))
