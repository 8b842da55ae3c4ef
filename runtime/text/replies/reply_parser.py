"""Splits a reply's text into thinking, answer and tool calls as it arrives."""

from typing import TYPE_CHECKING

import regex  # type: ignore[import-untyped]

from orbitquant.errors import GrammarError
from orbitquant.runtime.text.constraints.json_grammar import OUTER_SPACE
from orbitquant.runtime.text.constraints.lark import escaped
from orbitquant.runtime.text.replies.call_collector import Call, CallCollector, MalformedCallError, NewCalls
from orbitquant.runtime.text.replies.call_syntax import CallSyntax, Tools
from orbitquant.runtime.text.replies.cursor import Cursor
from orbitquant.runtime.text.replies.parts import Parts, PartsWriter

if TYPE_CHECKING:
    from orbitquant.runtime.text.replies.reply_layout import ReplyLayout

_AT_START = rf"\A{OUTER_SPACE}"
_NO_MATCH = "(?!)"


class _Block:
    """A block of calls that is being read."""

    def __init__(self, syntax: CallSyntax, tools: Tools) -> None:
        self.cursor = Cursor()
        self.calls = CallCollector(tools)
        self._reader = syntax.read(self.cursor, tools, self.calls)

    def read(self, piece: str) -> bool:
        """Takes more text, and returns whether the block has ended within it."""
        self.cursor.add(piece)
        try:
            next(self._reader)
        except StopIteration:
            return True
        return False


class ReplyParser:
    """Follows the markers of a layout. Text is held back while it may begin one.

    A call in the answer is given out as it is written, and never becomes text after that. A call within the thinking is
    a draft, and is held back. The last run of those counts if the reply ends without saying anything else.
    """

    def __init__(self, layout: "ReplyLayout") -> None:
        self._layout = layout
        self._writer = PartsWriter(expects_calls=bool(layout.tools))
        self._pending = ""
        self._is_thinking = layout.is_thinking
        self._is_at_start = True  # Of the thinking or of the answer.
        self._is_wrapped = False  # The answer began with its opening marker.
        self._has_answered = False
        self._ends_with_call = False
        self._block: _Block | None = None
        self._drafted_calls: list[Call] = []
        self._drafted_text = ""  # Those calls as they were written, until they turn out to be only reasoning.
        self._prompt_characters = 0  # Of the pending text, which belong to the prompt.
        self._skip_prompt(layout.begun)

    @property
    def is_thinking(self) -> bool:
        """Whether the text so far ends within the thinking."""
        return self._is_thinking

    def push(self, piece: str) -> Parts:
        """Takes more of the reply's text, and returns what can be shown now."""
        self._pending += piece
        self._advance(is_final=False)
        if self._block and self._is_committed(self._block):
            self._show_calls(self._block)
        return self._writer.take()

    def finish(self, *, was_cut: bool) -> Parts:
        """What was held back. `was_cut` says that the model did not end the reply itself."""
        self._advance(is_final=True)
        if self._block:
            self._abandon(self._block, was_cut=was_cut)
        if self._drafted_calls and not self._has_answered and not was_cut:
            calls = self._drafted_calls if self._layout.parallel else self._drafted_calls[-1:]
            self._add_calls(NewCalls(pieces=calls, finished=calls))
        else:
            self._release_drafted_text()
        return self._writer.take(with_held_text=not self._ends_with_call)

    def _skip_prompt(self, begun: str) -> None:
        """Reads what the prompt holds of the answer. Of that, only a block of calls that is open will be given out."""
        self._pending = begun
        self._advance(is_final=False)
        self._writer.take(with_held_text=True)
        self._prompt_characters = len(self._block.cursor.whole_text if self._block else self._pending)

    def _advance(self, *, is_final: bool) -> None:
        while self._pending:
            if self._block:
                self._read_calls(self._block)
                continue
            found = regex.search(self._markers(), self._pending, partial=not is_final)
            start = found.start() if found else len(self._pending)
            self._add_words(self._pending[:start])
            self._pending = self._pending[start:]
            if found is None or found.partial or (found.lastgroup == "answer_closing" and not is_final):
                return
            self._obey(found.lastgroup, len(found[0]))

    def _markers(self) -> str:
        """A pattern for the markers that count at this point, with a named group for each."""
        layout = self._layout
        counts_anywhere = self._is_thinking or not layout.has_format
        if not counts_anywhere and not self._is_at_start:
            return _NO_MATCH
        patterns = self._thinking_patterns(counts_anywhere=counts_anywhere)
        if layout.syntax:
            trigger = layout.syntax.trigger(layout.tools)
            patterns["calls"] = trigger if counts_anywhere else _AT_START + trigger
            if layout.syntax.unmarked_trigger and self._is_at_start and not self._is_thinking:
                patterns["calls"] += f"|{_AT_START}{layout.syntax.unmarked_trigger}"
        return "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items()) or _NO_MATCH

    def _thinking_patterns(self, *, counts_anywhere: bool) -> dict[str, str]:
        """The patterns of the markers around the thinking and the answer that count at this point, by name."""
        thinking = self._layout.thinking
        if thinking is None:
            return {}
        patterns = {}
        # Plain words such as <think> may be named in a text, where a special token is always markup.
        is_markup = bool(thinking.control_token) and counts_anywhere
        prefix = "" if is_markup else _AT_START
        if is_markup or self._is_at_start:
            patterns["opening"] = prefix + escaped(thinking.opening.rstrip())
        rest = thinking.opening.rstrip().removeprefix(thinking.control_token)
        if is_markup and rest:  # The special token opens the thinking even without the words that usually follow it.
            patterns["opening"] += f"|{escaped(thinking.control_token)}(?=[^{escaped(rest[0])}])"
        if self._is_thinking:
            patterns["closing"] = escaped(thinking.closing)
        elif counts_anywhere and (is_markup or self._is_at_start):
            patterns["closing"] = prefix + escaped(thinking.closing)
        if thinking.answer_opening and self._is_at_start and not self._layout.has_format:
            patterns["answer_opening"] = _AT_START + escaped(thinking.answer_opening)
        if self._is_wrapped:
            patterns["answer_closing"] = rf"{escaped(thinking.answer_closing)}\s*\Z"
        return patterns

    def _obey(self, marker: str | None, length: int) -> None:
        if marker == "calls":
            assert self._layout.syntax is not None
            self._pending = self._pending.lstrip()
            self._block = _Block(self._layout.syntax, self._layout.tools)
            return
        self._pending = self._pending[length:]
        self._prompt_characters = 0
        if marker == "opening":
            self._is_thinking = True
        elif marker == "closing":
            self._is_thinking = False
            self._is_at_start = not self._has_answered
            self._writer.end_part()
        elif marker == "answer_opening":
            self._is_wrapped = True

    def _read_calls(self, block: _Block) -> None:
        """Gives the pending text to the open block, and takes back what follows that block's end."""
        piece = self._pending
        self._pending = ""
        try:
            if not block.read(piece):
                return
        except MalformedCallError as error:
            if self._is_committed(block):
                raise GrammarError(f"the model's tool call cannot be read: {error}. Ask again.") from None
            self._add_words(block.cursor.read_text)
        else:
            self._keep_calls(block)
        self._block = None
        self._pending = block.cursor.unread_text

    def _keep_calls(self, block: _Block) -> None:
        """Adds what is left of a block that has ended, to the drafts or to the answer."""
        self._prompt_characters = 0
        if not self._is_thinking:
            self._show_calls(block)
            return
        if not self._drafted_text:  # Words have come since the last draft.
            self._drafted_calls = []
        self._drafted_calls += block.calls.take().finished
        self._drafted_text += block.cursor.read_text

    def _abandon(self, block: _Block, *, was_cut: bool) -> None:
        """Deals with a block that the reply's end has left open. A call that is cut off is no part of the answer."""
        if self._is_thinking or not (was_cut or self._is_committed(block)):
            self._add_words(block.cursor.whole_text)
        else:
            self._ends_with_call = True

    def _is_committed(self, block: _Block) -> bool:
        """Whether a client may have had a piece of this block, which therefore cannot become text."""
        return not self._is_thinking and not block.calls.is_empty

    def _show_calls(self, block: _Block) -> None:
        """Gives out what is new of a block in the answer. Any drafts before it were only reasoning."""
        self._release_drafted_text()
        self._add_calls(block.calls.take())

    def _add_calls(self, new: NewCalls) -> None:
        self._writer.add_calls(new)
        self._has_answered = True
        self._ends_with_call = True
        self._is_at_start = self._layout.has_format or self._layout.requires_call  # Only more calls can follow then.

    def _add_words(self, text: str) -> None:
        """Adds plain text to the thinking or to the answer."""
        if not text:
            return
        self._is_at_start = False
        words = text[self._prompt_characters :]
        self._prompt_characters = max(self._prompt_characters - len(text), 0)
        if not words.isspace():
            self._release_drafted_text()
        if not self._is_thinking:
            self._writer.add_text(words)
            if not words.isspace():
                self._has_answered = True
                self._ends_with_call = False
        elif self._drafted_text:
            self._drafted_text += words
        else:
            self._writer.add_reasoning(words)

    def _release_drafted_text(self) -> None:
        self._writer.add_reasoning(self._drafted_text)
        self._drafted_text = ""
