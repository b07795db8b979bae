"""Keeps compiled regions, by their ATen graphs.

This serves the graphs that AOTAutograd has to trace again. Whatever the user's code did during that trace,
a custom operator's backward for one, is in the ATen graph and so in the key.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from compilebackend.cache import environment
from compilebackend.cache.fingerprint import Fingerprint, giving_up
from compilebackend.passes.regions import Region
from compilebackend.settings import Settings


def region_key(region: Region, settings: Settings) -> object | None:
    fingerprint = Fingerprint()
    with giving_up(f"{region.role.value} region not cached"):
        fingerprint.add(environment.flags(settings))
        fingerprint.add(*(getattr(region, field.name) for field in dataclasses.fields(region)))
        # A backward tells gradients, inputs and saved activations apart by their names.
        placeholders = region.module.graph.find_nodes(op="placeholder")
        fingerprint.add([node.name.partition("_")[0].rstrip("0123456789") for node in placeholders])
        return fingerprint.digest(), fingerprint.hints
    return None


def shape_env() -> Any:
    """That of the compile in progress, or None."""
    context = torch._guards.TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def guards() -> list[Any]:
    """The conditions on symbolic sizes that the compile in progress has relied on so far."""
    return [guard.expr for guard in env.guards] if (env := shape_env()) else []
