"""Log-probabilities, biases and OpenAI's penalties, against the model's own logits."""

from collections import Counter

import pytest
import torch

from orbitquant import InputError
from tests.text.chats import load

PROMPT = [1, 40, 41, 42]


@pytest.fixture(scope="module")
def model(tiny, device):
    return load(tiny(tokenizer=True), device=device, full_head=False)


def logits_of(model, result):
    return model.logits(PROMPT + result.token_ids[:-1], prefill=len(PROMPT))[len(PROMPT) - 1 :]


@pytest.mark.parametrize("settings", [{}, dict(regex="[a-c]{12}"), dict(logit_bias={50: 9}, presence_penalty=1)])
def test_logprobs_are_the_full_heads_before_any_filter(model, settings):
    ask = dict(seed=1, temperature=0.5, top_k=2, max_new_tokens=12, ignore_eos=True) | settings
    result = model.generate(PROMPT, logprobs=3, **ask)
    assert result.token_ids == model.generate(PROMPT, **ask).token_ids == [entry["id"] for entry in result.logprobs]
    for entry, expected in zip(result.logprobs, logits_of(model, result).log_softmax(1), strict=True):
        assert entry["logprob"] == pytest.approx(float(expected[entry["id"]]), abs=1e-4)
        assert [each["id"] for each in entry["top_logprobs"]] == expected.topk(3).indices.tolist()
    assert bytes(byte for entry in result.logprobs for byte in entry["bytes"]).decode(errors="replace") == result.text


def test_penalties_and_biases_follow_openais_formula(model):
    biases, seen = {60: 4.0, 61: -100}, Counter()
    ask = dict(presence_penalty=-1.5, frequency_penalty=0.4, logit_bias=biases, temperature=0, ignore_eos=True)
    result = model.generate(PROMPT, max_new_tokens=40, **ask)
    for token, logits in zip(result.token_ids, logits_of(model, result), strict=True):
        changes = [biases.get(each, 0) + 1.5 * (each in seen) - 0.4 * seen[each] for each in range(259)]
        assert token == (logits[:259] + torch.tensor(changes)).argmax()
        seen[token] += 1
    assert max(seen.values()) > 1


@pytest.mark.parametrize(
    "settings, cause", [(dict(logit_bias={320: 1}), "end at 319"), (dict(logit_bias={"a": 1}), "token ids")]
)
def test_mistakes_are_refused(model, settings, cause):
    with pytest.raises(InputError, match=cause):
        model.generate(PROMPT, **settings)
