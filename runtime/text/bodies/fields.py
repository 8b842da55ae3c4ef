"""Reads the JSON request fields that the server and batch jobs share. A null counts as left out."""

import contextlib
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import parse_json_object
from orbitquant.runtime.support.checks import check_integer
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import nests_deeper

MAX_REQUEST_BYTES = 32 << 20  # Of a batch's line, and of a body without its images.
MAX_NESTING = 32
MAX_VALUES = 300_000  # Above the token ids that fill a context of 262,144.
MAX_NON_NUMBERS = 100_000  # Strings, lists and objects, which cost more to build than numbers do.
MAX_DIGITS = 400  # The time to read or print a number grows with the square of its length.
MAX_IGNORED_FIELDS = 256  # Further names are not kept, so that no client can flood a log.

_LONGEST_FIELD_NAME = 80
_LONGEST_MESSAGE = 600
_LEAST_TOP_P = 1e-30
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class FieldError(InputError):
    """Bad input that one field of a request is to blame for."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextlib.contextmanager
def blaming_field(field: str) -> Iterator[None]:
    """Turns an InputError within the block into a FieldError."""
    try:
        yield
    except InputError as error:
        raise FieldError(field, str(error)) from None


class IgnoredFields:
    """The names of fields that were ignored because they are unknown. Each is kept once, in the order of arrival."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def add_unknown(self, fields: object, known: Collection[str], prefix: str = "") -> None:
        """Adds the keys of an object that are not among `known`. `prefix` says where the object is in its request."""
        if not isinstance(fields, dict):
            return
        for key, value in fields.items():
            if key not in known and value is not None:
                self.add(f"{prefix}{key}")

    def merge(self, other: "IgnoredFields") -> list[str]:
        """Adds another's names, and returns those that are new."""
        known_count = len(self.names)
        for name in other.names:
            self.add(name)
        return self.names[known_count:]

    def add(self, name: str) -> None:
        """Adds one name, unless it is known or there are too many."""
        name = name[:_LONGEST_FIELD_NAME]
        if len(self.names) < MAX_IGNORED_FIELDS and name not in self.names:
            self.names.append(name)


def ignored_field_warning(name: str) -> str:
    """The line that names an ignored field. A client chose the name, so it is quoted in ASCII."""
    return f"warning: the field {name!a} is not one of ours, and is ignored."


def abridged(error: BaseException) -> str:
    """An error's message as one line, with its middle cut out if it is long.

    A message may quote a huge value. Both ends are kept, because the start has the cause and the end has the remedy.
    """
    text = " ".join(str(error).splitlines())
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = _LONGEST_MESSAGE // 2
    return f"{text[:half]} ... {text[-half:]}"


def parse_request(content: bytes, origin: str) -> dict[str, Any]:
    """Parses a JSON object within the limits above. Errors call it `origin`."""
    _check_value_count(content, origin)
    try:
        fields = parse_json_object(content.decode("utf-8-sig"), origin)
    except UnicodeDecodeError:
        raise InputError(f"{origin} is not UTF-8 text. Convert it to UTF-8.") from None
    if nests_deeper(fields, MAX_NESTING):
        raise InputError(f"{origin} nests more than {MAX_NESTING} levels deep. Flatten it.")
    return without_nulls(fields)


def _check_value_count(content: bytes, origin: str) -> None:
    """Counts values without parsing, since json.loads lets no other thread run until it has built them all."""
    # Without the escapes, every quote opens or closes a string, so every second piece lies outside of them.
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_NON_NUMBERS + 2)
    between_strings = b"".join(pieces[::2])
    strings = len(pieces) // 2
    containers = between_strings.count(b"[") + between_strings.count(b"{")
    if strings + containers > MAX_NON_NUMBERS:
        raise InputError(f"{origin} has more than {MAX_NON_NUMBERS:,} strings, lists and objects. Send fewer.")
    if between_strings.count(b",") >= MAX_VALUES:
        raise InputError(f"{origin} has more than {MAX_VALUES:,} values. Send fewer, or the prompt as text.")
    if b"0" * (MAX_DIGITS + 1) in between_strings.translate(_DIGITS_TO_ZEROS):
        raise InputError(f"{origin} has a number of more than {MAX_DIGITS} digits. Send it as a string.")


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def check_keys(fields: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses any key that is not among `known`."""
    for key in fields:
        if key not in known:
            raise FieldError(key, f"{reprlib.repr(key)} is not supported. The keys are {', '.join(known)}.")


def refuse_stored_history(fields: Mapping[str, Any]) -> None:
    """Refuses any API's field that refers to a stored conversation, since ignoring it would lose the history."""
    for key in ("conversation", "previous_response_id", "thread"):
        if fields.get(key):
            reason = "this server keeps no conversations. Send the whole history without it."
            raise FieldError(key, f"{key} is not supported: {reason}")


def read_switch(fields: Mapping[str, Any], key: str) -> bool:
    """Reads a field that is true or false. One that is left out is false."""
    value = fields.get(key)
    if not isinstance(value, bool | None):
        raise FieldError(key, f"{key} is {reprlib.repr(value)}; it must be true or false.")
    return bool(value)


def read_integer(fields: Mapping[str, Any], key: str, lowest: int, highest: int) -> int | None:
    """Reads a whole number within these bounds. One that is left out is None."""
    if key not in fields:
        return None
    with blaming_field(key):
        check_integer(key, fields[key], lowest, highest)
    return int(fields[key])


def read_token_limit(fields: Mapping[str, Any], names: Collection[str], default: int | None) -> int | None:
    """The most tokens to generate, which a request may give under any of these names."""
    given = [name for name in names if name in fields]
    if not given:
        return default
    first = given[0]
    for name in given:
        with blaming_field(name):
            check_integer(name, fields[name], 1)
        if fields[name] != fields[first]:
            raise FieldError(name, f"{name} and {first} disagree. Give one of them.")
    return int(fields[first])


def setting_keys(offered: Offered) -> list[str]:
    """The names of the settings that a request may have there."""
    return [key for key, _ in Settings.declarations(offered)]


def read_settings(fields: Mapping[str, Any], defaults: Settings, offered: Offered) -> Settings:
    """Overrides the defaults with the request's settings, one at a time, so that an error can name its field."""
    settings = defaults
    for key in setting_keys(offered):
        if key not in fields:
            continue
        if isinstance(getattr(Settings, key), bool):
            read_switch(fields, key)
        with blaming_field(key):
            settings = replace(settings, **{key: fields[key]})
    return settings


def in_our_ranges(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Maps other APIs' values into our ranges: their seeds are signed, and top_p may be 0, for only the best token."""
    mapped = dict(fields)
    seed = fields.get("seed")
    if isinstance(seed, int) and -(2**63) <= seed < 0:
        mapped["seed"] = seed + 2**64
    top_p = fields.get("top_p")
    if top_p == 0 and top_p is not False:
        mapped["top_p"] = _LEAST_TOP_P
    return mapped
