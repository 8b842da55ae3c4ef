"""Random two-layer models built by Transformers, with weights so large that any mistake moves the logits."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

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
}


def randomize(model, spread=0.2):
    """Values are exact in bfloat16, so every back end starts from the same numbers."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = spread * torch.randn(tensor.shape, generator=generator)
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        tensor.copy_((values * (0.2 / spread) + 1 if is_gain else values).bfloat16())
    return model.eval()


def build(folder, family, *, spread=0.2, tokenizer=False, **changes):
    settings = FAMILIES[family] | dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=None) | changes
    config = AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    randomize(AutoModelForCausalLM.from_config(config), spread).save_pretrained(folder)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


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
