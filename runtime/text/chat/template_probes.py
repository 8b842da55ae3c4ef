"""Small chats that show what a chat template does with each kind of message."""

import re
from functools import cache, cached_property
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.options import Messages
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

# A turn is one message, of the kind that its role names, or a round: an assistant's calls with their results.
ROUND = "round"

FOUND = "Zq9Zq"  # No template has this word of its own.
QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "a"}
_CALL_ID = "a" * 9  # Mistral's templates take no other length.
_RESULT = {"role": "tool", "content": "a", "tool_call_id": _CALL_ID, "name": "probe"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": FOUND, "parameters": _PARAMETERS}}]
_MARK = re.compile(r"Zq\d+qZ")


def calling(argument: str) -> Json:
    """An assistant's message that calls the tool of TOOLS."""
    return _calling_with({"x": argument})


def _calling_with(arguments: Json | str, call_id: str = _CALL_ID) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def try_to_render(tokenizer: Tokenizer, messages: Messages, **keywords: Any) -> str:
    """The chat's text, or an empty string if the template refuses it."""
    try:
        return tokenizer.render(messages, **keywords)
    except InputError:
        return ""


class TemplateProbe:
    """What a chat template can write out. Many treat messages otherwise once there are tools, so a probe is for one."""

    def __init__(self, tokenizer: Tokenizer, *, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._keywords = {"tools": TOOLS} if with_tools else {}
        self.takes_order = cache(self._takes_order)
        self.takes_empty = cache(self._takes_empty)
        self.takes_image_parts = cache(self._takes_image_parts)

    def keeps(self, messages: Messages) -> bool:
        """Whether the template writes out every content, call and tool, and leaves late system messages in place."""
        marked = [_marked(message, number) for number, message in enumerate(messages)]
        text = try_to_render(self._tokenizer, marked, **self._keywords)
        if not text or (self._keywords and "probe" not in text):
            return False
        positions = {match[0]: match.start() for match in _MARK.finditer(text)}
        last_turn_position = -1
        for message in marked:
            for mark in _MARK.findall(f"{message['content']} {message.get('tool_calls', '')}"):
                if mark not in positions:
                    return False
                if message["role"] != "system":
                    last_turn_position = positions[mark]
                elif positions[mark] < last_turn_position:
                    return False
        return True

    @cached_property
    def lists_tools(self) -> bool:
        return "probe" in try_to_render(self._tokenizer, [QUESTION], tools=TOOLS)

    @cached_property
    def keeps_calls(self) -> bool:
        return self._keeps_round(calling("a"), _RESULT)

    @cached_property
    def keeps_results(self) -> bool:
        """Whether results can keep their role. A template that knows no tools may print a role that is new to it."""
        return self.keeps_calls or (self.lists_tools and self._keeps_round(_ANSWER, _RESULT))

    @cached_property
    def keeps_words_beside_calls(self) -> bool:
        return self._keeps_round(calling("a") | {"content": "a"}, _RESULT)

    @cached_property
    def keeps_parallel_calls(self) -> bool:
        message = calling("a")
        message["tool_calls"] += _calling_with({"x": "a"}, "b" * 9)["tool_calls"]
        return self._keeps_round(message, _RESULT, _RESULT | {"tool_call_id": "b" * 9})

    @cached_property
    def keeps_text_arguments(self) -> bool:
        return self._keeps_round(_calling_with("a"), _RESULT)

    @cached_property
    def takes_any_call_id(self) -> bool:
        return self._keeps_round(_calling_with({"x": "a"}, "a"), _RESULT | {"tool_call_id": "a"})

    def _keeps_round(self, *messages: Json) -> bool:
        return self.keeps([QUESTION, *messages])

    def _takes_empty(self, role: str, count: int) -> bool:
        """Whether so many messages of that role in a row may have no content."""
        empty = [{"role": role, "content": ""}] * count
        calls = calling("a") if self.keeps_calls else _ANSWER
        chats = {
            "system": [*empty, QUESTION],
            "user": empty,
            "assistant": [QUESTION, *empty, QUESTION],
            "tool": [QUESTION, calls, _RESULT | {"content": ""}],
        }
        return bool(try_to_render(self._tokenizer, chats[role], **self._keywords))

    def _takes_image_parts(self, role: str, marker: str) -> bool:
        """Whether the template writes a marker for each image part of a user's or a tool's message, and its words."""
        image = {"type": "image"}
        parts = [{"type": "text", "text": "Zq1qZ"}, image, {"type": "text", "text": "Zq2qZ"}, image]
        chat: list[Json] = [{"role": "user", "content": parts}]
        if role == "tool":
            chat = [QUESTION, calling("a") if self.keeps_calls else _ANSWER, _RESULT | {"content": parts}]
        text = try_to_render(self._tokenizer, chat, **self._keywords)
        return text.count(marker) == 2 and len(_MARK.findall(text)) == 2

    def _takes_order(self, *kinds: str) -> bool:
        """Whether the template keeps a chat of these kinds of turn."""
        messages: list[Json] = []
        for kind in kinds:
            if kind == ROUND:
                messages += [calling("a") if self.keeps_calls else _ANSWER, _RESULT]
            else:
                messages.append({"role": kind, "content": "a"})
        return self.keeps(messages)


def _marked(message: Any, number: int) -> Json:
    """A copy of a message with a mark of its own for its words and for each call's arguments.

    The words themselves cannot be looked for, since templates trim and escape them, and take out old reasoning.
    """
    marked = dict(message)
    if message["content"].strip() or "tool_calls" not in message:
        marked["content"] = f"Zq{number}qZ"
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for index, call in enumerate(message["tool_calls"]):
            mark = f"Zq{number}{index:09}qZ"
            arguments = mark if isinstance(call["function"]["arguments"], str) else {"x": mark}
            marked["tool_calls"].append(call | {"function": call["function"] | {"arguments": arguments}})
    return marked
