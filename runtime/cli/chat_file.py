"""A conversation as `/save` writes it and `/load` reads it: a JSON object with OpenAI's `messages`."""

import json
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from orbitquant.errors import InputError
from orbitquant.files import read_json, write_atomically
from orbitquant.runtime.support.checks import check_text

Message = dict[str, str]


class Turn(NamedTuple):
    """What the user wrote, and what the model replied."""

    question: str
    reply: str


@dataclass
class Transcript:
    """A system message, if there is one, and the turns after it."""

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)

    def messages(self, first_turn: int = 0) -> list[Message]:
        """The system message and the turns from that one on, in OpenAI's form."""
        messages = []
        if self.system is not None:
            messages.append({"role": "system", "content": self.system})
        for turn in self.turns[first_turn:]:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.reply})
        return messages


def write_transcript(path: Path, transcript: Transcript) -> None:
    """Writes the file whole or not at all."""
    text = json.dumps({"messages": transcript.messages()}, indent=2, ensure_ascii=False) + "\n"
    try:
        write_atomically(path, text.encode(), locked=False)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Name another file.") from None


def read_transcript(path: Path) -> Transcript:
    """Reads a saved conversation, which the user may have edited."""
    fields = read_json(path)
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
        content = check_text(f"the content of {place}", message["content"])
        expected_role = "user" if question is None else "assistant"
        if number == 1 and message["role"] == "system":
            transcript.system = content
        elif message["role"] != expected_role:
            role = reprlib.repr(message["role"])
            raise InputError(f"{place} has the role {role}, but it is the turn of {expected_role!r}. Correct it.")
        elif question is None:
            question = content
        else:
            transcript.turns.append(Turn(question, content))
            question = None
    if question is not None:
        raise InputError(f"{path} ends with a message that has no reply. Remove it, and send it after /load.")
    return transcript
