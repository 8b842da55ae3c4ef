"""OpenAI's formats: a request's body in; answers, stream chunks and errors out."""

import reprlib
import secrets
import time
from dataclasses import dataclass, field

from orbitquant.runtime.support.checks import MAX_COUNT
from orbitquant.runtime.support.options import Prompt, Settings
from orbitquant.runtime.text.fields import FieldError, check_keys, parse_request, read_switch
from orbitquant.runtime.text.openai_body import Json, read_body
from orbitquant.runtime.text.reply import Result

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions. A chat reply has no limit of its own.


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
    fields = parse_request(body, "the body")
    check_model(fields.get("model", model), model)
    prompt, settings = read_body(fields, Settings(max_new_tokens=MAX_COUNT if chat else _COMPLETION_TOKENS), chat=chat)
    stream, options = read_switch(fields, "stream"), fields.get("stream_options", {})
    if not isinstance(options, dict):
        raise FieldError("stream_options", 'stream_options must be an object, such as {"include_usage": true}.')
    check_keys(options, ("include_usage", "include_obfuscation"))
    return ApiRequest(model, chat, prompt, settings, stream, read_switch(options, "include_usage"))
