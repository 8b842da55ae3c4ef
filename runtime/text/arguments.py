"""A tool's arguments in the three ways that models write them: the grammar of each, and how it is read back as JSON."""

import json
import re
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.lark import Lark, any_of, literal

GEMMA_QUOTE = '<|"|>'
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *_DEFINITIONS}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n(.*?)\n?</parameter>\n", re.DOTALL)
_GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(\w+):', re.DOTALL)


def _keywords(schema: Any) -> set[str]:
    return schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else {"not an object"}


def _is_record(schema: Any) -> bool:
    """Whether a schema says no more than which properties an object has, and which of them it needs."""
    if not _keywords(schema) <= _OBJECT_KEYWORDS or schema.get("type", "object") != "object":
        return False
    properties, required = schema.get("properties"), schema.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and all(map(list(properties).count, required))


class Arguments:
    """The arguments of one tool."""

    def __init__(self, tool: Json) -> None:
        function = tool["function"]
        self.name: str = function["name"]
        self._lenient = function.get("strict") is False
        schema: Json = {"type": "object"} | (function.get("parameters") or {"properties": {}})
        # An argument that a tool does not list is more likely the model's mistake than the author's wish.
        self._schema: Json = ({"additionalProperties": False} if _is_record(schema) else {}) | schema
        self._has_other_references = bool(_OTHER_REFERENCE.search(json.dumps(schema)))

    def json_rule(self, lark: Lark) -> str:
        return lark.json(self._schema, lenient=self._lenient)

    def xml_rule(self, lark: Lark) -> str:
        """A tag for each argument. It holds a string as bare text, and any other value as JSON."""
        schema, text = self._schema, lark.text_through("</parameter>")
        is_record = _is_record(schema) and all(re.fullmatch(r"[^>\n]+", key) for key in schema["properties"])
        if not is_record or self._has_other_references:
            if not (self._lenient or _keywords(schema) == {"type"} or schema.get("additionalProperties") is True):
                raise InputError(
                    f"this model writes the arguments of the tool {self.name!r} one by one, so they must be a plain "
                    'object whose references lead into $defs. Change the schema, or give the tool "strict": false.'
                )
            return rf'("<parameter=" /[^>\n]+/ ">\n" {text} "\n")*'
        tags = []
        for key, value in schema["properties"].items():
            if (choices := self._bare_texts(value)) is None:
                content = f'{self._json_value(lark, value)} "\\n</parameter>"'
            else:
                content = any_of(literal(f"{choice}\n</parameter>") for choice in choices) if choices else text
            tag = lark.rule(f'{literal(f"<parameter={key}>")} "\\n" {content} "\\n"')
            tags.append(tag if key in schema.get("required", ()) else f"{tag}?")
        return " ".join(tags)

    def read_xml(self, tags: str) -> str:
        if _PARAMETER.sub("", tags):
            raise ValueError("the tags are incomplete")
        members = []
        properties = self._schema["properties"] if _is_record(self._schema) else {}
        for key, text in _PARAMETER.findall(tags):
            if key not in properties or self._has_other_references:
                is_json = _is_json(text)
            elif self._bare_texts(properties[key]) is None:
                is_json = True
            else:
                is_json = text in ("null", "None") and self._without_null(properties[key])[1]
                text = "null" if is_json else text
            members.append(f"{literal(key)}: {text if is_json else json.dumps(text, ensure_ascii=False)}")
        return f"{{{', '.join(members)}}}"

    def gemma_rule(self, lark: Lark) -> str:
        """JSON with bare, sorted keys and a token for the quote. What that cannot express is written as plain JSON."""
        return self.json_rule(lark) if self._has_other_references else self._gemma_value(lark, self._schema)

    def read_gemma(self, text: str) -> str:
        def as_json(found: re.Match[str]) -> str:
            if found[1] is not None:
                return json.dumps(found[1], ensure_ascii=False)
            return f'"{found[2]}": ' if found[2] else found[0]

        return _GEMMA_STRING_OR_KEY.sub(as_json, text)

    def _gemma_value(self, lark: Lark, schema: Any) -> str:
        inner, nullable = self._without_null(schema)
        if (choices := _string_choices(inner)) is not None:
            content = any_of(literal(each + GEMMA_QUOTE) for each in choices) if choices else None
            body = f"{literal(GEMMA_QUOTE)} {content or lark.text_through(GEMMA_QUOTE)}"
        elif _keywords(schema) == {"type", "items"} and schema["type"] == "array":
            item = self._gemma_value(lark, schema["items"])
            body = f'"[" ({item} ("," {item})*)? "]"'
        elif _is_record(schema) and all(re.fullmatch(r"\w+", key) for key in schema["properties"]):
            body = f'"{{" {self._gemma_members(lark, schema)} "}}"'
        else:
            return self._json_value(lark, schema)
        return lark.rule(f'{body} | "null"' if nullable else body)

    def _gemma_members(self, lark: Lark, record: Json) -> str:
        """Goes from the last member to the first, with one rule for the rest after a comma and one for none yet."""
        after_some = after_none = ""
        for key in sorted(record["properties"], key=str.lower, reverse=True):
            member = f"{literal(f'{key}:')} {self._gemma_value(lark, record['properties'][key])}"
            is_optional = key not in record.get("required", ())
            after_none = lark.rule(f"{member} {after_some}" + f" | {after_none}" * is_optional)
            after_some = lark.rule(f'("," {member}){"?" * is_optional} {after_some}')
        return after_none

    def _json_value(self, lark: Lark, schema: Any) -> str:
        definitions = {key: self._schema[key] for key in _DEFINITIONS if key in self._schema}
        needed = definitions if '"$ref"' in json.dumps(schema) else {}
        return lark.json((schema if isinstance(schema, dict) else {"allOf": [schema]}) | needed, lenient=self._lenient)

    def _bare_texts(self, schema: Any) -> list[str] | None:
        """The strings that a value may be, [] for any, or None if it is more than a string or null."""
        inner, nullable = self._without_null(schema)
        choices = _string_choices(inner)
        return [*choices, "null"] if choices and nullable else choices

    def _without_null(self, schema: Any) -> tuple[Any, bool]:
        """Unwraps an optional value and a reference, as Pydantic writes them. Also says whether null is allowed."""
        nullable = False
        if _keywords(schema) == {"anyOf"} and isinstance(options := schema["anyOf"], list):
            if len(others := [each for each in options if each != {"type": "null"}]) == 1:
                schema, nullable = others[0], len(options) > 1
        elif isinstance(schema, dict) and schema.get("type") in (["string", "null"], ["null", "string"]):
            schema, nullable = schema | {"type": "string"}, "enum" not in schema
        if _keywords(schema) == {"$ref"} and isinstance(definitions := self._schema.get("$defs"), dict):
            schema = definitions.get(str(schema["$ref"]).removeprefix("#/$defs/"), schema)
        return schema, nullable


def _string_choices(schema: Any) -> list[str] | None:
    """The strings that a schema lists, [] if it allows any string, or None if it says anything else."""
    if not _keywords(schema) <= {"type", "enum"} or schema.get("type", "enum" in schema and "string") != "string":
        return None
    if "enum" not in schema:
        return []
    listed = schema["enum"]
    is_plain = isinstance(listed, list) and all(isinstance(each, str) and "<" not in each for each in listed)
    return listed if is_plain and listed else None


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # NaN and Infinity are not JSON, and int refuses them.
    except (ValueError, RecursionError):
        return False
    return True
