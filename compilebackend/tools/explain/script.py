"""Runs a user's script as `python` would, and reports on what it compiles."""

from __future__ import annotations

import runpy
import sys
import traceback
from pathlib import Path

from compilebackend.tools.explain.api import watching
from compilebackend.tools.explain.report import Report


def explain_script(script: Path, arguments: list[str], target: str | None) -> tuple[Report, int]:
    """With the script's exit status. A script that fails is reported as far as it got."""
    report, saved = Report(script.name, target), (sys.argv, sys.path[:], sys.stdout, sys.stderr)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with watching(report):
            status = _run(script)
    finally:
        sys.argv, sys.path[:], sys.stdout, sys.stderr = saved
    return report, status


def _run(script: Path) -> int:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:  # the way to leave a training run once it has compiled
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
