"""OpenAI's completions: raw prompts in, and their continuations out."""

from collections import Counter
from dataclasses import replace

from orbitquant.runtime.serve.protocols.interface import ApiRequest, Endpoint, Post
from orbitquant.runtime.serve.protocols.openai_format import ChoicesWriter, error_body, read_request
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.openai_body import COMPLETIONS_ROUTE, read_completion_body
from orbitquant.runtime.text.replies.reply import Delta

_DEFAULT_MAX_TOKENS = 16  # As OpenAI has it.


class CompletionWriter(ChoicesWriter):
    """Writes each choice as plain text."""

    ID_PREFIX = "cmpl"
    ANSWER_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, model_name: str, body: Body, *, include_usage: bool) -> None:
        super().__init__(model_name, body, include_usage=include_usage)
        self._next_offset = Counter[int]()  # By choice: the character at which its next token begins.

    def whole_content(self, whole: Delta) -> Json:
        return {"text": whole.text}

    def chunk_content(self, choice: int, delta: Delta) -> Json:
        return {"text": delta.text}

    def logprobs(self, choice: int, entries: list[Json]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._next_offset[choice])
            if entry.get("is_in_text", True):
                self._next_offset[choice] += _count_characters(entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_likeliest_by_text(entry) for entry in entries],
            "text_offset": offsets,
        }


def _likeliest_by_text(entry: Json) -> dict[str, float] | None:
    """The log-probabilities of a token's alternatives and of itself. Of two with one text, the likelier counts."""
    if entry["logprob"] is None:  # A prompt's first token has none.
        return None
    likeliest: dict[str, float] = {}
    for candidate in (*entry["top_logprobs"], entry):
        likeliest.setdefault(candidate["token"], candidate["logprob"])
    return likeliest


def _count_characters(utf8: list[int]) -> int:
    """Counts the characters that begin in these bytes. A byte 10xxxxxx continues one."""
    return sum(byte >> 6 != 0b10 for byte in utf8)


def _read(post: Post) -> ApiRequest:
    max_tokens = post.defaults.max_new_tokens or _DEFAULT_MAX_TOKENS
    # Only a chat can be told to think.
    defaults = replace(post.defaults, max_new_tokens=max_tokens, think=None, reasoning_effort=None)
    body = read_completion_body(post.fields, defaults, post.ignored)
    return read_request(post, body, CompletionWriter)


ENDPOINT = Endpoint(COMPLETIONS_ROUTE, _read, error_body, prompt_field="prompt")
