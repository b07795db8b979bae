"""A pytest plugin that keeps only the tests that run on the CUDA device: `pytest -p tests.cuda_only`."""

from __future__ import annotations

from typing import Any


def _uses_cuda(item: Any) -> bool:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "cuda" in getattr(item, "fixturenames", ()) or str(parameters.get("device")) == "cuda"


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _uses_cuda(item)])
    items[:] = filter(_uses_cuda, items)
