"""Reads tools in Anthropic's form, and converts them to OpenAI's."""

import json
import reprlib
from itertools import takewhile

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_choice, check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import IgnoredFields, read_switch, without_nulls

_TOOL_KEYS = (
    *("type", "name", "description", "input_schema", "input_examples", "strict", "defer_loading"),
    *("cache_control", "eager_input_streaming", "allowed_callers"),
)
# The client runs the tools of these types, but sends no schema, because Anthropic's models were trained on them.
_TRAINED_TYPES = ("bash_", "browser_", "computer_", "memory_", "text_editor_", "wait_")
_SERVERS_SEARCH_TYPE = "tool_search_tool_"
_CHOICE_MODES = {"auto": "auto", "any": "required", "none": "none"}


class Tools:
    """A request's tools. Those that Anthropic's servers would run, such as web search, are left out.

    A deferred tool is not listed at the head of the prompt. It is described in the tool result that loads it, and can
    be called from then on. So loading one only appends to the prompt, and the cached prefix holds.
    """

    def __init__(self, given: object, ignored: IgnoredFields) -> None:
        self._functions: dict[str, Json] = {}  # By name.
        self._deferred: set[str] = set()
        self._loaded: set[str] = set()
        self._server_tools: list[Json] = []

        if not isinstance(given, list):
            raise InputError("tools must be a list of objects with a name and an input_schema.")
        for number, tool in enumerate(given, 1):
            self._add(tool, f"tool {number}", ignored)
        if not self._client_can_search():
            self._deferred.clear()

    def load(self, name: str) -> str:
        """Makes a deferred tool callable, and returns the text that describes it to the model."""
        if name not in self._functions:
            return f"The tool {name} is no longer available."
        self._loaded.add(name)
        return f"You can now call this tool: {json.dumps(self._functions[name], ensure_ascii=False)}"

    def as_written(self, name: str, arguments: Json) -> Json:
        """A call's arguments without a default value that the client has put in front of them.

        Claude Code does that to every edit, which would then match none of the tokens that the model wrote for it.
        """
        schema = self._functions[name]["parameters"] if name in self._functions else {}
        properties = schema.get("properties")
        if not isinstance(properties, dict) or not arguments:
            return arguments
        first = next(iter(arguments))
        declared = properties.get(first)
        if not isinstance(declared, dict) or "default" not in declared:
            return arguments
        is_default = json.dumps(arguments[first]) == json.dumps(declared["default"])
        declared_earlier = takewhile(lambda key: key != first, properties)
        is_out_of_order = any(key in arguments for key in declared_earlier)
        if is_default and is_out_of_order:
            return {key: value for key, value in arguments.items() if key != first}
        return arguments

    def choose(self, choice: object) -> Json:
        """The settings that Anthropic's tool_choice asks for. Call it once the messages have loaded their tools."""
        if not isinstance(choice, dict):
            raise InputError('tool_choice must be an object, such as {"type": "auto"}.')
        check_choice("the type of tool_choice", choice.get("type"), (*_CHOICE_MODES, "tool"))
        settings: Json = {"parallel_tool_calls": not read_switch(choice, "disable_parallel_tool_use")}
        if choice["type"] != "tool":
            return settings | {"tool_choice": _CHOICE_MODES[choice["type"]]}

        name = check_text("the name in tool_choice", choice.get("name"))
        if any(tool.get("name") == name for tool in self._server_tools):
            raise InputError(f"tool_choice names {name!r}, which only Anthropic's servers run. Choose another tool.")
        if name not in self._loaded:
            self._deferred.discard(name)
        return settings | {"tool_choice": {"type": "function", "function": {"name": name}}}

    def callable_tools(self) -> list[Json]:
        """The tools that the model knows of, in OpenAI's form. `defer_loading` keeps one out of the prompt's list."""
        tools: list[Json] = []
        for name, function in self._functions.items():
            tool = {"type": "function", "function": function}
            if name not in self._deferred:
                tools.append(tool)
            elif name in self._loaded:
                tools.append(tool | {"defer_loading": True})
        return tools

    def _add(self, given: object, place: str, ignored: IgnoredFields) -> None:
        if not isinstance(given, dict):
            raise InputError(f"{place} must be an object with a name and an input_schema.")
        tool = without_nulls(given)
        kind = check_text(f"the type of {place}", tool.get("type", "custom"))
        if kind == "function" or kind.startswith(_TRAINED_TYPES):
            raise InputError(
                f"{place} has the type {reprlib.repr(kind)}, which is not supported. "
                "Leave the type out, and give the tool a name, a description and an input_schema."
            )
        if kind != "custom":
            self._server_tools.append(tool)
            ignored.add(f"tools[].{kind}")
            return

        ignored.add_unknown(tool, _TOOL_KEYS, "tools[].")
        function = _read_function(tool, place)
        name = function["name"]
        if name in self._functions:
            raise InputError(f"two tools have the name {reprlib.repr(name)}. Rename one.")
        self._functions[name] = function
        if read_switch(tool, "defer_loading"):
            self._deferred.add(name)

    def _client_can_search(self) -> bool:
        """Whether one of the client's own tools may load the deferred ones. If not, nothing ever would."""
        if any(tool["type"].startswith(_SERVERS_SEARCH_TYPE) for tool in self._server_tools):
            return False
        return len(self._deferred) < len(self._functions)


def _read_function(tool: Json, place: str) -> Json:
    function: Json = {"name": check_text(f"the name of {place}", tool.get("name"))}
    description = check_text(f"the description of {place}", tool.get("description", ""))
    if tool.get("input_examples"):
        examples = json.dumps(tool["input_examples"], ensure_ascii=False)
        description = f"{description}\nExamples of its arguments: {examples}".lstrip()
    if description:
        function["description"] = description

    if not isinstance(tool.get("input_schema"), dict):
        raise InputError(f'{place} must have an input_schema, such as {{"type": "object", "properties": {{}}}}.')
    function["parameters"] = tool["input_schema"]
    if read_switch(tool, "strict"):
        function["strict"] = True
    return function
