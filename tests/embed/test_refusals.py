"""Whatever would get a wrong vector is refused in one line."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import orbitquant
from orbitquant import InputError, NumericalError
from orbitquant.errors import ContextLengthError
from orbitquant.runtime.families.embedders import describe_embedder
from tests.embed.embedders import MAX_LENGTH, write, write_modules
from tests.tiny_models import edited_copy


def test_an_overlong_text_is_refused_by_its_index(model):
    longest = "x" * (MAX_LENGTH - 2)
    assert len(model.encode([longest])[0]) == model.max_length == MAX_LENGTH
    with pytest.raises(ContextLengthError, match="index 300 has 65 tokens, but this model takes at most 64"):
        model.embed(["a"] * 300 + [longest + "x"])
    with pytest.raises(ContextLengthError, match="index 1 has 1000000 characters"):
        model.embed(["a", "x" * 10**6])


def test_max_length_only_lowers_the_limit(bert):
    assert orbitquant.load(bert, max_length=10).max_length == 10
    assert orbitquant.load(bert, max_length=8192).max_length == MAX_LENGTH


def test_no_texts_give_no_vectors(model):
    assert model.embed([]).shape == (0, model.width)


@pytest.mark.parametrize(
    ("texts", "dimensions", "cause"),
    [
        ("one text", None, "Put a single one in a list"),
        (["a", ""], None, "index 1 is empty"),
        (["a", None], None, "index 1 must be a string"),
        (["\ud800"], None, "index 0 holds bytes that are not UTF-8"),
        ([[9906, 1917]], None, r"not this model's, which have the form \[1, \.\.\., 2\]"),
        ([[1, 320, 2]], None, "index 0 holds the id 320"),
        (["a"], 33, "dimensions is 33; it must be a whole number from 1 to 32"),
        (["a"], 0, "dimensions is 0"),
    ],
)
def test_bad_input_is_named(model, texts, dimensions, cause):
    with pytest.raises(InputError, match=cause):
        model.embed(texts, dimensions=dimensions)


def test_ids_are_refused_if_the_tokenizer_leaves_no_sure_mark_on_them(editable):
    described = json.loads((editable / "tokenizer.json").read_text())
    described["post_processor"]["single"].pop()
    write(editable, "tokenizer.json", described)
    with pytest.raises(InputError, match=r"cannot tell from another's.*check_embedding_ctx_length=False"):
        orbitquant.load(editable).embed([[1, 40, 41]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", [{"path": "", "type": "custom_st.Transformer"}], "the module custom_st.Transformer"),
        ("modules.json", [{"path": "", "type": "sentence_transformers.models.Transformer"}], "no Pooling"),
        ("modules.json", [{"path": "../other", "type": "sentence_transformers.models.Transformer"}], "'../other'"),
        ("modules.json", {"path": ""}, "no list of modules"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling/config.json, pooling_mode is 'median'"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_bert_config.json", {"max_seq_length": "256"}, "max_seq_length is '256'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "no such prompt"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "'bert' is not supported"),
    ],
)
def test_a_setting_that_is_not_obeyed_is_refused_by_name(editable, name, content, cause):
    write(editable, name, content)
    with pytest.raises(InputError, match=cause):
        orbitquant.load(editable)


def test_an_unknown_module_and_a_pickle_are_refused(editable):
    write_modules(editable, "LayerNorm")
    with pytest.raises(InputError, match=r"the module sentence_transformers\.models\.LayerNorm"):
        orbitquant.load(editable)
    write_modules(editable, "Dense")
    write(editable, "2_Dense/config.json", {"in_features": 32, "out_features": 8})
    torch.save({}, editable / "2_Dense/pytorch_model.bin")
    with pytest.raises(InputError, match=r"2_Dense has no model\.safetensors"):
        orbitquant.load(editable)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bert", {"num_hidden_layers": 2}, "lacks the tensor encoder.layer.1"),
        ("bert", {"intermediate_size": 40}, "has another shape"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "own code is never run"),
        ("bert", {"model_type": "t5"}, "'t5' is not supported"),
        ("qwen", {"is_causal": False}, "is_causal"),
        ("qwen", {"architectures": ["Qwen3BiModel"]}, "Qwen3BiModel"),
    ],
)
def test_a_config_that_describes_another_network_is_refused(request, tmp_path, family, changes, cause):
    folder = edited_copy(request.getfixturevalue(family), tmp_path / "model", config=lambda it: it.update(changes))
    with pytest.raises(InputError, match=cause):
        orbitquant.load(folder)


def test_damaged_weights_give_no_vector(editable):
    tensors = {name: tensor.clone() for name, tensor in load_file(editable / "model.safetensors").items()}
    tensors["embeddings.LayerNorm.bias"][0] = torch.nan
    save_file(tensors, editable / "model.safetensors")
    with pytest.raises(NumericalError):
        orbitquant.load(editable).embed(["a"])


def test_a_closed_model_says_so(bert):
    with orbitquant.load(bert) as model:
        pass
    with pytest.raises(InputError, match="was closed"):
        model.embed(["a"])


def test_a_model_of_the_other_kind_is_refused_before_its_weights_are_downloaded(bert, tiny, hub, refusal, tmp_path):
    hub.publish("org/bert", bert)
    hub.publish("org/chat", tiny(tokenizer=True))
    lines = tmp_path / "in.jsonl"
    lines.write_text('{"input": "Hi"}')
    assert "is an embedding model" in refusal("generate", "--model", "org/bert", "--prompt", "Hi")
    assert "is an embedding model" in refusal("chat", "--model", "org/bert")
    batch = "batch", "--input", lines, "--output", tmp_path / "out"
    assert "is not an embedding model" in refusal(*batch, "--model", "org/chat")
    assert not any("safetensors" in path for path in hub.asked)


def test_loaded_models_refuse_the_other_kinds_methods(model, tiny):
    with pytest.raises(InputError, match="is an embedding model"):
        model.generate("Hi")
    with pytest.raises(InputError, match="is not an embedding model"):
        orbitquant.load(tiny(tokenizer=True), calibration="none").embed(["Hi"])


def test_an_encoder_is_pulled_but_not_quantized(bert, hub, cli, refusal, tmp_path):
    hub.publish("org/bert", bert)
    assert "is ready" in cli("pull", "org/bert")[2]
    assert "org/bert" in cli("list")[1]
    assert "always runs unquantized" in refusal("quantize", "--model", bert, "--output", tmp_path / "out")


def test_a_decoder_without_a_final_norm_is_refused(tiny):
    settings = json.loads((tiny("qwen4_text") / "config.json").read_text())
    with pytest.raises(InputError, match=r"qwen4_text.*no final norm"):
        describe_embedder(settings)
