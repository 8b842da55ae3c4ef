"""The protocols that the server speaks, with a module for each. The rest of the server knows only `interface.py`.

To add a protocol, write a module with its `Endpoint`, and list that here.
"""

from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.protocols import (
    chat_completions,
    completions,
    embeddings,
    messages,
    openai_format,
    responses,
    tokenize,
)
from orbitquant.runtime.support.structure_checks import Json

ENDPOINTS = (
    chat_completions.ENDPOINT,
    completions.ENDPOINT,
    responses.ENDPOINT,
    responses.COUNT_ENDPOINT,
    messages.ENDPOINT,
    messages.COUNT_ENDPOINT,
    embeddings.ENDPOINT,
    tokenize.ENDPOINT,
)


def error_body(path: str, error: ApiError) -> Json:
    """Writes an error in the format of the endpoint at that path. Any other path gets OpenAI's format."""
    for endpoint in ENDPOINTS:
        if endpoint.path == path:
            return endpoint.error_body(error)
    return openai_format.error_body(error)
