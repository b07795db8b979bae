"""Modes, options and environment variables."""

import dataclasses
from pathlib import Path

import pytest
import torch

from compilebackend import pipeline
from compilebackend.frontend.inductor import settings_for
from compilebackend.passes.diagnostics import CompilerWarning
from compilebackend.settings import TOPICS, Settings, read_settings


@pytest.mark.parametrize(
    ("keywords", "valid"),
    [
        ({"mode": "fastest"}, "default, lite, reduce-overhead, max-autotune, max-autotune-no-cudagraphs"),
        ({"options": {"graphs": 1}}, "cudagraphs, cudagraphs_max, infer_fakes"),
        ({"options": {"cudagraphs": "always"}}, "auto, 1, 0, strict"),
        ({"options": {"log": "everything"}}, "time, fusion"),
    ],
)
def test_an_unknown_name_or_value_gets_the_valid_ones(keywords, valid):
    with pytest.raises(Exception, match=valid):
        torch.compile(torch.sin, backend="cb", **keywords)(torch.ones(2))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("CB_CUDAGRAPHS_MAX", "-1")
    with pytest.raises(ValueError, match="CB_CUDAGRAPHS_MAX='-1'"):
        read_settings()


def test_options_win_over_the_environment_which_wins_over_the_mode(monkeypatch):
    assert read_settings("reduce-overhead").cudagraphs == "1"
    monkeypatch.setenv("CB_CUDAGRAPHS", "0")
    assert read_settings("reduce-overhead").cudagraphs == "0"
    assert read_settings("reduce-overhead", {"cudagraphs": "strict"}).cudagraphs == "strict"


def test_every_default_is_a_valid_option():
    assert read_settings(options=dataclasses.asdict(Settings())) == Settings()


@pytest.mark.parametrize(
    ("key", "spellings", "value"),
    [
        ("freeze", ["1", " 1", "1\r", "True", "on", "YES", '"1"'], True),
        ("cache", ["0", "OFF", "false", "No", "'0'"], False),
        ("cache", ["", "  ", '""'], True),
        ("cudagraphs", ["true", "On"], "1"),
        ("cudagraphs", ["Strict "], "strict"),
        ("cudagraphs_max", [" 4 "], 4),
        ("dump", ["0", "off", "False", "None", " "], None),
        ("dump", ["./0", " ./0\n"], Path("0")),
        ("dump", ['"My Dumps"'], Path("My Dumps")),
        ("log", ["Time, cache", "time cache", "time;cache,"], {"time", "cache"}),
        ("log", ["0", "none"], set()),
        ("log", ["ALL", "1", "time,all"], set(TOPICS)),
    ],
)
def test_ordinary_spellings_work(monkeypatch, key, spellings, value):
    for text in spellings:
        assert getattr(read_settings(options={key: text}), key) == value
    for text in spellings:
        monkeypatch.setenv(f"CB_{key.upper()}", text)
        assert getattr(read_settings(), key) == value


@pytest.mark.parametrize(
    ("variable", "text", "valid"),
    [
        ("DUMP", "1", "folder"),
        ("CACHE_DIR", "true", "folder"),
        ("RNG", "on", "eager, fused"),
        ("FREEZE", "2", "0, 1"),
    ],
)
def test_other_spellings_get_the_variable_and_its_choices(monkeypatch, variable, text, valid):
    monkeypatch.setenv(f"CB_{variable}", text)
    with pytest.raises(ValueError, match=f"CB_{variable}='{text}'.*{valid}"):
        read_settings()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"triton.cudagraphs": True}, {"cudagraphs": "1"}),
        ({"triton.cudagraphs": False, "triton.cudagraph_or_error": False}, {"cudagraphs": "0"}),
        ({"max-autotune": True, "max_autotune_gemm": False}, {"autotune": True}),
        ({"freezing": True, "fallback_random": False}, {"freeze": True, "rng": "fused"}),
        ({"freezing": True, "freeze": False, "fallback_random": True}, {}),
        ({"force_disable_caches": True}, {"cache": False}),
    ],
)
def test_inductors_options_get_their_equivalents(theirs, ours):
    assert settings_for(None, theirs) == (read_settings(options=ours), [])


def test_the_environment_wins_over_inductors_options(monkeypatch):
    monkeypatch.setenv("CB_CUDAGRAPHS", "0")
    assert settings_for(None, {"triton.cudagraphs": True})[0].cudagraphs == "0"


def test_inductors_other_options_are_ignored_with_one_warning():
    options = {"epilogue_fusion": True, "shape_padding": True, "max_autotune": True}
    with (
        pytest.warns(CompilerWarning, match="epilogue_fusion, shape_padding") as shown,
        pipeline.observing() as seen,
    ):
        for function in (torch.sin, torch.cos):
            torch.compile(function, backend="cb", options=options)(torch.ones(2))
    assert len(shown) == 1 and [each.settings.autotune for each in seen] == [True, True]
