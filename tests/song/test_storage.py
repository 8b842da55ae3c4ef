"""A song's folder: its files, resuming, and what is never overwritten."""

import json

import numpy as np
import pytest
import soundfile

from orbitquant import InputError
from orbitquant.files import read_json, sha256
from orbitquant.runtime.song.request import parse_request
from orbitquant.runtime.song.stages import Stages
from orbitquant.runtime.song.storage import STAGES, claimed_folder

PLAN_FILES = {"score.abc", "abc_tokens.npy", "prefix.npy", "plan.json"}
ARTIFACTS = {
    *PLAN_FILES,
    "plan_manifest.json",
    "request.json",
    "config.json",
    "semantic.npy",
    "latent.npy",
    "audio.flac",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def stages_run(monkeypatch):
    """Lists the stages that have run, and raises `errors[stage]` once in place of that stage."""
    ran, errors, run = [], {}, Stages.run

    def spy(stages, stage):
        if stage in errors:
            raise errors.pop(stage)
        ran.append(stage)
        run(stages, stage)

    monkeypatch.setattr(Stages, "run", spy)
    return ran, errors


def test_the_files_of_a_finished_song(cli, command, tmp_path):
    status, out, err = cli(*command())
    folder, result = tmp_path / "song", read_json(tmp_path / "song/result.json")
    assert status == 0 and json.loads(out)["audio"] == str(folder / "audio.flac") and out.count("\n") == 1
    assert all(title in err for title in ("Writing the score", "Sampling codes", "Solving latents", "Decoding audio"))
    assert "the song was cut off" in err and result["truncated"]["semantic"] and result["status"] == "complete"
    assert set(contents(folder)) == ARTIFACTS | {"result.json"}
    assert {name: entry["sha256"] for name, entry in result["artifacts"].items()} == {
        name: sha256(folder / name) for name in ARTIFACTS
    }
    assert read_json(folder / "plan_manifest.json") == {name: sha256(folder / name) for name in PLAN_FILES}
    assert set(result["timing"]) == {"abc", "semantic", "nar_seconds", "vae_seconds", "load", "e2e_seconds"}
    assert result["timing"]["semantic"]["output_tokens"] == 12

    audio, codes, latents = soundfile.info(folder / "audio.flac"), *(np.load(folder / f"{n}.npy") for n in STAGES[1:3])
    assert (audio.subtype, audio.samplerate, audio.channels, audio.frames) == ("PCM_24", 48000, 2, 12 * 1920 - 64)
    assert (codes.dtype, codes.shape, latents.dtype, latents.shape) == (np.int32, (12,), np.float32, (12, 64))

    repeat = "--request", folder / "request.json", "--config", folder / "config.json", "--id", "again", "--quiet"
    assert "Sampling" not in cli(*command(*repeat))[2]
    assert sha256(tmp_path / "again/audio.flac") == sha256(folder / "audio.flac")


def test_saving_from_python(model, keys, tmp_path):
    song = model.generate_song(**keys, cot="off", ode_steps=1)
    path = song.save(tmp_path / "new/song", format="wav")
    assert song.score is None and not (path.parent / "score.abc").exists()
    assert np.array_equal(soundfile.read(path, dtype="float32")[0], song.audio)
    for taken in (path.parent, path):
        with pytest.raises(InputError, match=r"not empty|Not a directory"):
            song.save(taken)


@pytest.mark.parametrize("stage", STAGES)
def test_resuming_after_ctrl_c_gives_the_same_song(cli, command, model, keys, stages_run, tmp_path, stage):
    ran, errors = stages_run
    errors[stage] = KeyboardInterrupt()
    status, _, err = cli(*command("--device", "cpu"))
    assert status == 130 and "--resume" in err and read_json(tmp_path / "song/failure.json")["status"] == "failed"
    (tmp_path / "song/.partial").write_bytes(b"what a kill would leave")
    assert cli(*command("--resume", "--memory", "--device", "cpu"))[0] == 0 and ran == list(STAGES)
    assert set(contents(tmp_path / "song")) == ARTIFACTS | {"result.json"}
    assert sha256(tmp_path / "song/audio.flac") == sha256(model.generate_song(**keys, ode_steps=2).save(tmp_path / "b"))


def test_a_plan_is_resumed_with_other_later_settings_but_not_from_other_inputs(cli, refusal, command, source, tmp_path):
    assert json.loads(cli(*command("--stage", "plan"))[1])["status"] == "partial"
    assert "--resume" in refusal(*command())
    for key, flags in {"seed": ("--seed", 1), "lyrics": ("--lyrics", "b"), "model": ("--model", source)}.items():
        assert f"another {key}" in refusal(*command("--resume", *flags))
    score = (path := tmp_path / "song/score.abc").read_bytes()
    path.write_text("X:1")
    assert "--abc-file" in refusal(*command("--resume"))
    path.write_bytes(score)
    assert cli(*command("--resume", "--ode-steps", 1, "--cfg-scale", 1))[0] == 0 and path.read_bytes() == score
    assert read_json(tmp_path / "song/config.json")["ode_steps"] == 1


def test_a_finished_song_is_never_overwritten(cli, refusal, command, request, tmp_path):
    _, report, _ = cli(*command())
    before = contents(tmp_path / "song")
    request.getfixturevalue("no_weights")
    assert "finished song" in refusal(*command())
    assert "another ode_steps" in refusal(*command("--resume", "--ode-steps", 3))
    assert "another format" in refusal(*command("--resume", "--format", "wav"))
    assert cli(*command("--resume"))[:2] == (0, report) and contents(tmp_path / "song") == before
    (tmp_path / "song/audio.flac").write_bytes(b"cut")
    assert "audio.flac is missing or has changed" in refusal(*command("--resume"))


@pytest.mark.parametrize("name", ["notes.txt", "result.json"])
def test_a_foreign_folder_is_left_alone(refusal, command, no_weights, tmp_path, name):
    (tmp_path / "song").mkdir()
    (tmp_path / "song" / name).write_text("{}")
    assert "no song that can be resumed" in refusal(*command("--resume"))
    assert contents(tmp_path / "song") == {name: b"{}"}


def test_an_unusable_or_busy_folder_is_refused_before_the_slow_work(
    refusal, command, model, keys, no_weights, tmp_path
):
    assert "cannot write to" in refusal(*command("--output", tmp_path / "request.json"))
    with claimed_folder(tmp_path / "song", "flac", model.source.begin(parse_request(keys)), resume=False):
        assert "another process" in refusal(*command("--resume"))


def test_a_score_that_leaves_no_room_is_kept(cli, command, model, keys, tmp_path):
    room = len(model.source.prompts(parse_request(keys)).prefix([0, 0])) + 12
    status, _, err = cli(*command("--max-length", room))
    assert status == 2 and "semantic_sampling.max_tokens is 12" in err
    assert read_json(tmp_path / "song/failure.json")["type"] == "InputError"
    shorter = {"min_tokens": 1, "max_tokens": 1}
    assert cli(*command("--max-length", room, "--resume", semantic_sampling=shorter))[0] == 0
    assert soundfile.info(tmp_path / "song/audio.flac").frames == 1920 - 64
