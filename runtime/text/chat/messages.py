"""Checks a chat's messages, and converts OpenAI's forms of them to the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Messages
from orbitquant.runtime.support.structure_checks import MAX_SCHEMA_NESTING, Json, nests_deeper
from orbitquant.runtime.text.chat.image_marks import ShownImage

_ROLE_ALIASES = {"developer": "system", "function": "tool"}


def for_template(messages: Messages) -> list[Json]:
    """Checked copies of the messages. Each content is a string, with a mark for each image.

    Each result has the name of its tool.
    """
    converted: list[Json] = []
    tool_names: dict[str, str] = {}  # By the id of the call.
    for number, given in enumerate(messages, 1):
        message = _read_message(given, f"message {number}")
        for call in message.get("tool_calls", ()):
            if "id" in call:
                tool_names[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and message.get("tool_call_id") in tool_names:
            message.setdefault("name", tool_names[message["tool_call_id"]])
        converted.append(message)
    return converted


def images_by_mark(messages: Messages) -> dict[str, ShownImage]:
    """The images of messages that have been checked."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list | tuple)]
    return {part.mark: part for content in contents for part in content if isinstance(part, ShownImage)}


def _read_message(given: object, name: str) -> Json:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be a mapping with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    role = check_text(f"the role of {name}", message.get("role"))
    message["role"] = _ROLE_ALIASES.get(role, role)

    if role in ("assistant", "function") and not message.get("content"):
        message["content"] = message.pop("refusal", "")
    if isinstance(message.get("content"), list | tuple):
        message |= _read_parts(message["content"], name)
    check_text(f"the content of {name}", message.get("content"))
    if "reasoning" in message:  # Clients send a reply's thinking back under either name, and templates read this one.
        message.setdefault("reasoning_content", message["reasoning"])
    if "tool_call_id" in message:
        check_text(f"the tool_call_id of {name}", message["tool_call_id"])

    calls = message.pop("tool_calls", None)
    if not calls and message.get("function_call"):  # OpenAI's older form, of one call without an id.
        calls = [message.pop("function_call")]
    if calls:
        if not isinstance(calls, list | tuple) or role != "assistant":
            raise InputError(f"{name} has tool_calls; they must be a list, in an assistant's message.")
        message["tool_calls"] = [_read_call(call, f"a tool call of {name}") for call in calls]
    return message


def _read_parts(parts: Any, name: str) -> Json:
    """The content that a list of parts spells, and its reasoning if it has any. Adjacent texts are on lines apart."""
    pieces: list[str] = []
    texts: list[str] = []  # Those since the last image.
    thoughts: list[str] = []
    for part in parts:
        if isinstance(part, ShownImage):
            pieces += ["\n".join(texts), part.mark]
            texts = []
            continue
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal", "thinking"):
            raise InputError(f"{name} has a part that is neither text nor an image, as audio is. Leave it out.")
        text = check_text(f"a {kind} part of {name}", part.get(kind))
        if kind == "thinking":
            thoughts.append(text)
        else:
            texts.append(text)
    fields = {"content": "".join(pieces) + "\n".join(texts)}
    if thoughts:
        fields["reasoning_content"] = "\n".join(thoughts)
    return fields


def _read_call(call: Any, name: str) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f'{name} must be {{"type": "function", "function": {{"name": ..., "arguments": ...}}}}.')
    if isinstance(call.get("custom"), Mapping):  # The call of a custom tool has free text as its one argument.
        function = {"name": call["custom"].get("name"), "arguments": {"input": call["custom"].get("input")}}

    converted: Json = {}
    if call.get("id"):
        converted["id"] = check_text(f"the id of {name}", call["id"])
    converted["type"] = "function"
    converted["function"] = {
        "name": check_text(f"the name of {name}", function.get("name")),
        "arguments": _read_arguments(function.get("arguments"), f"the arguments of {name}"),
    }
    return converted


def _read_arguments(given: object, name: str) -> Json | str:
    """A call's arguments as a mapping. Text that spells no JSON object, such as that of a cut call, stays text."""
    if not isinstance(given, str):
        if given is not None and not _is_json_object(given):
            raise InputError(f"{name} must be a string, or a JSON object of at most {MAX_SCHEMA_NESTING} levels.")
        return dict(given) if isinstance(given, dict) else {}
    if check_text(name, given).strip() in ("", "null"):
        return {}
    try:
        parsed = json.loads(given)
    except (ValueError, RecursionError):
        return given
    return dict(parsed) if _is_json_object(parsed) else given


def _is_json_object(value: object) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return isinstance(value, dict) and not nests_deeper(value, MAX_SCHEMA_NESTING)
