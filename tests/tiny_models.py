"""Random two-layer models built by Transformers, with weights so large that any mistake moves the logits."""

import json
import math
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

from benchmarks.folders import BOS, EOS, byte_tokenizer

_COMMON = dict(
    vocab_size=320,
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
)
LONGROPE = dict(
    rope_type="longrope",
    rope_theta=1e4,
    partial_rotary_factor=0.75,
    short_factor=[1 + i / 8 for i in range(12)],
    long_factor=[2.0 + i for i in range(12)],
)
MXFP4 = dict(
    quant_method="mxfp4",
    modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=256.0, mscale=1.0, mscale_all_dim=1.0)
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_GRANITE = dict(
    embedding_multiplier=3.0,
    residual_multiplier=0.4,
    attention_multiplier=0.1,
    logits_scaling=2.0,
    tie_word_embeddings=True,
)
_QWEN_EXPERTS = dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32)
_DELTA_NET = dict(head_dim=32, layer_types=["linear_attention", "full_attention"]) | dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=16
)
# By the model_type, and after a comma the variant.
FAMILIES = {
    "llama": _COMMON,
    "qwen3": _COMMON | dict(head_dim=32, tie_word_embeddings=True),
    "qwen2": _COMMON | dict(sliding_window=8, use_sliding_window=False),
    "smollm3": _COMMON | dict(no_rope_layers=[0, 1], tie_word_embeddings=True),
    "olmo2": _COMMON,
    "phi": _COMMON | dict(hidden_size=160, num_attention_heads=2, partial_rotary_factor=0.4),
    "phi3": _COMMON
    | dict(hidden_size=192, num_attention_heads=6, tie_word_embeddings=True)
    | dict(original_max_position_embeddings=32, rope_parameters=LONGROPE),
    "gpt2": dict(vocab_size=321, n_embd=64, n_layer=2, n_head=2, n_positions=1024),
    "gemma4_text": _COMMON
    | dict(head_dim=16, global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True, sliding_window=8)
    | dict(layer_types=["sliding_attention", "full_attention"], hidden_size_per_layer_input=0)
    | dict(final_logit_softcapping=30.0),
    "mistral": _COMMON | dict(sliding_window=8),
    "ministral3": _COMMON
    | dict(head_dim=32, rope_parameters=_YARN | dict(llama_4_scaling_beta=0.5, original_max_position_embeddings=8)),
    "gemma3_text": _COMMON
    | dict(head_dim=32, sliding_window=8, query_pre_attn_scalar=64, layer_types=_SLIDING_THEN_FULL),
    "granite": _COMMON | _GRANITE,
    "granitemoe": _COMMON | _GRANITE | dict(intermediate_size=40, num_local_experts=6, num_experts_per_tok=2),
    "granitemoehybrid": _COMMON
    | _GRANITE
    | dict(intermediate_size=32, num_local_experts=4, num_experts_per_tok=2, shared_intermediate_size=48)
    | dict(mamba_n_heads=4, mamba_d_state=32, mamba_chunk_size=16, layer_types=["mamba", "attention"]),
    "qwen3_moe": _COMMON | _QWEN_EXPERTS | dict(head_dim=32, norm_topk_prob=True),
    "qwen3_5_text": _COMMON | _DELTA_NET,
    "qwen3_5_moe_text": _COMMON | _DELTA_NET | _QWEN_EXPERTS | dict(shared_expert_intermediate_size=48),
    "gemma4_unified_text": _COMMON
    | dict(head_dim=16, global_head_dim=32, sliding_window=8, layer_types=_SLIDING_THEN_FULL),
}
FAMILIES["qwen4_text"] = FAMILIES["qwen3_5_text"] | dict(
    hc_lowrank=24,
    output_gate_type="sigmoid",
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=32,
    indexer_budget=8,
    indexer_compress_ratio=4,
)
FAMILIES["qwen4_moe_text"] = (
    FAMILIES["qwen4_text"]
    | _QWEN_EXPERTS
    | dict(
        shared_expert_intermediate_size=48,
        ple_layer_ids=[1],
        heads_per_ngram=2,
        ngram_vocab_size_base=200,
        split_ngram_parts=4,
    )
)
del FAMILIES["qwen4_moe_text"]["intermediate_size"]
FAMILIES["lfm3"] = _COMMON | dict(
    head_dim=16, sliding_window=8, num_hidden_layers=3, layer_types=["conv", *_SLIDING_THEN_FULL]
)
FAMILIES["gpt_oss"] = _COMMON | dict(
    head_dim=16,
    intermediate_size=96,
    num_local_experts=6,
    num_experts_per_tok=2,
    sliding_window=8,
    swiglu_limit=2.0,  # So that many values are clamped.
    rope_parameters=dict(
        rope_type="yarn", rope_theta=1.5e5, factor=32.0, original_max_position_embeddings=64, truncate=False
    ),
)
FAMILIES["gpt_oss, MXFP4"] = FAMILIES["gpt_oss"]
FAMILIES["gemma4_text, E2B"] = FAMILIES["gemma4_text"] | dict(
    num_hidden_layers=5,
    layer_types=["sliding_attention", *_SLIDING_THEN_FULL * 2],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=16,
    vocab_size_per_layer_input=320,
)
FAMILIES["gemma4_text, experts"] = FAMILIES["gemma4_text"] | dict(
    enable_moe_block=True, num_experts=6, top_k_experts=3, moe_intermediate_size=32
)


def randomize(model, spread=0.2):
    """Values are exact in bfloat16, so every back end starts from the same numbers."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = spread * torch.randn(tensor.shape, generator=generator)
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        centre = -2 if name.endswith("A_log") else 1  # So that a recurrent state remembers many tokens.
        tensor.copy_((values * (0.2 / spread) + centre if is_gain else values).bfloat16())
    return model.eval()


def build(folder, family, *, spread=0.2, tokenizer=False, **changes):
    settings = FAMILIES[family] | dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None) | changes
    config = AutoConfig.for_model(family.partition(",")[0], **json.loads(json.dumps(settings)))
    randomize(AutoModelForCausalLM.from_config(config), spread).save_pretrained(folder)
    if family.endswith("MXFP4"):
        _put_experts_in_mxfp4(Path(folder), spread)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def _put_experts_in_mxfp4(folder, spread):
    """Replaces gpt-oss's experts by random codes and scales, under the names and in the shapes of the published ones."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    exponent = 127 + round(math.log2(spread / 3))
    for name in [name for name in sorted(tensors) if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(exponent - 2, exponent + 2, groups, generator=generator).byte()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | dict(quantization_config=MXFP4)))


def with_stable_ties(model):
    """Has any indexer of Transformers prefer the earlier of two equal blocks. By default it takes either."""
    for module in {sys.modules[type(part).__module__] for part in model.modules()}:
        if hasattr(module, "select_topk_indices"):
            module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)
    return model


def reference_model(folder):
    options = dict(dtype=torch.float32, attn_implementation="eager")
    if json.loads(Path(folder, "config.json").read_text()).get("quantization_config") == MXFP4:
        options["quantization_config"] = Mxfp4Config(dequantize=True)
        return AutoModelForCausalLM.from_pretrained(folder, **options).float()
    return with_stable_ties(AutoModelForCausalLM.from_pretrained(folder, **options))


@torch.no_grad()
def reference_logits(folder, ids):
    """Transformers in float32, over the whole sequence and without a cache."""
    return reference_model(folder)(torch.tensor([list(ids)]), use_cache=False).logits[0]


def random_ids(count, seed=0):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def edited_copy(folder, target, *, config=None, tensors=None):
    """`config` and `tensors` change their dict in place."""
    shutil.copytree(folder, target)
    if config:
        config(settings := json.loads((target / "config.json").read_text()))
        (target / "config.json").write_text(json.dumps(settings))
    if tensors:
        tensors(stored := {name: t.clone() for name, t in load_file(target / "model.safetensors").items()})
        (target / "model.safetensors").unlink()
        save_file(stored, target / "model.safetensors", {"format": "pt"})
    return target
