"""A conversation as `/save` writes it and `/load` reads it: a JSON object with OpenAI's `messages`."""

import json
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from orbitquant.errors import InputError
from orbitquant.files import write_atomically
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.text.bodies.fields import parse_request
from orbitquant.runtime.text.chat.data_urls import InlineImage, data_url
from orbitquant.runtime.vision.image import Image

MAX_FILE_BYTES = 256 << 20  # It holds the images themselves, so that it still loads once they have been moved.

Question = Sequence[str | Image]  # A user's words and images, in order.
ImageWriter = Callable[[Image], object]  # Makes the content part for an image.


class Turn(NamedTuple):
    """What the user wrote and showed, and what the model replied."""

    question: Question
    reply: str


@dataclass
class Transcript:
    """A system message, if there is one, and the turns after it."""

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)

    @property
    def images(self) -> list[Image]:
        return [piece for turn in self.turns for piece in turn.question if isinstance(piece, Image)]

    def messages(self, write_image: ImageWriter, first_turn: int = 0) -> list[Json]:
        """The system message and the turns from that one on, in OpenAI's form."""
        messages: list[Json] = []
        if self.system is not None:
            messages.append({"role": "system", "content": self.system})
        for turn in self.turns[first_turn:]:
            messages.append(users_message(turn.question, write_image))
            messages.append({"role": "assistant", "content": turn.reply})
        return messages


def users_message(question: Question, write_image: ImageWriter) -> Json:
    """A question as a message. Its content is a string if it is one text, and otherwise a list of parts."""
    if len(question) == 1 and isinstance(question[0], str):
        return {"role": "user", "content": question[0]}
    parts = [{"type": "text", "text": piece} if isinstance(piece, str) else write_image(piece) for piece in question]
    return {"role": "user", "content": parts}


def write_transcript(path: Path, transcript: Transcript) -> None:
    """Writes the file whole or not at all."""
    text = json.dumps({"messages": transcript.messages(_image_url_part)}, indent=2, ensure_ascii=False) + "\n"
    content = text.encode()
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"the conversation has more than {MAX_FILE_BYTES >> 20} MiB, too much to load. It is not saved."
        )
    try:
        write_atomically(path, content, locked=False)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Name another file.") from None


def read_transcript(path: Path) -> Transcript:
    """Reads a saved conversation, which the user may have edited."""
    fields = parse_request(_read_bytes(path), str(path))
    messages = fields.pop("messages", None)
    if not isinstance(messages, list):
        raise InputError(f'{path} has no list of "messages". Name a file that /save has written.')
    if fields:  # Such as a request's "system" or "tools", which the chat would lack and /save would drop.
        raise InputError(f'{path} has {reprlib.repr(next(iter(fields)))}, but only "messages" is read. Take that out.')

    transcript = Transcript()
    question = None
    for number, message in enumerate(messages, 1):
        place = f"message {number} of {path}"
        if not isinstance(message, dict) or message.keys() != {"role", "content"}:
            raise InputError(f'{place} must have a "role" and a "content", and nothing else. Correct it.')
        expected_role = "user" if question is None else "assistant"
        if number == 1 and message["role"] == "system":
            transcript.system = _read_words(message["content"], place)
        elif message["role"] != expected_role:
            role = reprlib.repr(message["role"])
            raise InputError(f"{place} has the role {role}, but it is the turn of {expected_role!r}. Correct it.")
        elif question is None:
            question = _read_question(message["content"], place)
        else:
            transcript.turns.append(Turn(question, _read_words(message["content"], place)))
            question = None
    if question is not None:
        raise InputError(f"{path} ends with a message that has no reply. Remove it, and send it after /load.")
    return transcript


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Take its oldest turns out.")
    return content


def _image_url_part(image: Image) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def _read_words(content: object, place: str) -> str:
    return check_text(f"the content of {place}", content)


def _read_question(content: object, place: str) -> Question:
    if not isinstance(content, list):
        return [_read_words(content, place)]
    question: list[str | Image] = []
    for number, part in enumerate(content, 1):
        part_place = f"part {number} of {place}"
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            question.append(check_text(f"the text of {part_place}", part.get("text")))
        elif kind == "image_url":
            question.append(InlineImage.of_url(part.get("image_url"), part_place).read())
        else:
            raise InputError(f'{part_place} must have the type "text" or "image_url". Correct it.')
    return question
