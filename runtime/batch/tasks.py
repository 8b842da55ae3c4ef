"""Reads a JSON Lines file into checked tasks. It needs no model, which a cluster's driver may not have."""

import hashlib
import io
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from orbitquant.errors import InputError
from orbitquant.runtime.embed.body import EMBEDDING_KEYS, EMBEDDINGS_ROUTE, EmbeddingBody, read_embedding_body
from orbitquant.runtime.support.checks import check_choice, check_text
from orbitquant.runtime.support.declarations import Offered
from orbitquant.runtime.support.options import Messages, PromptInput, Settings
from orbitquant.runtime.support.structure_checks import read_tool_choice
from orbitquant.runtime.text.bodies.fields import (
    MAX_REQUEST_BYTES,
    IgnoredFields,
    abridged,
    check_keys,
    parse_request,
    read_settings,
    read_switch,
    read_token_limit,
    setting_keys,
    without_nulls,
)
from orbitquant.runtime.text.bodies.openai_body import (
    CHAT_ROUTE,
    COMPLETIONS_ROUTE,
    read_chat_body,
    read_completion_body,
)
from orbitquant.runtime.text.bodies.openai_messages import read_messages
from orbitquant.runtime.text.chat.image_marks import ShownImage

if TYPE_CHECKING:
    from orbitquant.runtime.song.request import SongRequest

MAX_INPUT_BYTES = 1 << 30
MAX_LINES = 1_000_000
_READ_BYTES = 1 << 20
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,179}")
_TEXT_KEYS = ("id", "metadata", "prompt", "messages", "system", "raw", "max_tokens", *setting_keys(Offered.BATCH))
_OPENAI_KEYS = ("custom_id", "method", "url", "body", "metadata")
_BODY_READERS = {CHAT_ROUTE: read_chat_body, COMPLETIONS_ROUTE: read_completion_body}
LABELS = ("custom_id", "metadata")  # The keys that a result repeats, and that have no effect on it.


@dataclass(frozen=True)
class TextRequest:
    """A request for text. `prompt`, `system`, `raw` and `images` mean what the flags of `generate` do."""

    prompt: PromptInput
    system: str | None
    raw: bool
    settings: Settings
    images: Sequence[ShownImage] = ()

    @property
    def has_fixed_form(self) -> bool:
        """Whether the reply must fit a schema or a grammar, or call a tool. One that is cut off then does not."""
        _, requires_call = read_tool_choice(self.settings.tool_choice, list(self.settings.tools or ()))
        return requires_call or bool(self.settings.answer_formats)

    def for_model(self, *, has_template: bool) -> tuple[PromptInput, Settings]:
        """The prompt and settings to run. A text becomes a user's turn, unless it is raw or there is no template."""
        if self.system is None and not self.images and (self.raw or not has_template):
            return self.prompt, self.settings
        negative_prompt = self.settings.negative_prompt
        if negative_prompt is not None:
            negative_prompt = self._as_chat(negative_prompt)
        return self._as_chat(self.prompt, self.images), replace(self.settings, negative_prompt=negative_prompt)

    def _as_chat(self, prompt: PromptInput, images: Sequence[ShownImage] = ()) -> PromptInput:
        if not isinstance(prompt, str):
            return prompt
        opening: Messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        content: object = [*images, {"type": "text", "text": prompt}] if images else prompt
        return [*opening, {"role": "user", "content": content}]


@dataclass(frozen=True)
class Task:
    """A checked line of the input."""

    line: int
    id: str  # The name of its result.
    request: "TextRequest | EmbeddingBody | SongRequest"
    labels: dict[str, Any]

    @property
    def is_song(self) -> bool:
        return not isinstance(self.request, TextRequest | EmbeddingBody)

    @property
    def embeds(self) -> bool:
        return isinstance(self.request, EmbeddingBody)


@dataclass(frozen=True)
class Failure:
    """Why a line has no result."""

    line: int
    message: str
    is_users_mistake: bool = True  # Otherwise the model or the machine has failed.

    @classmethod
    def from_error(cls, line: int, error: BaseException) -> "Failure":
        return cls(line, abridged(error) or type(error).__name__, isinstance(error, InputError))


def read_tasks(
    path: Path, defaults: Settings, ode_steps: int | None, ignored: IgnoredFields | None = None
) -> Iterator[Task | Failure]:
    """Yields a Task or a Failure for each line that is not blank. The path `-` is standard input.

    The unknown fields in the bodies of OpenAI's lines are added to `ignored`. In any other line they are refused.
    """
    first_lines: dict[str, int] = {}  # By id, in lower case, since some file systems ignore case.
    for count, (line, content) in enumerate(_nonblank_lines(path), 1):
        try:
            if len(content) > MAX_REQUEST_BYTES:
                raise InputError(f"the line is longer than {MAX_REQUEST_BYTES >> 20} MiB. Shorten it.")
            fields = parse_request(content, "the line")
            if "custom_id" in fields:
                task_id = _id_for_custom_id(fields["custom_id"])
            else:
                task_id = _read_id(fields.get("id", f"{count:06}"))
            first_line = first_lines.setdefault(task_id.lower(), line)
            if first_line != line:
                raise InputError(f"line {first_line} has the id {task_id!r} too. Give each request its own.")

            request: TextRequest | EmbeddingBody | SongRequest
            if "body" in fields or "custom_id" in fields:
                request = _read_openai_request(fields, defaults, ignored or IgnoredFields())
                fields.setdefault("metadata", fields["body"].get("metadata"))
            elif "input" in fields and not fields.keys() & {"prompt", "messages"}:
                check_keys(fields, ("id", "metadata", *EMBEDDING_KEYS))
                request = read_embedding_body(fields, IgnoredFields())
            elif _is_song(fields):
                request = _read_song_request(fields | {"id": task_id}, defaults, ode_steps, path.parent)
            else:
                request = _read_text_request(fields, defaults)
            yield Task(line, task_id, request, _read_labels(fields))
        except InputError as error:
            yield Failure.from_error(line, error)


def _nonblank_lines(path: Path) -> list[tuple[int, bytes]]:
    """The file's non-blank lines, with their numbers.

    They stay bytes, so that a line in another encoding fails alone instead of failing the whole file.
    """
    is_piped = str(path) == "-"
    name = "standard input" if is_piped else str(path)
    try:
        with open(0 if is_piped else path, "rb", closefd=not is_piped) as file:
            content = _read_within_limits(file, name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from None
    numbered = enumerate(content.splitlines(), 1)
    filled = [(number, line) for number, line in numbered if line.decode("utf-8-sig", "replace").strip()]
    if not filled:
        raise InputError(f"{name} holds no requests. Write one JSON object on each line.")
    return filled


def _read_within_limits(file: BinaryIO, name: str) -> bytes:
    """Reads the input in pieces, since one read of the largest allowed size would reserve that much memory."""
    content = io.BytesIO()
    line_feeds = 0
    carriage_returns = 0
    for piece in iter(partial(file.read, _READ_BYTES), b""):
        if content.tell() == 0 and b"\0" in piece[:4]:
            raise InputError(f"{name} starts with NUL bytes, as UTF-16 does. Save it as UTF-8.")
        content.write(piece)
        line_feeds += piece.count(b"\n")
        carriage_returns += piece.count(b"\r")
        if content.tell() > MAX_INPUT_BYTES or max(line_feeds, carriage_returns) > MAX_LINES:
            raise InputError(f"{name} has more than {MAX_INPUT_BYTES >> 30} GiB or {MAX_LINES:,} lines. Split it.")
    return content.getvalue()


def _read_id(given: object) -> str:
    """Checks a request's id and returns it as a string. It becomes a file name, so it may not contain a path."""
    if type(given) not in (str, int) or not _ID.fullmatch(str(given)):
        raise InputError(
            f"the id is {reprlib.repr(given)}; it must be 1 to 180 ASCII letters, digits, dots, hyphens and "
            "underscores, and start with a letter or digit."
        )
    return str(given)


def _id_for_custom_id(custom_id: object) -> str:
    """The id of an OpenAI line: its custom_id, or if that is no file name, a safe likeness of it with a hash."""
    text = str(custom_id) if type(custom_id) is int else check_text("custom_id", custom_id)
    if _ID.fullmatch(text):
        return text
    words = re.findall("[A-Za-z0-9]+", text[:100])
    return "-".join([*words, hashlib.sha256(text.encode()).hexdigest()[:16]])


def _read_labels(fields: dict[str, Any]) -> dict[str, Any]:
    labels = without_nulls({key: fields.get(key) for key in LABELS})
    try:
        json.dumps(labels, allow_nan=False)
    except ValueError:
        raise InputError("metadata holds NaN or infinity, which JSON lacks. Write null or a string.") from None
    return labels


def _is_song(fields: dict[str, Any]) -> bool:
    """Whether a line asks for a song. A song may repeat its prompt, so beside one it needs both a style and lyrics."""
    has_style = "style" in fields or "tags" in fields
    has_lyrics = "lyrics" in fields
    if "prompt" in fields or "messages" in fields:
        return has_style and has_lyrics
    return has_style or has_lyrics


def _read_openai_request(
    fields: dict[str, Any], defaults: Settings, ignored: IgnoredFields
) -> TextRequest | EmbeddingBody:
    check_keys(fields, _OPENAI_KEYS)
    check_choice("method", fields.get("method", "POST"), ("POST",))
    body = fields.get("body")
    if not isinstance(body, dict):
        raise InputError("body must be an object, with messages, a prompt or an input.")
    route = fields.get("url", _implied_route(body))
    check_choice("url", route, (*_BODY_READERS, EMBEDDINGS_ROUTE))
    if route == EMBEDDINGS_ROUTE:
        return read_embedding_body(without_nulls(body), ignored)
    asked = _BODY_READERS[route](without_nulls(body), defaults, ignored)
    if asked.echo:
        raise InputError("echo is the server's alone. Leave it out, or call model.score for a prompt's scores.")
    if len(asked.prompts) * asked.choices > 1:
        raise InputError("a line has one result, so it takes one prompt and an n of 1. Write a line for each.")
    return TextRequest(asked.prompts[0], system=None, raw=route == COMPLETIONS_ROUTE, settings=asked.settings)


def _implied_route(body: dict[str, Any]) -> str:
    """The route of an OpenAI line that has no url."""
    if "messages" in body:
        return CHAT_ROUTE
    if "input" in body and "prompt" not in body:
        return EMBEDDINGS_ROUTE
    return COMPLETIONS_ROUTE


def _read_text_request(fields: dict[str, Any], defaults: Settings) -> TextRequest:
    check_keys(fields, _TEXT_KEYS)
    if "prompt" in fields and "messages" in fields:
        raise InputError("give either a prompt or messages.")
    if "prompt" not in fields and "messages" not in fields:
        raise InputError("the line asks for nothing. Give a prompt, messages, or an input to embed.")
    texts = {key: check_text(key, fields[key]) for key in ("prompt", "system", "negative_prompt") if key in fields}
    raw = read_switch(fields, "raw")
    if [raw, "system" in fields, "messages" in fields].count(True) > 1:
        raise InputError("raw, system and messages exclude each other. Keep one of them.")
    prompt = texts["prompt"] if "prompt" in texts else read_messages(fields["messages"])
    limit = read_token_limit(fields, ("max_new_tokens", "max_tokens"), defaults.max_new_tokens)
    settings = read_settings(fields, replace(defaults, max_new_tokens=limit), Offered.BATCH)
    return TextRequest(prompt, texts.get("system"), raw, settings)


def _read_song_request(
    fields: dict[str, Any], defaults: Settings, ode_steps: int | None, folder: Path
) -> "SongRequest":
    from orbitquant.runtime.song.config import DEFAULT_CONFIG
    from orbitquant.runtime.song.request import parse_request, refuse_text_settings

    refuse_text_settings(defaults)
    keys = {key: value for key, value in fields.items() if key != "metadata"}
    if defaults.seed is not None:
        keys.setdefault("seed", defaults.seed)
    config = DEFAULT_CONFIG
    if ode_steps is not None:
        config = config.updated({"ode_steps": ode_steps})
    return parse_request(keys, folder, config)
