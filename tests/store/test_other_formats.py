"""Formats that are no source are refused before any download of weights, with the reason and their original."""

import json
import struct

import pytest

from orbitquant import InputError
from orbitquant.runtime.store.sources import open_folder
from tests.store.test_fp8 import compressed
from tests.tiny_models import edited_copy

REASON = "a second rounding would be worse than either"
WAY_OUT = "Name the model that it was made from, which is quantized on first use."


def complaint(name):
    with pytest.raises(InputError) as refused:
        open_folder(name)
    return str(refused.value)


def write_card(folder, base_model):
    text = f"---\r\nbase_model: {base_model}\r\n---\r\n# A model\r\n"
    (folder / "README.md").write_bytes(text.encode("utf-8-sig"))


def write_gguf(path, metadata):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    entries = b"".join(string(key) + struct.pack("<I", 8) + string(value) for key, value in metadata.items())
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(metadata)) + entries)
    return path


@pytest.mark.parametrize(
    "quantization, reason",
    [
        (dict(quant_method="awq"), REASON),
        (dict(quant_method="bitsandbytes", load_in_4bit=True), REASON),
        (dict(group_size=64, bits=4), REASON),
        (dict(quant_method="fp8", expert_dtype="fp4"), REASON),
        (compressed("group", num_bits=4, group_size=16) | dict(format="nvfp4-pack-quantized"), REASON),
        (compressed("channel", type="int"), "only plain FP8"),
        (compressed("channel", symmetric=False), "only plain FP8"),
        (compressed("channel") | dict(transform_config={"config_groups": {}}), "only plain FP8"),
        (compressed("channel") | dict(sparsity_config={"format": "sparse-24-bitmask"}), "only plain FP8"),
    ],
)
def test_another_quantization_is_refused_with_its_original(tiny, hub, tmp_path, quantization, reason):
    folder = edited_copy(tiny(), tmp_path / "model", config=lambda c: c.update(quantization_config=quantization))
    write_card(folder, "[org/tiny]")
    hub.publish("org/rounded", folder)
    message = complaint("org/rounded")
    assert reason in message and message.endswith(f"{WAY_OUT} Its card names org/tiny.")
    assert not any("safetensors" in path for path in hub.asked)


def test_without_a_card_the_config_may_name_the_original(tiny, tmp_path):
    changes = dict(quantization_config=dict(quant_method="gptq"), _name_or_path="org/tiny")
    folder = edited_copy(tiny(), tmp_path / "model", config=lambda settings: settings.update(changes))
    assert complaint(folder).endswith("Its config names org/tiny.")


def test_gguf_on_the_hub_is_refused_with_the_original_in_its_card(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_gguf(folder / "tiny.Q4_0.gguf", {})
    write_card(folder, "org/tiny")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    hub.publish("org/tiny-GGUF", folder)
    for name in (folder, "org/tiny-GGUF", "hf.co/org/tiny-GGUF:Q4_0", "org/tiny-GGUF/tiny.Q4_0.gguf"):
        assert complaint(name).endswith(f"{REASON}. {WAY_OUT} Its card names org/tiny.")
    assert not any(".gguf" in path for path in hub.asked)
    for name in ("absent.gguf", "org/absent-GGUF:Q4_0"):
        assert complaint(name).endswith(WAY_OUT)


def test_a_gguf_file_is_refused_with_the_original_in_its_metadata(tmp_path):
    parent = {"general.base_model.0.repo_url": "https://huggingface.co/org/base"}
    assert complaint(write_gguf(tmp_path / "a.gguf", parent)).endswith("that is or derives from org/base.")
    own = parent | {"general.source.huggingface.repository": "org/tuned"}
    assert complaint(write_gguf(tmp_path / "a.gguf", own)).endswith("Its metadata names org/tuned.")


@pytest.mark.parametrize(
    "named",
    ['"org/a; rm -r ~"', '"org/a\\e[2J"', "https://example.com/org/a", "../a", "[org/a, org/b]", "{a: b}", "[", "3"],
)
def test_only_a_hub_id_is_passed_on(tmp_path, named):
    write_card(tmp_path, named)
    assert complaint(write_gguf(tmp_path / "a.gguf", {"general.source.url": named})).endswith(WAY_OUT)
