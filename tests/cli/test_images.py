"""Images in `generate`, `chat` and `batch`."""

import io
import json

import pytest

import orbitquant
from orbitquant.runtime.batch.fingerprint import Run, describe_model
from orbitquant.runtime.batch.tasks import read_tasks
from orbitquant.runtime.support.options import LoadOptions, Settings
from tests.text.test_histories import says
from tests.text.test_images import image_url, text
from tests.tiny_models import edited_copy
from tests.vision.tiny_vision import png, seeing_folder

FLAGS = "--calibration", "none", "--threads", 1, "--seed", 1, "--max-new-tokens", 8, "--ignore-eos"
FIRST = png()
SECOND = png(24, 56, seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_folder(tmp_path_factory)


@pytest.fixture(scope="module")
def answer(folder):
    model = orbitquant.load(folder, calibration="none", threads=1)
    return lambda *messages, seed=1: model.generate(messages, seed=seed, max_new_tokens=8, ignore_eos=True).text


@pytest.fixture
def files(tmp_path):
    """Two image files. The second is named as macOS names a screenshot."""
    paths = tmp_path / "first.png", tmp_path / "Shot at 9.41\u202fAM.png"
    for path, data in zip(paths, (FIRST, SECOND), strict=True):
        path.write_bytes(data)
    return paths


@pytest.fixture
def chat(cli, folder, monkeypatch):
    def call(typed, *flags, model=folder):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return cli("chat", "--model", model, *FLAGS, *flags)[1:]

    return call


def showing(words, *images):
    return says("user", [*map(image_url, images), text(words)])


def test_generate_shows_its_images_in_order_before_the_prompt(cli, folder, files, answer):
    status, out, _ = cli(
        "generate", "-m", folder, *FLAGS, "--image", files[0], "--image", files[1], "--prompt", "What?"
    )
    assert (status, out) == (0, answer(showing("What?", FIRST, SECOND)) + "\n")


def test_generate_refuses_an_image_that_it_cannot_show(refusal, tiny, files, tmp_path):
    command = "generate", *FLAGS, "--prompt", "What?", "--image"
    assert f"cannot read the image {tmp_path}/absent.png" in refusal(*command, tmp_path / "absent.png", "-m", tmp_path)
    assert "--raw" in refusal(*command, files[0], "-m", tmp_path, "--raw")
    assert "has no vision tower" in refusal(*command, files[0], "-m", tiny(tokenizer=True), "--recipe", "none")


def test_a_chat_keeps_its_images_through_a_retry_and_in_a_saved_file(chat, files, answer, tmp_path):
    question = showing("What?", FIRST, SECOND)
    retried = answer(question, seed=2)
    dropped_in = str(files[1]).replace(" ", "\\ ")
    out, _ = chat(f"/image {files[0]}\n/image {dropped_in}\nWhat?\n/retry\n/save {tmp_path}/chat.json\n")
    assert out == f"{answer(question)}\n{retried}\n"
    history = [question, says("assistant", retried)]
    assert json.loads((tmp_path / "chat.json").read_text())["messages"] == history

    for file in files:
        file.unlink()
    out, _ = chat(f"/load {tmp_path}/chat.json\nSure?\n")
    assert out == answer(*history, says("user", "Sure?")) + "\n"


def test_a_chat_goes_on_without_a_bad_image(chat, files, answer, tmp_path):
    files[1].write_bytes(SECOND[:-100])
    saved = {"messages": [showing("What?", SECOND[:-100]), says("assistant", "Noise.")]}
    (tmp_path / "chat.json").write_text(json.dumps(saved))
    out, err = chat(f"/image {files[0]}\n/image {files[1]}\n/load {tmp_path}/chat.json\n/image\nWhat?\n")
    assert out == answer(showing("What?", FIRST)) + "\n"
    assert err.count("is cut short") == 2 and "/image needs a file" in err


def test_an_old_turn_is_dropped_with_its_image(chat, files, answer):
    out, err = chat(f"/image {files[0]}\nWhat?\n/image {files[1]}\nAnd this?\n", "--max-length", 96)
    assert "the oldest turn was dropped" in err
    assert out.endswith("\n" + answer(showing("And this?", SECOND)) + "\n")


def test_a_batch_answers_images_and_reads_no_path(cli, folder, files, answer, tmp_path):
    lines = [
        {"id": "own", "messages": [showing("What?", FIRST)]},
        {"custom_id": "openai", "body": {"messages": [showing("What?", SECOND)]}},
        {"id": "path", "messages": [says("user", [{"type": "image", "image": str(files[0])}])]},
        {"id": "cut", "messages": [showing("What?", FIRST[:-100])]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    _, _, err = cli("batch", "-m", folder, *FLAGS, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out")
    assert "2 written, 0 skipped, 2 refused" in err
    for name, image in (("own", FIRST), ("openai", SECOND)):
        assert json.loads((tmp_path / "out" / f"{name}.json").read_text())["text"] == answer(showing("What?", image))


def test_only_a_fingerprint_with_an_image_covers_it_and_the_settings_for_images(folder, tmp_path):
    lines = [[showing("What?", FIRST)], [showing("What?", png(seed=1))], [says("user", "What?")]]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in lines))

    def fingerprints(model):
        run = Run("model", describe_model(model, LoadOptions()), LoadOptions(), "flac")
        return [run.fingerprint(task) for task in read_tasks(tmp_path / "in.jsonl", Settings(), None)]

    copy = edited_copy(folder, tmp_path / "copy")
    before = fingerprints(copy)
    assert len(set(before)) == 3 and fingerprints(copy) == before
    path = copy / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0, 0, 0]}))
    assert [old == new for old, new in zip(before, fingerprints(copy), strict=True)] == [False, False, True]
