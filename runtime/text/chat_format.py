"""What a model's chat template can do, found by trying it, and the layout of the reply that a prompt asks for."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.options import Messages, Settings
from orbitquant.runtime.support.structure_checks import Json, read_tool_choice
from orbitquant.runtime.text.arguments import Arguments
from orbitquant.runtime.text.call_syntax import JSON_LIST, SYNTAXES, CallSyntax, LlamaSyntax
from orbitquant.runtime.text.messages import for_template, with_calls_as_text, with_results_as_user, with_tool_list
from orbitquant.runtime.text.reply_layout import THINKING_FIELDS, ReplyLayout, ThinkingMarkers
from orbitquant.runtime.text.tokenizer import RenderedChat, Tokenizer

_THINKING = (ThinkingMarkers("<|channel>thought\n", "<channel|>"), ThinkingMarkers("<think>", "</think>"))
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The first is Qwen's, and the second Granite's.

_FOUND = "Zq9Zq"  # No template has this word of its own.
_QUESTION = {"role": "user", "content": "a"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _FOUND, "parameters": _PARAMETERS}}]


def _calling(argument: str) -> Json:
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": argument}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._own_fields: Json = (getattr(tokenizer.inner, "response_template", None) or {}).get("fields", {})

    def render(self, messages: Messages, settings: Settings) -> tuple[RenderedChat, ReplyLayout]:
        """A chat's text up to where the model goes on, and the layout of what it is to write."""
        callable_tools, required = read_tool_choice(settings.tool_choice, list(settings.tools or ()))
        keywords = self._keywords(settings) | ({"tools": list(settings.tools or ())} if callable_tools else {})
        if settings.continue_final_message and messages[-1]["role"] != "assistant":
            raise InputError("continue_final_message needs an assistant's message at the end. Add one.")
        plain = for_template(messages), keywords
        messages, keywords = defused = self._tokenizer.defuse_chat(*plain)
        text, syntax = self._text(messages, keywords, must_constrain=required or bool(settings.answer_formats))
        if not settings.chat_options and not settings.answer_formats:
            return RenderedChat(text, defused != plain), ReplyLayout()

        if isinstance(syntax, LlamaSyntax) and settings.answer_formats and not required:
            syntax = replace(syntax, needs_tag=True)
        layout = ReplyLayout(
            tools={tool["function"]["name"]: Arguments(tool) for tool in callable_tools},
            syntax=syntax,
            requires_call=required,
            parallel=settings.parallel_tool_calls,
            own_fields={} if settings.answer_formats else self._own_fields,
        )
        content = plain[0][-1]["content"] if settings.continue_final_message else ""
        text, layout = self._with_thinking(text, content, layout, keywords.get("enable_thinking"), settings)
        return RenderedChat(text, defused != plain), layout

    @cached_property
    def markers(self) -> dict[int, str]:
        """The special tokens that set a reply's parts off from each other, and so must reach its parser."""
        pieces = [*self._thinking, *JSON_LIST.markers, *(self._syntax.markers if self._syntax else ())]
        text = " ".join([*pieces, re.sub(r"\\\\?([|\[\]])", r"\1", json.dumps(self._own_fields))])
        return {token: marker for token, marker in self._tokenizer.special_tokens.items() if marker in text}

    def _keywords(self, settings: Settings) -> Json:
        keywords = dict(settings.template_kwargs or {})
        reserved = {"messages", *inspect.signature(self._tokenizer.inner.apply_chat_template).parameters}
        for key in keywords.keys() & reserved - {"documents", "add_generation_prompt"}:
            raise InputError(f"the template keyword {key!r} is not the template's to take. Leave it out.")
        if settings.think and not self._thinks:
            raise InputError("thinking was asked for, but this model's chat template knows of none. Leave that out.")
        if settings.think is not None:
            keywords = dict.fromkeys(_THINKING_SWITCHES, settings.think) | keywords
        if settings.continue_final_message:
            keywords |= {"continue_final_message": True, "add_generation_prompt": False}
        return keywords

    def _text(self, messages: Messages, keywords: Json, *, must_constrain: bool) -> tuple[str, CallSyntax | None]:
        """Renders a chat, after writing into its messages whatever about tools the template would drop."""
        has_calls, tools = any("tool_calls" in message for message in messages), keywords.get("tools")
        if any(message["role"] == "tool" for message in messages):
            is_unfamiliar = (has_calls or tools) and not self._keeps([_QUESTION], tools=_TOOLS)
            result = {"role": "tool", "content": _FOUND, "tool_call_id": "a" * 9, "name": "probe"}
            if is_unfamiliar or not self._keeps([_QUESTION, _calling("a"), result]):
                messages = with_results_as_user(messages)
        if has_calls and not self._keeps([_QUESTION, _calling(_FOUND), _QUESTION]):
            messages = with_calls_as_text(messages, self._syntax or JSON_LIST)
        text = self._tokenizer.render(messages, **keywords)
        if not tools:
            return text, None
        others = {key: value for key, value in keywords.items() if key != "tools"}
        can_parse = self._syntax or ("tool_calls" in self._own_fields and not must_constrain)
        if can_parse and text != self._try(messages, **others):
            return text, self._syntax
        in_system = self._keeps([{"role": "system", "content": _FOUND}, _QUESTION])
        return self._tokenizer.render(with_tool_list(messages, tools, in_system=in_system), **others), JSON_LIST

    def _with_thinking(
        self, text: str, content: str, layout: ReplyLayout, switch: object, settings: Settings
    ) -> tuple[str, ReplyLayout]:
        """Finds whether the reply is inside its thinking, before it or past it. `content` is how it has begun."""
        opening, closing = markers = self._thinking
        before = (text.rpartition(content.strip())[0] if content.strip() else text).rstrip()
        begun = opening + content if before.endswith(opening.rstrip()) else content
        if begun.lstrip().startswith(opening):
            if closing in begun:
                return text, replace(layout, begun=begun.partition(closing)[2].lstrip("\n"))
            if switch is False and not content:  # Some templates open the thinking whatever they are told.
                return f"{text}\n{closing}\n\n", layout
            return text, replace(layout, thinking=markers, is_thinking=True)
        is_past = bool(content) or before.endswith(closing)
        # Under a grammar, a model that never thinks must not be offered that as a way out of the schema.
        is_barred = (settings.answer_formats or layout.requires_call) and (switch is False or not self._thinks)
        return text, replace(layout, thinking=None if is_past or is_barred else markers, begun=content)

    @cached_property
    def _source(self) -> str:
        template = self._tokenizer.inner.chat_template or ""
        return " ".join(template.values()) if isinstance(template, Mapping) else str(template)

    @cached_property
    def _thinking(self) -> ThinkingMarkers:
        for name in THINKING_FIELDS:
            field = self._own_fields.get(name, {})
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return ThinkingMarkers(field["open"], field["close"])
        return next((markers for markers in _THINKING if markers.closing in self._source), _THINKING[-1])

    @cached_property
    def _thinks(self) -> bool:
        words = (self._thinking.opening, self._thinking.closing, "thinking", "reasoning_effort")
        return any(word in self._source for word in words) or any(name in self._own_fields for name in THINKING_FIELDS)

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        text = self._try([_QUESTION, _calling("a"), _QUESTION], tools=_TOOLS) or self._try([_QUESTION], tools=_TOOLS)
        return next((syntax for syntax in SYNTAXES if re.search(syntax.signature, text)), None)

    def _keeps(self, messages: Messages, **keywords: Any) -> bool:
        return _FOUND in self._try(messages, **keywords)

    def _try(self, messages: Messages, **keywords: Any) -> str:
        try:
            return self._tokenizer.render(messages, **keywords)
        except InputError:
            return ""
