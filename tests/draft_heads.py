"""Tiny models with an MTP layer or an assistant, and the drafts that Transformers makes with them."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.tiny_models import FAMILIES, edited_copy, randomize, reference_model

# From Transformers' names within MtpModel to those of Qwen's checkpoints.
_MTP_NAMES = {
    "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.e_proj.": "mtp.fc_embedding.",
    "layers.0.h_proj.": "mtp.fc_hidden.",
    "layers.0.hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.",
    "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
    "layers.0.post_norm.": "mtp.norm.",
    "layers.0.mtp_block.": "mtp.layers.0.",
}


def mtp_model(model):
    """A random MTP layer for a model of Transformers. It is the same each time."""
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = [model.config.layer_types[-1]]
    mtp = MtpModel(model, 1)
    randomize(mtp.layers)
    return mtp.eval()


def with_mtp(folder, target, change=None):
    """A copy of a model's folder that has the layer of `mtp_model`. `change` may edit all its tensors in place."""
    layer = mtp_model(reference_model(folder)).state_dict()

    def add_layer(tensors):
        for theirs, ours in _MTP_NAMES.items():
            tensors |= {name.replace(theirs, ours): each for name, each in layer.items() if name.startswith(theirs)}
        if change:
            change(tensors)

    return edited_copy(folder, target, config=lambda config: config.update(mtp_num_hidden_layers=1), tensors=add_layer)


def build_assistant(folder, family, **changes):
    """An assistant for the tiny model of a Gemma 4 family."""
    text_type = family.partition(",")[0]
    text = FAMILIES[family] | dict(
        model_type=text_type,
        hidden_size=32,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=3,
        use_double_wide_mlp=False,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
    )
    settings = dict(text_config=text, backbone_hidden_size=64, num_centroids=20, centroid_intermediate_top_k=5)
    config = AutoConfig.for_model(
        text_type.replace("_text", "_assistant"), **json.loads(json.dumps(settings | changes))
    )
    assistant = randomize(AutoModelForCausalLM.from_config(config))
    if assistant.masked_embedding:
        order = torch.randperm(config.text_config.vocab_size, generator=torch.Generator().manual_seed(0))
        assistant.masked_embedding.token_ordering.copy_(order)
    assistant.save_pretrained(folder)
    return folder


@torch.no_grad()
def mtp_logits(folder, ids, guesses):
    """The MTP layer's logits after the ids, and then after each of the guesses: [1 + guesses, vocabulary]."""
    model = reference_model(folder)
    mtp = mtp_model(model)
    streams = []  # With hyper-connections, the layer takes all streams, from before their last merge.
    for owner in (model.get_decoder(), mtp.layers[0]):
        if hasattr(owner, "hyper_connection_mixer"):
            owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: streams.append(given[0]))
    hidden = model.get_decoder()(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
    cache = MtpCache(config=model.config.get_mtp_config())
    logits = []
    position = 1
    for tokens in (ids[1:], *([guess] for guess in guesses)):
        positions = torch.arange(position, position + len(tokens))[None]
        hidden = streams[-1][:, -len(tokens) :] if streams else hidden
        hidden = mtp.forward_layer(0, hidden, positions, cache, input_ids=torch.tensor([tokens]))[:, -1:]
        logits.append(model.lm_head(hidden)[0, 0])
        position += len(tokens)
    return torch.stack(logits)


@torch.no_grad()
def assistant_logits(folder, assistant_folder, ids, guesses):
    """Like `mtp_logits`, for an assistant."""
    model = reference_model(folder)
    assistant = reference_model(assistant_folder)
    outputs = model(torch.tensor([ids[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    hidden = outputs.hidden_states[-1][:, -1:]
    logits = []
    for token in (ids[-1], *guesses):
        embedded = model.get_input_embeddings()(torch.tensor([[token]]))
        guessed = assistant(
            inputs_embeds=torch.cat([embedded, hidden], dim=-1),
            position_ids=torch.tensor([[len(ids) - 1]]),
            shared_kv_states=outputs.shared_kv_states,
        )
        hidden = guessed.last_hidden_state
        logits.append(guessed.logits[0, 0])
    return torch.stack(logits)
