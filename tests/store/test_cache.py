"""The cache folder: what it holds, who can read it, and what happens when its files or their source change."""

import json
import mmap
import os
import random
import shutil
import stat
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orbitquant
from orbitquant import InputError
from orbitquant.files import MANIFEST, locked_folder, sha256
from orbitquant.formats.checksums import fast_checksum
from orbitquant.formats.tensor_files import mapped_weight_bytes
from orbitquant.notes import digest_of, note_path, read_note, write_note
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.conversion import is_worth_converting
from orbitquant.runtime.store.sources import open_folder
from tests.tiny_models import edited_copy

pytestmark = pytest.mark.usefixtures("empty_cache")

IDS = [3, 4, 5]
RELEASED = Path(__file__).parents[1] / "runtime/stored/cached-v2"  # A source, and a copy in format version 2.
[RELEASED_COPY] = RELEASED.glob("tiny-*")
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def load(model, calibration="none"):
    return orbitquant.load(model, calibration=calibration, device="cpu", full_head=False)


def flip_a_bit(path, position=None):
    """Changes the file in place, and leaves its size and its date as they were."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def listed(cli):
    return json.loads(cli("list", "--json")[1])["models"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(RELEASED / "source", tmp_path / "tiny")


@pytest.fixture
def no_quantizing(monkeypatch):
    monkeypatch.setattr(QuantizeJob, "weights", lambda _: pytest.fail("quantized again"))


@pytest.fixture
def released_cache(empty_cache):
    """The cache as a release with format version 2 left it."""
    shutil.copytree(RELEASED_COPY, empty_cache / "models" / RELEASED_COPY.name)
    for name in ("packed/0123456789abcdef/matrices.safetensors", f"notes/digests/{'0' * 32}.json"):
        (empty_cache / name).parent.mkdir(parents=True)
        (empty_cache / name).write_text("{}")
    empty_cache.chmod(0o755)
    return empty_cache


def test_no_damaged_file_changes_the_answer(source, empty_cache, recwarn):
    with load(source) as model:
        expected = model.logits(IDS)
    for path in sorted(path for path in empty_cache.rglob("*") if path.is_file()):
        intact = path.read_bytes()
        is_in_the_copy = path.is_relative_to(empty_cache / "models")
        flip_a_bit(path, intact.index(b"trellis4") if path.name == MANIFEST else None)
        recwarn.clear()
        with load(source) as model:
            assert torch.equal(model.logits(IDS), expected), path
        assert path.read_bytes() == intact
        assert any("is damaged" in str(each.message) for each in recwarn) == is_in_the_copy


def test_a_template_that_appears_in_a_copy_is_not_used(source):
    copy = load(source).placed.folder.path
    (copy / "chat_template.json").write_text("{}")
    with pytest.warns(UserWarning, match="is damaged"):
        assert "chat_template.json" not in load(source).placed.folder.companions()


def test_a_damaged_copy_whose_source_is_gone_is_refused(source, hub, tmp_path):
    hub.publish("org/tiny", source)
    flip_a_bit(load("org/tiny").placed.folder.path / "weights-00001.safetensors")
    shutil.rmtree(tmp_path / "downloads")
    hub.refused.add("model.safetensors")
    with pytest.raises(InputError, match=r"is damaged.*cannot be made again"):
        load("org/tiny")
    hub.refused.clear()
    with pytest.warns(UserWarning, match="made again"):
        assert torch.equal(load("org/tiny").logits(IDS), load(source).logits(IDS))


def test_a_users_damaged_weights_are_refused_whatever_their_dates_say(tmp_path, monkeypatch):
    monkeypatch.setattr("orbitquant.notes.file_stamp", lambda _: None)
    folder = shutil.copytree(RELEASED_COPY, tmp_path / "mine")
    open_folder(folder)
    flip_a_bit(folder / "weights-00001.safetensors")
    with pytest.raises(InputError, match="SHA-256"):
        open_folder(folder)


def test_no_flipped_bit_changes_what_a_note_says():
    path = note_path("pins", "key")
    content = {"scale": 0.125}
    write_note(path, content)
    intact = path.read_bytes()
    for bit in range(0, 8 * len(intact), 3):
        damaged = bytearray(intact)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        assert read_note(path) in (None, content)


@given(bit=st.integers(0, 8 * 20_000 - 1), word=st.integers(1, 2000))
def test_the_fast_checksum_sees_a_flipped_bit_and_swapped_words(tmp_path, monkeypatch, bit, word):
    def checksum(content):
        (tmp_path / "file").write_bytes(content)
        return fast_checksum(tmp_path / "file")

    monkeypatch.setattr("orbitquant.formats.checksums._WINDOW_BYTES", 2 * mmap.ALLOCATIONGRANULARITY)
    content = bytearray(random.Random(0).randbytes(20_000))
    intact = checksum(content)
    swapped = content[8 * word : 8 * word + 8] + content[8 : 8 * word] + content[:8] + content[8 * word + 8 :]
    assert checksum(swapped) != intact
    content[bit // 8] ^= 1 << bit % 8
    assert checksum(content) != intact


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", TOOL_TEMPLATE])
def test_a_source_that_changes_during_first_use_is_not_cached(source, empty_cache, monkeypatch, name):
    def weights_of_a_changing_source(job, weights=QuantizeJob.weights):
        flip_a_bit(source / name)
        yield from weights(job)
        flip_a_bit(source / name)

    monkeypatch.setattr(QuantizeJob, "weights", weights_of_a_changing_source)
    with pytest.raises(InputError, match=f"{name} changed while"):
        load(source)
    assert not list((empty_cache / "models").iterdir())


def test_a_running_model_outlives_its_copy(cli, source):
    model = load(source)
    expected = model.logits(IDS)
    assert mapped_weight_bytes() >= (model.placed.folder.path / "weights-00001.safetensors").stat().st_size
    assert cli("rm", source)[0] == 0
    assert torch.equal(model.logits(IDS), expected)


def test_a_running_model_does_not_depend_on_a_users_folder(source, tmp_path):
    folder = shutil.copytree(load(source).placed.folder.path, tmp_path / "mine")
    model = load(folder)
    expected = model.logits(IDS)
    for path in folder.glob("*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(model.logits(IDS), expected)


def test_a_new_cache_is_private(source, tmp_path, monkeypatch):
    monkeypatch.setenv("ORBITQUANT_CACHE", str(tmp_path / "new/cache"))
    load(source)
    folders = [path for path in (tmp_path / "new").rglob("*") if path.is_dir() and "templates" not in path.name]
    assert set(map(mode, folders)) == {0o700}


@pytest.mark.parametrize("source_mode", [0o600, 0o640])
def test_quantized_weights_are_as_private_as_their_source(cli, source, tmp_path, source_mode):
    (source / "model.safetensors").chmod(source_mode)
    (tmp_path / "out").mkdir()
    for folder in (source, tmp_path / "out"):
        folder.chmod(0o755)
    assert cli("quantize", "--model", source, "--output", tmp_path / "out", "--calibration", "none")[0] == 0
    assert set(map(mode, tmp_path.glob("out/*.safetensors"))) == {source_mode}


def test_a_users_folders_in_the_cache_are_never_touched(cli, refusal, source, empty_cache):
    own = [empty_cache / "models/Llama-3.2-1B-Instruct", empty_cache / "packed/0123456789abcdef"]
    own.append(empty_cache / "models/Llama-w4a8-quick-mine")
    for folder in own:
        shutil.copytree(RELEASED_COPY, folder)
    (empty_cache / "models/Llama-w4a8-quick-0123456789abcdef").symlink_to(own[0])
    empty_cache.chmod(0o755)
    before = {path: mode(path) for path in [empty_cache, *empty_cache.rglob("*")]}
    load(own[0])
    assert mode(load(source).placed.folder.path) == 0o700
    assert [model["name"] for model in listed(cli)] == [str(source)]
    for name in ("Llama", "org/tiny", own[0]):
        assert "holds nothing" in refusal("rm", name)
    assert cli("rm", source)[0] == 0
    assert {path: mode(path) for path in before} == before


def test_a_copy_behind_a_link_is_used_and_never_changed(source, released_cache, no_quantizing, tmp_path):
    def move_and_link(copy):
        moved = copy.rename(tmp_path / copy.name)
        copy.symlink_to(moved)
        return moved

    released = move_and_link(released_cache / "models" / RELEASED_COPY.name)
    converted = move_and_link(load(source, "quick").placed.folder.path)
    assert load(source, "quick").placed.folder.path == converted
    flip_a_bit(converted / "weights-00001.safetensors")
    with pytest.raises(InputError, match="delete the link"):
        load(source, "quick")
    assert sorted(os.listdir(released)) == sorted(os.listdir(RELEASED_COPY))
    assert [path.is_symlink() for path in released_cache.glob("models/*")] == [True, True]


def test_an_unfinished_copy_is_listed_and_removed_unless_it_is_being_written(cli, empty_cache):
    abandoned, busy = (empty_cache / f"models/.{RELEASED_COPY.name}.partial-{digit * 8}" for digit in "01")
    for folder in (abandoned, busy):
        shutil.copytree(RELEASED_COPY, folder)
    with locked_folder(busy):
        assert [(model["name"], model["unfinished"]) for model in listed(cli)] == [("tiny", True)]
        assert cli("rm", "org/tiny")[0] == 0
    assert list((empty_cache / "models").iterdir()) == [busy]


def test_a_superseded_copy_goes_unless_another_name_uses_it(source, tmp_path, empty_cache):
    twin = edited_copy(source, tmp_path / "twin")
    shared = load(twin).placed.folder.path
    assert load(source).placed.folder.path == shared
    for template in ("first", "second"):
        (source / "chat_template.jinja").write_text(template)
        latest = load(source).placed.folder.path
    assert set((empty_cache / "models").iterdir()) == {shared, latest}


def test_two_commits_of_an_adapter_each_keep_their_copy(empty_cache):
    for commit in "ab":
        copy = shutil.copytree(RELEASED_COPY, empty_cache / f"models/tiny-w4a8-quick-{commit * 16}")
        Entry("org/lora", "org/lora", "base", "w4a8", "quick", copy.name, adapter_commit=commit).record()
    assert len(list(empty_cache.glob("models/*"))) == 2


def test_a_released_copy_is_converted_and_gets_its_lost_template(source, released_cache, no_quantizing):
    model = load(source, "quick")
    assert torch.equal(model.logits(IDS), load(RELEASED_COPY).logits(IDS))
    assert model.placed.folder.checkpoint.manifest["format_version"] == 3
    assert model.placed.folder.companions()[TOOL_TEMPLATE].read_text() == (source / TOOL_TEMPLATE).read_text()
    assert list(released_cache.glob("models/*")) == [model.placed.folder.path]
    assert not (released_cache / "packed").exists()
    assert not (released_cache / f"notes/digests/{'0' * 32}.json").exists()
    assert mode(released_cache) == 0o700


def test_a_released_copy_of_gemma_4_is_calibrated_again(tiny):
    assert not is_worth_converting(tiny("gemma4_text"), "quick")
    assert is_worth_converting(tiny("gemma4_text"), "none")


def write_released_pin(cache, source, commit, other_files=()):
    known = ["model.safetensors", "config.json", "generation_config.json", "chat_template.jinja"]
    facts = {"model": {name: sha256(source / name) for name in known}}
    pin = {"name": "org/tiny", "revision": "main", "commit": commit, "files": [*known, *other_files], "facts": facts}
    path = cache / f"notes/pins/{digest_of(['org/tiny', 'main'])[:32]}.json"
    path.parent.mkdir()
    path.write_text(json.dumps(pin))
    return path


def test_a_released_hub_model_keeps_its_commit_and_its_copy_while_the_cache_cannot_be_written(
    source, hub, released_cache, no_quantizing, monkeypatch
):
    def full_disk(*_):
        raise OSError("No space left on device")

    pin = write_released_pin(released_cache, source, "a" * 40)
    with monkeypatch.context() as patch:
        patch.setattr("orbitquant.files._sync", full_disk)
        assert load("org/tiny", "quick").placed.folder.path.name == RELEASED_COPY.name
    assert list(pin.parent.iterdir()) == [pin]
    assert load("org/tiny", "quick").placed.entry.commit == "a" * 40
    assert not pin.exists()
    assert not hub.asked


def test_a_released_hub_model_keeps_its_commit_and_fetches_only_the_template(
    source, hub, released_cache, no_quantizing
):
    commit = hub.publish("org/tiny", source)
    write_released_pin(released_cache, source, commit, [TOOL_TEMPLATE])
    assert TOOL_TEMPLATE in load("org/tiny", "quick").placed.folder.companions()
    assert set(hub.asked) == {f"/org/tiny/resolve/{commit}/{TOOL_TEMPLATE}"}


def test_a_released_copy_runs_as_it_is_if_the_disk_is_full(source, released_cache, no_quantizing, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("orbitquant.runtime.store.cache.staged_folder", full_disk)
    with pytest.raises(InputError, match="free space"):  # The copy lacks a template.
        load(source, "quick")
    (source / TOOL_TEMPLATE).unlink()
    assert load(source, "quick").placed.folder.path.name == RELEASED_COPY.name
