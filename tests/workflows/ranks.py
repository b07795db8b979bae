"""What each rank runs under `torchrun`. Rank 0 prints a line for each scenario that passed on all."""

import copy
import datetime
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from compilebackend import pipeline
from compilebackend.passes.rewrites.editing import is_wait
from tests.workflows.models import WIDTH, Block

LATE_SECONDS = 0.3  # rank 1 holds back, so that rank 0's collectives are in flight while it computes
small_first_bucket = mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)


def rows(count, step=0):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trains_as_eager(distribute, batches):
    """`distribute(model, compile)` gives the module to call."""

    def train(compile):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block())
        forward = distribute(model, compile)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
        for x in batches:
            optimizer.zero_grad()
            losses.append(forward(x).square().sum())
            losses[-1].backward()
            optimizer.step()
        return losses, [whole(each) for each in model.parameters()]

    assert_close(
        train(lambda module: module.compile(backend="cb")), train(lambda _: None), rtol=1e-4, atol=1e-4
    )


def data_parallel(model, compile):
    # Small buckets make Dynamo cut the graph, so that all-reduces overlap the backward.
    compile(wrapped := DistributedDataParallel(model, bucket_cap_mb=0.002))
    return wrapped


@small_first_bucket
def ddp():
    trains_as_eager(data_parallel, [rows(4, step) for step in range(3)])


@small_first_bucket
def ddp_with_an_empty_batch():
    counts = [(4, 0), (4, 3), (0, 5)]
    trains_as_eager(data_parallel, [rows(each[dist.get_rank()], step) for step, each in enumerate(counts)])


def fsdp2():
    def distribute(model, compile):
        mesh = init_device_mesh("cpu", (2,))
        for block in model:
            compile(block)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_as_eager(distribute, [rows(4), rows(4, 1), rows(4 * dist.get_rank(), 2)])


def tensor_parallel():
    def distribute(model, compile):
        mesh = init_device_mesh("cpu", (2,))
        for block in model:
            up, down = ColwiseParallel(input_layouts=Shard(0)), RowwiseParallel(output_layouts=Shard(0))
            norm = SequenceParallel(sequence_dim=0)
            parallelize_module(block, mesh, {"norm": norm, "up": up, "down": down})
        compile(model)
        return model

    trains_as_eager(distribute, [rows(4, step) for step in range(2)])


def matches_eager_when_late(fn, *args):
    compiled = torch.compile(fn, backend="cb", fullgraph=True)
    expected = fn(*(copies := copy.deepcopy(args))), copies
    for _ in range(2):
        time.sleep(LATE_SECONDS * dist.get_rank())
        assert_close((compiled(*(copies := copy.deepcopy(args))), copies), expected)


def work_while_collectives_are_in_flight():
    """Each operand dies at its collective, so the work that follows would like to reuse its memory."""

    def fn(x, weight):
        group = dist.group.WORLD
        total = collectives.all_reduce(x.sin(), "sum", group)
        gathered = collectives.all_gather_tensor(x.cos(), 0, group)
        largest = collectives.all_reduce(x * 2, "max", group)
        other = ((x.exp() @ weight).tanh() @ weight).relu()
        scattered = collectives.reduce_scatter_tensor(other + 1, "sum", 0, group)
        return largest - other, gathered.sum(0), total * other, scattered * 2

    matches_eager_when_late(fn, rows(8), rows(WIDTH))


def an_operand_changes_after_its_collective_starts():
    def fn(x):
        gathered = collectives.all_gather_tensor(x, 0, dist.group.WORLD)
        waited = gathered * 1
        x.add_(1)
        return waited

    matches_eager_when_late(fn, rows(8))


def in_place_collectives():
    def fn(x, y):
        x.mul_(2)
        dist.all_reduce(x)
        z = x + y
        dist.all_reduce(z, dist.ReduceOp.MAX)
        dist.all_gather_into_tensor(both := x.new_empty(16, WIDTH), y)
        y.sub_(z)
        return z.exp(), both + 1

    matches_eager_when_late(fn, rows(8) / 4, rows(8, 1) / 4)


def collectives_keep_their_order_on_a_rank_with_no_rows():
    def fn(x):
        dist.all_reduce(total := x.sum(0))
        dist.all_reduce(squares := x.square().sum(0))
        return (x - total) / squares, total

    matches_eager_when_late(fn, rows(3 * dist.get_rank()))


def collectives_overlap_with_work_forward_and_backward():
    """Each layer gathers its weight just before it is used, and the backward scatters each gradient."""
    gathering = getattr(collectives, "all_gather_single_autograd", collectives.all_gather_tensor_autograd)
    gather = lambda shard: gathering(shard, 0, dist.group.WORLD)

    def fn(x, shards):
        for shard in shards:
            x = (x @ gather(shard * 2)).tanh()
        return x.square().sum()

    torch.manual_seed(dist.get_rank())
    shards = [(torch.randn(128 // dist.get_world_size(), 128) / 30).requires_grad_() for _ in range(3)]
    x = torch.randn(64, 128)
    expected = torch.autograd.grad(fn(x, shards), shards)
    time.sleep(LATE_SECONDS * dist.get_rank())
    with pipeline.observing() as seen:
        actual = torch.autograd.grad(torch.compile(fn, backend="cb", fullgraph=True)(x, shards), shards)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert [max(products_in_flight(each)) > 0 for each in seen] == [True, True]


def products_in_flight(compiled):
    """For each collective, the matrix products between its start and its wait."""
    steps = compiled.graph.steps
    for at, wait in enumerate(steps):
        if is_wait(getattr(wait, "target", None)):
            start = next(n for n, step in enumerate(steps) if wait.reads[0] in getattr(step, "produces", ()))
            yield sum(step.origins[0].operator == "aten.mm.default" for step in steps[start:at])


SCENARIOS = [
    ddp,
    ddp_with_an_empty_batch,
    fsdp2,
    tensor_parallel,
    work_while_collectives_are_in_flight,
    an_operand_changes_after_its_collective_starts,
    in_place_collectives,
    collectives_overlap_with_work_forward_and_backward,
    collectives_keep_their_order_on_a_rank_with_no_rows,
]


def main(names):
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=10))
    for scenario in (each for each in SCENARIOS if not names or each.__name__ in names):
        torch.compiler.reset()
        with pipeline.observing() as seen:
            scenario()
        assert any(each.kernels for each in seen), f"{scenario.__name__} generated no kernel"
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed: {scenario.__name__}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
