"""Everything a caller can observe of one call, and how it differs from eager's."""

import functools
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

# (relative, absolute); other dtypes have to match exactly
TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (2e-2, 1e-2),
}


class Difference(NamedTuple):
    kind: str
    label: str
    detail: str


def observe(function, args, spoiled=()):
    """The results, the arguments afterwards and their gradients, by label."""
    return outcome(args, tree_leaves(function(*args)), spoiled)


def outcome(args, results, spoiled=()):
    """During the backward, the arguments and then results at the `spoiled` positions hold rubbish."""
    args = tree_leaves(args)
    storages = [(*args, *results)[at].untyped_storage() for at in spoiled]
    kept = [storage.clone() for storage in storages]
    for storage in storages:
        storage.fill_(1)
    found = gradients(args, results)
    for storage, before in zip(storages, kept):
        storage.copy_(before)
    return labelled(args, results, found)


def labelled(args, results, gradients):
    groups = {"argument": enumerate(args), "result": enumerate(results), "gradient": gradients.items()}
    return {f"{group} {position}": x for group, items in groups.items() for position, x in items}


def _seed(root):
    """Small whole numbers in no simple order, made so that a recording needs no random operator."""
    position = torch.arange(root.numel(), device=root.device).view(root.shape)
    return (position * position % 251 % 7 - 3).to(root.dtype)


def gradients(args, results):
    """By the position of the argument."""
    roots = [x for x in results if getattr(x, "requires_grad", False)]
    leaves = {i: x for i, x in enumerate(args) if getattr(x, "requires_grad", False)}
    if not (roots and leaves):
        return {}
    found = torch.autograd.grad(roots, list(leaves.values()), list(map(_seed, roots)), allow_unused=True)
    return {i: torch.zeros_like(x) if each is None else each for (i, x), each in zip(leaves.items(), found)}


def on_host(x):
    x = x.detach().cpu()
    return x.double() if x.is_floating_point() else x


def within_tolerance(label, want, got):
    rtol, atol = TOLERANCES.get(want.dtype, (0, 0))
    want, got = on_host(want), on_host(got)
    return (
        torch.isclose(got, want, rtol, atol, equal_nan=True)
        if rtol or want.is_floating_point()
        else got == want
    )


def within_tolerance_and_signed(label, want, got):
    close = within_tolerance(label, want, got)
    if not want.is_floating_point() or label.startswith("gradient"):
        return close
    want, got = on_host(want), on_host(got)
    return close & ((want != 0) | (got != 0) | (want.signbit() == got.signbit()))


def _steps(x):
    """The strides that affect an address."""
    return [step for size, step in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def _aliases(seen):
    tensors = [
        (label, x) for label, x in seen.items() if torch.is_tensor(x) and not label.startswith("gradient")
    ]
    pairs = ((a, b, torch._C._is_alias_of(x, y)) for i, (a, x) in enumerate(tensors) for b, y in tensors[:i])
    return [(a, b) for a, b, shared in pairs if shared]


def differences(expected, actual, agree):
    """`agree(label, want, got)` says which elements are close enough."""
    if expected.keys() != actual.keys():
        yield Difference("results", "all", f"{list(actual)}, eager {list(expected)}")
        return
    for label, want in expected.items():
        got = actual[label]
        if not (torch.is_tensor(want) and torch.is_tensor(got)):
            if type(want) is not type(got) or want != got:
                yield Difference("values", label, f"{got!r}, eager {want!r}")
            continue
        facts = ("shape", "dtype", "device", "requires_grad")
        if fact := next((fact for fact in facts if getattr(want, fact) != getattr(got, fact)), None):
            yield Difference(fact, label, f"{getattr(got, fact)}, eager {getattr(want, fact)}")
            continue
        if (wrong := ~agree(label, want, got)).any():
            example = f"{on_host(got)[wrong][0].item()}, eager {on_host(want)[wrong][0].item()}"
            yield Difference("values", label, f"{wrong.sum()} of {wrong.numel()} differ, such as {example}")
        if _steps(want) != _steps(got) and not label.startswith("gradient"):
            yield Difference("strides", label, f"{got.stride()}, eager {want.stride()}")
    if _aliases(expected) != _aliases(actual):
        yield Difference("aliasing", "all", f"{_aliases(actual)}, eager {_aliases(expected)}")


def assert_same_as_eager(function, calls, dynamic=None):
    """`calls()` makes the arguments of each call afresh. Gives the compiled function."""
    compiled = torch.compile(function, backend="cb", fullgraph=True, dynamic=dynamic)
    seeded = lambda seed, work: (torch.manual_seed(seed), work())[1]
    for number, both in enumerate(zip(seeded(0, calls), seeded(0, calls))):
        expected, actual = (
            seeded(number + 1, functools.partial(observe, *run)) for run in zip((function, compiled), both)
        )
        found = list(differences(expected, actual, within_tolerance_and_signed))
        assert not found, f"call {number}: {found}"
    return compiled
