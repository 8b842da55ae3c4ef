"""What Qwen4's config may say, and the uses in which its n-grams must follow the right tokens."""

import pytest

import orbitquant
from benchmarks.models import SHAPES
from orbitquant import InputError
from orbitquant.runtime.engine.disk.writer import finish_writes
from orbitquant.runtime.families import describe
from tests.tiny_models import FAMILIES, random_ids, reference_logits

DENSE = FAMILIES["qwen4_text"] | dict(model_type="qwen4_text")
WITH_EXPERTS = FAMILIES["qwen4_moe_text"] | dict(model_type="qwen4_moe_text", eos_token_id=2)


@pytest.mark.parametrize(
    "settings, key, value",
    [
        (DENSE, "ple_layer_ids", [1]),
        (DENSE, "num_experts", 8),
        (DENSE, "is_causal", False),
        (DENSE, "per_layer_config", {"1": {"head_dim": 64}}),
        (DENSE, "attention_bias", True),
        (DENSE, "hidden_act", "gelu"),
        (DENSE, "hc_count", 17),
        (DENSE, "hc_lowrank", 0),
        (DENSE, "linear_conv_kernel_dim", 5),
        (WITH_EXPERTS, "mlp_only_layers", [0]),
        (WITH_EXPERTS, "ple_conv_kernel_size", 1),
        (WITH_EXPERTS, "ngram_size", 17),
        (WITH_EXPERTS, "ngram_vocab_size_base", 1 << 40),
        (WITH_EXPERTS, "make_ngram_vocab_size_divisible_by", 0),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, key, value):
    with pytest.raises(InputError, match=f"has {key} = "):
        describe(settings | {key: value})


@pytest.mark.parametrize(
    "changes, is_read",
    [
        (dict(mtp_num_hidden_layers=1, mtp=dict(layer_types=["full_attention"])), True),
        (dict(mtp_num_hidden_layers=1, mtp=dict(layer_types=["linear_attention"])), False),
        (dict(mtp=dict(mtp_use_hidden_state_from_layer=1)), False),
        (dict(num_mtp_layers=0), False),
    ],
)
def test_an_mtp_layer_of_another_kind_is_left_unread(changes, is_read):
    assert (describe(WITH_EXPERTS | changes).draft_head is not None) == is_read


def test_a_real_table_has_the_rows_of_the_published_one():
    settings = SHAPES["qwen4-35b-a3b-part"] | dict(num_experts=8, ngram_vocab_size_base=20_000_000)
    [table] = describe(settings).ngram_tables
    assert table.rows == 128 * 2_500_012


def test_each_branch_of_guidance_has_its_own_ngrams(tiny):
    folder = tiny("qwen4_moe_text", tokenizer=True)
    prompts = random_ids(9), random_ids(1, seed=1)
    model = orbitquant.load(folder, recipe="none", backend="torch", dtype="fp32", device="cpu")
    ask = dict(negative_prompt=prompts[1], cfg_scale=3, temperature=0, max_new_tokens=6, ignore_eos=True)
    tokens = model.generate(prompts[0], **ask).token_ids
    wanted, unwanted = (reference_logits(folder, prompt + tokens[:-1])[-len(tokens) :] for prompt in prompts)
    mixed = unwanted + 3 * (wanted - unwanted)
    assert tokens == mixed[:, : model.prompter.tokenizer.size].argmax(dim=1).tolist()


def test_a_prompt_from_the_disk_cache_goes_on_with_the_same_tokens(tiny, device, empty_cache):
    def reply():
        model = orbitquant.load(tiny("qwen4_moe_text", tokenizer=True), calibration="none", device=device, disk_cache=1)
        result = model.generate(random_ids(400), seed=1, max_new_tokens=6, ignore_eos=True)
        model.close()
        finish_writes()
        return result

    first = reply()
    second = reply()
    assert second.cached_tokens > 300 and second.token_ids == first.token_ids
