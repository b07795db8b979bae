"""Stands between a fake mode and custom operators: infers missing fake kernels and repairs wrong devices."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from compilebackend.passes.propagation import aliasing, snippet
from compilebackend.passes.propagation.bags import with_eager_bags
from compilebackend.passes.propagation.findings import Finding, Kind, report
from compilebackend.passes.propagation.inference import Autocast, Inference
from compilebackend.passes.propagation.sandbox import CannotInfer, written_by
from compilebackend.passes.propagation.signature import (
    TensorSpec,
    describe,
    home_device,
    returned_argument,
    tensors_in,
    unbind,
)
from compilebackend.passes.propagation.strides import with_eager_strides
from compilebackend.torch_private import mocking, patches, registrations, trees
from compilebackend.torch_private.dynamo import break_graph
from compilebackend.torch_private.fakes import FakeTensorMode
from compilebackend.torch_private.operators import OpOverload, by_name, schema_of
from compilebackend.torch_private.tensors import storage_id


class Tracer(enum.Enum):
    """Who is tracing, which decides how to decline a call."""

    DYNAMO = enum.auto()
    DYNAMO_FULLGRAPH = enum.auto()
    BACKEND = enum.auto()  # AOTAutograd; declining makes Dynamo run the whole frame eagerly
    MOCKED_BODY = enum.auto()


class UntraceableOperator(mocking.UnsupportedOperator):
    """Raised out of the backend, so that Dynamo runs the frame eagerly."""

    def __init__(self, op: OpOverload, message: str) -> None:
        super().__init__(op)
        self.message = message

    def __str__(self) -> str:
        return self.message


def instrument(mode: FakeTensorMode, tracer: Tracer, infer: bool) -> None:
    patches.intercept(mode, lambda stock: _Propagator(mode, stock, tracer, infer))


class _Propagator:
    def __init__(self, mode: FakeTensorMode, stock: Any, tracer: Tracer, infer: bool) -> None:
        self.mode, self.stock, self.tracer, self.infer = mode, stock, tracer, infer
        self.shared: dict[int, tuple[OpOverload, Any]] = {}  # storages that a result shares with an argument

    def __call__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.shared and isinstance(op, OpOverload):
            self._check_writes(op, args, kwargs)
        if not registrations.is_custom(op) or not all(map(self.mode.is_our_fake, tensors_in((args, kwargs)))):
            results = with_eager_bags(op, args, kwargs, self.stock(op, types, args, kwargs))
            return with_eager_strides(op, args, results)
        if registrations.is_collective(op):
            return self.stock(op, types, args, kwargs)
        call = _CustomCall(self, op, types, args, kwargs)
        try:
            results = call.results()
        except CannotInfer as problem:
            self._decline(op, str(problem), call.advice or snippet.blank_fake_kernel(op))
        if self.tracer in (Tracer.DYNAMO, Tracer.DYNAMO_FULLGRAPH):
            self._note_sharing(op, call.arguments, results)
            if aliasing.needs_twin(op):
                aliasing.twin(op)  # a graph from the disk cache names it without being traced
        return results

    def _note_sharing(self, op: OpOverload, arguments: list[Any], results: Any) -> None:
        declared = schema_of(op).returns
        each = zip(declared, results if len(declared) > 1 else [results])
        fresh = tensors_in([value for result, value in each if returned_argument(op, result) is None])
        given = {storage_id(t) for t in tensors_in(arguments) if t.layout is torch.strided}
        for tensor in fresh:
            if tensor.layout is torch.strided and storage_id(tensor) in given:
                self.shared[storage_id(tensor)] = op, tensor.untyped_storage()

    def _check_writes(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Functionalization takes such a result for a copy, so a write would reach only one of the two."""
        for tensor in written_by(op, args, kwargs):
            if tensor.layout is torch.strided and storage_id(tensor) in self.shared:
                source, _ = self.shared[storage_id(tensor)]
                break_graph(
                    source.name(),
                    f"{source.name()} returns a view of its argument, and {op.name()} then writes to that "
                    "memory. Make the operator return a copy.",
                )

    def _decline(self, op: OpOverload, reason: str, advice: str) -> NoReturn:
        if self.tracer is Tracer.MOCKED_BODY:
            raise UntraceableOperator(op, reason)
        finding = Finding(
            op.name(), Kind.GRAPH_BREAK, f"cannot be part of a graph, because {reason}.", advice
        )
        if self.tracer is not Tracer.DYNAMO_FULLGRAPH:
            report(finding)
        if self.tracer is Tracer.BACKEND:
            raise UntraceableOperator(op, str(finding))
        break_graph(op.name(), str(finding))


class _CustomCall:
    def __init__(self, owner: _Propagator, op: OpOverload, types: Any, args: Any, kwargs: Any) -> None:
        self.owner, self.mode, self.op = owner, owner.mode, op
        self.declared = lambda: owner.stock(op, types, args, kwargs)
        self.written = written_by(op, args, kwargs)
        self.arguments = [*by_name(op, args, kwargs).values()]
        self.described = describe(self.arguments)
        self.device = home_device(self.arguments)
        self.advice: str | None = None  # the fake kernel to suggest, if the call is declined

    def results(self) -> Any:
        results = self._checked() if registrations.has_fake_kernel(self.op) else self._without_fake_kernel()
        if self.owner.tracer is not Tracer.MOCKED_BODY:
            snippet.remember(self.op, self.described, describe(results))
        return results

    def _without_fake_kernel(self) -> Any:
        if self.mode.can_run_unsafe_fallback(self.op):  # torch's own, which it can run on zeros
            return self.declared()
        if not schema_of(self.op).returns:
            raise CannotInfer(
                "it has no fake kernel, returns nothing and mutates nothing: a graph would drop it"
            )
        try:
            return self._inferred("has no fake kernel")
        except CannotInfer as problem:
            raise CannotInfer(f"it has no fake kernel and {problem}") from None

    def _inference(self) -> Inference:
        if not self.owner.infer:
            raise CannotInfer("infer_fakes is off")
        nested = lambda mode: instrument(mode, Tracer.MOCKED_BODY, infer=True)
        return Inference(self.mode, self.op, self.arguments, nested)

    def _inferred(self, fault: str) -> Any:
        inference = self._inference()
        outcome = inference.outcome()
        self.advice = snippet.fake_kernel(self.op, inference.arguments, outcome.results)
        if (autocast := self._autocast()) and inference.outcome(autocast).results != outcome.results:
            raise CannotInfer("its results change under autocast, which is off when a graph runs")
        results = inference.results(outcome)
        self._report(Kind.INFERRED, f"{fault}, so its results were inferred from a mocked run.", self.advice)
        return results

    def _autocast(self) -> Autocast:
        kind = self.device.type
        if self.owner.tracer not in (Tracer.DYNAMO, Tracer.DYNAMO_FULLGRAPH) or kind not in ("cpu", "cuda"):
            return None
        if registrations.has_kernel(self.op, f"Autocast{kind.upper()}"):
            return None
        with torch.overrides.enable_reentrant_dispatch():  # a dispatch mode runs with autocast masked
            return (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None

    def _checked(self) -> Any:
        """The fake kernel's results, unless it fails or puts them on a device that no input is on."""
        before = describe(self.written)
        try:
            with mocking.attempt(self.mode):
                results = self.declared()
        except mocking.DELIBERATE:
            raise
        except Exception as error:
            return self._after_failure(error)
        if before != describe(self.written) and not self._same_sizes(before):
            raise CannotInfer("it resizes an argument")
        leaves = trees.tree_leaves(results)
        if not any(map(self._is_suspect, leaves)):
            return results
        devices = self._devices_from_body(results) or self._devices_from_fake_kernel(leaves)
        devices = [device if self._is_suspect(leaf) else None for leaf, device in zip(leaves, devices)]
        if all(device is None or device == leaf.device for leaf, device in zip(leaves, devices)):
            return results
        return self._repaired(results, devices)

    def _same_sizes(self, before: tuple[Any, ...]) -> bool:
        """Sizes also change their spelling when a fake kernel's checks show two symbols to be equal."""
        env = self.mode.shape_env
        now = lambda size: size if isinstance(size, int) else env.replace(size)
        return all(was.map(now).sizes == spec.sizes for was, spec in zip(before, describe(self.written)))

    def _is_suspect(self, leaf: Any) -> bool:
        if not isinstance(leaf, torch.Tensor) or leaf.device.type not in ("cpu", "meta"):
            return False
        asked_for = any(isinstance(a, torch.device) and a == leaf.device for a in self.arguments)
        passed_on = any(leaf is tensor for tensor in self.written)
        return leaf.device != self.device and not asked_for and not passed_on

    def _devices_from_body(self, results: Any) -> list[torch.device | None] | None:
        try:
            real = trees.tree_leaves(self._inference().outcome().results)
        except CannotInfer:
            return None
        if len(real) != len(trees.tree_leaves(results)):
            return None
        return [spec.device if isinstance(spec, TensorSpec) else None for spec in real]

    def _devices_from_fake_kernel(self, leaves: list[Any]) -> list[torch.device | None]:
        """Tells a CPU result that was asked for from one that got the default device. None: as declared."""
        on_meta = [isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in leaves]  # never real
        env = self.mode.shape_env
        discarding = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
        with discarding, mocking.with_torch_functions(), self.device:
            moved = self.declared()
        pairs = zip(leaves, trees.tree_leaves(moved))
        defaulted = [self._is_suspect(leaf) and other.device != leaf.device for leaf, other in pairs]
        if self.device.type == "meta":
            return [self.device if wrong else None for wrong in defaulted]
        if any(defaulted) and self.owner.tracer is Tracer.DYNAMO:
            self.advice = snippet.fake_kernel(self.op, self.described, describe(moved))
            raise CannotInfer(f"its fake kernel omits a result's device, which may be cpu or {self.device}")
        # Where the graph cannot be broken the declaration stands, and `conform` raises if it is wrong.
        return [self.device if wrong else None for wrong in on_meta]

    def _after_failure(self, error: Exception) -> Any:
        """A forgotten device can also crash a fake kernel, as it does every kernel registered for Meta."""
        try:
            with mocking.attempt(self.mode), mocking.with_torch_functions(), self.device:
                results = self._declared_on_device()
        except Exception:
            with contextlib.suppress(CannotInfer):
                return self._inferred(f"has a fake kernel that raises {type(error).__name__}")
            raise error from None
        return self._repaired(results, self._devices_from_body(results))

    def _declared_on_device(self) -> Any:
        if (kernel := registrations.python_meta_kernel(self.op)) is None:
            return self.declared()
        args, kwargs = unbind(self.op, self.arguments)
        with self.mode:
            place = lambda result: _placed(result, self.device if result.is_meta else None)
            return trees.tree_map_only(torch.Tensor, place, kernel(*args, **kwargs))

    def _repaired(self, results: Any, devices: list[torch.device | None] | None) -> Any:
        if devices is not None:
            leaves, structure = trees.tree_flatten(results)
            with self.mode:
                results = trees.tree_unflatten(list(map(_placed, leaves, devices)), structure)
        advice = snippet.fake_kernel(self.op, self.described, describe(results))
        self._report(Kind.DEVICE, "has a fake kernel that puts a result on the wrong device.", advice)
        return results

    def _report(self, kind: Kind, description: str, advice: str) -> None:
        if self.owner.tracer is not Tracer.MOCKED_BODY:
            report(Finding(self.op.name(), kind, description, advice))


def _placed(leaf: Any, device: torch.device | None) -> Any:
    if device is None or leaf is None or leaf.device == device:
        return leaf
    return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=device)
