"""A tool's arguments in the notations other than JSON: the grammar of each, and how it is read back as JSON."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from orbitquant.runtime.support.custom_tools import as_function, tool_grammar
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.constraints.json_grammar import OUTER_SPACE, SOME_SPACE, SPACE, JsonGrammar
from orbitquant.runtime.text.constraints.lark import (
    ANY_BYTES,
    ANY_TEXT,
    Lark,
    all_of,
    any_of,
    escaped,
    literal,
    text_without,
)
from orbitquant.runtime.text.constraints.number_patterns import INTEGER, NUMBER
from orbitquant.runtime.text.constraints.schema import Budget, Schema
from orbitquant.runtime.text.constraints.shape import Shape
from orbitquant.runtime.text.constraints.string_grammar import StringGrammar
from orbitquant.runtime.text.replies.cursor import PATTERN_FLAGS, Cursor, Reading, Write

GEMMA_QUOTE = '<|"|>'
# Templates print these through Python's str(), so models have learnt both spellings.
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_OTHER_SOURCES_OF_KEYS = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"}

# A bare key that no schema lists may hold a colon, where no value could begin after it.
_GEMMA_FREE_KEY = r'/[^:"<}\s]([^:\n]|:+[^:"<{\[0-9tfnTFN\s-])*/ & ~/(?s:.*)\s/'
_GEMMA_VALUE_START = r'(?:["<{\[0-9-]|true|false|null|True|False|None)'
_GEMMA_KEY = rf'([^"<}}\s].*?)\s*:\s*(?={_GEMMA_VALUE_START})'

# A value ends only where the next tag begins, so that it can hold a closing tag itself.
_NEXT_TAG = r"[ \t\r\n]{0,13}(<parameter=|<\x2ffunction>)"
_VALUE_END = rf"<\x2fparameter>{_NEXT_TAG}"
_TAG_KEY = r"[^<>\s][^>\n]*"
_SCALAR_PATTERNS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": INTEGER.strip("/"),
    "number": NUMBER.strip("/"),
}
_OPENING_BRACKETS = {"array": "[", "object": "{"}


def tool_schema(tool: Json, budget: Budget) -> Schema:
    """The schema of a tool's arguments."""
    function = as_function(tool)["function"]
    root = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    if _lists_all_its_keys(root):
        # An argument that a tool does not list is more likely the model's mistake than the author's wish.
        root.setdefault("additionalProperties", False)
    schema = Schema(
        root,
        f"the schema of the tool {function['name']!r}",
        strict=function.get("strict") is True,
        budget=budget,
        way_out='Change it, or give the tool "strict": false.',
    )
    grammar = tool_grammar(tool)
    if grammar:
        schema.constrain_strings(grammar, f"the grammar of the tool {function['name']!r}")
    return schema


def _lists_all_its_keys(schema: Json) -> bool:
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not schema.keys().isdisjoint(_OTHER_SOURCES_OF_KEYS):
        return False
    required = schema.get("required")
    return not isinstance(required, list | tuple) or all(str(key) in properties for key in required)


def _either_word(value: bool | None) -> str:
    return any_of([literal(json.dumps(value)), literal(str(value))])


class GemmaGrammar(JsonGrammar):
    """JSON with bare keys, and with strings unescaped between two quote tokens. Plain JSON may be mixed in."""

    def _word(self, value: bool | None) -> str:
        return _either_word(value)

    def _string(self, shape: Shape) -> str:
        text = self._text(shape, in_json=False)
        if not text:
            return ""
        return any_of(filter(None, [_in_gemma_quotes(text), super()._string(shape)]))

    def _recursive_string(self, grammar: StringGrammar) -> str:
        text = grammar.write(self._lark, in_json=False)
        bare = f"{literal(GEMMA_QUOTE)} {text} {self._lark.ending_by_character(GEMMA_QUOTE)}"
        return any_of([bare, super()._recursive_string(grammar)])

    def _key(self, key: str) -> str:
        spellings = [super()._key(key), literal(GEMMA_QUOTE + key + GEMMA_QUOTE)]
        read_back = re.match(_GEMMA_KEY, f"{key}:0", PATTERN_FLAGS)
        if read_back and read_back[1] == key:
            spellings.append(literal(key))
        return f"({any_of(spellings)} /{SPACE}:/)"

    def _unlisted_key(self, listed: list[str], matches: dict[str, bool]) -> str:
        conditions = self._key_conditions(listed, matches, in_json=False)
        bare = all_of([_GEMMA_FREE_KEY, *conditions])
        if listed:  # Or else a listed key with a malformed value could pass as another.
            bare = all_of([bare, f"~({any_of(literal(f'{key}:') for key in listed)} {ANY_BYTES})"])
        quoted = _in_gemma_quotes(all_of([ANY_TEXT, *conditions]))
        return f"({any_of([bare, quoted, super()._unlisted_key(listed, matches)])} /{SPACE}:/)"

    def _member_value(self, schemas: Sequence[Any], space: str) -> str:
        """The colon is part of the key's terminal, since a bare key may hold colons too."""
        value = self._value(schemas)
        return f"{SOME_SPACE}? {value}" if value else ""


def _in_gemma_quotes(text: str) -> str:
    quote = literal(GEMMA_QUOTE)
    return f"({quote} {all_of([text, text_without(quote)])} {quote})"


def read_gemma_object(cursor: Cursor, schema: Schema, write: Write) -> Reading[None]:
    """Writes the next object as JSON, while it is read. Each number keeps its spelling."""
    yield from cursor.take(r"\{")
    write("{")
    open_brackets = ["{"]
    expects_key = True
    while open_brackets:
        yield from cursor.take(r"\s*(?=\S)")
        next_character = yield from cursor.peek()
        if expects_key and next_character not in '"<}':
            key = yield from cursor.take(_GEMMA_KEY)
            write(f"{_as_json(key[1])}: ")
            expects_key = False
            continue
        token = (yield from cursor.take(rf'{escaped(GEMMA_QUOTE)}|["{{}}\[\],:]|[\w.+-]++(?=.)'))[0]
        if token == GEMMA_QUOTE and expects_key:
            yield from _copy_as_string(cursor, escaped(GEMMA_QUOTE), write, may_end=lambda _: True)
        elif token == GEMMA_QUOTE:
            yield from _copy_as_string(cursor, escaped(GEMMA_QUOTE), write, may_end=schema.may_end_string)
        elif token == '"':
            write(token)
            yield from cursor.copy_json_string(write)
        elif token in (",", ":"):
            write(f"{token} ")
        else:
            write(_PYTHON_WORDS.get(token, token))
        if token in ("{", "["):
            open_brackets.append(token)
        elif token in ("}", "]"):
            open_brackets.pop()
        expects_key = token in ("{", ",") and open_brackets[-1] == "{"


class TagGrammar(JsonGrammar):
    """A tag for each argument, up to the call's closing. It holds a string as bare text, and any other value as JSON.

    A value's terminal takes in the start of the next tag, so a model cannot be kept from closing the function while
    an argument is missing, or from opening one too many. It is then led on to the missing key, or to the closing.
    """

    def __init__(self, lark: Lark, schema: Schema, closing: str) -> None:
        super().__init__(lark, schema)
        self._closing = closing
        self._values = JsonGrammar(lark, schema)

    def rule(self) -> str:
        rule = super().rule()
        self._values.finish()
        return rule

    def _root_rule(self, schemas: Sequence[Any]) -> str:
        reopening = self._lark.terminal(f"/{OUTER_SPACE}<parameter=/") + "?"
        closing = self._lark.terminal(f"/{OUTER_SPACE}{escaped(self._closing)}/")
        alternatives = []
        for shape in self._schema.shapes(schemas):
            if "object" not in shape.types or shape.choices is not None:
                continue
            members = self._members(shape, SPACE)
            if members is not None:
                alternatives.append(self._in_any_order(members, reopening, closing))
        if not alternatives:
            return ""
        first_tag = self._lark.terminal(f"/{_NEXT_TAG}/")
        return self._lark.rule(f"{first_tag} {reopening} {any_of(alternatives)}")

    def _word(self, value: bool | None) -> str:
        return _either_word(value)

    def _key(self, key: str) -> str:
        return literal(f"{key}>")

    def _unlisted_key(self, listed: list[str], matches: dict[str, bool]) -> str:
        conditions = self._key_conditions(listed, matches, in_json=False)
        return all_of([f"/{_TAG_KEY}/", *conditions]) + ' ">"'

    def _member_value(self, schemas: Sequence[Any], space: str) -> str:
        if self._schema.recursive_grammar:
            return self._recursive_string(self._schema.recursive_grammar)
        shapes = self._schema.shapes(schemas)
        ending = f"/{_VALUE_END}/"
        terminals = []
        text = self._bare_text(shapes)
        # With more whitespace around it, another value would be read as a string.
        padding = r"/\n/" if text else SOME_SPACE
        scalars = [scalar for shape in shapes for scalar in self._scalars(shape)]
        if scalars:
            terminals.append(f"{padding}? {any_of(scalars)} {padding}?")
        if text:
            terminals.append(all_of([text, text_without(ending)]))
        alternatives = []
        if terminals:
            alternatives.append(self._lark.terminal(f"{any_of(terminals)} {ending}"))
        compounds = [rule for shape in shapes for rule in self._values.compounds(shape, SPACE)]
        if compounds:
            after = self._lark.terminal(f"{padding}? {ending}")
            alternatives.append(f"{padding}? {any_of(compounds)} {after}")
        return self._lark.rule(any_of(alternatives)) if alternatives else ""

    def _recursive_string(self, grammar: StringGrammar) -> str:
        """The string between its two line breaks, and then _VALUE_END, all of it character by character."""
        text = grammar.write(self._lark, in_json=False)
        closing = " ".join(map(literal, "\n</parameter>"))
        next_tag = any_of(map(self._lark.ending_by_character, ["<parameter=", "</function>"]))
        return self._lark.rule(rf'"\n" {text} {closing} /[ \t\r\n]/{{0,13}} {next_tag}')

    def _bare_text(self, shapes: list[Shape]) -> str:
        """A string with the line break on each side of it, which a model may leave out."""
        texts = list(filter(None, [self._text(shape, in_json=False) for shape in shapes]))
        if not texts:
            return ""
        text = any_of(texts)
        if _takes_any_text(shapes, self._schema):
            return ANY_TEXT
        # What would be read as a value of another type is left to the rules of that type.
        types = _types_of(shapes)
        others = [f"/{pattern}/" for name, pattern in _SCALAR_PATTERNS.items() if name in types]
        others += [f'"{bracket}" {ANY_BYTES}' for name, bracket in _OPENING_BRACKETS.items() if name in types]
        if others:
            text = all_of([text, f"~{any_of(others)}"])
        without_breaks = all_of([text, rf'~("\n" {ANY_BYTES} | {ANY_BYTES} "\n")'])
        return any_of([rf'"\n" {text} "\n"', rf'"\n"? {without_breaks} "\n"?'])


def read_tags(cursor: Cursor, schema: Schema, closing: str, write: Write) -> Reading[None]:
    """Writes the arguments up to the call's closing as JSON, while they are read."""
    key_pattern = _tag_key_pattern(schema.root_keys())
    write("{")
    separator = ""
    yield from cursor.take(_NEXT_TAG)
    while True:
        tag = yield from cursor.take(rf"(?:\s*<parameter=)?(?:\s*{escaped(closing)}|({key_pattern})>)")
        key = tag[1]
        if key is None:
            write("}")
            return
        write(f"{separator}{_as_json(key)}: ")
        separator = ", "
        yield from _read_tag_value(cursor, schema.property_shapes(key), schema, write)


def _tag_key_pattern(listed: list[str]) -> str:
    """A key ends at the first ">", unless the schema lists one that goes on from there."""
    unusual = [key for key in listed if not re.fullmatch(_TAG_KEY, key)]
    starts = {key.partition(">")[0] for key in unusual} - set(listed)
    usual = "".join(f"(?!{re.escape(start)}>)" for start in starts) + _TAG_KEY
    return "|".join([*map(re.escape, unusual), usual])


def _read_tag_value(cursor: Cursor, shapes: list[Shape], schema: Schema, write: Write) -> Reading[None]:
    """Writes a tag's text as JSON: a string, unless it spells a value of another type that the argument allows.

    The text is held back only for as long as its type is in doubt.
    """
    types = _types_of(shapes)
    takes_any_text = _takes_any_text(shapes, schema)
    padding = r"\n?" if "string" in types else r"\s*"
    if schema.recursive_grammar:
        padding = r"\n"
    ending = padding + _VALUE_END
    yield from cursor.take(rf"(?>{padding})(?=.)")

    first_character = yield from cursor.peek()
    is_compound = any(first_character == bracket for name, bracket in _OPENING_BRACKETS.items() if name in types)
    if is_compound and not takes_any_text:
        yield from cursor.copy_json_compound(write)
        yield from cursor.take(ending)
        return
    if is_compound:  # Only its end shows whether it is JSON or a text such as "[draft]".
        pieces: list[str] = []
        yield from cursor.copy_until(ending, pieces.append)
        text = "".join(pieces)
        write(text if is_json(text) else _as_json(text))
        return

    scalars = "|".join(pattern for name, pattern in _SCALAR_PATTERNS.items() if name in types)
    if scalars:
        scalar = yield from cursor.take_if_present(f"({scalars}){ending}")
        if scalar:
            write(_scalar_as_json(scalar[1], takes_any_text=takes_any_text))
            return
    yield from _copy_as_string(cursor, ending, write, may_end=schema.may_end_string)


def _scalar_as_json(text: str, *, takes_any_text: bool) -> str:
    # A template would print a number in its shortest form, so a text such as 1.10 is meant as a string.
    if takes_any_text and re.search(r"[0-9][.eE]", text) and repr(float(text)) != text:
        return _as_json(text)
    return _PYTHON_WORDS.get(text, text)


def _copy_as_string(cursor: Cursor, ending: str, write: Write, *, may_end: Callable[[str], bool]) -> Reading[None]:
    """Writes bare text as a JSON string, up to the first ending before which `may_end` accepts the text."""
    pieces: list[str] = []

    def copy(text: str) -> None:
        pieces.append(text)
        write(_as_json(text)[1:-1])  # Each character's escape is its own, so the pieces join.

    write('"')
    while True:
        found_ending = yield from cursor.copy_until(ending, copy)
        if may_end("".join(pieces)):
            break
        copy(found_ending)
    write('"')


def _takes_any_text(shapes: list[Shape], schema: Schema) -> bool:
    """Whether a tag may hold any text. Under a strict schema, one that reads as another type must fit that type."""
    if schema.string_grammar:
        return False
    if any(not shape.parts for shape in shapes):
        return True
    if schema.strict and _types_of(shapes) != {"string"}:
        return False
    limits = ("enum", "minLength", "maxLength", "pattern", "format")
    return any("string" in shape.types and not any(map(shape.each, limits)) for shape in shapes)


def _types_of(shapes: list[Shape]) -> set[str]:
    return {name for shape in shapes for name in shape.possible_types}


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_json(text: str) -> bool:
    """Whether a text is one JSON value, by the standard and not by Python's wider rules."""
    try:
        json.loads(text, parse_int=str, parse_constant=int)  # NaN and Infinity are not JSON, and int refuses them.
    except (ValueError, RecursionError):
        return False
    return True
