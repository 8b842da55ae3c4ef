import json
import resource
import signal
import sys

import pytest

from orbitquant.runtime.batch import tasks
from orbitquant.runtime.batch.results import open_results
from orbitquant.runtime.text.fields import MAX_REQUEST_BYTES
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
        b'{"prompt": 5}': "must be a string",
        b'{"prompt": "Hi", "raw": true, "system": "x"}': "exclude",
        b'{"prompt": "Hi", "top_p": 7}': "top_p",
        b'{"prompt": "Hi", "cfg_scale": true}': "cfg_scale",
        b'{"prompt": "Hi", "id": "../up"}': "the id is",
        b'{"prompt": "Hi", "id": "%s"}' % str(tmp_path / "beside").encode(): "the id is",
        b'{"prompt": "Hi", "id": "a\\n"}': "the id is",
        b'{"prompt": "Hi", "id": "FIRST"}': "line 1 has the id",
        b'{"prompt": "%s"}' % (b"a" * 3000): "max_length",
        b'{"prompt": "%s"}' % (b"a" * MAX_REQUEST_BYTES): "4 MiB",
    }
    lines = [b'{"prompt": "Hi", "id": "first"}', b"", *bad, b'{"prompt": "Hi", "id": "last"}']
    status, _, err = cli(*job(b"\r\n".join(lines), *SHORT))
    for number, cause in enumerate(bad.values(), 3):
        [report] = [line for line in err.splitlines() if line.startswith(f"error: line {number}: ")]
        assert cause in report
    assert status == 2 and err.endswith(f"2 written, 0 skipped, {len(bad)} refused, 0 failed.\n")
    assert {path.name for path in tmp_path.rglob("*")} == {"in.jsonl", "out", "first.json", "last.json"}


def test_a_rerun_does_only_what_is_missing(cli, job, tmp_path):
    requests, out = [dict(prompt=text) for text in "abc"], tmp_path / "out"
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
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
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


def test_two_batches_do_not_share_a_folder(refusal, job, tmp_path):
    with open_results(tmp_path / "out", "flac"):
        assert "another batch" in refusal(*job([dict(prompt="Hi")]))


def test_the_results_join_into_json_lines(cli, job, tmp_path):
    cli(*job([dict(prompt="Hi", seed=seed) for seed in range(3)]))
    joined = b"".join(path.read_bytes() for path in sorted((tmp_path / "out").iterdir()))
    assert [json.loads(line)["seed"] for line in joined.splitlines()] == [0, 1, 2]
