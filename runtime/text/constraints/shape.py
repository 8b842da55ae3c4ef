"""What one alternative of a JSON schema allows, once its references and combinations are resolved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex  # type: ignore[import-untyped]

from orbitquant.runtime.support.structure_checks import Json

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
UNREACHABLE_COUNT = 1 << 30  # No reply has this many characters or items.


def type_of(value: Any) -> str:
    """A value's type in JSON Schema, where 1.0 is an integer."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "integer" if isinstance(value, int) or value.is_integer() else "number"
    if isinstance(value, str):
        return "string"
    return "object" if isinstance(value, dict) else "array"


@dataclass(frozen=True)
class Shape:
    """One alternative of a schema: sets of keywords that must all hold, with no references or alternatives left."""

    parts: tuple[Json, ...] = ()

    def each(self, keyword: str) -> list[Any]:
        """The values that the parts give a keyword. All of them must hold."""
        return [part[keyword] for part in self.parts if keyword in part]

    def least(self, keyword: str) -> int:
        """The largest of the lower limits on a count."""
        return int(max(self.each(keyword), default=0))

    def most(self, keyword: str) -> int | None:
        """The smallest of the upper limits on a count. One that no reply could reach is none."""
        limits = [int(limit) for limit in self.each(keyword) if limit < UNREACHABLE_COUNT]
        return min(limits, default=None)

    @cached_property
    def types(self) -> set[str]:
        """The types that it allows. "number" stands for numbers with a fraction, and never comes alone."""
        types = set(TYPES)
        for declared in self.each("type"):
            names = set(declared) if isinstance(declared, list) else {declared}
            if "number" in names:
                names.add("integer")
            types &= names
        return types

    @cached_property
    def choices(self) -> list[Any] | None:
        """The values that its `enum` and `const` leave, or None if it has neither."""
        lists = self.each("enum")
        if not lists:
            return None
        others = [set(map(identity, other)) for other in lists[1:]]
        shared = [value for value in lists[0] if all(identity(value) in other for other in others)]
        return [value for value in shared if type_of(value) in self.types]

    @property
    def possible_types(self) -> set[str]:
        """The types that are left once any `enum` is taken into account."""
        return self.types if self.choices is None else set(map(type_of, self.choices))

    @cached_property
    def required(self) -> dict[str, None]:
        """The required keys, as an ordered set."""
        return dict.fromkeys(key for keys in self.each("required") for key in keys)

    @property
    def keys(self) -> list[str]:
        """The keys that it lists or requires, in their order."""
        listed = (key for properties in self.each("properties") for key in properties)
        return list(dict.fromkeys(listed) | self.required)

    def property_schemas(self, key: str) -> list[Any]:
        """The schemas that this key's value must fit."""
        return self.member_schemas(key, lambda pattern: _finds(pattern, key))

    def member_schemas(self, key: str | None, matches: Callable[[str], bool]) -> list[Any]:
        """The schemas for the value of a listed key or of any other, given the patterns that the key matches."""
        schemas = []
        for part in self.parts:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if matches(pattern)]
            if key in part.get("properties", {}):
                own.append(part["properties"][key])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def item_schemas(self, index: int) -> list[Any]:
        """The schemas that a list's item at this index must fit."""
        schemas = []
        for part in self.parts:
            leading = part.get("prefixItems", ())
            schemas.append(leading[index] if index < len(leading) else part.get("items", True))
        return schemas


def identity(value: Any) -> Any:
    """A hashable form of a value, in which 1 is 1.0 but is not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("array", *map(identity, value))
    return (type_of(value), value)


def _finds(pattern: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, key, regex.ASCII, timeout=0.01))
    except (regex.error, TimeoutError):
        return False
