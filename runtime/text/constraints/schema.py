"""Reads a JSON schema: follows its references, multiplies out its alternatives, and finds what cannot be enforced."""

import copy
import itertools
import json
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from orbitquant.errors import InputError
from orbitquant.runtime.support.custom_tools import ToolGrammar
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.constraints.shape import TYPES, Shape, identity, type_of
from orbitquant.runtime.text.constraints.string_grammar import StringGrammar, read_string_grammar

MAX_STEPS = 200_000  # Of reading a request's schemas. A property takes about three.
MAX_ALTERNATIVES = 500  # Of one value, apart from constants. The parser follows them all at once.
_MAX_DISJOINT_DEPTH = 4
_UNENFORCEABLE = (
    *("not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 10**309


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if _is_list(value) else [value]))


# What each keyword that we enforce may hold.
_FORMS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda _: True,
    "required": lambda value: _is_list(value) and all(isinstance(key, str) for key in value),
    "items": lambda value: _is_schema(value) or _is_list(value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], _is_list),
    **dict.fromkeys(["$ref", "pattern", "format"], lambda value: isinstance(value, str)),
    **dict.fromkeys(["properties", "patternProperties"], lambda value: isinstance(value, dict)),
    **dict.fromkeys(["additionalProperties", "additionalItems"], _is_schema),
    **dict.fromkeys(["minimum", "maximum"], _is_number),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], lambda value: value in (0, 1) or _is_number(value)),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], _is_count),
}
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}


class Budget:
    """Bounds the work that the schemas of one request can cause."""

    def __init__(self) -> None:
        self._steps = 0
        self.paid_for: set[str] = set()  # Patterns, which cost nothing when they come again.

    def spend(self, steps: int, subject: str) -> None:
        """Counts some work, and refuses the subject once there has been too much."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise InputError(f"{subject} has too many properties, patterns or alternatives. Simplify it.")


class Schema:
    """A user's schema. If it is strict, whatever cannot be enforced is refused, and otherwise it is ignored."""

    def __init__(self, root: Json, subject: str, *, strict: bool, budget: Budget, way_out: str = "Change it.") -> None:
        self._document: Json = json.loads(json.dumps(root))  # Only lists are left, and only strings as keys.
        self.root = self._document
        self.subject = subject
        self.strict = strict
        self.string_grammar: StringGrammar | None = None  # That each of its strings must follow.
        self._budget = budget
        self._way_out = way_out
        self._read: dict[int, Json] = {}  # By the identity of a schema within the root.
        self._constants: dict[int, Json] = {}

    def constrain_strings(self, grammar: ToolGrammar, subject: str) -> None:
        """Has each string follow a grammar, which is refused under the name `subject` if it cannot be enforced."""
        self.string_grammar = read_string_grammar(grammar, subject)
        self._budget.spend(self.string_grammar.steps, subject)

    @property
    def recursive_grammar(self) -> StringGrammar | None:
        """The grammar of its strings, if they have one and it is recursive."""
        if self.string_grammar and self.string_grammar.is_recursive:
            return self.string_grammar
        return None

    def may_end_string(self, text: str) -> bool:
        """Whether a closing marker ends a bare string that has this text so far.

        Only a recursive grammar cannot keep that marker out of the text. There it closes the string once the text fits.
        """
        return self.recursive_grammar is None or self.recursive_grammar.fits(text)

    def cannot_enforce(self, reason: str) -> None:
        """Refuses a strict schema. For any other it returns, and the caller goes on without the keyword."""
        if self.strict:
            raise InputError(f"{self.subject} cannot be enforced: {reason}. {self._way_out}")

    def give_up(self) -> None:
        """Lets any value pass, or any object if it asks for one. This is for a schema that no value fits."""
        self.root = {"type": "object"} if self.root.get("type") == "object" else {}

    def spend(self, steps: int) -> None:
        """Counts work on this schema against the request's budget."""
        self._budget.spend(steps, self.subject)

    def spend_once(self, pattern: str, steps: int) -> None:
        """Counts the work on a pattern, unless the request has had that pattern before."""
        if pattern not in self._budget.paid_for:
            self._budget.paid_for.add(pattern)
            self.spend(steps)

    def shapes(self, schemas: Sequence[Any]) -> list[Shape]:
        """The alternatives for a value that must fit all these schemas."""
        shapes = self._shapes(schemas, checks_one_of=self.strict)
        if sum(shape.choices is None for shape in shapes) > MAX_ALTERNATIVES:
            raise InputError(f"{self.subject} has a value with more than {MAX_ALTERNATIVES} alternatives. Simplify it.")
        return shapes

    def root_keys(self) -> list[str]:
        """The keys that any alternative of the root lists or requires."""
        return [key for shape in self._for_reading().shapes([self.root]) for key in shape.keys]

    def property_shapes(self, key: str) -> list[Shape]:
        """The alternatives for a property of the root."""
        afresh = self._for_reading()
        return [value for shape in afresh.shapes([self.root]) for value in afresh.shapes(shape.property_schemas(key))]

    def _for_reading(self) -> "Schema":
        """A copy with a budget of its own, since reading replies must not use up the request's."""
        afresh = copy.copy(self)
        afresh._budget = Budget()
        return afresh

    def _shapes(self, schemas: Sequence[Any], *, checks_one_of: bool) -> list[Shape]:
        shapes = []
        branches = [_Branch(pending=list(schemas), undecided=[], parts={})]
        while branches:
            branch = branches.pop()
            if not self._follow(branch):
                continue
            if not branch.undecided:
                parts = [part for part in branch.parts.values() if part.keys() - _COMBINATORS]
                shapes.append(Shape(tuple(parts)))
                continue
            fork = branch.undecided.pop()
            if fork.is_one_of and checks_one_of:
                self._check_disjoint(fork.options, Shape(tuple(branch.parts.values())))
            self.spend(len(fork.options) * (1 + len(branch.parts) // 16))
            for option in reversed(fork.options):
                branches.append(_Branch([option], branch.undecided.copy(), branch.parts.copy()))
        return [each for shape in shapes for each in self._with_compound_choices(shape)]

    def _follow(self, branch: "_Branch") -> bool:
        """Takes in all that the branch must fit whatever is decided. It returns False if nothing can."""
        while branch.pending:
            self.spend(1)
            schema = branch.pending.pop()
            if schema is False:
                return False
            if schema is True or id(schema) in branch.parts:
                continue
            part = self._keywords(schema)
            branch.parts[id(schema)] = part
            branch.pending += reversed(part.get("allOf", ()))
            if "$ref" in part:
                branch.pending.append(part["$ref"])
            for keyword in ("anyOf", "oneOf"):
                if keyword in part:
                    branch.undecided.append(_Fork(part[keyword], is_one_of=keyword == "oneOf"))
        return True

    def _keywords(self, schema: Any) -> Json:
        """The keywords that we enforce, with older forms rewritten, and with the target in place of a reference."""
        if not isinstance(schema, dict):
            self.cannot_enforce(f"{reprlib.repr(schema)} is not a schema")
            return {}
        if id(schema) in self._read:
            return self._read[id(schema)]
        part = {}
        for keyword, value in schema.items():
            if keyword in _UNENFORCEABLE and not _says_nothing(keyword, value):
                self.cannot_enforce(f"it has the keyword {keyword}")
            elif keyword in _FORMS and _FORMS[keyword](value):
                part[keyword] = value
            elif keyword in _FORMS:
                self.cannot_enforce(f"its {keyword} is {reprlib.repr(value)}")
        _modernize(part)
        if schema.get("nullable") is True and "type" in part and not self.strict:  # OpenAPI's, and Transformers'.
            part["type"] = [*(part["type"] if _is_list(part["type"]) else [part["type"]]), "null"]
        if "$ref" in part:
            part["$ref"] = self._target(part["$ref"])
        self._read[id(schema)] = part
        return part

    def _target(self, reference: str) -> Any:
        document, _, fragment = unquote(reference).partition("#")
        try:
            target: Any = self._named[document] if document else self._document
            if fragment and not fragment.startswith("/"):
                return self._named[f"#{fragment}"]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if _is_list(target) else key]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce(f"its $ref {reference[:100]!r} leads to nothing within it")
            return True
        return target

    @cached_property
    def _named(self) -> Json:
        """The schemas that have an $id or an $anchor."""
        named = {}
        for node in _objects_within(self._document):
            if isinstance(node.get("$id"), str):
                named[node["$id"]] = node
                named.setdefault(node["$id"].rpartition("/")[2], node)
            if isinstance(node.get("$anchor"), str):
                named[f"#{node['$anchor']}"] = node
        return named

    def _with_compound_choices(self, shape: Shape) -> list[Shape]:
        """Gives each list or object among a shape's choices a shape of its own, so that it is spelled freely too."""
        compounds = [value for value in shape.choices or () if type_of(value) in ("array", "object")]
        self.spend(len(shape.choices or ()) // 4 + len(compounds))
        if not compounds:
            return [shape]
        parts = [{key: value for key, value in part.items() if key != "enum"} for part in shape.parts]
        return [shape, *(Shape((self._constant(value), *parts)) for value in compounds)]

    def _constant(self, value: Any) -> Json:
        """A schema that only this list or object fits."""
        if id(value) not in self._constants:
            if isinstance(value, dict):
                properties = {key: {"enum": [each]} for key, each in value.items()}
                part = {"properties": properties, "required": list(value), "additionalProperties": False}
            else:
                part = {"prefixItems": [{"enum": [each]} for each in value], "minItems": len(value), "items": False}
            self._constants[id(value)] = part | {"type": type_of(value)}
        return self._constants[id(value)]

    def _check_disjoint(self, options: Sequence[Any], common: Shape) -> None:
        """Checks that no value fits two options of a oneOf. Only then is it right to follow it as an anyOf."""
        shapes = [
            [Shape(common.parts + shape.parts) for shape in self._shapes([option], checks_one_of=False)]
            for option in options
        ]
        if all(shape.choices is not None for each in shapes for shape in each):  # Spares comparing each pair.
            values = [{identity(value) for shape in each for value in shape.choices or ()} for each in shapes]
            if sum(map(len, values)) == len(set().union(*values)):
                return
        for first, second in itertools.combinations(shapes, 2):
            if not self._are_disjoint(first, second, _MAX_DISJOINT_DEPTH):
                self.cannot_enforce("a value may fit two options of its oneOf, where anyOf would do")

    def _are_disjoint(self, first: list[Shape], second: list[Shape], depth: int) -> bool:
        for one, other in itertools.product(first, second):
            self.spend(1)
            both = Shape(one.parts + other.parts)
            if not both.possible_types:
                continue
            if both.possible_types != {"object"} or depth == 0:
                return False
            if not any(self._differ_in(key, one, other, depth - 1) for key in both.required):
                return False
        return True

    def _differ_in(self, key: str, one: Shape, other: Shape, depth: int) -> bool:
        first = self._shapes(one.property_schemas(key), checks_one_of=False)
        second = self._shapes(other.property_schemas(key), checks_one_of=False)
        return self._are_disjoint(first, second, depth)


@dataclass(frozen=True)
class _Fork:
    """An anyOf or a oneOf."""

    options: Sequence[Any]
    is_one_of: bool


@dataclass
class _Branch:
    """A way through a schema's alternatives, while it is being followed."""

    pending: list[Any]  # Schemas that are still to be read.
    undecided: list[_Fork]  # Those of which it has not yet taken an option.
    parts: dict[int, Json]  # The keywords of each schema that has been read, by the identity of that schema.


def _says_nothing(keyword: str, value: Any) -> bool:
    if keyword == "uniqueItems":
        return value is False
    return keyword == "propertyNames" and value in (True, {}, {"type": "string"})


def _modernize(part: Json) -> None:
    """Rewrites `const` as an `enum`, and the forms of older drafts as those of 2020."""
    if "const" in part:
        constant = part.pop("const")
        part["enum"] = [value for value in part.get("enum", [constant]) if identity(value) == identity(constant)]
    if _is_list(part.get("items")):
        part["prefixItems"] = part["items"]
        part["items"] = part.get("additionalItems", True)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(exclusive), bool):
            is_exclusive = part.pop(exclusive)
            if is_exclusive and inclusive in part:
                part[exclusive] = part.pop(inclusive)


def _objects_within(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if _is_list(value):
        for each in value:
            yield from _objects_within(each)
