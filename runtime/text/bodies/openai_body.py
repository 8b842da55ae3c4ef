"""Reads the bodies of OpenAI's two completion routes, for the server and for OpenAI's batch lines.

Unknown fields are added to `ignored`. `model` and the fields for streaming are left to the caller.
"""

import reprlib
from dataclasses import replace
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import EFFORTS, MAX_LOGPROBS, PromptInput, Settings
from orbitquant.runtime.support.structure_checks import Json, check_json_object
from orbitquant.runtime.text.bodies.body import MAX_CHOICES, Body
from orbitquant.runtime.text.bodies.dialects import UNSUPPORTED_FIELDS, in_our_names, refuse_unsupported
from orbitquant.runtime.text.bodies.fields import (
    FieldError,
    IgnoredFields,
    blaming_field,
    in_our_ranges,
    read_integer,
    read_settings,
    read_switch,
    read_token_limit,
    refuse_stored_history,
    setting_keys,
    without_nulls,
)
from orbitquant.runtime.text.bodies.openai_messages import read_messages

CHAT_ROUTE = "/v1/chat/completions"
COMPLETIONS_ROUTE = "/v1/completions"
USER_KEYS = ("user", "safety_identifier")  # OpenAI's older and newer name for whom a request is made for.

_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict")
_NO_LIMIT = -1
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message")
_COMMON_KEYS = (
    *("model", "stream", "stream_options", "n", "logprobs", "response_format", "structured_outputs"),
    *_LIMIT_KEYS,
    *USER_KEYS,
    *(key for key in setting_keys(Offered.SERVER) if key not in _TOOL_KEYS),
)
_TEMPLATE_KEYS = ("chat_template_kwargs", "reasoning_effort", "add_generation_prompt")
_CHAT_KEYS = frozenset({"messages", "top_logprobs", *_TOOL_KEYS, *_TEMPLATE_KEYS, *_COMMON_KEYS})
_COMPLETION_KEYS = frozenset({"prompt", "echo", *_COMMON_KEYS})
_BOOKKEEPING = frozenset(
    {"metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# Some chat templates show the model what a function returns, under one of the last two keys.
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "response", "return")
_VLLM_FORMATS = {"json": "json_schema", "regex": "regex", "grammar": "grammar"}
_UNSUPPORTED_VLLM_FORMATS = (
    *("choice", "json_object", "structural_tag"),
    *("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"),
)


def read_chat_body(body: Json, defaults: Settings, ignored: IgnoredFields) -> Body:
    """Reads the body of a chat completion."""
    fields = _supported_fields(body, _CHAT_KEYS, ignored, adds_special_tokens=False)
    messages = read_messages(fields.get("messages"), ignored)
    choices = _read_choices(fields, prompt_count=1)
    limit = _read_limit(fields, defaults.max_new_tokens)
    if isinstance(fields.get("tools"), list):
        _refuse_custom_tools(fields["tools"])
        fields["tools"] = [_without_unknown_keys(tool, ignored) for tool in fields["tools"]]

    settings = replace(defaults, max_new_tokens=limit, logprobs=_read_chat_logprobs(fields))
    settings = read_settings(in_our_ranges(fields), settings, Offered.SERVER)
    settings = _with_answer_format(fields, settings, defaults, ignored)
    settings = _with_template_keywords(fields, settings)
    return Body([messages], settings, choices)


def read_completion_body(body: Json, defaults: Settings, ignored: IgnoredFields) -> Body:
    """Reads the body of a completion of raw prompts."""
    fields = _supported_fields(body, _COMPLETION_KEYS, ignored, adds_special_tokens=True)
    prompts = _read_prompts(fields)
    choices = _read_choices(fields, len(prompts))
    echo = read_switch(fields, "echo")
    only_echoes = echo and type(fields.get("max_tokens")) is int and fields["max_tokens"] == 0
    # Settings take no limit of 0. The 1 in its place is never used.
    limit = 1 if only_echoes else _read_limit(fields, defaults.max_new_tokens)

    settings = replace(defaults, max_new_tokens=limit, logprobs=_read_completion_logprobs(fields))
    settings = read_settings(in_our_ranges(fields), settings, Offered.SERVER)
    settings = _with_answer_format(fields, settings, defaults, ignored)
    return Body(prompts, settings, choices, echo, generates=not only_echoes)


def _supported_fields(
    body: Json, supported: frozenset[str], ignored: IgnoredFields, *, adds_special_tokens: bool
) -> Json:
    """The fields that a route takes, under our names. Each of the others is either refused or ignored."""
    refuse_stored_history(body)
    fields = in_our_names(body)
    # vLLM's switch may only confirm what the route does anyway, which is also vLLM's default.
    if fields.get("add_special_tokens") is adds_special_tokens:
        del fields["add_special_tokens"]
    refuse_unsupported(fields, supported)
    ignored.add_unknown(fields, supported | _BOOKKEEPING | UNSUPPORTED_FIELDS)
    return {key: value for key, value in fields.items() if key in supported}


def _read_prompts(fields: Json) -> list[PromptInput]:
    given: Any = fields.get("prompt")
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(_is_prompt, given)):
        return given
    raise FieldError("prompt", "prompt must be a string or a list of token ids, or a list of those.")


def _is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return all(type(token) is int for token in value)
    return isinstance(value, str)


def _read_choices(fields: Json, prompt_count: int) -> int:
    """The number of choices for each prompt."""
    choices = read_integer(fields, "n", 1, MAX_CHOICES) or 1
    if choices * prompt_count > MAX_CHOICES:
        raise FieldError("prompt", f"the prompts, times n, are more than {MAX_CHOICES}. Send several requests.")
    return choices


def _read_limit(fields: Json, default: int | None) -> int | None:
    """The most tokens to generate. A limit of -1 is none, so it gives way to one under another name."""
    given = [key for key in _LIMIT_KEYS if key in fields]
    limiting = [key for key in given if fields[key] != _NO_LIMIT]
    if given and not limiting:
        return None
    return read_token_limit(fields, limiting, default)


def _refuse_custom_tools(tools: list[Any]) -> None:
    """Refuses a custom tool, since its calls would come back in the form of a function's."""
    for tool in tools:
        if isinstance(tool, dict) and tool.get("type") == "custom" and isinstance(tool.get("custom"), dict):
            name = reprlib.repr(tool["custom"].get("name"))
            raise FieldError("tools", f"the tool {name} is a custom tool. Make it a function, or use /v1/responses.")


def _without_unknown_keys(tool: Any, ignored: IgnoredFields) -> Any:
    """A tool with only its known keys, since templates print it whole. A malformed one is left for Settings to refuse."""
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return tool
    ignored.add_unknown(tool, ("type", "function"), "tools[].")
    ignored.add_unknown(tool["function"], _FUNCTION_KEYS, "tools[].function.")
    known = {key: value for key, value in tool.items() if key in ("type", "function")}
    known["function"] = {key: value for key, value in tool["function"].items() if key in _FUNCTION_KEYS}
    return known


def _read_chat_logprobs(fields: Json) -> int | None:
    """The number of alternatives to list for each token, or None for no log-probabilities at all."""
    alternatives = read_integer(fields, "top_logprobs", 0, MAX_LOGPROBS)
    if read_switch(fields, "logprobs"):
        return alternatives or 0
    if alternatives:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true. Add that.")
    return None


def _read_completion_logprobs(fields: Json) -> int | None:
    """As for a chat, but here `logprobs` is itself the number of alternatives."""
    if fields.get("logprobs") is False:
        return None
    return read_integer(fields, "logprobs", 0, MAX_LOGPROBS)


def _with_answer_format(fields: Json, settings: Settings, defaults: Settings, ignored: IgnoredFields) -> Settings:
    """Adds the schema, regex or grammar that OpenAI's or vLLM's field for it gives."""
    readers = {"response_format": _read_response_format, "structured_outputs": _read_structured_outputs}
    for key, read in readers.items():
        if key not in fields:
            continue
        with blaming_field(key):
            changes = read(fields[key], ignored)
            for name in changes:
                if getattr(settings, name) is not getattr(defaults, name):
                    raise InputError(f"{key} and {name} exclude each other. Keep one of them.")
            settings = replace(settings, **changes)
    return settings


def _read_response_format(given: Any, ignored: IgnoredFields) -> Json:
    """The settings that OpenAI's field asks for. Its schema is strict only if it says so."""
    kind = given.get("type") if isinstance(given, dict) else None
    check_choice("the type of response_format", kind, ("text", "json_object", "json_schema"))
    ignored.add_unknown(given, ("type", "json_schema", "schema", "strict"), "response_format.")
    if kind == "text":
        return {}

    # llama.cpp's clients put the schema beside the type.
    holder = given
    if kind == "json_schema" and isinstance(given.get("json_schema"), dict):
        holder = given["json_schema"]
        ignored.add_unknown(holder, ("name", "description", "schema", "strict"), "response_format.json_schema.")
    schema = holder.get("schema")
    if kind == "json_object" and not schema:
        return {"json_schema": {"type": "object"}}
    if schema is None:
        raise InputError('response_format must have "json_schema": {"name": ..., "schema": {...}}.')
    is_strict = read_switch(holder, "strict") or read_switch(given, "strict")
    return {"json_schema": schema, "strict_schema": is_strict}


def _read_structured_outputs(given: Any, ignored: IgnoredFields) -> Json:
    """The settings that vLLM's field asks for."""
    if not isinstance(given, dict):
        raise InputError("structured_outputs must be an object with json, regex or grammar.")
    for key in _UNSUPPORTED_VLLM_FORMATS:
        if given.get(key):
            raise InputError(f"structured_outputs has {key}, which is not supported. Give json, regex or grammar.")
    ignored.add_unknown(given, (*_VLLM_FORMATS, *_UNSUPPORTED_VLLM_FORMATS), "structured_outputs.")
    return {_VLLM_FORMATS[key]: value for key, value in without_nulls(given).items() if key in _VLLM_FORMATS}


def _with_template_keywords(fields: Json, settings: Settings) -> Settings:
    """Adds the keywords for the chat template. Even an empty set keeps a reply's thinking apart from its answer."""
    keywords: Json = {}
    if "chat_template_kwargs" in fields:
        with blaming_field("chat_template_kwargs"):
            check_json_object("chat_template_kwargs", fields["chat_template_kwargs"])
        keywords |= fields["chat_template_kwargs"]
    if "add_generation_prompt" in fields:
        keywords["add_generation_prompt"] = read_switch(fields, "add_generation_prompt")
    if "reasoning_effort" in fields:
        effort = fields["reasoning_effort"]
        with blaming_field("reasoning_effort"):
            check_choice("reasoning_effort", effort, EFFORTS)
        keywords = {"reasoning_effort": effort} | keywords
        settings = replace(settings, think=effort != "none", reasoning_effort=None)
    return replace(settings, template_kwargs=keywords)
