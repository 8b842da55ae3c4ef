"""A vision tower is stored with its model at no cost to text, and whatever was stored without one still opens."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import orbitquant
from orbitquant import InputError
from orbitquant.files import MANIFEST, locked_folder, read_json, sha256, write_json
from orbitquant.formats import checksums
from orbitquant.notes import notes, write_note
from orbitquant.runtime.families.multimodal import common_spelling
from orbitquant.runtime.load import place_model
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.serve.served_model import open_served_model
from orbitquant.runtime.store import disk_space
from orbitquant.runtime.store.cache_layout import copies_folder
from orbitquant.runtime.store.identity import model_identity
from orbitquant.runtime.store.sizes import stored_bytes
from orbitquant.runtime.store.sources import open_folder, open_model
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.verify.weights import tensor_errors
from tests.store.test_fp8 import assert_same_matrices, blocks_of, dequantized_copy, fp8_copy, grid
from tests.tiny_models import edited_copy
from tests.vision.tiny_vision import seeing_folder

OPTIONS = LoadOptions(recipe="w8", calibration="none", device="cpu")
NAME = "org/seeing"
SHARD = "tower-00001.safetensors"
PREPROCESSOR = "preprocessor_config.json"
PROJECTOR = "model.connector.modality_projection.proj.weight"


@pytest.fixture
def source(tmp_path_factory, tmp_path, empty_cache):
    return edited_copy(seeing_folder(tmp_path_factory, "idefics3"), tmp_path / "source")


@pytest.fixture
def quantize(cli, tmp_path):
    def run(model, *flags):
        roughly = "--recipe", "w8", "--calibration", "none", "--overwrite"
        status, _, complaint = cli("quantize", "--model", model, "--output", tmp_path / "out", *roughly, *flags)
        assert status == 0, complaint
        return tmp_path / "out"

    return run


def running(name, *, update=False):
    """The folder that a load would run, which is quantized and pinned if need be."""
    opened = open_model(name, OPTIONS, update=update)
    folder = place_model(opened, OPTIONS).folder
    opened.pin()
    return folder


def tower_of(folder):
    return {name: folder.tower_tensor(name) for name in folder.tower_tensor_names()}


def assert_sees_as(folder, source):
    assert folder.blindness is None
    assert folder.image_configs.image_processor == read_json(source / PREPROCESSOR)
    torch.testing.assert_close(tower_of(folder), tower_of(open_folder(source)), rtol=0, atol=0)


def make_earlier(folder):
    """Takes out of a quantized folder what earlier releases did not write."""
    manifest = read_json(folder / MANIFEST)
    del manifest["tower"]
    for name in (SHARD, PREPROCESSOR):
        del manifest["files"][name]
        (folder / name).unlink()
    write_json(folder / MANIFEST, manifest)
    return folder


@pytest.fixture
def earlier_hub_copy(source, hub, tmp_path, monkeypatch):
    """A hub model's copy, pin and download as an earlier release left them. Nothing may be quantized from here on."""
    hub.publish(NAME, source)
    copy = make_earlier(running(NAME).path)
    [(path, pin)] = notes("pins")
    assert PREPROCESSOR not in pin["facts"]["model"]
    del pin["facts"]["images"]
    write_note(path, pin)
    shutil.rmtree(tmp_path / "downloads")
    hub.asked.clear()
    monkeypatch.setattr(QuantizeJob, "weights", lambda _: pytest.fail("quantized again"))
    return copy


def download_all_but_the_preprocessor(hub):
    base = open_model(NAME, OPTIONS).base
    base.fetch(set(base.files) - {PREPROCESSOR})
    hub.asked.clear()


def test_a_quantized_folder_keeps_the_vision_tower_and_leaves_audio_out(source, quantize, tmp_path):
    def to_16_bits_with_audio(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
        tensors["model.audio_tower.weight"] = torch.ones(4)

    source = edited_copy(source, tmp_path / "16", tensors=to_16_bits_with_audio)
    stored = load_file(source / "model.safetensors")
    expected = {name[6:]: tensor for name, tensor in stored.items() if "vision" in name or "connector" in name}
    folder = open_folder(quantize(source))
    torch.testing.assert_close(load_file(folder.path / SHARD), expected, rtol=0, atol=0)
    assert folder.tower_bytes == sum(tensor.nbytes for tensor in expected.values())
    assert_sees_as(folder, source)


def test_text_neither_hashes_the_tower_nor_counts_it_as_memory(source, quantize, monkeypatch):
    out = quantize(source)
    hashed = []
    for function, places in (
        (checksums.fast_checksum, ["formats.checksums"]),
        (sha256, ["formats.checksums", "notes"]),
    ):
        for place in places:
            spy = lambda path, function=function: hashed.append(path.name) or function(path)
            monkeypatch.setattr(f"orbitquant.{place}.{function.__name__}", spy)
    orbitquant.load(out, device="cpu")
    assert "weights-00001.safetensors" in hashed and SHARD not in hashed
    memory = open_served_model(str(out), "name", OPTIONS, caps_length=False).memory
    assert memory.weight_bytes == sum(path.stat().st_size for path in out.glob("weights-*"))


def test_a_damaged_tower_is_refused_when_it_is_read(source, quantize):
    out = quantize(source)
    (out / SHARD).write_bytes((out / SHARD).read_bytes()[:-4] + b"oops")
    folder = open_folder(out)
    with pytest.raises(InputError, match=f"{SHARD} does not match its SHA-256"):
        tower_of(folder)


def test_the_tower_outlasts_its_folder_and_overwriting_leaves_none_behind(source, quantize, tiny):
    folder = open_folder(quantize(source))
    out = quantize(tiny(tokenizer=True))
    assert_sees_as(folder, source)
    assert not (out / SHARD).exists() and not (out / PREPROCESSOR).exists()


def test_the_disk_must_hold_the_tower_too(source, monkeypatch):
    opened = open_folder(source)
    assert 0.5 * opened.tower_bytes / 4 < opened.architecture.tower_weights < opened.tower_bytes / 4
    free = stored_bytes(opened.architecture, "w8", 8) + opened.tower_bytes - 1
    monkeypatch.setattr(disk_space, "disk_of", lambda _: disk_space.Disk(1, free))
    with pytest.raises(InputError, match="for its quantized copy"):
        running(source)
    free += 1
    assert running(source).has_tower


def drop_tower(tensors):
    for name in [name for name in tensors if "vision" in name or "connector" in name]:
        del tensors[name]


def keep_text_config(settings):
    text = settings.pop("text_config")
    settings.clear()
    settings.update(text)


@pytest.mark.parametrize(
    "changes, preprocessor, reason",
    [
        (dict(config=keep_text_config), "{}", "has no vision tower"),
        (dict(tensors=drop_tower), "{}", "lacks its vision tower's tensors"),
        ({}, None, f"has no {PREPROCESSOR}"),
        ({}, "{cut", "is not valid JSON"),
    ],
)
def test_a_model_that_cannot_see_says_why_and_runs(source, tmp_path, changes, preprocessor, reason):
    blind = edited_copy(source, tmp_path / "blind", **changes)
    (blind / PREPROCESSOR).unlink()
    if preprocessor:
        (blind / PREPROCESSOR).write_text(preprocessor)
    assert reason in open_model(blind, OPTIONS).blindness
    assert reason in running(blind).blindness


def test_a_changed_preprocessor_holds_at_once_and_the_copy_stays(source):
    first = running(source)
    identity = open_folder(source).identity(OPTIONS)
    (source / PREPROCESSOR).write_text('\ufeff{"size": {"longest_edge": 16}}\r\n')
    second = running(source)
    assert second.path == first.path and open_folder(source).identity(OPTIONS) == identity
    assert second.image_configs.image_processor == {"size": {"longest_edge": 16}}
    write_json(source / "processor_config.json", {"image_processor": {"do_resize": False}, "image_seq_len": 4})
    configs = running(source).image_configs
    assert (configs.image_processor, configs.processor) == ({"do_resize": False}, {"image_seq_len": 4})


def test_a_commit_that_changes_only_the_preprocessor_shares_the_copy(source, hub, tmp_path):
    hub.publish(NAME, source)
    copy = running(NAME).path
    newer = edited_copy(source, tmp_path / "newer")
    write_json(newer / PREPROCESSOR, {"do_resize": False})
    hub.publish(NAME, newer)
    running(NAME, update=True)
    shutil.rmtree(tmp_path / "downloads")
    hub.asked.clear()
    folder = running(NAME)
    assert folder.path == copy and not hub.asked
    assert_sees_as(folder, newer)


def test_an_earlier_folder_opens_and_says_how_to_get_its_tower(source, quantize):
    folder = open_folder(make_earlier(quantize(source)))
    assert not folder.has_tower and "Quantize it again" in folder.blindness
    assert max(error for _, error in tensor_errors(folder, open_folder(source))) < 0.2


def test_an_earlier_copy_gains_the_tower_and_reads_its_sources_until_it_can(source):
    copy = make_earlier(running(source).path)
    digests = {path: sha256(path) for path in copy.glob("weights-*")}
    with locked_folder(copy):
        assert_sees_as(running(source), source)
    assert not (copy / SHARD).exists()
    assert_sees_as(running(source), source)
    assert_sees_as(open_folder(copy), source)
    assert digests == {path: sha256(path) for path in digests} and list(copies_folder().iterdir()) == [copy]


def test_a_copy_behind_a_link_is_not_written_to(source, tmp_path):
    copy = make_earlier(running(source).path)
    copy.symlink_to(copy.rename(tmp_path / copy.name))
    assert_sees_as(running(source), source)
    assert not (copy / SHARD).exists()


def test_an_earlier_hub_copy_can_see_as_soon_as_it_is_opened(source, hub, earlier_hub_copy):
    download_all_but_the_preprocessor(hub)
    assert_sees_as(open_model(NAME, OPTIONS), source)
    assert (earlier_hub_copy / SHARD).exists()
    assert {path.rpartition("/")[2] for path in hub.asked} == {PREPROCESSOR}


def test_an_earlier_hub_copy_without_its_source_gains_the_tower_by_pulling(source, hub, earlier_hub_copy):
    assert "orbitquant pull" in running(NAME).blindness and not hub.asked
    assert running(NAME, update=True).path == earlier_hub_copy
    assert_sees_as(running(NAME), source)


def test_a_hub_that_does_not_supply_the_preprocessor_is_asked_once(source, hub, earlier_hub_copy):
    download_all_but_the_preprocessor(hub)
    hub.refused.add(PREPROCESSOR)
    assert "orbitquant pull" in running(NAME).blindness
    hub.asked.clear()
    assert running(NAME).blindness and not hub.asked
    assert open_model(NAME, LoadOptions(recipe="none")).blindness and not hub.asked
    hub.refused.clear()
    assert_sees_as(running(NAME, update=True), source)


def test_verify_and_the_disk_cache_tell_towers_apart(source, quantize, tmp_path):
    other = edited_copy(source, tmp_path / "other", tensors=lambda tensors: tensors[PROJECTOR].neg_())
    errors = dict(tensor_errors(open_folder(quantize(other)), open_folder(source)))
    assert {name for name, error in errors.items() if error > 0.2} == {PROJECTOR.removeprefix("model.")}

    def identity(model):
        placed = place_model(open_model(model, OPTIONS), OPTIONS)
        return model_identity("name", placed.folder, placed.loader, placed.engine_options)

    assert identity(source) == identity(source) != identity(other)


def train(base, folder, **settings):
    """Saves an adapter with random weights, and returns the tensors of PEFT's merged model."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), peft.LoraConfig(r=2, **settings))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return model.merge_and_unload().state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "model, settings",
    [
        ("gemma3", dict(target_modules=["q_proj", "fc1"], use_dora=True)),
        ("gemma4_unified", dict(target_modules=["patch_dense", "embedding_projection"])),  # Text stays as it is.
        ("qwen3_vl", dict(target_modules=["qkv", "o_proj"], modules_to_save=["merger"])),
    ],
)
def test_an_adapter_is_merged_into_the_tower_as_by_peft(tmp_path_factory, tmp_path, quantize, model, settings):
    base = seeing_folder(tmp_path_factory, model)
    merged = {common_spelling(name): tensor for name, tensor in train(base, tmp_path / "lora", **settings).items()}
    tower = tower_of(open_folder(quantize(tmp_path / "lora")))
    torch.testing.assert_close(tower, {name: merged[common_spelling(name)] for name in tower})
    assert not all(map(torch.equal, tower.values(), tower_of(open_folder(base)).values()))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_cannot_be_merged_into_the_tower_serves_only_text(source, tmp_path, cli):
    train(source, tmp_path / "lora", target_modules=["patch_embedding", "o_proj"])
    assert "patch_embedding.lora_A.weight, which cannot be merged" in running(tmp_path / "lora").blindness
    flags = "--output", tmp_path / "out", "--recipe", "w8", "--calibration", "none"
    status, _, told = cli("quantize", "--model", tmp_path / "lora", *flags)
    assert status == 0 and "will not see images" in told
    assert "cannot be merged" in open_folder(tmp_path / "out").blindness


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapters_files_neither_lose_its_bases_image_settings_nor_lose_to_them(source, tmp_path, quantize):
    nested = read_json((source / PREPROCESSOR).rename(tmp_path / PREPROCESSOR))
    write_json(source / "processor_config.json", {"image_processor": nested})
    train(source, tmp_path / "lora", target_modules=["o_proj"])
    vocabulary = shutil.copy(source / "tokenizer.json", tmp_path / "lora")
    assert open_folder(quantize(tmp_path / "lora")).image_configs.image_processor == nested
    Path(vocabulary).unlink()
    write_json(tmp_path / "lora" / PREPROCESSOR, {"do_resize": False})
    assert open_folder(quantize(tmp_path / "lora")).image_configs.image_processor == {"do_resize": False}


def test_a_tower_in_fp8_is_kept_in_16_bits(source, tmp_path):
    def to_fp8(tensors):
        tensors[PROJECTOR] = tensors[PROJECTOR].to(torch.float8_e4m3fn)
        tensors[f"{PROJECTOR}_scale_inv"] = torch.tensor(3.0)

    def declare(settings):
        settings["quantization_config"] = blocks_of(None)

    fp8 = edited_copy(source, tmp_path / "fp8", tensors=to_fp8, config=declare)
    expected = (3 * load_file(fp8 / "model.safetensors")[PROJECTOR].float()).bfloat16()
    torch.testing.assert_close(running(fp8).tower_tensor(PROJECTOR.removeprefix("model.")), expected, rtol=0, atol=0)


def test_qwen3_vl_experts_load_in_the_published_layout_too(tmp_path_factory, tmp_path):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].mT.contiguous()

    saved = seeing_folder(tmp_path_factory, "qwen3_vl_moe")  # Its stack of gate and up matrices is square.
    published = edited_copy(saved, tmp_path / "published", tensors=transpose)
    assert_same_matrices(published, saved)

    def expand(codes, scales):
        return codes.float() * scales.repeat_interleave(16, -2).repeat_interleave(16, -1)

    fp8 = fp8_copy(published, tmp_path / "fp8", blocks_of([16, 16]), grid(16, 16))
    assert_same_matrices(fp8, dequantized_copy(fp8, tmp_path / "expanded", dequantize=expand))


@pytest.mark.hub
def test_real_smolvlm_opens_with_its_template_and_its_end():
    folder = open_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    prompter = Prompter(folder)
    tokenizer = prompter.tokenizer.inner
    ids = prompter.encode([{"role": "user", "content": "Hi"}], 100).ids
    assert tokenizer.decode(ids) == "<|im_start|>User: Hi<end_of_utterance>\nAssistant:"
    assert set(tokenizer.convert_ids_to_tokens(prompter.end_ids(chat=True))) == {"<end_of_utterance>", "<|im_end|>"}
    assert folder.blindness is None and 180e6 < folder.tower_bytes < 190e6
