"""Splits a reply's text into thinking, answer and tool calls as it arrives, with Transformers' response parser."""

import json
from dataclasses import dataclass, field
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.call_syntax import Call
from orbitquant.runtime.text.reply_layout import THINKING_FIELDS, ReplyLayout


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """The whitespace that only sets the parts off from each other is dropped. A call is given out once it is whole."""

    def __init__(self, layout: ReplyLayout, template: Json) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._layout = layout
        prefix = layout.thinking.opening if layout.thinking and layout.is_thinking else ""
        try:
            self._parser = ResponseParser(template, prefix=prefix)
        except ValueError as error:
            raise InputError(f"the tokenizer's response_template is bad ({one_line(error)}). Correct it.") from None
        self._has_failed = False
        self._reasoning_has_begun = False
        self._follows_part = False  # Thinking or a call has just ended.
        self._held_reasoning = self._held_text = ""  # Whitespace that is dropped if its part ends here.
        self._block = ""  # What has come of the open block of calls.

    def push(self, piece: str) -> Parts:
        if self._has_failed:
            return Parts(piece)
        try:
            return self._read(self._parser.feed(piece), may_be_cut=False)
        except (ValueError, KeyError):
            return self._give_up(piece)

    def finish(self, *, was_cut: bool) -> Parts:
        """What was held back. With `was_cut`, a block of calls that is still open is returned as text."""
        try:
            parts = Parts() if self._has_failed else self._read(self._parser.finalize()[1], may_be_cut=was_cut)
        except (ValueError, KeyError):
            parts = self._give_up("")
        parts.text += self._held_text
        return parts

    def _give_up(self, piece: str) -> Parts:
        """A tokenizer's own template could not read a part. That part and all that follows become text."""
        self._has_failed = True
        return Parts(self._block + piece)

    def _read(self, events: list[Json], *, may_be_cut: bool) -> Parts:
        parts = Parts()
        for event in events:
            is_thinking, is_call = event["field"] in THINKING_FIELDS, event["field"] == "tool_calls"
            if event["type"] == "region_chunk":
                if is_call:
                    self._block += event["text"]
                elif is_thinking:
                    parts.reasoning += self._reasoning(event["text"])
                else:
                    parts.text += self._text(event["text"])
            elif event["type"] == "region_close" and is_thinking:
                self._follows_part = True
            elif event["type"] == "region_close" and is_call:
                self._close_block(event["value"], parts, may_be_cut)
        return parts

    def _reasoning(self, piece: str) -> str:
        text = self._held_reasoning + piece if self._reasoning_has_begun else piece.lstrip()
        self._reasoning_has_begun |= bool(text)
        self._held_reasoning = text[len(text.rstrip()) :]
        return text.rstrip()

    def _text(self, piece: str) -> str:
        text = self._held_text + (piece.lstrip("\n") if self._follows_part else piece)
        self._follows_part &= not text
        shown = text.rstrip() if self._layout.tools else text
        self._held_text = text[len(shown) :]
        return shown

    def _close_block(self, value: Any, parts: Parts, may_be_cut: bool) -> None:
        syntax, tools = self._layout.syntax, self._layout.tools
        try:
            calls = [] if may_be_cut else syntax.read(self._block, tools) if syntax else _own_calls(value)
        except (ValueError, LookupError, TypeError, RecursionError):
            calls = []
        if calls and all(call.name in tools for call in calls):
            parts.calls += calls
            self._held_text, self._follows_part = "", True
        else:
            parts.text += self._text((syntax.opening if syntax else "") + self._block)
        self._block = ""


def _own_calls(value: Any) -> list[Call]:
    """The calls that a tokenizer's own response template has parsed."""
    functions = [call.get("function", call) for call in map(dict, value if isinstance(value, list) else [value])]
    return [
        Call(each["name"], json.dumps(each["arguments"], ensure_ascii=False, allow_nan=False)) for each in functions
    ]
