"""OpenAI's formats: a request's body in; answers, stream chunks and errors out."""

import reprlib
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_integer
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Prompt, Settings
from orbitquant.runtime.text.fields import (
    FieldError,
    check_keys,
    parse_request,
    read_messages,
    read_settings,
    read_switch,
    setting_keys,
)
from orbitquant.runtime.text.reply import Result

Json = dict[str, Any]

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
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions. A chat reply has no limit of its own.
_NO_LIMIT = 2**31 - 1
_LEAST_TOP_P = 1e-30


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ApiRequest:
    """A checked request, with the methods that format its answer."""

    model: str
    chat: bool
    prompt: Prompt
    settings: Settings
    stream: bool
    include_usage: bool
    serial: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def answer(self, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text, "refusal": None}
        content = {"message": message} if self.chat else {"text": result.text}
        return self._envelope([_choice(content, result.finish_reason)]) | {"usage": _usage(result)}

    def opening_chunks(self) -> list[Json]:
        return [self._envelope([_choice({"delta": {"role": "assistant", "content": ""}})])] if self.chat else []

    def chunk(self, text: str, finish_reason: str | None = None) -> Json:
        content = {"delta": {"content": text} if text else {}} if self.chat else {"text": text}
        return self._envelope([_choice(content, finish_reason)])

    def closing_chunks(self, result: Result) -> list[Json]:
        usage = [self._envelope([]) | {"usage": _usage(result)}] if self.include_usage else []
        return [self.chunk("", result.finish_reason), *usage]

    def _envelope(self, choices: list[Json]) -> Json:
        chat_kind = "chat.completion.chunk" if self.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if self.chat else ("cmpl", "text_completion")
        heading = {"id": f"{prefix}-{self.serial}", "object": kind, "created": self.created, "model": self.model}
        return heading | {"choices": choices} | ({"usage": None} if self.include_usage else {})


def _choice(content: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(result: Result) -> Json:
    prompt, completion = result.prompt_tokens, len(result.token_ids)
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts | {"prompt_tokens_details": {"cached_tokens": result.cached_tokens}}


def check_model(asked: object, served: str) -> None:
    if asked != served:
        message = f"the model {reprlib.repr(asked)} is not served here. Ask for {served!r}."
        raise ApiError(404, message, "model_not_found", "model")


def read_call(body: bytes, model: str, *, chat: bool) -> ApiRequest:
    fields = {key: value for key, value in parse_request(body, "the body").items() if not _is_ignorable(key, value)}
    check_keys(fields, (*(("messages", "max_completion_tokens") if chat else ("prompt",)), *_COMMON_KEYS))
    check_model(fields.get("model", model), model)
    prompt = read_messages(fields.get("messages")) if chat else _read_prompt(fields.get("prompt"))
    defaults = Settings(max_new_tokens=_read_token_limit(fields, _NO_LIMIT if chat else _COMPLETION_TOKENS))
    settings = read_settings(_in_our_ranges(fields), defaults, Offered.SERVER)

    stream, options = read_switch(fields, "stream"), fields.get("stream_options", {})
    if not isinstance(options, dict):
        raise FieldError("stream_options", 'stream_options must be an object, such as {"include_usage": true}.')
    check_keys(options, ("include_usage", "include_obfuscation"))
    return ApiRequest(model, chat, prompt, settings, stream, read_switch(options, "include_usage"))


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


def _read_token_limit(fields: Json, default: int) -> int:
    key = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
    limit: int = fields.get(key, default)
    try:
        check_integer(key, limit, 1, _NO_LIMIT)
    except InputError as error:
        raise FieldError(key, str(error)) from None
    if fields.get("max_tokens", limit) != limit:
        raise FieldError("max_tokens", "max_tokens and max_completion_tokens disagree. Give one of them.")
    return limit


def _in_our_ranges(fields: Json) -> Json:
    """Maps OpenAI's values into our ranges: its seeds are signed, and its top_p may be 0, for only the best token."""
    seed, top_p = fields.get("seed"), fields.get("top_p")
    unsigned = {"seed": seed + 2**64} if isinstance(seed, int) and -(2**63) <= seed < 0 else {}
    return fields | unsigned | ({"top_p": _LEAST_TOP_P} if top_p == 0 and top_p is not False else {})
