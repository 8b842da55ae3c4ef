"""A first use tells its sizes and its time, and is refused at once where it has no room."""

import gc
import json
import re
import shlex
import weakref

import pytest
import torch

import orbitquant
from orbitquant import InputError
from orbitquant.errors import MemoryShortage
from orbitquant.files import cache_folder
from orbitquant.runtime.families import describe
from orbitquant.runtime.quantize import float_layer, rough_copy
from orbitquant.runtime.store import disk_space, room
from orbitquant.runtime.store.sizes import stored_bytes
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.support import progress
from orbitquant.runtime.support.options import LoadOptions
from tests.tiny_models import edited_copy

NAME = "org/tiny"
ROUGHLY = ("--calibration", "none")


@pytest.fixture
def source(tiny, hub):
    hub.publish(NAME, folder := tiny(tokenizer=True))
    return folder


@pytest.fixture
def leave_free(monkeypatch, tmp_path):
    """Sets the free bytes of the disk with the cache, and perhaps of another one with the downloads."""

    def leave(size, for_downloads=None):
        def disk_of(folder):
            if for_downloads is not None and folder.is_relative_to(tmp_path / "downloads"):
                return disk_space.Disk(2, for_downloads)
            return disk_space.Disk(1, size)

        monkeypatch.setattr(disk_space, "disk_of", disk_of)

    return leave


def download_bytes(source):
    return (source / "model.safetensors").stat().st_size


def result_bytes(source, bits):
    return stored_bytes(open_folder(source).architecture, "w4a8", bits)


def has_downloaded_weights(tmp_path):
    return any((tmp_path / "downloads").rglob("*.safetensors"))


@pytest.mark.parametrize("recipe, bits", [("w4a8", 4), ("w4a8", 5), ("w4a4", 4), ("w8", None)])
def test_the_estimate_is_close_to_the_size_of_the_result(tiny, cli, tmp_path, recipe, bits):
    in_float32 = tiny("qwen3_moe", hidden_size=512, moe_intermediate_size=256, num_hidden_layers=1)
    source = edited_copy(in_float32, tmp_path / "source", tensors=lambda t: t.update({n: t[n].bfloat16() for n in t}))
    flags = ("--recipe", recipe, *(("--bits", bits) if bits else ()))
    assert cli("quantize", "--model", source, "--output", tmp_path / "out", *ROUGHLY, *flags)[0] == 0
    written = sum(path.stat().st_size for path in tmp_path.glob("out/*.safetensors"))
    assert stored_bytes(open_folder(source).architecture, recipe, bits or 8) == pytest.approx(written, rel=0.03)


def test_both_sizes_are_told_before_the_download_and_only_then(source, hub, monkeypatch, tmp_path):
    told = []
    monkeypatch.setattr(room, "note", lambda line: told.append((line, has_downloaded_weights(tmp_path))))
    for _ in range(2):
        orbitquant.load(NAME, calibration="none")
    line = f"Downloading 0.5 MB for {NAME}, which is then quantized to about 0.1 MB in {cache_folder() / 'models'}."
    assert told == [(line, False)]


def test_the_download_and_the_result_must_fit_together_only_on_one_disk(source, leave_free, refusal, cli, tmp_path):
    leave_free(download_bytes(source))
    message = refusal("pull", NAME, *ROUGHLY)
    assert "0.5 MB for its download" in message and "0.1 MB for its quantized copy" in message
    assert "No --bits would fit" in message

    leave_free(10**9, for_downloads=download_bytes(source) - 1)
    assert refusal("pull", NAME, *ROUGHLY).endswith("free some space, or set HF_HUB_CACHE.\n")
    assert not has_downloaded_weights(tmp_path)

    leave_free(result_bytes(source, 4), for_downloads=download_bytes(source))
    assert cli("pull", NAME, *ROUGHLY)[0] == 0


def test_the_command_that_a_refusal_names_works(source, leave_free, refusal, cli, tmp_path):
    leave_free(download_bytes(source) + result_bytes(source, 4.25))
    message = refusal("generate", "--model", NAME, "--prompt", "Hi")
    assert not has_downloaded_weights(tmp_path)
    _, *command = shlex.split(re.search("`(.*)`", message)[1])
    assert command == ["quantize", "--model", NAME, "--bits", "4.25", "--calibration", "quick", "--output", "DIR"]
    assert cli(*command[:-1], tmp_path / "out")[0] == 0
    assert cli("generate", "--model", tmp_path / "out", "--prompt", "Hi", "--max-new-tokens", 2)[0] == 0


@pytest.mark.parametrize("is_local", [False, True])
def test_quantize_names_the_bits_that_fit(source, leave_free, refusal, tmp_path, is_local):
    leave_free(result_bytes(source, 4), for_downloads=10**9)
    command = ("quantize", "--model", source if is_local else NAME, "--output", tmp_path / "out")
    assert "Ask for --bits 4, or free some space, or choose another --output" in refusal(*command)
    assert "Ask for --bits 4 without --recipe" in refusal(*command, "--recipe", "w8")
    assert not has_downloaded_weights(tmp_path)


def test_too_little_memory_is_refused_before_a_download_or_a_digest(source, monkeypatch, refusal, tmp_path):
    monkeypatch.setattr(room, "free_bytes", lambda device: 1000)
    monkeypatch.setattr("orbitquant.runtime.store.folder.remembered_sha256", lambda _: pytest.fail("it was hashed"))
    for name in (NAME, source):
        assert "of memory on cpu, where 0.0 MB are free" in refusal("pull", name)
    assert "of memory on cpu" in refusal("pull", NAME, "--recipe", "none")
    assert not has_downloaded_weights(tmp_path)


def test_the_user_can_vouch_for_the_memory(tiny, monkeypatch, empty_cache):
    monkeypatch.setattr(room, "free_bytes", lambda device: 1000)
    with pytest.raises(MemoryShortage):
        orbitquant.load(tiny(), calibration="none")
    monkeypatch.setenv("ORBITQUANT_ASSUME_MEMORY", "1")
    assert orbitquant.load(tiny(), calibration="none").generate([5], max_new_tokens=1, ignore_eos=True).token_ids


def test_what_is_there_already_needs_no_room(source, hub, leave_free, cli, tmp_path):
    assert cli("pull", NAME, *ROUGHLY)[0] == 0
    leave_free(0)
    hub.publish(NAME, edited_copy(source, tmp_path / "the same weights"))
    assert cli("pull", NAME, *ROUGHLY)[0] == cli("pull", source, *ROUGHLY)[0] == 0
    with pytest.raises(InputError, match="for its quantized copy"):
        orbitquant.load(source, recipe="w8")


def test_what_a_killed_run_has_left_counts_as_free(source, leave_free, cli, tmp_path):
    leave_free(0)
    in_the_cache = cache_folder() / "models" / f".tiny-w4a8-none-{'0' * 16}.partial-00"
    for leftover in (in_the_cache, tmp_path / ".out.partial-00"):
        leftover.mkdir(parents=True)
        (leftover / "weights-00001.safetensors").write_bytes(bytes(result_bytes(source, 4)))
    assert cli("pull", source, *ROUGHLY)[0] == 0
    assert cli("quantize", "--model", source, "--output", tmp_path / "out", *ROUGHLY)[0] == 0


def test_a_folder_that_is_yet_to_be_made_is_on_the_disk_of_its_parent(tmp_path):
    disk = disk_space.disk_of(tmp_path / "not" / "yet")
    assert disk.device == tmp_path.stat().st_dev and disk.free_bytes > 0


def test_a_16_gb_card_is_told_the_bits_with_which_it_holds_qwen_27b(shared, monkeypatch, leave_free):
    class Card(room.Backend):
        name, device = "cuda", torch.device("cuda", 0)
        matrix = record = None

    architecture = describe(json.loads((shared / "data/configs/Qwen3.5-27B.json").read_text()))
    needs = room.Needs(architecture, room.Plan("Qwen/Qwen3.5-27B", "w4a8", LoadOptions(backend=Card())))
    leave_free(10**12)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 25_200_000_000))
    monkeypatch.setattr(room, "free_bytes", lambda device: 24_700_000_000)
    needs.check()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 17_100_000_000))
    monkeypatch.setattr(room, "free_bytes", lambda device: 16_600_000_000)
    with pytest.raises(InputError, match=r"of memory on cuda:0, where 16.60 GB are free. Run .* --bits 3\.5 "):
        needs.check()


def test_calibration_holds_one_float_layer_and_not_the_rough_copy(tiny, monkeypatch, empty_cache):
    loaded = []
    alive_beside_a_layer = []

    def watch(kind):
        initialize = kind.__init__

        def watched(self, *arguments, **settings):
            if kind is float_layer.FloatLayer:
                alive_beside_a_layer.extend(each() for each in loaded if each())
            initialize(self, *arguments, **settings)
            loaded.append(weakref.ref(self))

        monkeypatch.setattr(kind, "__init__", watched)

    watch(rough_copy.Network)
    watch(float_layer.FloatLayer)
    gc.disable()  # The command collects so rarely that nothing may depend on it.
    try:
        orbitquant.load(tiny("qwen3_moe"))
    finally:
        gc.enable()
    assert len(loaded) > 6 and not alive_beside_a_layer


def test_long_work_tells_its_time_left_without_a_terminal(monkeypatch, capfd):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with progress.progress("Work", 100) as advance:
        for seconds, count in ((100, 1), (1, 1), (499, 48), (500, 45), (30, 5)):
            now[0] += seconds
            advance(count)
    *lines, bar = capfd.readouterr().err.splitlines()
    assert lines == ["Work: 1%, about 2.8 h left", "Work: 50%, about 10 min left", "Work: 95%, about 58 s left"]
    assert "100/100" in bar and "left" not in bar
