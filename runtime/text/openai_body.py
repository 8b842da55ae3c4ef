"""Reads the body of an OpenAI request, for the server and for OpenAI's batch lines."""

import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice, check_integer
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import MAX_LOGPROBS, Prompt, Settings
from orbitquant.runtime.support.structure_checks import Json, check_json_object
from orbitquant.runtime.text.fields import (
    FieldError,
    check_keys,
    read_messages,
    read_settings,
    read_switch,
    read_token_limit,
    setting_keys,
    without_nulls,
)

CHAT_ROUTE, COMPLETIONS_ROUTE = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128  # The prompts of a request, times n.

_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message")
_COMMON_KEYS = (
    *("model", "stream", "stream_options", "max_tokens", "n", "logprobs", "response_format", "structured_outputs"),
    *(key for key in setting_keys(Offered.SERVER) if key not in _TOOL_KEYS),
)
_TEMPLATE_KEYS = ("chat_template_kwargs", "reasoning_effort", "add_generation_prompt")
_CHAT_KEYS = ("messages", "max_completion_tokens", "top_logprobs", *_TOOL_KEYS, *_TEMPLATE_KEYS)
_WITHOUT_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# Options that one route or both lack, each with the values that leave it off. Many clients send those by default.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VLLM_FORMATS = {"json": "json_schema", "regex": "regex", "grammar": "grammar"}
_LEAST_TOP_P = 1e-30


class Body(NamedTuple):
    prompts: list[Prompt]
    settings: Settings
    choices: int  # For each prompt.
    echo: bool
    generates: bool  # False if only the echo is wanted.


def read_body(body: Json, defaults: Settings, *, chat: bool) -> Body:
    """What a body asks for. `model` and the keys for streaming are left to the caller."""
    known = (*(_CHAT_KEYS if chat else ("prompt", "echo")), *_COMMON_KEYS)
    fields = {key: value for key, value in body.items() if key in known or not _is_ignorable(key, value)}
    check_keys(fields, known)
    prompts: list[Prompt] = [read_messages(fields.get("messages"))] if chat else _read_prompts(fields.get("prompt"))
    choices = _checked(fields, "n", lambda name, value: check_integer(name, value, 1, MAX_CHOICES)) or 1
    if choices * len(prompts) > MAX_CHOICES:
        raise FieldError("prompt", f"the prompts, times n, are more than {MAX_CHOICES}. Send several requests.")
    echo = read_switch(fields, "echo")
    generates = not (echo and type(fields.get("max_tokens")) is int and fields["max_tokens"] == 0)
    limit = (
        read_token_limit(fields, ("max_completion_tokens", "max_tokens"), defaults.max_new_tokens) if generates else 1
    )

    settings = replace(defaults, max_new_tokens=limit, logprobs=_read_logprobs(fields, chat))
    settings = read_settings(_in_our_ranges(fields), settings, Offered.SERVER)
    for key, read in (("response_format", _read_response_format), ("structured_outputs", _read_structured_outputs)):
        try:
            for name, value in read(fields[key]).items() if key in fields else ():
                if getattr(settings, name) is not getattr(defaults, name):
                    raise InputError(f"{key} and {name} exclude each other. Keep one of them.")
                settings = replace(settings, **{name: value})
        except InputError as error:
            raise FieldError(key, str(error)) from None
    return Body(prompts, _with_template_keywords(fields, settings) if chat else settings, choices, echo, generates)


def _is_ignorable(key: str, value: object) -> bool:
    return key in _WITHOUT_EFFECT or value in _NEUTRAL_VALUES.get(key, ())


def _checked(fields: Json, key: str, check: Callable[[str, Any], object]) -> Any:
    """A field's value, or None if it is left out."""
    try:
        if key in fields:
            check(key, fields[key])
    except InputError as error:
        raise FieldError(key, str(error)) from None
    return fields.get(key)


def _read_prompts(given: Any) -> list[Prompt]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise FieldError("prompt", "prompt must be a string or a list of token ids, or a list of those.")


def _read_logprobs(fields: Json, chat: bool) -> int | None:
    """The number of alternatives. A completion gives it as `logprobs`, and a chat has a switch and a number."""
    if not chat and fields.get("logprobs") is False:
        return None
    key = "top_logprobs" if chat else "logprobs"
    count: int | None = _checked(fields, key, lambda name, value: check_integer(name, value, 0, MAX_LOGPROBS))
    if not chat:
        return count
    if count and not read_switch(fields, "logprobs"):
        raise FieldError(key, "top_logprobs needs logprobs to be true. Add that.")
    return (count or 0) if read_switch(fields, "logprobs") else None


def _read_response_format(given: Any) -> Json:
    kind = given.get("type") if isinstance(given, dict) else None
    check_choice("the type of response_format", kind, ("text", "json_object", "json_schema"))
    if kind != "json_schema":  # llama.cpp's clients put a schema beside json_object.
        return {"json_schema": given.get("schema") or {"type": "object"}} if kind == "json_object" else {}
    if not isinstance(wrapper := given.get("json_schema"), dict) or wrapper.get("schema") is None:
        raise InputError('response_format must have "json_schema": {"name": ..., "schema": {...}}.')
    return {"json_schema": wrapper["schema"]}


def _read_structured_outputs(given: Any) -> Json:
    if not isinstance(given, dict) or not without_nulls(given).keys() <= _VLLM_FORMATS.keys():
        raise InputError(f"structured_outputs is {reprlib.repr(given)}; it may have json, regex or grammar.")
    return {_VLLM_FORMATS[key]: value for key, value in without_nulls(given).items()}


def _with_template_keywords(fields: Json, settings: Settings) -> Settings:
    """A chat always gets keywords, if only none, since that is what keeps its thinking apart from its answer."""
    keywords = _checked(fields, "chat_template_kwargs", check_json_object) or {}
    if "add_generation_prompt" in fields:
        keywords = keywords | {"add_generation_prompt": read_switch(fields, "add_generation_prompt")}
    if effort := _checked(fields, "reasoning_effort", lambda name, value: check_choice(name, value, _EFFORTS)):
        keywords, settings = {"reasoning_effort": effort} | keywords, replace(settings, think=effort != "none")
    return replace(settings, template_kwargs=keywords)


def _in_our_ranges(fields: Json) -> Json:
    """Maps OpenAI's values into our ranges: its seeds are signed, and its top_p may be 0, for only the best token."""
    seed, top_p = fields.get("seed"), fields.get("top_p")
    unsigned = {"seed": seed + 2**64} if isinstance(seed, int) and -(2**63) <= seed < 0 else {}
    return fields | unsigned | ({"top_p": _LEAST_TOP_P} if top_p == 0 and top_p is not False else {})
