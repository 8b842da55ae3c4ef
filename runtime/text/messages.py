"""Checks a chat's messages, and rewrites those about tools for a chat template that would drop them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Messages
from orbitquant.runtime.support.structure_checks import MAX_SCHEMA_NESTING, Json, nests_deeper
from orbitquant.runtime.text.call_syntax import JSON_LIST, CallSyntax

# Of the wordings tried on SmolLM2-1.7B, these did best. With any milder last words it repeats its calls for ever.
_TOOL_LIST = """\
You have access to these tools:
<tools>{tools}</tools>

To use tools, your output MUST have this format, with one entry for each call:
{example}
If no tool fits, or once the results are there, answer in plain words."""
_AFTER_RESULTS = "Now answer my question in plain words, using these results."
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}


def for_template(messages: Messages) -> list[Json]:
    """Checked copies, in the form that templates expect: a call's arguments are a mapping, and a result has a name."""
    converted: list[Json] = []
    names: dict[str, str] = {}  # Of the calls so far, by their ids.
    for number, given in enumerate(messages, 1):
        if not isinstance(given, Mapping):
            raise InputError(f"message {number} must be a mapping with a role and a content.")
        if isinstance(given.get("content"), list):
            raise InputError(f"message {number} has parts, as vision or audio input does. Only a string is read.")
        message = dict(given)
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple) or message.get("role") != "assistant":
                raise InputError(f"message {number} has tool_calls; they must be a list, in an assistant's message.")
            message["tool_calls"] = [_read_call(call, f"a tool call of message {number}") for call in calls]
            message["content"] = message.get("content") or ""
            names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
        for key in ("role", "content"):
            check_text(f"the {key} of message {number}", message.get(key))
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id", "")))):
            message.setdefault("name", name)
        converted.append(message)
    return converted


def _read_call(call: Any, name: str) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f'{name} must be {{"type": "function", "function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or nests_deeper(arguments, MAX_SCHEMA_NESTING):
        raise InputError(f"the arguments of {name} must be a JSON object of at most {MAX_SCHEMA_NESTING} levels.")
    function = {"name": check_text(f"the name of {name}", function.get("name")), "arguments": arguments}
    own_id = {"id": check_text(f"the id of {name}", call["id"])} if call.get("id") else {}
    return own_id | {"type": "function", "function": function}


def with_tool_list(messages: Messages, tools: Sequence[Json], *, in_system: bool) -> Messages:
    """Describes the tools in the system message, or before the first message if the template takes none."""
    listed = json.dumps(list(tools), ensure_ascii=False)
    text, (first, *rest) = _TOOL_LIST.format(tools=listed, example=JSON_LIST.write([_EXAMPLE_CALL])), messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if in_system:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def with_calls_as_text(messages: Messages, syntax: CallSyntax) -> Messages:
    converted = [dict(message) for message in messages]
    for message in converted:
        if calls := message.pop("tool_calls", None):
            written = syntax.write([call["function"] for call in calls])
            message["content"] = f"{message['content']}\n{written}" if message["content"] else written
    return converted


def with_results_as_user(messages: Messages) -> Messages:
    """Turns each run of results into one user's message, with any words of the user's that follow it."""
    converted: list[Mapping[str, Any]] = []
    results = ""
    for message in messages:
        if message["role"] == "tool":
            results += f"Result of {message.get('name', 'the call')}: {message['content']}\n"
        elif results and message["role"] == "user":
            converted.append({**message, "content": f"{results}\n{message['content']}"})
        else:
            converted += [*_as_user(results), message]
        results = results if message["role"] == "tool" else ""
    return converted + _as_user(results)


def _as_user(results: str) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": f"{results}\n{_AFTER_RESULTS}"}] if results else []
