"""The parts that a reply may have: thinking, then an answer or tool calls. Its grammar and its parser both follow it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.arguments import Arguments
from orbitquant.runtime.text.call_syntax import CallSyntax
from orbitquant.runtime.text.lark import ANY_TEXT, Lark, any_of, literal

THINKING_FIELDS = ("thinking", "reasoning_content", "reasoning")  # What response templates call it.
_VERBATIM = {"content": "text", "content_args": {"strip": False}, "repeats": True}


class ThinkingMarkers(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class ReplyLayout:
    """By default a reply is one piece of text."""

    thinking: ThinkingMarkers | None = None  # None if the reply cannot think, or no longer.
    is_thinking: bool = False  # The prompt has opened it.
    begun: str = ""  # What the prompt holds of the answer.
    tools: Mapping[str, Arguments] = field(default_factory=dict)  # Those that may be called.
    syntax: CallSyntax | None = None  # With tools, None means that only `own_fields` knows it.
    requires_call: bool = False
    parallel: bool = True
    own_fields: Json = field(default_factory=dict)  # Of the tokenizer's response template.

    def grammar(self, settings: Settings) -> Lark | None:
        """None if the reply is free."""
        if not (settings.answer_formats or self.syntax):
            return None
        lark = Lark(" with ".join([*settings.answer_formats, *["the tools"] * bool(self.syntax)]))
        alternatives = [] if self.requires_call else [_answer_rule(lark, settings)]
        if self.syntax:
            opening = self.syntax.opening_rule(lark, after_text=alternatives == [ANY_TEXT])
            calls = self.syntax.calls_rule(lark, list(self.tools.values()), parallel=self.parallel)
            alternatives.append(f"{opening} {calls}")
        lark.start = any_of(alternatives)
        if self.thinking:
            rest = rf'{lark.text_through(self.thinking.closing)} ("\n" "\n"?)?'
            thinking = rest if self.is_thinking else f"({lark.rule(literal(self.thinking.opening), lazy=True)} {rest})?"
            lark.start = f"{thinking} {lark.start}"
        return lark

    def response_template(self) -> Json | None:
        """For Transformers' response parser. None if there is nothing to tell apart."""
        fields = {name: own for name, own in self.own_fields.items() if name != "tool_calls" or self.tools}
        if self.thinking and fields.keys().isdisjoint(THINKING_FIELDS):
            opening = rf"\A\s*{re.escape(self.thinking.opening)}"
            fields["thinking"] = {"open_pattern": opening, "close": self.thinking.closing, **_VERBATIM}
        if self.syntax:
            fields["tool_calls"] = self.syntax.field | _VERBATIM
        if not fields:
            return None
        if all(each.keys() & {"open", "open_pattern"} for each in fields.values()):
            fields["outside"] = _VERBATIM  # Text that is in no field would be dropped.
        return {"start_anchor_pattern": r"\A", "fields": fields}


def _answer_rule(lark: Lark, settings: Settings) -> str:
    subject, rule = lark.subject, ANY_TEXT
    lark.subject = "".join(settings.answer_formats)
    if settings.json_schema is not None:
        rule = lark.json(settings.json_schema, indented=True)
    elif settings.regex is not None:
        rule = lark.regex(settings.regex)
    elif settings.grammar is not None:
        rule = lark.grammar(settings.grammar)
    lark.subject = subject
    return rule
