"""FP8 sources, against Transformers' own dequantizing."""

import json
import math
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.store.sources import open_folder
from tests.backends import relative_error
from tests.tiny_models import edited_copy, random_ids, reference_model

IDS = random_ids(12)
EXACT = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
UP = "model.layers.1.mlp.up_proj.weight"
# The matrices of the layers, but for one that a publisher has left in 16 bits.
QUANTIZED = re.compile(r"(?!.*0\.self_attn\.k_proj).*layers.*(_proj|_linear)(\.weight)?")


def blocks_of(size):
    return dict(quant_method="fp8", weight_block_size=size)


def compressed(strategy, **changes):
    weights = dict(type="float", num_bits=8, symmetric=True, strategy=strategy) | changes
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups)


def fp8_copy(folder, target, quantization, scale_shape, suffix="_scale_inv", scale_type=torch.float32):
    """A copy whose matrices are FP8 with unlike scales. `scale_shape` takes a matrix's shape."""
    generator = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in list(filter(QUANTIZED.fullmatch, tensors)):
            shape = scale_shape(*tensors[name].shape)
            scales = (0.5 + 2 * torch.rand(shape, generator=generator)) / 128
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            if scale_type == torch.uint8:
                tensors[name + suffix] = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
            else:
                tensors[name + suffix] = scales.to(scale_type)

    return edited_copy(folder, target, tensors=quantize, config=lambda c: c.update(quantization_config=quantization))


def grid(block_rows, block_columns):
    def shape(*sizes):
        return *sizes[:-2], math.ceil(sizes[-2] / block_rows), math.ceil(sizes[-1] / block_columns)

    return shape


def transformers_model(folder):
    """Transformers' float32 model of an FP8 folder."""
    settings = dict(dtype=torch.float32, attn_implementation="eager")
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=FineGrainedFP8Config(dequantize=True), **settings
    )


def transformers_matrix(codes, scales):
    return finegrained_fp8.Fp8Dequantize(SimpleNamespace())._dequantize_one(codes, scales, torch.float32)


def assert_same_matrices(folder, plain):
    ours = open_folder(folder)
    theirs = open_folder(plain)
    for linear in ours.architecture.linears():
        expected = theirs.checkpoint.weight(linear).data
        assert torch.equal(ours.checkpoint.weight(linear).data, expected), linear.name
        assert torch.equal(torch.cat(list(ours.checkpoint.row_chunks(linear))), expected), linear.name


def dequantized_copy(folder, target, suffix="_scale_inv", dequantize=transformers_matrix):
    def expand(tensors):
        for name in [name for name in tensors if name + suffix in tensors]:
            tensors[name] = dequantize(tensors[name], tensors.pop(name + suffix))

    return edited_copy(folder, target, tensors=expand, config=lambda settings: settings.pop("quantization_config"))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces that end within a block."""
    monkeypatch.setattr("orbitquant.formats.checkpoint._CHUNK_ELEMENTS", 64 * 21)
    monkeypatch.setattr("orbitquant.formats.fp8._CHUNK_ELEMENTS", 64 * 13)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    target = tmp_path_factory.mktemp("fp8") / "model"
    return fp8_copy(tiny(tokenizer=True, spread=0.05), target, blocks_of([16, 32]), grid(16, 32))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_block_scaled_model_gives_the_logits_of_transformers(tiny, tmp_path, family):
    folder = fp8_copy(tiny(family), tmp_path / "fp8", blocks_of([16, 32]), grid(16, 32))
    expected = transformers_model(folder)(torch.tensor([IDS])).logits[0].detach()
    assert relative_error(orbitquant.load(folder, **EXACT).logits(IDS), expected) < 1e-4


@pytest.mark.parametrize(
    "quantization, scale_shape, suffix, scale_type",
    [
        (blocks_of([16, 32]) | dict(scale_fmt="ue8m0"), grid(16, 32), "_scale_inv", torch.float8_e8m0fnu),
        (blocks_of([1, 32]) | dict(scale_fmt="ue8m0"), grid(1, 32), "_scale_inv", torch.uint8),
        (blocks_of(None), lambda *_: (), "_scale_inv", torch.bfloat16),
        (dict(quant_method="fp8"), lambda *_: (), "_scale", torch.float32),
        (compressed("tensor"), lambda *_: (1,), "_scale", torch.bfloat16),
        (compressed("channel"), lambda rows, _: (rows, 1), "_scale", torch.bfloat16),
        (compressed("group", group_size=32), grid(1, 32), "_scale", torch.uint8),
        (compressed("block", block_structure=[32, 16]), grid(32, 16), "_scale", torch.float16),
    ],
)
def test_each_kind_of_scale_gives_the_weights_of_transformers(
    tiny, tmp_path, quantization, scale_shape, suffix, scale_type
):
    folder = fp8_copy(tiny(), tmp_path / "fp8", quantization, scale_shape, suffix, scale_type)
    assert_same_matrices(folder, dequantized_copy(folder, tmp_path / "plain", suffix))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])  # The second has stacks, under their older names.
def test_the_blocks_at_the_edges_may_be_smaller(tiny, tmp_path, family):
    def as_the_kernels_do(codes, scales):
        """Transformers' loader would spread the scales evenly, unlike its FP8 kernels and this function of theirs."""
        return finegrained_fp8._dequantize_fp8_weight(codes, scales, [28, 24], torch.float32)

    folder = fp8_copy(tiny(family), tmp_path / "fp8", blocks_of([28, 24]), grid(28, 24))
    assert_same_matrices(folder, dequantized_copy(folder, tmp_path / "plain", dequantize=as_the_kernels_do))


def test_scales_that_fit_two_ways_of_cutting_a_stack_are_refused(tiny, tmp_path):
    """Its 80 rows make two blocks of up to 48, whether or not the blocks begin anew at the up matrix."""
    folder = fp8_copy(tiny("granitemoe"), tmp_path / "fp8", blocks_of([48, 24]), grid(48, 24))
    with pytest.raises(InputError, match=r"input_linear\.weight do not tell whether its blocks begin anew"):
        open_folder(folder)


@pytest.fixture(scope="module")
def stacked(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    reference_model(tiny("qwen3_moe")).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.mark.parametrize(
    "size, scale_shape",
    [
        ([16, 32], grid(16, 32)),
        (None, lambda *sizes: sizes[:-2]),
        (None, lambda *sizes: (*sizes[:-2], 2 if sizes == (8, 64, 64) else 1, 1)),  # The gate has a scale of its own.
    ],
)
def test_stacked_experts_give_the_weights_of_transformers(stacked, tmp_path, size, scale_shape):
    folder = fp8_copy(stacked, tmp_path / "fp8", blocks_of(size), scale_shape)
    assert "model.layers.0.mlp.experts.gate_up_proj_scale_inv" in load_file(folder / "model.safetensors")
    assert_same_matrices(folder, dequantized_copy(folder, tmp_path / "plain"))


@pytest.mark.parametrize("at_the_top", [True, False])
def test_the_text_model_of_a_multimodal_folder_is_read(tiny, tmp_path, at_the_top):
    text = fp8_copy(tiny("mistral"), tmp_path / "text", blocks_of(None), lambda *_: ())

    def wrap(settings):
        quantization = {"quantization_config": settings.pop("quantization_config")}
        inner = dict(settings) | ({} if at_the_top else quantization)
        settings.clear()
        settings.update(quantization if at_the_top else {}, model_type="mistral3", text_config=inner)

    def rename(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["language_model.model.layers.0.mlp.up_proj.activation_scale"] = torch.tensor(0.1)
        tensors["language_model.model.layers.0.self_attn.k_scale"] = torch.tensor(0.1)
        tensors["vision_tower.patch.weight"] = torch.zeros(4, 4, dtype=torch.float8_e4m3fn)  # It needs no scale.

    assert_same_matrices(edited_copy(text, tmp_path / "whole", config=wrap, tensors=rename), text)


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda t: t.pop(f"{UP}_scale_inv"), f"lacks {UP}_scale_inv"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(2, 10)}), rf"{UP}_scale_inv is F32 \[2, 10\].* \[10, 2\]"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(())}), rf"{UP}_scale_inv is F32 \[\]"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(10, 2).int()}), f"{UP}_scale_inv is I32"),
        (lambda t: t.update({f"{UP}_scale": torch.ones(10, 2)}), f"does not explain, such as {UP}_scale"),
        (lambda t: t.update({UP: t[UP].bfloat16()}), f"does not explain, such as {UP}_scale_inv"),
        (lambda t: t.update({f"{UP}_zero_point": torch.ones(10, 2)}), f"does not explain, such as {UP}_zero_point"),
    ],
)
def test_a_missing_or_misshapen_scale_is_refused_by_name(source, tmp_path, change, complaint):
    with pytest.raises(InputError, match=complaint):
        open_folder(edited_copy(source, tmp_path / "odd", tensors=change))


def test_an_fp8_source_is_quantized_as_its_plain_copy_is(source, tmp_path):
    plain = dequantized_copy(source, tmp_path / "plain")
    assert torch.equal(orbitquant.load(source).logits(IDS), orbitquant.load(plain).logits(IDS))
    unquantized = [orbitquant.load(folder, recipe="none").logits(IDS) for folder in (source, plain)]
    assert torch.equal(*unquantized)


def test_verify_compares_with_an_fp8_source(source, tmp_path, cli):
    (text := tmp_path / "text.txt").write_text("The sky is blue. " * 4)
    assert cli("quantize", "--model", source, "--output", tmp_path / "out", "--calibration", "none")[0] == 0
    status, out, _ = cli("verify", "--model", tmp_path / "out", "--text-file", text, "--json")
    assert status == 0 and json.loads(out)["source"]["name"] == str(source)


@torch.no_grad()
def test_an_adapter_is_merged_into_an_fp8_base(source, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(transformers_model(source), config).eval()
    model.save_pretrained(tmp_path)
    assert relative_error(orbitquant.load(tmp_path, **EXACT).logits(IDS), model(torch.tensor([IDS])).logits[0]) < 1e-4
