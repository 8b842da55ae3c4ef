"""Vectors are those of Transformers' hidden states, pooled as the folder's files say."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import orbitquant
from orbitquant.runtime.embed.pooling import Pool
from tests.embed import embedders
from tests.embed.embedders import normalized, reference_states, write, write_modules

TEXTS = ["A text that the settings in tokenizer.json would cut.", "Hi", "Grüße", "A middling text."]
LONG_TEXT = "More than one prefill chunk. " * 20
POOLINGS = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "lasttoken": lambda states: states[-1],
}


def mean_vectors(folder, texts):
    return normalized(states.mean(0) for states in reference_states(folder, texts))


def add_dense(folder, inputs):
    """Puts a Dense module to 8 numbers between Pooling and Normalize, and returns what it computes."""
    weight = torch.randn(8, inputs, generator=torch.Generator().manual_seed(0)) / inputs
    bias = torch.linspace(-0.1, 0.1, 8)
    write_modules(folder, "Dense", "Normalize")
    config = {"in_features": inputs, "out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    write(folder, "2_Dense/config.json", config)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return lambda vector: torch.tanh(weight @ vector + bias)


def test_texts_in_one_call_get_the_vectors_that_each_has_alone(model, bert):
    vectors = model.embed(TEXTS)
    assert (vectors.dtype, vectors.shape, model.width) == (torch.float32, (4, 32), 32)
    assert_close(vectors, mean_vectors(bert, TEXTS))
    assert_close(model.embed(TEXTS * 70), vectors.repeat(70, 1))
    vectors += 1  # It is an ordinary tensor, although the network runs in inference mode.


def test_threads_may_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        vectors = list(pool.map(lambda text: model.embed([text])[0], TEXTS))
    assert_close(torch.stack(vectors), model.embed(TEXTS))


@pytest.mark.parametrize(
    ("model_type", "changes", "positions"),
    [
        ("roberta", {}, 78),
        ("gemma3_text", dict(use_bidirectional_attention=True, num_key_value_heads=1, head_dim=16), 80),
    ],
)
def test_another_encoder_takes_a_text_that_fills_its_positions(tmp_path, model_type, changes, positions):
    folder = embedders.encoder(tmp_path, model_type, **changes)
    (folder / "sentence_bert_config.json").unlink()
    model = orbitquant.load(folder)
    texts = ["x" * (positions - 2), "short"]
    assert model.max_length == positions
    assert_close(model.embed(texts), mean_vectors(folder, texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("skipped", [0, 4])
def test_pooling_in_chunks_gives_that_of_the_whole_text(skipped):
    states = torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
    pool = Pool([*POOLINGS, "weightedmean"], 9, skipped)
    for begin in range(0, 9, 3):
        pool.add(begin, states[begin : begin + 3])
    weights = torch.arange(1.0, 10)[skipped:]
    expected = [pooling(states[skipped:]) for pooling in POOLINGS.values()]
    assert_close(pool.vector(), torch.cat([*expected, weights @ states[skipped:] / weights.sum()]))


def test_the_prompt_lower_casing_pooling_and_dense_are_the_folders(editable):
    write(editable, "config_sentence_transformers.json", {"prompts": {"q": "Q: "}, "default_prompt_name": "q"})
    write(editable, "sentence_bert_config.json", {"do_lower_case": True})
    write(editable, "1_Pooling/config.json", {"pooling_mode": ["mean", "max"], "include_prompt": False})
    dense = add_dense(editable, 64)
    [states] = reference_states(editable, ["q: hello"])
    own = states[len("^q: ") :]
    assert_close(orbitquant.load(editable).embed(["HELLO"]), normalized([dense(torch.cat([own.mean(0), own.amax(0)]))]))


def test_fewer_dimensions_are_normalized_again_only_if_the_model_normalizes(model, editable):
    assert_close(model.embed(TEXTS, dimensions=5), normalized(model.embed(TEXTS)[:, :5]))
    write_modules(editable)
    write(editable, "config_sentence_transformers.json", {"truncate_dim": 5})
    [states] = reference_states(editable, ["Hi"])
    assert_close(orbitquant.load(editable).embed(["Hi"])[0], states.mean(0)[:5])


def test_loading_is_quiet_and_leaves_the_global_generator_alone(editable, capfd):
    tensors = load_file(editable / "model.safetensors")
    kept = {f"bert.{name}": tensor.clone() for name, tensor in tensors.items() if "pooler" not in name}
    save_file(kept | {"cls.predictions.bias": torch.zeros(320)}, editable / "model.safetensors")
    state = torch.get_rng_state()
    capfd.readouterr()
    orbitquant.load(editable)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_decoder_without_a_head_matches_transformers(qwen):
    texts = [LONG_TEXT, "Hi"]
    model = orbitquant.load(qwen, recipe="none", backend="torch", dtype="fp32")
    expected = normalized(states[-1] for states in reference_states(qwen, texts))
    assert_close(model.embed(texts), expected, atol=1e-4, rtol=0)


def test_a_decoder_keeps_its_modules_through_the_cache_and_quantize(qwen, hub, tmp_path, cli):
    source = shutil.copytree(qwen, tmp_path / "source")
    dense = add_dense(source, 64)
    hub.publish("org/qwen", source)
    texts = [LONG_TEXT, *TEXTS]
    flags = dict(calibration="none", device="cpu", threads=1)
    model = orbitquant.load("org/qwen", **flags)
    vectors = model.embed(texts)
    expected = normalized(dense(states[-1]) for states in reference_states(source, texts))
    assert model.entry.recipe == "w8"
    assert (vectors * expected).sum(1).min() > 0.99
    assert_close(model.embed(texts[2:3]), vectors[2:3])

    shutil.rmtree(tmp_path / "downloads")
    hub.asked.clear()
    assert torch.equal(orbitquant.load("org/qwen", **flags).embed(texts), vectors)
    assert hub.asked == []

    output = tmp_path / "quantized"
    status, _, _ = cli("quantize", "--model", source, "--output", output, "--recipe", "w8", "--calibration", "none")
    shutil.rmtree(source)
    assert status == 0
    assert torch.equal(orbitquant.load(output, **flags).embed(texts), vectors)
