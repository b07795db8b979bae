import pytest
import torch
import torch.nn.functional as F


def several_nests(x, y):
    return x.sum(1), y[::2].cos()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x[:, :512] + y[:512],
        lambda x, y: F.pad(x, (0, 0, 0, 16)),
        lambda x, y: x.mul_(2),
        several_nests,
    ],
)
def test_sampled_bytes_are_those_that_a_full_run_touches(simulator, fn):
    compiled = torch.compile(fn, backend="cb", options={"cudagraphs": 0})
    args = torch.randn(16, 1024, device="cuda"), torch.randn(4000, device="cuda")
    compiled(*args)
    (exact,) = simulator.counts().traffic
    simulator.reset_counts()
    simulator.set_compute(False)
    simulator.estimate_traffic(True)
    try:
        compiled(*args)
    finally:
        simulator.set_compute(True)
        simulator.estimate_traffic(False)
    (sampled,) = simulator.counts().traffic
    assert sampled.stored == exact.stored
    # What is broadcast counts each time that it is asked for, up to the size of its allocation.
    assert 0.95 * exact.loaded <= sampled.loaded <= exact.loaded + args[1].nbytes
