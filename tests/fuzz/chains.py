"""Draws programs around a wide product: attention of any formula, losses, and reductions over a product."""

import functools
import random
import re

import torch

from tests.fuzz.oracle import Unfit, oracle_for
from tests.fuzz.programs import Input, Kind, Program, Statement

LENGTHS = (17, 31, 32, 33, 48, 50, 64, 65, 96, 100, 129)
DTYPES = {torch.float32: 16, torch.float64: 1, torch.bfloat16: 2}
# Shares of all programs. Gradients mostly go through torch.compile, which alone computes products again.
DYNAMIC, GRADIENTS, ODD_VALUES = 0.06, 0.3, 0.3
PARTITIONED = 0.6
PLAIN = 0.5  # these go without the steps that keep hidden columns from being skipped, which are
UNPLAIN = re.compile(r"mean|amax|norm|cat|\(-2\)|sin|gelu|flip|roll|pad|sum|:1|mT|sigmoid|log_|max=")

# Of the rows `i` and the columns `j`, which `d` is the difference of.
LINEAR_MASKS = (
    *(
        "{d} >= 0",
        "{d} > 0",
        "{d} >= -{n}",
        "{d} >= {n}",
        "{d} <= 0",
        "{j} <= {i}",
        "{j} < {n}",
        "{i} >= {n}",
    ),
    *("({d} >= 0) & ({d} < {n})", "{d}.abs() <= {n}", "~(({d} < 0) | ({d} > {n}))", "{d} == 0"),
    *("2 * {j} <= {i}", "{i} + {j} < 3 * {n}", "{i} // {n} == {j} // {n}", "{i} // {n} >= {j} // {n}"),
    *("({d} >= 0) & (({d} < {n}) | ({j} < 2))", "({d} >= 0) & ({d} % 3 == 0)", "{d}.int() >= 0"),
)
LOADED_MASKS = (
    *("{flags}", "{flags} & ({d} >= 0)", "{flags}.tril()", "{by_row} * 9 + {i} >= {j}", "{by_column} > -3"),
    *("({by_row} > -3) & ({d} >= 0)", "({by_head} + 4) * 8 > {d}.abs()", "{by_row} == {by_column}"),
)
HIDINGS = (
    *("{s}.masked_fill(~{keep}, {low})", "torch.where({keep}, {s}, {low})"),
    "{s} + torch.where({keep}, 0.0, {low}).to({s}.dtype)",
)
REARRANGEMENTS = (
    *("{s}.flatten(0, -2).view({s}.shape)", "{s}.mT.contiguous().mT", "{s}.flip(-1)", "{s}.roll(3, -1)"),
    *("{s}.clone().mul_(2).masked_fill_(~{keep}, 0)", "{s} + {s}[..., :1]", "{s} - {s}[..., :1, :]"),
    *(
        "{s} + {s}.sum(0, keepdim=True)",
        "{s}.to(torch.promote_types({s}.dtype, torch.float32)).to({s}.dtype)",
    ),
    *("F.pad({s}, (1, 0))[..., :-1]", "{s} + {sibling}", "{s} * {sibling}.sign()"),
)
ZEROINGS = ("{s} * {keep}", "{s}.masked_fill(~{keep}, 0)", "torch.where({keep}, {s}, 0)")
LOWS = (*["-torch.inf"] * 3, "-1e9", "-1e4", "-1e30", "-3.0")
# These keep short numbers exact, so that ties and kinks fall where eager's do.
EXACT_STEPS = (
    *("{s} * 0.5", "-{s}", "{s} + {bias}", "{s} + {by_row}", "{s} - {by_column}", "{s} * {by_head} / 4"),
    *("{s} - {by_head}.abs() * {d} / 16", "{s} + {table}[..., {d}.clamp(-4, 4) + 4]", "{s}.relu()"),
    *("{s}.clamp(-2, 2)", "{s} - {s}.amax(-1, keepdim=True)", "{s} * {by_column} / 4", "{s}.tril({n})"),
)
SMOOTH_STEPS = (
    *(
        "4 * torch.tanh({s} / 4)",
        "{s} * 0.37",
        "{s} - {s}.mean(-1, keepdim=True)",
        "F.gelu({s})",
        "{s}.sin()",
    ),
    *(
        "F.layer_norm({s}, {s}.shape[-1:], eps=0.1)",
        "{s} / (1 + {d}.abs())",
        "{s} + {s}.mean(-2, keepdim=True)",
    ),
)
SOFTMAXES = (
    *["{s}.softmax(-1)"] * 4,
    *("torch.ops.aten._safe_softmax({s}, -1)", "{s}.log_softmax(-1).exp()", "{s}.softmax(-2)"),
    "({s} - {s}.logsumexp(-1, keepdim=True)).exp()",
    "(e := ({s} - {s}.amax(-1, keepdim=True).detach()).exp()) / e.sum(-1, keepdim=True)",
    "torch.cat([{s}, {by_row}.expand(*{s}.shape[:-1], 1)], -1).softmax(-1)[..., :-1]",
    *("{s}.sigmoid()", "({s} / 4).clamp(max=4).exp()"),
)
WEIGHTS = ("{s}", "{s}.sigmoid()", "{s}.square() / 16", "(-{s}.square()).exp()", "F.silu({s})")
REDUCTIONS = (
    *("{s}.sum({dim})", "{s}.mean({dim})", "{s}.logsumexp({dim})", "{s}.square().sum()", "{s}.var({dim})"),
    *("{s}.sum((-1, -2))", "{s}.sum(0)", "{s}.norm(dim={dim})", "{s}[..., 3]", "{s}.diagonal(0, -1, -2) * 2"),
    *("{s}.cumsum(-1).mean(-1)", "{s}[..., 1:, ::2].sum({dim})", "{s}.flip(-1).mul({by_column}).sum(-1)"),
)
EXTREMES = (
    *("{s}.amax({dim})", "{s}.amin({dim})", "{s}.argmax({dim})", "{s}.min({dim}).values", "{s}.amax()"),
    *("({s} > 1).sum({dim})", "({s} > 6).any({dim})", "{s}.amax(-1).sum(-1)"),
)
LOSSES = (
    "F.cross_entropy({s}, {y}, reduction={how!r})",
    "F.cross_entropy({s}, {y}, {weights}.detach().abs() + 1, ignore_index=3, reduction={how!r})",
    "F.cross_entropy({s}, {y}, label_smoothing=0.125, ignore_index=0, reduction={how!r})",
    "F.cross_entropy({s}[:-1], {y}[1:], reduction={how!r})",
    "F.nll_loss({s}.log_softmax(-1), {y}, reduction={how!r})",
    "{s}.log_softmax(-1).gather(1, {y}[:, None])",
    "{s}.logsumexp(-1) - {s}.gather(1, {y}[:, None])[:, 0]",
    "F.cross_entropy({s}, {y}) + {s}.logsumexp(-1).square().mean() / 8",
    "-({s}.softmax(-1) * {s}.log_softmax(-1)).sum(-1)",
)


class Sketch:
    """A letter names a size: Batch, Heads, Groups, M rows, N columns, Depth, and E of the values."""

    def __init__(self, rng, dynamic):
        self.rng, self.inputs, self.statements = rng, [], []
        self.gradients, self.odd = rng.random() < GRADIENTS, rng.random() < ODD_VALUES
        self.dtype = rng.choices(list(DTYPES), list(DTYPES.values()))[0]
        rows, groups = rng.choice(LENGTHS), rng.randint(1, 2)
        first = {
            "B": rng.randint(1, 3),
            "G": groups,
            "H": groups * rng.randint(1, 3),
            "M": rows,
            "1": 1,
            "9": 9,
        }
        first |= {"N": rng.choice((rows, rng.choice(LENGTHS))), "D": rng.choice((1, 2, 4, 4, 7, 8))}
        first["E"] = rng.choice((1, 3, 8, first["D"]))
        more = rng.choice((-10, 1, 37))
        second = first | {"M": rows + more, "N": first["N"] + more}
        self.sizes = [first, second][: 1 + (rng.random() < dynamic)]
        self.plain = rng.random() < PLAIN
        self.lead, self.s = rng.choice(("BH", "BH", "B", "")), None

    def input(self, letters, dtype=None, fixed=False):
        rng, options = self.rng, {}
        if len(letters) > 1 and rng.random() < 0.25:
            options["order"] = tuple(rng.sample(range(len(letters)), len(letters)))
        if rng.random() < 0.1:
            options |= rng.choice(({"margin": 1}, {"step": 2}))
        if not (dtype or fixed) and self.gradients and rng.random() < 0.8:
            options["requires_grad"] = True
        if not (dtype or fixed) and self.odd and rng.random() < 0.4:
            options["nan"] = True
        shapes = tuple(tuple(sizes[letter] for letter in letters) for sizes in self.sizes)
        self.inputs.append(
            Input(f"x{len(self.inputs)}", shapes, dtype or self.dtype, rng.randrange(1000), options)
        )
        return self.inputs[-1].name

    def let(self, *templates, **given):
        """Adds one of the templates. Its other blanks are attributes."""
        sketch = self

        class Blanks(dict):
            def __missing__(self, blank):
                return self.setdefault(blank, getattr(sketch, blank))

        code = self.rng.choice(templates).format_map(Blanks(given))
        self.statements.append(Statement(f"v{len(self.statements)}", code, Kind.FREE))
        return self.statements[-1].name

    def step(self, templates, chance=1):
        if self.rng.random() < chance:
            self.s = self.let(*(each for each in templates if not (self.plain and UNPLAIN.search(each))))

    def _broadcast(self, letters, dtype=None):
        lead = "".join(self.rng.choice((letter, "1")) for letter in self.lead)
        return self.input(self.rng.choice((lead, "")) + letters, dtype)

    def _positions(self, dim):
        return self.let(
            f"torch.arange({self.s}.shape[{dim}], device={self.s}.device)" + "[:, None]" * (dim == -2)
        )

    i = functools.cached_property(lambda self: self._positions(-2))
    j = functools.cached_property(lambda self: self._positions(-1))
    d = functools.cached_property(lambda self: self.let("{i} - {j}"))
    n = property(lambda self: self.rng.choice((1, 5, 15, 16, 17, 40)))
    dim = property(lambda self: self.rng.choice((-1, -1, -2)))
    low = property(lambda self: self.rng.choice(LOWS[:4] if self.plain else LOWS))
    how = property(lambda self: self.rng.choice(("mean", "sum", "none")))
    bias = property(lambda self: self._broadcast("MN"))
    flags = property(lambda self: self._broadcast("MN", torch.bool))
    by_row = property(lambda self: self._broadcast("M1"))
    by_column = property(lambda self: self._broadcast("1N"))
    by_head = property(lambda self: self._broadcast("11"))
    table = property(lambda self: self.input(self.lead[-1:] + "9"))
    weights = property(lambda self: self.input("N", fixed=True))
    sibling = property(
        lambda self: self.let("{a} @ {b}.mT / 4", a=self._broadcast("MD"), b=self._broadcast("ND"))
    )
    keep = property(lambda self: self.let(*self.rng.choice((LINEAR_MASKS, LINEAR_MASKS, LOADED_MASKS))))

    def operand(self, letters):
        """Perhaps quantised, and perhaps shared among heads."""
        rng, lead = self.rng, self.lead
        shared = rng.choice((lead, lead, "BG", "B1", "1H")) if lead == "BH" else rng.choice((lead, lead, ""))
        if rng.random() < 0.15:
            packed, scales = self.input(shared + letters, torch.int8), self.input(shared + letters[0] + "1")
            x = self.let(f"{packed}.to({scales}.dtype) * {scales} / 8", f"(({packed} & 3) - 2) * {scales}")
        else:
            x = self.input(shared + letters)
        times = self.sizes[0]["H"] // self.sizes[0]["G"]
        repeats = (
            f"{x}.repeat_interleave({times}, 1)",
            f"{x}[:, :, None].expand(-1, -1, {times}, -1, -1).flatten(1, 2)",
        )
        return self.let(*repeats) if shared == "BG" else x

    def product(self):
        a, b = self.input(self.lead + "MD"), self.operand("ND")
        spellings = "{a} @ {b}.mT / 4", "({a} / 4) @ {b}.mT", "({b} @ {a}.mT).mT / 4"
        self.s = self.let(
            *spellings, *spellings[:2], "torch.einsum('...id,...jd->...ij', {a}, {b}) / 4", a=a, b=b
        )
        self.step(EXACT_STEPS, 0.5)
        self.step(EXACT_STEPS, 0.2)
        self.step(REARRANGEMENTS, 0.2)
        if not self.gradients and self.odd:
            self.step(["{s} * 2.0**30"], 0.1)

    def attention(self):
        self.product()
        self.step(SMOOTH_STEPS, 0.3)
        if self.rng.random() < 0.75:
            self.step(HIDINGS, 0.85)
            self.step(HIDINGS, 0.2)
            scores = self.s
            self.step(SOFTMAXES)
            self.step(ZEROINGS, 0.1)
        else:
            scores = self.s
            self.step(WEIGHTS)
            self.step([*ZEROINGS, "{s}.tril()", "{s}.triu(-{n})"], 0.8)
        across = self.rng.random() < 0.1
        results = [
            self.let("{s}.mT @ {v}" if across else "{s} @ {v}", v=self.operand("ME" if across else "NE"))
        ]
        if self.rng.random() < 0.3:
            results.append(self.let("{s}.logsumexp(-1)", "{s}.detach().amax(-1)", s=scores))
        if self.rng.random() < 0.3:
            results.append(self.let(*REDUCTIONS, "{s} @ {v}", "{s}", v=self.input("NE")))
        ends = (
            "{r} / (1 + {s}.abs().sum(-1, keepdim=True))",
            "{r}.transpose(0, -2).contiguous()",
            "{r}.tanh()",
        )
        return [self.let(*ends[across:], r=results[0]), *results[1:]] if self.rng.random() < 0.3 else results

    def library(self):
        """Eager's fused kernels treat NaN in their own ways."""
        self.lead, self.odd = "BH", False
        q, k, v = self.input("BHMD"), self.input("BGND"), self.input("BGND")
        self.s = self.let("{q}[..., :1].detach().expand(-1, -1, -1, {k}.shape[-2])", q=q, k=k)
        masks = (
            "",
            ", is_causal=True",
            ", {keep} & ({d} < 999)",
            ", {bias}.detach().masked_fill(~{keep}, {low})",
        )
        calls = (f"F.scaled_dot_product_attention({q}, {k}, {v}{mask}, enable_gqa=True)" for mask in masks)
        return [self.let(*calls)]

    def reduction(self):
        self.product()
        self.step([*ZEROINGS, *HIDINGS], 0.4)
        exact = self.dtype != torch.bfloat16
        results = [self.let(*EXTREMES)] if exact and self.rng.random() < 0.6 else []
        self.step(SMOOTH_STEPS, 0.3)
        return results + [self.let(*REDUCTIONS) for _ in range(self.rng.randint(not results, 2))]

    def loss(self):
        batch, self.lead = self.rng.choice(("B", "")), ""
        x, w = self.input(batch + "MD"), self.operand("ND")
        self.s = self.let(
            "F.linear({x}, {w}, {b})" if self.rng.random() < 0.5 else "{x} @ {w}.T",
            x=x,
            w=w,
            b=self.input("N"),
        )
        self.step(["4 * torch.tanh({s} / 4)", "{s} / 4", "{s}.masked_fill({weights} > 3, -1e9)"], 0.5)
        self.step(["{s}.flatten(0, -2)"])
        labels = self.let("{y}.flatten() * 37 % {s}.shape[1]", y=self.input(batch + "M", torch.int64))
        return [self.let(*LOSSES, y=labels) for _ in range(self.rng.choice((1, 1, 2)))]


def generate(seed, dynamic=DYNAMIC):
    """`dynamic` is the chance of symbolic sizes."""
    rng = random.Random(seed)
    while True:
        sketch = Sketch(rng, dynamic)
        outputs = rng.choices(
            (sketch.attention, sketch.library, sketch.reduction, sketch.loss), (11, 1, 4, 4)
        )[0]()
        direct = len(sketch.sizes) == 1 and not (sketch.gradients and rng.random() < PARTITIONED)
        block = rng.choice((1 << 10, 1 << 13, 1 << 16)), rng.choice((4, 16, 32))
        program = Program(tuple(sketch.inputs), tuple(sketch.statements), tuple(outputs), direct, block=block)
        try:
            for call in range(program.calls):
                oracle_for(program, call)
        except Unfit:
            continue
        return program
