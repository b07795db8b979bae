"""Dynamo's state during a compile, of which it hands a backend only a graph and its inputs."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch._dynamo import callback_handler, config, exc, guards, source, symbolic_convert, utils
from torch._guards import TracingContext

configured = config.patch
REFUSALS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)  # of a compile with `fullgraph`
resumed_breaks = utils.graph_break_reasons  # a list, which `torch.compiler.reset()` empties
# Where the tensor functions of a graph are defined.
OPERATOR_MODULES = """
    torch torch.functional torch.nn.functional torch._tensor torch._C._nn torch._C._linalg torch._C._fft
    torch._C._special _operator math
""".split()  # noqa: SIM905
# They change no state but the modes that a trace is looked up by.
HARMLESS_CALLS = """
    _set_grad_enabled _enter_autocast _exit_autocast _enter_inference_mode _exit_inference_mode
    _log_api_usage_once _check cond flex_attention autograd_function_apply tag_activation_checkpoint
    invoke_subgraph triton_kernel_wrapper_mutation
""".split()  # noqa: SIM905


def abandoned_frames() -> Counter[str]:
    """By reason. Dynamo only counts the breaks that make it give up a frame."""
    return Counter(utils.counters["unimplemented"])


class TracedFrame(NamedTuple):
    function: str
    file: str
    line: int
    failed_guard: str  # empty for a first compile
    seconds: float  # the backend's apart


@contextlib.contextmanager
def noting_frames() -> Iterator[list[TracedFrame]]:
    """By the end, it holds each frame that was compiled meanwhile. Dynamo itself keeps only the last few."""
    frames: list[TracedFrame] = []
    earlier, utils._compilation_metrics = utils._compilation_metrics, deque()
    try:
        yield frames
    finally:
        noted, utils._compilation_metrics = utils._compilation_metrics, earlier
        earlier.extend(noted)
    for each in (each for each in noted if each.co_name):
        seconds = max((each.entire_frame_compile_time_s or 0) - (each.backend_compile_time_s or 0), 0)
        place = each.co_name, each.co_filename, each.co_firstlineno
        frames.append(TracedFrame(*place, each.recompile_reason or "", seconds))


def before_compile(function: Any) -> Any:
    """The module inside what `torch.compile` made of it."""
    return getattr(function, "_orig_mod", function)


def fake_mode() -> Any:
    """That of the compile in progress, or None."""
    return context.fake_mode if (context := TracingContext.try_get()) else None


def size_guards() -> list[Any]:
    """The conditions on symbolic sizes that the compile in progress has relied on so far."""
    env = getattr(fake_mode(), "shape_env", None)
    return [guard.expr for guard in env.guards] if env else []


def add_guard(holds: Callable[[Any], bool], text: str) -> None:
    """Dynamo compiles the frame again for a call where it does not hold."""
    add = lambda builder, guard: builder.guard_manager.root.add_lambda_guard(holds, [text], guard.user_stack)
    if TracingContext.try_get():
        guards.install_guard(source.GlobalStateSource().make_guard(add))


def break_graph(operator: str, why: str) -> NoReturn:
    exc.unimplemented(gb_type="Custom operator cannot be traced", context=operator, explanation=why, hints=[])
    raise AssertionError("Dynamo did not break the graph")


def is_steered_by(error: Exception) -> bool:
    """Whether Dynamo answers it by tracing again, or by running the frame itself."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    falls_back = translator is not None and not translator.output.has_user_defined_allowed_in_graph
    fallbacks = exc.exceptions_allowed_to_be_fallback if falls_back else ()
    return isinstance(error, (exc.RestartAnalysis, exc.SkipFrame, *fallbacks))


def is_backends(error: Exception) -> bool:
    return isinstance(error, exc.BackendCompilerFailed)


def until_traced(output_graph: Any, manager: contextlib.AbstractContextManager[Any]) -> None:
    """Enters `manager`, and leaves it once the frame's new code is written, which is after the backend."""
    output_graph.add_cleanup_hook((stack := contextlib.ExitStack()).close)
    stack.enter_context(manager)


def omit_profiler_marks() -> None:
    """Dynamo would mark where this frame gathers the arguments, for 4 us a call with no profiler on."""
    if translator := getattr(symbolic_convert.tls, "current_tx", None):
        until_traced(translator.output, configured(record_runtime_overhead=False))


def after_each_frame(callback: Callable[[Any], None]) -> None:
    """Until `torch.compiler.reset()`."""
    if callback not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(callback)


def users_stream(index: int) -> Any:
    """A graph names a stream by its position in a table, which Dynamo fills before each call."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(index)


def inductor_configured(options: dict[str, Any]) -> Any:
    """For benchmarks: Dynamo reads Inductor's `freezing` from the global configuration while it traces."""
    from torch._inductor import config

    return config.patch(options)
