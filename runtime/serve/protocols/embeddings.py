"""OpenAI's embeddings: texts in, and a vector for each out."""

from functools import partial

from torch import Tensor

from orbitquant.runtime.embed.body import EMBEDDINGS_ROUTE, EmbeddingBody, read_embedding_body
from orbitquant.runtime.serve.protocols.interface import EmbeddingRequest, Endpoint, Post
from orbitquant.runtime.serve.protocols.openai_format import error_body
from orbitquant.runtime.support.structure_checks import Json


def _read(post: Post) -> EmbeddingRequest:
    body = read_embedding_body(post.fields, post.ignored)
    return EmbeddingRequest(body.inputs, body.dimensions, partial(_answer, post.model_name, body))


def _answer(model_name: str, body: EmbeddingBody, vectors: Tensor, tokens: int) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": vector}
        for index, vector in enumerate(body.written(vectors))
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": model_name, "usage": usage}


ENDPOINT = Endpoint(EMBEDDINGS_ROUTE, _read, error_body, prompt_field="input")
