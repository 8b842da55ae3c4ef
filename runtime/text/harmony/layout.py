"""The messages that one reply in harmony may have, and their grammar."""

from collections.abc import Mapping
from dataclasses import dataclass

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

        messages = self.lark.new_name()  # The rest of the reply, from a role on.
        self._next_message = self.lark.rule(f'{self._tokens[START]} "assistant" {messages}')
        contents = self._contents()
        self.lark.define(messages, self._messages(contents))
        if layout.open_channel:
            self.lark.start = contents[layout.open_channel]
        else:
            self.lark.start = self._next_message if layout.needs_role else messages

    def _contents(self) -> dict[str, str]:
        """For each channel, the rule for the content of a message that is no call, and for all that follows it."""
        end = self._tokens[END]
        goes_on = self.lark.rule(f"{ANY_TEXT} {end} {self._next_message}")
        if self._layout.requires_call:
            return {ANALYSIS: goes_on, COMMENTARY: goes_on, FINAL: goes_on}
        if self._layout.has_format:
            answer = self.lark.rule(f"{formatted_answer(self.lark, self._settings)} {end}?")
            return {ANALYSIS: goes_on, COMMENTARY: goes_on, FINAL: answer}
        may_end = self.lark.rule(f"{ANY_TEXT} ({end} {self._next_message}?)?")
        return {ANALYSIS: goes_on, COMMENTARY: may_end, FINAL: may_end}

    def _messages(self, contents: Mapping[str, str]) -> str:
        layout = self._layout
        call_channels = [ANALYSIS, COMMENTARY] if layout.may_think else [COMMENTARY]
        channels = call_channels if layout.requires_call else [*call_channels, FINAL]
        # The model at times addresses itself, or names a channel before the one that it means. If that were forbidden,
        # it would be left with a call that it did not want.
        to_itself = '" to=assistant"?'
        false_start = f"({self._channel(COMMENTARY)} {to_itself})?"
        alternatives = [f"{self._channel(name)} {to_itself} {self._header_end} {contents[name]}" for name in channels]
        call_channel = self.lark.rule(any_of(map(self._channel, call_channels)))
        alternatives += [self._call(name, schema, call_channel) for name, schema in layout.tools.items()]
        return f"{false_start} {any_of(alternatives)}"

    def _call(self, name: str, schema: Schema, channel: str) -> str:
        recipient = literal(f" to={FUNCTIONS}{name}")
        header = any_of([f"{recipient} {channel} {recipient}?", f"{channel} {recipient} {channel}?"])
        return f"{header} {self._header_end} {SOME_SPACE}? {JsonGrammar(self.lark, schema).rule()}"

    def _channel(self, name: str) -> str:
        return f"{self._tokens[CHANNEL]} {literal(name)}"
