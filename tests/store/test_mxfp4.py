"""gpt-oss's MXFP4 experts are read, stored and run without a second rounding."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.store.sizes import stored_bytes
from orbitquant.runtime.store.sources import open_folder
from tests.backends import relative_error
from tests.tiny_models import MXFP4, edited_copy, random_ids, reference_logits

FAMILY = "gpt_oss, MXFP4"
STACKS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("recipe, calibration", [("w4a8", "none"), ("w4a8", "full"), ("w4a4", "none"), ("w8", "quick")])
def test_every_recipe_keeps_the_experts_bit_for_bit(tiny, cli, tmp_path, recipe, calibration):
    source = tiny(FAMILY)
    flags = "--output", tmp_path / "out", "--recipe", recipe, "--calibration", calibration
    assert cli("quantize", "--model", source, *flags)[0] == 0
    tensors = load_file(source / "model.safetensors")
    folder = open_folder(tmp_path / "out")
    layer = folder.architecture.layers[1]
    expert = layer.experts.mlps[4]
    places = [("gate_up_proj", slice(0, None, 2)), ("gate_up_proj", slice(1, None, 2)), ("down_proj", slice(None))]
    for linear, (stack, rows) in zip([*expert.up.linears, *expert.down.linears], places, strict=True):
        blocks = tensors[f"{STACKS}.{stack}_blocks"]
        scales = tensors[f"{STACKS}.{stack}_scales"]
        stored = folder.checkpoint.weight(linear)
        assert torch.equal(stored.data, blocks[4, rows].flatten(1)) and torch.equal(stored.scales, scales[4, rows])
        assert torch.equal(stored.dequantize(), convert_moe_packed_tensors(blocks, scales)[4].T[rows].float())
    assert folder.checkpoint.is_quantized(layer.out.linears[0])
    assert orbitquant.load(tmp_path / "out").generate([5, 6], max_new_tokens=2).fallbacks == []


@pytest.mark.parametrize("options", [dict(recipe="w8"), dict(recipe="w8", backend="torch"), dict(recipe="none")])
def test_with_precise_attention_the_model_is_close_to_transformers(tiny, options):
    source = tiny(FAMILY, spread=0.05, num_experts_per_tok=6)  # All are chosen, so that no near tie changes a choice.
    ids = random_ids(30)
    logits = orbitquant.load(source, calibration="none", **options).logits(ids, prefill=20)
    assert max(map(relative_error, logits, reference_logits(source, ids))) < 0.03


def like_a_trained_model(tensors):
    """Makes all floats bfloat16, some scales extreme, one channel of the residual huge, and some key biases large."""
    tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if tensor.is_floating_point()}
    tensors[f"{STACKS}.gate_up_proj_scales"][:, ::7, 0] = 0
    tensors[f"{STACKS}.down_proj_scales"][:, ::5, 1] = 3
    tensors[f"{STACKS}.down_proj_bias"][:, 9] = 50_000
    tensors["model.norm.weight"] *= 1000
    tensors["model.norm.weight"][9] = 0  # The logits would otherwise show nothing but that channel.
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][15::16] = 100


def test_with_few_chosen_experts_and_extreme_values_most_positions_are_close(tiny, tmp_path, device):
    """A near tie may send a token to another expert, but a fault in routing or in an expert would show in many."""
    source = edited_copy(tiny(FAMILY, spread=0.05), tmp_path / "model", tensors=like_a_trained_model)
    ids = random_ids(40)
    model = orbitquant.load(source, recipe="w8", calibration="quick", kv="int8", device=device)
    errors = map(relative_error, model.logits(ids, prefill=30).cpu(), reference_logits(source, ids))
    assert sum(error > 0.06 for error in errors) <= 3  # Rounding costs up to 0.04, and another expert about 0.2.


def test_the_estimate_of_the_size_counts_the_experts_as_they_are(tiny, cli, tmp_path):
    source = tiny(FAMILY, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    assert cli("quantize", "--model", source, "--output", tmp_path, "--recipe", "w8", "--calibration", "none")[0] == 0
    size = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert stored_bytes(open_folder(source).architecture, "w8", 8) == pytest.approx(size, rel=0.05)


def test_the_other_folders_of_the_repository_are_not_downloaded(tiny, hub, tmp_path):
    folder = edited_copy(tiny(FAMILY), tmp_path / "model")
    for other, name in (("original", "model.safetensors"), ("original", "config.json"), ("metal", "model.bin")):
        (folder / other).mkdir(exist_ok=True)
        shutil.copy(folder / "config.json", folder / other / name)
    hub.publish("org/gpt-oss", folder)
    assert len(orbitquant.load("org/gpt-oss", calibration="none").generate([5], max_new_tokens=1).token_ids) == 1
    assert not any("original/" in path or "metal/" in path for path in hub.asked)


def test_mxfp4_in_another_family_is_refused_before_its_download(tiny, hub, tmp_path):
    folder = edited_copy(tiny("qwen3_moe"), tmp_path / "model", config=lambda c: c.update(quantization_config=MXFP4))
    hub.publish("org/rounded", folder)
    with pytest.raises(InputError, match="'mxfp4', which is not read"):
        open_folder("org/rounded")
    assert not any("safetensors" in path for path in hub.asked)


@pytest.mark.parametrize("options", [dict(calibration="none"), dict(calibration="quick"), dict(recipe="none")])
def test_a_scale_that_stands_for_nan_is_refused(tiny, tmp_path, options):
    copy = edited_copy(tiny(FAMILY), tmp_path / "m", tensors=lambda t: t[f"{STACKS}.down_proj_scales"][5, 7].fill_(255))
    with pytest.raises(InputError, match="down_proj_scales holds NaN"):
        orbitquant.load(copy, **options)


@pytest.mark.parametrize(
    "family, name, damage",
    [
        (FAMILY, "gate_up_proj_blocks", lambda tensor: tensor.flatten(2)),
        (FAMILY, "down_proj_blocks", lambda tensor: tensor[1:]),
        (FAMILY, "down_proj_scales", lambda tensor: tensor.bfloat16()),
        (FAMILY, "gate_up_proj_bias", lambda tensor: tensor[:, ::2]),
        ("gpt_oss", "gate_up_proj", lambda tensor: tensor.mT),
    ],
)
def test_a_misshapen_tensor_is_refused_by_name(tiny, tmp_path, family, name, damage):
    def change(tensors):
        tensors[f"{STACKS}.{name}"] = damage(tensors[f"{STACKS}.{name}"]).contiguous()

    with pytest.raises(InputError, match=f"{name} is"):
        open_folder(edited_copy(tiny(family), tmp_path / "model", tensors=change))


def exempting(*modules):
    return lambda settings: settings.update(quantization_config=MXFP4 | dict(modules_to_not_convert=modules))


@pytest.mark.parametrize("name", ["model.layers.*.mlp", "model.layers.*.mlp.experts", "experts"])
def test_experts_that_the_config_exempts_are_read_unquantized(tiny, tmp_path, name):
    assert open_folder(edited_copy(tiny("gpt_oss"), tmp_path / "exempt", config=exempting(name)))


@pytest.mark.parametrize(
    "family, change, way_out",
    [
        ("gpt_oss", exempting(), "Remove quantization_config"),
        (FAMILY, lambda settings: settings.pop("quantization_config"), "Restore the quantization_config"),
    ],
)
def test_a_config_that_is_wrong_about_the_experts_gets_the_blame(tiny, tmp_path, family, change, way_out):
    with pytest.raises(InputError, match=way_out):
        open_folder(edited_copy(tiny(family), tmp_path / "model", config=change))


def write_adapter(folder, module, outputs, inputs, rank, **settings):
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    down = torch.randn(rank, inputs, generator=generator) / 8
    up = torch.randn(outputs, rank, generator=generator) / 8
    name = f"base_model.model.{module}"
    save_file({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(dict(peft_type="LORA", lora_alpha=rank, **settings)))
    return up @ down


def test_an_adapter_for_attention_is_merged(tiny, tmp_path):
    module = "model.layers.0.self_attn.q_proj"
    update = write_adapter(tmp_path / "adapter", module, 64, 64, 4)
    merged = edited_copy(tiny(FAMILY), tmp_path / "merged", tensors=lambda t: t[f"{module}.weight"].add_(update))
    options = dict(recipe="w8", calibration="none")
    logits = orbitquant.load(tiny(FAMILY), adapter=tmp_path / "adapter", **options).logits(random_ids(9))
    assert relative_error(logits, orbitquant.load(merged, **options).logits(random_ids(9))) < 1e-3
    assert relative_error(logits, orbitquant.load(tiny(FAMILY), **options).logits(random_ids(9))) > 0.03


@pytest.mark.parametrize("family, module", [("gpt_oss", STACKS), (FAMILY, STACKS), (FAMILY, f"{STACKS}.0.down")])
def test_an_adapter_for_the_experts_is_refused(tiny, refusal, tmp_path, family, module):
    write_adapter(tmp_path / "adapter", module, 64, 96, 12, target_parameters=["mlp.experts.down_proj"])
    message = refusal("generate", "--model", tiny(family), "--adapter", tmp_path / "adapter", "--prompt", "a")
    assert "experts" in message and "Merge it with PEFT" in message
