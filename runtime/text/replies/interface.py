"""What the rest of the runtime knows of a format of replies.

A model has a ReplyFormat, which gives each request a Layout, which gives that request's grammar and parser. There are
two kinds: markers within one text (`inline_format.py`), and gpt-oss's messages on channels (`harmony/`).
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from orbitquant.runtime.support.custom_tools import as_function
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import read_tool_choice
from orbitquant.runtime.text.chat.image_marks import ShownImage
from orbitquant.runtime.text.constraints.json_grammar import SOME_SPACE, JsonGrammar
from orbitquant.runtime.text.constraints.lark import Lark
from orbitquant.runtime.text.constraints.schema import Budget, Schema
from orbitquant.runtime.text.replies.arguments import tool_schema
from orbitquant.runtime.text.replies.call_syntax import CallSyntax, Tools
from orbitquant.runtime.text.replies.parts import Parts


class ChatText(NamedTuple):
    """A chat as it has been written for the model."""

    text: str
    images: list[ShownImage]  # In the order of their placeholders.
    syntax: CallSyntax | None = None  # How the text asks the model to write calls, if there is a choice.


class Parser(Protocol):
    """Splits a reply's text into thinking, answer and tool calls as it arrives."""

    @property
    def is_thinking(self) -> bool:
        """Whether the text so far ends within the thinking."""

    def push(self, piece: str) -> Parts:
        """Takes more of the reply's text, and returns what can be shown now."""

    def finish(self, *, was_cut: bool) -> Parts:
        """What was held back. `was_cut` says that the model did not end the reply itself."""


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """The parts that one reply may have, and how far its prompt has come."""

    begun: str = ""  # What the prompt holds of the answer.
    has_format: bool = False  # A schema, a regex or a grammar governs the answer.
    tools: Tools = field(default_factory=dict)  # Those that may be called.
    requires_call: bool = False
    # The special tokens that the parser needs, each with the text that it is to get for it.
    markers: Mapping[int, str] = field(default_factory=dict)

    @abstractmethod
    def grammar(self, settings: Settings) -> Lark | None:
        """The grammar that the reply must follow, or None if it is free."""

    @abstractmethod
    def parser(self) -> Parser | None:
        """A parser for the reply, or None if all of it is the answer."""


class ReplyFormat(ABC):
    """The markup of one model's replies, from which each request's layout is made."""

    efforts: Collection[str]  # The reasoning efforts that the model may know. Its template may refuse some of them.

    @property
    @abstractmethod
    def thinks(self) -> bool:
        """Whether the model can think before it answers."""

    @property
    @abstractmethod
    def markers(self) -> dict[int, str]:
        """The special tokens that a grammar spells out like any text."""

    @abstractmethod
    def end_ids(self, configured: Sequence[int]) -> list[int]:
        """The ids that end a reply in a chat, given those that the model's folder names."""

    @abstractmethod
    def layout(self, chat: ChatText, content: str, enable_thinking: object, settings: Settings) -> tuple[str, Layout]:
        """A chat's final text, and the layout of its reply.

        `content` is how that reply has begun, and `enable_thinking` what the template was given under that name.
        """

    @abstractmethod
    def plain_layout(self, prompt: Sequence[int]) -> Layout:
        """The layout for a chat without options."""


def callable_tools(settings: Settings) -> tuple[Tools, bool]:
    """The tools that a reply may call, and whether it must call one."""
    tools, requires_call = read_tool_choice(settings.tool_choice, list(settings.tools or ()))
    budget = Budget()
    return {as_function(tool)["function"]["name"]: tool_schema(tool, budget) for tool in tools}, requires_call


def formatted_answer(lark: Lark, settings: Settings) -> str:
    """Adds the rules of an answer under the request's schema, regex or grammar, and returns their expression."""
    if settings.json_schema is not None:
        schema = Schema(settings.json_schema, "json_schema", strict=settings.strict_schema, budget=Budget())
        return f"{SOME_SPACE}? {JsonGrammar(lark, schema).rule()}"
    if settings.regex is not None:
        return lark.regex(settings.regex)
    assert settings.grammar is not None
    return lark.grammar(settings.grammar)
