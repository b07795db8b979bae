"""Puts cb's fake propagation, and its repairs of tracing, into the compiles that use cb."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from compilebackend.frontend import progress
from compilebackend.frontend.collector import full_collections_postponed
from compilebackend.frontend.inductor import settings_for
from compilebackend.passes.diagnostics import warn_once
from compilebackend.passes.propagation import inference, propagator
from compilebackend.passes.propagation.aliasing import call_twin, needs_twin
from compilebackend.passes.propagation.propagator import Tracer
from compilebackend.passes.rewrites.dynamo.interpolation import UPSAMPLING
from compilebackend.passes.rewrites.dynamo.margin_losses import MARGIN_LOSSES
from compilebackend.passes.rewrites.dynamo.one_hot import ONE_HOT
from compilebackend.passes.rewrites.order import rewrite_traced
from compilebackend.passes.rewrites.tracing.updates import respelling
from compilebackend.settings import Settings
from compilebackend.torch_private import dynamo, patches


@contextlib.contextmanager
def _unless_moved() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        warn_once(
            __name__,
            f"torch {torch.__version__} has moved a private name that fake propagation relies on ({error!r})."
            " Compiling still works, but missing or wrong fake kernels will not be inferred or repaired.",
        )


@_unless_moved()
def install(backend: Any) -> None:
    backend.reset = inference.forget  # `torch.compiler.reset()` calls it
    patches.on_each_frame(backend, _instrument_dynamo, _unless_moved)
    patches.on_skipping_recurrent(_tell_of_recurrent)
    patches.before_functionalizing(_respelling)
    patches.after_tracing(rewrite_traced)
    patches.around_each_node()
    patches.skip_unread_listings()
    patches.replace_decompositions({**UPSAMPLING, **MARGIN_LOSSES, **ONE_HOT})


@_unless_moved()
def instrument_backend(settings: Settings) -> None:
    """Dynamo hands the backend a fresh fake mode, which AOTAutograd uses for the backward too."""
    if (mode := dynamo.fake_mode()) is not None:
        propagator.instrument(mode, Tracer.BACKEND, settings.infer_fakes)


def _instrument_dynamo(output_graph: Any, mode: Any, keywords: Mapping[str, Any], fullgraph: bool) -> None:
    try:
        settings, _ = settings_for(keywords.get("mode"), keywords.get("options"))
    except ValueError:  # the backend raises it; from here it would pass for an internal error of Dynamo
        settings = Settings()
    progress.show_while_dynamo_traces(settings)
    propagator.instrument(mode, Tracer.DYNAMO_FULLGRAPH if fullgraph else Tracer.DYNAMO, settings.infer_fakes)
    dynamo.until_traced(output_graph, full_collections_postponed())


def _tell_of_recurrent(module: torch.nn.Module) -> None:
    warn_once(
        "recurrent",
        f"Dynamo does not trace nn.{module.mode.partition('_')[0]}, so it runs uncompiled, and so may the"
        " code around it. To compile it, set torch._dynamo.config.allow_rnn = True.",
    )


def _respelling(op: Any, args: Any, kwargs: Any) -> Any:
    return functools.partial(call_twin, op, args, kwargs) if needs_twin(op) else respelling(op, args, kwargs)
