"""Each compile has its own context, and all share one bounded memo."""

import threading

import pytest

from compilebackend.passes import memo
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import CompilerWarning, warn_once


class Disk(dict):
    def __bool__(self):
        return True

    def get(self, kind, key):
        return super().get((kind, key))

    def put(self, kind, key, value):
        self[kind, key] = value


def test_memory_keeps_the_entries_used_last_and_the_disk_the_rest(monkeypatch):
    monkeypatch.setitem(memo.held, "tuning", {})
    monkeypatch.setitem(memo.MAX_HELD, "tuning", 2)
    store = memo.Memo(Disk())
    for key in "abac":
        assert store.remembered("tuning", key, key.upper) == key.upper()
    assert list(memo.held["tuning"]) == ["a", "c"] and memo.Memo().get("tuning", "b") is None
    assert store.remembered("tuning", "b", pytest.fail) == "B"


def test_each_kind_is_kept_only_where_it_belongs(monkeypatch):
    monkeypatch.setitem(memo.held, "inference", {})
    store = memo.Memo(Disk())
    store.put("graph", "key", 1)
    store.put("inference", "key", 2)
    assert store.disk == {("graph", "key"): 1}
    assert [memo.Memo().get(kind, "key") for kind in ("graph", "inference")] == [None, 2]


def test_a_context_notes_its_own_warnings_even_if_they_were_shown_before():
    first, second = Context(), Context()
    with pytest.warns(CompilerWarning) as shown:
        for context in (first, second):
            with context.active():
                warn_once("key", "mine")
                (thread := threading.Thread(target=warn_once, args=("key", "another thread's"))).start()
                thread.join()
    assert len(shown) == 1 and first.warnings == second.warnings == ["mine"]
