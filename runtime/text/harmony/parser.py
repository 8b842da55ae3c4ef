"""Splits a reply in harmony into thinking, answer and tool calls as it arrives."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

from orbitquant.errors import GrammarError
from orbitquant.runtime.text.harmony.markup import (
    ANALYSIS,
    BARE_TYPE,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    FINAL,
    FUNCTIONS,
    MARKED_TYPE,
    MESSAGE,
    SPECIAL_TOKENS,
    START,
)
from orbitquant.runtime.text.replies.call_collector import CallCollector, MalformedCallError
from orbitquant.runtime.text.replies.cursor import Cursor, Reading
from orbitquant.runtime.text.replies.parts import Parts, PartsWriter

# The parser gets each special token as a surrogate, which no text holds. So words that spell a token stay words.
STAND_INS = {text: chr(0xD800 + index) for index, text in enumerate(SPECIAL_TOKENS)}
_MARKERS = "".join(STAND_INS.values())
_MARKER_OR_WORDS = re.compile(f"[{_MARKERS}]|[^{_MARKERS}]+")
_OPENS_HEADER = STAND_INS[START] + STAND_INS[CHANNEL]

# The pieces of a header: a marker with the role or the channel, a marker with the type, and the fields after either.
_ROLE_OR_CHANNEL = rf"[{_OPENS_HEADER}]\s*(?:assistant)?(?P<channel>{ANALYSIS}|{COMMENTARY}|{FINAL})?"
_TYPE = rf"{STAND_INS[CONSTRAIN]}\s*(?:{MARKED_TYPE}(?=\s*(?:to=|[{_MARKERS}]|\Z)))?"
_FIELDS = rf"(?:\s*to=(?P<recipient>[^\s{_MARKERS}]+)| {BARE_TYPE}\b)*"
# A header falls into sections at its markers. Whatever else a section holds is stray.
_SECTION = re.compile(rf"(?:{_ROLE_OR_CHANNEL}|{_TYPE}|\A){_FIELDS}(?P<stray>[^{_MARKERS}]*)")
# A header without stray words. If a reply is cut off within one, a half-written name must not be taken for words.
_SOUND_HEADER = regex.compile(rf"{_FIELDS}\s*(?:(?:{_ROLE_OR_CHANNEL}|{_TYPE}){_FIELDS}\s*)*")
_LONGEST_HEADER = 400  # In characters. Past it, the model has evidently gone on to the content without MESSAGE.
_NO_TOOLS = ("assistant", "user", "all")  # Recipients that make no call of a message.
_UNKNOWN_CALL = "[The model called {recipient}, which is not among its tools.]\n"
_BETWEEN_MESSAGES = "\n\n"


class _Header(NamedTuple):
    channel: str | None
    recipient: str | None
    stray_words: str


def _read_header(text: str) -> _Header:
    """Reads a header, however malformed. Of several channels or recipients, the last one counts."""
    channel = None
    recipient = None
    stray = []
    for section in _SECTION.finditer(text):
        channel = section["channel"] or channel
        recipient = section["recipient"] or recipient
        stray.append(section["stray"])
    return _Header(channel, None if recipient in _NO_TOOLS else recipient, "".join(stray).lstrip())


class HarmonyParser:
    """Gives each message's content to the part that its header names.

    A reply without tools or a schema has no grammar, so its markup may be anything. No words are lost then, and no
    marker is shown.
    """

    def __init__(self, tool_names: Collection[str], open_channel: str | None, *, has_format: bool) -> None:
        """`open_channel` is that of a message which the prompt has begun."""
        self.is_thinking = False  # The text so far ends within the thinking.
        self._tool_names = tool_names
        self._has_format = has_format
        self._writer = PartsWriter(expects_calls=bool(tool_names))
        self._header = ""
        self._loose_words = ""  # Those outside any message. Only what follows shows whether they were the answer.
        self._write_content: Callable[[str], None] | None = None  # None within a header.
        self._has_text = False
        self._separator = ""  # It comes before the next text, if there is any.
        if open_channel:
            self._begin_content(open_channel, None)

    def push(self, piece: str) -> Parts:
        """Takes more of the reply's text, and returns what can be shown now."""
        for item in _MARKER_OR_WORDS.findall(piece):
            if item in _MARKERS:
                self._obey(item)
            elif self._write_content:
                self._write_content(item)
            else:
                self._extend_header(item)
        return self._writer.take()

    def finish(self, *, was_cut: bool) -> Parts:
        """What was held back. `was_cut` says that the model did not end the reply itself."""
        is_cut_header = was_cut and _SOUND_HEADER.fullmatch(self._header, partial=True)
        if not is_cut_header:
            self._end_message()
        self._answer_with_loose_words()
        return self._writer.take(with_held_text=True)

    def _obey(self, marker: str) -> None:
        is_in_header = self._write_content is None
        if marker in _OPENS_HEADER:
            if not is_in_header or marker == STAND_INS[START]:
                self._end_message()
            self._extend_header(marker)
        elif marker == STAND_INS[CONSTRAIN]:
            if is_in_header:
                self._extend_header(marker)
        elif marker == STAND_INS[MESSAGE]:
            if is_in_header:
                self._close_header()
        else:
            self._end_message()

    def _extend_header(self, piece: str) -> None:
        self._header += piece
        if len(self._header) > _LONGEST_HEADER:
            self._begin_without_marker(self._take_header())

    def _take_header(self) -> _Header:
        header = _read_header(self._header)
        self._header = ""
        return header

    def _close_header(self) -> None:
        """Begins the content. Words that came before it were not meant for the user, and count as thinking."""
        header = self._take_header()
        for words in (self._loose_words, header.stray_words):
            if re.search(r"\w", words):
                self._writer.add_reasoning(_BETWEEN_MESSAGES + words)
        self._loose_words = ""
        self._begin_content(header.channel, header.recipient)

    def _begin_without_marker(self, header: _Header) -> None:
        """Takes the stray words of a header that MESSAGE has not closed for the start of the content."""
        self._answer_with_loose_words()
        write = self._begin_content(header.channel, header.recipient)
        write(header.stray_words)

    def _end_message(self) -> None:
        """Ends a message, of which there may be no more than a header."""
        header = self._take_header()
        if header.recipient or (header.stray_words and header.channel in (ANALYSIS, FINAL)):
            self._begin_without_marker(header)
        elif header.stray_words:
            separator = _BETWEEN_MESSAGES if self._loose_words else ""
            self._loose_words += separator + header.stray_words
        self._write_content = None
        self.is_thinking = False

    def _answer_with_loose_words(self) -> None:
        """Gives out the words that no sound message has followed."""
        if self._loose_words:
            write = self._begin_content(FINAL, None)
            write(self._loose_words)
            self._loose_words = ""

    def _begin_content(self, channel: str | None, recipient: str | None) -> Callable[[str], None]:
        """Chooses where a message's content goes, and returns the function that takes it."""
        tool_name = (recipient or "").removeprefix(FUNCTIONS)
        # Under a schema, words before the answer would keep the text from fitting it.
        is_aside = channel == ANALYSIS or (channel == COMMENTARY and self._has_format)
        self.is_thinking = is_aside and not recipient
        if tool_name in self._tool_names:
            self._write_content = _CallReader(tool_name, self._writer).read
        elif self.is_thinking:
            self._writer.add_reasoning(_BETWEEN_MESSAGES)
            self._write_content = self._writer.add_reasoning
        else:
            self._separator = _BETWEEN_MESSAGES if self._has_text else ""
            self._write_content = self._add_text
            if recipient:
                self._add_text(_UNKNOWN_CALL.format(recipient=recipient))
        return self._write_content

    def _add_text(self, piece: str) -> None:
        self._writer.add_text(self._separator + piece)
        self._separator = ""
        self._has_text = True


class _CallReader:
    """Gives out a call's arguments as they are written. The grammar has seen to it that they are one JSON object."""

    def __init__(self, tool_name: str, writer: PartsWriter) -> None:
        self._writer = writer
        self._cursor = Cursor()
        self._calls = CallCollector([tool_name])
        self._reader = self._read_call(tool_name)

    def read(self, piece: str) -> None:
        self._cursor.add(piece)
        try:
            next(self._reader, None)
        except MalformedCallError as error:
            raise GrammarError(f"the model's tool call cannot be read: {error}. Ask again.") from None
        self._writer.add_calls(self._calls.take())

    def _read_call(self, tool_name: str) -> Reading[None]:
        self._calls.begin(tool_name)
        yield from self._cursor.copy_json_compound(self._calls.write)
        self._calls.finish()
