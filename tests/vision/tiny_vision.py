"""Tiny random models that see, each with a tokenizer, a chat template and the settings of its image processor."""

import io
import json
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.folders import BOS, EOS, byte_tokenizer
from tests.tiny_models import FAMILIES, randomize

FIRST_IMAGE_TOKEN = 259  # The id of a model's placeholder, which its other special tokens follow.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass(frozen=True)
class Seeing:
    """How to build one model."""

    text: dict
    vision: dict
    preprocessing: dict
    marker: str
    tokens: list  # The first is the placeholder.
    whole: dict = field(default_factory=dict)  # Further settings at the top of its config.


def _text(family, **changes):
    return FAMILIES[family] | dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=0) | changes


def _qwen(text, **vision):
    return Seeing(
        text,
        dict(depth=2, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=4, out_hidden_size=64)
        | dict(num_position_embeddings=16, **vision),
        dict(patch_size=4, size=dict(shortest_edge=16 * 16, longest_edge=64 * 64), image_mean=[0.5, 0.4, 0.3]),
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    )


def _gemma4(text, vision):
    preprocessing = dict(patch_size=2, pooling_kernel_size=3, max_soft_tokens=70)
    return Seeing(text, vision, preprocessing, "<|image|>", ["<|image|>", "<|image>", "<image|>"])


_ENCODER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
_GEMMA4_ENCODER = _ENCODER | dict(patch_size=2, num_key_value_heads=1, head_dim=16, position_embedding_size=256)
_QWEN3_VL_ROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[6, 5, 5], mrope_interleaved=True)
_QWEN3_5_ROPE = _QWEN3_VL_ROPE | dict(mrope_section=[3, 3, 2], partial_rotary_factor=0.5)
_QWEN3_VL = dict(num_hidden_layers=3, tie_word_embeddings=False, rope_parameters=_QWEN3_VL_ROPE)
_SMOLVLM = Seeing(
    _text("llama", model_type="llama"),
    _ENCODER | dict(image_size=16),
    dict(size=dict(longest_edge=32), max_image_size=dict(longest_edge=16)),
    "<image>",
    ["<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))],
    dict(scale_factor=2, pad_token_id=0),
)
# By the model_type, and after a comma the variant.
SEEING = {
    "qwen3_vl": _qwen(_text("qwen3", **_QWEN3_VL), deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(_text("qwen3_moe", **_QWEN3_VL), deepstack_visual_indexes=[1]),
    "qwen3_5": _qwen(_text("qwen3_5_text", rope_parameters=_QWEN3_5_ROPE)),
    "qwen3_5_moe": _qwen(_text("qwen3_5_moe_text", rope_parameters=_QWEN3_5_ROPE)),
    "qwen4": _qwen(_text("qwen4_text", rope_parameters=_QWEN3_5_ROPE)),
    "qwen4_exp": _qwen(_text("qwen4_moe_text", rope_parameters=_QWEN3_5_ROPE)),
    "qwen4_moe": _qwen(_text("qwen4_moe_text", rope_parameters=_QWEN3_5_ROPE)),
    "gemma3": Seeing(
        _text("gemma3_text"),
        _ENCODER | dict(image_size=32, vision_use_head=False),
        dict(size=dict(height=32, width=32)),
        "<start_of_image>",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        dict(mm_tokens_per_image=16),
    ),
    "gemma4": _gemma4(
        _text("gemma4_text", use_bidirectional_attention="vision"), _GEMMA4_ENCODER | dict(standardize=True)
    ),
    "gemma4, E2B": _gemma4(_text("gemma4_text, E2B"), _GEMMA4_ENCODER | dict(use_clipped_linears=True)),
    "gemma4_unified": _gemma4(
        _text("gemma4_unified_text", use_bidirectional_attention="vision"),
        dict(patch_size=2, mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=70),
    ),
    "mistral3": Seeing(
        _text("ministral3", model_type="ministral3"),
        _ENCODER | dict(model_type="pixtral", head_dim=16, image_size=48),
        dict(patch_size=4, size=dict(longest_edge=48)),
        "[IMG]",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        dict(tie_word_embeddings=False),
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}


def build(folder, name):
    """Saves the whole model of this name in SEEING. It takes 4 to 70 tokens for an image."""
    seeing = SEEING[name]
    settings = dict(text_config=seeing.text, vision_config=seeing.vision, image_token_id=FIRST_IMAGE_TOKEN)
    config = AutoConfig.for_model(name.partition(",")[0], **json.loads(json.dumps(settings | seeing.whole)))
    model = randomize(AutoModelForImageTextToText.from_config(config))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("put_min", "put_max")):
            buffer.fill_(-2.0 if buffer_name.endswith("min") else 2.0)
    model.save_pretrained(folder)

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(seeing.tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", seeing.marker)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(seeing.preprocessing))
    return folder


def seeing_folder(tmp_path_factory, name="qwen3_vl"):
    """The folder of a model in SEEING. It is built once in a process, so edit only a copy."""
    folder = tmp_path_factory.getbasetemp() / f"seeing-{name.replace(', ', '-')}"
    return folder if folder.exists() else build(folder, name)


def noise(width=40, height=24, seed=0):
    """A Pillow image of random pixels."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(width=40, height=24, seed=0):
    """The bytes of a PNG file with `noise`."""
    file = io.BytesIO()
    noise(width, height, seed).save(file, "PNG")
    return file.getvalue()
