"""Real processes on one cache."""

import multiprocessing
import signal

import pytest

from compilebackend.cache.folder import Folder
from tests.cache import workers

PROCESSES = 8
PATIENCE_SECONDS = 900


@pytest.fixture(scope="module")
def context():
    """Forks from a process that has imported torch and done nothing else, which saves seconds each time."""
    made = multiprocessing.get_context("forkserver")
    made.set_forkserver_preload([workers.__name__])
    return made


def together(context, job, argument_lists, status=0):
    barrier, results = context.Barrier(len(argument_lists)), context.Queue()
    processes = [
        context.Process(target=workers.run, args=(job, each, barrier, results)) for each in argument_lists
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE_SECONDS)
        process.kill()
    assert [process.exitcode for process in processes] == [status] * len(processes)
    return [results.get() for _ in processes if status == 0]


def test_eight_processes_compile_into_one_cache(context, tmp_path):
    together(context, workers.train, [(tmp_path, [2 + number % 2]) for number in range(PROCESSES)])
    assert "partial" not in Folder.at(tmp_path).usage()
    (later,) = together(context, workers.train, [(tmp_path, [2, 3])])
    assert (later["cache_hits"], later["compiles"], later["kernels_compiled"]) == (2, 0, 0)


def test_eight_processes_write_evict_and_clear_at_once(context, tmp_path, capfd):
    hits = together(context, workers.churn, [(tmp_path / "entries", seed) for seed in range(PROCESSES)])
    assert all(hits) and "cb:" not in capfd.readouterr().err


def test_a_process_killed_in_mid_write_does_no_harm(context, tmp_path):
    together(context, workers.die_while_writing_the_graph, [(tmp_path,)], status=-signal.SIGKILL)
    usage = Folder.at(tmp_path).usage()
    assert usage["partial"].bytes and "graph" not in usage
    (later,) = together(context, workers.train, [(tmp_path,)])
    assert later["compiles"] == 1 and later["kernels_compiled"] == 0
    assert Folder.at(tmp_path).usage()["graph"].entries == 1
    Folder.at(tmp_path).clear()
    assert not list(Folder.at(tmp_path).path.iterdir())
