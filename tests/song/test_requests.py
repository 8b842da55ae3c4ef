"""Requests as people write them, and the ones that must be refused before any weights load."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from orbitquant import InputError
from orbitquant.files import read_json
from orbitquant.runtime.cli.song import read_request
from orbitquant.runtime.cli.song_flags import SongFlags
from orbitquant.runtime.song.request import MAX_CHARACTERS, parse_request

EXAMPLES = Path(__file__).parents[2] / "examples"
SCORE = "X:1\nK:G\nG4B4|\n"
SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "both": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_line_ends_and_a_bom_do_not_change_the_request(keys, tmp_path, save):
    files = {
        "request.json": json.dumps(keys | {"abc_path": "score.abc"}, indent=1, ensure_ascii=False),
        "score.abc": SCORE,
        "ended.txt": keys["lyrics"] + "\n",
        "unended.txt": keys["lyrics"],
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(save(text))
    for lyrics in (None, tmp_path / "ended.txt", tmp_path / "unended.txt"):
        flags = SongFlags(tmp_path / "request.json", lyrics_file=lyrics)
        assert read_request(flags, None, None) == parse_request(keys | {"abc": SCORE})


def test_files_from_windows_give_the_same_song(cli, command, model, keys, tmp_path):
    arguments = command("--lyrics-file", lyrics := tmp_path / "lyrics.txt", "--device", "cpu", lyrics="replaced")
    lyrics.write_bytes(SAVED_AS["both"](keys["lyrics"] + "\n"))
    (request := tmp_path / "request.json").write_bytes(SAVED_AS["both"](json.dumps(read_json(request), indent=1)))
    assert cli(*arguments)[0] == 0
    expected = model.generate_song(**keys, ode_steps=2).save(tmp_path / "expected")
    assert (tmp_path / "song/audio.flac").read_bytes() == expected.read_bytes()


def test_flags_override_the_file_and_the_file_overrides_the_config(tmp_path):
    keys = {"tags": "jazz", "lyrics": "a", "abc_path": "missing.abc", "seed": 1, "semantic_sampling": {"top_k": 5}}
    (tmp_path / "request.json").write_text(json.dumps(keys | {"lang": "en", "eval_index": 3, "clip_id": None}))
    (tmp_path / "config.json").write_text(json.dumps({"semantic": {"top_k": 9, "top_p": 0.5}, "ode_steps": 4}))
    (tmp_path / "score.abc").write_text(SCORE)
    files = {"request": "request.json", "config": "config.json", "abc_file": "score.abc"}
    flags = SongFlags(**{key: tmp_path / name for key, name in files.items()}, style="folk", cot="melody", id="b")
    request = read_request(flags, 0, 0.0)
    assert request.as_json() == dict(style="folk", lyrics="a", cot="melody", seed=0, abc=SCORE, cfg_scale=0, id="b")
    assert (request.config.semantic.top_k, request.config.semantic.top_p, request.config.ode_steps) == (5, 0.5, 4)


def test_a_matching_prompt_an_agreeing_alias_and_numpy_numbers_are_accepted(keys):
    request = parse_request(keys)
    assert parse_request(keys | {"prompt": request.text, "tags": keys["style"], "abc": None}) == request
    assert json.dumps(parse_request(keys | {"seed": np.int64(5), "cfg_scale": np.float32(2)}).as_json())


def test_the_two_examples_are_one_song():
    from_lyrics = SongFlags(EXAMPLES / "song.json", lyrics_file=EXAMPLES / "lyrics.txt")
    assert read_request(from_lyrics, None, None) == parse_request(read_json(EXAMPLES / "song.json"))


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"lyric": "la"}, "unknown key 'lyric'"),
        ({"lyrics": None}, "has no lyrics"),
        ({"style": None}, "has no style"),
        ({"lyrics": ["la"]}, "lyrics must be a string"),
        ({"lyrics": "\ud800"}, "lyrics holds bytes"),
        ({"lyrics": "a" * (MAX_CHARACTERS + 1)}, "lyrics has 200001 characters"),
        ({"lyrics": " " * MAX_CHARACTERS}, "style, lyrics and score take 200"),
        ({"tags": "jazz"}, "style and tags"),
        ({"cot": "chords"}, "cot is 'chords'"),
        *(({"seed": seed}, "seed is") for seed in (-1, 2**63, 1.5, "7", True)),
        *(({"cfg_scale": scale}, "cfg_scale is") for scale in (21, float("nan"), "1")),
        *(({"id": name}, "id is") for name in ("../up", "/tmp/a", ".hidden", "a\n", "", "a" * 181, 7)),
        ({"abc": " \n"}, "abc gives a blank score"),
        ({"abc": SCORE, "cot": "off"}, "cot is 'off'"),
        ({"abc": SCORE, "abc_path": "a.abc"}, "abc and abc_path"),
        ({"abc_path": "missing.abc"}, "abc_path: cannot read"),
        ({"abc_path": "a\0"}, "abc_path: "),
        ({"prompt": "sing"}, "prompt differs"),
        ({"abc_sampling": 0.7}, "abc_sampling must be an object"),
        ({"abc_sampling": {"min_p": 0.1}}, "abc_sampling has the unknown key 'min_p'"),
        ({"abc_sampling": {"temperature": 6}}, "abc_sampling.temperature"),
        ({"abc_sampling": {"top_k": 0}}, "abc_sampling.top_k"),
        ({"abc_sampling": {"max_tokens": 24576}}, "abc_sampling.max_tokens is 24576"),
        ({"semantic_sampling": {"top_p": 0}}, "semantic_sampling.top_p"),
        ({"semantic_sampling": {"repetition_penalty": 0}}, "semantic_sampling.repetition_penalty"),
        ({"semantic_sampling": {"penalty_window": 101}}, "semantic_sampling.penalty_window"),
        ({"semantic_sampling": {"max_tokens": 100}}, "semantic_sampling.min_tokens is 200"),
        ({"semantic_sampling": {"max_tokens": 24500}}, "semantic_sampling.max_tokens is 24500"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_its_key(refusal, command, no_weights, tmp_path, changes, cause):
    assert cause in refusal(*command(**changes))
    assert [path.name for path in tmp_path.iterdir()] == ["request.json"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        (("--ode-steps", 0), "ode_steps is 0"),
        (("--format", "mp3"), "format is 'mp3'"),
        (("--stage", "codes"), "stage is 'codes'"),
        (("--temperature", 1), "--temperature is for text"),
        (("--prompt", "hello"), "--prompt is for text"),
        (("--lyrics", "a", "--lyrics-file", "b"), "both give the lyrics"),
        (("--vae", "/no/such/folder"), "the VAE was not found"),
        (("--max-length", 100), "together they may have 100"),
    ],
)
def test_a_bad_flag_is_refused(refusal, command, no_weights, flags, cause):
    assert cause in refusal(*command(*flags))


@pytest.mark.parametrize("config", [{"ode_method": "euler"}, {"context": 8192}, {"steps": 8}, {"abc": {"top_k": 0}}])
def test_a_bad_generation_config_is_refused(refusal, command, no_weights, tmp_path, config):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert next(iter(config)) in refusal(*command("--config", path))


def test_a_model_of_the_wrong_kind_is_refused(refusal, quantized, tiny, no_weights):
    assert "makes songs, not text" in refusal("generate", "--model", quantized, "--prompt", "hello")
    for model in (("--model", tiny()), ()):
        assert "makes no songs" in refusal("generate", *model, "--style", "folk", "--lyrics", "la")


@pytest.mark.parametrize("library", ["tiktoken", "soundfile"])
def test_a_missing_library_is_named(refusal, command, no_weights, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install {library}" in refusal(*command())


def test_the_python_call_refuses_the_same_way(model, keys):
    for key, value in {"ode_steps": 0, "draw": "dice", "temperature": 1}.items():
        with pytest.raises(InputError, match=key):
            model.generate_song(**keys, **{key: value})
