"""Tokenizes a prompt that may be longer than the context, within limits that bound the tokenizer's memory."""

import math
from collections.abc import Callable

from orbitquant.errors import ContextLengthError
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.prompts import Prompter

# A client may ask by how much a prompt is too long. But a tokenizer takes about 300 bytes of memory for each token.
MAX_COUNTED_PAST_CONTEXT = 262_144
# It also takes about 100 for each byte, even in a run of spaces that has few tokens. Prose has about 4 bytes a token.
MAX_BYTES_PER_TOKEN = 16


def count_tokens(prompter: Prompter, max_length: int, body: Body, body_bytes: int) -> int:
    """The number of tokens that the model would get for a body's prompt."""
    max_tokens = max_length + MAX_COUNTED_PAST_CONTEXT
    return len(bounded_ids(lambda: prompt_ids(prompter, body, max_tokens), max_tokens, body_bytes))


def bounded_ids(tokenize: Callable[[], list[int] | None], max_tokens: int, body_bytes: int) -> list[int]:
    """Calls `tokenize`, which may give None for too many ids. Raises ContextLengthError beyond `max_tokens`."""
    max_bytes = max_tokens * MAX_BYTES_PER_TOKEN
    if body_bytes > max_bytes:
        message = f"this route takes up to {max_bytes:,} bytes for this model. Send less at once."
        raise ContextLengthError(message, limit=max_tokens)
    ids = tokenize()
    if ids is None or len(ids) > max_tokens:
        message = f"the prompt has more than {max_tokens:,} tokens, which is far past the context. Send it in pieces."
        raise ContextLengthError(message, limit=max_tokens)
    return ids


def prompt_ids(prompter: Prompter, body: Body, max_tokens: int) -> list[int] | None:
    """The prompt's ids, or None if a part of it already shows that they are too many."""
    [prompt] = body.prompts
    half = math.ceil(max_tokens / 2)  # The prompter reads up to twice the limit that it is given.
    try:
        return prompter.tokenize(prompt, half, "the prompt", body.settings).ids
    except ContextLengthError:
        return None
