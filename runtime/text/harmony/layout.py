"""The messages that one reply in harmony may have, and their grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.text.constraints.json_grammar import SOME_SPACE, JsonGrammar
from orbitquant.runtime.text.constraints.lark import ANY_TEXT, Lark, any_of, literal
from orbitquant.runtime.text.constraints.schema import Schema
from orbitquant.runtime.text.harmony.markup import (
    ANALYSIS,
    BARE_TYPE,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MARKED_TYPE,
    MESSAGE,
    START,
)
from orbitquant.runtime.text.harmony.parser import HarmonyParser
from orbitquant.runtime.text.replies.interface import Layout, Parser, formatted_answer

# So many messages of free text may come before a call or an answer that the request insists on. The model usually writes
# one or two, but one that would rather say something else could go on for ever.
_MAX_ASIDES = 4


@dataclass(frozen=True, kw_only=True)
class HarmonyLayout(Layout):
    """The layout of a reply in harmony. By default its prompt ends within a header, after the role."""

    ids: Mapping[str, int]  # Of the special tokens.
    needs_role: bool = False  # The prompt ends between two messages.
    open_channel: str | None = None  # The prompt ends within the content of a message on this channel.
    may_think: bool = True

    def grammar(self, settings: Settings) -> Lark | None:
        # Tools that may not be called count too, since the prompt shows them.
        if settings.answer_formats or settings.tools:
            return _HarmonyGrammar(self, settings).lark
        return None

    def parser(self) -> Parser:
        return HarmonyParser(self.tools, self.open_channel, has_format=self.has_format)


class _Rules(NamedTuple):
    """The rules for a whole reply, from each place at which its prompt may end."""

    messages: str  # From after the first role.
    contents: Mapping[str, str]  # From within the first message's content, by its channel.


class _HarmonyGrammar:
    """Writes the rules of a reply: messages of free text, and then a call or an answer.

    No terminal matches a special token, so a text ends where the next one stands. A call ends the reply.
    """

    def __init__(self, layout: HarmonyLayout, settings: Settings) -> None:
        subjects = [*settings.answer_formats, "the tools"] if settings.tools else settings.answer_formats
        self.lark = Lark(" with ".join(subjects))
        self._layout = layout
        self._settings = settings
        self._tokens = {text: f"<[{token}]>" for text, token in layout.ids.items()}
        marked_type = f'" "? {self._tokens[CONSTRAIN]} " "? /{MARKED_TYPE}/'
        self._header_end = self.lark.rule(f'({marked_type} | / {BARE_TYPE}/)? " "? {self._tokens[MESSAGE]}')
        self._aside_channels = [ANALYSIS] if layout.may_think else []
        if layout.tools:  # Otherwise a model that wants a call would write its arguments there, in place of an answer.
            self._aside_channels.append(COMMENTARY)
        self._calls = [self._call(name, schema) for name, schema in layout.tools.items()]

        is_bound = layout.has_format or layout.requires_call or not layout.tools
        messages, contents = self._bound_reply() if is_bound else self._free_reply()
        if layout.open_channel:
            self.lark.start = contents[layout.open_channel]
        else:
            self.lark.start = self._with_role(messages) if layout.needs_role else messages

    def _free_reply(self) -> _Rules:
        """Any run of messages. It may end after any that is meant for the user."""
        messages = self.lark.new_name()
        may_end = self.lark.rule(f"{ANY_TEXT} ({self._tokens[END]} {self._with_role(messages)}?)?")
        contents = {ANALYSIS: self._text_before(messages), COMMENTARY: may_end, FINAL: may_end}
        self.lark.define(messages, self._message(contents, [*self._aside_channels, FINAL]))
        return _Rules(messages, contents)

    def _bound_reply(self) -> _Rules:
        """A few messages of free text, and then a call or an answer, whichever the request allows."""
        answer = {}
        if not self._layout.requires_call:
            text = formatted_answer(self.lark, self._settings) if self._layout.has_format else ANY_TEXT
            answer[FINAL] = self.lark.rule(f"{text} {self._tokens[END]}?")
        # The rules are written from the last message backwards, since each names the one that follows it.
        messages = self._message(answer, list(answer))
        for _ in range(_MAX_ASIDES):
            contents = dict.fromkeys((ANALYSIS, COMMENTARY, FINAL), self._text_before(messages)) | answer
            messages = self._message(contents, [*self._aside_channels, *answer])
        return _Rules(messages, contents)

    def _message(self, contents: Mapping[str, str], channels: Sequence[str]) -> str:
        """The rule for a call, or for a message on one of these channels, from after its role on."""
        # The model at times addresses itself, or names a channel before the one that it means. If that were forbidden,
        # it would be left with a call that it did not want.
        to_itself = '" to=assistant"?'
        false_start = f"({self._channel(COMMENTARY)} {to_itself})?" if self._calls else ""
        texts = [f"{self._channel(name)} {to_itself} {self._header_end} {contents[name]}" for name in channels]
        return self.lark.rule(f"{false_start} {any_of([*texts, *self._calls])}")

    def _text_before(self, messages: str) -> str:
        return self.lark.rule(f"{ANY_TEXT} {self._tokens[END]} {self._with_role(messages)}")

    def _with_role(self, messages: str) -> str:
        return self.lark.rule(f'{self._tokens[START]} "assistant" {messages}')

    def _call(self, name: str, schema: Schema) -> str:
        """The rule for a call, from after its role on. The model at times repeats the recipient or the channel."""
        recipient = literal(f" to={FUNCTIONS}{name}")
        channel = self.lark.rule(any_of(map(self._channel, self._aside_channels)))
        header = any_of([f"{recipient} {channel} {recipient}?", f"{channel} {recipient} {channel}?"])
        # One token may hold the last brace and a line break. Without it, the model might go on with a value instead.
        arguments = f"{SOME_SPACE}? {JsonGrammar(self.lark, schema).rule()} {SOME_SPACE}?"
        return self.lark.rule(f"{header} {self._header_end} {arguments}")

    def _channel(self, name: str) -> str:
        return f"{self._tokens[CHANNEL]} {literal(name)}"
