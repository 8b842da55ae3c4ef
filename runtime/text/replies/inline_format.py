"""How a model marks its thinking and its tool calls within its text, found from its chat template."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from orbitquant.runtime.support.options import EFFORTS, Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.template_probes import QUESTION, TOOLS, calling, try_to_render
from orbitquant.runtime.text.replies.call_syntax import JSON_LIST, SYNTAXES, CallSyntax, LlamaSyntax
from orbitquant.runtime.text.replies.interface import ChatText, Layout, ReplyFormat, callable_tools
from orbitquant.runtime.text.replies.reply_layout import ReplyLayout, ThinkingMarkers
from orbitquant.runtime.text.replies.template_parser import THINKING_FIELDS
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer

_THINK_TAGS = ThinkingMarkers("<think>", "</think>")
_THINKING = (
    ThinkingMarkers("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ThinkingMarkers("[THINK]", "[/THINK]"),  # Ministral 3 and Magistral
    ThinkingMarkers("<think>", "</think>", "<response>", "</response>"),  # Granite 3.3
    ThinkingMarkers("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    _THINK_TAGS,
)
_OPENING_TOKENS = 8  # A prompt that opens the thinking does so within this many of its last tokens.


class InlineFormat(ReplyFormat):
    """The format of a reply that is one text, with markers around its thinking and its calls."""

    efforts = EFFORTS

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # The parts of a reply according to the tokenizer's response template, if it has one.
        self.own_fields: Json = (getattr(tokenizer.inner, "response_template", None) or {}).get("fields", {})

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        return [*self._tokenizer.turn_end_ids, *configured]

    def layout(self, chat: ChatText, content: str, enable_thinking: object, settings: Settings) -> tuple[str, Layout]:
        tools, required = callable_tools(settings)
        syntax = chat.syntax if tools else None
        has_format = bool(settings.answer_formats)
        if isinstance(syntax, LlamaSyntax) and has_format and not required:
            syntax = replace(syntax, needs_tag=True)
        is_unknown = bool(self.own_fields) and not (syntax or self.syntax or has_format)
        is_barred = bool(settings.tools) and not tools and not is_unknown
        layout = ReplyLayout(
            has_format=has_format,
            tools=tools,
            syntax=syntax,
            barred_syntax=(self.syntax or JSON_LIST) if is_barred else None,
            requires_call=required,
            parallel=settings.parallel_tool_calls,
            own_fields=self.own_fields if is_unknown else {},
        )
        text, layout = self._with_thinking(chat.text, content, layout, enable_thinking)
        return text, replace(layout, markers=self.markers if is_unknown else self._thinking_markers)

    def plain_layout(self, prompt: Sequence[int]) -> ReplyLayout:
        """The layout for a chat without options. Its thinking is set apart only if special tokens mark it."""
        if not self._thinking.control_token:
            return ReplyLayout()
        ending = b"".join(self._tokenizer.token_bytes(prompt[-_OPENING_TOKENS:]))
        is_thinking = ending.rstrip().endswith(self._thinking.opening.rstrip().encode())
        return ReplyLayout(thinking=self._thinking, is_thinking=is_thinking, markers=self._thinking_markers)

    @cached_property
    def markers(self) -> dict[int, str]:
        """The special tokens that set a reply's parts off from each other, and so must reach its parser."""
        # A response template may have its markers within patterns, where bars and brackets are escaped.
        own_markers = re.sub(r"\\\\?([|\[\]])", r"\1", json.dumps(self.own_fields))
        pieces = [*JSON_LIST.markers, own_markers]
        if self.syntax:
            pieces += self.syntax.markers
        return self._special_tokens_in(pieces) | self._thinking_markers

    @cached_property
    def _thinking_markers(self) -> dict[int, str]:
        """The special tokens that set the thinking off from the answer."""
        thinking = self._thinking
        pieces = [thinking.opening, thinking.closing, thinking.answer_opening, thinking.answer_closing]
        return self._special_tokens_in(pieces)

    @cached_property
    def thinks(self) -> bool:
        """Whether the chat template or the response template knows of thinking."""
        words = (self._thinking.opening, self._thinking.closing, "thinking", "reasoning_effort")
        return any(word in self._source for word in words) or any(name in self.own_fields for name in THINKING_FIELDS)

    @cached_property
    def syntax(self) -> CallSyntax | None:
        """The way in which the chat template writes a call, or None if it is none that we know."""
        result = {"role": "tool", "content": "a", "tool_call_id": "a" * 9, "name": "probe"}
        for rest in ([calling("a"), QUESTION], [calling("a"), result], []):
            text = try_to_render(self._tokenizer, [QUESTION, *rest], tools=TOOLS)
            if text:
                return next((syntax for syntax in SYNTAXES if re.search(syntax.signature, text)), None)
        return None

    def _with_thinking(
        self, text: str, content: str, layout: ReplyLayout, enable_thinking: object
    ) -> tuple[str, ReplyLayout]:
        """Finds whether the reply is inside its thinking, before it or past it. `content` is how it has begun."""
        markers = self._thinking
        before = text  # The chat up to the reply's own words.
        if content.strip():
            before, _, _ = text.rpartition(content.strip())
        before = before.rstrip()
        begun = content  # The reply so far, with any opening marker that the template has written for it.
        if before.endswith(markers.opening.rstrip()):
            begun = markers.opening + content
        is_past = bool(content) or before.endswith(markers.closing)
        if begun.lstrip().startswith(markers.opening):
            if markers.closing in begun:
                content = begun.partition(markers.closing)[2].lstrip("\n")
            elif enable_thinking is False and not content:  # Some templates open the thinking whatever they are told.
                text = f"{text}\n{markers.closing}\n\n"
            else:
                return text, replace(layout, thinking=markers, is_thinking=True)
            is_past = True
        # A model may think although it was told not to. Under a grammar, that must not be a way out of the schema.
        is_bound = layout.has_format or layout.requires_call
        if is_bound and (is_past or enable_thinking is False or not self.thinks):
            return text, replace(layout, begun=content)
        return text, replace(layout, thinking=markers, begun=content)

    def _special_tokens_in(self, pieces: Iterable[str]) -> dict[int, str]:
        text = " ".join(pieces)
        return {token: marker for token, marker in self._tokenizer.special_tokens.items() if marker in text}

    @cached_property
    def _source(self) -> str:
        template = self._tokenizer.inner.chat_template or ""
        return " ".join(template.values()) if isinstance(template, Mapping) else str(template)

    @cached_property
    def _thinking(self) -> ThinkingMarkers:
        markers = self._find_thinking()
        specials = self._tokenizer.special_tokens.values()
        if markers.closing not in specials:
            return markers
        control_token = next((special for special in specials if markers.opening.startswith(special)), "")
        return replace(markers, control_token=control_token)

    def _find_thinking(self) -> ThinkingMarkers:
        for name in THINKING_FIELDS:
            field = self.own_fields.get(name, {})
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return ThinkingMarkers(field["open"], field["close"])
        for text in (self._source, " ".join(self._tokenizer.special_tokens.values())):
            for markers in _THINKING:
                if markers.closing in text and markers.answer_closing in text:
                    return markers
        return _THINK_TAGS
