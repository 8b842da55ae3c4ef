"""Writes a grammar in llguidance's dialect of Lark. A user's regex or grammar stays a part of its own within it.

A terminal is a regular expression, in which `&` intersects and `~` negates. The lexer reads on for as long as any
expected terminal can continue, and never backs up, so optional whitespace belongs inside the terminal beside it.
"""

import json
import re
from collections.abc import Iterable

from orbitquant.errors import InputError
from orbitquant.runtime.support.structure_checks import Json

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = '("a" & "b")'
# Within a negation this takes the place of ANY_TEXT. llguidance sees at once that nothing is left of its opposite,
# where it would otherwise search through every length that a string may have.
ANY_BYTES = f"(~{NO_TEXT})"
_QUOTED = r'"(?:\\.|[^"\\])*"'
_RULE_ATTRIBUTES = re.compile(rf"^[ \t]*[?!]?[\w-]+[ \t]*\[((?:{_QUOTED}|[^\]\"])*)\]", re.MULTILINE)
# These ask the sampler to take tokens back or to change its settings.
_UNSUPPORTED_ATTRIBUTE = re.compile(r"\b(stop|max_tokens|temperature)\s*=")
# llguidance's fuel does not cover its own compiler of schemas, whose time grows quickly with these two.
_MAX_INLINE_KEYS = 2000
_MAX_INLINE_ITEMS = 10_000
_ITEM_COUNT = re.compile(r'"m(?:in|ax)Items"\s*:\s*([0-9]{1,20})')
LONG_TEXT = 1000
_LONG_LITERAL = re.compile(rf'"(?:\\.|[^"\\\n]){{{LONG_TEXT}}}')


def literal(text: str) -> str:
    """A terminal for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def escaped(text: str) -> str:
    """A pattern for exactly this text, which means the same to Python and to llguidance."""
    return re.sub(r"[\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]", lambda found: rf"\x{ord(found[0]):02x}", text)


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def all_of(terminals: Iterable[str]) -> str:
    return f"({' & '.join(terminals)})"


def text_without(terminal: str) -> str:
    """A terminal for any text in which another terminal does not occur."""
    return all_of([ANY_TEXT, f"~({ANY_BYTES} {terminal} {ANY_BYTES})"])


class Lark:
    """A grammar that is being written. A method adds a rule or a terminal, and returns its name for use in rules."""

    def __init__(self, subject: str) -> None:
        self.subject = subject  # What the user gave, for error messages.
        self.start = ""
        self.has_long_fixed_text = False
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._name_count = 0
        self._parts: list[Json] = []

    def new_name(self) -> str:
        """The name of a rule that is defined later, and so can refer to itself."""
        self._name_count += 1
        return f"rule{self._name_count}"

    def define(self, name: str, body: str) -> None:
        """Gives a name from `new_name` its rule."""
        self._definitions.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        """The rule with this body. Equal bodies share one."""
        return self._named("{}", body)

    def lazy_rule(self, terminal: str) -> str:
        """A rule that ends at the terminal's first match, and then wins over any other terminal."""
        return self._named("{}[lazy]", terminal)

    def terminal(self, expression: str) -> str:
        """The terminal for this expression. Equal expressions share one."""
        key = ("terminal", expression)
        if key not in self._names:
            self._names[key] = self.new_name().replace("rule", "TERMINAL")
            self.define(self._names[key], expression)
        return self._names[key]

    def text_through(self, terminal: str) -> str:
        """Any text, up to the end of the terminal's first occurrence."""
        return self.lazy_rule(f"{ANY_TEXT} {terminal}")

    def ending_by_character(self, text: str) -> str:
        """Rules for a text that ends a rule whose terminals are single characters. Once whole, it wins over that rule."""
        return " ".join([*map(literal, text[:-1]), self.lazy_rule(literal(text[-1]))])

    def json(self, schema: Json) -> str:
        """A number under llguidance's own compiler of schemas."""
        return self.rule("%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}))

    def regex(self, pattern: str) -> str:
        """A rule for a user's regular expression."""
        from llguidance import regex_to_lark

        trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
        if trailing_backslashes % 2:  # The conversion would drop it in silence.
            raise InputError("regex ends in a lone backslash. Double it, or take it out.")
        if len(pattern) > LONG_TEXT:
            self.has_long_fixed_text = True
        # Whoever writes \d means 0 to 9, and not the digits of every script.
        return self._part(f"start: /{regex_to_lark(pattern, use_ascii='d')}/")

    def grammar(self, text: str) -> str:
        """A rule for a user's own Lark grammar."""
        for attributes in _RULE_ATTRIBUTES.findall(text):
            found = _UNSUPPORTED_ATTRIBUTE.search(re.sub(_QUOTED, "", attributes))
            if found:
                raise InputError(f"grammar has a rule with {found[1]}=, which is not supported. Take that out.")
        if "%json" in text:
            _check_inline_schemas(text)
        if _LONG_LITERAL.search(text):
            self.has_long_fixed_text = True
        return self._part(text)

    def source(self) -> str:
        """The whole grammar with its parts, in the JSON that llguidance compiles."""
        lines = [f"start: {self.start}", *self._definitions]
        if self.has_long_fixed_text:  # Or else every mask would tokenize all the fixed text that lies ahead.
            lines.insert(0, '%llguidance {"no_forcing": true}')
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._parts]})

    def _named(self, heading: str, body: str) -> str:
        key = (heading, body)
        if key not in self._names:
            self._names[key] = self.new_name()
            self.define(heading.format(self._names[key]), body)
        return self._names[key]

    def _part(self, text: str) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, "lark_grammar": text})
        return self.rule(f"@{name}")


def _check_inline_schemas(grammar: str) -> None:
    key_count = len(re.findall(r'"\s*:', grammar))
    item_count = sum(int(count) for count in _ITEM_COUNT.findall(grammar))
    if key_count > _MAX_INLINE_KEYS or item_count > _MAX_INLINE_ITEMS:
        raise InputError(
            f"grammar has %json schemas of more than {_MAX_INLINE_KEYS:,} keys, or that count more than "
            f"{_MAX_INLINE_ITEMS:,} items. Simplify them, or use json_schema."
        )
