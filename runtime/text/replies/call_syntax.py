"""How each family of models writes a tool call: the grammar of a call, and how it is read back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.constraints.json_grammar import OUTER_SPACE, SOME_SPACE, JsonGrammar
from orbitquant.runtime.text.constraints.lark import Lark, any_of, escaped, literal
from orbitquant.runtime.text.constraints.schema import Schema
from orbitquant.runtime.text.replies.arguments import (
    GEMMA_QUOTE,
    GemmaGrammar,
    TagGrammar,
    read_gemma_object,
    read_tags,
)
from orbitquant.runtime.text.replies.call_collector import CallCollector
from orbitquant.runtime.text.replies.cursor import Cursor, Reading

Tools = Mapping[str, Schema]  # The schemas of their arguments, by their names.

_GAP = OUTER_SPACE
_COLON = f"{_GAP}:{_GAP}"
_COMMA = f"{_GAP},{_GAP}"
_NAME_KEY = f'"name"{_COLON}"'
_ARGUMENTS_KEY = f'"(?:arguments|parameters)"{_GAP}:'
_OPTIONAL_GAP = f"{SOME_SPACE}?"
_NAMED_HEAD = rf'\{{{_GAP}(?:"type"{_COLON}"function"{_COMMA})?{_NAME_KEY}'
_END_OF_WORD = r"/[\s`'\x22,;)*!?]|[.:]\s?/"
_CALL_ID = "[A-Za-z0-9_-]{1,64}"
_CALL_END = rf'({_COMMA}"id"{_COLON}"{_CALL_ID}")?{_GAP}\}}'  # What follows a JSON call's name and arguments.


@dataclass(frozen=True)
class CallForm:
    """One way in which a block of calls can begin, and the rules for the rest of that block."""

    trigger: str  # A pattern. It reaches past the opening marker, which an answer may merely name.
    rest: str
    mention: str = ""  # A terminal that shows the trigger to have been plain text after all.
    is_last: bool = False  # No other block can follow it.
    begins_answer: bool = False  # No text can come before it.


@dataclass(frozen=True)
class CallSyntax:
    """How a family writes a block of calls: its grammar, its reader and its writer.

    Here a block is a marker, then a JSON object with a name and arguments or a list of those, then a closing marker.
    The subclasses are the other notations.
    """

    signature: str  # A regular expression that finds it in a rendered chat that has tools and a call.
    opening: str
    closing: str = ""
    is_list: bool = False  # The family writes all its calls as one list.
    other_opening: str = ""  # Markers that the model may use in place of the first two.
    other_closing: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """Every piece of it that a tokenizer may have as a special token."""
        return self.opening, self.closing, self.other_opening, self.other_closing

    @property
    def opening_pattern(self) -> str:
        """A pattern for the markers that open a block."""
        return _either(self.opening, self.other_opening)

    def trigger(self, tools: Tools) -> str:
        """A pattern for the text that shows a block of calls to have begun."""
        return rf"{self.opening_pattern}{_GAP}(?:\[{_GAP})?\{{{_GAP}(?:{_NAME_KEY}|{_ARGUMENTS_KEY})"

    @property
    def unmarked_trigger(self) -> str:
        """The trigger of a call without a marker, which can only begin an answer. Most families have none."""
        return ""

    def forms(self, lark: Lark, tools: Tools, *, parallel: bool) -> list[CallForm]:
        """Adds the rules of a block of calls, and returns the ways in which one can begin."""
        call_end = lark.terminal(f"/{_CALL_END}/")
        name_first = []
        arguments_first = []
        for name, schema in tools.items():
            arguments = f"{_OPTIONAL_GAP} {JsonGrammar(lark, schema).rule()}"
            name_first.append(f'/{escaped(name)}"{_COMMA}{_ARGUMENTS_KEY}/ {arguments}')
            arguments_first.append(f'{arguments} /{_COMMA}{_NAME_KEY}{escaped(name)}"/')
        # Each is the start of a call's object, with the rule for its rest.
        calls = {
            rf"\{{{_GAP}{_NAME_KEY}": lark.rule(f"{any_of(name_first)} {call_end}"),
            rf"\{{{_GAP}{_ARGUMENTS_KEY}": lark.rule(f"{any_of(arguments_first)} {call_end}"),
        }
        further_calls = ""
        if parallel:
            further_calls = any_of(f"/{_COMMA}{start}/ {rest}" for start, rest in calls.items()) + "*"
        closing = f"/{_GAP}{self._closing_pattern}/" if self.closing else ""
        forms = []
        for start, rest in calls.items():
            forms.append(CallForm(f"{self.opening_pattern}{_GAP}{start}", f"{rest} {closing}"))
            list_rest = rf"{rest} {further_calls} /{_GAP}\]/ {closing}"
            forms.append(CallForm(rf"{self.opening_pattern}{_GAP}\[{_GAP}{start}", list_rest, is_last=True))
        return forms

    def read(self, cursor: Cursor, tools: Tools, calls: CallCollector) -> Reading[None]:
        """Reads one block into `calls`, from its opening on. The grammar has seen to it that it is well formed."""
        opening = yield from cursor.take(rf"{self.opening_pattern}\s*(?:(\[)|(?=\{{))")
        yield from _read_json_call(cursor, calls)
        is_list = bool(opening[1])
        while is_list:
            separator = yield from cursor.take(r"\s*([,\]])")
            if separator[1] == "]":
                break
            yield from _read_json_call(cursor, calls)
        if self.closing:
            yield from cursor.take(rf"\s*{self._closing_pattern}")

    def write(self, functions: Sequence[Json]) -> str:
        """Writes earlier calls as text, for a chat template that leaves them out."""
        objects = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        if self.is_list:
            return self.opening + _as_json(objects) + self.closing
        return "\n".join(f"{self.opening}\n{_as_json(each)}\n{self.closing}" for each in objects)

    @property
    def _closing_pattern(self) -> str:
        return _either(self.closing, self.other_closing)


class TagSyntax(CallSyntax):
    """A block holds one call, with a tag for the function and one for each argument.

    Qwen3-Coder at times leaves the opening out, so a function's tag that begins a line begins a call too.
    """

    def trigger(self, tools: Tools) -> str:
        return rf"(?:{self.opening_pattern}{_GAP}|\n)<function="

    @property
    def unmarked_trigger(self) -> str:
        return "<function="

    def forms(self, lark: Lark, tools: Tools, *, parallel: bool) -> list[CallForm]:
        calls = [f'"{name}>" {TagGrammar(lark, schema, self.closing).rule()}' for name, schema in tools.items()]
        rest = lark.rule(any_of(calls))
        return [CallForm(self.trigger(tools), rest), CallForm(self.unmarked_trigger, rest, begins_answer=True)]

    def read(self, cursor: Cursor, tools: Tools, calls: CallCollector) -> Reading[None]:
        name = (yield from cursor.take(rf"(?:{self.opening_pattern}\s*)?<function=([^>]+)>"))[1]
        calls.begin(name)
        yield from read_tags(cursor, tools[name], self.closing, calls.write)
        calls.finish()

    def write(self, functions: Sequence[Json]) -> str:
        lines = []
        for function in functions:
            lines += [self.opening, f"<function={function['name']}>"]
            for key, value in function["arguments"].items():
                lines += [f"<parameter={key}>", value if isinstance(value, str) else _as_json(value), "</parameter>"]
            lines += ["</function>", self.closing]
        return "\n".join(lines)


class GemmaSyntax(CallSyntax):
    """A block holds one call: its name, and then its arguments in Gemma's notation."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, GEMMA_QUOTE

    def trigger(self, tools: Tools) -> str:
        return f"{self.opening_pattern}{_GAP}call:"

    def forms(self, lark: Lark, tools: Tools, *, parallel: bool) -> list[CallForm]:
        calls = [f"{literal(name)} {GemmaGrammar(lark, schema).rule()}" for name, schema in tools.items()]
        return [CallForm(self.trigger(tools), lark.rule(f"{any_of(calls)} /{_GAP}{self._closing_pattern}/"))]

    def read(self, cursor: Cursor, tools: Tools, calls: CallCollector) -> Reading[None]:
        name = (yield from cursor.take(rf"{self.trigger(tools)}([^{{]+)(?=\{{)"))[1]
        calls.begin(name)
        yield from read_gemma_object(cursor, tools[name], calls.write)
        calls.finish()
        yield from cursor.take(rf"\s*{self._closing_pattern}")

    def write(self, functions: Sequence[Json]) -> str:
        calls = (f"call:{function['name']}{_as_json(function['arguments'])}" for function in functions)
        return "".join(self.opening + call + self.closing for call in calls)


class MistralSyntax(CallSyntax):
    """A block holds one call: its name, in some models an id, and then a marker and its arguments as JSON."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, "[CALL_ID]", "[ARGS]"

    def trigger(self, tools: Tools) -> str:
        return f"{self.opening_pattern}{_either(*tools)}"

    def forms(self, lark: Lark, tools: Tools, *, parallel: bool) -> list[CallForm]:
        middle = lark.terminal(rf"/(\[CALL_ID\]{_CALL_ID})?\[ARGS\]{_GAP}/")
        calls = [f"{literal(name)} {middle} {JsonGrammar(lark, schema).rule()}" for name, schema in tools.items()]
        return [CallForm(self.opening_pattern, lark.rule(any_of(calls)), _END_OF_WORD)]

    def read(self, cursor: Cursor, tools: Tools, calls: CallCollector) -> Reading[None]:
        name = (yield from cursor.take(rf"{self.opening_pattern}([^\[]+)(?:\[CALL_ID\]{_CALL_ID})?\[ARGS\]"))[1]
        calls.begin(name)
        yield from cursor.copy_json_compound(calls.write)
        calls.finish()

    def write(self, functions: Sequence[Json]) -> str:
        return "".join(f"{self.opening}{each['name']}[ARGS]{_as_json(each['arguments'])}" for each in functions)


@dataclass(frozen=True)
class LlamaSyntax(CallSyntax):
    """The whole reply is one JSON object. Unless a tag comes first, only its keys tell it from an answer in JSON."""

    needs_tag: bool = False  # For when a grammar governs the answer too.

    def trigger(self, tools: Tools) -> str:
        return rf"{self.opening_pattern}\{{"

    @property
    def unmarked_trigger(self) -> str:
        return "" if self.needs_tag else f'{_NAMED_HEAD}[^"]{{1,128}}"{_COMMA}{_ARGUMENTS_KEY}'

    def forms(self, lark: Lark, tools: Tools, *, parallel: bool) -> list[CallForm]:
        forms = []
        tagged = []
        for name, schema in tools.items():
            head = rf'{_NAMED_HEAD}{escaped(name)}"{_COMMA}{_ARGUMENTS_KEY}'
            rest = lark.rule(rf"{_OPTIONAL_GAP} {JsonGrammar(lark, schema).rule()} /{_GAP}\}}/")
            tagged.append(f"/{head}/ {rest}")
            if not self.needs_tag:
                forms.append(CallForm(head, rest, is_last=True, begins_answer=True))
        return [*forms, CallForm(self.opening_pattern, lark.rule(any_of(tagged)), _END_OF_WORD, is_last=True)]

    def read(self, cursor: Cursor, tools: Tools, calls: CallCollector) -> Reading[None]:
        yield from cursor.take(rf"{self.opening_pattern}|(?=\{{)")
        yield from _read_json_call(cursor, calls)

    def write(self, functions: Sequence[Json]) -> str:
        return "\n".join(_as_json({"name": each["name"], "parameters": each["arguments"]}) for each in functions)


def _read_json_call(cursor: Cursor, calls: CallCollector) -> Reading[None]:
    """Reads an object with a name and arguments, in either order."""
    name = (yield from cursor.take(rf'\s*(?:{_NAMED_HEAD}([^"]*)"{_COMMA}|\{{{_GAP}){_ARGUMENTS_KEY}'))[1]
    if name is not None:
        calls.begin(name)
        yield from cursor.copy_json_compound(calls.write)
    else:  # No client can take a call's pieces before its name.
        pieces: list[str] = []
        yield from cursor.copy_json_compound(pieces.append)
        name = (yield from cursor.take(rf'{_COMMA}{_NAME_KEY}([^"]*)"'))[1]
        calls.begin(name)
        calls.write("".join(pieces))
    calls.finish()
    yield from cursor.take(_CALL_END)


def _either(*texts: str) -> str:
    return f"(?:{'|'.join(escaped(text) for text in texts if text)})"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = CallSyntax(r'<tool_call>\n\{"name"', "<tool_call>", "</tool_call>")
QWEN_XML = TagSyntax("<tool_call>\n<function=", "<tool_call>", "</tool_call>")
GEMMA = GemmaSyntax(r"<\|tool_call>call:", "<|tool_call>", "<tool_call|>")
GRANITE_3 = CallSyntax(
    r"(?s)<\|start_of_role\|>.*<\|tool_call\|>", "<|tool_call|>", is_list=True, other_opening="<tool_call>"
)
MISTRAL = MistralSyntax(r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]", "[TOOL_CALLS]")
MISTRAL_LIST = CallSyntax(r"\[TOOL_CALLS\] ?\[\{", "[TOOL_CALLS]", is_list=True)
LLAMA_3 = LlamaSyntax(r'\{"name": "\w+", "parameters": \{"\w+": "', "<|python_tag|>")
# SmolLM2 was trained on this one. Any model whose template knows no tools is asked to use it. Phi-4-mini is among
# those, and has markers of its own for the same list.
JSON_LIST = CallSyntax(
    r"<tool_call>\[",
    "<tool_call>",
    "</tool_call>",
    is_list=True,
    other_opening="<|tool_call|>",
    other_closing="<|/tool_call|>",
)

SYNTAXES = (QWEN_XML, HERMES, GEMMA, GRANITE_3, MISTRAL, MISTRAL_LIST, LLAMA_3, JSON_LIST)
