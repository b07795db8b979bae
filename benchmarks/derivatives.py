"""Trains with losses that contain derivatives, in eager and with only the network compiled.

python -m benchmarks.derivatives [critic] [physics]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from compilebackend.backend import backend
from compilebackend.tools.text import duration, table

Problem = tuple[nn.Module, Callable[[nn.Module], Tensor]]  # a network, and the loss of a fresh batch
TOLERANCE = 1e-3  # relative: rounding differences grow over the steps


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def critic(rows: int = 64, width: int = 32) -> Problem:
    """WGAN-GP on 32 x 32 images, with layer normalisation as its paper advises."""
    layers: list[nn.Module] = []
    for given, made in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(given, made, 4, 2, 1), nn.GroupNorm(1, made), nn.LeakyReLU(0.2)]

    def loss(score: nn.Module) -> Tensor:
        real, fake = torch.rand(2, rows, 3, 32, 32).mul(2).sub(1)
        mixed = torch.lerp(real, fake := fake.tanh(), torch.rand(rows, 1, 1, 1)).requires_grad_()
        penalty = (_slope(score(mixed), mixed).flatten(1).norm(dim=1) - 1).square().mean()
        return score(fake).mean() - score(real).mean() + 10 * penalty

    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 1)), loss


def physics(rows: int = 10_000, width: int = 20) -> Problem:
    """Burgers' equation, with eight hidden layers. Its training takes a third derivative."""
    layers = [each for given in (2, *[width] * 7) for each in (nn.Linear(given, width), nn.Tanh())]

    def loss(solution: nn.Module) -> Tensor:
        points = (torch.rand(rows, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])).requires_grad_()
        u = solution(points)[:, 0]
        u_x, u_t = _slope(u, points).unbind(1)
        residual = u_t + u * u_x - 0.01 / torch.pi * _slope(u_x, points)[:, 0]
        start = points.detach()[: rows // 100 + 1] * torch.tensor([1, 0])
        error = solution(start)[:, 0] + torch.sin(torch.pi * start[:, 0])
        return residual.square().mean() + error.square().mean()

    return nn.Sequential(*layers, nn.Linear(width, 1)), loss


def train(build: Callable[[], Problem], steps: int, clock: Callable[[], float]) -> tuple[float, float, float]:
    """Eager's and cb's median step, which take turns, and the largest difference of their losses."""
    runs = []
    for compiled in (False, True):
        torch.manual_seed(0)
        network, loss = build()
        if compiled:
            network.compile(backend=backend, dynamic=False, options={"strict": True})
        runs.append((network, loss, torch.optim.Adam(network.parameters(), 1e-4)))
    seconds, losses = torch.zeros(2, 2, steps, dtype=torch.float64)
    for step in range(steps):
        for at, (network, loss, optimizer) in enumerate(runs):
            torch.manual_seed(step)
            began = clock()
            optimizer.zero_grad()
            (value := loss(network)).backward()
            optimizer.step()
            losses[at, step], seconds[at, step] = value.item(), clock() - began
    eager, cb = map(statistics.median, seconds.tolist())
    return eager, cb, float((losses[0] - losses[1]).abs().max() / losses[0].abs().max())


def main(argv: Sequence[str] | None = None) -> int:
    problems = {"critic": critic, "physics": physics}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*problems])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args(argv)
    if args.steps < 1 or not {*args.names} <= {*problems}:
        parser.error(f"valid names are {', '.join(problems)}, and it takes at least one step")
    clock = time.process_time if args.cpu_time else time.perf_counter
    found = {name: train(problems[name], args.steps, clock) for name in args.names}
    rows = [(n, duration(a), duration(b), f"{a / b:.2f}x", f"{off:.1e}") for n, (a, b, off) in found.items()]
    print(table([("Step", "eager", "cb", "speed-up", "losses differ by"), *rows]))
    return int(not all(off <= TOLERANCE for _, _, off in found.values()))


if __name__ == "__main__":
    sys.exit(main())
