"""The parts of which a user's grammar is made, and how a regular expression is read as such parts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from orbitquant.runtime.text.constraints.string_patterns import (
    END_ANCHORS,
    START_ANCHORS,
    PatternError,
    PatternItem,
    parse_pattern,
    split_flags,
)

_OPERATOR_COUNTS = {"?": "0,1", "*": "0,", "+": "1,"}
_BRACED_ESCAPE = re.compile(r"\\\\|\\[xuU]\{([0-9a-fA-F]{1,8})\}")
_ESCAPE_OR_NAMED_CLASS = re.compile(r"\\.|\[:\w+:\]", re.DOTALL)


@dataclass(frozen=True)
class Text:
    """Exactly this text."""

    text: str


@dataclass(frozen=True)
class CharacterClass:
    """One character of a class, which is written as in a regular expression."""

    pattern: str
    flags: str = ""


@dataclass(frozen=True)
class Reference:
    """Whatever the rule or the terminal of this name stands for."""

    name: str


@dataclass(frozen=True)
class Series:
    """Parts that follow one another."""

    parts: "list[Expression]"


@dataclass(frozen=True)
class Choice:
    """One of several parts."""

    parts: "list[Expression]"


@dataclass(frozen=True)
class Repeat:
    """A part that comes a number of times."""

    part: "Expression"
    least: int
    most: int | None


Expression = Text | CharacterClass | Reference | Series | Choice | Repeat


def leaves(expression: Expression) -> Iterator[Text | CharacterClass | Reference]:
    """The texts, character classes and references within an expression."""
    if isinstance(expression, Series | Choice):
        for part in expression.parts:
            yield from leaves(part)
    elif isinstance(expression, Repeat):
        yield from leaves(expression.part)
    else:
        yield expression


def repeated(part: Expression, quantifier: str) -> Repeat:
    """A part under a quantifier: ?, *, +, {2}, {2,}, {,5} or {2,5}."""
    counts = _OPERATOR_COUNTS.get(quantifier, quantifier.strip("{}")).split(",")
    least = int(counts[0] or 0)
    most = int(counts[-1]) if counts[-1] else None
    if most is not None and most < least:
        raise PatternError(f"the counts in {quantifier} are in the wrong order")
    return Repeat(part, least, most)


def read_regex(pattern: str, flags: str = "", *, is_terminal: bool = False) -> Expression:
    """The texts that a regular expression matches as a whole. With `is_terminal`, more of a grammar may follow it."""
    leading_flags, pattern = split_flags(_BRACED_ESCAPE.sub(_without_braces, pattern))
    alternatives = parse_pattern(pattern)
    _drop_outer_anchors(alternatives, START_ANCHORS, edge=0)
    _drop_outer_anchors(alternatives, END_ANCHORS, edge=-1)
    return _read_group(alternatives, flags + leading_flags, is_terminal)


def _without_braces(escape: re.Match[str]) -> str:
    """Rust's escape of a code point, in the form that Python knows."""
    return rf"\U{escape[1]:0>8}" if escape[1] else escape[0]


def _drop_outer_anchors(alternatives: list[list[PatternItem]], anchors: tuple[str, ...], edge: int) -> None:
    """Takes out the anchors at one edge of a pattern, where they say nothing. `edge` is the index of that edge."""
    for items in alternatives:
        while items and items[edge].is_anchor(anchors):
            del items[edge]
        if items and not items[edge].quantifier:
            _drop_outer_anchors(items[edge].alternatives or [], anchors, edge)


def _read_group(alternatives: list[list[PatternItem]], flags: str, is_terminal: bool) -> Expression:
    return Choice([Series([_read_item(item, flags, is_terminal) for item in items]) for items in alternatives])


def _read_item(item: PatternItem, flags: str, is_terminal: bool) -> Expression:
    if item.is_lazy and is_terminal:  # It would end the terminal at its first match, which we do not follow.
        raise PatternError(f"it has the lazy quantifier {item.quantifier}?")
    if item.alternatives is None:
        part = _read_characters(item.text, flags)
    else:
        part = _read_group(item.alternatives, flags + item.flags, is_terminal)
    return repeated(part, item.quantifier) if item.quantifier else part


def _read_characters(pattern: str, flags: str) -> Expression:
    if pattern in START_ANCHORS + END_ANCHORS:
        raise PatternError("it has an anchor in its middle")
    # Rust and Python read each of these differently, so the author's meaning is not known.
    if pattern == "{":
        raise PatternError("it has a { that is neither a count nor escaped")
    if pattern.startswith("[") and re.search(r"\[|&&|--|~~", _ESCAPE_OR_NAMED_CLASS.sub("_", pattern[1:])):
        raise PatternError("it has a class with an unescaped [, &&, -- or ~~ in it")

    if len(pattern) == 1 and pattern != "." and "i" not in flags:
        return Text(pattern)
    if re.search(r"\\[wW]", pattern):  # As under the option `regex`, a word may be of any script.
        flags += "u"
    return CharacterClass(pattern, "".join(sorted(set(flags))))
