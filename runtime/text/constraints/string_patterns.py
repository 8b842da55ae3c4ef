"""Turns what a schema says about a string's characters into patterns for the way the string is written.

A schema's `pattern` describes the decoded text. In JSON each character may also be written as an escape, so each
character class of the pattern is replaced by all the spellings of its members.
"""

import re
import sys
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache

import numpy as np
import regex  # type: ignore[import-untyped]

from orbitquant.runtime.text.constraints.lark import escaped

Ranges = tuple[range, ...]  # Of code points.

_MAX_PATTERN_CHARACTERS = 4000
_MAX_WRITTEN_CHARACTERS = 1 << 20
_MAX_GROUP_NESTING = 32
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_BASIC_PLANE = (range(0xD800), range(0xE000, 0x10000))
_OTHER_PLANES = range(0x10000, sys.maxunicode + 1)
_ALL_CHARACTERS = (*_BASIC_PLANE, _OTHER_PLANES)
_UNESCAPED_IN_JSON = (range(0x20, 0x22), range(0x23, 0x5C), range(0x5D, sys.maxunicode + 1))
START_ANCHORS = ("^", r"\A")
END_ANCHORS = ("$", r"\z", r"\Z")
_LEADING_FLAGS = re.compile(r"\(\?([is]+)\)")
_PIECE = re.compile(
    r"""(?P<opening>\((?:\?(?P<flags>[is]*):|\?P?<\w+>|(?!\?)))
    |(?P<quantifier>[*+?]|\{[0-9]{1,9}(?:,[0-9]{0,9})?\})(?P<lazy>\?)?
    |(?P<anchor>[$^]|\\[AzZ])
    |(?P<structure>[|)])
    |(?P<characters>\[\^?(?:\\.|\[:\w+:\]|[^\]\\])++\]
        |\\[pP]\{[^}]*\}|\\[pP]\w|\\x\w\w|\\u\w{4}|\\U\w{8}|\\[^bB1-9k]|[^\\(\[])""",
    re.VERBOSE | re.DOTALL,
)

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_HOUR_AND_MINUTE})"
_CLOCK_DURATION = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_MAIL_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = r"[\dA-Fa-f]"
_URI_TEXT = rf"([\w.~:/?@!$&'()*+,;=\[\]-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """Eight groups, of which a run may be left out, and of which the last two may be an IPv4 address."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = f"({group}:){{{before}}}:" if before else "::"
        tails = [""]
        if before <= 6:
            tails.append(f"({group}:){{0,{6 - before}}}{group}")
        if before <= 5:
            tails.append(f"({group}:){{0,{5 - before}}}{_IPV4}")
        forms.append(f"{head}({'|'.join(tails)})")
    return "|".join(forms)


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK_DURATION}|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK_DURATION})?)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}


class PatternError(ValueError):
    """A pattern is malformed, or says more than a grammar can follow."""


@dataclass
class PatternItem:
    """A character class, an anchor or a group of a pattern, with its quantifier."""

    text: str = ""
    alternatives: "list[list[PatternItem]] | None" = None
    quantifier: str = ""
    is_lazy: bool = False
    flags: str = ""  # The letters that a group sets for what it holds.

    def is_anchor(self, spellings: tuple[str, ...]) -> bool:
        return self.text in spellings and not self.quantifier


class _Edge(Enum):
    """What lies before or after a part of a pattern."""

    OPEN = auto()  # Any text, since a pattern may match anywhere. An anchor rules that text out.
    ANCHORED = auto()  # The start or the end of the text, so a further anchor changes nothing.
    INNER = auto()  # Another part of the pattern.


def any_character(*, in_json: bool) -> str:
    """A pattern for one character. With `in_json`, it is written as within a JSON string, and otherwise bare."""
    return character_pattern(_ALL_CHARACTERS, in_json)


def exact_text(text: str, *, in_json: bool) -> str:
    """A pattern for one text. In JSON, whatever is not an ASCII letter or digit may be escaped."""
    if not in_json:
        return escaped(text)
    return re.sub(r"[^A-Za-z0-9_]", lambda found: character_pattern(_single(found[0]), True), text)


@lru_cache(256)
def matching_text(pattern: str, *, in_json: bool) -> str:
    """A pattern for the texts in which a schema's pattern finds a match."""
    flags, pattern = split_flags(pattern)
    result = _write_group(parse_pattern(pattern), _Edge.OPEN, _Edge.OPEN, flags, in_json)
    if len(result) > _MAX_WRITTEN_CHARACTERS:
        raise PatternError("it has too many large character classes")
    return result


def _write_group(alternatives: list[list[PatternItem]], before: _Edge, after: _Edge, flags: str, in_json: bool) -> str:
    sequences = [_write_sequence(items, before, after, flags, in_json) for items in alternatives]
    return f"({'|'.join(sequences)})"


def _write_sequence(items: list[PatternItem], before: _Edge, after: _Edge, flags: str, in_json: bool) -> str:
    """A pattern for one alternative, with any text at each of its open edges."""
    while before is not _Edge.INNER and items and items[0].is_anchor(START_ANCHORS):
        before = _Edge.ANCHORED
        items = items[1:]
    while after is not _Edge.INNER and items and items[-1].is_anchor(END_ANCHORS):
        after = _Edge.ANCHORED
        items = items[:-1]
    any_text = any_character(in_json=in_json) + "*"
    if not items:
        return any_text if _Edge.OPEN in (before, after) else ""

    pieces = []
    for item in items:
        left = before if item is items[0] else _Edge.INNER
        right = after if item is items[-1] else _Edge.INNER
        group_flags = "".join(sorted({*flags, *item.flags}))
        if item.alternatives is not None and not item.quantifier:  # The group may hold the anchors.
            pieces.append(_write_group(item.alternatives, left, right, group_flags, in_json))
            continue
        if left is _Edge.OPEN:
            pieces.append(any_text)
        if item.alternatives is None:
            pieces.append(character_pattern(class_members(flags, item.text), in_json))
        else:
            pieces.append(_write_group(item.alternatives, _Edge.INNER, _Edge.INNER, group_flags, in_json))
        pieces.append(item.quantifier)
        if right is _Edge.OPEN:
            pieces.append(any_text)
    return "".join(pieces)


def class_count(pattern: str) -> int:
    """How many of a pattern's character classes may need a search of Unicode for their members."""
    pieces = list(_PIECE.finditer(pattern[:_MAX_PATTERN_CHARACTERS]))
    has_flags = bool(_LEADING_FLAGS.match(pattern)) or any(piece["flags"] for piece in pieces)
    classes = {piece["characters"] for piece in pieces if piece["characters"]}
    return len([characters for characters in classes if has_flags or len(characters) > 1])


def split_flags(pattern: str) -> tuple[str, str]:
    """The letters of the flags with which a pattern begins, and the rest of the pattern."""
    leading = _LEADING_FLAGS.match(pattern)
    if not leading:
        return "", pattern
    return leading[1], pattern[leading.end() :]


def parse_pattern(pattern: str) -> list[list[PatternItem]]:
    """The alternatives of a pattern, each as a list of items."""
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise PatternError(f"it has more than {_MAX_PATTERN_CHARACTERS} characters")
    open_groups: list[list[list[PatternItem]]] = [[[]]]
    position = 0
    while position < len(pattern) or len(open_groups) > 1:
        piece = _PIECE.match(pattern, position)
        if piece is None or len(open_groups) > _MAX_GROUP_NESTING:
            raise PatternError("it is malformed, or has a look-around, a word boundary or a back-reference")
        position = piece.end()
        items = open_groups[-1][-1]
        if piece["opening"]:
            open_groups.append([[]])
            items.append(PatternItem(alternatives=open_groups[-1], flags=piece["flags"] or ""))
        elif piece["quantifier"] and items and not items[-1].quantifier:
            items[-1].quantifier = piece["quantifier"]
            items[-1].is_lazy = bool(piece["lazy"])
        elif piece["structure"] == "|":
            open_groups[-1].append([])
        elif piece["structure"] and len(open_groups) > 1:
            open_groups.pop()
        elif piece["anchor"] or piece["characters"]:
            items.append(PatternItem(piece[0]))
        else:
            raise PatternError("it is malformed")
    return open_groups[0]


def _single(character: str) -> Ranges:
    return (range(ord(character), ord(character) + 1),)


@lru_cache(1024)
def class_members(flags: str, characters: str) -> Ranges:
    """The code points that a character class matches under the flags with these letters."""
    if characters in START_ANCHORS + END_ANCHORS:
        raise PatternError("it has an anchor in its middle")
    if len(characters) == 1 and characters != "." and not flags:
        return _single(characters)
    if re.search(r"\\[dDwW]", characters) and not re.search(r"\\[pP]", characters) and "u" not in flags:
        flags += "a"  # JSON Schema follows ECMAScript, in which these are ASCII.
    prefix = f"(?{flags})" if flags else ""
    try:
        runs = regex.finditer(f"{prefix}(?:{characters})+", _code_points(), concurrent=True)
    except regex.error as error:
        raise PatternError(f"{characters} is malformed") from error
    return _overlap(tuple(range(*run.span()) for run in runs), _ALL_CHARACTERS)


@cache
def _code_points() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _overlap(first: Ranges, second: Ranges) -> Ranges:
    shared = (range(max(one.start, other.start), min(one.stop, other.stop)) for one in first for other in second)
    return tuple(each for each in shared if each)


@lru_cache(4096)
def character_pattern(members: Ranges, in_json: bool) -> str:
    """A pattern for one of these characters."""
    if not members:
        raise PatternError("it has a class without characters")
    unescaped = _overlap(members, _UNESCAPED_IN_JSON) if in_json else members
    forms = []
    if unescaped:
        forms.append("[" + "".join(rf"\x{{{each[0]:x}}}-\x{{{each[-1]:x}}}" for each in unescaped) + "]")
    if in_json:
        for character, letter in _SHORT_ESCAPES.items():
            if _overlap(members, _single(character)):
                forms.append(escaped("\\" + letter))
        for each in _overlap(members, _BASIC_PLANE):
            forms.append(_unicode_escapes(each[0], each[-1]))
        for each in _overlap(members, (_OTHER_PLANES,)):
            forms += _surrogate_pairs(each)
    return f"({'|'.join(forms)})"


def _surrogate_pairs(members: range) -> list[str]:
    first_high, first_low = divmod(members[0] - 0x10000, 0x400)
    last_high, last_low = divmod(members[-1] - 0x10000, 0x400)

    def pairs(high_from: int, high_to: int, low_from: int, low_to: int) -> str:
        high = _unicode_escapes(0xD800 + high_from, 0xD800 + high_to)
        return high + _unicode_escapes(0xDC00 + low_from, 0xDC00 + low_to)

    if first_high == last_high:
        return [pairs(first_high, first_high, first_low, last_low)]
    forms = [pairs(first_high, first_high, first_low, 0x3FF), pairs(last_high, last_high, 0, last_low)]
    if last_high - first_high > 1:
        forms.append(pairs(first_high + 1, last_high - 1, 0, 0x3FF))
    return forms


def _unicode_escapes(first: int, last: int) -> str:
    return rf"\x5cu{_hexadecimal(first, last, 4)}"


def _hexadecimal(first: int, last: int, digits: int) -> str:
    """A pattern for the numbers from `first` to `last`, with this many digits in either case."""
    if digits == 0:
        return ""
    unit = 16 ** (digits - 1)
    leads_by_rest: dict[str, str] = {}
    for lead in range(first // unit, last // unit + 1):
        rest_first = max(first - lead * unit, 0)
        rest_last = min(last - lead * unit, unit - 1)
        if digits > 1 and rest_last - rest_first + 1 == unit:
            rest = f"[0-9a-fA-F]{{{digits - 1}}}"
        else:
            rest = _hexadecimal(rest_first, rest_last, digits - 1)
        leads_by_rest[rest] = leads_by_rest.get(rest, "") + (f"{lead:x}{lead:X}" if lead > 9 else str(lead))
    forms = [f"[{leads}]{rest}" for rest, leads in leads_by_rest.items()]
    return forms[0] if len(forms) == 1 else f"({'|'.join(forms)})"
