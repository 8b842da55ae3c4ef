"""Fits a tool to a harmony template, which prints its schema as a TypeScript type.

gpt-oss's template knows simple types. It prints `any` for a union, a reference or a list of objects, leaves out bounds
and inner descriptions, and fails on some defaults. The grammar holds the model to all of the schema, so the model must
see all of it. Whatever the template cannot print goes into the comment above it, as JSON.
"""

import json
from typing import Any

from orbitquant.runtime.support.structure_checks import Json

_SCALAR_TYPES = ("string", "number", "integer", "boolean")
_IDLE_KEYWORDS = ("$schema", "title")  # They say nothing of the values.
_NEXT_LINE = "\n// "  # Of a comment.


def printable_tool(tool: Json) -> Json:
    """A function of which the template prints everything. One with only simple arguments is printed as it would be."""
    function = tool["function"]
    rest = _without_idle_keywords(function.get("parameters") or {})
    rest.pop("type", None)
    if rest.get("additionalProperties") is False:
        del rest["additionalProperties"]

    parameters: Json = {"type": "object", "properties": {}}
    if isinstance(rest.get("properties"), dict):
        parameters["properties"] = {name: _printable_argument(each) for name, each in rest.pop("properties").items()}
    if _is_list_of_strings(rest.get("required")) and set(rest["required"]) <= parameters["properties"].keys():
        parameters["required"] = rest.pop("required")
    # Harmony makes a comment of each line, and the template only of the first.
    description = _comment(_NEXT_LINE.join(str(function.get("description") or "").splitlines()), rest)
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def compact_json(value: object) -> str:
    """JSON as harmony and the model write it, with no spaces and no needless escapes."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _printable_argument(schema: Any) -> Json:
    if not isinstance(schema, dict):
        return {"description": _comment("", {"not": {}})} if schema is False else {}
    rest = _without_idle_keywords(schema)
    printed = {}
    for keyword in list(rest):
        if _is_printed(keyword, schema):
            printed[keyword] = rest.pop(keyword)
    return printed | {"description": _comment(printed.get("description", ""), rest)}


def _is_printed(keyword: str, schema: Json) -> bool:
    """Whether the template prints all that this keyword of an argument's schema says."""
    value = schema[keyword]
    kind = schema.get("type")
    if keyword == "type":
        return value in (*_SCALAR_TYPES, "array", "object") or _is_list_of_strings(value)
    if keyword == "description":
        return isinstance(value, str)
    if keyword == "enum":
        return kind == "string" and _is_list_of_strings(value)
    if keyword == "items":
        return kind == "array" and value in [{"type": scalar} for scalar in _SCALAR_TYPES]
    if keyword == "default":
        return isinstance(value, str) or "enum" not in schema
    return False


def _comment(description: str, rest: Json) -> str:
    """A description with a further line for the keywords that are not printed. The template begins the first line."""
    if not rest:
        return description
    line = f"JSON schema: {compact_json(rest)}"
    return f"{description}{_NEXT_LINE}{line}" if description else line


def _without_idle_keywords(schema: Json) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword not in _IDLE_KEYWORDS}


def _is_list_of_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)
