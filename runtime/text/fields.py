"""Reads the JSON request fields that the server and batch jobs share. A null counts as left out."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import parse_json_object
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Settings

MAX_REQUEST_BYTES = 4 << 20
MAX_NESTING = 32

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_LONGEST_MESSAGE = 600


class FieldError(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def abridged(error: BaseException) -> str:
    """An error's message as one line, with its middle cut out if it is long.

    A message may quote a huge value. Both ends are kept, because the start has the cause and the end has the remedy.
    """
    text, half = " ".join(str(error).splitlines()), _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


def parse_request(content: bytes, origin: str) -> dict[str, Any]:
    try:
        fields = parse_json_object(content.decode("utf-8-sig"), origin)
    except UnicodeDecodeError:
        raise InputError(f"{origin} is not UTF-8 text. Convert it to UTF-8.") from None
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InputError(f"{origin} nests more than {MAX_NESTING} levels deep. Flatten it.")
    return {key: value for key, value in fields.items() if value is not None}


def check_keys(fields: Mapping[str, Any], known: Collection[str]) -> None:
    for key in fields:
        if key not in known:
            raise FieldError(key, f"{reprlib.repr(key)} is not supported. The keys are {', '.join(known)}.")


def read_switch(fields: Mapping[str, Any], key: str) -> bool:
    value = fields.get(key)
    if not isinstance(value, bool | None):
        raise FieldError(key, f"{key} is {reprlib.repr(value)}; it must be true or false.")
    return bool(value)


def setting_keys(offered: Offered) -> list[str]:
    return [key for key, _ in Settings.declarations(offered)]


def read_settings(fields: Mapping[str, Any], defaults: Settings, offered: Offered) -> Settings:
    settings = defaults
    for key in setting_keys(offered):  # One at a time, to tell which is at fault.
        if isinstance(getattr(Settings, key), bool):
            read_switch(fields, key)
        try:
            settings = replace(settings, **{key: fields[key]}) if key in fields else settings
        except InputError as error:
            raise FieldError(key, str(error)) from None
    return settings


def read_messages(messages: object) -> list[dict[str, str]]:
    """Checks messages in OpenAI's form, and converts them to the form that chat templates take."""
    if not isinstance(messages, list) or not messages:
        raise FieldError("messages", "messages must be a list of one or more objects with a role and a content.")
    try:
        return [_read_message(message, f"message {number}") for number, message in enumerate(messages, 1)]
    except InputError as error:
        raise FieldError("messages", str(error)) from None


def _read_message(message: object, name: str) -> dict[str, str]:
    if not isinstance(message, dict):
        raise InputError(f"{name} must be an object with a role and a content.")
    role, content = check_text(f"the role of {name}", message.get("role")), message.get("content")
    if role not in _ROLES:
        raise InputError(f"the role of {name} is {reprlib.repr(role)}; it must be one of {', '.join(_ROLES)}.")
    # Clients send a reply back as they got it, with its empty fields.
    if others := [key for key, value in message.items() if value and key not in ("role", "content")]:
        raise InputError(f"{name} has {reprlib.repr(others[0])}, which is not supported. Keep only role and content.")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise InputError(f"{name} has a part that is not text. Only text is read; leave the others out.")
        content = "\n".join(check_text(f"a text part of {name}", part.get("text")) for part in content)
    return {"role": _ROLES[role], "content": check_text(f"the content of {name}", content)}
