"""Reads the body of OpenAI's Responses API, by way of the chat completion that asks for the same.

So both routes give the model the same prompt, and take the same further fields, such as `seed` and `top_k`.
"""

from dataclasses import dataclass, replace

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice, check_text
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.body import Body
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields, blaming_field, read_switch, without_nulls
from orbitquant.runtime.text.bodies.openai_body import read_chat_body
from orbitquant.runtime.text.bodies.responses_input import read_input
from orbitquant.runtime.text.bodies.responses_tools import ClientTool, ToolList

_CONVERTED_KEYS = ("input", "instructions", "tools", "tool_choice", "text", "reasoning")
# These change nothing here. Even under truncation "auto", an overlong prompt is refused rather than cut.
_IDLE_KEYS = ("background", "client_metadata", "include", "max_tool_calls", "stream_options", "truncation")
_CHAT_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
_LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True)
class ResponsesBody:
    """What a body asks the model for, and the tools whose calls its client expects."""

    body: Body
    tools: dict[str, ClientTool]  # By the name that the model sees.


def read_responses_body(fields: Json, defaults: Settings, ignored: IgnoredFields) -> ResponsesBody:
    """Reads the body of a request for a response. `model` and `stream` are left to the caller."""
    _refuse_unsupported(fields)
    tools = ToolList(fields.get("tools", []), ignored)

    chat = {key: value for key, value in fields.items() if key not in (*_CONVERTED_KEYS, *_IDLE_KEYS)}
    chat["messages"] = _read_instructions(fields) + read_input(fields.get("input"))
    if tools.chat_tools:  # They go straight into the settings, since a chat completion takes no custom tools.
        with blaming_field("tools"):
            defaults = replace(defaults, tools=tools.chat_tools)
    if "tool_choice" in fields:
        chat["tool_choice"] = tools.chat_choice(fields["tool_choice"])

    text = _read_object(fields, "text", ("format", "verbosity"), ignored)
    if "format" in text:
        with blaming_field("text.format"):
            chat["response_format"] = _chat_response_format(text["format"])
    reasoning = _read_object(fields, "reasoning", ("effort", "summary", "generate_summary"), ignored)
    if "effort" in reasoning:
        chat["reasoning_effort"] = reasoning["effort"]

    try:
        body = read_chat_body(chat, defaults, ignored)
    except FieldError as error:
        raise FieldError(_CHAT_NAMES.get(error.field, error.field), str(error)) from None
    if body.choices > 1:
        raise FieldError("n", "a response has only one choice. Leave n out, or use /v1/chat/completions.")
    return ResponsesBody(body, tools.by_prompt_name)


def _refuse_unsupported(fields: Json) -> None:
    if read_switch(fields, "background"):
        raise FieldError("background", "this server keeps no responses to fetch later. Leave background out.")
    if "messages" in fields:
        raise FieldError("messages", "this route takes its messages as input. Rename the field.")

    included = fields.get("include", [])
    if not isinstance(included, list):
        raise FieldError("include", "include must be a list of strings.")
    if _LOGPROBS in included or fields.get("top_logprobs") or fields.get("logprobs"):
        raise FieldError("top_logprobs", "this route gives no log-probabilities. Ask /v1/chat/completions for them.")


def _read_instructions(fields: Json) -> list[Json]:
    """The system message, if the request has instructions."""
    with blaming_field("instructions"):
        instructions = check_text("instructions", fields.get("instructions", ""))
    if not instructions:
        return []
    return [{"role": "system", "content": instructions}]


def _read_object(fields: Json, key: str, known: tuple[str, ...], ignored: IgnoredFields) -> Json:
    """A field that holds further fields. One that is left out is empty."""
    given = fields.get(key, {})
    if not isinstance(given, dict):
        raise FieldError(key, f"{key} must be an object, with keys such as {known[0]}.")
    ignored.add_unknown(given, known, f"{key}.")
    return without_nulls(given)


def _chat_response_format(given: object) -> Json:
    """The format of the answer, whose schema chat nests one level deeper."""
    if not isinstance(given, dict):
        raise InputError('text.format must be an object, such as {"type": "json_object"}.')
    check_choice("text.format.type", given.get("type"), ("text", "json_object", "json_schema"))
    if given["type"] != "json_schema":
        return given
    if not isinstance(given.get("schema"), dict):
        raise InputError('text.format must have its schema beside the type, as "schema": {...}.')
    return {"type": "json_schema", "json_schema": {key: value for key, value in given.items() if key != "type"}}
