"""Turns tokens into text as they arrive, and ends that text at a stop string."""

import re
from collections.abc import Mapping, Sequence

from orbitquant.runtime.support.checks import check_stop_strings
from orbitquant.runtime.text.tokens.tokenizer import REPLACEMENT_CHARACTER, Tokenizer

_CHARACTER_IDS = 4  # A character spans at most four byte tokens.
_SURROGATES = range(0xD800, 0xE000)  # No text holds these, so they can stand for special tokens.
_STAND_IN = re.compile("[\ud800-\udfff]")


class Detokenizer:
    """Decodes ids one at a time, into pieces that join to the same text as decoding them all at once.

    A tokenizer may drop the space before a text's first word, so later ids are decoded after a word. They wait while
    they end in the middle of a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), markers: Mapping[int, str] | None = None
    ) -> None:
        """`context` is a prompt that the text continues. Of the special tokens, only `markers` give a text."""
        self._tokenizer = tokenizer
        self._markers = markers or {}
        self._has_begun = any(token not in tokenizer.special_tokens for token in context)
        self._waiting: list[int] = []  # The ids whose text has not been given out.

    def push(self, token: int) -> str:
        """Takes the next id, and returns the text that it completes."""
        if token in self._markers:
            piece = self.flush()
            self._waiting = []
            return piece + self._markers[token]
        if token in self._tokenizer.special_tokens:
            return ""
        if self._has_begun and not self._waiting:
            piece = self._tokenizer.whole_text_of(token)
            if piece:
                return piece
        self._waiting.append(token)
        piece = self.flush()
        if piece.endswith(REPLACEMENT_CHARACTER):
            return self._release_old_ids(piece)
        self._has_begun = True
        self._waiting = []
        return piece

    def flush(self) -> str:
        """The text of the ids that are waiting, even if it ends within a character."""
        return self._decode(self._waiting, has_begun=self._has_begun)

    def _release_old_ids(self, waiting_text: str) -> str:
        """Gives out the start of a long run of bytes that are no character, which would take quadratic time to decode."""
        first_cut = len(self._waiting) - 2 * _CHARACTER_IDS
        if first_cut <= 0:
            return ""
        for cut in range(first_cut, first_cut + _CHARACTER_IDS):
            head = self._decode(self._waiting[:cut], has_begun=self._has_begun)
            tail = self._decode(self._waiting[cut:], has_begun=True)
            if head + tail == waiting_text:  # The cut divides no character.
                self._has_begun = True
                self._waiting = self._waiting[cut:]
                return head
        return ""

    def _decode(self, ids: list[int], *, has_begun: bool) -> str:
        word = self._tokenizer.word_ids if has_begun else []
        return self._tokenizer.decode(word + ids)[len(self._tokenizer.decode(word)) :]


class StopFilter:
    """Holds text back for as long as it could be the start of a stop string.

    Special tokens have no text in a reply, but a stop string may still name them. Each one that is named gets a
    stand-in character, which takes its place in a copy of the stop string and in the text that is searched.
    """

    def __init__(self, stops: str | Sequence[str] | None, special_tokens: Mapping[int, str] | None = None) -> None:
        self.stops = check_stop_strings("stop", stops)
        self.found: str | None = None  # The stop string that has ended the text, as it was given.
        self._held = ""
        specials = special_tokens or {}
        named = [token for token, text in specials.items() if any(text in stop for stop in self.stops)]
        self._stand_ins = {token: chr(code) for token, code in zip(named, _SURROGATES, strict=False)}
        self._as_given = {self._with_stand_ins(stop, specials): stop for stop in self.stops}
        self.stops += [stop for stop in self._as_given if stop not in self.stops]

    @property
    def stopped(self) -> bool:
        """Whether the text has reached a stop string."""
        return self.found is not None

    @property
    def held(self) -> str:
        """The text that is being held back."""
        return _STAND_IN.sub("", self._held)

    def release(self) -> str:
        """Gives out the text that is being held back, since nothing can continue it."""
        held = self.held
        self._held = ""
        return held

    def push(self, piece: str, token: int | None = None) -> str:
        """The text that can be shown now, after the piece that this token completed."""
        if not self.stops:
            return piece
        text = self._held + piece
        if token is not None:
            text += self._stand_ins.get(token, "")
        present = [stop for stop in self.stops if stop in text]
        if present:
            first = min(present, key=text.index)
            end = text.index(first)
            self.found = self._as_given.get(first, first)
            self._held = ""
        else:
            end = self._start_of_possible_stop(text)
            self._held = text[end:]
        return _STAND_IN.sub("", text[:end])

    def _start_of_possible_stop(self, text: str) -> int:
        """The first position from which the text could grow into a stop string, or else its length."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                return start
        return len(text)

    def _with_stand_ins(self, stop: str, special_tokens: Mapping[int, str]) -> str:
        for token, stand_in in self._stand_ins.items():
            stop = stop.replace(special_tokens[token], stand_in)
        return stop
