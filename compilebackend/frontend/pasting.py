"""Traces the first use of a repeated stretch, and pastes its ATen nodes for the others.

What follows AOTAutograd sees one flat graph, so it fuses across the seams. A backward is recorded from the
first use's autograd graph, once for each layout of the gradients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node, map_arg
from torch.fx.node import map_aggregate

from compilebackend.frontend.repeats import Use
from compilebackend.passes.diagnostics import counters
from compilebackend.torch_private import tracer
from compilebackend.torch_private.tensors import is_zero_tensor, storage_id

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsure(Exception):
    """A use did something that a paste would not repeat. The graph has to be traced node by node."""


@dataclasses.dataclass
class _Places:
    """What stands in one use for the nodes, and for the memory, of the use that was recorded."""

    nodes: dict[Node, Node] = dataclasses.field(default_factory=dict)
    memory: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def fake(self, old: Any) -> Any:
        if not isinstance(old, Tensor):
            return old
        if old.layout is not torch.strided or is_zero_tensor(old):
            raise Unsure("it has a sparse tensor, or one with no memory")
        base = self.memory.get(storage_id(old))
        if (
            old.is_conj()
            or old.is_neg()
            or (base.dtype != old.dtype if base is not None else _is_offset(old))
        ):
            raise Unsure("it has an unusual view")
        self.memory.setdefault(storage_id(old), new := tracer.fake_like(old, base))
        return new


class _Recording:
    """The nodes that were traced while `run` turned some tensors into others."""

    def __init__(self, run: Callable[[], Sequence[Any]], inputs: Sequence[Any], earlier: _Places) -> None:
        self.inputs = _traced(inputs)
        graph = tracer.traced_graph()
        last = next(iter(reversed(graph.nodes))) if graph else None
        self.returned = run()
        self.results = _traced(self.returned)
        self.rows: list[tuple[Node, Any, Any, dict[str, Any]]] = []
        known = {node for _, node in self.inputs}
        while last is not None and (last := last.next).op != "root":
            if last.meta.get("unbacked_bindings"):
                raise Unsure("it has a size that depends on data")
            if not _is_shared(last):
                if not all(x in known or x in earlier.nodes or _is_shared(x) for x in last.all_input_nodes):
                    raise Unsure("it reads a tensor that is not among its inputs")
                known.add(last)
                self.rows.append((last, last.args, last.kwargs, dict(last.meta)))
        if any(now is not then for (now, _), (then, _) in zip(_traced(inputs), self.inputs)):
            raise Unsure("it writes to an input")
        if graph and not all(fake is None or node in known for fake, node in self.results):
            raise Unsure("it returns a tensor that it did not compute")

    def paste(self, inputs: Sequence[Any], places: _Places, in_place: bool = False) -> list[Any]:
        """With `in_place` the recorded nodes themselves, which nothing reads yet, become this use's."""
        for (old, old_node), (new, new_node) in zip(self.inputs, _traced(inputs)):
            if old is not None:
                places.nodes[old_node], places.memory[storage_id(old)] = new_node, new
        if (mode := next((fake.fake_mode for fake, _ in self.results if fake is not None), None)) is None:
            return [None] * len(self.results)
        placed = lambda node: places.nodes.get(node, node)
        with tracer.making_fakes(mode):
            for old, args, kwargs, meta in self.rows:
                args, kwargs = map_arg((args, kwargs), placed)
                if in_place:
                    new, old.args, old.kwargs = old, args, kwargs
                else:
                    new = old.graph.create_node(old.op, old.target, args, kwargs, old.name)
                new.meta, places.nodes[old] = dict(meta), new
                if isinstance(value := meta.get("val"), (tuple, list)):
                    new.meta["val"] = type(value)(map(places.fake, value))
                elif value is not None:
                    new.meta["val"] = places.fake(value)
            fakes = [places.fake(fake) for fake, _ in self.results]
        nodes = (placed(node) for _, node in self.results)
        return [fake if fake is None else tracer.as_traced(fake, node) for fake, node in zip(fakes, nodes)]

    def own_places(self) -> _Places:
        nodes = [*(node for _, node in self.inputs), *(row[0] for row in self.rows)]
        places = _Places({node: node for node in nodes})
        keep = lambda x: places.memory.setdefault(storage_id(x), x) if isinstance(x, Tensor) else None
        map_aggregate([*(fake for fake, _ in self.inputs), *(row[3].get("val") for row in self.rows)], keep)
        return places


def _traced(values: Sequence[Any]) -> list[tuple[Any, Any]]:
    fakes = [tracer.fake_inside(each) if isinstance(each, Tensor) else None for each in values]
    return [(fake, fake if fake is None else tracer.node_of(fake)) for fake in fakes]


def _is_shared(node: Node) -> bool:
    """Sizes and constants are the same in every use."""
    return node.op == "get_attr" or isinstance(node.meta.get("val"), _SYMBOLIC)


def _is_offset(fake: Tensor) -> bool:
    return _number(fake.storage_offset()) != 0


def _number(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def _described(values: Sequence[Any]) -> Hashable:
    """All that tracing can tell about them, including which are the same and which share memory."""
    firsts: dict[Any, int] = {}

    def describe(at: int, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return _number(value)
        fake = tracer.fake_inside(value)
        layout = tuple(map(_number, (*fake.shape, *fake.stride(), fake.storage_offset())))
        sharing = (
            firsts.setdefault(tracer.node_of(fake) or id(fake), at),
            firsts.setdefault(storage_id(fake), at),
        )
        return layout, sharing, fake.dtype, fake.device, value.requires_grad

    return tuple(describe(at, value) for at, value in enumerate(values))


def _modes() -> Hashable:
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


class _Template:
    """One kind of use, for one description of its inputs."""

    def __init__(self) -> None:
        self.recording: Any = None
        self.leaves: Sequence[Any] = ()  # the inputs of the recording
        self._backwards: dict[Hashable, _Recording] = {}

    def forward(self, run: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> tuple[Any, _Places]:
        if self.recording:
            counters["pasted"] += tracer.traced_graph() is not None
            return self.recording.paste(inputs, places := _Places()), places
        self.leaves, self.recording = inputs, _Recording(lambda: run(inputs), inputs, _Places())
        given = {storage_id(fake) for fake, _ in self.recording.inputs if fake is not None}
        made = {storage_id(fake) for fake, _ in self.recording.results}
        if len(made - given) < len(self.recording.results):
            raise Unsure("it returns a view")
        return self.recording.returned, self.recording.own_places()

    def backward(self, gradients: Sequence[Any], places: _Places) -> list[Any]:
        if not all(each is None or tracer.is_ordinary(each) for each in gradients):
            raise Unsure("it has an unusual gradient")
        if is_new := (key := _described(gradients)) not in self._backwards:
            self._backwards[key] = _Recording(lambda: self._differentiate(gradients), gradients, places)
        copied = _Places(dict(places.nodes), dict(places.memory))
        return self._backwards[key].paste(gradients, copied, in_place=is_new)

    def _differentiate(self, gradients: Sequence[Any]) -> list[Any]:
        pairs = [pair for pair in zip(self.recording.returned, gradients) if pair[1] is not None]
        wanted = [at for at, each in enumerate(self.leaves) if getattr(each, "requires_grad", False)]
        found: Sequence[Any] = ()
        if pairs:
            roots, seeds = zip(*pairs)
            sources = [self.leaves[at] for at in wanted]
            found = torch.autograd.grad(roots, sources, seeds, retain_graph=True, allow_unused=True)
        return list(map(dict(zip(wanted, found)).get, range(len(self.leaves))))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, template: _Template, run: Any, *inputs: Any) -> Any:
        if template.recording:
            results, ctx.places = template.forward(run, inputs)
        else:
            leaf = lambda x: x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            leaves = list(map(leaf, inputs))
            with torch.enable_grad():
                results, ctx.places = template.forward(run, leaves)
            tracer.keep_source_lines(results)
            results = [each.detach() for each in results]
        pairs = zip(results, template.recording.returned)
        ctx.mark_non_differentiable(*(ours for ours, recorded in pairs if not recorded.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.template = template
        ctx.versions = [(x, tracer.version(x)) for x in (*inputs, *results) if isinstance(x, Tensor)]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if any(tracer.version(tensor) != then for tensor, then in ctx.versions):
            raise Unsure("a tensor that it may have saved is written later")
        return None, None, *ctx.template.backward(gradients, ctx.places)


class Paster:
    """Runs the nodes of Dynamo's graph for one of AOTAutograd's interpreters."""

    def __init__(self, uses: Sequence[Use], interpreter: Interpreter, run_node: Any) -> None:
        self._interpreter, self._run_node = interpreter, run_node
        self._starts = {use.nodes[0]: use for use in uses}
        self._templates: dict[Hashable, _Template] = {}
        self._ready: dict[Node, Any] = {}

    def __call__(self, node: Node) -> Any:
        if use := self._starts.get(node):
            self._begin(use, [self._interpreter.env[each] for each in use.inputs])
        return self._ready.pop(node) if node in self._ready else self._run_node(node)

    def _begin(self, use: Use, inputs: list[Any]) -> None:
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if not all(map(tracer.is_ordinary, tensors)):
            return
        template = self._templates.setdefault((use.kind, _modes(), _described(inputs)), _Template())
        run = functools.partial(self._run, use)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            results = _Differentiable.apply(template, run, *inputs)
        else:
            results, _ = template.forward(run, inputs)
        self._ready = {node: None for node in use.nodes if node not in use.outside}
        self._ready.update(zip(use.results, results))

    def _run(self, use: Use, inputs: Sequence[Any]) -> list[Tensor]:
        outer, values = self._interpreter.env, dict(zip(use.inputs, inputs))
        self._interpreter.env = values
        try:
            for node in use.nodes:
                values[node] = self._run_node(node)
        finally:
            self._interpreter.env = outer
        return [values[node] for node in use.results]
