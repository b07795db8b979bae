"""Draws a program from a seed, by proposing statements and keeping those whose answer eager defines."""

import functools
import itertools
import math
import random

import torch

from tests.fuzz import templates
from tests.fuzz.oracle import Oracle, Trace, Unfit
from tests.fuzz.programs import Input, Program, Statement

# On both sides of the unrolling limit, of vector widths and of block sizes.
SIZES = (*range(1, 11), 2, 3, 9, 12, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 129, 257)
LONG_SIZES = (1024, 1031, 4100, 20_000, 70_001)
SMALL, LARGE = 4000, 300_000  # elements of a tensor; the large ones reach threads and split reductions
MAX_TRIED = 10 * LARGE  # elements
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Shares of all programs. Symbolic sizes need Dynamo, and cost twenty times as much as a direct compile.
DYNAMIC, THROUGH_DYNAMO, CHUNKED = 0.015, 0.01, 0.2
PARTITIONED = 0.15  # of those with gradients: only through Dynamo are there two passes
OVERLAPPING_VIEWS = (".expand", ".unfold")  # eager does not define a write through these


def _worst_size(statement, trace):
    """Of what a statement computes. Only matmuls and broadcasts of three operands multiply large sizes."""
    shapes = [trace.values[name].shape for name in statement.operands]
    if ".mT" in statement.code and len(shape := shapes[0]) > 1:
        return math.prod(shape[:-2]) * shape[-1 if ".mT @" in statement.code else -2] ** 2
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return math.prod(map(max, columns)) if len(set(statement.operands)) > 2 else 0


class Draft:
    def __init__(self, rng, dynamic, large):
        self.rng = rng
        self.traces = [Trace() for _ in range(2 if rng.random() < dynamic else 1)]
        self.gradients = rng.random() < 0.2
        self.nan = not self.gradients and rng.random() < 0.1
        weights = (10, 2, 6, 4, 0, 0) if self.gradients else (20, 2, 3, 2, 1, 1)
        self.dtype = rng.choices((*FLOATS, torch.int64, torch.int32), weights)[0]
        self.limit = LARGE if rng.random() < large else SMALL
        self.inputs, self.statements, self.names, self.read_only = [], [], [], set()
        self.add_input(self.first_shapes())

    def first_shapes(self):
        rng = self.rng
        while True:
            pool = [
                rng.choice(SIZES),
                rng.choice(SIZES),
                rng.choice(LONG_SIZES if self.limit == LARGE else SIZES),
            ]
            shape = [rng.choice(pool) for _ in range(rng.choice((1, 2, 2, 2, 3, 3, 3, 4)))]
            if rng.random() < 0.02:
                shape[rng.randrange(len(shape))] = 0
            others = {size: size * rng.randint(1, 2) + 2 * rng.randint(0, 2) for size in pool if size > 1}
            shapes = (tuple(shape), tuple(others.get(size, size) for size in shape))[: len(self.traces)]
            if (self.limit // 10) * (self.limit == LARGE) <= math.prod(shapes[-1]) <= self.limit:
                return shapes

    def value(self, name):
        return self.traces[0].values[name]

    def shapes(self, name):
        return tuple(tuple(trace.values[name].shape) for trace in self.traces)

    def add_input(self, shapes, dtype=None):
        rng, options, rank = self.rng, {}, len(shapes[0])
        dtype = dtype or (self.dtype if rng.random() < 0.85 else rng.choice((*FLOATS, *INTEGERS, torch.bool)))
        if rank > 1 and rng.random() < 0.3:
            options["order"] = tuple(rng.sample(range(rank), rank))
        if rank and rng.random() < 0.2:
            options |= rng.choice(({"margin": 1}, {"margin": 3}, {"step": 2}, {"step": 3, "margin": 1}))
        if dtype.is_floating_point and (self.nan or self.gradients) and rng.random() < 0.8:
            options["nan" if self.nan else "requires_grad"] = True
        new = Input(f"x{len(self.inputs)}", tuple(shapes), dtype, rng.randrange(1000), options)
        self.inputs.append(new)
        self.names.append(new.name)
        for call, trace in enumerate(self.traces):
            trace.values[new.name] = new.make(call, "cpu")
        return new.name

    def pick(self, fits=lambda name: True):
        """Mostly a recent value, which makes chains, and otherwise any, which makes siblings."""
        names = [name for name in self.names if fits(name)]
        if not names:
            return None
        return names[-1] if self.rng.random() < 0.5 else self.rng.choice(names)

    def propose(self):
        """Adds a statement if it is fit. A failed update may have written something, so it ends the draft."""
        rng, inputs, names = self.rng, len(self.inputs), len(self.names)
        template, kind, update = rng.choice(rng.choices(templates.FAMILIES, templates.WEIGHTS)[0])
        blanks = Blanks(self, self.pick(lambda name: not (update and name in self.read_only)))
        statement = Statement(
            None if update else f"v{len(self.statements)}", template.format_map(blanks), kind
        )
        versions = [trace.values[blanks.a]._version for trace in self.traces]
        try:
            for trace in self.traces:
                if _worst_size(statement, trace) > MAX_TRIED:
                    raise Unfit("a tensor too large to try")
                trace.run(statement)
                result = trace.values[statement.name or blanks.a]
                if result.numel() > 2 * self.limit or result.dim() > 5:
                    raise Unfit("a large tensor")
        except Unfit:
            if versions != [trace.values[blanks.a]._version for trace in self.traces]:
                raise
            del self.inputs[inputs:], self.names[names:]
            return
        self.statements.append(statement)
        if statement.name:
            self.names.append(statement.name)
            inherits = blanks.a in self.read_only and torch._C._is_alias_of(result, trace.values[blanks.a])
            if inherits or any(view in template for view in OVERLAPPING_VIEWS) or ".detach" in template:
                self.read_only.add(statement.name)

    def finish(self):
        used = {name for statement in self.statements if statement.name for name in statement.operands}
        results = [statement.name for statement in self.statements if statement.name]
        outputs = [name for name in results if name not in used or self.rng.random() < 0.12]
        direct = len(self.traces) == 1 and self.rng.random() > (
            PARTITIONED if self.gradients else THROUGH_DYNAMO
        )
        chunk = self.rng.choice((3, 4, 7, 16, 50)) if self.rng.random() < CHUNKED else None
        return Program(tuple(self.inputs), tuple(self.statements), tuple(outputs), direct, chunk)


class Blanks:
    """Fills a template whose main operand is `a`. A blank that appears twice gets the same text."""

    def __init__(self, draft, a):
        self.draft, self.rng, self.a = draft, draft.rng, a
        self.shapes = draft.shapes(a)
        self.rank = len(self.shapes[0])
        self.d, self.e = self.rng.sample(range(self.rank), 2) if self.rank > 1 else (0, 0)
        self.before = ":, " * self.d  # a subscript up to dimension d
        self.extents = [shape[self.d] if shape else 1 for shape in self.shapes]
        self.k = self.rng.choice((2, -1, 3, 0.5, -1.5, 1, 0))
        self.keep = self.rng.random() < 0.6
        self.shift, self.few = self.rng.randint(-2, 2), self.rng.randint(2, 3)
        self.float, self.integer = self.rng.choice(FLOATS), self.rng.choice(INTEGERS)
        self.order = self.rng.sample(range(self.rank), self.rank)
        self.dims = sorted(self.order[: self.rng.randint(1, max(self.rank, 1))])
        self.padding = tuple(self.rng.randint(-1, 3) for _ in range(self.rng.choice((2, 4))))
        self.slice = self.before + self.rng.choice(("1:", ":-1", "::2", "1::3", "1:-1", ":1", "2:7"))
        self.reversal = f"torch.arange({a}.shape[{self.d}] - 1, -1, -1, device={a}.device)"
        half = f"{a}.shape[{self.d}] // 2"
        self.signed = f"(torch.arange({a}.shape[{self.d}], device={a}.device) - {half})"
        self.period = self.rng.choice((2, 3, 4, 8, 64))

    def __getitem__(self, blank):
        return getattr(self, blank)

    def _operand(self, shapes, fits, dtype=None):
        """A value that `fits`, or else a new input."""
        draft = self.draft
        fitting = lambda name: (
            name != self.a and dtype in (None, draft.value(name).dtype) and fits(draft.shapes(name))
        )
        return (self.rng.random() < 0.85 and draft.pick(fitting)) or draft.add_input(shapes, dtype)

    def _exactly(self, shapes):
        return self._operand(shapes, tuple(shapes).__eq__, self.draft.value(self.a).dtype)

    def _broadcasting(self, dtype=None):
        def fits(shapes):
            pairs = [list(zip(own[::-1], other[::-1])) for own, other in zip(self.shapes, shapes)]
            growth = math.prod(m for n, m in pairs[-1] if n == 1) * math.prod(
                shapes[-1][: -self.rank or None]
            )
            small = growth * math.prod(self.shapes[-1]) <= 2 * self.draft.limit
            return small and all(1 in (n, m) or n == m for call in pairs for n, m in call)

        kept = [self.rng.random() < 0.75 for _ in range(self.rank)]
        first = self.rng.choice((0, 0, self.rng.randint(0, self.rank)))
        shapes = [
            tuple(size if keep else 1 for size, keep in zip(shape, kept))[first:] for shape in self.shapes
        ]
        return self._operand(shapes, fits, dtype)

    b = functools.cached_property(lambda self: self._broadcasting())
    c = functools.cached_property(lambda self: self._broadcasting())
    mask = functools.cached_property(lambda self: self._broadcasting(torch.bool))
    twin = functools.cached_property(lambda self: self._exactly(self.shapes))
    row = property(lambda self: self._exactly([shape[-1:] for shape in self.shapes]))

    @functools.cached_property
    def level(self):
        """The same all along d."""
        return self._exactly([(*shape[: self.d], 1, *shape[self.d + 1 :]) for shape in self.shapes])

    @functools.cached_property
    def matrix(self):
        columns = self.rng.choice(SIZES[:20])
        return self._exactly([(*shape[-1:], columns) for shape in self.shapes])

    def _indices(self, shapes):
        source = self._operand(shapes, tuple(shapes).__eq__, torch.int64)
        return f"({source} * 37 % {self.a}.shape[{self.d}])"

    @functools.cached_property
    def picks(self):
        """A list of positions along d."""
        return self._indices([(self.rng.randint(1, min(self.extents[0], 30) + 2),)] * len(self.shapes))

    @functools.cached_property
    def places(self):
        """A position along d for each element."""
        return self._indices(self.shapes)

    def _divisor(self, number):
        return self.rng.choice([n for n in range(2, 40) if not number % n] or [1])

    @functools.cached_property
    def divisor(self):
        return self._divisor(math.gcd(*self.extents))

    @functools.cached_property
    def factors(self):
        """A shape with as many elements, whose dimensions need not line up with the old ones."""
        rest, shape = math.gcd(*map(math.prod, self.shapes)), [-1]
        for _ in range(self.rng.randint(1, 2)):
            shape.append(self._divisor(rest))
            rest //= shape[-1]
        return self.rng.sample(shape, len(shape))


def generate(seed, dynamic=DYNAMIC, large=0.03):
    """`dynamic` and `large` are the chances of symbolic sizes and of large tensors."""
    rng = random.Random(seed)
    while True:
        draft = Draft(rng, dynamic, large)
        length = rng.randint(3, 14 if len(draft.traces) == 1 else 8)
        try:
            while len(draft.statements) < length:
                draft.propose()
            program = draft.finish()
            for call in range(program.calls if draft.gradients else 0):
                Oracle(program, call)
        except Unfit:
            continue
        return program
