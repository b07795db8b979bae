"""The statements that programs are made of. `generate.Blanks` says what each blank stands for."""

from tests.fuzz.programs import Kind

MOVE, KINK, JUMP, RING, SMOOTH, _ = Kind

ELEMENTWISE = {
    RING: """{a} + {b}; {b} - {a}; {a} * {b}; {a} + {b}; {a} * {b}; {a} * {k}; {a} + {k}; {k} - {a}
        {a} * {a}; torch.add({a}, {b}, alpha=2); torch.addcmul({a}, {b}, {c}); {a} + {a}.shape[{d}]
        {a} + torch.arange({a}.shape[-1], device={a}.device) % 5""",
    MOVE: """-{a}; torch.where({mask}, {a}, {b}); {a}.masked_fill({mask}, 2); {a}.to({float}); {a}.float()
        {a}.clone(); {a}.detach(); torch.full_like({a}, 3); {a}.tril({shift}); {a}.triu({shift})""",
    KINK: "{a}.relu(); {a}.abs(); torch.maximum({a}, {b}); torch.minimum({a}, {b}); {a}.clamp(-1, 2)",
    JUMP: """{a} > {b}; {a} == {b}; {a} <= 1; {a}.floor(); {a}.round(); {a}.bool(); {a} % 3; {a} // 2
        {a}.nan_to_num().long().to({integer}); {a} & {b}; {a} ^ {b}; ~{a}; {a} >> 1; {a} << 2
        torch.where({a} > 0, {a}, {b}); {a}.isnan()
        torch.div({a}, {b}.abs() % 4 + 1, rounding_mode='floor')""",
    SMOOTH: """{a}.tanh(); {a}.sigmoid(); ({a} * {a} * -0.125).exp(); ({a} * {a} + 1).log()
        ({a} * {a} + 1).rsqrt(); {a} / ({b} * {b} + 1.5); {a} / 3; {a}.sin(); {a}.erf(); F.gelu({a})
        F.silu({a}); F.softplus({a}); torch.lerp({a}, {b}, 0.3)""",
}
VIEWS = {
    MOVE: """{a}.permute({order}); {a}.transpose({d}, {e}); {a}.transpose({d}, {e}).contiguous()
        {a}.contiguous(); {a}.reshape({factors}); {a}.reshape({factors}); {a}.flatten({d})
        {a}.flatten(0, {d}); {a}.transpose({d}, {e}).reshape({a}.shape)
        {a}.transpose({d}, {e}).flatten({d}); {a}.unflatten({d}, (-1, {divisor}))
        {a}.unflatten({d}, ({divisor}, -1)).transpose({d}, -1); {a}.unsqueeze({d}); {a}.unsqueeze(-1)
        {a}.squeeze({d}); {a}[{slice}]; {a}[{slice}]; {a}.select({d}, {shift}); {a}.chunk(2, {d})[-1]
        {a}.diagonal({shift}, {d}, {e}); {a}.flip({dims}); {a}.roll({shift}, {d})
        {a}.unsqueeze({d}).expand(*{a}.shape[:{d}], {few}, *{a}.shape[{d}:]); {a}.expand_as({b})
        {a}.unfold({d}, {few}, 2); {a}.repeat_interleave(2, {d}); {a}.tile(2); {a}.split({few}, {d})[1]
        {a}.unbind({d})[-1]; F.interpolate({a}, scale_factor=2)
        ({a} + 0).contiguous().as_strided(({a}.shape[{d}] // 2, 2), (1, 1)).clone()""",
}
REDUCTIONS = {
    RING: """{a}.sum({dims}, keepdim={keep}); {a}.sum({d}, keepdim={keep}); {a}.sum(-1, keepdim={keep})
        {a}.sum(0); {a}.sum(); ({a} * {b}).sum({d}, keepdim={keep}); {a}.cumsum({d})
        {a} - {a}.sum({dims}, keepdim=True); {a}.sum({d}, keepdim=True) + {a}.sum({e}, keepdim=True)
        {a}.sum({d}, dtype=torch.float64); ({a} - {a}.sum(-1, keepdim=True)).sum(0)
        ({a} - {a}.sum({d}, keepdim=True)).flatten(0, -2).sum(0); {a}.reshape({factors}).sum(-1)
        {a}.sum(-1, keepdim=True).expand_as({a}).reshape({factors})""",
    KINK: "{a}.amax({dims}, keepdim={keep}); {a}.amin({d}, keepdim={keep}); {a}.max(); {a}.max({d}).values",
    JUMP: """{a}.argmax({d}, keepdim={keep}); {a}.argmin(); {a}.min({d}).indices
        ({a} > 2).any({d}, keepdim={keep}); ({a} < 3).all({d})
        ({a} == {a}.amax({d}, keepdim=True)).sum({e}); {a}.cummax({d}).values
        F.max_pool2d({a}, {few}, 2, 1)""",
    SMOOTH: """{a}.mean({dims}, keepdim={keep}); {a}.var({dims}, correction=0, keepdim={keep})
        {a}.softmax({d}); {a}.softmax(-1); {a}.log_softmax({d}); {a}.logsumexp({dims}, keepdim={keep})
        {a} - {a}.mean({d}, keepdim=True); F.layer_norm({a}, {a}.shape[{d}:], eps=0.5)
        F.layer_norm({a}, {a}.shape[-1:], {row}, {row}, 0.5); F.rms_norm({a}, {a}.shape[-1:], {row}, 0.5)
        F.group_norm({a}, 1, eps=0.5); F.avg_pool2d({a}, {few}, 2, 1)
        F.batch_norm({a}, None, None, training=True, eps=0.5); ({a}.float() / 64).tanh().add(1).prod({d})
        {a}.softmax(-1).sum(0); ({a}.softmax({d}) * {b}).sum({e}); {a}.softmax(-1).reshape({factors})
        F.cross_entropy({a}.movedim({d}, 1), {places}.select({d}, 0)); F.normalize({a}, dim={d}, eps=0.51)""",
}
# Rounding may change which element is chosen, but not that one is, nor so these results and gradients.
CHOICES = {
    SMOOTH: """({a}.detach() + {level}).amax({d})
        ({a}.detach().sigmoid() * {twin}.detach() + {level}).amin({d})
        (F.layer_norm({a}.detach(), {a}.shape[-1:], eps=0.5) * {twin}.detach() + {level}).amax({d})
        (F.silu({a}.detach()) * 0.3 + {level}).amax({d})
        ({a} == {a}.amax({d}, keepdim=True)).any({d}).to({a}.dtype); ({a} <= {a}.min()).any().to({a}.dtype)"""
}
INDEXING = {
    MOVE: """{a}.index_select({d}, {picks}); {a}[{before}{picks} - 1]; {a}.gather({d}, {places})
        {a}.index_fill({d}, {picks}, 2); {a}.index_copy({d}, {reversal}, {twin})
        {a}.index_select({d}, {signed} % {a}.shape[{d}]); {a}[{before}{signed}.fmod({period})]
        {a}[{before}{signed}.div({period}, rounding_mode='trunc')]; {a}[{before}{signed} // {period}]
        {a}.scatter({d}, {places}, 3); {a}.slice_scatter({twin}[{before}1::2], {d}, 1, None, 2)""",
    RING: """{a}.float().scatter_add({d}, {places}, {twin}.float())
        {a}.float().index_add({d}, {reversal} // 2, {twin}.float())""",
    JUMP: """{a}.sort(dim={d}, stable=True).values; {a}.argsort(dim={d}, stable=True)
        {a}.scatter_reduce({d}, {places}, {twin}, 'amax'); {a}.gather({d}, {a}.argmax({d}, keepdim=True))""",
}
ASSEMBLY = {
    MOVE: """torch.cat([{a}, {twin}], {d}); torch.cat([{twin}[{before}1:], {a}, {a}[{before}:1]], {d})
        torch.stack([{a}, {twin}], {d}); torch.cat({a}.chunk(2, {d})[::-1], {d})
        F.pad({a}, {padding}, value=1); F.pad({a}, (1, 2), 'reflect'); F.pad({a}, (2, 0), 'replicate')""",
}
MATMULS = {
    RING: """{a} @ {matrix}; {a} @ {a}.mT; {a}.mT @ {twin}; {a} @ {row}
        F.linear({a}, {matrix}.t(), {a}.new_ones(1)); torch.addmm({a}[:, :1], {a}, {twin}.mT, alpha={k})
        torch.baddbmm({a}[..., :1], {a}, {twin}.mT, beta={k})""",
    # The first product is rounded, which the oracle cannot see within one statement.
    SMOOTH: "({a} @ {twin}.mT * 0.125).softmax(-1) @ {a}; ({a} @ {a}.mT).tril() @ {twin}",
}
UPDATES = {
    RING: """{a}.add_({b}); {a}.mul_({k}); {a}.sub_({b}.clone()); {a}[{slice}].add_(1)
        {a}.add_({a}.flip({d})); {a}.add_({a}.transpose({d}, {e}).clone())
        {a}.sub_({a}.sum({d}, keepdim=True)); {a}[{before}1:].add_({a}[{before}:-1].clone())
        {a}.index_add_({d}, {reversal}, {twin}.clone())""",
    MOVE: """{a}.copy_({b}); {a}.copy_({twin}.clone()); {a}[{slice}] = 2; {a}.masked_fill_({mask}, 1)
        {a}.neg_(); {a}[{before}:-1] = {a}[{before}1:].clone(); {a}[{before}{picks}] = 3
        {a}.copy_({a}.roll(1, {d})); {a}.copy_({a}.transpose({d}, {e}).clone())
        {a}[{before}{reversal}] = {twin}.clone()""",
    KINK: "{a}.clamp_(min=-1); {a}.relu_()",
    SMOOTH: "{a}.tanh_(); {a}.copy_({a}.softmax({d})); {a}.div_(3)",
}


def _rows(family):
    split = lambda text: [code.strip() for line in text.splitlines() for code in line.split(";")]
    return [(code, kind, family is UPDATES) for kind, text in family.items() for code in split(text)]


# Each family's (code, kind, whether it is an update), and how often it is drawn.
FAMILIES = [
    _rows(each) for each in (ELEMENTWISE, VIEWS, REDUCTIONS, CHOICES, INDEXING, ASSEMBLY, MATMULS, UPDATES)
]
WEIGHTS = (30, 22, 20, 4, 7, 6, 5, 10)
