"""Tiny random embedding models with the files of sentence-transformers, and their vectors by Transformers alone."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.folders import BOS, EOS, byte_tokenizer
from tests.tiny_models import FAMILIES, randomize

MAX_LENGTH = 64
ENCODER = dict(
    vocab_size=320,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=80,
)


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def write_modules(folder, *later, package="sentence_transformers.models"):
    """Lists Transformer, Pooling, and then the modules of these class names."""
    modules = [{"path": "", "type": f"{package}.Transformer"}]
    for position, name in enumerate(["Pooling", *later], 1):
        modules.append({"path": f"{position}_{name}", "type": f"{package}.{name}"})
    write(folder, "modules.json", modules)


def _build(folder, model_type, settings, pooling_switch, max_length):
    config = AutoConfig.for_model(model_type, **settings | dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=1))
    model = AutoModel.from_config(config)
    with torch.no_grad():
        randomize(model).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    specials = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    # The file of all-MiniLM-L6-v2 has such settings too, and obeying them would cut texts in silence.
    tokenizer.backend_tokenizer.enable_truncation(16)
    tokenizer.backend_tokenizer.enable_padding(length=16)
    tokenizer.save_pretrained(folder)
    write_modules(folder, "Normalize")
    write(folder, "1_Pooling/config.json", {pooling_switch: True})
    write(folder, "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
    return folder


def encoder(folder, model_type="bert", **changes):
    """An encoder with mean pooling."""
    return _build(folder, model_type, ENCODER | changes, "pooling_mode_mean_tokens", MAX_LENGTH)


def decoder(folder):
    """A Qwen3 that pools its last token. It has no head, although its config says that the head is not tied."""
    settings = FAMILIES["qwen3"] | dict(tie_word_embeddings=False)
    return _build(folder, "qwen3", settings, "pooling_mode_lasttoken", 1024)


@torch.no_grad()
def reference_states(folder, texts):
    """Each text's hidden states [tokens, width], computed alone and in float32."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([tokenizer(text)["input_ids"]])).last_hidden_state[0] for text in texts]


def normalized(vectors):
    return torch.nn.functional.normalize(torch.stack(list(vectors)))
