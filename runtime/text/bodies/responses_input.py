"""Converts the input items of OpenAI's Responses API to the messages of a chat completion.

A reply is several items there: its reasoning, its text and each of its calls. Here they become one message again.
"""

import json
import reprlib

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice, check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import FieldError, blaming_field, without_nulls
from orbitquant.runtime.text.bodies.images import Content, Piece, as_content, read_image_url
from orbitquant.runtime.text.bodies.responses_tools import ClientTool

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_PARTS = {"input_file": "a file", "input_audio": "audio"}


def read_input(given: object) -> list[Json]:
    """The messages that a request's `input` spells, which is a user's text or a list of items."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given:
        raise FieldError("input", "input must be a string, or a list of one or more items.")
    chat = _Chat()
    for index, item in enumerate(given):
        place = f"input[{index}]"
        with blaming_field(place):
            if not isinstance(item, dict):
                raise InputError(f"{place} must be an object, such as one with a role and a content.")
            chat.add(without_nulls(item), place)
    return chat.messages


class _Chat:
    """The messages of the items that have been read so far."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._follows_message = False  # Whether the last item was a message.

    def add(self, item: Json, place: str) -> None:
        kind = _item_type(item)
        if kind == "message":
            self._add_message(item, place)
        elif kind == "reasoning":
            self._add_reasoning(item, place)
        elif kind in ("function_call", "custom_tool_call"):
            self._reply().setdefault("tool_calls", []).append(_read_call(item, place))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self.messages.append(_read_result(item, place))
        elif kind == "item_reference":
            raise InputError(
                f"{place} refers to a stored item, but this server keeps none. "
                "Send the item itself, as clients do when store is false."
            )
        elif kind != "web_search_call":  # It records that another server has searched, and holds nothing to read.
            raise InputError(f"{place} has the type {reprlib.repr(kind)}, which is not supported. Leave it out.")
        self._follows_message = kind == "message"

    def _add_message(self, item: Json, place: str) -> None:
        role = item.get("role")
        check_choice(f"{place}.role", role, _ROLES)
        if role == "user":
            self.messages.append({"role": role, "content": _read_content(item.get("content"), f"{place}.content")})
            return
        text = _read_text(item.get("content"), f"{place}.content")
        if role == "assistant" and not self._follows_message:
            self._reply()["content"] += text
        else:
            self.messages.append({"role": role, "content": text})

    def _add_reasoning(self, item: Json, place: str) -> None:
        """Adds the reasoning, or else its summary. Only the server that encrypted the rest can read that."""
        key = "content" if item.get("content") else "summary"
        text = _read_text(item.get(key, ""), f"{place}.{key}")
        if text:
            reply = self._reply()
            reply["reasoning_content"] = reply.get("reasoning_content", "") + text

    def _reply(self) -> Json:
        """The assistant's message at the end of the chat, which is begun if there is none."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def _item_type(item: Json) -> object:
    """An item's type, which a message and a reference may leave out."""
    if "type" in item:
        return item["type"]
    if item.keys() == {"id"}:
        return "item_reference"
    return "message"


def _read_call(item: Json, place: str) -> Json:
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": check_text(f"{place}.input", item.get("input"))}, ensure_ascii=False)
    else:
        arguments = check_text(f"{place}.arguments", item.get("arguments"))
    return {
        "id": check_text(f"{place}.call_id", item.get("call_id")),
        "type": "function",
        "function": {"name": _prompt_name(item, place), "arguments": arguments},
    }


def _read_result(item: Json, place: str) -> Json:
    """A tool's message. A result that answers no call names its tool instead."""
    message = {"role": "tool", "content": _read_content(item.get("output"), f"{place}.output", is_result=True)}
    if "name" in item and "call_id" not in item:
        message["name"] = _prompt_name(item, place)
    else:
        message["tool_call_id"] = check_text(f"{place}.call_id", item.get("call_id"))
    return message


def _prompt_name(item: Json, place: str) -> str:
    name = check_text(f"{place}.name", item.get("name"))
    namespace = check_text(f"{place}.namespace", item.get("namespace", ""))
    return ClientTool(name, namespace).prompt_name


def _read_text(content: object, place: str) -> str:
    """The text of a content that may hold no image."""
    text = _read_content(content, place)
    if not isinstance(text, str):
        raise InputError(f"{place} has an image. Move it to a user's message or a tool's output.")
    return text


def _read_content(content: object, place: str, *, is_result: bool = False) -> Content:
    """The text and the images of a string or of a list of parts."""
    if isinstance(content, str):
        return check_text(place, content)
    if not isinstance(content, list):
        raise InputError(f"{place} must be a string or a list of parts.")
    pieces = [_read_part(part, f"{place}[{index}]", is_result=is_result) for index, part in enumerate(content)]
    return as_content(pieces)


def _read_part(part: object, place: str, *, is_result: bool) -> Piece:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise InputError(f'{place} must be an object with a type, such as {{"type": "input_text", "text": ...}}.')
    kind = part["type"]
    if kind in _TEXT_PARTS:
        return check_text(f"{place}.text", part.get("text"))
    if kind == "refusal":
        return check_text(f"{place}.refusal", part.get("refusal"))
    if kind == "input_image":
        return read_image_url(part.get("image_url"), place, is_result=is_result)

    medium = _MEDIA_PARTS.get(kind, "something other than text")
    if is_result:
        # An agent sends a result again with every later turn, so a refusal would end its conversation for good.
        return f"[The tool returned {medium}, which is left out because you cannot read it.]"
    raise InputError(f"{place} is {medium}, but only text and images are read. Leave it out.")
