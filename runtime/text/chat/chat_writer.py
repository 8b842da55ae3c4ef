"""Renders a chat with the model's template, after rewriting whatever that template would refuse or drop."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from orbitquant.errors import InputError
from orbitquant.runtime.support.custom_tools import tool_grammar
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json, read_tool_choice
from orbitquant.runtime.text.chat.image_marks import ShownImage, expand_markers, without_marks
from orbitquant.runtime.text.chat.template_probes import QUESTION, TemplateProbe, try_to_render
from orbitquant.runtime.text.chat.tool_messages import (
    completed_tool,
    with_rounds_as_text,
    with_rounds_fitted,
    with_tool_list,
)
from orbitquant.runtime.text.chat.turn_order import ROLES, in_template_order
from orbitquant.runtime.text.replies.call_syntax import JSON_LIST
from orbitquant.runtime.text.replies.inline_format import InlineFormat
from orbitquant.runtime.text.replies.interface import ChatText
from orbitquant.runtime.text.tokens.tokenizer import Tokenizer


class ChatWriter(ABC):
    """Writes chats for the models of one format of replies."""

    defuses_every_role = False  # Whether special tokens are plain text in a system's and an assistant's words too.

    def with_instructions(self, messages: list[Json], settings: Settings) -> list[Json]:
        """The checked messages, with whatever this format tells the model of the settings. By default that is nothing."""
        return messages

    @abstractmethod
    def write(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, settings: Settings
    ) -> ChatText:
        """Renders messages that have been checked and defused. `images` are keyed by their marks."""


class ProbingWriter(ChatWriter):
    """Writes chats with any template, and finds what that can take by trying it out."""

    def __init__(self, tokenizer: Tokenizer, replies: InlineFormat) -> None:
        self._tokenizer = tokenizer
        self._replies = replies
        self._probe = TemplateProbe(tokenizer, with_tools=False)
        self._probe_with_tools = TemplateProbe(tokenizer, with_tools=True)

    def write(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, settings: Settings
    ) -> ChatText:
        """Renders a chat. Its tools are listed by the template if we can read its calls, and otherwise by us."""
        if "tools" not in keywords:
            return self._render_whole(messages, images, keywords, self._probe)

        tools = keywords["tools"]
        _, requires_call = read_tool_choice(settings.tool_choice, list(settings.tools or ()))
        has_tool_grammar = any(tool_grammar(tool) for tool in settings.tools or ())
        must_constrain = requires_call or has_tool_grammar or bool(settings.answer_formats)
        can_parse = self._replies.syntax or ("tool_calls" in self._replies.own_fields and not must_constrain)
        if can_parse and self._probe.lists_tools:
            for listed in (tools, [completed_tool(tool) for tool in tools]):
                if try_to_render(self._tokenizer, [QUESTION], tools=listed):
                    chat = self._render_whole(messages, images, keywords | {"tools": listed}, self._probe_with_tools)
                    return chat._replace(syntax=self._replies.syntax)

        messages = with_tool_list(with_rounds_as_text(messages, JSON_LIST), tools)
        other_keywords = {key: value for key, value in keywords.items() if key != "tools"}
        return self._render_whole(messages, images, other_keywords, self._probe)._replace(syntax=JSON_LIST)

    def _render_whole(
        self, messages: list[Json], images: Mapping[str, ShownImage], keywords: Json, probe: TemplateProbe
    ) -> ChatText:
        """Renders the first version of the chat of which the template keeps every part."""
        for version in self._versions(messages, probe):
            chat = without_marks(version, images, probe.takes_image_parts)
            text = expand_markers(try_to_render(self._tokenizer, chat.messages, **keywords), chat.images)
            if text and probe.keeps(version):
                return ChatText(text, chat.images)

        # Either the template gives its reason now, or it is one that leaves messages out by design.
        chat = without_marks(messages, images, probe.takes_image_parts)
        return with_images(self._tokenizer.render(chat.messages, **keywords), chat.images)

    def _versions(self, messages: list[Json], probe: TemplateProbe) -> Iterator[list[Json]]:
        """The chat as it is, and then in ever plainer forms, down to a user's and an assistant's words alone."""
        yield messages
        check_roles(messages)
        syntax = self._replies.syntax or JSON_LIST
        yield in_template_order(with_rounds_fitted(messages, probe, syntax), probe)

        # Some of Mistral's templates write the system message only if a user's is the last.
        messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
        yield in_template_order(with_rounds_fitted(messages, probe, syntax), probe)
        yield in_template_order(with_rounds_as_text(messages, syntax), probe)


def check_roles(messages: list[Json]) -> None:
    """Refuses a chat that has to be rewritten, if it has a role that we do not know."""
    for message in messages:
        if message["role"] not in ROLES:
            raise InputError(
                f"the chat template cannot write this chat with the role {reprlib.repr(message['role'])}. "
                f"Use one of {', '.join(ROLES)}."
            )


def with_images(text: str, images: list[ShownImage]) -> ChatText:
    """A rendered chat with each image's expansion in place of its marker."""
    expanded = expand_markers(text, images)
    if expanded is None:
        raise InputError("the chat template does not write each of this chat's images once. Leave them out.")
    return ChatText(expanded, images)
