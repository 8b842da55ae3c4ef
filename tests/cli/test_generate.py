import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import orbitquant
from orbitquant.files import read_passage

LYRICS = "[verse]\n歌 la"
FILES = {
    "lf": b"%s\n" % LYRICS.encode(),
    "crlf": b"%s\r\n" % LYRICS.replace("\n", "\r\n").encode(),
    "bom": LYRICS.encode("utf-8-sig"),
    "blank lines around": b"\n%s\n\n" % LYRICS.encode(),
}
SETTINGS = dict(seed=1, max_new_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module")
def command(tiny):
    return "generate", "--model", tiny(tokenizer=True), "--seed", 1, "--max-new-tokens", 40, "--ignore-eos"


@pytest.fixture(scope="module")
def model(tiny):
    return orbitquant.load(tiny(tokenizer=True))


def test_text_goes_to_stdout_and_speed_to_stderr(cli, command, model):
    status, out, err = cli(*command, "--fast", "--prompt", "Hi", "--system", "Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert (status, out) == (0, model.generate(messages, **SETTINGS).text + "\n")
    assert err.startswith("40 tokens at ") and err.count("\n") == 1


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_the_limit_that_cut_a_reply_is_named(cli, tiny, form):
    endless = "generate", "--model", tiny(tokenizer=True), "--prompt", "Hi", "--raw", "--ignore-eos", *form
    assert "cut off at --max-new-tokens" in cli(*endless, "--max-new-tokens", 2)[2]
    assert "cut off at --max-length" in cli(*endless, "--max-length", 270)[2]


def test_json_holds_the_documented_keys(cli, command, model):
    result = json.loads(
        cli(*command, "--prompt", "Hi", "--raw", "--negative-prompt", "", "--cfg-scale", 2, "--json")[1]
    )
    assert result["token_ids"] == model.generate("Hi", negative_prompt="", cfg_scale=2, **SETTINGS).token_ids
    assert set(result) == {
        *("text", "token_ids", "prompt_tokens", "cached_tokens", "finish_reason", "seed"),
        *("backend", "fallbacks", "launches_in_graph", "timing", "reasoning", "tool_calls", "logprobs", "steps"),
        *("stop_string", "reasoning_tokens"),
    }
    assert set(result["timing"]) == {"load_s", "prefill_tokens_per_s", "decode_tokens_per_s"}


def test_switches_change_what_is_in_the_graph(cli, command):
    def launches(*flags):
        return json.loads(cli(*command, "--prompt", "Hi", "--json", *flags)[1])["launches_in_graph"]

    assert (
        0 == launches("--no-graph") < launches("--no-captured-sampling") < launches() < launches("--no-fuse-rms-quant")
    )


@pytest.mark.parametrize("form", FILES)
def test_a_prompt_file_gives_the_same_ids_however_it_is_saved(cli, command, model, tmp_path, form):
    path = tmp_path / "prompt.txt"
    path.write_bytes(FILES[form])
    result = json.loads(cli(*command, "--raw", "--prompt-file", path, "--json")[1])
    expected = model.generate(LYRICS, **SETTINGS)
    assert (result["prompt_tokens"], result["token_ids"]) == (expected.prompt_tokens, expected.token_ids)


def test_a_pipe_works_under_a_locale_that_is_not_utf8(command, model):
    environment = os.environ | dict(LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    arguments = [sys.executable, "-m", "orbitquant", *map(str, command), "--raw", "--prompt-file", "-"]
    out = subprocess.run(arguments, input=FILES["crlf"], env=environment, capture_output=True, check=True).stdout
    assert out.decode() == model.generate(LYRICS, **SETTINGS).text + "\n" and not out.isascii()


@pytest.mark.parametrize("content", ["café".encode("latin-1"), "hi".encode("utf-16"), "hi".encode("utf-16-le")])
def test_a_prompt_file_that_is_not_utf8_is_refused(refusal, command, tmp_path, content):
    path = tmp_path / "prompt.txt"
    path.write_bytes(content)
    assert "UTF-8" in refusal(*command, "--prompt-file", path)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--temperature nan", "temperature"),
        ("--temperature -1", "temperature"),
        ("--temperature warm", "temperature"),
        ("--top-p 1.5", "top_p"),
        ("--kv int4", "kv"),
        ("--attention subwarp --kv bf16", "--kv int8"),
        ("--fast --memory", "exclude"),
        ("--cfg-scale 2", "negative prompt"),
        ("--raw --system hello", "--system"),
        ("also", "twice"),
        ("--no-such-flag", "--no-such-flag"),
        ("", "is not a folder"),
    ],
)
def test_a_mistake_is_one_line_and_comes_before_the_model_is_opened(refusal, tmp_path, flags, cause):
    assert cause in refusal("generate", "--model", tmp_path / "absent", "--prompt", "Hi", *flags.split())


def test_a_fallback_is_one_warning_line(cli, command):
    assert cli(*command, "--prompt", "Hi")[0] == 0  # Quantizing prints lines of its own.
    status, _, err = cli(*command, "--prompt", "Hi", "--dtype", "fp32")
    assert status == 0 and err.startswith("warning: running on the slow torch back end") and err.count("\n") == 2


def test_doctor_says_what_is_in_use_and_why(cli, monkeypatch):
    monkeypatch.setenv("ORBITQUANT_CPU", "portable")
    report = json.loads(cli("doctor", "--device", "cpu", "--json")[1])
    assert (report["backend"], report["instructions"]) == ("cpu", "portable") and "ORBITQUANT_CPU" in report["why"]
    assert {"csrc/cpu", "binary"} <= set(report["build"]["cpu"])
    assert "cannot share an environment" in cli("doctor")[1]


@pytest.mark.skipif(not find_spec("orbitquant._cuda"), reason="the CUDA extension is not built")
def test_doctor_accepts_and_names_the_cuda_build(cli):
    build = json.loads(cli("doctor", "--device", "cpu", "--json")[1])["build"]["cuda"]
    assert {"kernel-source/common", "kernel-source/sampler", "binary"} <= set(build), build


def test_blank_lines_around_a_passage_are_dropped_and_a_blank_file_is_refused(refusal, command, tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_bytes(b" \r\n\r\n  a\r\n\r\nb \r\n\t\r\n")
    assert read_passage(path) == "  a\n\nb "
    path.write_text(" \n")
    assert "holds no text" in refusal(*command, "--prompt-file", path)
