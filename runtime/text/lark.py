"""Writes a grammar in llguidance's dialect of Lark. A user's schema or grammar stays a part of its own within it."""

import json
import re
from collections.abc import Iterable

from orbitquant.errors import InputError
from orbitquant.runtime.support.structure_checks import Json

ANY_TEXT = "/(?s:.*)/"
# A call's arguments are written on one line, as json.dumps does it and as models learnt them.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# An answer may be indented, but within bounds. Denied its line break after "{", SmolLM2 goes on with an empty key.
_INDENTED = {"whitespace_pattern": r"\n[ \t]{0,12}| "}
_QUOTED = r'"(?:\\.|[^"\\])*"'
_RULE_ATTRIBUTES = re.compile(rf"^[ \t]*[?!]?[\w-]+[ \t]*\[((?:{_QUOTED}|[^\]\"])*)\]", re.MULTILINE)
# These ask the sampler to take tokens back or to change its settings.
_UNSUPPORTED_ATTRIBUTE = re.compile(r"\b(stop|max_tokens|temperature)\s*=")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Lark:
    """Each method adds a rule or a part, and returns the name by which other rules refer to it."""

    def __init__(self, subject: str) -> None:
        self.subject = subject  # What the user gave, for error messages. It is changed while a tool's rules are added.
        self.start = ""
        self.parts: list[tuple[str, Json]] = []  # Each with its subject.
        self._rules: dict[tuple[str, bool], str] = {}

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy rule is a regular expression that ends at its first match, and then wins over any other."""
        return self._rules.setdefault((body, lazy), f"rule{len(self._rules)}")

    def text_through(self, ending: str) -> str:
        """Any text, up to the end of the first occurrence of `ending`."""
        return self.rule(f"{ANY_TEXT} {literal(ending)}", lazy=True)

    def json(self, schema: Json, *, lenient: bool = False, indented: bool = False) -> str:
        """With `lenient`, the keywords that cannot be enforced are ignored instead of refused."""
        options = {**(_INDENTED if indented else _ONE_LINE), "lenient": lenient}
        return self._part({"json_schema": schema | {"x-guidance": options}})

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # The conversion would drop it in silence.
            raise InputError("regex ends in a lone backslash. Double it, or take it out.")
        # Whoever writes \d means 0 to 9, and not the digits of every script.
        return self._part({"lark_grammar": f"start: /{regex_to_lark(pattern, use_ascii='d')}/"})

    def grammar(self, text: str) -> str:
        for attributes in _RULE_ATTRIBUTES.findall(text):
            if found := _UNSUPPORTED_ATTRIBUTE.search(re.sub(_QUOTED, "", attributes)):
                raise InputError(f"grammar has a rule with {found[1]}=, which is not supported. Take that out.")
        return self._part({"lark_grammar": text})

    def source(self) -> str:
        rules = (f"{name}{'[lazy]' * lazy}: {body}" for (body, lazy), name in self._rules.items())
        own = {"lark_grammar": "\n".join([f"start: {self.start}", *rules])}
        return json.dumps({"grammars": [own, *(part for _, part in self.parts)]})

    def _part(self, part: Json) -> str:
        name = f"part{len(self.parts)}"
        self.parts.append((self.subject, part | {"name": name}))
        return self.rule(f"@{name}")
