"""How each family of models writes a tool call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.arguments import GEMMA_QUOTE, Arguments
from orbitquant.runtime.text.lark import Lark, any_of, literal


class Call(NamedTuple):
    name: str
    arguments: str  # JSON, with each number as the model spelled it.


@dataclass(frozen=True)
class CallSyntax:
    """A call is a JSON object with a name and arguments, in a block between two markers."""

    signature: str  # A regular expression that finds it in a rendered chat that has tools and a call.
    opening: str
    closing: str = ""  # If there is none, the block ends with the reply.
    before: str = ""  # After the opening.
    after: str = ""  # Before the closing.
    between: str | None = None  # Between blocks. With None, all calls are in one block.

    @property
    def markers(self) -> tuple[str, ...]:
        """Every piece of it that a tokenizer may have as a special token."""
        return self.opening, self.closing

    @property
    def field(self) -> Json:
        """Its block, as a field of Transformers' response template."""
        if self.between is not None:
            return {"open": self.opening, "close": self.closing}
        return {"open": self.opening} | ({"close_pattern": rf"{re.escape(self.closing)}\Z"} if self.closing else {})

    def opening_rule(self, lark: Lark, *, after_text: bool) -> str:
        return lark.text_through(self.opening) if after_text else literal(self.opening)

    def calls_rule(self, lark: Lark, tools: Sequence[Arguments], *, parallel: bool) -> str:
        """All that follows the first opening."""
        subject, alternatives = lark.subject, []
        for tool in tools:
            lark.subject = f"the schema of the tool {tool.name!r}"
            alternatives.append(self._call_rule(lark, tool))
        lark.subject = subject
        call, ending = lark.rule(any_of(alternatives)), literal(self.after + self.closing)
        if self.between is None:
            return f"{literal(self.before)} {call} " + f'(", " {call})* ' * parallel + ending
        block = lark.rule(f"{literal(self.before)} {call} {ending}")
        return block + f" ({literal(self.between + self.opening)} {block})*" * parallel

    def read(self, block: str, tools: Mapping[str, Arguments]) -> list[Call]:
        """The calls between two markers. It raises ValueError or KeyError if they are not whole."""
        calls, position = [], 0
        while head := re.compile(r'\{"name": "([^"]+)", "(?:arguments|parameters)": ').search(block, position):
            position = json.JSONDecoder().raw_decode(block, head.end())[1]
            calls.append(Call(tools[head[1]].name, block[head.end() : position]))
        return calls

    def write(self, functions: Sequence[Json]) -> str:
        """Earlier calls, for a chat template that leaves them out."""
        calls = [
            json.dumps({key: each[key] for key in ("name", "arguments")}, ensure_ascii=False) for each in functions
        ]
        blocks = [", ".join(calls)] if self.between is None else calls
        return (self.between or "").join(
            self.opening + self.before + each + self.after + self.closing for each in blocks
        )

    def _call_rule(self, lark: Lark, tool: Arguments) -> str:
        head = literal(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {tool.json_rule(lark)} "}}"'


class XmlSyntax(CallSyntax):
    def read(self, block: str, tools: Mapping[str, Arguments]) -> list[Call]:
        found = re.fullmatch(r"\n<function=([^>]+)>\n(.*)</function>", block, re.DOTALL)
        return [Call(found[1], tools[found[1]].read_xml(found[2]))] if found else []

    def _call_rule(self, lark: Lark, tool: Arguments) -> str:
        return f'{literal(f"<function={tool.name}>")} "\\n" {tool.xml_rule(lark)} "</function>"'


class GemmaSyntax(CallSyntax):
    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, GEMMA_QUOTE

    def read(self, block: str, tools: Mapping[str, Arguments]) -> list[Call]:
        name, brace, rest = block.removeprefix(self.before).partition("{")
        json.loads(arguments := tools[name].read_gemma(brace + rest))
        return [Call(name, arguments)]

    def _call_rule(self, lark: Lark, tool: Arguments) -> str:
        return f"{literal(tool.name)} {tool.gemma_rule(lark)}"


@dataclass(frozen=True)
class LlamaSyntax(CallSyntax):
    """The whole reply is one call. Only the way in which it begins tells it from an answer."""

    needs_tag: bool = False  # For when the answer is JSON too.
    tag = "<|python_tag|>"

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.tag,)

    @property
    def field(self) -> Json:
        return {"open_pattern": rf"\A{self._opening_pattern}"}

    def opening_rule(self, lark: Lark, *, after_text: bool) -> str:
        return lark.rule(f"/{self._opening_pattern}/", lazy=True)

    def calls_rule(self, lark: Lark, tools: Sequence[Arguments], *, parallel: bool) -> str:
        return super().calls_rule(lark, tools, parallel=False)

    def read(self, block: str, tools: Mapping[str, Arguments]) -> list[Call]:
        return super().read(self.opening + block, tools)

    @property
    def _opening_pattern(self) -> str:
        return rf'(?:<\|python_tag\|>){"" if self.needs_tag else "?"}\{{(?:"type": "function", )?"name": "'

    def _call_rule(self, lark: Lark, tool: Arguments) -> str:
        head = literal(f'{tool.name}", "parameters": ')
        return f'{head} {tool.json_rule(lark)} "}}"'


# A JSON string cannot hold a line break, so it cannot hold a closing that starts with one.
HERMES = CallSyntax(r'<tool_call>\n\{"name"', "<tool_call>", "\n</tool_call>", before="\n", between="\n")
QWEN_XML = XmlSyntax("<tool_call>\n<function=", "<tool_call>", "\n</tool_call>", before="\n", between="\n")
GEMMA = GemmaSyntax(r"<\|tool_call>call:", "<|tool_call>", "<tool_call|>", before="call:", between="")
GRANITE_3 = CallSyntax(r"(?s)<\|start_of_role\|>.*<\|tool_call\|>", "<|tool_call|>", before="[", after="]")
LLAMA_3 = LlamaSyntax(r'\{"name": "\w+", "parameters": \{"\w+": "', '{"name": "')
# SmolLM2 was trained on this one. Any model whose template knows no tools is asked to use it.
JSON_LIST = CallSyntax(r"<tool_call>\[", "<tool_call>", "</tool_call>", before="[", after="]")

SYNTAXES = (QWEN_XML, HERMES, GEMMA, GRANITE_3, LLAMA_3, JSON_LIST)
