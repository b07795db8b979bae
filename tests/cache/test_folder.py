"""The folder of entries: damage, other users, full disks, the size limit and clearing."""

import errno
import hashlib
import os
import random
import shutil
import stat
import time
import warnings

import pytest

from compilebackend.cache import folder as store_module
from compilebackend.cache.folder import Folder, Usage
from compilebackend.passes.diagnostics import CompilerWarning


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.fixture
def store(tmp_path):
    made = Folder.at(tmp_path / "cache")
    made.write("kernel", key(0), b"code")
    return made


@pytest.fixture
def entry(store):
    return store.path / f"{key(0)}.kernel"


def warnings_from(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught]


def test_an_entry_is_found_by_its_kind_and_key(store):
    assert store.read("kernel", key(0)) == b"code"
    assert store.read("kernel", key(1)) is None
    assert store.read("graph", key(0)) is None


def test_the_default_folder_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert Folder.at(None).path.parent == tmp_path / ".cache" / "compilebackend"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert Folder.at(None).path.parent == tmp_path / "elsewhere" / "compilebackend"


def test_it_is_private_whatever_the_umask(tmp_path):
    store, before = Folder.at(tmp_path / "cache"), os.umask(0)
    try:
        store.write("kernel", key(0), b"code")
    finally:
        os.umask(before)
    paths = store.path.parent, store.path, *store.path.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


def test_every_truncation_and_every_changed_byte_is_a_miss(store, entry):
    whole = entry.read_bytes()
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*(whole[:length] for length in range(len(whole))), *changed, whole + b"\0"):
        entry.write_bytes(damaged)
        assert store.read("kernel", key(0)) is None
    store.write("kernel", key(0), b"code")
    assert store.read("kernel", key(0)) == b"code"


def test_an_entry_under_another_name_is_a_miss(store, entry):
    entry.rename(store.path / f"{key(1)}.kernel")
    assert store.read("kernel", key(1)) is None


@pytest.mark.parametrize("kind", ["pipe", "folder", "link"])
def test_what_is_not_a_file_is_a_miss(store, entry, tmp_path, kind):
    moved = entry.rename(tmp_path / entry.name)
    {"pipe": os.mkfifo, "folder": os.mkdir, "link": lambda path: os.symlink(moved, path)}[kind](entry)
    assert store.read("kernel", key(0)) is None


def test_an_entry_that_others_may_write_is_a_miss(store, entry):
    entry.chmod(0o666)
    assert store.read("kernel", key(0)) is None


def test_a_folder_that_others_may_write_is_not_used(store):
    store.path.chmod(0o777)

    def use():
        assert store.read("kernel", key(0)) is None
        store.write("kernel", key(1), b"more")

    (warning,) = warnings_from(use)
    assert "may be written by other users" in warning and "other users" in store.problem()
    assert store.usage()["kernel"].entries == 1


def test_another_users_folder_is_not_used(store, monkeypatch):
    if os.geteuid() == 0:
        os.chown(store.path, 12345, -1)
    else:
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.warns(CompilerWarning, match="belongs to another user"):
        assert store.read("kernel", key(0)) is None


@pytest.mark.parametrize(
    ("function", "number"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_warns_once_and_still_hits(store, entry, monkeypatch, function, number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(function, fail)
    monkeypatch.setattr(os, "utime", fail)
    (warning,) = warnings_from(lambda: [store.write("kernel", key(n), b"more") for n in (1, 2, 3)])
    assert os.strerror(number) in warning and str(store.path) in warning
    assert store.read("kernel", key(0)) == b"code"
    assert list(store.path.iterdir()) == [entry]


def test_a_file_in_the_folders_place_warns_once(tmp_path):
    (tmp_path / "file").touch()
    store = Folder.at(tmp_path / "file")
    assert len(warnings_from(lambda: [store.write("kernel", key(n), b"code") for n in range(3)])) == 1
    assert store.read("kernel", key(0)) is None and "not a folder" in store.problem()
    assert store.usage() == {} and store.clear() == Usage()


def test_an_interrupted_write_leaves_nothing(store, entry, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.write("kernel", key(1), b"more")
    assert list(store.path.iterdir()) == [entry]


def test_a_copy_hits(store, tmp_path):
    shutil.copytree(store.path.parent, tmp_path / "copy")
    assert Folder.at(tmp_path / "copy").read("kernel", key(0)) == b"code"


@pytest.mark.parametrize("size", [200, 5000])
def test_it_keeps_to_its_limit(tmp_path, size):
    store = Folder(tmp_path / "entries", limit=100_000)
    for number in range(3 * store.limit // size):
        store.write("kernel", key(number), noise(size, number))
        assert number % 10 or store.usage()["kernel"].bytes <= store.limit
    assert store.usage()["kernel"].bytes > store.limit * 3 / 4


def test_the_entries_used_least_recently_go_first(tmp_path):
    store = Folder(tmp_path / "entries", limit=10_000)
    for number in range(4):
        store.write("kernel", key(number), noise(2000))
        os.utime(store.path / f"{key(number)}.kernel", (number, number))
    store.read("kernel", key(0))
    store.write("kernel", key(4), noise(2000))
    assert [number for number in range(5) if store.read("kernel", key(number))] == [0, 2, 3, 4]


def test_an_entry_over_the_limit_evicts_nothing(store):
    Folder(store.path, limit=1000).write("graph", key(1), noise(2000))
    assert list(store.usage()) == ["kernel"]


def test_only_abandoned_partial_files_are_trimmed(store):
    fresh, old = (store.path / f"{key(1)}.{name}.partial" for name in ("fresh", "old"))
    fresh.touch(), old.touch()
    os.utime(old, (0, time.time() - 2 * store_module.ABANDONED_SECONDS))
    store.trim()
    assert fresh.exists() and not old.exists()


def test_clearing_and_trimming_remove_only_its_own_files(store, entry):
    size = entry.stat().st_size
    (store.path / f"{key(2)}.graph").mkdir()
    others = [store.path.parent / entry.name, store.path / "notes.txt", store.path / f"{key(1)}.txt"]
    others.append(store.path / f"{key(2)}.graph" / entry.name)
    for path in others:
        path.write_text("mine")
    (store.path / f"{key(3)}.kernel").symlink_to(others[0])
    assert store.usage() == {"kernel": Usage(1, size)}
    assert store.clear() == Usage(1, size)
    Folder(store.path, limit=1).trim()
    assert not entry.exists() and all(path.read_text() == "mine" for path in others)
