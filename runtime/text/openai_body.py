"""Reads the body of an OpenAI request, for the server and for OpenAI's batch lines."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Prompt, Settings
from orbitquant.runtime.text.fields import (
    FieldError,
    check_keys,
    read_messages,
    read_settings,
    read_token_limit,
    setting_keys,
)

Json = dict[str, Any]

CHAT_ROUTE, COMPLETIONS_ROUTE = "/v1/chat/completions", "/v1/completions"
_COMMON_KEYS = ("model", "stream", "stream_options", "max_tokens", *setting_keys(Offered.SERVER))
_WITHOUT_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# Options that are not implemented, each with the values that leave it off. Many clients send those by default.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_LEAST_TOP_P = 1e-30


def read_body(body: Json, defaults: Settings, *, chat: bool) -> tuple[Prompt, Settings]:
    """The prompt and the settings that a body asks for. `model` and the keys for streaming are left to the caller."""
    fields = {key: value for key, value in body.items() if not _is_ignorable(key, value)}
    check_keys(fields, (*(("messages", "max_completion_tokens") if chat else ("prompt",)), *_COMMON_KEYS))
    prompt = read_messages(fields.get("messages")) if chat else _read_prompt(fields.get("prompt"))
    limit = read_token_limit(fields, ("max_completion_tokens", "max_tokens"), defaults.max_new_tokens)
    return prompt, read_settings(_in_our_ranges(fields), replace(defaults, max_new_tokens=limit), Offered.SERVER)


def _is_ignorable(key: str, value: object) -> bool:
    # It is not in the table because 0 equals False, yet asks for the chosen tokens' log-probabilities.
    if key == "logprobs":
        return value is False
    return key in _WITHOUT_EFFECT or value in _NEUTRAL_VALUES.get(key, ())


def _read_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    raise FieldError("prompt", "prompt must be one string or one list of token ids. Send a request for each prompt.")


def _in_our_ranges(fields: Json) -> Json:
    """Maps OpenAI's values into our ranges: its seeds are signed, and its top_p may be 0, for only the best token."""
    seed, top_p = fields.get("seed"), fields.get("top_p")
    unsigned = {"seed": seed + 2**64} if isinstance(seed, int) and -(2**63) <= seed < 0 else {}
    return fields | unsigned | ({"top_p": _LEAST_TOP_P} if top_p == 0 and top_p is not False else {})
