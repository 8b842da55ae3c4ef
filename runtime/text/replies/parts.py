"""A reply's thinking, answer and tool calls, as a parser gives them out."""

from dataclasses import dataclass, field

from orbitquant.runtime.text.replies.call_collector import Call, NewCalls


@dataclass
class Parts:
    """What a reply, or a stretch of one, holds of each kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)  # Those that are finished.
    # The last piece of each of those calls, and then a piece of an unfinished call, if that has grown.
    pieces: list[Call] = field(default_factory=list)

    def followed_by(self, later: "Parts") -> "Parts":
        """These parts together with those of the next stretch, which must not continue an unfinished call."""
        return Parts(
            self.text + later.text,
            self.reasoning + later.reasoning,
            self.calls + later.calls,
            self.pieces + later.pieces,
        )


class PartsWriter:
    """Collects a reply's parts, without the whitespace that only sets them off from each other."""

    def __init__(self, *, expects_calls: bool) -> None:
        self._expects_calls = expects_calls
        self._parts = Parts()
        self._reasoning_has_begun = False
        self._follows_part = False  # Thinking or a call has just ended.
        # Whitespace that is dropped if its part ends here.
        self._held_reasoning = ""
        self._held_text = ""

    def add_reasoning(self, piece: str) -> None:
        text = self._held_reasoning + piece if self._reasoning_has_begun else piece.lstrip()
        if text:
            self._reasoning_has_begun = True
        shown = text.rstrip()
        self._held_reasoning = text[len(shown) :]
        self._parts.reasoning += shown

    def end_part(self) -> None:
        """Has the line breaks dropped that come next, since they only follow the thinking or a call."""
        self._follows_part = True

    def add_text(self, piece: str) -> None:
        if self._follows_part:
            piece = piece.lstrip("\n")
        if piece:
            self._follows_part = False
        text = self._held_text + piece
        shown = text.rstrip() if self._expects_calls else text
        self._held_text = text[len(shown) :]
        self._parts.text += shown

    def add_calls(self, new: NewCalls) -> None:
        self._parts.calls += new.finished
        self._parts.pieces += new.pieces
        self._held_text = ""

    def take(self, *, with_held_text: bool = False) -> Parts:
        """What has been added since it was last taken."""
        parts = self._parts
        self._parts = Parts()
        if with_held_text:
            parts.text += self._held_text
            self._held_text = ""
        return parts
