"""vLLM's /tokenize: the ids that a completion route would give the model for the same body."""

from dataclasses import replace
from functools import partial

from orbitquant.runtime.serve.counting import bounded_ids, prompt_ids
from orbitquant.runtime.serve.protocols.interface import Endpoint, Post, Tokenization
from orbitquant.runtime.serve.protocols.openai_format import error_body
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import FieldError, read_switch
from orbitquant.runtime.text.bodies.openai_body import read_chat_body, read_completion_body
from orbitquant.runtime.text.prompts import Prompter

MAX_TOKENS_PAST_CONTEXT = 65_536  # Fewer than for a count, since the answer holds every id.


def _read(post: Post) -> Tokenization:
    fields = dict(post.fields)
    adds_special_tokens = True
    if "add_special_tokens" in fields:
        adds_special_tokens = read_switch(fields, "add_special_tokens")
        del fields["add_special_tokens"]

    tokenize = prompt_ids
    if "messages" in fields:
        body = read_chat_body(fields, post.defaults, post.ignored)
    elif isinstance(fields.get("prompt"), str):
        body = read_completion_body(fields, replace(post.defaults, think=None, reasoning_effort=None), post.ignored)
        if not adds_special_tokens:
            tokenize = _ids_without_special_tokens
    else:
        raise FieldError("prompt", "give a string as the prompt, or messages.")

    def answer(prompter: Prompter, max_length: int) -> Json:
        max_tokens = max_length + MAX_TOKENS_PAST_CONTEXT
        ids = bounded_ids(partial(tokenize, prompter, body, max_tokens), max_tokens, post.size_bytes)
        return {"count": len(ids), "max_model_len": max_length, "tokens": ids}

    return Tokenization(answer)


def _ids_without_special_tokens(prompter: Prompter, body: Body, max_tokens: int) -> list[int] | None:
    """As `prompt_ids`, for a text to which the tokenizer is to add nothing."""
    [prompt] = body.prompts
    tokenizer = prompter.require_tokenizer()
    text = check_text("the prompt", prompt)
    if tokenizer.surely_exceeds(text, max_tokens):
        return None
    return tokenizer.encode_rendered(text)


ENDPOINT = Endpoint("/tokenize", _read, error_body, prompt_field="prompt")
