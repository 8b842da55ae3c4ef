import contextlib
import json
import os
import resource
import signal
import sys
from dataclasses import replace

import pytest

from orbitquant.runtime.batch import tasks
from orbitquant.runtime.batch.results import claim_folder
from orbitquant.runtime.batch.worker import ThisProcess
from orbitquant.runtime.text.bodies.fields import MAX_REQUEST_BYTES
from tests.batch.conftest import results, stamps
from tests.tiny_models import edited_copy

SHORT = "--seed", 1, "--max-new-tokens", 10
CLEAN = '{"prompt": "歌\u2028la"}\n{"prompt": "=1+1", "seed": 2}\n'


def turn(text, role="user"):
    return {"role": role, "content": text}


def test_each_line_gets_what_generate_gives(cli, job, model, tmp_path):
    guided = dict(negative_prompt=[turn("No")], cfg_scale=2)
    cases = {
        "000001": (dict(prompt="Hi"), [turn("Hi")], {}),
        "raw": (dict(id="raw", prompt="Hi", raw=True, seed=5), "Hi", dict(seed=5)),
        "7": (dict(id=7, prompt="Hi", system="Be brief."), [turn("Be brief.", "system"), turn("Hi")], {}),
        "000004": (dict(messages=[turn("Hi")], max_new_tokens=3, top_k=None), [turn("Hi")], dict(max_new_tokens=3)),
        "000005": (dict(prompt="Hi", negative_prompt="No", cfg_scale=2), [turn("Hi")], guided),
    }
    status, out, err = cli(*job([line for line, _, _ in cases.values()], *SHORT, "--rows", 2))
    assert (status, out) == (0, "") and "5/5" in err and err.endswith("5 written, 0 skipped, 0 refused, 0 failed.\n")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"{name}.json" for name in cases}
    for name, record in results(tmp_path / "out").items():
        _, prompt, settings = cases[name]
        expected = vars(model.generate(prompt, **dict(seed=1, max_new_tokens=10) | settings)) | {"id": name}
        assert all(record[key] == expected[key] for key in ("id", "text", "token_ids", "prompt_tokens", "seed"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", " \n\t\n\n")).encode("utf-8-sig"),
        CLEAN.rstrip().encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in CLEAN.split("\n")),
    ],
    ids=["windows", "cr", "blank lines", "no last newline", "files with BOMs, joined"],
)
def test_a_file_gives_the_same_results_however_it_is_saved(cli, job, content):
    assert cli(*job(content, *SHORT))[0] == 0
    assert cli(*job(CLEAN.encode(), *SHORT)) == (0, "", "0 written, 2 skipped, 0 refused, 0 failed.\n")


def test_bad_lines_are_reported_by_number_and_the_rest_is_done(cli, job, tmp_path):
    bad = {
        b'{"prompt": "Hi"': "not valid JSON",
        b'["Hi"]': "JSON object",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"promt": "Hi"}': "'promt' is not supported",
        b'{"prompt": "Hi", "messages": []}': "either",
        b'{"prompt": "Hi", "tags": ["news"]}': "'tags' is not supported",
        b'{"messages": [], "style": "formal"}': "'style' is not supported",
        b'{"prompt": "Hi", "lyrics": "la"}': "'lyrics' is not supported",
        b'{"prompt": "Hi", "max_tokens": 2, "max_new_tokens": 3}': "disagree",
        b'{"prompt": "Hi", "metadata": {"score": NaN}}': "NaN",
        b'{"custom_id": "a", "url": "/v1/moderations", "body": {}}': "url is",
        b'{"input": null}': "an input to embed",
        b'{"input": "Hi"}': "is not an embedding model",
        b'{"custom_id": "b", "method": "GET", "body": {}}': "method is",
        b'{"custom_id": "c", "body": "Hi"}': "body must be",
        b'{"custom_id": "d", "body": {"prompt": "Hi", "n": 2}}': "an n of 1",
        b'{"custom_id": "e", "method": "POST"}': "body must be",
        b'{"prompt": 5}': "must be a string",
        b'{"prompt": "Hi", "raw": true, "system": "x"}': "exclude",
        b'{"prompt": "Hi", "top_p": 7}': "top_p",
        b'{"prompt": "Hi", "cfg_scale": true}': "cfg_scale",
        b'{"prompt": "Hi", "id": "../up"}': "the id is",
        b'{"prompt": "Hi", "id": "%s"}' % str(tmp_path / "beside").encode(): "the id is",
        b'{"prompt": "Hi", "id": "a\\n"}': "the id is",
        b'{"prompt": "Hi", "id": "FIRST"}': "line 1 has the id",
        b'{"prompt": "%s"}' % (b"a" * 3000): "max_length",
        b'{"prompt": "%s"}' % (b"a" * MAX_REQUEST_BYTES): "32 MiB",
    }
    lines = [b'{"prompt": "Hi", "id": "first"}', b"", *bad, b'{"prompt": "Hi", "id": "last"}']
    status, _, err = cli(*job(b"\r\n".join(lines), *SHORT))
    for number, cause in enumerate(bad.values(), 3):
        [report] = [line for line in err.splitlines() if line.startswith(f"error: line {number}: ")]
        assert cause in report
    assert status == 2 and err.endswith(f"2 written, 0 skipped, {len(bad)} refused, 0 failed.\n")
    assert {path.name for path in tmp_path.rglob("*")} == {"in.jsonl", "out", "first.json", "last.json"}


def test_a_lines_max_tokens_overrides_the_flag(cli, job, tmp_path):
    lines = [dict(prompt="Hi", max_tokens=2), dict(prompt="Hi")]
    assert cli(*job(lines, "--max-new-tokens", 3, "--ignore-eos"))[0] == 0
    assert [len(record["token_ids"]) for record in results(tmp_path / "out").values()] == [2, 3]


def test_openais_lines_get_what_the_server_gives(cli, job, model, tmp_path):
    def line(custom_id, url, **body):
        return dict(custom_id=custom_id, method="POST", url=url, body=dict(model="gpt-4o", user="me", n=1, **body))

    cases = {
        "request-1": ("/v1/chat/completions", dict(messages=[turn("Hi")], max_completion_tokens=4), [turn("Hi")], 4),
        "../a b/歌": ("/v1/completions", dict(prompt="Hi", max_tokens=5, stop=None), "Hi", 5),
        "../a b/曲": ("/v1/completions", dict(prompt=[9, 8], metadata={"k": "v"}), [9, 8], 10),
    }
    command = job([line(custom_id, url, **body) for custom_id, (url, body, _, _) in cases.items()], *SHORT)
    assert cli(*command)[0] == 0 and (tmp_path / "out/request-1.json").is_file()
    found = {record["custom_id"]: record for record in results(tmp_path / "out").values()}
    for custom_id, (_, body, prompt, limit) in cases.items():
        assert found[custom_id]["text"] == model.generate(prompt, seed=1, max_new_tokens=limit).text
        assert found[custom_id].get("metadata") == body.get("metadata")
    assert cli(*command) == (0, "", "0 written, 3 skipped, 0 refused, 0 failed.\n")


def test_metadata_is_carried_and_kept_up_to_date(cli, job, tmp_path):
    cli(*job([dict(prompt="Hi", metadata={"row": 1, "note": "歌\ud800"})], "--max-new-tokens", 5))
    first = results(tmp_path / "out")["000001"]
    assert first.pop("metadata") == {"row": 1, "note": "歌\ud800"}
    for labels in ({"metadata": {"row": 1}}, {"metadata": {"row": True}}, {}):
        status, _, err = cli(*job([dict(prompt="Hi", **labels)], "--max-new-tokens", 5))
        assert status == 0 and "Updated the metadata of 1 " in err and "0 written, 1 skipped" in err
        assert results(tmp_path / "out")["000001"] == first | labels


def test_requests_can_be_piped_in(cli, job, model, tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b'{"prompt": "Hi", "raw": true}')
    os.close(writing)
    with open(os.dup(0)) as own_input, open(reading):
        os.dup2(reading, 0)
        try:
            assert cli(*job([], *SHORT, "--input", "-"))[0] == 0
        finally:
            os.dup2(own_input.fileno(), 0)
    assert results(tmp_path / "out")["000001"]["text"] == model.generate("Hi", seed=1, max_new_tokens=10).text


def test_a_rerun_does_only_what_is_missing(cli, job, tmp_path):
    requests = [dict(prompt=text) for text in "abc"]
    out = tmp_path / "out"
    cli(*job(requests, "--max-new-tokens", 5))
    (out / "000002.json").unlink()
    before = stamps(out)
    assert "2 written, 2 skipped" in cli(*job([*requests, dict(prompt="d")], "--max-new-tokens", 5))[2]
    assert before.items() < stamps(out).items() and len(results(out)) == 4


@pytest.mark.parametrize("prompt, flags", [("Ho", ()), ("Hi", ("--temperature", 0)), ("Hi", ("--recipe", "w8"))])
def test_the_result_of_another_request_is_neither_taken_nor_overwritten(cli, job, tmp_path, prompt, flags):
    cli(*job([dict(prompt="Hi")], *SHORT))
    before = stamps(tmp_path / "out")
    status, _, err = cli(*job([dict(prompt=prompt)], *SHORT, *flags))
    assert status == 2 and "000001.json is not the result of this request" in err and stamps(tmp_path / "out") == before


def test_a_failure_of_the_model_spoils_only_its_line(cli, job, tiny, model, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][model.prompter.tokenizer.encode("~")[-1]] = float("nan")

    folder = edited_copy(tiny(tokenizer=True), tmp_path / "nan", tensors=spoil)
    command = job([dict(prompt="~"), dict(prompt="Hi")], "--recipe", "none", "--max-new-tokens", 1, model=folder)
    status, _, err = cli(*command)
    assert status == 1 and "error: line 1: the logits" in err and list(results(tmp_path / "out")) == ["000002"]


def test_a_full_disk_leaves_no_half_result(cli, job, model, tmp_path):
    command = job([dict(prompt="Hi", max_new_tokens=n) for n in (1, 1500)], "--ignore-eos")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        status, _, err = cli(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 2 and "cannot write" in err and list(results(tmp_path / "out")) == ["000001"]
    assert "1 written, 1 skipped" in cli(*command)[2] and len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize(
    "content, flags, cause",
    [
        (b"\n \n", (), "no requests"),
        (CLEAN.encode("utf-16"), (), "UTF-8"),
        (CLEAN.encode() * 3, (), "Split it"),
        (CLEAN.encode(), ("--input", "/absent/in.jsonl"), "cannot read"),
        (CLEAN.encode(), ("--output", __file__), "--output"),
        (CLEAN.encode(), ("--workers", 2), "--ray"),
        (CLEAN.encode(), ("--ray", ""), "--ray is empty"),
        (CLEAN.encode(), ("--ray", "local"), "pip install ray"),
    ],
)
def test_a_job_that_cannot_start_is_refused_before_loading(refusal, job, monkeypatch, tmp_path, content, flags, cause):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(tasks, "MAX_LINES", 5)
    assert cause in refusal(*job(content, *flags, model=tmp_path / "absent"))


def test_a_driver_needs_no_model_and_sends_absolute_paths(cli, job, tiny, monkeypatch, tmp_path):
    def cluster_with_the_model(_address, _count, options):
        assert (options.model, options.loading.adapter) == ("/only/on/workers", str(tmp_path / "lora"))
        there = replace(options, model=str(tiny(tokenizer=True)), loading=replace(options.loading, adapter=None))
        return contextlib.nullcontext(ThisProcess(there))

    (tmp_path / "lora").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orbitquant.runtime.cli.batch_job.open_cluster", cluster_with_the_model)
    command = job([dict(prompt="Hi")], *SHORT, "--ray", "local", "--adapter", "lora", model="/only/on/workers")
    assert "1 written" in cli(*command)[2] and "1 skipped" in cli(*command)[2]


def test_two_batches_do_not_share_a_folder(refusal, job, tmp_path):
    with claim_folder(tmp_path / "out"):
        assert "another batch" in refusal(*job([dict(prompt="Hi")]))


def test_the_results_join_into_json_lines(cli, job, tmp_path):
    cli(*job([dict(prompt="Hi", seed=seed) for seed in range(3)], "--max-new-tokens", 30))
    joined = b"".join(path.read_bytes() for path in sorted((tmp_path / "out").iterdir()))
    assert [json.loads(line)["seed"] for line in joined.splitlines()] == [0, 1, 2]
