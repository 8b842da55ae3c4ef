"""Every family against Transformers, and its kernels against the torch ops."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import orbitquant
from orbitquant import InputError
from tests import tiny_models
from tests.backends import ORACLE, named_backend, relative_error
from tests.tiny_models import FAMILIES, edited_copy, random_ids, reference_logits

EXACT = dict(recipe="none", backend="torch", dtype="fp32", device="cpu")
KERNELS = ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def kernels_named(name):
    return dict(backend=named_backend(name)) if name == "emulator" else dict(backend="native", device=name)


def assert_matches_transformers(folder, count=24, prefill=9, reference=None):
    ids = random_ids(count)
    logits, expected = (
        orbitquant.load(folder, **EXACT).logits(ids, prefill=prefill),
        reference_logits(reference or folder, ids),
    )
    assert max(map(relative_error, logits, expected)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_equal_transformers(tiny, family):
    assert_matches_transformers(tiny(family))


@pytest.mark.parametrize(
    "family, changes",
    [
        ("llama", dict(attention_bias=True, mlp_bias=True, hidden_act="gelu")),
        ("qwen2", dict(use_sliding_window=True, max_window_layers=1)),
        ("qwen3", dict(attention_bias=True)),
        ("phi3", dict(sliding_window=8)),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, n_inner=96, tie_word_embeddings=False)),
        ("gemma4_text", dict(attention_k_eq_v=False, attention_bias=True)),
    ],
)
def test_optional_settings_equal_transformers(tiny, family, changes):
    assert_matches_transformers(tiny(family, **changes))


def assert_kernels_match_torch(folder, kernels, ids, prefill, tolerance, **options):
    options |= dict(calibration="none", max_length=32)
    model = orbitquant.load(folder, **kernels_named(kernels), **options)
    expected = orbitquant.load(folder, backend=ORACLE, **options).logits(ids, prefill=prefill)
    assert relative_error(model.logits(ids, prefill=prefill), expected) < tolerance
    assert model.generate(ids, max_new_tokens=2).fallbacks == []


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_match_the_torch_ops(tiny, float32_sdpa, family, kernels):
    # A last-bit difference can tip an INT8 level, which the later layers spread.
    assert_kernels_match_torch(tiny(family), kernels, random_ids(14), 10, 0.02, kv="int8")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("options", [dict(recipe="w8"), dict(recipe="none"), dict(fuse_rms_quant=False)], ids=str)
def test_kernels_match_the_torch_ops_under_other_options(tiny, float32_sdpa, options, kernels):
    assert_kernels_match_torch(tiny("phi"), kernels, random_ids(6), 3, 0.02, **options)


LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = dict(factor=32.0, original_max_position_embeddings=64)


@pytest.mark.parametrize("spelling", ["block", "rope_type", "type"])
@pytest.mark.parametrize("kind, scaling", [("llama3", LLAMA3), ("yarn", YARN), ("linear", dict(factor=4.0))])
def test_every_spelling_of_rope_settings_is_read(tiny, tmp_path, kind, scaling, spelling):
    folder = tiny(rope_parameters=scaling | dict(rope_type=kind, rope_theta=500000.0))

    def respell(settings):
        if spelling != "block":
            del settings["rope_parameters"]
            settings.update(rope_theta=500000.0, rope_scaling=scaling | {spelling: kind})

    copy = edited_copy(folder, tmp_path / "model", config=respell)
    assert_matches_transformers(copy, 301, 300, reference=folder)


@pytest.mark.parametrize(
    "family, key, value",
    [
        ("llama", "rope_parameters", dict(rope_type="made_up", rope_theta=1e4)),
        ("llama", "rope_parameters", dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)),
        ("llama", "hidden_act", "relu2"),
        ("llama", "num_local_experts", 8),
        ("llama", "sliding_window", 16),
        ("llama", "model_type", "mamba"),
        ("llama", "model_type", "qwen2_vl"),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("qwen3", "layer_types", ["full_attention", "linear_attention"]),
        ("phi", "qk_layernorm", True),
        ("gpt2", "add_cross_attention", True),
        ("gemma4_text", "enable_moe_block", True),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text", "hidden_size_per_layer_input", 16),
        ("gemma4_text", "use_bidirectional_attention", "all"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, family, key, value):
    copy = edited_copy(tiny(family), tmp_path / "model", config=lambda settings: settings.update({key: value}))
    with pytest.raises(InputError, match=value["rope_type"] if isinstance(value, dict) else key):
        orbitquant.load(copy)


@pytest.mark.parametrize(
    "key, value",
    [("num_attention_heads", 0), ("hidden_size", "64"), ("num_key_value_heads", 3), ("intermediate_size", 53248)],
)
def test_a_nonsensical_config_is_refused(tiny, tmp_path, key, value):
    with pytest.raises(InputError, match="config"):
        orbitquant.load(edited_copy(tiny(), tmp_path / "model", config=lambda settings: settings.update({key: value})))


@pytest.mark.parametrize("max_length", [64, 2048])
def test_longrope_switches_with_the_sequence_length(tiny, max_length):
    folder, prompt = tiny("phi3"), random_ids(28)
    model = orbitquant.load(folder, max_length=max_length, **EXACT)
    ids = prompt + model.generate(prompt, max_new_tokens=10, temperature=0, ignore_eos=True).token_ids
    logits = model.logits(ids, prefill=28)
    for length in range(28, len(ids)):
        expected = reference_logits(folder, ids[:length])[-1]
        assert relative_error(logits[length - 1], expected) < 1e-4
        assert ids[length] == expected.argmax()


@pytest.mark.parametrize("chunk", [5, 16])
@pytest.mark.parametrize("count", [7, 8, 9, 40])
@pytest.mark.parametrize("options", [EXACT, dict(calibration="none", kv="int8", device="cpu")], ids=["torch", "cpu"])
def test_prefill_chunks_never_change_a_sliding_window(tiny, options, count, chunk):
    model = orbitquant.load(tiny("gemma4_text"), **options)
    whole = model.logits(random_ids(count), prefill=count)
    model.scheduler.decoder.chunk_size = chunk
    chunked = model.logits(random_ids(count), prefill=count)
    assert relative_error(chunked, whole) < 1e-5


def test_a_long_prompt_is_chunked_and_equals_transformers(tiny):
    assert_matches_transformers(tiny("gemma4_text"), 1102, 1100)


def test_a_tied_head_may_have_a_redundant_copy(tiny, tmp_path):
    def add_copy(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    assert_matches_transformers(
        edited_copy(tiny("qwen3"), tmp_path / "model", tensors=add_copy), reference=tiny("qwen3")
    )


def test_an_untied_head_must_be_there(tiny, tmp_path):
    copy = edited_copy(tiny("qwen3"), tmp_path / "model", config=lambda c: c.update(tie_word_embeddings=False))
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        orbitquant.load(copy)


def test_gpt2_loads_without_its_prefix_and_with_old_masks(tiny, tmp_path):
    def old_form(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors.update({"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.1.attn.masked_bias": torch.tensor(-1e4)})

    assert_matches_transformers(edited_copy(tiny("gpt2"), tmp_path / "model", tensors=old_form), reference=tiny("gpt2"))


def test_the_text_part_of_a_multimodal_gemma_folder_runs(tmp_path):
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, position_embedding_size=16)
    vision |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16)
    config = AutoConfig.for_model("gemma4", text_config=dict(FAMILIES["gemma4_text"]), vision_config=vision)
    model, ids = tiny_models.randomize(AutoModelForImageTextToText.from_config(config)), random_ids(12)
    model.save_pretrained(tmp_path)
    expected = model(input_ids=torch.tensor([ids])).logits[0].detach()
    assert relative_error(orbitquant.load(tmp_path, **EXACT).logits(ids, prefill=4), expected) < 1e-4
    assert relative_error(orbitquant.load(tmp_path, recipe="w8").logits(ids), expected) < 0.2
