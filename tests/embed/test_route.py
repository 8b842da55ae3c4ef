"""/v1/embeddings, through OpenAI's own client."""

import openai
import pytest
import torch
from torch.testing import assert_close

from tests.serve.conftest import client_of, serving

NAME = "org/tiny"
TEXTS = ["The longest comes first.", "Hi", "Grüße"]


@pytest.fixture(scope="module")
def client(model):
    with serving(model, max_queue=2) as url, client_of(url) as client:
        yield client


def vectors_of(response):
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return torch.tensor([item.embedding for item in response.data])


@pytest.mark.parametrize("encoding_format", ["float", openai.omit], ids=["float", "the client's base64"])
def test_the_route_gives_the_models_vectors_and_usage(client, model, encoding_format):
    response = client.embeddings.create(model=NAME, input=TEXTS, encoding_format=encoding_format)
    assert_close(vectors_of(response), model.embed(TEXTS))
    assert response.model == NAME
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(len(text.encode()) + 2 for text in TEXTS)


def test_a_string_and_the_models_own_ids_give_the_same_vector(client, model):
    [ids] = model.encode(["Hi"])
    for given in ("Hi", ids, [ids]):
        response = client.embeddings.create(model=NAME, input=given, dimensions=6)
        assert_close(vectors_of(response), model.embed(["Hi"], dimensions=6))


def test_2048_texts_are_embedded_in_turns_of_few_tokens_and_keep_their_order(client, model, monkeypatch):
    texts = [str(number) for number in range(2048)]
    expected = model.embed(texts, dimensions=2)
    embed_ids = model.embed_ids
    turn_tokens = []

    def counting(ids, dimensions):
        turn_tokens.append(sum(map(len, ids)))
        return embed_ids(ids, dimensions)

    monkeypatch.setattr(model, "embed_ids", counting)
    response = client.embeddings.create(model=NAME, input=texts, dimensions=2)
    assert_close(vectors_of(response), expected, atol=1e-3, rtol=0)
    assert len(turn_tokens) == 3 and max(turn_tokens) <= 4096


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(input=[]), "input is missing or empty"),
        (dict(input=""), "index 0 is empty"),
        (dict(input=["a", "x" * 99]), "index 1 has 101 tokens"),
        (dict(input=["a"] * 2049), "at most 2048"),
        (dict(input=["a", 1.5]), "index 1 must be a string"),
        (dict(input=[[40, 41]]), "check_embedding_ctx_length=False"),
        (dict(input="a", dimensions=33), "from 1 to 32"),
        (dict(input="a", encoding_format="int8"), "float, base64"),
        (dict(input="a", extra_body={"truncate_prompt_tokens": 5}), "truncate_prompt_tokens is not supported"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.embeddings.create(model=NAME, **fields)


def test_a_chat_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        client.chat.completions.create(model=NAME, messages=[{"role": "user", "content": "Hi"}])
