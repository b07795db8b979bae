"""Higher derivatives and batched gradients, which AOTAutograd refuses.

Its backward cannot be differentiated, since the saved tensors are cut from their history. So for these the
backward is "run Dynamo's graph again from the inputs, and take eager's gradients". That function is compiled
like any other, and the next order comes about in the same way.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from compilebackend.frontend.kept_inputs import Keeper
from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.rewrites.dynamo.custom_backward import minding_grad_mode
from compilebackend.settings import Settings
from compilebackend.torch_private import compiled_function as private
from compilebackend.torch_private import dynamo

Function = Callable[..., Any]
Positions = tuple[int, ...]

_numbers = itertools.count()


@contextlib.contextmanager
def allowing_higher_derivatives(
    module: GraphModule,
    graph: Graph,
    uncompiled: Function,
    inputs: Sequence[Any],
    settings: Settings,
    backend: Function,
) -> Iterator[None]:
    """For the module that is compiled meanwhile. `graph` is a copy of its own, and `uncompiled` runs that."""
    earlier, modes = private.defined(), _present_modes()
    yield
    for function in private.defined() - earlier:
        count, written, static = private.inputs_of(function)
        if count != len(inputs):
            private.divert_backward(function, lambda ctx: None, _refuse_overlap)
            continue
        keeper = Keeper(graph, inputs, written, static, settings.keep_inputs)
        again = _Again(module, uncompiled, modes, written, private.results_of(function), count)
        function.forward = staticmethod(keeper.around(function.forward))
        _divert(function, keeper, again, settings, backend)


def _divert(function: Any, keeper: Keeper, again: _Again, settings: Settings, backend: Function) -> None:
    compiled = functools.cache(lambda *choice: _compiled(again.choosing(*choice), settings, backend))

    def release(ctx: Any) -> None:
        keeper.is_untried = False
        if not private.keeps_graph():
            ctx.kept = None

    def backward(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
        if keeper.generators and settings.rng == "fused":
            raise RuntimeError(
                "cb cannot draw the numbers of rng=fused again, as create_graph=True and batched gradients"
                " need. Use rng=eager."
            )
        if torch.is_grad_enabled() and again.obstacle:
            raise RuntimeError(
                f"cb cannot record the backward at {again.obstacle} for create_graph=True, since it depends"
                " on the grad mode. Call that autograd.Function under torch.compiler.disable."
            )
        with private.outside_vmap():
            inputs = list(map(_as_at_forward, keeper.inputs(ctx), ctx.needs_input_grad))
        tensors = [at for at, each in enumerate(inputs) if isinstance(each, Tensor)]
        wanted = tuple(at for at, (node, _) in zip(tensors, ctx.next_functions) if private.is_asked_for(node))
        given = tuple(at for at, each in enumerate(gradients) if each is not None)
        run = again.choosing(wanted, given) if private.are_batched(gradients) else compiled(wanted, given)
        with _drawing_from(keeper.generators, ctx.kept.generators):
            found = dict(zip(wanted, run(*inputs, *(gradients[at] for at in given))))
        if not private.keeps_graph():
            ctx.kept = None
        return tuple(map(found.get, range(len(inputs))))

    private.divert_backward(function, release, backward)


@dataclasses.dataclass(frozen=True)
class _Again:
    """The gradients of one graph, as a function of its inputs and of its results' gradients."""

    module: GraphModule
    run: Function
    modes: Function
    written: set[int]
    results: Function
    count: int  # of inputs

    @functools.cached_property
    def obstacle(self) -> str | None:
        return minding_grad_mode(self.module)

    def choosing(self, wanted: Positions, given: Positions) -> Function:
        """Those of the inputs at `wanted`, from those of the results at `given`."""

        def gradients(*values: Any) -> tuple[Any, ...]:
            inputs, seeds = [*values[: self.count]], values[self.count :]
            with private.outside_vmap(), torch.enable_grad():
                # Each gets a node of its own, at which the gradient stops: one input may derive from another.
                for at in wanted:
                    inputs[at] = _own_node(inputs[at])
                sources = [inputs[at] for at in wanted]
                for at in self.written:
                    inputs[at] = inputs[at].clone()
                with self.modes():
                    results = self.results(inputs, self.run(*inputs))
            pairs = [(results[at], seed) for at, seed in zip(given, seeds) if results[at].requires_grad]
            if not (pairs and sources):
                return (None,) * len(sources)
            roots, seeds = zip(*pairs)
            return torch.autograd.grad(
                roots, sources, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True
            )

        return gradients


def _own_node(x: Tensor) -> Tensor:
    return x.view_as(x) if x.layout == torch.strided and not x.is_nested else x.clone()


def _as_at_forward(x: Any, required: bool) -> Any:
    """A GAN's loop switches `requires_grad` between a forward and its backward."""
    return x.detach().requires_grad_(required) if isinstance(x, Tensor) and x.requires_grad != required else x


def _compiled(gradients: Function, settings: Settings, backend: Function) -> Function:
    """Dynamo guards it and makes its sizes symbolic, and only AOTAutograd looks inside."""
    opaque = torch.compiler.allow_in_graph(gradients)

    def call(*values: Any) -> Any:
        return opaque(*values)

    # Dynamo counts recompiles, and remembers changing sizes, by the code and its name.
    code = call.__code__.replace(co_name=f"derivative_{next(_numbers)}")
    own = types.FunctionType(code, call.__globals__, closure=call.__closure__)
    chosen = torch.compile(own, backend=backend, fullgraph=True, options=dict(vars(settings)))

    def run(*values: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*values)
        except dynamo.REFUSALS as error:
            if settings.strict and dynamo.is_backends(error):
                raise
            chosen, cause = gradients, str(error).strip().partition("\n")[0]
        results = gradients(*values)  # an error that eager has too comes from here
        warn_once((__name__, cause), f"a backward with create_graph=True runs uncompiled: {cause}")
        return results

    return run


def _present_modes() -> Function:
    """Enters the modes of the forward that is being compiled, which its backward is outside of."""
    grad, flags, cuda = torch.is_grad_enabled(), {}, torch.backends.cuda
    for device in ("cpu", "cuda"):
        flags[device] = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    kernels = {
        SDPBackend.MATH: cuda.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled(),
    }

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, (dtype, enabled) in flags.items():
                if enabled or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled))
            with torch.set_grad_enabled(grad), sdpa_kernel([each for each, on in kernels.items() if on]):
                yield

    return modes


@contextlib.contextmanager
def _drawing_from(generators: Sequence[torch.Generator], states: Sequence[Tensor]) -> Iterator[None]:
    present = [each.get_state() for each in generators]
    try:
        list(map(torch.Generator.set_state, generators, states))
        yield
    finally:
        list(map(torch.Generator.set_state, generators, present))


def _refuse_overlap(ctx: Any, gradients: Sequence[Any]) -> None:
    raise RuntimeError(
        "cb has neither create_graph=True nor batched gradients for a function that writes to inputs which"
        " overlap. Pass it tensors that do not."
    )
