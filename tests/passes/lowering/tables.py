"""Checks a table of small functions in one compiled graph, since a compile costs far more than a row."""

import torch

from tests.checking import check


def check_table(table, *args, **options):
    """`table` maps a name, which a mismatch reports, to a function of `args`."""
    return check(lambda *args: {name: row(*args) for name, row in table.items()}, *args, **options)


def check_gradients(table, *args, **options):
    """Each row gets its own copy of the float arguments, so that one row's gradient cannot hide another's."""
    leaf = lambda arg: arg.detach().clone().requires_grad_() if arg.is_floating_point() else arg
    copies = {name: [leaf(arg) for arg in args] for name in table}
    return check(lambda copies: {name: row(*copies[name]) for name, row in table.items()}, copies, **options)


def named(home, names):
    return {name: getattr(home, name) for name in names.split()}


def numbers(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def awkward(dtype, device):
    """The values at which formulas tend to go wrong."""
    if dtype.is_floating_point:
        values = [
            0.0,
            -0.0,
            0.5,
            -0.5,
            1,
            -1,
            1.5,
            2.5,
            -2.5,
            3,
            1e-3,
            30,
            -30,
            torch.inf,
            -torch.inf,
            torch.nan,
        ]
        return torch.tensor(values, dtype=dtype, device=device)
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 64, limits.max, *([-1, -2, -7, limits.min] if dtype.is_signed else [])]
    return torch.tensor(values, dtype=dtype, device=device)
