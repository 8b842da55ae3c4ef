"""The parts that a reply may have: thinking, then an answer or tool calls. Its grammar and its parser follow it."""

from dataclasses import dataclass, field

from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.constraints.json_grammar import OUTER_SPACE, SOME_SPACE
from orbitquant.runtime.text.constraints.lark import ANY_BYTES, ANY_TEXT, Lark, all_of, any_of, literal, text_without
from orbitquant.runtime.text.replies.call_syntax import CallForm, CallSyntax
from orbitquant.runtime.text.replies.interface import Layout, Parser, formatted_answer
from orbitquant.runtime.text.replies.reply_parser import ReplyParser
from orbitquant.runtime.text.replies.template_parser import TemplateParser


@dataclass(frozen=True)
class ThinkingMarkers:
    """The texts between which a family of models thinks."""

    opening: str
    closing: str
    answer_opening: str = ""  # Some families wrap the answer as well.
    answer_closing: str = ""
    control_token: str = ""  # The special token with which the opening begins, if it has one.


@dataclass(frozen=True, kw_only=True)
class ReplyLayout(Layout):
    """The layout of a reply whose markers stand within its text. By default it is one piece of text."""

    thinking: ThinkingMarkers | None = None  # None if the reply cannot think.
    is_thinking: bool = False  # The prompt has opened it.
    syntax: CallSyntax | None = None  # With tools, None means that only `own_fields` knows it.
    barred_syntax: CallSyntax | None = None  # Of the tools that the prompt shows, if none may be called.
    parallel: bool = True
    own_fields: Json = field(default_factory=dict)  # Of the tokenizer's response template, if that reads the reply.

    def grammar(self, settings: Settings) -> Lark | None:
        if settings.answer_formats or self.syntax:
            return _ReplyGrammar(self, settings).lark
        if self.barred_syntax:
            lark = Lark("tool_choice")
            lark.start = lark.terminal(_text_without_calls(self.barred_syntax))
            return lark
        return None

    def parser(self) -> Parser | None:
        if self.own_fields:
            return TemplateParser(self)
        if self.thinking or self.syntax:
            return ReplyParser(self)
        return None


class _ReplyGrammar:
    """Writes the rules of a reply. Within free text, a call is constrained from its trigger on."""

    def __init__(self, layout: ReplyLayout, settings: Settings) -> None:
        subjects = [*settings.answer_formats, "the tools"] if layout.syntax else settings.answer_formats
        self.lark = Lark(" with ".join(subjects))
        self._layout = layout
        self._settings = settings
        self._is_free = not settings.answer_formats and not layout.requires_call
        # Whitespace that a regex or a grammar forbids would commit the reply to a marker.
        self._gap = OUTER_SPACE if settings.regex is None and settings.grammar is None else ""
        self._forms: list[CallForm] = []
        if layout.syntax:
            self._forms = layout.syntax.forms(self.lark, layout.tools, parallel=layout.parallel)
        self._free_text = self.lark.new_name()
        self.lark.define(self._free_text, self._text_with_calls(ANY_TEXT))
        self.lark.start = self._whole_reply()

    def _whole_reply(self) -> str:
        answer = self.lark.rule(self._free_answer() if self._is_free else self._bound_answer())
        markers = self._layout.thinking
        if markers is None:
            return answer
        thinking = self._thinking(markers, answer)
        if self._layout.is_thinking:
            return thinking
        opening = self.lark.lazy_rule(f"/({self._gap})/ {literal(markers.opening.rstrip())}")
        return f"{opening} {thinking} | {answer}"

    def _thinking(self, markers: ThinkingMarkers, answer: str) -> str:
        """The thinking and all that follows it. Once it holds a whole call, the reply needs nothing more."""
        closing = self.lark.text_through(literal(markers.closing))
        if not self._gap:
            closing += r" /\n\n?/?"
        before_call = self.lark.new_name()
        after_call = self.lark.new_name()
        for name in (before_call, after_call):
            may_end = self._is_free or name == after_call
            alternatives = [f"{closing} {answer}"]
            if may_end:
                alternatives += [ANY_TEXT, f"{closing} {SOME_SPACE}?" if self._gap else closing]
            for form in self._forms:
                if not form.begins_answer:
                    alternatives.append(self._after_text(ANY_TEXT, form, after_call, name, may_end=may_end))
            self.lark.define(name, any_of(alternatives))
        return before_call

    def _free_answer(self) -> str:
        """An answer that may be any text, with or without calls."""
        syntax = self._layout.syntax
        if syntax is None or not syntax.unmarked_trigger:
            return self._free_text
        text = all_of([ANY_TEXT, f"~(/{OUTER_SPACE}{syntax.unmarked_trigger}/ {ANY_BYTES})"])
        unmarked = [f"{self._block(form)} {self._after_call(form)}" for form in self._forms if form.begins_answer]
        return any_of([self._text_with_calls(self.lark.terminal(text)), *unmarked])

    def _text_with_calls(self, text: str) -> str:
        alternatives = [text]
        for form in self._forms:
            if not form.begins_answer:
                alternatives.append(self._after_text(text, form, self._after_call(form), self._free_text, may_end=True))
        return any_of(alternatives)

    def _after_text(self, text: str, form: CallForm, after_call: str, after_mention: str, *, may_end: bool) -> str:
        """Some text and then a block of calls, or a mere mention of its marker, each with the rule that follows it."""
        trigger = self.lark.lazy_rule(f"{text} /{form.trigger}/")
        if not form.mention:
            return f"{trigger} {form.rest} {after_call}"
        either = f"({form.rest} {after_call} | {form.mention} {after_mention})"
        return f"{trigger} {either}?" if may_end else f"{trigger} {either}"

    def _bound_answer(self) -> str:
        """An answer that must be calls, or must follow the request's schema, regex or grammar."""
        alternatives = [f"{self._block(form)} {self._after_call(form)}" for form in self._forms]
        if not self._layout.requires_call:
            alternatives.append(formatted_answer(self.lark, self._settings))
        return any_of(alternatives)

    def _block(self, form: CallForm) -> str:
        return f"{self.lark.lazy_rule(f'/{self._gap}{form.trigger}/')} {form.rest}"

    def _after_call(self, form: CallForm) -> str:
        """What may follow a block of calls: nothing, any text, or only more blocks."""
        if form.is_last or not self._layout.parallel:
            return ""
        if self._is_free and self._layout.syntax and self._layout.syntax.closing:
            return self._free_text
        blocks = [
            f"{self.lark.lazy_rule(f'/{OUTER_SPACE}{each.trigger}/')} {each.rest}"
            for each in self._forms
            if not each.is_last
        ]
        return f"{any_of(blocks)}* {SOME_SPACE}?"


def _text_without_calls(syntax: CallSyntax) -> str:
    """A terminal for text that may name the opening marker within a line, but begins no call."""
    conditions = [
        text_without(f"/{syntax.trigger({})}/"),
        rf'~(({ANY_BYTES} "\n")? /{syntax.opening_pattern}/ {ANY_BYTES})',
    ]
    if syntax.unmarked_trigger:
        conditions.append(f"~(/{OUTER_SPACE}{syntax.unmarked_trigger}/ {ANY_BYTES})")
    return all_of(conditions)
