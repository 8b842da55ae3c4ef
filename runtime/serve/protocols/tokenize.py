"""vLLM's /tokenize: the ids that a completion route would give the model for the same body."""

from functools import partial

from orbitquant.errors import ContextLengthError
from orbitquant.runtime.serve.protocols.interface import Endpoint, Post, Tokenization
from orbitquant.runtime.serve.protocols.openai_format import error_body
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import FieldError, read_switch
from orbitquant.runtime.text.bodies.openai_body import read_chat_body, read_completion_body
from orbitquant.runtime.text.prompts import Prompter

_ROUTE = "/tokenize"
# A client may ask by how much a prompt is too long. But a tokenizer takes about 300 bytes of memory for each token.
MAX_TOKENS_PAST_CONTEXT = 65_536
# It also takes about 100 for each byte, even in a run of spaces that has few tokens. Prose has about 4 bytes a token.
MAX_BYTES_PER_TOKEN = 16


def _read(post: Post) -> Tokenization:
    return Tokenization(partial(_answer, post))


def _answer(post: Post, prompter: Prompter, max_length: int) -> Json:
    fields = dict(post.fields)
    adds_special_tokens = True
    if "add_special_tokens" in fields:
        adds_special_tokens = read_switch(fields, "add_special_tokens")
        del fields["add_special_tokens"]

    tokenize = _prompt_ids
    if "messages" in fields:
        body = read_chat_body(fields, Settings(), post.ignored)
    elif isinstance(fields.get("prompt"), str):
        body = read_completion_body(fields, Settings(), post.ignored)
        if not adds_special_tokens:
            tokenize = _ids_without_special_tokens
    else:
        raise FieldError("prompt", "give a string as the prompt, or messages.")

    max_tokens = max_length + MAX_TOKENS_PAST_CONTEXT
    max_bytes = max_tokens * MAX_BYTES_PER_TOKEN
    if post.size_bytes > max_bytes:
        raise ContextLengthError(f"{_ROUTE} takes up to {max_bytes:,} bytes for this model. Send less at once.")
    ids = tokenize(prompter, body, max_tokens)
    if ids is None or len(ids) > max_tokens:
        raise ContextLengthError(
            f"the prompt has more than {max_tokens:,} tokens, which is {MAX_TOKENS_PAST_CONTEXT:,} past the context. "
            "Send it in pieces."
        )
    return {"count": len(ids), "max_model_len": max_length, "tokens": ids}


def _prompt_ids(prompter: Prompter, body: Body, max_tokens: int) -> list[int] | None:
    """The prompt's ids, or None if a part of it already shows that they are too many."""
    [prompt] = body.prompts
    try:
        ids, _ = prompter.tokenize(prompt, max_tokens, "the prompt", body.settings)
    except ContextLengthError:
        return None
    return ids


def _ids_without_special_tokens(prompter: Prompter, body: Body, max_tokens: int) -> list[int] | None:
    """As `_prompt_ids`, for a text to which the tokenizer is to add nothing."""
    [prompt] = body.prompts
    tokenizer = prompter.require_tokenizer()
    text = check_text("the prompt", prompt)
    if tokenizer.surely_exceeds(text, max_tokens):
        return None
    return tokenizer.encode_rendered(text)


ENDPOINT = Endpoint(_ROUTE, _read, error_body, prompt_field="prompt")
