"""Reads a JSON Lines file into checked tasks. It needs no model, which a cluster's driver may not have."""

import hashlib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orbitquant.errors import InputError
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Prompt, Settings
from orbitquant.runtime.text.fields import (
    MAX_REQUEST_BYTES,
    abridged,
    check_keys,
    parse_request,
    read_messages,
    read_settings,
    read_switch,
    setting_keys,
)

if TYPE_CHECKING:
    from orbitquant.runtime.song.request import SongRequest

MAX_INPUT_BYTES = 1 << 30
MAX_LINES = 1_000_000
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}")
_TEXT_KEYS = ("id", "prompt", "messages", "system", "raw", *setting_keys(Offered.BATCH))


@dataclass(frozen=True)
class TextRequest:
    """A request for text. `prompt`, `system` and `raw` mean what the flags of `generate` do."""

    prompt: str | list[dict[str, str]]
    system: str | None
    raw: bool
    settings: Settings

    def for_model(self, *, has_template: bool) -> tuple[Prompt, Settings]:
        chats = self.system is not None or (has_template and not self.raw)
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]

        def as_prompt(given: Any) -> Any:
            return [*opening, {"role": "user", "content": given}] if chats and isinstance(given, str) else given

        return as_prompt(self.prompt), replace(self.settings, negative_prompt=as_prompt(self.settings.negative_prompt))


@dataclass(frozen=True)
class Task:
    line: int
    id: str
    fingerprint: str  # A hash of all that decides the result, to tell a finished task from an edited one.
    request: "TextRequest | SongRequest"


@dataclass(frozen=True)
class Failure:
    line: int
    message: str
    mistake: bool = True  # Whether the user caused it, rather than the model or the machine.

    @classmethod
    def of(cls, line: int, error: BaseException) -> "Failure":
        return cls(line, abridged(error) or type(error).__name__, isinstance(error, InputError))


def read_tasks(
    path: Path, defaults: Settings, ode_steps: int | None, model: Mapping[str, object]
) -> Iterator[Task | Failure]:
    """Yields a Task or a Failure for each line that is not blank.

    `model` holds whatever about the model affects a result, and goes into each task's fingerprint.
    """
    first_lines: dict[str, int] = {}
    for count, (line, content) in enumerate(_nonblank_lines(path), 1):
        try:
            if len(content) > MAX_REQUEST_BYTES:
                raise InputError(f"the line is longer than {MAX_REQUEST_BYTES >> 20} MiB. Shorten it.")
            fields = parse_request(content, "the line")
            name = _read_id(fields.pop("id", f"{count:06}"))
            # Some file systems ignore case, so ids must differ by more than that.
            if (first := first_lines.setdefault(name.lower(), line)) != line:
                raise InputError(f"line {first} has the id {name!r} too. Give each request its own.")
            request: TextRequest | SongRequest
            if fields.keys() & {"style", "tags", "lyrics"}:
                request = _read_song_request(fields | {"id": name}, defaults, ode_steps, path.parent)
            else:
                request = _read_text_request(fields, defaults)
            yield Task(line, name, _fingerprint(model, request), request)
        except InputError as error:
            yield Failure.of(line, error)


def _nonblank_lines(path: Path) -> list[tuple[int, bytes]]:
    """The file's non-blank lines, with their numbers.

    They stay bytes, so that a line in another encoding fails alone instead of failing the whole file.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_INPUT_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_INPUT_BYTES >> 30} GiB or {MAX_LINES:,} lines. Split it.")
    if b"\0" in content[:4]:
        raise InputError(f"{path} starts with NUL bytes, as UTF-16 does. Save it as UTF-8.")
    numbered = enumerate(content.splitlines(), 1)
    if filled := [(number, line) for number, line in numbered if line.decode("utf-8-sig", "replace").strip()]:
        return filled
    raise InputError(f"{path} holds no requests. Write one JSON object on each line.")


def _read_id(given: object) -> str:
    """Checks a request's id and returns it as a string. It becomes a file name, so it may not contain a path."""
    if type(given) not in (str, int) or not _ID.fullmatch(str(given)):
        raise InputError(
            f"the id is {reprlib.repr(given)}; it must be 1 to 180 ASCII letters, digits, dots, hyphens and "
            "underscores, and start with a letter or digit."
        )
    return str(given)


def _read_text_request(fields: dict[str, Any], defaults: Settings) -> TextRequest:
    check_keys(fields, _TEXT_KEYS)
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("give either a prompt or messages.")
    texts = {key: check_text(key, fields[key]) for key in ("prompt", "system", "negative_prompt") if key in fields}
    raw = read_switch(fields, "raw")
    if raw + ("system" in fields) + ("messages" in fields) > 1:
        raise InputError("raw, system and messages exclude each other. Keep one of them.")
    prompt = texts["prompt"] if "prompt" in texts else read_messages(fields["messages"])
    return TextRequest(prompt, texts.get("system"), raw, read_settings(fields, defaults, Offered.BATCH))


def _read_song_request(
    fields: dict[str, Any], defaults: Settings, ode_steps: int | None, folder: Path
) -> "SongRequest":
    from orbitquant.runtime.song.config import DEFAULT_CONFIG
    from orbitquant.runtime.song.request import parse_request, refuse_text_settings

    refuse_text_settings(defaults)
    seed = {} if defaults.seed is None else {"seed": defaults.seed}
    return parse_request(
        seed | fields, folder, DEFAULT_CONFIG.updated({} if ode_steps is None else {"ode_steps": ode_steps})
    )


def _fingerprint(model: Mapping[str, object], request: object) -> str:
    return hashlib.sha256(json.dumps([model, request], default=vars, sort_keys=True).encode()).hexdigest()[:32]
