"""Runs a program eagerly and works out how far a correct compiler may differ from it.

A value is exact if no legal order of sums, fused multiply-add or skipped rounding can change it. Exact
values have to match, and only they may reach a comparison or another jump. For the others, the program is
run again with noise of a few ULP on every operator, which shows how much it amplifies rounding.
"""

import contextlib
import functools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.fuzz.outcomes import TOLERANCES, observe, on_host, outcome, within_tolerance
from tests.fuzz.programs import Kind, namespace

LARGEST_VALUE = 2.0**13  # well inside float16, which eager would overflow where a kernel does not
FINEST_GRID = 2.0**-12
NOISE = {torch.float64: 2.0**-47, torch.float32: 2.0**-19, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
NOISY_RUNS = 8
NOISE_MARGIN = 4  # times the largest change that the noise made


class Unfit(Exception):
    """Eager rejects the program, or does not define its answer."""


def _peak(x):
    return x.detach().double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def _grid(x):
    """The largest power of two, up to 1, of which every element is a multiple; 0 if that is very small."""
    if not x.is_floating_point():
        return 1
    units = x.detach().double().nan_to_num(0, 0, 0) / FINEST_GRID
    if units.frac().any():
        return 0
    units = units.long() | int(1 / FINEST_GRID)
    return (units & -units).min().item() * FINEST_GRID if x.numel() else 1


def _is_short(operands, result):
    """Whether every partial sum of products fits in float32, and the result in its own dtype."""
    grid = math.prod(map(_grid, operands)) / 2  # a constant may be a half
    terms = max(x.numel() for x in operands) / max(result.numel(), 1)
    terms = max(terms, *(size for x in operands for size in x.shape), 1)
    bound = 4 * terms * math.prod(max(_peak(x), 1) for x in operands)
    return bound < grid * 2**24 and _peak(result) * torch.finfo(result.dtype).eps < grid


def memory(x):
    return x.untyped_storage()._cdata


class Trace:
    """The values of one eager call, a statement at a time."""

    def __init__(self):
        self.values, self._scope, self._inexact = {}, namespace(), set()

    def is_exact(self, x):
        return memory(x) not in self._inexact

    def run(self, statement):
        """Returns whether what the statement wrote is exact."""
        operands = [self.values[name] for name in statement.operands]
        exact, kind = all(map(self.is_exact, operands)), statement.kind
        jumps = kind is Kind.JUMP or (kind is Kind.KINK and any(x.requires_grad for x in operands))
        if jumps and not exact:
            raise Unfit("a jump in an inexact value")
        infinite = kind is not Kind.FREE and any(x.isinf().any() for x in operands)
        if infinite and not (exact and kind in (Kind.MOVE, Kind.RING)):
            raise Unfit("an infinity whose fate depends on the formula")
        if statement.name is None:
            self._check_update(statement, operands)
            operands = [x.detach().clone() for x in operands]
        try:
            exec(str(statement), self._scope, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError, AssertionError) as error:
            raise Unfit(str(error)) from None
        result = self.values[statement.name or statement.operands[0]]
        if kind is Kind.FREE:
            return False
        if result.is_floating_point():
            if _peak(result) > LARGEST_VALUE or (result.isinf().any() and not infinite):
                raise Unfit("a large value")
            exact &= kind is not Kind.SMOOTH and (kind is not Kind.RING or _is_short(operands, result))
        elif not exact:
            raise Unfit("an integer made from an inexact value")
        # A name may be used again after a rejected statement, and so may its memory's address.
        self._scope.setdefault("kept", []).append(result)
        if not exact:
            self._inexact.add(memory(result))
        return exact

    def _check_update(self, statement, operands):
        target, *sources = operands
        if ".clone()" not in statement.code and any(
            memory(x) == memory(target) and x is not target for x in sources
        ):
            raise Unfit("an update that overlaps its source")
        if not target.is_floating_point() and any(x.is_floating_point() for x in sources):
            raise Unfit("a float that may not fit the integer")


class _Noise(TorchDispatchMode):
    """Disturbs what goes into each operator, which stands for the order of its sums, and what comes out."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def disturbed(self, x, floor=0):
        if not torch.is_tensor(x) or x.dtype not in NOISE:
            return x
        noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float64) * NOISE[x.dtype]
        return torch.empty_like(x).copy_(x + noise * (x.abs().nan_to_num(0, 0) + floor))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        floats = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.dtype in NOISE]
        if op.is_view or op is torch.ops.aten._unsafe_view.default or not floats:
            return result
        again = result if op._schema.is_mutable else op(*tree_map(self.disturbed, args), **kwargs or {})
        for x, other in zip(
            floats, (x for x in tree_leaves(again) if torch.is_tensor(x) and x.dtype in NOISE)
        ):
            x.copy_(self.disturbed(other, floor=1 / 16))
        return result


class Oracle:
    """Judges one call of a program. Exactness and noise are worked out on the CPU."""

    def __init__(self, program, call):
        self.program, self.call = program, call
        trace, args = Trace(), program.arguments(call, "cpu")
        trace.values.update(zip(program.names, args))
        self._exact_statements = [trace.run(statement) for statement in program.statements]
        try:
            self.expected = outcome(args, [trace.values[name] for name in program.outputs])
        except RuntimeError as error:  # an update overwrote what the backward needs
            raise Unfit(str(error)) from None
        self._classify(trace)

    def _classify(self, trace):
        gradients = {label: x for label, x in self.expected.items() if label.startswith("gradient")}
        if not all(x.isfinite().all() and _peak(x) <= LARGEST_VALUE for x in gradients.values()):
            raise Unfit("a large gradient")
        self.exact = {
            label for label, x in self.expected.items() if label not in gradients and trace.is_exact(x)
        }

    @functools.cached_property
    def unread(self):
        """The positions, among the arguments and then the results, of those that the backward never reads."""
        args, saved = self.program.arguments(self.call, "cpu"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda x: x):
            results = self.program.function()(*args)
        return [at for at, x in enumerate((*args, *results)) if memory(x) not in set(map(memory, saved))]

    def _noisy_outcome(self, seed):
        args, noise = self.program.arguments(self.call, "cpu"), _Noise(seed)
        values = dict(zip(self.program.names, args))
        for statement, exact in zip(self.program.statements, self._exact_statements):
            with contextlib.nullcontext() if exact else noise:
                exec(str(statement), namespace(), values)
        with noise:
            return outcome(args, [values[name] for name in self.program.outputs])

    @functools.cached_property
    def _noisy_outcomes(self):
        return [self._noisy_outcome(seed) for seed in range(NOISY_RUNS)]

    def agree(self, label, want, got):
        if label in self.exact:
            want, got = on_host(want), on_host(got)
            return (want == got) | (want.isnan() & got.isnan())
        if (close := within_tolerance(label, want, got)).all():
            return close
        spread = max(
            _peak(on_host(run[label]) - on_host(self.expected[label])) for run in self._noisy_outcomes
        )
        return close | ((on_host(want) - on_host(got)).abs() <= NOISE_MARGIN * spread)


class ChainOracle(Oracle):
    """For programs in which NaN and infinity may go anywhere. Eager in float64 shows what rounding does."""

    def _classify(self, trace):
        args = self.program.arguments(self.call, "cpu")
        wide = [on_host(x).requires_grad_(x.requires_grad) for x in args]
        self.precise = observe(self.program.function(), wide)

    def agree(self, label, want, got):
        rtol = TOLERANCES.get(want.dtype, (0, 0))[0]
        want, got, precise = map(on_host, (want, got, self.precise[label]))
        if not want.is_floating_point():
            return (got == want) | (got == precise)
        allowed = rtol * max(_peak(want), 1) + NOISE_MARGIN * _peak(want - precise)
        close = lambda a, b: torch.isclose(a, b, 0, allowed, equal_nan=True)
        return close(got, want) | ~close(want, precise)  # or else an underflow or an overflow decided it


def oracle_for(program, call):
    return (ChainOracle if program.block else Oracle)(program, call)
