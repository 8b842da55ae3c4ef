"""Reads a user's Lark grammar as expressions, so that it can be written again for another spelling of its texts."""

import json
import re
import reprlib
from dataclasses import dataclass
from typing import NoReturn

from orbitquant.runtime.text.constraints.expressions import (
    CharacterClass,
    Choice,
    Expression,
    Reference,
    Repeat,
    Series,
    Text,
    read_regex,
    repeated,
)
from orbitquant.runtime.text.constraints.lark import escaped
from orbitquant.runtime.text.constraints.string_patterns import PatternError

_MAX_BRACKET_NESTING = 32
_IGNORED = "%ignore"  # The name under which we define what may stand between terminals. No user's name is like it.
_COMMENT = r"(?://|\#)[^\n]*+"
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+|{_COMMENT})
    |(?P<bar>(?:\n(?:\s|{_COMMENT})*+)?\|)
    |(?P<line_end>\n(?:\s|{_COMMENT})*+|\Z)
    |(?P<name>[A-Za-z_]\w*(?:-\w+)*)
    |(?P<string>"(?:\\.|[^"\\\n])*+"(?:i\b)?)
    |(?P<regex>/(?:\\.|[^/\\])++/[imslux]*)
    |(?P<quantifier>[?*+]|\{{[ \d]{{0,9}}(?:,[ \d]{{0,9}})?\}}|~[ ]*\d{{1,9}}(?:[ ]*\.\.[ ]*\d{{1,9}})?)
    |(?P<priority>\.-?\d+)
    |(?P<other>%\w+|->|\.\.|.)""",
    re.VERBOSE | re.ASCII,
)

_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "([eE][+-]?[0-9]+)"
_FLOAT = f"({_DECIMAL}{_EXPONENT}?|[0-9]+{_EXPONENT})"
# The terminals that Lark's library `common` has.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": "[ \t]+",
    "WS": "[ \t\f\r\n]+",
    "CR": "\r",
    "LF": "\n",
    "NEWLINE": "(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


@dataclass(frozen=True)
class _Token:
    """A word or a sign of a grammar's text."""

    kind: str  # The name of its group in _TOKEN.
    text: str
    position: int


def read_lark(text: str) -> dict[str, Expression]:
    """A grammar's rules and terminals by their names. Raises PatternError for one that cannot be read."""
    reader = _LarkReader(text)
    try:
        return reader.read()
    except PatternError as error:
        raise PatternError(f"in line {reader.line_number}, {error}") from None


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class _LarkReader:
    """Reads one grammar, from its first token to its last."""

    def __init__(self, text: str) -> None:
        self._text = text
        tokens = [_Token(str(found.lastgroup), found[0], found.start()) for found in _TOKEN.finditer(text)]
        self._tokens = [token for token in tokens if token.kind != "space"]
        self._taken = 0
        self._definitions: dict[str, Expression] = {}
        self._has_ignored = any(token.text == "%ignore" for token in tokens)
        self._ignored: list[Expression] = []
        self._is_in_rule = False

    @property
    def line_number(self) -> int:
        """The line of the token that was taken last."""
        return self._text.count("\n", 0, self._tokens[self._taken - 1].position) + 1

    def read(self) -> dict[str, Expression]:
        """The definitions of the whole grammar."""
        while self._taken < len(self._tokens):
            if self._next.kind != "line_end":
                self._read_line()
            self._take("line_end")
        if self._ignored:
            self._definitions[_IGNORED] = Repeat(Choice(self._ignored), 0, None)
        if self._ignored and "start" in self._definitions:
            self._definitions["start"] = Series([Reference(_IGNORED), self._definitions["start"]])
        return self._definitions

    def _read_line(self) -> None:
        if self._skip("%import"):
            self._read_import()
        elif self._skip("%ignore"):
            self._is_in_rule = False
            self._ignored.append(self._read_choice(depth=0))
        else:
            self._read_definition()

    def _read_import(self) -> None:
        if self._take("name") != "common":
            raise PatternError("it imports from a library other than common")
        if self._skip("("):
            names = [self._take("name")]
            while self._skip(","):
                names.append(self._take("name"))
            self._expect(")")
            for name in names:
                self._import(name, name)
            return
        self._expect(".")
        name = self._take("name")
        own_name = self._take("name") if self._skip("->") else name
        self._import(name, own_name)

    def _import(self, name: str, own_name: str) -> None:
        if name not in _COMMON:
            raise PatternError(f"it imports {reprlib.repr(name)}, which common does not have")
        self._define(own_name, read_regex(_COMMON[name]))

    def _read_definition(self) -> None:
        # These marks, a priority and an alias only shape the tree that a parser would build.
        self._skip("!")
        self._skip("?")
        name = self._take("name")
        if self._next.kind == "priority":
            self._take("priority")
        self._expect(":")
        self._is_in_rule = not _is_terminal(name)
        self._define(name, self._read_choice(depth=0))

    def _define(self, name: str, expression: Expression) -> None:
        if self._definitions.setdefault(name, expression) != expression:
            raise PatternError(f"it defines {reprlib.repr(name)} a second time")

    def _read_choice(self, depth: int) -> Expression:
        if depth > _MAX_BRACKET_NESTING:
            raise PatternError(f"it nests brackets more than {_MAX_BRACKET_NESTING} deep")
        alternatives = [self._read_series(depth)]
        while self._next.kind == "bar":
            self._take("bar")
            alternatives.append(self._read_series(depth))
        return Choice(alternatives)

    def _read_series(self, depth: int) -> Expression:
        parts = []
        while self._next.kind not in ("bar", "line_end") and self._next.text not in (")", "]", "->"):
            part = self._read_part(depth)
            if self._next.kind == "quantifier":
                quantifier = self._take("quantifier").replace(" ", "")
                part = repeated(part, quantifier.removeprefix("~").replace("..", ","))
            parts.append(part)
        if self._skip("->"):
            self._take("name")
        return Series(parts)

    def _read_part(self, depth: int) -> Expression:
        if self._skip("("):
            group = self._read_choice(depth + 1)
            self._expect(")")
            return group
        if self._skip("["):
            group = self._read_choice(depth + 1)
            self._expect("]")
            return Repeat(group, 0, 1)
        if self._next.kind == "name" and not _is_terminal(self._next.text):
            return Reference(self._take("name"))
        terminal = self._read_terminal()
        if self._is_in_rule and self._has_ignored:
            return Series([terminal, Reference(_IGNORED)])
        return terminal

    def _read_terminal(self) -> Expression:
        if self._next.kind == "name":
            return Reference(self._take("name"))
        if self._next.kind == "regex":
            pattern, _, flags = self._take("regex")[1:].rpartition("/")
            if "l" in flags or "x" in flags:
                raise PatternError("it has a regular expression with the flag l or x")
            return read_regex(pattern, re.sub("[mu]", "", flags), is_terminal=True)

        written = self._take("string")
        text = _string_value(written.removesuffix("i"))
        if self._skip(".."):
            last = _string_value(self._take("string"))
            if len(text) != 1 or len(last) != 1:
                raise PatternError("it has a range whose ends are not single characters")
            return CharacterClass(f"[{escaped(text)}-{escaped(last)}]")
        if written.endswith("i"):
            return read_regex(escaped(text), "i")
        return Text(text)

    @property
    def _next(self) -> _Token:
        return self._tokens[self._taken]

    def _take(self, kind: str) -> str:
        """Moves past the next token, which must be of this kind, and returns its text."""
        token = self._next
        if token.kind != kind:
            self._refuse_next()
        self._taken += 1
        return token.text

    def _skip(self, text: str) -> bool:
        """Moves past the next token if it is this text, and says whether it was."""
        if self._next.text != text:
            return False
        self._taken += 1
        return True

    def _expect(self, text: str) -> None:
        if not self._skip(text):
            self._refuse_next()

    def _refuse_next(self) -> NoReturn:
        token = self._next
        self._taken += 1
        if token.kind == "line_end":
            raise PatternError("it breaks off")
        raise PatternError(f"{reprlib.repr(token.text)} is out of place or not supported")


def _string_value(written: str) -> str:
    """The text of a string in quotes, which has the escapes of JSON."""
    try:
        text: str = json.loads(written, strict=False)
        text.encode()  # Half of a surrogate pair is no text.
    except ValueError:
        raise PatternError(f"the string {reprlib.repr(written)} has an unknown escape") from None
    return text
