"""Splits the reply of a model whose markup we do not know, with its tokenizer's response template and Transformers."""

import json
import re
from typing import TYPE_CHECKING, Any

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.replies.call_collector import Call, NewCalls
from orbitquant.runtime.text.replies.parts import Parts, PartsWriter

if TYPE_CHECKING:
    from orbitquant.runtime.text.replies.reply_layout import ReplyLayout

THINKING_FIELDS = ("thinking", "reasoning_content", "reasoning")  # What response templates call it.
_VERBATIM = {"content": "text", "content_args": {"strip": False}, "repeats": True}


class TemplateParser:
    """Splits a reply as ReplyParser does, but by the fields of the tokenizer's response template.

    No grammar governs its calls, and the template reads only whole ones, so each is given out in one piece.
    """

    def __init__(self, layout: "ReplyLayout") -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._tools = layout.tools
        prefix = layout.thinking.opening if layout.thinking and layout.is_thinking else ""
        try:
            self._parser = ResponseParser(_response_template(layout), prefix=prefix)
        except ValueError as error:
            raise InputError(f"the tokenizer's response_template is bad ({one_line(error)}). Correct it.") from None
        self._writer = PartsWriter(expects_calls=bool(layout.tools))
        self.is_thinking = bool(prefix)  # The text so far ends within the thinking.
        self._has_failed = False
        self._block = ""  # What has come of the open block of calls.

    def push(self, piece: str) -> Parts:
        """Takes more of the reply's text, and returns what can be shown now."""
        if self._has_failed:
            self._writer.add_text(piece)
            return self._writer.take()
        try:
            self._read(self._parser.feed(piece))
        except (ValueError, KeyError):
            self._give_up(piece)
        return self._writer.take()

    def finish(self, *, was_cut: bool) -> Parts:
        """What was held back. With `was_cut`, a block of calls that is still open is no part of the answer."""
        if not self._has_failed:
            try:
                _, events = self._parser.finalize()
            except (ValueError, KeyError):
                events = []
            self._read([event for event in events if not (was_cut and event["field"] == "tool_calls")])
            if not was_cut:
                self._writer.add_text(self._block)  # It is left only if the template could not read it.
        return self._writer.take(with_held_text=True)

    def _give_up(self, piece: str) -> None:
        """The template could not read a part. That part and all that follows become text."""
        self._has_failed = True
        self.is_thinking = False
        self._writer.add_text(self._block + piece)

    def _read(self, events: list[Json]) -> None:
        for event in events:
            is_thinking = event["field"] in THINKING_FIELDS
            is_call = event["field"] == "tool_calls"
            self.is_thinking = is_thinking and event["type"] != "region_close"
            if event["type"] == "region_chunk":
                if is_call:
                    self._block += event["text"]
                elif is_thinking:
                    self._writer.add_reasoning(event["text"])
                else:
                    self._writer.add_text(event["text"])
            elif event["type"] == "region_close" and is_thinking:
                self._writer.end_part()
            elif event["type"] == "region_close" and is_call:
                self._close_block(_calls(event["value"]))

    def _close_block(self, calls: list[Call]) -> None:
        if calls and all(call.name in self._tools for call in calls):
            self._writer.add_calls(NewCalls(pieces=calls, finished=calls))
            self._writer.end_part()
        else:
            self._writer.add_text(self._block)
        self._block = ""


def _response_template(layout: "ReplyLayout") -> Json:
    fields = {name: own for name, own in layout.own_fields.items() if name != "tool_calls" or layout.tools}
    if layout.thinking and fields.keys().isdisjoint(THINKING_FIELDS):
        opening = rf"\A\s*{re.escape(layout.thinking.opening)}"
        fields["thinking"] = {"open_pattern": opening, "close": layout.thinking.closing, **_VERBATIM}
    if all(each.keys() & {"open", "open_pattern"} for each in fields.values()):
        fields["outside"] = _VERBATIM  # Text that is in no field would be dropped.
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _calls(value: Any) -> list[Call]:
    """The calls in what the template has parsed, or none if that is something else."""
    calls = []
    try:
        for call in map(dict, value if isinstance(value, list) else [value]):
            function = call.get("function", call)
            calls.append(Call(function["name"], json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False)))
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return calls
