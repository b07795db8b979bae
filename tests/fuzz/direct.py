"""Compiles a function without Dynamo and AOTAutograd, which take three quarters of a small compile.

The function runs once under functionalization, and the operators that reach ATen make the graph.
"""

import functools
import operator

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from compilebackend.passes.context import Context
from compilebackend.passes.regions import Region, Role
from compilebackend.pipeline import compile_region
from compilebackend.settings import read_settings
from tests.fuzz.outcomes import gradients, labelled

OPTIONS = {"strict": True, "cache": False}

_fake_mode = functools.cache(FakeTensorMode)


def _fake(value):
    if isinstance(value, (list, tuple)):
        return [_fake(each) for each in value]
    if not torch.is_tensor(value):
        return value
    memory = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta")
    meta = memory.as_strided(value.shape, value.stride(), value.storage_offset())
    return FakeTensor(_fake_mode(), meta, value.device)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.graph, self.root = Graph(), torch.nn.Module()
        self._nodes = {}  # by id, with the tensor to keep the id taken

    def name(self, value, node):
        node.meta["val"] = _fake(value)
        if torch.is_tensor(value):
            self._nodes[id(value)] = value, node
        elif isinstance(value, (list, tuple)):
            for position, item in enumerate(value):
                self.name(item, self.graph.call_function(operator.getitem, (node, position)))

    def node(self, value):
        if not torch.is_tensor(value):
            return value
        if id(value) not in self._nodes:
            setattr(self.root, name := f"constant{len(self._nodes)}", value)
            self.name(value, self.graph.get_attr(name))
        return self._nodes[id(value)][1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        op = torch.ops.aten.lift_fresh_copy.default if op is torch.ops.aten.lift_fresh.default else op
        if all(not torch.is_tensor(x) or not x.is_meta for x in (result, *args)):
            self.name(result, self.graph.call_function(op, *map_aggregate((args, kwargs or {}), self.node)))
        return result


def _unwrapped(x):
    torch._sync(x)
    return torch._from_functional_tensor(x)


class Recording:
    """The graph of one call, forward and backward together. `plain` is what the call showed."""

    def __init__(self, function, args):
        recorder = _Recorder()
        inputs = [x.detach() for x in args]
        for position, x in enumerate(inputs):
            recorder.name(x, recorder.graph.placeholder(f"arg{position}"))
        wrapped = [
            torch._to_functional_tensor(x).requires_grad_(y.requires_grad) for x, y in zip(inputs, args)
        ]
        with recorder:
            torch._enable_functionalization(reapply_views=True)
            try:
                results = function(*wrapped)
                found = gradients(wrapped, results)
                latest = [_unwrapped(x) for x in wrapped]
                outputs = [_unwrapped(x) for x in (*results, *found.values())]
            finally:
                torch._disable_functionalization()
            for x, new in zip(inputs, latest):
                if new is not x:
                    x.copy_(new)
        recorder.graph.output([recorder.node(x) for x in outputs])
        recorder.graph.eliminate_dead_code()
        self.module = GraphModule(recorder.root, recorder.graph)
        self._tracked, self._gradients = [x.requires_grad for x in (*args, *results)], list(found)
        self.plain = self._labelled(inputs, outputs)

    def _labelled(self, args, outputs):
        count = len(outputs) - len(self._gradients)
        seen = [x.detach().requires_grad_(flag) for x, flag in zip((*args, *outputs), self._tracked)]
        return labelled(seen[: len(args)], seen[len(args) :], dict(zip(self._gradients, outputs[count:])))

    def observe_compiled(self, args):
        fakes = [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]
        compiled = compile_region(
            Region(Role.INFERENCE, self.module, fakes), Context(read_settings(options=OPTIONS))
        )
        return self._labelled(args, compiled.program.load()([x.detach() for x in args]))
