"""The command `cb`. Each subcommand imports what it needs, so that `--help` does not wait for torch."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compilebackend.cache.folder import Folder
from compilebackend.settings import read_settings
from compilebackend.tools.running import inductor_replaced, run_as_main
from compilebackend.tools.text import amount

if TYPE_CHECKING:
    from compilebackend.tools.bench.suites import Suites


def main(argv: Sequence[str] | None = None, suites: Suites | None = None) -> int:
    """Exits with 2 for bad input. `suites` replaces the built-in ones."""
    args = _parser(suites).parse_args(argv)
    try:
        return args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"cb {args.command}: {error}", file=sys.stderr)
        return 2


def _parser(suites: Suites | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cb", description="Tools of the torch.compile backend cb.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    command("doctor", "check the installation, and say how to mend it").set_defaults(run=_doctor)

    run = command("run", "run a script, with cb serving each torch.compile that would use Inductor")
    run.add_argument("-m", dest="module", action="store_true", help="the script is the name of a module")
    run.add_argument("script", help="as for python")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    run.set_defaults(run=_run)

    explain = command("explain", "run a script, and show what cb made of all that it compiled")
    explain.add_argument("--target", metavar="GPU", help="show the code for this GPU, such as sm_90")
    explain.add_argument("--html", type=Path, metavar="PATH", help="write a page instead of the text")
    explain.add_argument("--json", type=Path, metavar="PATH", help="write JSON instead of the text")
    whole = "print the whole report, and not one screen; the default unless on a terminal"
    explain.add_argument("--full", action=argparse.BooleanOptionalAction, help=whole)
    explain.add_argument("--replace-inductor", action="store_true", help="run the script as `cb run` does")
    explain.add_argument("script", type=Path, help='it calls torch.compile(..., backend="cb")')
    explain.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    explain.set_defaults(run=_explain)

    bench = command("bench", "time eager, Inductor and cb side by side")
    bench.set_defaults(run=functools.partial(_bench, suites))
    add = bench.add_argument
    add("workloads", nargs="*", default=["fusion", "latency"], help="or suites; default: fusion and latency")
    add("--list", action="store_true", help="list the suites, workloads and contenders")
    add("--contenders", nargs="+", metavar="NAME", help="instead of the defaults; +NAME adds to them")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: float32, on a GPU bfloat16")
    add("--size", choices=("tiny", "small", "large"), help="default: small, on a GPU large")
    add("--dynamic", action="store_true", help="compile for symbolic sizes")
    add("--cold", action="store_true", help="start with empty compiler caches")
    add("--rounds", type=int, metavar="N", help="turns that each contender gets")
    add("--json", type=Path, metavar="PATH", help="write the results here, after each workload")
    add("--chart", type=Path, metavar="PATH", help="draw them here, as .png, .svg or .pdf")

    cache = command("cache", "show or clear the disk cache")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.set_defaults(run=_cache)
    return parser


def _writable(path: Path | None) -> Path | None:
    """Checked before minutes are spent, and absolute because a script may change the working folder."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"cannot write {path}: it has to be a file in a folder that exists")
    return path and path.absolute()


def _bench(suites: Suites | None, args: argparse.Namespace) -> int:
    args.json, args.chart = _writable(args.json), _writable(args.chart)
    from compilebackend.tools.bench import command, workloads

    return command.main(args, suites or workloads.SUITES)


def _doctor(_args: argparse.Namespace) -> int:
    from compilebackend.tools.doctor import examine

    problems = 0
    for finding in examine():
        print(finding, flush=True)
        problems += finding.verdict == "FAIL"
    print(f"\nProblems: {problems}." if problems else "\ncb is ready.")
    return int(problems > 0)


def _run(args: argparse.Namespace) -> int:
    read_settings()
    if not args.module and not os.path.exists(args.script):
        raise ValueError(f"there is no script {args.script}")
    with inductor_replaced():
        return run_as_main(args.script, args.arguments, args.module)


def _explain(args: argparse.Namespace) -> int:
    read_settings()
    if not args.script.is_file():
        raise ValueError(f"there is no script {args.script}")
    page, data = _writable(args.html), _writable(args.json)
    if any(path and path.exists() and path.samefile(args.script) for path in (page, data)):
        raise ValueError(f"the report would overwrite the script {args.script}")
    from compilebackend.tools.explain.script import explain_script

    with inductor_replaced() if args.replace_inductor else contextlib.nullcontext():
        report, status = explain_script(args.script.absolute(), args.arguments, args.target)
    if page:
        report.save_html(page)
    if data:
        data.write_text(json.dumps(report.to_dict(), indent=1) + "\n")
    full = not (page or data or sys.stdout.isatty()) if args.full is None else args.full
    print(report if full else report.overview)
    if not (full or page or data):
        print("For each kernel and its code, add --full or --html PATH.")
    if not report.graphs and not status:
        question = 'Does the script call what it compiles with backend="cb", and in its own process?'
        print(f"cb explain: cb compiled nothing. {question}", file=sys.stderr)
        return 1
    return status


def _cache(args: argparse.Namespace) -> int:
    settings = read_settings()
    store = Folder.at(settings.cache_dir)
    if args.action == "clear":
        removed = store.clear()
        print(f"Removed {removed.entries} entries, {amount(removed.bytes)}, from {store.path}")
        return 0
    usage = store.usage()
    total = sum(each.bytes for each in usage.values())
    print(f"{store.path}: {amount(total)} of {amount(store.limit)}")
    for kind, each in usage.items():
        print(f"  {kind:10}{each.entries:7} entries{amount(each.bytes):>12}")
    if problem := store.problem():
        print(f"The folder {problem}.")
    if not settings.cache:
        print("CB_CACHE=0 has switched the cache off.")
    return 0
