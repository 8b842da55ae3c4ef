"""Enforces a user's grammar on a string within a reply, whether the model writes that string bare or with JSON's escapes.

llguidance can follow a grammar only on the very bytes of a reply, so we write the grammar again for each spelling. Its
terminals cannot stay as they are: the lexer never backs up, so one that takes any character but a line break would
take the backslash of a line break's escape. A grammar without recursion therefore becomes a single terminal. In any
other, each character is a terminal of its own, which makes masks slower.
"""

import graphlib
import reprlib
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.custom_tools import ToolGrammar
from orbitquant.runtime.text.constraints.expressions import (
    CharacterClass,
    Choice,
    Expression,
    Reference,
    Repeat,
    Series,
    Text,
    leaves,
    read_regex,
)
from orbitquant.runtime.text.constraints.grammar import byte_matcher, failure_reason
from orbitquant.runtime.text.constraints.lark import LONG_TEXT, Lark, any_of, literal
from orbitquant.runtime.text.constraints.lark_reader import read_lark
from orbitquant.runtime.text.constraints.string_patterns import (
    PatternError,
    character_pattern,
    class_members,
    exact_text,
)

MAX_DEFINITIONS = 1000
MAX_CHARACTER_CLASSES = 200  # Each takes a search of Unicode for its members.
_KEPT_GRAMMARS = 16
# What a grammar costs of the request's budget, besides a step for each text, class and reference in it.
_CLASS_STEPS = 100
_TRIAL_STEPS = 100


@lru_cache(_KEPT_GRAMMARS)
def read_string_grammar(grammar: ToolGrammar, subject: str) -> "StringGrammar":
    """Reads and tries out a grammar. One that cannot be enforced is refused under the name `subject`."""
    try:
        if grammar.syntax == "regex":
            return StringGrammar({"start": read_regex(grammar.definition)})
        return StringGrammar(read_lark(grammar.definition))
    except PatternError as error:
        raise InputError(f"{subject} cannot be enforced: {error}. Change it.") from None


class StringGrammar:
    """A grammar for the text of a string. Making one raises PatternError if it cannot be enforced."""

    def __init__(self, definitions: Mapping[str, Expression]) -> None:
        if len(definitions) > MAX_DEFINITIONS:
            raise PatternError(f"it has more than {MAX_DEFINITIONS:,} rules and terminals")
        references = _references_from_start(definitions)
        try:
            names = list(graphlib.TopologicalSorter(references).static_order())
            self.is_recursive = False
        except graphlib.CycleError:
            names = list(reversed(references))
            self.is_recursive = True
        # Without recursion, each of these refers only to those before it.
        self._definitions = {name: definitions[name] for name in names}
        _check_rules_end(self._definitions)

        all_leaves = [leaf for expression in self._definitions.values() for leaf in leaves(expression)]
        classes = {leaf for leaf in all_leaves if isinstance(leaf, CharacterClass)}
        if len(classes) > MAX_CHARACTER_CLASSES:
            raise PatternError(f"it has more than {MAX_CHARACTER_CLASSES} different character classes")
        self.steps = len(all_leaves) + _CLASS_STEPS * len(classes) + _TRIAL_STEPS

        trial = self._matcher(in_json=True)
        if trial.is_error():
            raise PatternError(failure_reason(trial))

    def write(self, lark: Lark, *, in_json: bool) -> str:
        """Adds the grammar to a reply's, and returns its name: a rule's if it is recursive, and else a terminal's."""
        writer = _Writer(lark, in_json=in_json, by_character=self.is_recursive)
        if self.is_recursive:
            writer.names = {name: lark.new_name() for name in self._definitions}
        for name, expression in self._definitions.items():
            if self.is_recursive:
                lark.define(writer.names[name], writer.write(expression))
            else:
                writer.names[name] = lark.terminal(writer.write(expression))
        return writer.names["start"]

    def fits(self, text: str) -> bool:
        """Whether a whole text follows the grammar."""
        matcher = self._bare_matcher.deep_copy()
        return bool(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting())

    @cached_property
    def _bare_matcher(self) -> Any:
        return self._matcher(in_json=False)

    def _matcher(self, *, in_json: bool) -> Any:
        lark = Lark("grammar")
        lark.start = self.write(lark, in_json=in_json)
        return byte_matcher(lark)


class _Writer:
    """Writes expressions in llguidance's Lark, for one spelling of the text."""

    def __init__(self, lark: Lark, *, in_json: bool, by_character: bool) -> None:
        self.names: dict[str, str] = {}  # Ours, by the user's.
        self._lark = lark
        self._in_json = in_json
        self._by_character = by_character

    def write(self, expression: Expression) -> str:
        """The body of a rule or a terminal."""
        if isinstance(expression, Text):
            return self._write_text(expression.text)
        if isinstance(expression, CharacterClass):
            members = class_members(expression.flags, expression.pattern)
            return self._lark.terminal(f"/{character_pattern(members, self._in_json)}/")
        if isinstance(expression, Reference):
            return self.names[expression.name]
        if isinstance(expression, Repeat):
            return self._write_repeat(expression)
        parts = [self.write(part) for part in expression.parts]
        if isinstance(expression, Choice) and len(parts) > 1:
            return any_of(parts)
        return " ".join(parts) or literal("")

    def _write_text(self, text: str) -> str:
        if not text:
            return literal("")
        if len(text) > LONG_TEXT:
            self._lark.has_long_fixed_text = True
        pieces = list(text) if self._by_character else [text]
        return " ".join(self._lark.terminal(f"/{exact_text(piece, in_json=self._in_json)}/") for piece in pieces)

    def _write_repeat(self, repeat: Repeat) -> str:
        if repeat.most == 0:  # llguidance refuses that count.
            return literal("")
        most = "" if repeat.most is None else repeat.most
        return f"({self.write(repeat.part)}){{{repeat.least},{most}}}"


def _references_from_start(definitions: Mapping[str, Expression]) -> dict[str, list[str]]:
    """The names that each definition refers to, for `start` and for all that can be reached from it."""
    references: dict[str, list[str]] = {}
    pending = ["start"]
    while pending:
        name = pending.pop()
        if name in references:
            continue
        if name not in definitions:
            raise PatternError(f"it does not define {reprlib.repr(name)}")
        references[name] = [leaf.name for leaf in leaves(definitions[name]) if isinstance(leaf, Reference)]
        pending += references[name]
    return references


def _check_rules_end(definitions: Mapping[str, Expression]) -> None:
    """Refuses a rule that can never be finished, since a reply that had begun it could not end either."""
    endless = dict(definitions)
    while endless:
        count = len(endless)
        for name, expression in list(endless.items()):
            if _can_end(expression, endless):
                del endless[name]
        if len(endless) == count:
            raise PatternError(f"its rule {reprlib.repr(next(iter(endless)))} can never end")


def _can_end(expression: Expression, endless: Mapping[str, Expression]) -> bool:
    if isinstance(expression, Reference):
        return expression.name not in endless
    if isinstance(expression, Series):
        return all(_can_end(part, endless) for part in expression.parts)
    if isinstance(expression, Choice):
        return any(_can_end(part, endless) for part in expression.parts)
    if isinstance(expression, Repeat):
        return expression.least == 0 or _can_end(expression.part, endless)
    return True
