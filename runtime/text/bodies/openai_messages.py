"""Reads messages in OpenAI's form, and converts them to the form that chat templates take."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields, blaming_field
from orbitquant.runtime.text.bodies.images import Piece, as_content, read_image_url
from orbitquant.runtime.text.chat.data_urls import InlineImage

MAX_MESSAGES = 4096

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_FOR_THE_TEMPLATE = ("name", "reasoning_content", "reasoning", "tool_call_id")
# Clients and proxies add these to a message, or send them back with a reply. They say nothing to the model.
_BOOKKEEPING = ("id", "index", "annotations", "parsed", "provider_specific_fields", "cache_control")
_MESSAGE_KEYS = frozenset({"role", "content", "refusal", "thinking", "tool_calls", *_FOR_THE_TEMPLATE, *_BOOKKEEPING})
# These say something that the model would not get to see.
_UNSUPPORTED_KEYS = frozenset({"audio", "images", "function_call", "prefix"})
_PART_KEYS = ("type", "text", "refusal", "thinking", "signature", "data", "image_url", "detail", *_BOOKKEEPING)
_CALL_KEYS = ("type", "function", "name", "arguments", *_BOOKKEEPING)
_CALLED_FUNCTION_KEYS = ("name", "arguments", "parsed_arguments")


@dataclass
class _Content:
    """The pieces of a message's content, with an assistant's thinking kept apart."""

    pieces: list[Piece] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


def read_messages(messages: object, ignored: IgnoredFields | None = None) -> list[Json]:
    """Checks and converts messages. Their unknown keys are added to `ignored`, or without that are refused."""
    converted = []
    for number, message in enumerate(check_message_list(messages), 1):
        name = f"message {number}"
        with blaming_field("messages"):
            _check_keys(message, name, is_strict=ignored is None)
            converted.append(_read_message(message, name, ignored or IgnoredFields()))
    return converted


def check_message_list(messages: object) -> list[Any]:
    """Returns the value if it is a list of one to MAX_MESSAGES items."""
    if not isinstance(messages, list) or not messages:
        raise FieldError("messages", "messages must be a list of one or more objects with a role and a content.")
    if len(messages) > MAX_MESSAGES:
        raise FieldError("messages", f"there are more than {MAX_MESSAGES} messages. Leave out the oldest.")
    return messages


def _check_keys(message: object, name: str, *, is_strict: bool) -> None:
    if not isinstance(message, dict):
        raise InputError(f"{name} must be an object with a role and a content.")
    for key, value in message.items():
        if not value:  # Clients send a reply back as they got it, with its empty fields.
            continue
        if key in _UNSUPPORTED_KEYS or (is_strict and key not in _MESSAGE_KEYS):
            way_out = "Give each as an image_url part of the content." if key == "images" else "Leave it out."
            raise InputError(f"{name} has {reprlib.repr(key)}, which is not supported. {way_out}")


def _read_message(message: Json, name: str, ignored: IgnoredFields) -> Json:
    role = check_text(f"the role of {name}", message.get("role"))
    if role not in _ROLES:
        raise InputError(f"the role of {name} is {reprlib.repr(role)}; it must be one of {', '.join(_ROLES)}.")
    ignored.add_unknown(message, _MESSAGE_KEYS | _UNSUPPORTED_KEYS, "messages[].")

    content = _read_content(message, name, ignored)
    converted = {"role": _ROLES[role], "content": as_content(content.pieces)}
    for key in _FOR_THE_TEMPLATE:
        if message.get(key):
            converted[key] = check_text(f"the {key} of {name}", message[key])
    if content.thoughts:
        converted.setdefault("reasoning_content", "\n".join(content.thoughts))
    if message.get("tool_calls"):
        _add_unknown_call_keys(message["tool_calls"], ignored)
        converted["tool_calls"] = message["tool_calls"]
    return converted


def _read_content(message: Json, name: str, ignored: IgnoredFields) -> _Content:
    is_assistant = message["role"] == "assistant"
    given = message.get("content")
    if is_assistant and not given:
        given = message.get("refusal") or ""

    content = _Content()
    if is_assistant and isinstance(message.get("thinking"), str) and message["thinking"]:  # Ollama's spelling.
        content.thoughts.append(check_text(f"the thinking of {name}", message["thinking"]))
    if not isinstance(given, list):
        content.pieces.append(check_text(f"the content of {name}", given))
        return content

    image_count = 0
    for part in given:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, InlineImage):  # Another protocol's reader has made it.
            content.pieces.append(part)
        elif kind in ("text", "input_text", "output_text"):
            content.pieces.append(check_text(f"a text part of {name}", part.get("text")))
        elif kind in ("image_url", "input_image"):
            image_count += 1
            place = f"image {image_count} of {name}"
            content.pieces.append(read_image_url(part.get("image_url"), place, is_result=message["role"] == "tool"))
        elif is_assistant and kind == "refusal":
            content.pieces.append(check_text(f"a refusal part of {name}", part.get("refusal")))
        elif is_assistant and kind in ("thinking", "reasoning"):
            content.thoughts.append(_read_thought(part, f"a {kind} part of {name}"))
        elif is_assistant and kind == "redacted_thinking":
            continue  # Only the provider that encrypted it can read it.
        else:
            raise InputError(f"{name} has a part that is neither text nor an image_url. Leave it out.")
        ignored.add_unknown(part, _PART_KEYS, "messages[].content[].")
    return content


def _read_thought(part: Json, name: str) -> str:
    """The text of a thinking part. Mistral's clients give it as a list of text parts."""
    thought = part.get("thinking") or part.get("text") or ""
    if isinstance(thought, list) and all(isinstance(piece, dict) for piece in thought):
        return "".join(check_text(name, piece.get("text")) for piece in thought)
    return check_text(name, thought)


def _add_unknown_call_keys(calls: Any, ignored: IgnoredFields) -> None:
    """Adds the unknown keys of tool calls to `ignored`. The calls are checked later, when the chat is rendered."""
    if not isinstance(calls, list):
        return
    for call in calls:
        if isinstance(call, dict):
            ignored.add_unknown(call, _CALL_KEYS, "messages[].tool_calls[].")
            ignored.add_unknown(call.get("function"), _CALLED_FUNCTION_KEYS, "messages[].tool_calls[].function.")
