"""Custom tools, whose input is one text. The model sees and calls each as a function with the one argument `input`."""

from typing import Any, NamedTuple

from orbitquant.errors import InputError

MAX_TOOL_GRAMMAR_CHARACTERS = 64_000
_INTRODUCTIONS = {
    "lark": "The input must follow this Lark grammar:",
    "regex": "The whole input must match this regular expression:",
}


class ToolGrammar(NamedTuple):
    """The grammar that a custom tool's input must follow."""

    syntax: str  # "lark" or "regex".
    definition: str


def check_custom_tool(custom: dict[str, Any]) -> None:
    """Checks the description and the format of a custom tool, given what it holds under "custom"."""
    name = custom["name"]
    if not isinstance(custom.get("description") or "", str):
        raise InputError(f"the description of the tool {name!r} must be a string.")
    given = custom.get("format")
    if given is None or given == {"type": "text"}:
        return
    if not _is_grammar_format(given):
        raise InputError(
            f'the format of the tool {name!r} must be {{"type": "text"}}, '
            'or a grammar with a "definition" and the "syntax" lark or regex.'
        )
    if len(given["grammar"]["definition"]) > MAX_TOOL_GRAMMAR_CHARACTERS:
        raise InputError(
            f"the grammar of the tool {name!r} has more than {MAX_TOOL_GRAMMAR_CHARACTERS:,} characters. Simplify it."
        )


def _is_grammar_format(given: object) -> bool:
    if not isinstance(given, dict) or given.get("type") != "grammar" or not isinstance(given.get("grammar"), dict):
        return False
    grammar = given["grammar"]
    return grammar.get("syntax") in tuple(_INTRODUCTIONS) and isinstance(grammar.get("definition"), str)


def tool_grammar(tool: dict[str, Any]) -> ToolGrammar | None:
    """The grammar of a tool's input, or None for a function and for a custom tool that takes any text."""
    if tool["type"] != "custom":
        return None
    grammar = (tool["custom"].get("format") or {}).get("grammar")
    if grammar is None:
        return None
    definition = grammar["definition"]
    if grammar["syntax"] == "lark":  # It is often a file's content, as an editor has saved it.
        definition = definition.removeprefix("\ufeff").replace("\r\n", "\n")
    return ToolGrammar(grammar["syntax"], definition)


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool as the model is shown it. A function stays as it is, and a custom tool's description gains its grammar."""
    if tool["type"] != "custom":
        return tool
    description = tool["custom"].get("description") or ""
    grammar = tool_grammar(tool)
    if grammar:
        description = f"{description}\n\n{_INTRODUCTIONS[grammar.syntax]}\n{grammar.definition}".lstrip()
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {"name": tool["custom"]["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
