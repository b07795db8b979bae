"""`graphed`: CUDA graphs around eager code, with no compiler."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from compilebackend.cudagraphs.eager.calls import CapturePlan, Invocation, States
from compilebackend.cudagraphs.eager.modules import modules_of
from compilebackend.cudagraphs.eager.rehearsal import rehearse
from compilebackend.cudagraphs.eager.staging import stage
from compilebackend.cudagraphs.eager.trees import Assembler
from compilebackend.cudagraphs.eager.watch import Watch
from compilebackend.cudagraphs.engine.recorder import REMEMBERED, Policy, Recorder, calls_to_wait
from compilebackend.cudagraphs.engine.skips import Reason, Skip, Uncapturable
from compilebackend.settings import read_settings
from compilebackend.torch_private.cuda import current_device, is_capturing
from compilebackend.torch_private.modules import ModuleProxy
from compilebackend.torch_private.switches import clear_on_reset, transformed


def graphed(function: Callable[..., Any]) -> Any:
    """Returns `function`, or a module, with its GPU work replayed from CUDA graphs. Also a decorator.

    The third call with one signature is captured. From then on the function's Python does not run, until a
    global, closure variable or attribute that it names changes. What cannot be captured runs as it is, and
    `compilebackend.stats()` says why.
    """
    if not callable(function):
        raise TypeError(f"graphed takes a function or a module, not a {type(function).__name__}")
    if isinstance(function, nn.Module):
        return GraphedModule(function)
    runner = _Runner(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else runner.run(args, kwargs)

    return wrapper


class _Runner:
    def __init__(self, function: Callable[..., Any]) -> None:
        settings = read_settings()
        self._function, self._enabled = function, settings.cudagraphs != "0"
        name = getattr(function, "__qualname__", type(function).__name__)
        # Asking for graphs by name settles the question that `auto` answers.
        self._recorder = Recorder(name, Policy.of(settings, weigh=False))
        self._gate = threading.RLock()
        self._callers: list[None] = []
        self.clear()

    def clear(self) -> None:
        # A number counts the calls until the rehearsal. None marks a signature with no GPU work.
        self._plans: dict[Hashable, CapturePlan | Skip | int | None] = {}
        self._modules: list[nn.Module] | None = None
        self._states, self._losses = States(), 0
        self._watch = Watch()
        self._watches: weakref.WeakKeyDictionary[nn.Module, Watch] = weakref.WeakKeyDictionary()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._enabled and torch.cuda.is_initialized()):
            return self._function(*args, **kwargs)
        with self._gate:
            self._callers.append(None)
        try:
            outcome = self._attempt(args, kwargs)
            if type(outcome) is tuple:
                return outcome[0]
            if isinstance(outcome, Skip):
                self._recorder.reporter.skip(outcome)
            return self._function(*args, **kwargs)
        finally:
            self._callers.pop()

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | Skip | None:
        """The result in a tuple, or else what to report before the function runs as it is."""
        if transformed() or is_capturing():
            return Skip(Reason.NESTED)
        if self._modules is None:
            self._modules = modules_of(self._function)
        try:
            call = Invocation(self._function, args, kwargs, self._modules, self._states)
            if call.device < 0:
                return None
            call.parts.check()
            call.key += self._python_values(call, len(self._modules))
        except Uncapturable as problem:
            return problem.skip
        plan = self._plans.get(call.key, 1)
        if isinstance(plan, CapturePlan):
            return plan.refusal or self._replay(call, plan)
        return self._prepare(call, plan) if isinstance(plan, int) else plan

    def _python_values(self, call: Invocation, own: int) -> tuple[Hashable, ...]:
        """The call's last `own` modules are the function's, and the others are arguments."""
        states = list(zip(call.parts.modules, call.states))
        given = len(states) - own
        with self._gate:
            tokens = [self._watch.read(self._function, dict(states[given:]))]
            for module, state in states[:given]:
                watch = self._watches.get(module) or self._watches.setdefault(module, Watch())
                tokens.append(watch.read(module, {module: state}, self._watch.names))
        return tuple(tokens)

    def _prepare(self, call: Invocation, wait: int) -> tuple[Any] | Skip | None:
        """A first call is left alone: it fills lazy caches, and its signature may never come again."""
        if self._recorder.is_full():
            return self._recorder.full
        if wait:
            self._remember(call.key, wait - 1)
            crowded = len(self._plans) > self._recorder.policy.limit
            return Skip(Reason.NO_REPEAT) if wait > 1 or crowded else None
        result, plan = rehearse(call)
        self._remember(call.key, plan)
        if isinstance(plan, CapturePlan):
            inputs = [*call.tensors, *(reference() for reference in plan.outside)]
            self._recorder.warmed_up(plan, plan.facts, inputs, {threading.get_ident()})
        elif plan is not None:
            self._recorder.reporter.skip(plan)
        return (result,)

    def _remember(self, key: Hashable, plan: CapturePlan | Skip | int | None) -> None:
        with self._gate:
            if len(self._plans) >= REMEMBERED:
                self._plans = {k: kept for k, kept in self._plans.items() if self._recorder.holds(kept)}
            self._plans[key] = plan
        clear_on_reset(self)

    def _replay(self, call: Invocation, plan: CapturePlan) -> tuple[Any] | Skip | None:
        inputs: list[Any] = call.tensors
        if plan.outside:
            inputs = inputs + [reference() for reference in plan.outside]
            if any(tensor is None for tensor in inputs[len(call.tensors) :]):
                self._losses += 1
                self._remember(call.key, calls_to_wait(self._losses))
                return Skip(Reason.NO_REPEAT, "a global or closure tensor was replaced")
        function = functools.partial(stage, call, plan, self._recorder, current_device())
        if plan.swap:  # a capture edits the modules, which no other call may see
            with self._gate:
                if len(self._callers) > 1:
                    return Skip(Reason.NESTED, "another thread is in the function")
                values = self._recorder.replay(plan, plan.facts, function, inputs)
        else:
            values = self._recorder.replay(plan, plan.facts, function, inputs)
        if values is None:
            return None
        if plan.bumped:
            torch.autograd.graph.increment_version([inputs[i] for i in plan.bumped])
        count = len(plan.facts.visible)
        (outline, places), tape = values[count], values[count + 1]
        if tape is not None:
            tape.attach(values, values[count + 2 :], inputs)
        return (Assembler(values, [call.parts.modules[i] for i in places]).build(outline),)


class GraphedModule(ModuleProxy):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, _runner=_Runner(module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._module(*args, **kwargs)
        return self._runner.run(args, kwargs)
