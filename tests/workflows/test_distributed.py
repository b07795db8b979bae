"""DDP, FSDP2, tensor parallelism and plain collectives, with two processes on gloo over loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if not torch.distributed.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from compilebackend.passes.schedule import collectives as scheduling
from tests.checking import check
from tests.workflows import ranks

collectives = torch.ops._c10d_functional


@pytest.fixture
def group(monkeypatch):
    """Of one rank, so that it needs no other process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD.group_name
    torch.distributed.destroy_process_group()


def test_ddp_cuts_the_graph_into_buckets(group, seen):
    ranks.ddp()
    assert sum(each.region.role.value == "backward" for each in seen) > 1


def test_collectives_overlap_with_work(group):
    ranks.collectives_overlap_with_work_forward_and_backward()


@pytest.mark.parametrize(("room", "ahead"), [(1 << 20, 6), (1 << 16, 2)])
def test_collectives_start_in_order_and_only_as_far_ahead_as_memory_allows(group, monkeypatch, room, ahead):
    def fn(x, *weights):
        for weight in weights:
            x = x @ collectives.wait_tensor(collectives.all_gather_into_tensor(weight, 1, group))
        return x.softmax(1)

    monkeypatch.setattr(scheduling, "EXTRA_BYTES", 2 * room)
    monkeypatch.setattr(scheduling, "EXTRA_SHARE", 0)
    given = torch.randn(7, 128, 128).div(12).unbind()
    (compiled,) = check(fn, *given, fallbacks=["all_gather_into_tensor", "wait_tensor"], rtol=1e-4, atol=1e-4)
    starts = [each for each in compiled.fallbacks if "gather" in each.origin.operator]
    positions = [compiled.graph.inputs.index(each.reads[0]) for each in starts]
    assert len(positions) == 6 and positions == sorted(positions)
    assert compiled.fallbacks.index(next(each for each in compiled.fallbacks if each not in starts)) == ahead


def test_a_product_is_not_held_back_by_the_sum_that_follows_it(group):
    fn = lambda x: collectives.wait_tensor(collectives.all_reduce(x.sin(), "sum", group)) + x @ x
    (compiled,) = check(
        fn, torch.randn(96, 96), fallbacks=["all_reduce", "wait_tensor"], rtol=1e-4, atol=1e-4
    )
    assert list(ranks.products_in_flight(compiled)) == [1]


UPDATES = {
    "elementwise": lambda sent, x, rows: (sent @ x) + sent,
    "index_put": lambda sent, x, rows: sent.index_put((rows,), x[1]) @ x,
    "index_add": lambda sent, x, rows: sent.index_add(0, rows, x[:1]) @ x,
}


@pytest.mark.parametrize("update", UPDATES)
def test_nothing_overwrites_an_operand_that_is_in_flight(group, update):
    """A race would seldom show in the values, so this reads the schedule."""

    def fn(x, rows):
        gathered = collectives.all_gather_into_tensor(sent := x.sin(), 1, group)
        return UPDATES[update](sent, x, rows), collectives.wait_tensor(gathered)

    fallbacks = ["all_gather_into_tensor", "wait_tensor"]
    (compiled,) = check(fn, torch.randn(32, 32), torch.tensor([0]), fallbacks=fallbacks, rtol=1e-4, atol=1e-4)
    steps = compiled.graph.steps
    start, wait = map(steps.index, compiled.fallbacks)
    (sent,) = steps[start].reads
    assert all(buffer.memory is not sent.memory for step in steps[start:wait] for buffer in step.writes)


@pytest.mark.filterwarnings("ignore:cb. _c10d_functional")
def test_nothing_reads_a_result_before_its_wait(group):
    """The real strides of this one are not its fake kernel's, and a copy to repair them has to wait."""
    fn = lambda x: collectives.wait_tensor(collectives.broadcast(x.t(), 0, group)).sum(0)
    (compiled,) = check(fn, torch.randn(6, 4), fallbacks=["broadcast", "wait_tensor"])
    result = compiled.fallbacks[0].produces[0].name
    made, first_use, *_ = re.findall(rf".*\b{result}\b.*", compiled.program.source)
    assert "broadcast" in made and "wait_tensor" in first_use


@pytest.fixture(scope="module")
def launch():
    """One for all scenarios, since starting the processes takes longer than most of them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *address,
        "-m",
        ranks.__name__,
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.long
@pytest.mark.parametrize("scenario", [each.__name__ for each in ranks.SCENARIOS])
def test_two_ranks_match_eager(launch, scenario):
    assert f"passed: {scenario}" in launch.stdout.splitlines(), launch.stderr[-6000:]


@pytest.mark.long
def test_the_ranks_exit_cleanly(launch):
    assert launch.returncode == 0, launch.stderr[-6000:]
