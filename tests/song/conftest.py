import json

import pytest

import orbitquant
from benchmarks.folders import TINY_SONG, write_song_model
from orbitquant.runtime.cli.app import run
from orbitquant.runtime.song import job
from orbitquant.runtime.song.samples import SongBudget


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A random YuE2 with its VAE beside it. It is built once, so edit only a copy."""
    return write_song_model(tmp_path_factory.mktemp("yue2"), **TINY_SONG)


@pytest.fixture(scope="session")
def small_budgets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "BUDGETS", {"quick": SongBudget(2, 4, 8), "full": SongBudget(4, 4, 96)})
        yield


@pytest.fixture(scope="session")
def quantized(source, small_budgets, tmp_path_factory):
    target = tmp_path_factory.mktemp("quantized") / "model"
    assert run(["quantize", "--model", str(source), "--output", str(target), "--calibration", "quick"]) == 0
    return target


@pytest.fixture(scope="session")
def model(quantized):
    return orbitquant.load(quantized, device="cpu")


@pytest.fixture
def keys():
    """A request for half a second of song."""
    return {
        "style": "folk",
        "lyrics": "[verse]\n歌 la\n\n[chorus]\nla",
        "cfg_scale": 1.5,
        "abc_sampling": {"min_tokens": 2, "max_tokens": 6},
        "semantic_sampling": {"min_tokens": 12, "max_tokens": 12},
    }


@pytest.fixture
def command(quantized, keys, tmp_path):
    """Gives the arguments that make that song in tmp_path/song, with some keys changed."""

    def arguments(*flags, **changes):
        (request := tmp_path / "request.json").write_text(json.dumps(keys | changes))
        return "generate", "--model", quantized, "--request", request, "--output", tmp_path, "--ode-steps", 2, *flags

    return arguments


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights begin to load."""
    monkeypatch.setattr("orbitquant.runtime.load.place_model", lambda *_: pytest.fail("weights were loaded"))
