"""Plans a graph again for a named GPU, as if its tensors had been there."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib.util
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compilebackend import pipeline
from compilebackend.passes.context import Context
from compilebackend.passes.regions import Region
from compilebackend.pipeline import Compiled
from compilebackend.program.program import Program
from compilebackend.torch_private.fakes import FakeTensor
from compilebackend.torch_private.trees import tree_leaves, tree_map, tree_map_only

_NO_PROGRAM = Program("", {}, {})


def check_target(architecture: str) -> None:
    if not importlib.util.find_spec("triton"):
        raise ValueError(f"the target {architecture} needs Triton: pip install triton")
    from compilebackend.triton_kernels.plan.gpu import gpu_of

    gpu_of(architecture)


def plan_for(compiled: Compiled, architecture: str, gpu: torch.device) -> Compiled:
    """Nothing is built, so the result has no artifacts and no program."""
    from compilebackend.triton_kernels.products.target import target_for

    settings, region = compiled.settings, compiled.region
    has_gpu_work = any(step.device.type == "cuda" for step in compiled.kernels)
    region = region if has_gpu_work else _moved(region, gpu)
    usual = pipeline.options_for(Context(settings))
    options = dataclasses.replace(
        usual,
        target=lambda device: target_for(architecture) if device.type == "cuda" else usual.target(device),
        compile_subgraph=lambda _: _NO_PROGRAM,  # it was compiled before its caller, and is reported apart
    )
    with pipeline.lock:
        graph, refusals = pipeline.schedule_graph(pipeline.lower_region(region, settings, options), options)
    capture = pipeline.plan_capture(graph, region, settings)
    return Compiled(region, settings, capture.graph if capture else graph, refusals, {}, _NO_PROGRAM, capture)


def _moved(region: Region, gpu: torch.device) -> Region:
    module = GraphModule(region.module, copy.deepcopy(region.module.graph))
    graph, move = module.graph, functools.partial(tree_map, functools.partial(_on, gpu))
    examples = dict(zip(graph.find_nodes(op="placeholder"), region.inputs))
    values = tree_leaves([node.meta.get("val") for node in graph.nodes])
    mode = next((each.fake_mode for each in values if isinstance(each, FakeTensor)), None)
    on_host: set[Node] = set()
    for node in graph.nodes:
        constant = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
        if isinstance(constant, torch.Tensor) and constant.ndim and mode is not None:
            # There is no GPU to copy it to, and kernels read an input in the same way.
            node.op, node.target = "placeholder", node.name
            examples[node] = node.meta["val"] = mode.from_tensor(constant, static_shapes=True)
        if _stays_on_host(node, on_host):
            on_host.add(node)
            continue
        if "val" in node.meta:
            node.meta["val"] = move(node.meta["val"])
        if node in examples:
            examples[node] = move(examples[node])
        node.args, node.kwargs = tree_map_only(torch.device, move, (node.args, node.kwargs))
    inputs = [examples[node] for node in graph.nodes if node in examples]
    return dataclasses.replace(region, module=module, inputs=inputs)


def _stays_on_host(node: Node, on_host: set[Node]) -> bool:
    """A Python float that may change arrives as a 0-d CPU tensor, whatever the model's device."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.ndim:
        return False
    if node.op in ("placeholder", "get_attr"):
        return node.op == "get_attr" or value.dtype is torch.float64
    tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
    return bool(tensors) and on_host.issuperset(tensors)


def _on(gpu: torch.device, value: Any) -> Any:
    if isinstance(value, torch.device):
        return gpu if value.type == "cpu" else value
    if not isinstance(value, FakeTensor) or value.device.type != "cpu":
        return value
    with value.fake_mode:
        twin = value.detach()
    twin.fake_device = gpu
    return twin
