"""Collects the tool calls of one block while they are being read."""

from collections.abc import Collection
from typing import NamedTuple

from orbitquant.runtime.text.replies.arguments import is_json


class Call(NamedTuple):
    """A tool call that has been read from a reply, or a piece of one."""

    name: str
    arguments: str  # JSON, with each number as the model spelled it.


class NewCalls(NamedTuple):
    """What has been read of some calls since they were last taken."""

    pieces: list[Call]  # One for each of `finished`, and then one for an unfinished call, if that has grown.
    finished: list[Call]


class MalformedCallError(Exception):
    """A call names no tool, or its arguments are not JSON."""


class CallCollector:
    """Takes each call from a reader: `begin`, then `write` for each piece of its arguments, then `finish`.

    A reader finishes a call together with its closing brace. Some clients run a call as soon as its pieces are JSON.
    """

    def __init__(self, tool_names: Collection[str]) -> None:
        self.is_empty = True  # No arguments have been written.
        self._tool_names = tool_names
        self._name = ""
        self._arguments: list[str] = []  # The pieces of the open call.
        self._taken_count = 0  # Of those pieces.
        self._new = NewCalls([], [])

    def begin(self, name: str) -> None:
        """Opens a call to the tool of this name."""
        if name not in self._tool_names:
            raise MalformedCallError("it names no tool")
        self._name = name

    def write(self, piece: str) -> None:
        """Adds JSON text to the open call's arguments."""
        self.is_empty = False
        self._arguments.append(piece)

    def finish(self) -> None:
        """Closes the open call, whose arguments are whole."""
        arguments = "".join(self._arguments)
        if not is_json(arguments):
            raise MalformedCallError("its arguments are not JSON, or are nested too deeply")
        self._end_piece()
        self._new.finished.append(Call(self._name, arguments))
        self._arguments = []
        self._taken_count = 0

    def take(self) -> NewCalls:
        """What has been written since this was last called."""
        self._end_piece()
        new = self._new
        self._new = NewCalls([], [])
        return new

    def _end_piece(self) -> None:
        piece = "".join(self._arguments[self._taken_count :])
        self._taken_count = len(self._arguments)
        if piece:
            self._new.pieces.append(Call(self._name, piece))
