"""The turns of a chat, kept within the model's context."""

import contextlib
import os
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orbitquant.errors import ContextLengthError, InputError
from orbitquant.files import FileStamp, file_stamp
from orbitquant.runtime.cli.chat_file import (
    Question,
    Transcript,
    Turn,
    read_transcript,
    users_message,
    write_transcript,
)
from orbitquant.runtime.cli.output import ThinkingPrinter, limit_flag, note, print_piece
from orbitquant.runtime.support.checks import check_text
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.structure_checks import Json
from orbitquant.runtime.vision.image import Image

if TYPE_CHECKING:
    from orbitquant.runtime.text.model import TextModel

_SEEDS = 2**64


class Conversation:
    """Keeps a chat's turns, and drops the oldest from the prompt when they no longer leave room for a reply."""

    def __init__(self, model: "TextModel", settings: Settings, system: str | None) -> None:
        self._model = model
        self._settings = settings
        self._start(Transcript(system))
        model.scheduler.shrinks_when_idle = False  # The next turn starts from this one's pages.

    def _start(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._dropped = 0  # The oldest turns, which the model no longer sees. They are still saved.
        self._retries = 0  # Of the latest turn.
        self._attached: list[Image] = []  # For the next turn.
        # The versions of files that hold earlier states of this conversation.
        self._own_files: dict[Path, FileStamp | None] = {}

    def clear(self) -> None:
        """Starts a new conversation with the same system message."""
        self._start(Transcript(self._transcript.system))

    @property
    def system(self) -> str | None:
        return self._transcript.system

    def set_system(self, text: str) -> None:
        """Replaces the system message, and keeps the turns."""
        self._transcript.system = check_text("the system message", text)

    def attach(self, path: Path) -> None:
        """Adds an image to the next turn."""
        image = Image.of_file(path, f"the image {path}")
        self._check_image(image)
        self._attached.append(image)
        note(f"[{path} goes with the next turn]")

    def save(self, path: Path) -> None:
        """Writes all turns to a file, which must be new, or as this conversation has left it."""
        path = Path(os.path.realpath(path))
        if os.path.lexists(path):
            if path not in self._own_files:
                raise InputError(f"{path} exists, and is not from this conversation. Name another file.")
            if file_stamp(path) != self._own_files[path]:
                raise InputError(f"{path} has changed since this conversation last had it. Name another file.")
        write_transcript(path, self._transcript)
        self._own_files[path] = file_stamp(path)
        unsent = ", without the images for the next turn" if self._attached else ""
        note(f"[saved to {path}{unsent}]")

    def load(self, path: Path) -> None:
        """Goes on with a saved conversation, in place of this one."""
        path = Path(os.path.realpath(path))
        transcript = read_transcript(path)
        for image in transcript.images:
            self._check_image(image)
        self._start(transcript)
        self._own_files[path] = file_stamp(path)
        note(f"[loaded {path}]")

    def answer(self, words: str) -> None:
        """Prints the reply. If Ctrl-C cuts it short, the conversation keeps what was shown.

        The attached images are part of the turn, and so are gone with it if it is refused.
        """
        question: Question = [*self._attached, words]
        self._attached = []
        self._answer(question, self._settings)
        self._retries = 0

    def retry(self) -> None:
        """Replaces the latest reply with a new one. Each retry has another seed, or it would repeat the reply."""
        if not self._transcript.turns:
            raise InputError("there is no reply to retry. Send a message first.")
        self._retries += 1
        settings = self._settings
        if settings.seed is not None:
            settings = replace(settings, seed=(settings.seed + self._retries) % _SEEDS)
        latest = self._transcript.turns.pop()
        try:
            self._answer(latest.question, settings)
        except BaseException:
            self._transcript.turns.append(latest)
            raise

    def _check_image(self, image: Image) -> None:
        """Refuses now an image for which a later turn would be refused."""
        self._model.prompter.images.show(image)
        self._model.prompter.images.check_whole(image)

    def _answer(self, question: Question, settings: Settings) -> None:
        first_turn = self._first_turn_that_fits(question)
        thinking = ThinkingPrinter()
        # This may refuse the question, so no turn is dropped before it.
        stream = self._model.start(self._messages(first_turn, question), settings, thinking)
        if first_turn > self._dropped:
            count = first_turn - self._dropped
            turns = "turn was" if count == 1 else f"{count} turns were"
            note(f"[the context is full, so the oldest {turns} dropped]")
            self._dropped = first_turn

        shown = ""
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
            for piece in stream:
                shown += piece
                thinking.end()
                print_piece(piece)
        thinking.end()
        print(flush=True)

        result = stream.result
        if result is None:
            note("[interrupted]")
        elif result.finish_reason == "length":
            note(f"[cut off at {limit_flag(settings, len(result.token_ids))}]")
        self._transcript.turns.append(Turn(question, shown))

    def _messages(self, first_turn: int, question: Question) -> list[Json]:
        """The chat from that turn on, with a new question."""
        show = self._model.prompter.images.show
        return [*self._transcript.messages(show, first_turn), users_message(question, show)]

    def _first_turn_that_fits(self, question: Question) -> int:
        """The turn from which the prompt must start to leave room for a reply.

        After a drop all the other turns are prefilled again. So half of their room is freed at once, and the next
        turns find their prompts in the cache.
        """
        max_length = self._model.network.max_length
        reply_room = max(1, max_length // 4)
        if self._settings.max_new_tokens is not None:
            reply_room = min(reply_room, self._settings.max_new_tokens)
        prompt_room = max_length - reply_room
        turn_count = len(self._transcript.turns)
        if self._dropped == turn_count or self._length(self._dropped, question) <= prompt_room:
            return self._dropped

        length_without_turns = self._length(turn_count, question)
        target = (length_without_turns + prompt_room) // 2
        # The fewest turns whose loss brings the chat down to the target.
        return bisect_left(
            range(turn_count), True, lo=self._dropped, key=lambda first: self._length(first, question) <= target
        )

    def _length(self, first_turn: int, question: Question) -> int:
        """The tokens of the chat from that turn on. One far beyond the context is not tokenized to tell."""
        max_length = self._model.network.max_length
        messages = self._messages(first_turn, question)
        try:
            return len(self._model.prompter.tokenize(messages, max_length, "the chat", self._settings).ids)
        except ContextLengthError:
            return max_length + 1
