"""Runs a user's script as `python` would, and reports on what it compiles."""

from __future__ import annotations

import sys
from pathlib import Path

from compilebackend.tools.explain.api import watching
from compilebackend.tools.explain.report import Report
from compilebackend.tools.running import run_as_main


def explain_script(script: Path, arguments: list[str], target: str | None) -> tuple[Report, int]:
    """With the script's exit status. A script that fails is reported as far as it got."""
    report, saved = Report(script.name, target), (sys.stdout, sys.stderr)
    try:
        with watching(report):
            status = run_as_main(str(script), arguments)
    finally:
        sys.stdout, sys.stderr = saved
    return report, status
