"""Decides whether a contender's results are right, against eager in a higher precision."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from compilebackend.passes.propagation.signature import tensors_in
from compilebackend.tools.bench.cases import Case, Step, bytes_of

Results = dict[str, list[Tensor]]  # the tensors of one group share one relative error

EAGER_ERRORS = 3  # a contender may be this many times as far from the reference as eager is
# Relative errors that always pass, since eager's own can be small by luck.
FLOORS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
SAME_PRECISION = 5  # scales the floor where the reference is only as exact as eager


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """In the L2 norm. NaN and infinity have to match."""
    if [t.shape for t in actual] != [t.shape for t in expected]:
        return math.inf
    off = size = 0.0
    for ours, theirs in zip(actual, expected):
        wide = torch.promote_types(theirs.dtype, torch.float32) if _inexact(theirs) else torch.float64
        ours, theirs = ours.to(wide), theirs.to(wide)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        off = math.hypot(off, _norm((ours - theirs).masked_fill(same, 0)))
        size = math.hypot(size, _norm(theirs.masked_fill(~theirs.isfinite(), 0)))
    error = off / (size or 1.0)
    return math.inf if math.isnan(error) else error


def _inexact(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


class _Start:
    """The values that a case's tensors had at first."""

    def __init__(self, case: Case) -> None:
        self.tensors = case.tensors if case.optimizer else case.buffers + case.inputs
        self.values = [tensor.detach().clone() for tensor in self.tensors]

    def results(self, step: Step, seed: int = 0) -> Results:
        """Of one step from those values."""
        with torch.no_grad():
            for tensor, value in zip(self.tensors, self.values):
                if not torch.equal(tensor, value):
                    tensor.copy_(value)
            for tensor in step.state:
                tensor.zero_()
        torch.manual_seed(seed)
        outputs, gradients = step()
        results = {f"output {n}": [t.detach().clone()] for n, t in enumerate(tensors_in(outputs))}
        results["gradients"] = [t.clone() for t in tensors_in(gradients)]
        # Differences, or a missing update would vanish beside the weights.
        pairs = [(tensor.detach(), value) for tensor, value in zip(self.tensors, self.values)]
        results["updates"] = [after - before for after, before in pairs if _inexact(after)]
        results["counters"] = [after.clone() for after, _ in pairs if not _inexact(after)]
        return results


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


class Judge:
    """Reseeds torch's generators and resets the case's tensors whenever it runs a step."""

    def __init__(self, case: Case) -> None:
        dtypes = {tensor.dtype for tensor in case.tensors} & FLOORS.keys()
        self.floor = max((FLOORS[dtype] for dtype in dtypes), default=FLOORS[torch.float32])
        exact = self._in_higher_precision(case, dtypes)
        self.start, eager = _Start(case), Step(case)
        first = self.start.results(eager)
        if exact is None:
            self.floor *= SAME_PRECISION
        self.reference = first if exact is None else exact
        self.eager_errors = self._errors(first)
        self.output_bytes = sum(bytes_of(first[group]) for group in first if group.startswith("output"))
        self.gradient_bytes = bytes_of(first["gradients"])

        after = _random_state(case.device)
        torch.manual_seed(0)
        self.is_random = not torch.equal(after, _random_state(case.device))
        # Another random stream can only be held to the distance between two of eager's.
        others = [self._errors(self.start.results(eager, seed)) for seed in (1, 2, 3) if self.is_random]
        self.reseeded_errors = {
            group: max(errors[group] for errors in [self.eager_errors, *others]) for group in self.reference
        }

    @staticmethod
    def _in_higher_precision(case: Case, dtypes: set[torch.dtype]) -> Results | None:
        if not dtypes or torch.float64 in dtypes:
            return None
        try:
            wide = case.copied().cast(torch.float64 if torch.float32 in dtypes else torch.float32)
            return _Start(wide).results(Step(wide))
        except (RuntimeError, TypeError):  # it holds tensors of its own, lacks a kernel, or does not fit
            return None

    def _errors(self, results: Results) -> dict[str, float]:
        groups = {**self.reference, **results}
        return {g: relative_error(results.get(g, []), self.reference.get(g, [])) for g in groups}

    def verdict(self, step: Step, own_random_stream: bool) -> tuple[float, str | None]:
        """The largest error, and what is wrong if anything is."""
        errors = self._errors(self.start.results(step))
        usual = self.reseeded_errors if own_random_stream else self.eager_errors
        for group, error in errors.items():
            if error > (limit := max(EAGER_ERRORS * usual.get(group, 0), self.floor)):
                return error, f"wrong {group}: the relative error is {error:.2g}, and the limit {limit:.2g}"
        return max(errors.values()), None
