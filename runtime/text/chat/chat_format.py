"""Renders a chat with the model's template, after rewriting whatever that template would refuse or drop."""

import inspect
import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from orbitquant.errors import InputError
from orbitquant.runtime.support.custom_tools import as_function, tool_grammar
from orbitquant.runtime.support.options import Messages, Settings
from orbitquant.runtime.support.structure_checks import Json, read_tool_choice
from orbitquant.runtime.text.chat.image_marks import ShownImage, expand_markers, without_marks
from orbitquant.runtime.text.chat.messages import for_template, images_by_mark
from orbitquant.runtime.text.chat.template_probes import QUESTION, TemplateProbe, try_to_render
from orbitquant.runtime.text.chat.tool_messages import (
    completed_tool,
    with_rounds_as_text,
    with_rounds_fitted,
    with_tool_list,
)
from orbitquant.runtime.text.chat.turn_order import ROLES, in_template_order
from orbitquant.runtime.text.replies.call_syntax import JSON_LIST, CallSyntax
from orbitquant.runtime.text.replies.reply_format import ReplyFormat
from orbitquant.runtime.text.replies.reply_layout import ReplyLayout
from orbitquant.runtime.text.tokens.tokenizer import RenderedChat, Tokenizer

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The first is Qwen's, and the second Granite's.
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class _ChatText(NamedTuple):
    text: str
    images: list[ShownImage]  # In the order of their placeholders.
    syntax: CallSyntax | None = None  # How the text asks the model to write calls, if it has tools.


class ChatFormat:
    """Turns messages, tools and template keywords into the prompt of one model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.replies = ReplyFormat(tokenizer)
        self._tokenizer = tokenizer
        self._probe = TemplateProbe(tokenizer, with_tools=False)
        self._probe_with_tools = TemplateProbe(tokenizer, with_tools=True)

    def render(self, messages: Messages, settings: Settings) -> tuple[RenderedChat, ReplyLayout]:
        """A chat's text up to where the model goes on, and the layout of what it is to write."""
        self._tokenizer.require_template()
        callable_tools, required = read_tool_choice(settings.tool_choice, list(settings.tools or ()))
        given_messages = for_template(messages)
        given_keywords = self._keywords(settings)
        if settings.continue_final_message and given_messages[-1]["role"] != "assistant":
            raise InputError("continue_final_message needs an assistant's message at the end. Add one.")

        images = images_by_mark(messages)
        markers = {image.marker for image in images.values()}
        defused_messages, keywords = self._tokenizer.defuse_chat(given_messages, given_keywords, markers)
        is_defused = defused_messages != given_messages or keywords != given_keywords
        has_tool_grammar = any(tool_grammar(tool) for tool in settings.tools or ())
        must_constrain = required or has_tool_grammar or bool(settings.answer_formats)
        chat = self._text(defused_messages, images, keywords, must_constrain=must_constrain)
        if not settings.chat_options and not settings.answer_formats:
            return RenderedChat(chat.text, is_defused, chat.images), ReplyLayout()

        content = given_messages[-1]["content"] if settings.continue_final_message else ""
        syntax = chat.syntax if callable_tools else None
        text, layout = self.replies.layout(chat.text, content, syntax, keywords.get("enable_thinking"), settings)
        return RenderedChat(text, is_defused, chat.images), layout

    def _keywords(self, settings: Settings) -> Json:
        """All that the template is given besides the messages."""
        keywords = dict(settings.template_kwargs or {})
        reserved = {"messages", *inspect.signature(self._tokenizer.inner.apply_chat_template).parameters}
        for key in keywords:
            if key in reserved and key not in ("documents", "add_generation_prompt"):
                raise InputError(f"the template keyword {key!r} is not the template's to take. Leave it out.")
        if settings.think and not self.replies.thinks:
            raise InputError("thinking was asked for, but this model's chat template knows of none. Leave that out.")
        if settings.think is not None:
            keywords = dict.fromkeys(_THINKING_SWITCHES, settings.think) | keywords
        if keywords.get("reasoning_effort") in _EFFORTS:
            keywords["reasoning_effort"] = self._nearest_effort(keywords)
        if settings.continue_final_message:
            keywords |= {"continue_final_message": True, "add_generation_prompt": False}
        if settings.tools:  # Also those that may not be called now, so that the cached prefix holds.
            # A deferred tool is described where the chat has loaded it, for the same reason.
            keywords["tools"] = [as_function(tool) for tool in settings.tools if not tool.get("defer_loading")]
        return keywords

    def _nearest_effort(self, keywords: Json) -> str:
        """The reasoning effort nearest to the one asked for, since some templates refuse all but two or three."""
        asked: str = keywords["reasoning_effort"]
        thinking_efforts = reversed(_EFFORTS[1:])  # Of two that are equally near, the higher one comes first.
        by_distance = sorted(thinking_efforts, key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(asked)))
        for effort in (asked, *by_distance):
            if try_to_render(self._tokenizer, [QUESTION], **keywords | {"reasoning_effort": effort}):
                return effort
        return asked

    def _text(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, *, must_constrain: bool
    ) -> _ChatText:
        """Renders a chat. Its tools are listed by the template if we can read its calls, and otherwise by us."""
        if "tools" not in keywords:
            return self._render_whole(messages, images, keywords, self._probe)

        tools = keywords["tools"]
        can_parse = self.replies.syntax or ("tool_calls" in self.replies.own_fields and not must_constrain)
        if can_parse and self._probe.lists_tools:
            for listed in (tools, [completed_tool(tool) for tool in tools]):
                if try_to_render(self._tokenizer, [QUESTION], tools=listed):
                    chat = self._render_whole(messages, images, keywords | {"tools": listed}, self._probe_with_tools)
                    return chat._replace(syntax=self.replies.syntax)

        messages = with_tool_list(with_rounds_as_text(messages, JSON_LIST), tools)
        other_keywords = {key: value for key, value in keywords.items() if key != "tools"}
        return self._render_whole(messages, images, other_keywords, self._probe)._replace(syntax=JSON_LIST)

    def _render_whole(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, probe: TemplateProbe
    ) -> _ChatText:
        """Renders the first version of the chat of which the template keeps every part."""
        for version in self._versions(messages, probe):
            chat = without_marks(version, images, probe.takes_image_parts)
            text = expand_markers(try_to_render(self._tokenizer, chat.messages, **keywords), chat.images)
            if text and probe.keeps(version):
                return _ChatText(text, chat.images)

        # Either the template gives its reason now, or it is one that leaves messages out by design.
        chat = without_marks(messages, images, probe.takes_image_parts)
        text = expand_markers(self._tokenizer.render(chat.messages, **keywords), chat.images)
        if text is None:
            raise InputError("the chat template does not write each of this chat's images once. Leave them out.")
        return _ChatText(text, chat.images)

    def _versions(self, messages: list[Json], probe: TemplateProbe) -> Iterator[list[Json]]:
        """The chat as it is, and then in ever plainer forms, down to a user's and an assistant's words alone."""
        yield messages
        for message in messages:
            if message["role"] not in ROLES:
                raise InputError(
                    f"the chat template cannot write this chat with the role {reprlib.repr(message['role'])}. "
                    f"Use one of {', '.join(ROLES)}."
                )
        syntax = self.replies.syntax or JSON_LIST
        yield in_template_order(with_rounds_fitted(messages, probe, syntax), probe)

        # Some of Mistral's templates write the system message only if a user's is the last.
        messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
        yield in_template_order(with_rounds_fitted(messages, probe, syntax), probe)
        yield in_template_order(with_rounds_as_text(messages, syntax), probe)
