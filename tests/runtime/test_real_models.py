"""Small real models from the hub."""

import json

import pytest
import torch

import orbitquant
from orbitquant.runtime.store.sources import open_folder
from orbitquant.runtime.text.tokens.streaming import Detokenizer
from orbitquant.runtime.verify.metrics import divergences
from tests.backends import relative_error
from tests.tiny_models import reference_model

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("hub")]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def model():
    return orbitquant.load(SMOLLM, kv="int8")


@pytest.fixture(scope="module")
def exact():
    return orbitquant.load(SMOLLM, recipe="none", backend="torch", dtype="fp32", device="cpu")


def test_float32_equals_transformers_in_logits_and_sampled_tokens(exact):
    reference, prompt = reference_model(open_folder(SMOLLM).path), exact.prompter.encode(QUESTION, 100).ids
    settings = dict(temperature=1.2, top_k=40, top_p=0.95, max_new_tokens=16)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(5)
        ids = reference.generate(torch.tensor([prompt]), do_sample=True, **settings)
        assert relative_error(exact.logits(ids[0], prefill=len(prompt)), reference(ids).logits[0]) < 1e-4
    expected = [token for token in ids[0, len(prompt) :].tolist() if token not in exact.prompter.end_ids(chat=True)]
    assert exact.generate(QUESTION, seed=5, draw="torch", **settings).token_ids == expected


def test_the_quantized_model_answers(model):
    result = model.generate(QUESTION, temperature=0)
    assert "Paris" in result.text and (result.finish_reason, result.fallbacks) == ("stop", [])


def test_the_default_is_closer_to_the_source_than_llama_cpp_iq4_nl(model, exact, shared):
    ids = model.prompter.tokenizer.encode((shared / "data/wikitext-2-valid-excerpt.txt").read_text()[:9000])[:512]
    assert divergences(exact.logits(ids, prefill=512), model.logits(ids)).mean() < 0.075


def test_partial_characters_are_held_back(model):
    detokenizer, ids = Detokenizer(model.prompter.tokenizer), model.prompter.tokenizer.encode("🦩歌")
    assert len(ids) == 5 and list(filter(None, map(detokenizer.push, ids))) == ["🦩", "歌"]


def test_a_stop_string_across_tokens(model):
    settings = dict(temperature=0, stop=["G, H"])
    assert model.generate("A, B, C, D, E, F,", **settings).text == " "
    assert list(model.stream("A, B, C, D, E, F,", **settings)) == [" "]


def test_gpt2_passes_verify_with_w8(cli, tmp_path):
    (text := tmp_path / "text.txt").write_text(
        "The river rises in the hills and reaches the sea after ninety miles. " * 3
    )
    status, out, _ = cli(
        "verify", "--model", GPT2, "--recipe", "w8", "--text-file", text, "--max-length", 300, "--json"
    )
    assert status == 0 and json.loads(out)["text"]["mean_kl"] < 0.01


def test_gpt2_writes_sensible_text_in_four_bits():
    result = orbitquant.load(GPT2, kv="int8").generate("Monday, Tuesday, Wednesday,", temperature=0, max_new_tokens=3)
    assert result.text.startswith(" Thursday") and result.fallbacks == []
