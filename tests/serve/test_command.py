import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

import orbitquant


def test_the_command_serves_on_loopback_behind_its_key_until_ctrl_c(tiny, device):
    model = orbitquant.load(tiny(tokenizer=True), calibration="none", device=device)
    loading = "--device", device, "--calibration", "none", "--threads", "1", "--max-length", "64"
    flags = "--name", "tiny", "--name", "other", "--seed", "1", "--port", "0"
    models = tiny(tokenizer=True), "-m", tiny("qwen3", tokenizer=True)
    command = [sys.executable, "-m", "orbitquant", "serve", *models, *loading, *flags]
    environment = os.environ | {"ORBITQUANT_API_KEY": "other sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            first_line = server.stderr.readline()
            assert first_line.startswith("Serving tiny (64 tokens), other (64 tokens) at http://127.0.0.1:")
            url = first_line.split()[-1]
            with httpx.Client(base_url=url.removesuffix("/v1"), timeout=60, trust_env=False) as http:
                ask = dict(model="tiny", prompt="Hi")
                for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}):
                    assert http.get("/v1/models", headers=headers).status_code == 401
                    assert http.post("/tokenize", json=ask, headers=headers).status_code == 401
                    assert http.get("/metrics", headers=headers).status_code == 401
                    refused = http.post("/v1/completions", json=ask, headers=headers)
                    assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
                answer = http.post("/v1/completions", json=ask, headers={"Authorization": "Bearer sesame"}).json()
                assert answer["choices"][0]["text"] == model.generate("Hi", seed=1, max_new_tokens=16).text
                assert http.get("/health").json() == {"status": "ok", "running": 0, "waiting": 0}
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
            *refusals, loaded, answered = server.stderr.readlines()
            assert loaded.startswith("Loaded tiny in ")
            assert [line.split()[3] for line in refusals] == ["401"] * 9  # Polls of /metrics are not logged.
            assert "POST /v1/completions 200" in answered and "prompt_tokens=3 " in answered
        finally:
            server.kill()


def test_a_taken_port_is_refused_before_the_model_is_opened(refusal, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal("serve", "--model", tmp_path / "absent", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--allow-origin", "localhost:3000"),
        ("--api-key", ""),
        ("--host", ""),
        ("--rows", 9),
        ("--max-queue", -1),
        ("--idle-unload", "nan"),
        ("--temperature", -1),
    ],
)
def test_a_bad_flag_is_refused(refusal, tmp_path, flag, value):
    assert flag.split("-")[-1] in refusal("serve", "--model", tmp_path / "absent", "--port", 0, flag, value)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([f"./{number}" for number in range(17)], "up to 16"),
        (["./a", "-m", "./a"], "./a is given twice"),
        (["./a", "./b", "--name", "./b"], "./b is given twice"),
        (["./a", "--name", "x", "--name", "y"], "2 of --name for 1 model"),
        (["./a", "./b", "--adapter", "./c"], "--adapter is for one model"),
        (["./a", "./b", "--revision", "v1"], "--revision is for one model"),
    ],
)
def test_models_that_cannot_be_told_apart_or_are_too_many_are_refused(refusal, arguments, cause):
    assert cause in refusal("serve", *arguments, "--port", 0)


def test_a_name_that_stands_for_no_model_is_refused_among_good_ones(refusal, tiny, tmp_path):
    assert "absent is not a folder" in refusal("serve", tiny(tokenizer=True), tmp_path / "absent", "--port", 0)


def test_a_blank_key_in_the_environment_is_not_taken_for_none(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("ORBITQUANT_API_KEY", " ")
    assert "API key" in refusal("serve", "--model", tmp_path / "absent", "--port", 0)


def test_a_model_without_a_tokenizer_is_refused(refusal, tiny):
    assert "no tokenizer" in refusal("serve", "--model", tiny(), "--recipe", "none", "--port", 0)


def test_a_missing_extra_is_named(refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "[serve]" in refusal("serve", "--model", tmp_path / "absent", "--port", 0)
