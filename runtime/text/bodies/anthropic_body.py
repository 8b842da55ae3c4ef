"""Reads the body of a request to Anthropic's Messages API.

Unknown fields are added to `ignored`. `model`, `stream` and `metadata` are left to the caller.
"""

from dataclasses import replace

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import MAX_COUNT, check_choice, check_stop_strings
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.anthropic_messages import read_conversation, read_system
from orbitquant.runtime.text.bodies.anthropic_tools import Tools
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import (
    FieldError,
    IgnoredFields,
    blaming_field,
    in_our_ranges,
    read_integer,
    read_settings,
    refuse_stored_history,
    without_nulls,
)

# These are read as on the chat route. Anthropic has only the first three.
_SETTING_KEYS = (
    *("temperature", "top_k", "top_p"),
    *("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed", "ignore_eos", "cache_salt"),
)
_OWN_KEYS = (
    *("model", "stream", "metadata", "system", "messages", "max_tokens", "stop_sequences"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format"),
)
# Hints, and wishes about how Anthropic runs and bills a request.
_BOOKKEEPING = ("cache_control", "context_management", "inference_geo", "safeguards", "service_tier", "speed")
# Each field asks for work of Anthropic's servers, and has the reason and the way out that its refusal gives.
_REFUSED = {
    "compaction": "this server writes no summaries of its own. Ask for one in a user's message.",
    "container": "this server runs no code. Leave it out.",
    "mcp_servers": "this server calls no other. Call their tools from the client.",
}
_KNOWN_KEYS = frozenset({*_SETTING_KEYS, *_OWN_KEYS, *_BOOKKEEPING, *_REFUSED})
_THINKING_TYPES = ("enabled", "adaptive", "between_tools", "disabled")
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
# The least budgets of thinking tokens that stand for these efforts.
_MEDIUM_BUDGET = 4096
_HIGH_BUDGET = 16_384


def read_messages_body(fields: Json, defaults: Settings, ignored: IgnoredFields) -> Body:
    """Reads the body of a message to create, or of one whose tokens are to be counted."""
    refuse_stored_history(fields)
    for key, reason in _REFUSED.items():
        if fields.get(key):
            raise FieldError(key, f"{key} is not supported: {reason}")
    ignored.add_unknown(fields, _KNOWN_KEYS)

    with blaming_field("tools"):
        tools = Tools(fields.get("tools", []), ignored)
    with blaming_field("system"):
        messages = read_system(fields.get("system", ""))
    with blaming_field("messages"):
        messages += read_conversation(fields.get("messages"), tools)
        messages = _without_empty_prefill(messages)

    settings = _read_sampling(fields, defaults)
    settings = _with_tools(fields, settings, tools)
    settings = _with_output_config(fields, settings, ignored)
    settings = replace(settings, continue_final_message=_is_prefill(messages[-1]))
    return Body([messages], settings)


def _is_prefill(final_message: Json) -> bool:
    """Whether a chat's last message is the beginning of the reply."""
    return final_message["role"] == "assistant" and "tool_calls" not in final_message


def _without_empty_prefill(messages: list[Json]) -> list[Json]:
    if messages and _is_prefill(messages[-1]) and not messages[-1]["content"]:
        messages = messages[:-1]
    if not messages:
        raise InputError("messages has nothing to answer. Add a user's message.")
    return messages


def _read_sampling(fields: Json, defaults: Settings) -> Settings:
    """The sampling settings, the stop strings and the limit of tokens."""
    given = {key: fields[key] for key in _SETTING_KEYS if key in fields}
    settings = read_settings(in_our_ranges(given), defaults, Offered.SERVER)
    if "stop_sequences" in fields:
        with blaming_field("stop_sequences"):
            settings = replace(settings, stop=check_stop_strings("stop_sequences", fields["stop_sequences"]))
    limit = read_integer(fields, "max_tokens", 0, MAX_COUNT)
    if limit is None:
        return settings
    # A limit of 0 asks only that the prompt be cached. The prefill draws one token all the same.
    return replace(settings, max_new_tokens=max(limit, 1))


def _with_tools(fields: Json, settings: Settings, tools: Tools) -> Settings:
    with blaming_field("tool_choice"):
        choice = tools.choose(fields.get("tool_choice", {"type": "auto"}))
    with blaming_field("tools"):
        settings = replace(settings, tools=tools.callable_tools() or None)
    with blaming_field("tool_choice"):
        return replace(settings, **choice)


def _with_output_config(fields: Json, settings: Settings, ignored: IgnoredFields) -> Settings:
    """Adds whether and how hard the model thinks, and any schema for its answer."""
    flags_effort = None if settings.reasoning_effort == "none" else settings.reasoning_effort
    # Unlike OpenAI's clients, Anthropic's expect no thinking unless it is asked for.
    thinks = bool(flags_effort) if settings.think is None else settings.think
    effort = flags_effort or "medium"
    if "thinking" in fields:
        thinks = _read_thinking(fields["thinking"])
        effort = _effort_of_budget(fields["thinking"].get("budget_tokens")) or effort
    with blaming_field("output_config"):
        config = fields.get("output_config", {})
        if not isinstance(config, dict):
            raise InputError("output_config must be an object with an effort or a format.")
        config = without_nulls(config)
        ignored.add_unknown(config, ("effort", "format"), "output_config.")

        if "effort" in config:
            effort = config["effort"]
            check_choice("the effort of output_config", effort, _EFFORTS)
        # With an effort among the keywords, a model that cannot think just answers.
        keywords = {"reasoning_effort": effort if thinks else "none"}
        settings = replace(settings, think=thinks, reasoning_effort=None, template_kwargs=keywords)

        answer_format = config.get("format", fields.get("output_format"))  # The latter is the field's older name.
        if answer_format is None:
            return settings
        return replace(settings, json_schema=_read_schema(answer_format))


def _read_thinking(given: object) -> bool:
    """Whether the model is to think. The thinking is returned whatever `display` says."""
    kind = given.get("type") if isinstance(given, dict) else None
    with blaming_field("thinking"):
        check_choice("the type of thinking", kind, _THINKING_TYPES)
    return kind != "disabled"


def _effort_of_budget(tokens: object) -> str | None:
    """The effort that a budget of thinking tokens hints at, or None if there is no such number."""
    if not isinstance(tokens, int):
        return None
    if tokens < _MEDIUM_BUDGET:
        return "low"
    return "medium" if tokens < _HIGH_BUDGET else "high"


def _read_schema(given: object) -> Json:
    if not isinstance(given, dict) or given.get("type") != "json_schema" or not isinstance(given.get("schema"), dict):
        raise InputError('the format of output_config must be {"type": "json_schema", "schema": {...}}.')
    return dict(given["schema"])
