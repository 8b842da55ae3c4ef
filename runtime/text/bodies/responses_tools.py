"""Converts the tools of OpenAI's Responses API, and the choice among them, to the form of a chat completion."""

import reprlib
from dataclasses import dataclass
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import FieldError, IgnoredFields, blaming_field, without_nulls

_DEFINITION_KEYS = {
    "function": ("name", "description", "parameters", "strict"),
    "custom": ("name", "description", "format"),
}
# A client runs these itself and waits for their calls, but only OpenAI's models know what those look like.
_BUILT_IN_TYPES = ("apply_patch", "computer", "computer_use_preview", "local_shell", "shell")


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it, which is how its calls must come back."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # Whether it takes free text rather than JSON arguments.

    @property
    def prompt_name(self) -> str:
        """The name that the model sees. It depends on no other tool, so a past call reads the same in any request."""
        if self.namespace:
            return f"{self.namespace}.{self.name}"
        return self.name


class ToolList:
    """A request's tools, with namespaces flattened and hosted tools left out."""

    def __init__(self, given: object, ignored: IgnoredFields) -> None:
        self.chat_tools: list[Json] = []
        self.by_prompt_name: dict[str, ClientTool] = {}
        self._ignored = ignored
        with blaming_field("tools"):
            for place, tool in _placed_tools(given, "tools"):
                if tool["type"] == "namespace":
                    self._add_namespace(tool, place)
                else:
                    self._add(tool, place, namespace=None)

    def chat_choice(self, choice: Any) -> Any:
        """A tool_choice in chat's form. A mode such as "auto" is the same in both, and Settings checks it."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return self._chosen_tool(choice)
        with blaming_field("tool_choice"):
            listed = _placed_tools(choice.get("tools"), "tool_choice.tools")
        allowed = [self._chosen_tool(tool) for _, tool in listed if tool["type"] in (*_DEFINITION_KEYS, "namespace")]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode", "auto"), "tools": allowed}}

    def _add_namespace(self, namespace: Json, place: str) -> None:
        name = check_text(f"{place}.name", namespace.get("name"))
        introduction = check_text(f"{place}.description", namespace.get("description", ""))
        for member_place, member in _placed_tools(namespace.get("tools"), f"{place}.tools"):
            # The namespace's description may be long, so the model reads it only once, with the first tool.
            if introduction:
                description = check_text(f"{member_place}.description", member.get("description", ""))
                member["description"] = f"{introduction}\n\n{description}".rstrip()
                introduction = ""
            self._add(member, member_place, name)

    def _add(self, tool: Json, place: str, namespace: str | None) -> None:
        kind = tool["type"]
        if kind in _BUILT_IN_TYPES:
            raise InputError(f"{place} is OpenAI's built-in {kind}, which is not supported. Offer it as a function.")
        if kind not in _DEFINITION_KEYS:
            self._ignored.add(f"tools[].{kind}")
            return
        self._ignored.add_unknown(tool, ("type", *_DEFINITION_KEYS[kind]), "tools[].")

        client_tool = ClientTool(check_text(f"{place}.name", tool.get("name")), namespace, is_custom=kind == "custom")
        definition = {key: tool[key] for key in _DEFINITION_KEYS[kind] if key in tool}
        definition["name"] = client_tool.prompt_name
        if "format" in definition:
            definition["format"] = _chat_input_format(definition["format"])
        self.chat_tools.append({"type": kind, kind: definition})
        self.by_prompt_name[client_tool.prompt_name] = client_tool

    def _chosen_tool(self, choice: Json) -> Json:
        """Chat's reference to the tool that a choice names. The namespace may be left out if the name is unique."""
        kind = choice.get("type")
        if kind not in ("function", "custom"):
            raise FieldError(
                "tool_choice", f"tool_choice has the type {reprlib.repr(kind)}. Choose a function or a custom tool."
            )
        namespace = choice.get("namespace")
        named = [tool for tool in self.by_prompt_name.values() if tool.name == choice.get("name")]
        if namespace or len(named) > 1:
            named = [tool for tool in named if tool.namespace == namespace]
        if not named:
            raise FieldError(
                "tool_choice",
                f"tool_choice names {reprlib.repr(choice.get('name'))}, which is not exactly one of the tools. "
                "Give a tool's name, and its namespace if it has one.",
            )
        return {"type": kind, kind: {"name": named[0].prompt_name}}


def _placed_tools(given: object, name: str) -> list[tuple[str, Json]]:
    """A copy of each tool in a list, with its place in the request."""
    if not isinstance(given, list):
        raise InputError(f"{name} must be a list of tools.")
    placed = []
    for index, tool in enumerate(given):
        place = f"{name}[{index}]"
        if not isinstance(tool, dict) or not isinstance(tool.get("type"), str):
            raise InputError(f'{place} must be an object with a type, such as {{"type": "function", "name": ...}}.')
        placed.append((place, without_nulls(tool)))
    return placed


def _chat_input_format(given: Any) -> Any:
    """The format of a custom tool's input, whose grammar chat nests one level deeper. Settings checks it."""
    if not isinstance(given, dict) or given.get("type") != "grammar":
        return given
    return {"type": "grammar", "grammar": {"syntax": given.get("syntax"), "definition": given.get("definition")}}
