"""Writes the grammar of the JSON values that fit a schema.

llguidance has a compiler of schemas too, but it fixes the order of properties, and forbids escapes and exponents
wherever a value has a pattern or a bound. Under it, a model that prefers those would write another value.
"""

import itertools
import json
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from orbitquant.runtime.text.constraints.grammar import byte_tokenizer
from orbitquant.runtime.text.constraints.lark import NO_TEXT, Lark, all_of, any_of, literal, text_without
from orbitquant.runtime.text.constraints.member_order import Member, Members, members_rule
from orbitquant.runtime.text.constraints.number_patterns import Bound, number_terminal
from orbitquant.runtime.text.constraints.schema import Schema
from orbitquant.runtime.text.constraints.shape import UNREACHABLE_COUNT, Shape, type_of
from orbitquant.runtime.text.constraints.string_grammar import StringGrammar
from orbitquant.runtime.text.constraints.string_patterns import (
    FORMATS,
    PatternError,
    any_character,
    class_count,
    exact_text,
    matching_text,
)

# Whitespace is bounded, so that a lost model cannot spend its tokens on it. Inner values need room to be indented.
OUTER_SPACE = r"[ \t\r\n]{0,13}"
SPACE = r"[ \t\r\n]{0,100}"
SOME_SPACE = r"/[ \t\r\n]{1,13}/"  # OUTER_SPACE as a terminal of its own, which must not be empty.
_MAX_DEPTH = 24  # Of Python's recursion. Deeper values are written afterwards.
_LONG_TEXT = 256  # A longer fixed text has two spellings, and not several for each character.
_MAX_KEY_PATTERNS = 6  # Each combination of them is a kind of key.
_MAX_COUNTED_MEMBERS = 1 << 16
# What these cost of the request's budget: a search of Unicode for a class's members, and a trial in llguidance.
_CLASS_STEPS = 100
_TRIAL_STEPS = 100
_CHARACTERS_PER_STEP = 50  # Of a terminal.
_ESCAPED_LETTER = r"/\x5cu00(3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF])/"


class JsonGrammar:
    """Adds the rules for one schema. Where no value fits, a method returns an empty string in place of a rule."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self._lark = lark
        self._schema = schema
        self._rules: dict[frozenset[int], str] = {}  # By the identities of the schemas that a value must fit.
        self._depth = 0
        self._postponed: list[tuple[str, Sequence[Any]]] = []
        self._contradiction = "no value fits it"

    def rule(self) -> str:
        """The rule for the schema's values."""
        rule = self._root_rule([self._schema.root])
        if not rule:
            self._schema.cannot_enforce(self._contradiction)
            self._schema.give_up()
            rule = self._root_rule([self._schema.root])
        self.finish()
        return rule

    def finish(self) -> None:
        """Writes the rules that lay too deep."""
        while self._postponed:
            name, schemas = self._postponed.pop()
            self._lark.define(name, self._value_body(schemas, SPACE) or self._lark.terminal(NO_TEXT))

    def _root_rule(self, schemas: Sequence[Any]) -> str:
        body = self._value_body(schemas, OUTER_SPACE)
        return self._lark.rule(body) if body else ""

    def _value(self, schemas: Sequence[Any]) -> str:
        """The rule for a value that fits all these schemas."""
        key = frozenset(id(schema) for schema in schemas if schema is not True)
        if key in self._rules:
            return self._rules[key]
        name = self._lark.new_name()
        self._rules[key] = name
        if self._depth == _MAX_DEPTH:
            self._postponed.append((name, schemas))
            return name
        self._depth += 1
        body = self._value_body(schemas, SPACE)
        self._depth -= 1
        self._lark.define(name, body or self._lark.terminal(NO_TEXT))
        # `name` serves the references from within the value. Later ones share a rule with all values of the same kind.
        self._rules[key] = self._lark.rule(body) if body else ""
        return self._rules[key]

    def _value_body(self, schemas: Sequence[Any], space: str) -> str:
        """The alternatives of a value's rule. `space` is the whitespace that may stand between its parts."""
        shapes = self._schema.shapes(schemas)
        terminals = []
        for shape in shapes:
            terminals += self._scalars(shape)
            string = self._string(shape)
            if string:
                terminals.append(string)
        rules = [rule for shape in shapes for rule in self.compounds(shape, space)]
        if terminals:
            rules.append(self._lark.terminal(any_of(terminals)))
        return " | ".join(rules)

    def compounds(self, shape: Shape, space: str) -> list[str]:
        """The rules of a shape's values that are more than a terminal."""
        if shape.choices is not None:
            return []
        rules = []
        if "string" in shape.types and self._schema.recursive_grammar:
            rules.append(self._recursive_string(self._schema.recursive_grammar))
        if "array" in shape.types:
            rules.append(self._array(shape, space))
        if "object" in shape.types:
            rules.append(self._object(shape, space))
        if "integer" in shape.types and self._multiples(shape):
            rules.append(self._lark.json(self._multiples(shape)))
        return [rule for rule in rules if rule]

    # Scalars

    def _word(self, value: bool | None) -> str:
        return literal(json.dumps(value))

    def _scalars(self, shape: Shape) -> list[str]:
        """The terminals of a shape's null, booleans and numbers."""
        terminals = []
        for word in (None, True, False):
            is_listed = shape.choices is None or any(choice is word for choice in shape.choices)
            if is_listed and type_of(word) in shape.types:
                terminals.append(self._word(word))
        if shape.choices is not None:
            for choice in shape.choices:
                if type_of(choice) in ("integer", "number") and _is_allowed(choice, shape):
                    terminals.append(_exact_number(choice))
        elif "integer" in shape.types and not self._multiples(shape):
            terminals.append(self._number(shape))
        return [terminal for terminal in terminals if terminal]

    def _number(self, shape: Shape) -> str:
        lower = _bounds(shape, "minimum", "exclusiveMinimum")
        upper = _bounds(shape, "maximum", "exclusiveMaximum")
        terminal = number_terminal(lower, upper, is_integer="number" not in shape.types)
        self._schema.spend_once(terminal, len(terminal) // _CHARACTERS_PER_STEP)
        if lower and upper and not _has_text(terminal):
            return self._never("no number lies between its minimum and its maximum")
        return terminal

    def _multiples(self, shape: Shape) -> dict[str, Any]:
        """A schema for llguidance, which alone can follow a multipleOf. It is empty if none is to be followed."""
        if not shape.each("multipleOf"):
            return {}
        keywords = ("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        conditions = [{keyword: value} for keyword in keywords for value in shape.each(keyword)]
        schema = {"type": "number" if "number" in shape.types else "integer", "allOf": conditions}
        self._schema.spend_once(json.dumps(schema), _TRIAL_STEPS)
        if _has_text(f"%json {json.dumps(schema)}", name="value"):
            return schema
        self._schema.cannot_enforce("its multipleOf is too fine, or has no multiple within its bounds")
        return {}

    # Strings

    def _string(self, shape: Shape) -> str:
        text = self._text(shape, in_json=True)
        return _in_quotes(text) if text else ""

    def _recursive_string(self, grammar: StringGrammar) -> str:
        """The rules of a string under a recursive grammar, which no terminal can follow."""
        return _in_quotes(grammar.write(self._lark, in_json=True))

    def _text(self, shape: Shape, *, in_json: bool) -> str:
        """The terminal of what stands between the quotes of a shape's strings."""
        if "string" not in shape.possible_types or self._schema.recursive_grammar:
            return ""
        if self._schema.string_grammar:
            return self._schema.string_grammar.write(self._lark, in_json=in_json)
        least = shape.least("minLength")
        most = shape.most("maxLength")
        if least >= UNREACHABLE_COUNT or (most is not None and least > most):
            return self._never("its minLength is above its maxLength")
        conditions = []
        if shape.choices is not None:
            texts = [choice for choice in shape.choices if isinstance(choice, str) and len(choice) >= least]
            texts = [text for text in texts if most is None or len(text) <= most]
            if not texts:
                return ""
            conditions.append(any_of(self._exact_text(text, in_json=in_json) for text in texts))
        elif least or most is not None:
            conditions.append(f"/{any_character(in_json=in_json)}{{{least},{'' if most is None else most}}}/")
        for pattern in self._string_patterns(shape):
            terminal = self._matching_text(pattern, in_json=in_json)
            if not terminal:
                continue
            self._schema.spend_once(all_of([*conditions, terminal]), _TRIAL_STEPS)
            if _has_text(all_of([*conditions, terminal])):
                conditions.append(terminal)
            elif shape.choices is not None:
                return self._never("none of its enum fits its pattern")
            else:
                self._schema.cannot_enforce(f"no string was found for its pattern {reprlib.repr(pattern)}")
        return all_of(conditions or [f"/{any_character(in_json=in_json)}*/"])

    def _string_patterns(self, shape: Shape) -> list[str]:
        patterns = shape.each("pattern")
        for name in shape.each("format"):
            if name in FORMATS:
                patterns.append(f"^({FORMATS[name]})$")
            else:
                self._schema.cannot_enforce(f"its format {reprlib.repr(name)} is unknown")
        return patterns

    def _matching_text(self, pattern: str, *, in_json: bool) -> str:
        self._schema.spend_once(pattern, _CLASS_STEPS * class_count(pattern))
        try:
            written = matching_text(pattern, in_json=in_json)
        except PatternError as error:
            self._schema.cannot_enforce(f"its pattern {reprlib.repr(pattern)} cannot be followed, as {error}")
            return ""
        self._schema.spend_once(written, len(written) // _CHARACTERS_PER_STEP)
        return f"/{written}/"

    def _exact_text(self, text: str, *, in_json: bool) -> str:
        if len(text) <= _LONG_TEXT:
            pattern = exact_text(text, in_json=in_json)
            self._schema.spend(len(pattern) // 100)
            return f"/({pattern})/"
        self._lark.has_long_fixed_text = True
        self._schema.spend(len(text) // 10)
        if not in_json:
            return literal(text)
        spellings = {json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True)}
        return any_of(map(literal, sorted(spellings)))

    # Arrays and objects

    def _array(self, shape: Shape, space: str) -> str:
        least = shape.least("minItems")
        most = shape.most("maxItems")
        leading_count = max(map(len, shape.each("prefixItems")), default=0)
        items = []  # The last stands for all that follow the leading ones.
        for index in range(leading_count + 1):
            item = self._value(shape.item_schemas(index))
            if not item or index == most:
                most = index if most is None else min(most, index)
                break
            items.append(item)
        if least >= UNREACHABLE_COUNT or (most is not None and least > most):
            return self._never("its minItems is more than it can have")

        comma = self._lark.terminal(f"/{space},{space}/")
        rest = ""  # The rules for the items after this one. They are written from the last item to the first.
        for index, item in reversed(list(enumerate(items))):
            if index == leading_count:
                most_further = "" if most is None else most - index - 1
                if most_further != 0:
                    rest = f"({comma} {item}){{{max(least - index - 1, 0)},{most_further}}}"
            body = f"{comma} {item} {rest}" if index else f"{item} {rest}"
            rest = self._lark.rule(body)
            if index >= least:
                rest += "?"
        opening = self._lark.terminal(rf"/\[{space}/")
        closing = self._lark.terminal(rf"/{space}\]/")
        return f"{opening} {rest} {closing}"

    def _object(self, shape: Shape, space: str) -> str:
        opening = self._lark.terminal(rf"/\{{{space}/")
        closing = self._lark.terminal(rf"/{space}\}}/")
        members = self._members(shape, space)
        if members is None:
            return ""
        comma = self._lark.terminal(f"/{space},{space}/")
        return f"{opening} {self._in_any_order(members, comma, closing)}"

    def _in_any_order(self, members: Members, separator: str, closing: str) -> str:
        alternatives = [members_rule(self._lark, members, separator, closing)]
        if not members.required and not members.least_others:
            alternatives.append(closing)
        return any_of(filter(None, alternatives))

    def _members(self, shape: Shape, space: str) -> Members | None:
        """The members that an object may have, or None if there is no such object."""
        members = Members(unlisted=self._unlisted_members(shape, space))
        for key in shape.keys:
            self._schema.spend(len(shape.parts) + sum(map(len, shape.each("patternProperties"))))
            value = self._member_value(shape.property_schemas(key), space)
            if value:
                kind = members.required if key in shape.required else members.optional
                kind.append(Member(self._key(key), value))
            elif key in shape.required:
                return None
        members.least_others = max(shape.least("minProperties") - len(members.required), 0)
        most = shape.most("maxProperties")
        if most is not None:
            members.most_others = most - len(members.required)
        available = _MAX_COUNTED_MEMBERS if members.unlisted else len(members.optional)
        if members.most_others is not None:
            available = min(available, members.most_others)
        if members.least_others > available:
            self._never("its minProperties or its maxProperties cannot be met")
            return None
        return members

    def _unlisted_members(self, shape: Shape, space: str) -> list[Member]:
        """A member for each combination of the patternProperties that a key may match."""
        patterns = list(dict.fromkeys(pattern for each in shape.each("patternProperties") for pattern in each))
        if len(patterns) > _MAX_KEY_PATTERNS:
            self._schema.cannot_enforce(f"it has more than {_MAX_KEY_PATTERNS} patternProperties")
        if len(patterns) > _MAX_KEY_PATTERNS or not all(self._matching_text(each, in_json=False) for each in patterns):
            return [Member(self._unlisted_key(shape.keys, {}), self._member_value([], space))]
        members = []
        for outcomes in itertools.product([False, True], repeat=len(patterns)):
            matches = dict(zip(patterns, outcomes, strict=True))
            value = self._member_value(shape.member_schemas(None, matches.__getitem__), space)
            if not value:
                continue
            key = self._unlisted_key(shape.keys, matches)
            if patterns:
                self._schema.spend_once(key, _TRIAL_STEPS)
            if not patterns or _has_text(key):
                members.append(Member(key, value))
        return members

    def _member_value(self, schemas: Sequence[Any], space: str) -> str:
        """The rules for what follows a key: a colon and a value."""
        value = self._value(schemas)
        if not value:
            return ""
        colon = self._lark.terminal(f"/{space}:{space}/")
        return f"{colon} {value}"

    def _key(self, key: str) -> str:
        return _in_quotes(self._exact_text(key, in_json=True))

    def _unlisted_key(self, listed: list[str], matches: dict[str, bool]) -> str:
        """The terminal of the keys that are not listed. `matches` says of each pattern whether they match it."""
        conditions = [f"/{any_character(in_json=True)}*/", *self._key_conditions(listed, matches, in_json=True)]
        if listed:  # Or else a listed key could pass as another.
            conditions.append(text_without(_ESCAPED_LETTER))
        return _in_quotes(all_of(conditions))

    def _key_conditions(self, listed: list[str], matches: dict[str, bool], *, in_json: bool) -> list[str]:
        conditions = []
        if listed:
            conditions.append("~" + any_of(self._exact_text(key, in_json=in_json) for key in listed))
        for pattern, is_matched in matches.items():
            terminal = self._matching_text(pattern, in_json=in_json)
            conditions.append(terminal if is_matched else f"~{terminal}")
        return conditions

    def _never(self, reason: str) -> str:
        """Notes why no value fits, and returns the empty string that stands for no rule."""
        self._contradiction = reason
        return ""


def _in_quotes(terminal: str) -> str:
    return rf'("\"" {terminal} "\"")'


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def _exact_number(number: float) -> str:
    """The terminal of one number. A float has many spellings, and an integer only its digits."""
    if isinstance(number, int):
        return f'"{number}"'
    bounds = [Bound(_decimal(number), is_exclusive=False)]
    return number_terminal(bounds, bounds, is_integer=False)


def _bounds(shape: Shape, inclusive: str, exclusive: str) -> list[Bound]:
    bounds = [Bound(_decimal(value), is_exclusive=False) for value in shape.each(inclusive)]
    return bounds + [Bound(_decimal(value), is_exclusive=True) for value in shape.each(exclusive)]


def _is_allowed(number: float, shape: Shape) -> bool:
    """Whether a number in an enum fits the other keywords."""
    return (
        all(number >= bound for bound in shape.each("minimum"))
        and all(number <= bound for bound in shape.each("maximum"))
        and all(number > bound for bound in shape.each("exclusiveMinimum"))
        and all(number < bound for bound in shape.each("exclusiveMaximum"))
        and all(Fraction(repr(number)) % Fraction(repr(step)) == 0 for step in shape.each("multipleOf"))
    )


@lru_cache(256)
def _has_text(expression: str, name: str = "VALUE") -> bool:
    """Whether llguidance finds a text for an expression. One without would fail only once a reply had got there."""
    import llguidance

    matcher = llguidance.LLMatcher(byte_tokenizer(), f'start: {name} "!"\n{name}: {expression}', log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()
