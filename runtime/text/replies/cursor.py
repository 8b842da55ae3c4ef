"""Lets a reader be written as if its text were whole, while that text still arrives piece by piece."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

import regex  # type: ignore[import-untyped]

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # It yields whenever it needs more text.
Write = Callable[[str], object]  # Takes the pieces of a text in turn.

# Python's own idea of whitespace takes in control characters, which a grammar lets pass as part of a key.
PATTERN_FLAGS = re.DOTALL | re.ASCII
_REGEX_FLAGS = regex.DOTALL | regex.ASCII  # That module can match the start of a pattern, but numbers its flags anew.


class Cursor:
    """A position within a text to which its owner keeps adding.

    The methods that copy give out each stretch as soon as it has arrived, and never look at it again. So a long value
    is passed on as it is written, in linear time.
    """

    def __init__(self) -> None:
        self._earlier_pieces: list[str] = []  # The text before `_text`, all of which has been read.
        self._text = ""
        self._position = 0

    @property
    def read_text(self) -> str:
        """All the text before the position."""
        return "".join(self._earlier_pieces) + self._text[: self._position]

    @property
    def unread_text(self) -> str:
        """All the text from the position on."""
        return self._text[self._position :]

    @property
    def whole_text(self) -> str:
        """All the text that has been added."""
        return self.read_text + self.unread_text

    def add(self, piece: str) -> None:
        """Adds to the end of the text."""
        self._earlier_pieces.append(self._text[: self._position])
        self._text = self.unread_text + piece
        self._position = 0

    def take(self, pattern: str) -> Reading[re.Match[str]]:
        """Waits until the pattern matches here, and moves past it. More text must not be able to change the match."""
        compiled = re.compile(pattern, PATTERN_FLAGS)
        while True:
            found = compiled.match(self._text, self._position)
            if found:
                self._position = found.end()
                return found
            yield

    def take_if_present(self, pattern: str) -> Reading[re.Match[str] | None]:
        """Like `take`, but returns None, without moving, once no further text could make the pattern match."""
        compiled = regex.compile(pattern, _REGEX_FLAGS)
        while True:
            found = compiled.match(self._text, self._position, partial=True)
            if found is None:
                return None
            if not found.partial:
                return (yield from self.take(pattern))
            yield

    def peek(self) -> Reading[str]:
        """Waits for the next character, and returns it without moving."""
        found = yield from self.take("(?=(.))")
        return found[1]

    def copy_until(self, ending: str, write: Write) -> Reading[str]:
        """Copies the text before the first match of a short pattern, moves past that match, and returns it."""
        compiled = regex.compile(ending, _REGEX_FLAGS)
        while True:
            found = compiled.search(self._text, self._position, partial=True)
            end = found.start() if found else len(self._text)
            write(self._text[self._position : end])
            if found and not found.partial:
                self._position = found.end()
                return str(found[0])
            self._position = end
            yield

    def copy_json_string(self, write: Write) -> Reading[None]:
        """Copies the rest of a JSON string whose opening quote has been read, with its closing quote."""
        while True:
            piece = (yield from self.take(r'[^"\\]++|\\.|"'))[0]
            write(piece)
            if piece == '"':
                return

    def copy_json_compound(self, write: Write) -> Reading[None]:
        """Copies the next JSON object or list, as it was written."""
        opening = yield from self.take(r"\s*([{\[])")
        write(opening[1])
        depth = 1
        while depth:
            piece = (yield from self.take(r'[^"{}\[\]]++|.'))[0]
            write(piece)
            if piece == '"':
                yield from self.copy_json_string(write)
            elif piece in ("{", "["):
                depth += 1
            elif piece in ("}", "]"):
                depth -= 1
