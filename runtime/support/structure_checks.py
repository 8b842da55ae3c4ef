"""Checks of the options that are more than single values: schemas, grammars, tools and biases."""

import json
import numbers
import re
import reprlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.limits import MAX_BIASES
from orbitquant.runtime.support.checks import check_number, check_text
from orbitquant.runtime.support.custom_tools import check_custom_tool

MAX_GRAMMAR_BYTES = 512 << 10  # Of a schema, a regex, a grammar, or all tools together.
MAX_SCHEMA_NESTING = 64
MAX_SCHEMA_KEYS = 10_000  # In one object.
MAX_TOOLS = 256
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")

Json = dict[str, Any]


class ToolChoice(NamedTuple):
    """What a request's tool_choice means for its tools."""

    callable_tools: list[Json]
    requires_call: bool


def check_grammar_text(name: str, text: object) -> None:
    """Checks that a value is a string of at most MAX_GRAMMAR_BYTES."""
    if len(check_text(name, text).encode()) > MAX_GRAMMAR_BYTES:
        raise InputError(f"{name} is larger than {MAX_GRAMMAR_BYTES >> 10} KiB. Simplify it.")


def check_json_object(name: str, value: object) -> None:
    """Checks that a value is a dict of plain JSON, within the limits on a schema's size and nesting."""
    if not isinstance(value, dict):
        raise InputError(f"{name} must be an object (a dict), not {type(value).__name__}.")
    _check_json(name, value)


def as_json_schema(given: Any) -> Any:
    """The JSON schema of a pydantic class. Any other value is returned as it is, for check_json_object to judge."""
    if not hasattr(given, "model_json_schema"):
        return given
    if not isinstance(given, type):
        raise InputError(f"json_schema is an instance of {type(given).__name__}. Pass the class itself.")
    model_class: Any = given
    try:
        return model_class.model_json_schema()
    except (TypeError, RuntimeError) as error:  # Pydantic's errors derive from one of these, depending on its version.
        raise InputError(f"the class {given.__name__} has no JSON schema ({one_line(error)}). Change it.") from None


def _check_json(name: str, value: object) -> None:
    try:
        check_grammar_text(name, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not plain JSON ({one_line(error)}). Correct it.") from None
    if nests_deeper(value, MAX_SCHEMA_NESTING):
        raise InputError(f"{name} nests more than {MAX_SCHEMA_NESTING} levels deep. Flatten it with $ref.")
    if any(len(node) > MAX_SCHEMA_KEYS for level in _levels(value) for node in level if isinstance(node, dict)):
        raise InputError(f"{name} has an object of more than {MAX_SCHEMA_KEYS:,} keys. Simplify it.")


def nests_deeper(value: Any, levels: int) -> bool:
    """Whether an object or a list has more than so many levels, its own included."""
    return any(islice(_levels(value), levels, None))


def _levels(value: Any) -> Iterator[list[Any]]:
    """The objects and lists at each depth."""
    level = [value]
    while level:
        yield level
        children: list[Any] = []
        for node in level:
            children += node.values() if isinstance(node, dict) else node
        level = [child for child in children if isinstance(child, dict | list | tuple)]


def check_tools(name: str, tools: object) -> None:
    """Checks that a value is a list of functions and custom tools in OpenAI's form, each with a name of its own."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InputError(f"{name} must be a list of at most {MAX_TOOLS} tools.")
    names = set()
    for number, tool in enumerate(tools, 1):
        tool_name = _tool_name(tool)
        if tool_name is None:
            raise InputError(
                f'tool {number} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}} '
                'or {"type": "custom", "custom": {"name": ...}}, '
                "with a name of up to 128 ASCII letters, digits and _.:/-."
            )
        if tool_name in names:
            raise InputError(f"two tools have the name {tool_name!r}. Rename one.")
        names.add(tool_name)
        if tool["type"] == "custom":
            check_custom_tool(tool["custom"])
            continue
        parameters = tool["function"].get("parameters") or {}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InputError(f"the parameters of the tool {tool_name!r} must be the JSON schema of an object.")
    _check_json(name, tools)


def read_tool_choice(choice: Any, tools: list[Json]) -> ToolChoice:
    """Reads any of OpenAI's forms of tool_choice: a mode, one tool, or a mode with allowed_tools."""
    names = [_tool_name(tool) for tool in tools]
    chosen: list[Any]  # The names of the tools, with None for a malformed entry.
    if _tool_name(choice):
        mode = "required"
        chosen = [_tool_name(choice)]
    elif isinstance(choice, dict) and isinstance(choice.get("allowed_tools"), dict):
        mode = choice["allowed_tools"].get("mode")
        listed = choice["allowed_tools"].get("tools")
        chosen = [_tool_name(tool) for tool in listed] if isinstance(listed, list) else [None]
    else:
        mode = choice
        chosen = names

    if mode not in ("auto", "none", "required") or None in chosen:
        raise InputError(
            f"tool_choice is {reprlib.repr(choice)}; it must be auto, none, required, "
            'or {"type": "function", "function": {"name": ...}}.'
        )
    for name in chosen:
        if name not in names:
            raise InputError(f"tool_choice names {name!r}, which is not among the tools. Add it, or choose another.")
    if mode == "required" and not chosen:
        raise InputError("tool_choice requires a call, but there are no tools. Give some.")
    if mode == "none":
        return ToolChoice([], requires_call=False)
    return ToolChoice([tool for tool in tools if _tool_name(tool) in chosen], requires_call=mode == "required")


def _tool_name(tool: object) -> str | None:
    """The name of a function or a custom tool in OpenAI's form, or None if the value is anything else."""
    if not isinstance(tool, dict) or tool.get("type") not in ("function", "custom"):
        return None
    details = tool.get(tool["type"])
    if not isinstance(details, dict):
        return None
    name = details.get("name")
    return name if isinstance(name, str) and _TOOL_NAME.fullmatch(name) else None


def read_biases(name: str, given: object) -> dict[int, float]:
    """Biases by token id. JSON has only strings as keys, so those of digits count too."""
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise InputError(f"{name} must map up to {MAX_BIASES} token ids to numbers.")
    for key, bias in given.items():
        if not isinstance(key, str | numbers.Integral) or not re.fullmatch("[0-9]{1,9}", str(key)):
            raise InputError(f"{name} has the key {reprlib.repr(key)}; its keys must be token ids.")
        check_number(f"{name}[{key}]", bias, -100, 100)
    return {int(key): float(bias) for key, bias in given.items()}
