"""Whatever changes the code changes the key."""

import contextlib
import functools
import math
import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilebackend.cache import environment, sources
from compilebackend.cache.fingerprint import Fingerprint, Uncacheable
from compilebackend.settings import Settings
from tests.cache.restarts import restart


def digest(value):
    fingerprint = Fingerprint()
    fingerprint.add(value)
    return fingerprint.digest()


def test_values_that_act_differently_differ():
    x = torch.zeros(2, 2)
    values = [0, 0.0, -0.0, False, "0", b"0", None, 0j, math.nan, -math.nan, [0], (0,), [[0]], {0}, {0: 0}]
    values += [[0, 1], "0,1", slice(0), range(0), torch.float32, torch.device("cpu"), SDPBackend.MATH]
    values += [torch.add, operator.add, torch.Tensor.add, torch.ops.aten.add, torch.ops.aten.add.Tensor]
    values += [torch.relu, F.relu, torch.norm, torch.linalg.norm, torch.Tensor.norm]
    values += [x, x + 1, x.t(), x.int(), x.view(4), x.clone().requires_grad_(), (x, x), (x, x.clone())]
    assert len(set(map(digest, values))) == len(values)


@pytest.mark.parametrize("value", [lambda: 0, digest, object(), torch.nn.ReLU(), torch.eye(2).to_sparse()])
def test_what_cannot_be_described_is_refused(value):
    with pytest.raises(Uncacheable):
        digest(value)


def test_a_users_wrapper_does_not_pass_for_torchs_function(monkeypatch):
    monkeypatch.setattr(F, "relu", functools.wraps(F.relu)(lambda x: x))
    with pytest.raises(Uncacheable):
        digest(F.relu)


@contextlib.contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(owner, name, value):
    return changed(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), value)


STATES = {
    "tf32": lambda: attribute(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "onednn": lambda: attribute(torch.backends.mkldnn, "enabled", False),
    "cudnn": lambda: attribute(torch.backends.cudnn, "enabled", False),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "tag": lambda: torch.compiler.config.patch(cache_key_tag="other"),
    "dtype": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "threads": lambda: changed(torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1),
    "deterministic": lambda: changed(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "source": lambda: mock.patch.object(sources, "_digest", lambda: "another version"),
    "processor": lambda: mock.patch.object(environment, "hardware", lambda device: "another"),
    "variable": lambda: mock.patch.dict("os.environ", TRITON_DISABLE_LINE_INFO="1"),
}


def test_torchs_state_and_the_versions_are_in_the_key():
    fn, x = lambda x: x + 1, torch.randn(4)
    restart(fn, x)
    for name, state in STATES.items():
        with state():
            assert restart(fn, x) == "compiled", name
    assert restart(fn, x) == "graph"


def test_only_settings_that_change_the_code_are_in_the_key(tmp_path):
    plain = environment.flags(Settings())
    for change in ({"rng": "fused"}, {"autotune": True}, {"cudagraphs": "0"}, {"cudagraphs_max": 1}):
        assert environment.flags(Settings(**change)) != plain
    assert environment.flags(Settings(cache_dir=tmp_path, log=frozenset({"time"}))) == plain


def test_the_version_covers_all_four_packages():
    names = sources._files()
    assert "compilebackend.cpu_kernels.runtime/driver.py" in names and "compilebackend/backend.py" in names
    assert (
        "compilebackend.passes.ir/values.py" in names
        and "compilebackend.triton_kernels.emit/kernel.py" in names
    )


def test_the_hardware_names_its_compiler(cuda):
    import triton

    assert triton.__version__ in environment.hardware(torch.device(cuda, 0))
    assert "llvm" in environment.hardware(torch.device("cpu"))


def test_inputs_are_in_the_key():
    fn, x = lambda x: x + 1, torch.randn(4, 4)
    for each in (x, x.t(), x[:3], x.double(), x.clone().requires_grad_(), x[0].expand(4, 4)):
        assert restart(fn, each) == "compiled"


def test_constants_are_in_the_key():
    x = torch.randn(2)
    for value in (0.0, -0.0):
        assert restart(lambda x, value=value: 1 / (x.abs() * value), x) == "compiled"
        assert restart(lambda x, value=value: x / torch.tensor([1.0, value]), x) == "compiled"


def test_names_are_not_in_the_key():
    assert restart(lambda x: x + 1, torch.randn(4)) == "compiled"
    assert restart(lambda other: other + 1, torch.randn(4)) == "graph"


def test_inputs_that_share_memory_get_their_own_code():
    def fn(a, b):
        a.add_(1)
        return b * 2

    for offset in (None, 0, 1, None, 1):
        torch.compiler.reset()
        results = []
        for each in (fn, torch.compile(fn, backend="cb")):
            memory = torch.arange(8.0)
            other = memory[:4].clone() if offset is None else memory[offset : offset + 4]
            results.append((each(memory[:4], other), memory))
        torch.testing.assert_close(*results)


def test_a_backward_compiled_under_other_flags_is_not_filed_under_the_forwards():
    fn, x = lambda x: x * x, torch.randn(4, requires_grad=True)
    result = torch.compile(fn, backend="cb", dynamic=False)(x)
    with STATES["tf32"]():
        result.sum().backward()
    assert restart(fn, x) == "compiled"
