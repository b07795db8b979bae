"""Trains with losses that contain derivatives: in eager, with the network compiled, and with the whole loss.

python -m benchmarks.derivatives [critic] [physics]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compilebackend.backend import backend
from compilebackend.tools.text import duration, table
from compilebackend.torch_private import dynamo

WAYS = ("eager", "eager, 1 ULP off", "cb, the network", "cb, the loss")
MIN_TOLERANCE = 1e-4  # relative, for the losses
NOISE_FACTOR = 10  # rounding differences grow over the steps, so eager's own growth is the measure


class Problem(NamedTuple):
    network: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]  # of a batch


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def critic(rows: int = 64, width: int = 32) -> Problem:
    """WGAN-GP on 32 x 32 images, with layer normalisation as its paper advises."""
    layers: list[nn.Module] = []
    for given, made in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(given, made, 4, 2, 1), nn.GroupNorm(1, made), nn.LeakyReLU(0.2)]

    score = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 1))

    def batch() -> tuple[Tensor, ...]:
        real, fake = 2 * torch.rand(rows, 3, 32, 32) - 1, torch.randn(rows, 3, 32, 32).tanh()
        return real, fake, torch.lerp(real, fake, torch.rand(rows, 1, 1, 1)).requires_grad_()

    def loss(real: Tensor, fake: Tensor, mixed: Tensor) -> Tensor:
        penalty = (_slope(score(mixed), mixed).flatten(1).norm(dim=1) - 1).square().mean()
        return score(fake).mean() - score(real).mean() + 10 * penalty

    return Problem(score, batch, loss)


def physics(rows: int = 10_000, width: int = 20) -> Problem:
    """Burgers' equation, with eight hidden layers. Its training takes a third derivative."""
    layers = [each for given in (2, *[width] * 7) for each in (nn.Linear(given, width), nn.Tanh())]

    solution = nn.Sequential(*layers, nn.Linear(width, 1))

    def batch() -> tuple[Tensor, ...]:
        points = torch.rand(rows, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])
        return points[: rows // 100 + 2] * torch.tensor([1, 0]), points.requires_grad_()

    def loss(start: Tensor, points: Tensor) -> Tensor:
        u = solution(points)[:, 0]
        u_x, u_t = _slope(u, points).unbind(1)
        residual = u_t + u * u_x - 0.01 / torch.pi * _slope(u_x, points)[:, 0]
        error = solution(start)[:, 0] + torch.sin(torch.pi * start[:, 0])
        return residual.square().mean() + error.square().mean()

    return Problem(solution, batch, loss)


def _prepared(build: Callable[[], Problem], way: str) -> Problem:
    torch.manual_seed(0)
    problem, how = build(), {"backend": backend, "dynamic": False, "options": {"strict": True}}
    if way == "eager, 1 ULP off":
        for weight in problem.network.parameters():
            weight.data = weight.data.nextafter(torch.randn_like(weight))
    elif way == "cb, the network":
        problem.network.compile(**how)
    elif way == "cb, the loss":
        traced = dynamo.configured(trace_autograd_ops=True)(torch.compile(problem.loss, **how))
        return problem._replace(loss=traced)
    return problem


def train(build: Callable[[], Problem], steps: int, clock: Callable[[], float]) -> list[tuple[float, float]]:
    """The ways take turns. For each, its median step and how far its losses are from eager's."""
    problems = [_prepared(build, way) for way in WAYS]
    optimizers = [torch.optim.Adam(each.network.parameters(), 1e-4) for each in problems]
    seconds, losses = torch.zeros(2, len(WAYS), steps, dtype=torch.float64)
    for step in range(steps):
        for at, (problem, optimizer) in enumerate(zip(problems, optimizers)):
            torch.manual_seed(step)
            batch, began = problem.batch(), clock()
            optimizer.zero_grad()
            (value := problem.loss(*batch)).backward()
            optimizer.step()
            losses[at, step], seconds[at, step] = value.item(), clock() - began
    differences = (losses - losses[0]).abs().amax(1) / losses[0].abs().max()
    return list(zip(map(statistics.median, seconds.tolist()), differences.tolist()))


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
    agree = True
    for name in args.names:
        found = train(problems[name], args.steps, clock)
        (eager, _), (_, noise), *_ = found
        rows = [(way, duration(t), f"{eager / t:.2f}x", f"{off:.1e}") for way, (t, off) in zip(WAYS, found)]
        print(table([(name, "step", "speed-up", "losses differ by"), *rows]), flush=True)
        agree &= all(off <= max(MIN_TOLERANCE, NOISE_FACTOR * noise) for _, off in found)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
