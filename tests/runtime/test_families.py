"""Every family against Transformers, and its kernels against the torch ops."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import orbitquant
from orbitquant import InputError
from orbitquant.runtime.families import describe
from orbitquant.runtime.store.placement import missing_kernels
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
        ("gemma4_unified_text", FAMILIES["gemma4_text, E2B"] | dict(hidden_size_per_layer_input=0)),
        ("gemma4_text, E2B", dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)),
        ("granite", dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False)),
        ("qwen3_moe", dict(norm_topk_prob=False, mlp_only_layers=[0], hidden_size=72)),
        ("qwen3_5_text", dict(attention_bias=True, linear_conv_kernel_dim=3)),
        ("qwen3_5_text", dict(layer_types=["linear_attention"] * 2)),
        ("granitemoehybrid", dict(num_local_experts=0, position_embedding_type="rope", mamba_proj_bias=True)),
        ("qwen4_text", dict(hc_count=2, output_gate_type=None, tie_word_embeddings=True)),
        (
            "qwen4_moe_text",
            dict(norm_topk_prob=False, ngram_size=4, ple_embed_dim=48, eos_token_id=[random_ids(24)[12]]),
        ),
        ("qwen4_moe_text", dict(layer_types=["linear_attention"] * 2, ple_layer_ids=[1, 2])),
        ("lfm3", dict(use_sandwich_norm=False, use_attention_gate=False, conv_L_cache=3)),
        ("gpt_oss", dict(attention_bias=False, swiglu_alpha=1.1, intermediate_size=64, tie_word_embeddings=True)),
        ("gpt_oss", dict(hidden_size=72, intermediate_size=36)),
        ("granitemoehybrid", dict(mamba_n_groups=2, mamba_conv_bias=False)),
    ],
)
def test_optional_settings_equal_transformers(tiny, family, changes):
    assert_matches_transformers(tiny(family, **changes))


def test_lfm3_loads_under_the_names_that_transformers_and_its_adapters_use(tiny, tmp_path):
    tiny_models.reference_model(tiny("lfm3")).save_pretrained(tmp_path, save_original_format=False)
    assert_matches_transformers(tmp_path, reference=tiny("lfm3"))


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
@pytest.mark.parametrize("family", ["phi", "qwen3_5_moe_text"])
def test_kernels_match_the_torch_ops_under_other_options(tiny, float32_sdpa, family, options, kernels):
    assert_kernels_match_torch(tiny(family), kernels, random_ids(6), 3, 0.02, kv="bf16", **options)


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
        ("qwen3_5_text", "linear_conv_kernel_dim", 5),
        ("granitemoehybrid", "time_step_limit", [0.0, 0.1]),
        ("gpt_oss", "experts_per_token", 3),
        ("gpt_oss", "swiglu_limit", 0.0),
        ("gpt_oss", "hidden_act", "gelu"),
        ("gpt_oss, MXFP4", "intermediate_size", 80),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text, E2B", "vocab_size_per_layer_input", 16),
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


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_text, E2B", "qwen3_5_moe_text", "granitemoehybrid"])
def test_a_long_prompt_is_chunked_and_equals_transformers(tiny, family):
    assert_matches_transformers(tiny(family), 1102, 1100)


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


_TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_QWEN_TOWER = dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=2, out_hidden_size=64)
_MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN_VL_EXPERTS = FAMILIES["qwen3_moe"] | dict(rope_parameters=_MROPE, mlp_only_layers=[0])
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma3_text"], _TOWER | dict(image_size=32, patch_size=2)),
    "gemma4": (FAMILIES["gemma4_text"], _TOWER | dict(position_embedding_size=16, num_key_value_heads=2, head_dim=16)),
    "gemma4_unified": (FAMILIES["gemma4_unified_text"], dict(mm_embed_dim=32, output_proj_dims=32)),
    "mistral3": (FAMILIES["ministral3"] | dict(model_type="ministral3"), _TOWER | dict(head_dim=16)),
    "qwen3_vl": (FAMILIES["qwen3"] | dict(rope_parameters=_MROPE), _QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
    "qwen3_vl_moe": (_QWEN_VL_EXPERTS, _QWEN_TOWER | dict(deepstack_visual_indexes=[0])),
    "idefics3": (FAMILIES["llama"] | dict(model_type="llama"), _TOWER | dict(image_size=32, patch_size=8)),
    "smolvlm": (FAMILIES["llama"] | dict(model_type="llama"), _TOWER | dict(image_size=32, patch_size=8)),
    "qwen3_5": (FAMILIES["qwen3_5_text"], _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_text_part_of_a_multimodal_folder_runs(tmp_path, model_type):
    text, vision = json.loads(json.dumps(MULTIMODAL[model_type]))
    config = AutoConfig.for_model(model_type, text_config=text | dict(pad_token_id=0), vision_config=vision)
    model, ids = tiny_models.randomize(AutoModelForImageTextToText.from_config(config)), random_ids(12)
    model.save_pretrained(tmp_path)
    expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].detach()
    assert relative_error(orbitquant.load(tmp_path, **EXACT).logits(ids, prefill=4), expected) < 1e-4
    assert relative_error(orbitquant.load(tmp_path, recipe="w8").logits(ids), expected) < 0.2

    # Training tools save the text model's config alone, and leave the towers' tensors in the folder.
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    config.text_config.save_pretrained(tmp_path)
    assert relative_error(orbitquant.load(tmp_path, **EXACT).logits(ids), expected) < 1e-4


def test_experts_load_fused_or_one_by_one(tiny, tmp_path):
    tiny_models.reference_model(tiny("qwen3_moe")).save_pretrained(tmp_path, save_original_format=False)
    assert_matches_transformers(tmp_path, reference=tiny("qwen3_moe"))


def test_every_real_config_has_native_kernels(shared):
    for path in (shared / "data/configs").glob("*.json"):
        assert missing_kernels(describe(json.loads(path.read_text())), None) == [], path.name


@pytest.mark.parametrize("calibration", ["quick", "full"])
@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3_5_moe_text", {}),
        ("qwen4_moe_text", {}),
        ("granitemoehybrid", {}),
        ("gemma4_text, E2B", {}),
        ("gemma4_text, experts", {}),
        ("gpt_oss", {}),
        ("gpt_oss, MXFP4", dict(num_experts_per_tok=6)),  # With fewer, a few near ties would decide the errors.
        ("qwen3_moe", dict(num_experts=200, num_experts_per_tok=1, num_hidden_layers=1)),  # Some get no token.
    ],
)
def test_calibration_does_no_harm_and_verify_passes(tiny, cli, tmp_path, device, family, changes, calibration):
    source, ids = tiny(family, spread=0.05, tokenizer=True, **changes), random_ids(60)
    flags = "--output", tmp_path / "out", "--calibration", calibration, "--device", device
    assert cli("quantize", "--model", source, *flags)[0] == 0
    expected, plain = reference_logits(source, ids), orbitquant.load(source, calibration="none", device=device)
    errors = [relative_error(each.logits(ids), expected) for each in (orbitquant.load(tmp_path / "out"), plain)]
    assert errors[0] < 1.25 * errors[1]
    if calibration == "quick":
        (text := tmp_path / "text.txt").write_text("The river rises in the hills and reaches the sea. " * 8)
        assert cli("verify", "--model", tmp_path / "out", "--text-file", text, "--device", device)[0] == 0


def test_a_key_norm_with_weights_64_times_the_median_does_not_ruin_the_int8_cache(tiny, tmp_path):
    def add_outliers(tensors):
        """The query norm shrinks alike, so the model's logits stay as they were."""
        for name, weight in tensors.items():
            if name.endswith(("k_norm.weight", "q_norm.weight")):
                weight[[3, 19]] *= 64 if "k_norm" in name else 1 / 64

    plain, ids = tiny("qwen3"), random_ids(80)
    outlying = edited_copy(plain, tmp_path / "outlying", tensors=add_outliers)
    expected = reference_logits(outlying, ids)
    errors = [
        relative_error(
            orbitquant.load(folder, recipe="none", kv="int8", device="cpu").logits(ids, prefill=70), expected
        )
        for folder in (plain, outlying)
    ]
    assert errors[1] < min(0.03, 1.2 * errors[0])
