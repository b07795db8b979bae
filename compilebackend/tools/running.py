"""Runs a user's script as `python` would, in this process."""

from __future__ import annotations

import contextlib
import importlib.abc
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import compilebackend


def run_as_main(script: str, arguments: Sequence[str], is_module: bool = False) -> int:
    """Returns its exit status."""
    saved = sys.argv, sys.path[:]
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # the way to leave a training run once it has compiled
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        sys.argv, sys.path[:] = saved
    return 0


@contextlib.contextmanager
def inductor_replaced() -> Iterator[None]:
    """Torch is left for the script to import, since it may first set variables such as OMP_NUM_THREADS."""
    if "torch" in sys.modules:
        compilebackend.replace_inductor()
    sys.meta_path.insert(0, finder := _AfterTorch())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if spec := next(filter(None, others), None):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_replace(module: Any) -> None:
                execute(module)
                compilebackend.replace_inductor()

            loader.exec_module = execute_and_replace
        return spec
