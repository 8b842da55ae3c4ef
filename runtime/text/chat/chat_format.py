"""Turns a chat and its settings into the text of a prompt, and the layout of its reply."""

import inspect

from orbitquant.errors import InputError
from orbitquant.runtime.support.custom_tools import as_function
from orbitquant.runtime.support.options import EFFORTS, Messages, Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.chat.chat_writer import ChatWriter, ProbingWriter
from orbitquant.runtime.text.chat.messages import for_template, images_by_mark
from orbitquant.runtime.text.chat.template_probes import QUESTION, try_to_render
from orbitquant.runtime.text.harmony.format import HarmonyFormat, speaks_harmony
from orbitquant.runtime.text.harmony.writer import HarmonyWriter
from orbitquant.runtime.text.replies.inline_format import InlineFormat
from orbitquant.runtime.text.replies.interface import Layout, ReplyFormat
from orbitquant.runtime.text.replies.reply_layout import ReplyLayout
from orbitquant.runtime.text.tokens.tokenizer import RenderedChat, Tokenizer

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The first is Qwen's, and the second Granite's.


class ChatFormat:
    """Turns messages, tools and template keywords into the prompt of one model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.replies, self._writer = _format_and_writer(tokenizer)

    def render(self, messages: Messages, settings: Settings) -> tuple[RenderedChat, Layout]:
        """A chat's text up to where the model goes on, and the layout of what it is to write."""
        self._tokenizer.require_template()
        given_messages = self._writer.with_instructions(for_template(messages), settings)
        given_keywords = self._keywords(settings)
        if settings.continue_final_message and given_messages[-1]["role"] != "assistant":
            raise InputError("continue_final_message needs an assistant's message at the end. Add one.")

        images = images_by_mark(messages)
        markers = {image.marker for image in images.values()}
        defused_messages, keywords = self._tokenizer.defuse_chat(
            given_messages, given_keywords, markers, in_every_role=self._writer.defuses_every_role
        )
        is_defused = defused_messages != given_messages or keywords != given_keywords
        chat = self._writer.write(defused_messages, images, keywords, settings)
        if not settings.chat_options and not settings.answer_formats:
            return RenderedChat(chat.text, is_defused, tuple(chat.images)), ReplyLayout()

        content = given_messages[-1]["content"] if settings.continue_final_message else ""
        text, layout = self.replies.layout(chat, content, keywords.get("enable_thinking"), settings)
        return RenderedChat(text, is_defused, tuple(chat.images)), layout

    def _keywords(self, settings: Settings) -> Json:
        """All that the template is given besides the messages."""
        keywords = dict(settings.template_kwargs or {})
        reserved = {"messages", *inspect.signature(self._tokenizer.inner.apply_chat_template).parameters}
        for key in keywords:
            if key in reserved and key not in ("documents", "add_generation_prompt"):
                raise InputError(f"the template keyword {key!r} is not the template's to take. Leave it out.")
        if settings.reasoning_effort:
            keywords.setdefault("reasoning_effort", settings.reasoning_effort)
        think = self._thinking_switch(settings, has_effort="reasoning_effort" in keywords)
        if think is not None:
            keywords = dict.fromkeys(_THINKING_SWITCHES, think) | keywords
        if keywords.get("reasoning_effort") in EFFORTS:
            keywords["reasoning_effort"] = self._nearest_effort(keywords)
        if settings.continue_final_message:
            keywords |= {"continue_final_message": True, "add_generation_prompt": False}
        if settings.tools:  # Also those that may not be called now, so that the cached prefix holds.
            # A deferred tool is described where the chat has loaded it, for the same reason.
            keywords["tools"] = [as_function(tool) for tool in settings.tools if not tool.get("defer_loading")]
        return keywords

    def _thinking_switch(self, settings: Settings, *, has_effort: bool) -> bool | None:
        """Whether the model is to think, or None if that is left to its template."""
        think = settings.think
        if think is None and settings.reasoning_effort:
            think = settings.reasoning_effort != "none"
        if not think or self.replies.thinks:
            return think
        if has_effort:  # Clients send one to any model.
            return None
        raise InputError("thinking was asked for, but this model's chat template knows of none. Leave that out.")

    def _nearest_effort(self, keywords: Json) -> str:
        """The reasoning effort nearest to the one asked for, since some models know only two or three."""
        asked: str = keywords["reasoning_effort"]
        thinking_efforts = reversed(EFFORTS[1:])  # Of two that are equally near, the higher one comes first.
        by_distance = sorted(thinking_efforts, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(asked)))
        known = [effort for effort in (asked, *by_distance) if effort in self.replies.efforts]
        for effort in known:
            if try_to_render(self._tokenizer, [QUESTION], **keywords | {"reasoning_effort": effort}):
                return effort
        return asked


def _format_and_writer(tokenizer: Tokenizer) -> tuple[ReplyFormat, ChatWriter]:
    """How a model's replies are read and its chats are written, as its tokenizer and its template show."""
    if speaks_harmony(tokenizer):
        return HarmonyFormat(tokenizer), HarmonyWriter(tokenizer)
    replies = InlineFormat(tokenizer)
    return replies, ProbingWriter(tokenizer, replies)
